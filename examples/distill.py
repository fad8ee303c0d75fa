"""Distillation: drop layers from a model, then train LoRA to bring its predictions back to the whole model's.

pip install ".[examples]"  # On a GPU or TPU, add its extra too, as in ".[examples,cuda13]".
python examples/distill.py --text book.txt
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jlogp
from jlogp import lora, training

BATCH_SIZE, LENGTH = 4, 64


class Passages(training.Dataset):
    def __init__(self, tokens: list[int]):
        self.tokens = np.array(tokens)

    def __len__(self) -> int:
        return len(self.tokens) // LENGTH

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[index * LENGTH : (index + 1) * LENGTH]


def make_student(teacher: llama.Llama) -> llama.Llama:
    """The teacher without the third quarter of its layers."""
    student, depth = nnx.clone(teacher), len(teacher.model.layers)
    layers = list(student.model.layers)
    student.model.layers = nnx.List(layers[: depth // 2] + layers[-(-3 * depth // 4) :])
    lora.apply_lora(student, ["o_proj", "down_proj"], rank=8, alpha=16)
    return student


def loss(adapters: nnx.State, graph: nnx.GraphDef, frozen: nnx.State, teacher: llama.Llama, tokens: jax.Array):
    """KL(teacher || student) over the whole vocabulary. Neither model's logits are ever held."""
    return jlogp.kl_divergence(teacher(tokens), nnx.merge(graph, adapters, frozen)(tokens)).mean()


@nnx.jit
def update(student: llama.Llama, optimizer: nnx.Optimizer, teacher: llama.Llama, tokens: jax.Array) -> jax.Array:
    graph, adapters, frozen = nnx.split(student, nnx.LoRAParam, ...)
    step = training.mixed_precision(loss, jnp.bfloat16)(adapters, graph, frozen, teacher, tokens)
    optimizer.update(student, step.grads)
    return step.loss


@jax.jit
def score(model: llama.Llama, tokens: jax.Array) -> jax.Array:
    return jlogp.token_logprobs(model(tokens), jlogp.next_token_labels(tokens))[:, :-1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE", help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--log", default="memory.log", help="gets a row of time and memory after each stage")
    flags = parser.parse_args(argv)

    tokens = llama.Tokenizer(flags.model).encode(flags.text.read_text("utf-8-sig"))
    if len(tokens) < 2 * BATCH_SIZE * LENGTH:
        parser.error(f"{flags.text} has {len(tokens)} tokens, but {2 * BATCH_SIZE * LENGTH} are needed")
    held_out = np.reshape(tokens[: BATCH_SIZE * LENGTH], (BATCH_SIZE, LENGTH))
    batches = Passages(tokens[held_out.size :]).batches(BATCH_SIZE, epochs=None)
    teacher = llama.load_model(flags.model, jnp.bfloat16)
    student = make_student(teacher)
    optimizer = nnx.Optimizer(student, optax.adam(1e-3), wrt=nnx.LoRAParam)
    targets = score(teacher, held_out)
    before = training.r_squared(targets, score(student, held_out))
    training.log_memory_and_time("loaded", flags.log)

    for _ in (progress := tqdm(range(flags.steps))):
        progress.set_postfix(kl=float(update(student, optimizer, teacher, next(batches))))
    training.log_memory_and_time("trained", flags.log)
    after = training.r_squared(targets, score(student, held_out))
    print(f"R^2 of the student's held-out log-probs against the teacher's: {before:.2f} before, {after:.2f} after.")


if __name__ == "__main__":
    main()
