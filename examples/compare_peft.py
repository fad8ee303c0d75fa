"""Check PEFT files both ways on a real model in f32, with adapters on attention, MLP, embedding and head.

Needs `pip install ".[examples]" torch transformers peft`. Exits with status 1 if a log-prob is off by more than 1e-3.
"""

import argparse
import sys
import tempfile
import warnings

import jax
import llama
import numpy as np
import peft
import torch
import transformers
from flax import nnx

import jlogp
from jlogp.lora import apply_lora, load_peft, merge_lora, save_peft, with_adapters

TOLERANCE = 1e-3
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
TEXT = (
    "The ferry left at 7:40 with eleven passengers, two bicycles and a crate of lemons. By the time it had rounded the "
    "breakwater the fog had lifted, and the pilot, who had not spoken since Tuesday, remarked that it might rain."
)


@jax.jit
def our_logprobs(model: llama.Llama, tokens: np.ndarray) -> jax.Array:
    return jlogp.token_logprobs(model(tokens), jlogp.next_token_labels(tokens))[0, :-1]


def their_logprobs(model: torch.nn.Module, tokens: np.ndarray) -> np.ndarray:
    logprobs = model.eval()(torch.tensor(tokens)).logits[0, :-1].double().log_softmax(-1).numpy()
    return logprobs[np.arange(len(logprobs)), tokens[0, 1:]]


def their_base(name: str) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def written_by_peft(name: str, folder: str) -> None:
    patterns = {"rank_pattern": {"down_proj": 4}, "alpha_pattern": {"v_proj": 2}}
    config = peft.LoraConfig(r=16, lora_alpha=4, use_rslora=True, target_modules=TARGETS, **patterns)
    model = peft.get_peft_model(their_base(name), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.01 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=True)


def written_by_jlogp(name: str, folder: str) -> llama.Llama:
    model, rng = llama.load_model(name), np.random.default_rng(0)
    apply_lora(model, TARGETS[:4], rank=16, alpha=4, use_rslora=True)
    apply_lora(model, TARGETS[4:], rank=8, alpha=12)
    adapter = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + 0.01 * rng.standard_normal(x.shape, np.float32), adapter))
    save_peft(model, folder, base_model=name)
    return model


def agree(what: str, ours: jax.Array, theirs: np.ndarray, base: np.ndarray) -> bool:
    error, effect = np.abs(ours - theirs).max(), np.abs(theirs - base).max()
    print(f"{what}: largest difference {error:.1e}, where the adapter changes log-probs by up to {effect:.2f}")
    return bool(error <= TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    name = parser.parse_args().model
    warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings=True`")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tokens = np.array([llama.Tokenizer(name).encode(TEXT)])
    base = their_logprobs(their_base(name), tokens)

    with tempfile.TemporaryDirectory() as folder:
        written_by_peft(name, folder)
        theirs = their_logprobs(peft.PeftModel.from_pretrained(their_base(name), folder), tokens)
        load_peft(model := llama.load_model(name), folder)
    results = [
        agree("PEFT to jlogp", our_logprobs(model, tokens), theirs, base),
        agree("Switched off", our_logprobs(with_adapters(model, -1), tokens), base, theirs),
    ]
    merge_lora(model)
    results.append(agree("Merged", our_logprobs(model, tokens), theirs, base))

    with tempfile.TemporaryDirectory() as folder:
        model = written_by_jlogp(name, folder)
        theirs = their_logprobs(peft.PeftModel.from_pretrained(their_base(name), folder), tokens)
    results.append(agree("jlogp to PEFT", our_logprobs(model, tokens), theirs, base))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
