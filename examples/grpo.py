"""GRPO with LoRA: teach a small language model to name the larger of two numbers, from right-or-wrong rewards alone.

pip install ".[examples]"  # On a GPU or TPU, add its extra too, as in ".[examples,cuda13]".
python examples/grpo.py
"""

import argparse
import functools
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import jlogp
from jlogp import lora, rl, training

PROMPTS_PER_STEP, GROUP_SIZE = 8, 4
ANSWER_TOKENS = 4  # a space, two digits, and one more to show that the number has ended
TOP_K = 20
EVALUATE_EVERY = 10


class Questions(training.Dataset):
    """Prompts, padded on the left to one length, and their answers."""

    def __init__(self, pairs: list[tuple[int, int]], tokenizer: llama.Tokenizer):
        self.tokens, self.valid = llama.left_pad([tokenizer.encode(f"The larger of {a} and {b} is") for a, b in pairs])
        self.answers = [max(pair) for pair in pairs]

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, index: int) -> dict:
        return {"tokens": self.tokens[index], "valid": self.valid[index], "answer": self.answers[index]}


def split_questions(tokenizer: llama.Tokenizer, held_out: int) -> tuple[Questions, Questions]:
    """Training and held-out questions. No held-out pair is trained on, in either order."""
    rng = np.random.default_rng(0)
    pairs = rng.permuted(rng.permutation(list(itertools.combinations(range(10, 100), 2))), axis=1).tolist()
    return Questions(pairs[held_out:], tokenizer), Questions(pairs[:held_out], tokenizer)


def reward(completion: str, answer: int) -> float:
    return float(re.match(rf"\s*{answer}(?!\d)", completion) is not None)


class Rollout(NamedTuple):
    prompts: jax.Array  # [prompts * GROUP_SIZE, T]
    valid: jax.Array
    completions: jlogp.Sample  # [prompts * GROUP_SIZE, ANSWER_TOKENS]


@jax.jit
def roll_out(model: llama.Llama, key: jax.Array, prompts: jax.Array, valid: jax.Array) -> Rollout:
    """`GROUP_SIZE` completions of each prompt, which is read only once."""
    repeat = functools.partial(jnp.repeat, repeats=GROUP_SIZE, axis=0)
    cache = model.new_cache(len(prompts), prompts.shape[1] + ANSWER_TOKENS)
    hidden, cache = model.model.extend(cache, prompts, valid)
    keys = jax.random.split(key, ANSWER_TOKENS)
    first = jlogp.sample_tokens(keys[0], model.logits(repeat(hidden[:, -1])), top_k=TOP_K)

    def next_token(carry, key):
        sample, cache = carry
        logits, cache = model.step(cache, sample.tokens[:, None])
        sample = jlogp.sample_tokens(key, logits, top_k=TOP_K)
        return (sample, cache), sample

    _, rest = jax.lax.scan(next_token, (first, jax.tree.map(repeat, cache)), keys[1:])
    completions = jax.tree.map(lambda x, xs: jnp.stack([x, *xs], axis=1), first, rest)
    return Rollout(repeat(prompts), repeat(valid), completions)


def policy_loss(model: llama.Llama, rollout: Rollout, rewards: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The loss, and how far the importance ratio gets from 1."""
    sample = rollout.completions
    tokens = jnp.concatenate([rollout.prompts, sample.tokens[:, :-1]], axis=1)
    valid = jnp.pad(rollout.valid, ((0, 0), (0, ANSWER_TOKENS - 1)), constant_values=1)
    logits = model.logits(model.model(tokens, valid)[:, -ANSWER_TOKENS:])
    # With the sampler's support, each token is scored under the very distribution that it was drawn from.
    logprobs = jlogp.token_logprobs(logits, sample.tokens, support=sample.support)
    losses = rl.clipped_policy_loss(logprobs, sample.logprobs, rl.group_advantages(rewards, GROUP_SIZE))
    return losses.mean(), jnp.abs(jnp.expm1(logprobs - sample.logprobs)).max()


@nnx.jit
def update(model: llama.Llama, optimizer: nnx.Optimizer, rollout: Rollout, rewards: jax.Array) -> jax.Array:
    grad = nnx.grad(policy_loss, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True)
    grads, ratio_error = grad(model, rollout, rewards)
    optimizer.update(model, grads)
    return ratio_error


def attempt(model: llama.Llama, tokenizer: llama.Tokenizer, key: jax.Array, batch: dict) -> tuple[Rollout, np.ndarray]:
    rollout = roll_out(model, key, batch["tokens"], batch["valid"])
    texts = map(tokenizer.decode, np.asarray(rollout.completions.tokens))
    return rollout, np.float32(list(map(reward, texts, batch["answer"].repeat(GROUP_SIZE))))


def evaluate(model: llama.Llama, tokenizer: llama.Tokenizer, questions: Questions) -> float:
    batches = enumerate(questions.batches(PROMPTS_PER_STEP))
    return float(np.mean([attempt(model, tokenizer, jax.random.key(i), batch)[1] for i, batch in batches]))


def plot(rewards: list[float], held_out: dict[int, float], path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(rewards, color="C0", alpha=0.25)
    axes.plot(list(training.smooth(rewards, 0.7)), color="C0", label="training prompts, smoothed")
    axes.plot(list(held_out), list(held_out.values()), "o-", color="C1", label="held-out prompts")
    axes.set(xlabel="Updates", ylabel="Share of right answers", ylim=(0, 1.02))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/grpo"), help="gets the adapter and reward.png")
    flags = parser.parse_args(argv)
    if flags.steps < 1:
        parser.error("--steps must be at least 1")
    flags.output.mkdir(parents=True, exist_ok=True)

    model, tokenizer = llama.load_model(flags.model), llama.Tokenizer(flags.model)
    lora.apply_lora(model, ["q_proj", "v_proj"], rank=8, alpha=16, rngs=nnx.Rngs(flags.seed))
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(flags.learning_rate))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.LoRAParam)
    questions, held_out_questions = split_questions(tokenizer, held_out=8 * PROMPTS_PER_STEP)
    batches = questions.batches(PROMPTS_PER_STEP, seed=flags.seed, epochs=None)

    history, held_out = [], {0: evaluate(model, tokenizer, held_out_questions)}
    for step in (progress := tqdm(range(1, flags.steps + 1))):
        key = jax.random.fold_in(jax.random.key(flags.seed), step)
        rollout, rewards = attempt(model, tokenizer, key, next(batches))
        ratio_error = update(model, optimizer, rollout, rewards)
        history.append(rewards.mean())
        if step == 1:
            progress.write(f"First update: every importance ratio is within {ratio_error:.1e} of 1.")
        if step % EVALUATE_EVERY == 0 or step == flags.steps:
            held_out[step] = evaluate(model, tokenizer, held_out_questions)
        progress.set_postfix(reward=history[-1], held_out=held_out[max(held_out)])

    lora.save_peft(model, flags.output, base_model=flags.model)
    plot(history, held_out, flags.output / "reward.png")
    print(f"Held-out reward: {held_out[0]:.2f} before, {held_out[flags.steps]:.2f} after. Saved in {flags.output}.")


if __name__ == "__main__":
    main()
