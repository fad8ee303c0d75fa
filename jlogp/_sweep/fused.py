"""A trained head in three matmuls: when the loss is known, a block's gradient follows its forward pass at once.

The loss only predicts the cotangents. The backward pass checks them against the real ones, so a loss that mixes
tokens, or a second use of the statistics, costs time and never accuracy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import vary_like
from jlogp._sweep.backward import join, pull_back, split, with_cotangents
from jlogp._sweep.batch import Batch, Grads, zero_sums
from jlogp._sweep.forward import Job, Summary, absorb, empty_summary
from jlogp._sweep.forward import forward as plain_forward
from jlogp._sweep.plan import Plan, on_platform, stashed_tiles
from jlogp._sweep.rows import map_rows
from jlogp._sweep.source import VOCAB_AXIS
from jlogp._sweep.walk import fold_columns, put_columns


class Guess(NamedTuple):
    summary: Summary
    live: Array
    effects: Array  # Of the cotangents that each block used.
    grads: Grads  # Not rounded yet.
    made: Array  # False on a platform where guessing does not pay. XLA folds this constant, and drops the rest.


# (a block of rows, their summary) -> the block with predicted cotangents
Predictor = Callable[[Batch, Summary], Batch]


def forward(job: Job, batch: Batch, zeros: Grads) -> tuple[Summary, Guess]:
    def run(batch: Batch, predictor: Predictor, blank: Any, sums: Grads, plan: Plan | None) -> Any:
        if plan is None:
            return (plain_forward(job, batch)[0], *blank[1:]), sums, vary_like(jnp.array(False), batch)

        def block(rows: Batch, carry: tuple[Grads, Array]) -> tuple[Any, tuple[Grads, Array]]:
            summary, stash = _stash(job, rows, plan.columns, carry[1])
            rows = predictor(rows, summary)
            row_grads, sums = _gradients(job, rows, plan.columns, stash, zeros, carry[0])
            return (summary, row_grads, effects(summary, rows.cotangents)), (sums, stash)

        stash = vary_like(lax.empty((-(-batch.size // plan.columns), plan.rows, plan.columns), batch.dtype), batch)
        results, (sums, _) = map_rows(block, batch, plan.rows, blank, (sums, stash))
        return results, sums, vary_like(jnp.array(True), batch)

    choose = functools.partial(stashed_tiles, sources=batch.sources, tokens=len(batch.live))
    return guess(job, batch, zeros, lambda *args: on_platform(functools.partial(run, *args), choose))


def guess(job: Job, batch: Batch, zeros: Grads, run: Callable[..., Any]) -> tuple[Summary, Guess]:
    """`run(batch, predictor, blank, sums)` gives the rows' summary, gradients and `effects`, then the columns'
    gradients, and `Guess.made`.

    `batch.predict(summary)` gives the cotangents of all rows' summaries, each from that row's alone.
    """
    predict, tokens = batch.predict, len(batch.live)
    batch = dataclasses.replace(batch, given=vary_like(jnp.arange(tokens), batch))
    blank = vary_like(empty_summary(job, batch, tokens), batch)
    row_zeros, column_zeros = jax.tree.map(lambda x: x.astype(batch.dtype), split(batch, zeros))

    def predictor(rows: Batch, summary: Summary) -> Batch:
        index = jnp.where(rows.live, rows.given, tokens)
        everyone = jax.tree.map(lambda whole, x: whole.at[index].set(x, mode="drop"), blank, summary)
        return with_cotangents(rows, summary, jax.tree.map(lambda ct: ct[rows.given], predict(everyone)))

    blanks = blank, row_zeros, jnp.zeros_like(blank.picked, shape=(tokens, 3))
    (summary, row_grads, used), sums, made = run(
        batch, predictor, vary_like(blanks, batch), zero_sums(batch, column_zeros)
    )
    return summary, Guess(summary, batch.live, used, join((row_grads, sums)), made)


def effects(summary: Summary, cotangents: Summary) -> Array:
    """`[N, 3]`: about how much each cotangent adds to a row's gradient."""
    (_, *sums), total = cotangents.moments[0], summary.moments[0].total[:, None]
    terms = [cotangents.picked, *(None if ct is None else ct[:, None] * total for ct in sums)]
    return jnp.hstack([jnp.zeros_like(total) if x is None else x for x in terms])


def _stash(job: Job, rows: Batch, width: int, stash: Array) -> tuple[Summary, Array]:
    def tile(window: Batch, start: Array | int, carry: tuple[Summary, Array]) -> tuple[Summary, Array]:
        raw = window.sources[0].raw()
        return absorb(job, window, [raw], carry[0])[0], lax.dynamic_update_index_in_dim(
            carry[1], raw, -(-start // width), 0
        )

    return fold_columns(tile, rows, width, (empty_summary(job, rows, len(rows.live)), stash))


def _gradients(job: Job, rows: Batch, width: int, stash: Array, like: Grads, sums: Grads) -> tuple[Grads, Grads]:
    def tile(window: Batch, start: Array | int, carry: tuple[Grads, Grads]) -> tuple[Grads, Grads]:
        row_grads, (grads,) = split(window, pull_back(job, window, [stash[-(-start // width)]], like))
        totals = {
            k: lax.dynamic_slice_in_dim(x, start, width, VOCAB_AXIS[k]) + grads[k] for k, x in carry[1][0].items()
        }
        return jax.tree.map(jnp.add, carry[0], row_grads), put_columns(carry[1], (totals,), start)

    return fold_columns(tile, rows, width, (zero_sums(rows, split(rows, like)[0]), sums))


def backward(batch: Batch, zeros: Grads, guess: Guess, exact: Callable[[], Grads]) -> Grads:
    """The guessed gradients, scaled, if the real cotangents are a multiple of the predicted ones; else `exact()`."""
    real, predicted = jnp.where(guess.live[:, None], effects(guess.summary, batch.cotangents), 0), guess.effects
    largest = jnp.argmax(jnp.abs(predicted))
    scale = jnp.where(predicted.ravel()[largest] == 0, 0, real.ravel()[largest] / predicted.ravel()[largest])
    slack = 32 * jnp.finfo(batch.dtype).eps * jnp.abs(real).sum(axis=1, keepdims=True)
    scaled = lambda: jax.tree.map(lambda x, like: (scale * x).astype(like.dtype), guess.grads, zeros)  # noqa: E731
    return lax.cond(guess.made & jnp.all(jnp.abs(real - scale * predicted) <= slack), scaled, exact)
