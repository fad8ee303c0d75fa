"""The names that a model's modules have in PEFT's file."""

import types
from collections.abc import Callable, Mapping

Rename = Mapping[str, str] | Callable[[str], str] | None

# A `rename` from Tunix's Qwen, Llama and Gemma to the models of the same names in Transformers.
TUNIX_NAMES: Mapping[str, str] = types.MappingProxyType({
    "embedder": "model.embed_tokens", "layers": "model.layers", "final_norm": "model.norm", "attn": "self_attn",
    "q_einsum": "q_proj", "attn_vec_einsum": "o_proj",
    # The norms of Gemma 2 and 3.
    "pre_attention_norm": "input_layernorm", "post_attn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm", "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm", "_query_norm": "q_norm", "_key_norm": "k_norm",
})  # fmt: skip
FUSED = {"kv_einsum": ("k_proj", "v_proj"), "qkv_einsum": ("q_proj", "k_proj", "v_proj")}


def parts_of(name: str) -> list[str]:
    """The layers of PEFT's that a fused layer holds along its first output axis. Any other layer has none."""
    parent, dot, last = name.rpartition(".")
    return [parent + dot + part for part in FUSED.get(last, ())]


def renamed(path: str, rename: Rename) -> str:
    """A mapping replaces whole parts of the path, in one pass, the longest run of parts first."""
    if callable(rename):
        return rename(path)
    parts, new, rules = path.split("."), [], rename or {}
    while parts:
        length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in rules), 1)
        old, parts = ".".join(parts[:length]), parts[length:]
        new.append(rules.get(old, old))
    return ".".join(filter(None, new))
