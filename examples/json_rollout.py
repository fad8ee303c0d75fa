"""Sample JSON under a schema, replay it under the same token masks, and take one policy step with LoRA.

The masks come from the grammar engine outlines-core.

pip install ".[examples]"  # On a GPU or TPU, add its extra too, as in ".[examples,cuda13]".
python examples/json_rollout.py
"""

import argparse
import json
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
import outlines_core
from flax import nnx

import jlogp
from jlogp import lora, rl

FIELDS = {
    "name": {"type": "string", "pattern": "^[a-z]{1,10}$"},
    "legs": {"enum": [0, 2, 4, 6, 8]},
    "flies": {"enum": [True, False]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
ANIMALS = [{"name": "spider", "legs": 8, "flies": False}, {"name": "eagle", "legs": 2, "flies": True}]
GROUP_SIZE = 4
MAX_TOKENS = 64  # The schema's longest text fits in this, even at one character a token.


def compile_schema(schema: dict, tokenizer: llama.Tokenizer, vocab_size: int) -> outlines_core.Index:
    """The engine's automaton over the model's tokens. It needs a byte-level tokenizer, whose tokens decode alone."""
    ids_by_text: dict[str, list[int]] = {}
    for token in range(vocab_size):
        text = tokenizer.decode([token])
        # A token that holds only part of a character has no text of its own, so it is never allowed.
        if text and "\N{REPLACEMENT CHARACTER}" not in text and token != tokenizer.eos_id:
            ids_by_text.setdefault(text, []).append(token)
    regex = outlines_core.json_schema.build_regex_from_schema(json.dumps(schema))
    return outlines_core.Index(regex, outlines_core.Vocabulary(tokenizer.eos_id, ids_by_text))


class Rollout(NamedTuple):
    prompts: np.ndarray  # [B, P], padded on the left
    valid: np.ndarray
    tokens: np.ndarray  # [B, T]
    logprobs: np.ndarray
    live: np.ndarray  # True up to and including each row's end token
    allowed: np.ndarray  # [B, T, words], one bit for each token of the vocabulary


@jax.jit
def draw(
    model: llama.Llama, key: jax.Array, cache: llama.Cache, tokens: jax.Array, valid: jax.Array, allowed: jax.Array
) -> tuple[jlogp.Sample, llama.Cache]:
    logits, cache = model.step(cache, tokens, valid)
    return jlogp.sample_tokens(key, logits, allowed=allowed), cache


def roll_out(
    model: llama.Llama, index: outlines_core.Index, key: jax.Array, prompts: np.ndarray, valid: np.ndarray, eos_id: int
) -> Rollout:
    """One completion of each prompt. The loop is in Python, because the engine must see each token on the host."""
    guides, live = [outlines_core.Guide(index) for _ in prompts], np.ones(len(prompts), bool)
    cache = model.new_cache(len(prompts), prompts.shape[1] + MAX_TOKENS)
    block, steps = (prompts, valid), []
    for step_key in jax.random.split(key, MAX_TOKENS):
        # A row that has ended keeps the mask of its last step, and what it draws is ignored.
        allowed = np.zeros((len(prompts), -(-model.config.vocab_size // 32)), np.int32)
        for guide, words in zip(guides, allowed, strict=True):
            guide.write_mask_into(words.ctypes.data, words.size, words.itemsize)
        sample, cache = draw(model, step_key, cache, *block, allowed)
        tokens = np.asarray(sample.tokens)
        steps.append((tokens, sample.logprobs, live, allowed))
        live = live & (tokens != eos_id)
        if not live.any():
            return Rollout(prompts, valid, *(np.stack(column, axis=1) for column in zip(*steps, strict=True)))
        for row in np.flatnonzero(live):
            guides[row].advance(int(tokens[row]), return_tokens=False)
        block = tokens[:, None], live[:, None]
    raise ValueError(f"A completion has not ended after {MAX_TOKENS} tokens: raise MAX_TOKENS.")


def parse(text: str) -> dict:
    """The object in `text`. It is checked without the engine, against the keywords that `SCHEMA` uses."""

    def fits(value: object, rule: dict) -> bool:
        if "enum" in rule:
            return json.dumps(value) in map(json.dumps, rule["enum"])  # As text, because False == 0 in Python.
        return isinstance(value, str) and re.search(rule["pattern"], value) is not None

    record = json.loads(text)
    has_the_fields = isinstance(record, dict) and record.keys() == FIELDS.keys()
    if not (has_the_fields and all(fits(record[name], rule) for name, rule in FIELDS.items())):
        raise ValueError(f"{text} does not fit the schema.")
    return record


def reward(record: dict, animal: dict) -> float:
    return float(np.mean([record[name] == animal[name] for name in FIELDS]))


def policy_loss(model: llama.Llama, rollout: Rollout, rewards: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The loss, and how far the importance ratio gets from 1."""
    tokens = jnp.concatenate([rollout.prompts, rollout.tokens[:, :-1]], axis=1)
    valid = jnp.concatenate([rollout.valid, rollout.live[:, 1:]], axis=1)
    logits = model.logits(model.model(tokens, valid)[:, -rollout.tokens.shape[1] :])
    advantages = rl.group_advantages(rewards, GROUP_SIZE)
    # With the sampler's masks, each token is scored under the very distribution that it was drawn from.
    options = {"mask": rollout.live, "allowed": rollout.allowed}
    total, stats = jlogp.token_loss(
        rl.clipped_policy_loss, logits, rollout.tokens, rollout.logprobs, advantages, **options
    )
    ratio_errors = jnp.where(rollout.live, jnp.abs(jnp.expm1(stats.logprobs - rollout.logprobs)), 0)
    return total / rollout.live.sum(), ratio_errors.max()


loss_and_grads = nnx.jit(nnx.value_and_grad(policy_loss, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True))


@nnx.jit
def update(model: llama.Llama, optimizer: nnx.Optimizer, grads: nnx.State) -> None:
    optimizer.update(model, grads)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args(argv)

    model, tokenizer = llama.load_model(flags.model), llama.Tokenizer(flags.model)
    lora.apply_lora(model, ["q_proj", "v_proj"], rank=8, alpha=16, rngs=nnx.Rngs(flags.seed))
    optimizer = nnx.Optimizer(model, optax.adam(flags.learning_rate), wrt=nnx.LoRAParam)
    index = compile_schema(SCHEMA, tokenizer, model.config.vocab_size)

    animals = [animal for animal in ANIMALS for _ in range(GROUP_SIZE)]
    questions = [f"Describe the {animal['name']} in JSON: its name, legs, and whether it flies." for animal in animals]
    prompts, valid = llama.left_pad([tokenizer.encode(tokenizer.chat(question)) for question in questions])
    rollout = roll_out(model, index, jax.random.key(flags.seed), prompts, valid, tokenizer.eos_id)
    texts = [tokenizer.decode(row[live][:-1]) for row, live in zip(rollout.tokens, rollout.live, strict=True)]
    rewards = np.float32([reward(parse(text), animal) for text, animal in zip(texts, animals, strict=True)])
    for text, value in zip(texts, rewards, strict=True):
        print(f"{value:.2f}  {text}")
    print(f"All {len(texts)} completions ({rollout.live.sum()} tokens) parse and fit the schema.")

    (before, ratio_error), grads = loss_and_grads(model, rollout, rewards)
    print(f"Replayed under the same masks, every importance ratio is within {ratio_error:.1e} of 1.")
    update(model, optimizer, grads)
    (after, _), _ = loss_and_grads(model, rollout, rewards)
    print(f"Policy loss on this rollout: {before:.4f} before the step, {after:.4f} after.")


if __name__ == "__main__":
    main()
