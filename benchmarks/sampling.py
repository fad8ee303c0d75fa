"""One decode step of `sample_tokens` against plain samplers, and what `allowed` costs. The cells:

decode/{1,16,256}/{f32,bf16,lazy}/{top_p,min_p,row_top_k,static_top_k}   rows, kind of logits, and the one filter
allowed/lazy/{forward,frozen}    `token_logprobs` with a packed mask for each token; frozen is the hidden gradient
allowed/bf16/forward             the same from given logits

The peer "plain-sort" applies the same filter by sorting each row, "plain-top-k" samples from `lax.top_k` with k 50
whatever the filter, "plain-floor" is min-p with no sort, and "plain-call" is jlogp's own call without `allowed`.
The logits are normal with a spread of 3, so top-p keeps far more tokens than it does for a confident model.
TOKENS of --shape applies to the `allowed` cells alone.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jlogp
from benchmarks import core, peers, workload
from benchmarks.harness import Way
from benchmarks.workload import Batch, Cell

SHAPE = (512, 896, 151_936)
DECODE_ROWS = (1, 16, 256)
FILTERS = ("top_p", "min_p", "row_top_k", "static_top_k")
TOP_K, TOP_P, MIN_P = 50, 0.9, 0.05


def filter_arrays(name: str, rows: int) -> dict[str, jax.Array]:
    """The filter as a traced argument. A static `top_k` has none."""
    if name == "row_top_k":
        return {"top_k": jnp.asarray(np.resize([TOP_K, 20, 40, 100], rows), jnp.int32)}
    return {key: jnp.float32(value) for key, value in [("top_p", TOP_P), ("min_p", MIN_P)] if key == name}


def draw(key, logits):
    columns = jax.random.categorical(key, logits)
    return columns, jnp.take_along_axis(jax.nn.log_softmax(logits), columns[:, None], -1)[:, 0]


def plain_sort(key, logits, top_k=None, top_p=None, min_p=None):
    ordered = jnp.sort(logits, descending=True)
    probs = jax.nn.softmax(ordered)
    if top_p is not None:
        kept = jnp.cumsum(probs, -1) - probs < top_p
    elif min_p is not None:
        kept = probs >= min_p * probs[:, :1]
    else:
        kept = jnp.arange(logits.shape[1])[None] < jnp.reshape(top_k, (-1, 1))
    return draw(key, jnp.where(logits >= jnp.where(kept, ordered, jnp.inf).min(-1, keepdims=True), logits, -jnp.inf))


def plain_floor(key, logits, min_p):
    return draw(key, jnp.where(logits >= logits.max(-1, keepdims=True) + jnp.log(min_p), logits, -jnp.inf))


def plain_top_k(key, logits, **unused_filter):
    values, ids = jax.lax.top_k(logits, min(TOP_K, logits.shape[1]))
    columns, logprobs = draw(key, values)
    return jnp.take_along_axis(ids, columns[:, None], -1)[:, 0], logprobs


def ours(key, logits, **filters):
    return jlogp.sample_tokens(key, logits, **filters)[:2]  # A decode step does not read the support.


def head_logits(layout, hidden, head):
    """A lone bf16 row goes in twice, because for one row XLA on the CPU widens the whole head to f32 first."""
    if len(hidden) == 1 and hidden.dtype == jnp.bfloat16:
        return peers.full_logits(jnp.concatenate([hidden, hidden]), head, layout)[:1]
    return peers.full_logits(hidden, head, layout)


def decode_ways(batch: Batch, is_lazy: bool, name: str, flags: argparse.Namespace) -> dict[str, Way]:
    static = {"top_k": TOP_K} if name == "static_top_k" else {}

    def source(layout: str) -> tuple:
        """A peer's function that makes f32 logits, and its arguments."""
        if is_lazy:
            return partial(head_logits, layout), batch.hidden, batch.head(layout)
        return lambda logits: logits.astype(jnp.float32), batch.logits

    as_f32, *inputs = source(flags.layout)

    def log_normaliser(output):
        """Samplers draw different tokens from one key, but with the same filter they share this."""
        tokens, logprobs = output
        return jnp.take_along_axis(as_f32(*inputs), tokens[:, None], -1)[:, 0] - logprobs

    def way(sampler: Callable, make_logits: Callable, *arrays: jax.Array, check: bool = True) -> Way:
        def step(key, filters, *arrays):
            return sampler(key, make_logits(*arrays), **filters, **static)

        return Way(
            step, jax.random.key(0), filter_arrays(name, batch.tokens), *arrays, view=log_normaliser, check=check
        )

    def unchanged(x, head=None):
        return jlogp.lazy_logits(x, **{flags.layout: head}) if is_lazy else x

    # The sort is the slowest way by far, so it runs in one layout only.
    ways = {"jlogp": way(ours, unchanged, *inputs), "plain-sort": way(plain_sort, as_f32, *inputs)}
    for layout in peers.LAYOUTS if is_lazy else [""]:
        setting = f"/{layout}" if layout else ""
        ways[f"plain-top-k{setting}"] = way(plain_top_k, *source(layout), check=bool(static))
        if name == "min_p":
            ways[f"plain-floor{setting}"] = way(plain_floor, *source(layout))
    return ways


def packed_masks(batch: Batch) -> jax.Array:
    """Each token allows its label and a random half of the vocabulary."""
    words = np.random.default_rng(batch.seed).integers(2**32, size=(batch.tokens, -(-batch.vocab // 32)), dtype="u4")
    labels = np.asarray(batch.labels, np.uint32)
    words[np.arange(batch.tokens), labels // 32] |= np.uint32(1) << labels % 32
    return jnp.asarray(words.view(np.int32))


def allowed_ways(batch: Batch, is_lazy: bool, gradients: int, flags: argparse.Namespace) -> dict[str, Way]:
    def logprobs(x, head, labels, allowed):
        logits = jlogp.lazy_logits(x, **{flags.layout: head}) if is_lazy else x
        return jlogp.token_logprobs(logits, labels, allowed=allowed)

    fn = core.differentiated(logprobs, gradients)
    inputs = (batch.hidden, batch.head(flags.layout)) if is_lazy else (batch.logits, None)
    return {
        "jlogp": Way(fn, *inputs, batch.labels, packed_masks(batch)),
        "plain-call": Way(fn, *inputs, batch.labels, None, check=False),
    }


def decode_cells(batch: Batch, flags: argparse.Namespace) -> Iterator[Cell]:
    batches = {dtype: dataclasses.replace(batch, dtype=dtype) for dtype in ("f32", "bf16")} | {"lazy": batch}
    for kind, inputs in batches.items():
        for name in FILTERS:
            yield Cell(
                f"decode/{batch.tokens}/{kind}/{name}", partial(decode_ways, inputs, kind == "lazy", name, flags)
            )


def allowed_cells(batch: Batch, flags: argparse.Namespace) -> Iterator[Cell]:
    for mode in ("forward", "frozen"):
        yield Cell(f"allowed/lazy/{mode}", partial(allowed_ways, batch, True, core.LAZY_MODES[mode], flags))
    yield Cell("allowed/bf16/forward", partial(allowed_ways, dataclasses.replace(batch, dtype="bf16"), False, 0, flags))


def main(argv: list[str]) -> None:
    flags = workload.parse(__doc__, argv, SHAPE)
    for tokens, width, vocab in flags.shape:
        for rows in DECODE_ROWS:
            batch = Batch(rows, width, vocab, flags.dtype)
            workload.time_cells(batch, decode_cells(batch, flags), flags)
        batch = Batch(tokens, width, vocab, flags.dtype)
        workload.time_cells(batch, allowed_cells(batch, flags), flags)
