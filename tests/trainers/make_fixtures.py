"""Writes tests/trainers/fixtures with PEFT: tiny base models, an adapter for each, and the log-probs that PEFT gives.

It also gives PEFT's log-probs for the adapters that adapters.py has saved there. To make everything afresh, run this,
then `.venv-trainers/bin/python tests/trainers/adapters.py`, then this again. It needs torch, transformers and peft.
"""

import copy
import warnings
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = torch.randint(24, (2, 6), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 24, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 4, "rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": True,
    "attn_implementation": "eager",
}  # fmt: skip
GEMMA = SIZES | {"query_pre_attn_scalar": 4}
LLAMA = SIZES | {"tie_word_embeddings": False, "rope_theta": 1e6}  # Tunix's Llama3 has this base whatever its config.
EVERYTHING = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
CASES = {  # name: (the base model's config, LoraConfig's arguments)
    "gemma_kv": (transformers.Gemma2Config(**GEMMA), {
        "target_modules": EVERYTHING, "lora_dropout": 0.1,
        "rank_pattern": {"k_proj": 3}, "alpha_pattern": {"v_proj": 1},
    }),
    "gemma_qkv": (transformers.Gemma2Config(**GEMMA | {"num_key_value_heads": 4}), {
        "target_modules": ["q_proj", "v_proj"], "use_rslora": True,
        "modules_to_save": ["lm_head", "embed_tokens", "post_feedforward_layernorm"],
    }),
    "qwen3": (transformers.Qwen3Config(**SIZES), {"target_modules": EVERYTHING}),
    "llama3": (transformers.LlamaConfig(**LLAMA), {"target_modules": EVERYTHING}),
}  # fmt: skip


def perturb(parameters):
    for parameter in parameters:
        parameter.add_(0.2 * torch.randn_like(parameter))


def logprobs(model):
    return model.eval()(TOKENS).logits.log_softmax(-1)


def main():
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    expected = {"tokens": TOKENS}
    for name, (config, options) in CASES.items():
        torch.manual_seed(0)
        base, folder = transformers.AutoModelForCausalLM.from_config(config), FIXTURES / name
        perturb(base.parameters())
        base.save_pretrained(folder)
        expected[name] = logprobs(base)
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, lora_alpha=3, **options))
        perturb(parameter for parameter in model.parameters() if parameter.requires_grad)
        model.save_pretrained(folder / "peft")
        for unused in ("config.json", "generation_config.json", "peft/README.md"):
            (folder / unused).unlink()
        for adapter in (path for path in folder.iterdir() if path.is_dir()):
            expected[f"{name}/{adapter.name}"] = logprobs(peft.PeftModel.from_pretrained(copy.deepcopy(base), adapter))
    safetensors.torch.save_file(expected, FIXTURES / "expected.safetensors")


if __name__ == "__main__":
    main()
