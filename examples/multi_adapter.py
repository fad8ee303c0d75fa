"""Train three adapters of different ranks in one batch, save each as PEFT files, and load them into a new stack.

The base is a tiny frozen decoder with random weights, so nothing is downloaded. Each adapter learns to count in steps
of its own size. Needs `pip install ".[examples]"`.
"""

import argparse
from pathlib import Path

import jax
import llama
import numpy as np
import optax
from flax import nnx

import jlogp
from jlogp.lora import apply_lora, load_peft, save_peft, with_adapters

STRIDES, RANKS = np.array([1, 2, 5]), [4, 8, 8]
NUMBERS, LENGTH = 16, 12
TARGETS = ["q_proj", "v_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]


def counting(tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One sequence for each task."""
    return (rng.integers(NUMBERS, size=(len(tasks), 1)) + STRIDES[tasks, None] * np.arange(LENGTH)) % NUMBERS


def sequence_losses(model: llama.Llama, tokens: jax.Array, adapter_ids: jax.Array) -> jax.Array:
    logits = with_adapters(model, adapter_ids)(tokens)  # the decoder itself knows nothing of adapters
    return -jlogp.token_logprobs(logits, jlogp.next_token_labels(tokens)).sum(axis=1) / (LENGTH - 1)


@nnx.jit
def train_step(model: llama.Llama, optimizer: nnx.Optimizer, tokens: jax.Array, adapter_ids: jax.Array) -> jax.Array:
    def loss(model: llama.Llama) -> jax.Array:
        return sequence_losses(model, tokens, adapter_ids).mean()

    value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    optimizer.update(model, grads)
    return value


def main(argv: list[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("outputs/multi_adapter"))
    flags, rng, tasks = parser.parse_args(argv), np.random.default_rng(0), np.arange(len(STRIDES))

    model = llama.Llama(llama.TINY, rngs=nnx.Rngs(0))
    served = nnx.clone(model)
    apply_lora(model, TARGETS, rank=RANKS, rngs=nnx.Rngs(1))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)
    for step in range(flags.steps):
        ids = rng.choice(tasks, 12)
        loss = train_step(model, optimizer, counting(ids, rng), ids)
        if step % 20 == 0:
            print(f"step {step:3}: loss {loss:.3f}")

    for slot, stride in enumerate(STRIDES):
        save_peft(model, flags.output / f"stride_{stride}", slot=slot)
        load_peft(served, flags.output / f"stride_{stride}", slot=slot, num_adapters=len(STRIDES))

    # One mixed batch tries every adapter, and the base model (-1), on every task.
    adapters = np.array([-1, *tasks])
    tokens = counting(np.tile(tasks, len(adapters)), rng)
    losses = np.asarray(jax.jit(sequence_losses)(served, tokens, adapters.repeat(len(tasks)))).reshape(-1, len(tasks))
    print(f"\nLoss of the adapters in {flags.output}\n{'':12}" + "".join(f"  stride {stride}" for stride in STRIDES))
    for name, row in zip(["base model", *(f"adapter {slot}" for slot in tasks)], losses, strict=True):
        print(f"{name:12}" + "".join(f"{loss:10.3f}" for loss in row))
    return losses


if __name__ == "__main__":
    main()
