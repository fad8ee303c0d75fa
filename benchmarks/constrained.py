"""Constrained decoding on a real model, beside a loop that masks full logits at every token, and transformers.

    python -m benchmarks constrained [--parts generate score build wide] [--batch 1 16] [--dtype bfloat16]

Every way is greedy and starts from a prompt that is already in its KV cache. transformers runs if it is installed.
"""

import argparse
import copy
import functools
import importlib.util
import itertools
import json
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jlogp
from benchmarks import harness
from benchmarks.harness import Way
from examples import llama
from jlogp.constrained import TokenTrie, generate, score_options

FIELDS = {
    "customer_sentiment": ["positive", "negative", "mixed"],
    "product_category": ["kitchen", "clothing", "electronics"],
    "next_action": ["thank", "refund", "replace"],
}
OPTIONS = {
    "JSON": [
        json.dumps(dict(zip(FIELDS, values, strict=True)) | {"version": 1})
        for values in itertools.product(*FIELDS.values())
    ],
    "digits": ["".join(digits) for digits in itertools.product("123", repeat=8)],  # every token is a choice
}
REVIEWS = [
    f"The {product} {verdict}."
    for verdict in ["is wonderful", "broke after 2 days", "is fine but came late", "was the wrong size"]
    for product in ["kettle", "wool jacket", "phone charger", "frying pan"]
]


class Task(NamedTuple):
    prompts: np.ndarray  # [B, T], padded on the left
    valid: np.ndarray
    options: list[list[int]]
    eos_id: int

    @property
    def longest(self) -> int:
        return max(map(len, self.options))


class Automaton(NamedTuple):
    """The usual trie, with a state for every prefix. A finished state allows only the end token, and keeps itself."""

    allowed: np.ndarray  # [states, K], repeating tokens to fill a row
    following: np.ndarray
    finished: np.ndarray


def next_tokens(task: Task) -> dict[tuple[int, ...], list[int]]:
    table: dict[tuple[int, ...], set[int]] = {}
    for option in task.options:
        for depth, token in enumerate([*option, task.eos_id]):
            table.setdefault(tuple(option[:depth]), set()).add(token)
    return {prefix: sorted(tokens) for prefix, tokens in table.items()}


def automaton(task: Task) -> Automaton:
    table = next_tokens(task)
    states = {prefix: state for state, prefix in enumerate(table)}
    width = max(map(len, table.values()))
    allowed = [np.resize(tokens, width).tolist() for tokens in table.values()]
    following = [[states.get((*prefix, token), state) for token in allowed[state]] for prefix, state in states.items()]
    finished = [tokens == [task.eos_id] for tokens in table.values()]
    return Automaton(np.array(allowed), np.array(following), np.array(finished))


def masked_loop(task: Task, model: llama.Llama, cache: llama.Cache, logits: Array, trie: Automaton) -> tuple:
    """The common way, at its best: the first logits are given, and the last token is never read."""
    rows = jnp.arange(len(logits))

    def pick(logits: Array, state: Array) -> tuple[Array, Array]:
        mask = jnp.zeros(logits.shape, bool).at[rows[:, None], trie.allowed[state]].set(True)
        token = jnp.where(mask, logits, -jnp.inf).argmax(axis=1)
        return token, trie.following[state, (trie.allowed[state] == token[:, None]).argmax(axis=1)]

    def step(carry: tuple) -> tuple:
        state, tokens, calls, cache = carry
        logits, cache = model.step(cache, tokens[:, calls, None])
        token, state = pick(full_logits(model, logits.hidden), state)
        return state, tokens.at[:, calls + 1].set(token), calls + 1, cache

    token, state = pick(logits, jnp.zeros_like(rows))
    tokens = jnp.full((len(rows), task.longest), task.eos_id).at[:, 0].set(token)
    _, tokens, calls, _ = lax.while_loop(lambda carry: ~trie.finished[carry[0]].all(), step, (state, tokens, 0, cache))
    return tokens, calls


def full_logits(model: llama.Llama, hidden: Array) -> Array:
    """A lone bf16 row goes in twice, as in the decoder's own layers."""
    doubled = len(hidden) == 1 and hidden.dtype == jnp.bfloat16
    return model.logits(jnp.concatenate([hidden, hidden]) if doubled else hidden).materialize()[: len(hidden)]


def ours(task: Task, options: dict, model: llama.Llama, cache: llama.Cache, hidden: Array, trie: TokenTrie) -> tuple:
    result = generate(jax.random.key(0), model.step, cache, model.logits(hidden), trie, temperature=0, **options)
    return result.tokens[:, : task.longest], result.model_calls


@functools.cache
def torch_model(dtype: str):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(llama.DEFAULT_MODEL, dtype=dtype)


def transformers_generate(task: Task, dtype: str):
    """Its `generate` must read the prompt's last token itself, so it makes one call more than the masked loop."""
    import torch

    model, table, start = torch_model(dtype), next_tokens(task), task.prompts.shape[1]
    tokens, mask = torch.tensor(task.prompts).long(), torch.tensor(task.valid).long()
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        cache = model.model(tokens[:, :-1], mask[:, :-1], positions[:, :-1], use_cache=True).past_key_values

    def run() -> tuple:
        output = model.generate(
            tokens,
            attention_mask=mask,
            cache=copy.deepcopy(cache),
            do_sample=False,
            max_new_tokens=task.longest,
            prefix_allowed_tokens_fn=lambda _, row: table.get(tuple(row[start:].tolist()), [task.eos_id]),
        )[:, start:].numpy()
        calls = output.shape[1]
        return np.pad(output, ((0, 0), (0, task.longest - calls)), constant_values=task.eos_id), calls

    return run


def prepare(model: llama.Llama, name: str, batch: int) -> tuple[Task, TokenTrie, llama.Cache, Array]:
    tokenizer = llama.Tokenizer()
    reviews = itertools.islice(itertools.cycle(REVIEWS), batch)
    prompts = [tokenizer.encode(tokenizer.chat(f"Describe this review as {name}: {review}")) for review in reviews]
    task = Task(*llama.left_pad(prompts), [tokenizer.encode(option) for option in OPTIONS[name]], tokenizer.eos_id)
    cache = model.new_cache(batch, task.prompts.shape[1] + task.longest)
    hidden, cache = jax.jit(llama.Decoder.extend)(model.model, cache, task.prompts, task.valid)
    return task, TokenTrie.from_sequences(task.options, eos_id=task.eos_id), cache, hidden[:, -1]


def generate_cell(model: llama.Llama, name: str, batch: int, rounds: int) -> list[list]:
    task, trie, cache, hidden = prepare(model, name, batch)
    calls = {}

    def way(label: str, fn, *args, jit: bool = True) -> tuple[str, Way]:
        def view(output: tuple) -> Array:
            tokens, calls[label] = output
            return tokens

        return label, Way(fn, *args, jit=jit, view=view)

    table, logits = jax.device_put(automaton(task)), full_logits(model, hidden)
    ways = [
        way("jlogp", functools.partial(ours, task, {}), model, cache, hidden, trie),
        way(
            "jlogp, exact widths",
            functools.partial(ours, task, {"width": trie.run_lengths()}),
            model,
            cache,
            hidden,
            trie,
        ),
        way("masked loop", functools.partial(masked_loop, task), model, cache, logits, table),
    ]
    if importlib.util.find_spec("transformers"):
        ways.append(way("transformers", transformers_generate(task, model.dtype.name), jit=False))
    # In f32 every way must give the same tokens. In bf16, rounding may turn a close choice.
    results = harness.compare(dict(ways), rounds=rounds, tolerance=0 if model.dtype == jnp.float32 else np.inf)
    return [
        [
            f"{name}, {task.longest} tokens, batch {batch}" if label == "jlogp" else "",
            label,
            int(calls[label]),
            harness.milliseconds(result.seconds),
            f"{result.seconds / results['jlogp'].seconds:.2f}x",
            "" if result.compile_seconds is None else f"{result.compile_seconds:.1f}",
            {None: "", 0: "yes"}.get(result.error, "no"),
        ]
        for label, result in results.items()
    ]


def benchmark_generate(args: argparse.Namespace) -> str:
    model = llama.load_model(dtype=args.dtype)
    cells = itertools.product(args.options, args.batch)
    rows = [row for name, batch in cells for row in generate_cell(model, name, batch, args.rounds)]
    return harness.table(["Options", "Way", "Model calls", "Time, ms", "Ratio", "Compile, s", "Same tokens"], rows)


def benchmark_score(args: argparse.Namespace) -> str:
    """`score_options` beside one batch that holds every option in full, each on a copy of the prompt's cache."""
    model = llama.load_model(dtype=args.dtype)
    task, trie, cache, hidden = prepare(model, "JSON", batch=1)
    labels = np.array([[*row, task.eos_id] + [-100] * (task.longest - len(row)) for row in task.options])

    def shared(step: Callable, model: llama.Llama, cache: llama.Cache, hidden: Array) -> Array:
        return score_options(jax.tree_util.Partial(step, model), cache, model.logits(hidden), trie)[0]

    def each_in_full(model: llama.Llama, cache: llama.Cache, hidden: Array) -> Array:
        cache, hidden = jax.tree.map(lambda x: jnp.repeat(x, len(labels), axis=0), (cache, hidden))
        later, _ = model.model.extend(cache, labels[:, :-1], labels[:, 1:] >= 0)
        return jlogp.token_logprobs(model.logits(jnp.concatenate([hidden[:, None], later], axis=1)), labels).sum(1)

    ways = {
        "jlogp": Way(functools.partial(shared, llama.Llama.extend), model, cache, hidden),
        "jlogp, a token a call": Way(functools.partial(shared, llama.Llama.step), model, cache, hidden),
        "each in full": Way(each_in_full, model, cache, hidden),
    }
    return harness.report({f"{len(labels)} JSON options": harness.compare(ways, rounds=args.rounds)})


def benchmark_build(args: argparse.Namespace) -> str:
    rows = []
    for count in [100_000, 1_000_000]:
        # Zipf's law gives shared prefixes and wide nodes, as real names have.
        rng = np.random.default_rng(0)
        tokens = rng.zipf(1.3, (count, 12)) % 50_000 + 1
        options = [row[:length] for row, length in zip(tokens.tolist(), rng.integers(8, 13, count), strict=True)]
        build = functools.partial(TokenTrie.from_sequences, options, eos_id=0)
        seconds = harness.compare({"build": Way(build, jit=False)}, rounds=args.rounds)["build"].seconds
        tracemalloc.start()
        trie = build()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(trie))
        rows.append([f"{count:,}", f"{seconds:.2f}", f"{size / harness.MIB:.0f}", f"{peak / harness.MIB:.0f}"])
    return harness.table(["Options of 8 to 12 tokens", "Time, s", "Trie, MiB", "Peak while building, MiB"], rows)


def benchmark_wide(args: argparse.Namespace) -> str:
    """A step's cost with a free model: the time that 1000 more choices add, below a narrow root and a wide one."""
    batch, vocabulary, steps = 16, 65_536, 1000
    table = jax.random.normal(jax.random.key(0), (vocabulary, 576))
    hidden = jnp.ones((batch, 576))

    def run(table: Array, bias: Array, trie: TokenTrie) -> Array:
        logits = jlogp.lazy_logits(hidden, embedding=table, bias=bias)
        return generate(jax.random.key(0), lambda state, *_: (logits, state), (), logits, trie).model_calls

    bias = jnp.zeros(vocabulary).at[1].set(1e4)  # every row takes token 1, down the one deep path
    ways = {}
    for children, depth in itertools.product([2, 50_000], [0, steps]):
        options = [[token] for token in range(1, children + 1)] + [[1] * n for n in range(2, depth + 2)]
        trie = TokenTrie.from_sequences(options, eos_id=0)
        ways[f"{children} {depth}"] = Way(run, table, bias, trie, check=False)
    seconds = {name: result.seconds for name, result in harness.compare(ways, rounds=args.rounds).items()}
    rows = [
        [
            f"{n:,}",
            *map(harness.milliseconds, (seconds[f"{n} 0"], (seconds[f"{n} {steps}"] - seconds[f"{n} 0"]) / steps)),
        ]
        for n in [2, 50_000]
    ]
    return harness.table(["Children of the root", "First choice, ms", "Each later choice, ms"], rows)


def main(argv: list[str]) -> None:
    parts = {"generate": benchmark_generate, "score": benchmark_score, "build": benchmark_build, "wide": benchmark_wide}
    parser = argparse.ArgumentParser(prog="python -m benchmarks constrained", description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=list(OPTIONS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    print(harness.machine())
    for part in args.parts:
        print(f"\n{parts[part](args)}", flush=True)
