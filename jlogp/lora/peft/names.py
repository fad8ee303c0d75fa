"""The names that a model's modules have in PEFT's file."""

import types
from collections.abc import Callable, Mapping

Rename = Mapping[str, str] | Callable[[str], str] | None

TUNIX_NAMES: Mapping[str, str] = types.MappingProxyType({
    "embedder": "model.embed_tokens", "layers": "model.layers", "final_norm": "model.norm", "attn": "self_attn",
    "q_einsum": "q_proj", "attn_vec_einsum": "o_proj",
    # The norms of Gemma 2 and 3.
    "pre_attention_norm": "input_layernorm", "post_attn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm", "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm", "_query_norm": "q_norm", "_key_norm": "k_norm",
})  # fmt: skip
"""The `rename` that gives the layers of Tunix's Qwen, Llama and Gemma their names in Transformers.

Pass it as `rename=lora.TUNIX_NAMES` to `load_peft` and `save_peft`. It turns `layers.0.attn.q_einsum`, for example,
into `model.layers.0.self_attn.q_proj`. Its names for Gemma's norms are those of Gemma 2 and 3.
"""


def renamed(path: str, rename: Rename) -> str:
    """Applies `rename`. A mapping replaces whole parts of the path in one pass, and its longest match wins."""
    if callable(rename):
        return rename(path)
    parts, new, rules = path.split("."), [], rename or {}
    while parts:
        length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in rules), 1)
        old, parts = ".".join(parts[:length]), parts[length:]
        new.append(rules.get(old, old))
    return ".".join(filter(None, new))
