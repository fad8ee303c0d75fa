"""DPO with LoRA: teach a model to prefer a bare answer to a wordy one. With its adapter off, it is the reference.

pip install ".[examples]"  # On a GPU or TPU, add its extra too, as in ".[examples,cuda13]".
python examples/dpo.py
"""

import argparse
import itertools

import jax
import llama
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jlogp
from jlogp import lora, rl, training

BATCH_SIZE, LENGTH = 4, 48


class Preferences(training.Dataset):
    """Each row packs two sequences: the prompt with the chosen reply as segment 1, and with the rejected one as 2."""

    def __init__(self, sums: list[tuple[int, int]], tokenizer: llama.Tokenizer):
        self.sums, self.tokenizer = sums, tokenizer

    def __len__(self) -> int:
        return len(self.sums)

    def __getitem__(self, index: int) -> dict:
        a, b = self.sums[index]
        prompt = self.tokenizer.encode(f"Q: What is {a} + {b}?\nA:")
        columns = []
        for segment, text in enumerate([f" {a + b}\n", f" The answer is {a + b}\n"], start=1):
            columns += [(token, segment, 0) for token in prompt]
            columns += [(token, segment, 1) for token in self.tokenizer.encode(text)]
        padded = np.pad(columns, ((0, LENGTH - len(columns)), (0, 0)))
        return dict(zip(["tokens", "segment_ids", "is_reply"], padded.T, strict=True))


def reply_logprobs(model: llama.Llama, batch: dict) -> jax.Array:
    """`[2, B]`: the chosen replies' log-probs, and the rejected ones'. Prompts and padding cost no head matmul."""
    tokens, segment_ids = batch["tokens"], batch["segment_ids"]
    labels = jlogp.next_token_labels(tokens, mask=batch["is_reply"], segment_ids=segment_ids)
    return jlogp.sum_per_segment(jlogp.token_logprobs(model(tokens, segment_ids), labels), segment_ids, 2).T


def loss(model: llama.Llama, batch: dict, reference: jax.Array) -> jax.Array:
    return rl.dpo_loss(*reply_logprobs(model, batch), *reference, beta=0.1).mean()


@nnx.jit
def update(model: llama.Llama, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    reference = reply_logprobs(lora.with_adapters(model, -1), batch)
    value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, batch, reference)
    optimizer.update(model, grads)
    return value


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--steps", type=int, default=20)
    flags = parser.parse_args(argv)
    if flags.steps < 1:
        parser.error("--steps must be at least 1")

    model = llama.load_model(flags.model)
    lora.apply_lora(model, ["q_proj", "v_proj"], rank=8, alpha=16)
    optimizer = nnx.Optimizer(model, optax.adam(5e-4), wrt=nnx.LoRAParam)
    data = Preferences(list(itertools.product(range(10), repeat=2)), llama.Tokenizer(flags.model))
    batches = itertools.islice(data.batches(BATCH_SIZE, epochs=None), flags.steps)
    losses = [float(update(model, optimizer, batch)) for batch in tqdm(batches, total=flags.steps)]
    print(f"DPO loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last.")


if __name__ == "__main__":
    main()
