"""Writes tests/lora/fixtures with PEFT: tiny base models, adapters for them, and the log-probs that PEFT gives.

pip install torch transformers peft
python tests/lora/make_fixtures.py
"""

import copy
import shutil
import warnings
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = torch.randint(24, (2, 6), generator=torch.Generator().manual_seed(0))
EVERYTHING = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
ADAPTERS = {  # name: (base model, LoraConfig's arguments)
    "everything": ("tied", {"target_modules": EVERYTHING, "r": 2, "lora_alpha": 3, "lora_dropout": 0.1}),
    "patterns": ("tied", {
        "target_modules": r".*\.(q|v|up)_proj", "r": 3, "lora_alpha": 4, "use_rslora": True,
        "rank_pattern": {r"layers\.1\..*q_proj": 5, "q_proj": 1}, "alpha_pattern": {"up_proj": 0.5, "proj": 99},
    }),
    "bfloat16": ("tied", {"target_modules": ["o_proj", "lm_head"], "r": 2, "exclude_modules": ["0.self_attn.o_proj"]}),
    "tied_adapters": ("tied", {"target_modules": ["embed_tokens", "lm_head"], "r": 2, "ensure_weight_tying": True}),
    "trained_table": ("tied", {"target_modules": ["embed_tokens"], "r": 2}),
    "copied_head": ("tied", {
        "target_modules": ["q_proj"], "r": 2, "layers_to_transform": [1], "modules_to_save": ["lm_head", "model.norm"],
    }),
    "copied_table": ("tied", {"target_modules": ["q_proj"], "r": 2, "modules_to_save": ["embed_tokens"]}),
    "copied_tied": ("tied", {
        "target_modules": ["q_proj"], "r": 2, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True,
    }),
    "biases": ("untied", {"target_modules": ["v_proj", "lm_head"], "r": 2, "bias": "all"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "r": 2, "modules_to_save": ["c_proj", "ln_f"]}),
    "dora": ("tied", {"target_modules": ["q_proj"], "r": 2, "use_dora": True}),
}  # fmt: skip


def base_models():
    llama = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    configs = {
        "tied": transformers.LlamaConfig(vocab_size=24, num_hidden_layers=2, tie_word_embeddings=True, **llama),
        "untied": transformers.LlamaConfig(vocab_size=24, num_hidden_layers=1, attention_bias=True, **llama),
        "gpt2": transformers.GPT2Config(vocab_size=24, n_positions=6, n_embd=8, n_layer=1, n_head=1, n_inner=12),
    }
    for name, config in configs.items():
        config.bos_token_id = config.eos_token_id = None
        model = transformers.AutoModelForCausalLM.from_config(config)
        perturb(model.parameters())
        model.save_pretrained(FIXTURES / name)
        (FIXTURES / name / "generation_config.json").unlink()
        yield name, model


@torch.no_grad()
def perturb(parameters):
    for parameter in parameters:
        parameter.add_(0.3 * torch.randn_like(parameter))


def write_adapter(name, base, options):
    """The log-probs come from loading the files again, so they are what a user of PEFT would get."""
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    perturb(parameter for parameter in model.parameters() if parameter.requires_grad)
    if name == "trained_table":
        perturb([model.get_input_embeddings().base_layer.weight])
    if name == "bfloat16":
        model.bfloat16().save_pretrained(FIXTURES / name, save_embedding_layers=False)
    else:
        model.save_pretrained(FIXTURES / name)
    (FIXTURES / name / "README.md").unlink()
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), FIXTURES / name).eval()
    return loaded(TOKENS).logits.log_softmax(-1).detach()


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    bases = dict(base_models())
    expected = {name: write_adapter(name, bases[base], options) for name, (base, options) in ADAPTERS.items()}
    expected |= {name: base.eval()(TOKENS).logits.log_softmax(-1).detach() for name, base in bases.items()}
    safetensors.torch.save_file(expected | {"tokens": TOKENS}, FIXTURES / "expected.safetensors")


if __name__ == "__main__":
    main()
