"""The loops over tiles: blocks of live rows and windows of columns, in either order."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import vary_like
from jlogp._sweep.batch import Batch, Grads, zero_sums
from jlogp._sweep.bfloat16 import move
from jlogp._sweep.plan import Plan
from jlogp._sweep.rows import Blocks, live_blocks, loop, map_rows, to_token_order
from jlogp._sweep.source import VOCAB_AXIS

Carry = TypeVar("Carry")
State = TypeVar("State")


def fold_columns(fn: Callable[[Batch, Array | int, Carry], Carry], batch: Batch, width: int, carry: Carry) -> Carry:
    """Fold `fn(window, start, carry)` over the columns, last window first: a later write replaces its overlap."""
    steps = -(-batch.size // width)
    if steps == 1:
        return fn(*batch.window(0, batch.size), carry)
    body = lambda i, carry: fn(*batch.window(steps - 1 - i, width), carry)  # noqa: E731
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), body, vary_like(carry, batch))


Step = Callable[[Batch, State], tuple[State, Grads]]


def walk(
    step: Step[State], batch: Batch, plan: Plan, start: Callable[[int], State], blank: State, column_grads: Grads
) -> tuple[State, Grads]:
    """Run `step(tile, state) -> (state, column gradients)` on every tile that has a live row.

    `start(n)` is the first state of `n` rows. Returns each row's last state, typed as `blank`, and the column
    gradients summed over rows, typed as `column_grads`.
    """
    if plan.lengths or (plan.columns < batch.size and (plan.rows < len(batch.live) or jax.tree.leaves(column_grads))):
        return _columns_then_rows(step, batch, plan, start, blank, column_grads)

    def row_block(block: Batch, sums: Grads) -> tuple[State, Grads]:
        def tile(window: Batch, _: Array | int, carry: tuple[State, Grads]) -> tuple[State, Grads]:
            state, grads = step(window, carry[0])
            return state, jax.tree.map(jnp.add, carry[1], grads)

        return fold_columns(tile, block, plan.columns, (start(len(block.live)), sums))

    states, sums = map_rows(row_block, batch, plan.rows, blank, zero_sums(batch, column_grads))
    return states, jax.tree.map(lambda total, like: total.astype(like.dtype), sums, column_grads)


def _columns_then_rows(
    step: Step[State], batch: Batch, plan: Plan, start: Callable[[int], State], blank: State, column_grads: Grads
) -> tuple[State, Grads]:
    """Each window of the head is sliced once, and its gradient is complete, and rounded, before the next."""
    blank_row = jax.tree.map(lambda x: x[:1], blank)

    def run(blocks: Blocks) -> tuple[State, Grads]:
        # Every column is written, so they need not be cleared first.
        grads = vary_like(jax.tree.map(_empty_like, column_grads), batch)
        states = vary_like(start(max(blocks.rows.size, 0 if blocks.alone else len(batch.live))), batch)
        states, grads = _fold_blocks(step, batch, blocks, plan.columns, (states, grads))
        return jax.tree.map(functools.partial(to_token_order, batch.live, blocks.slot), states, blank_row), grads

    blocks = live_blocks(batch, min(plan.rows, len(batch.live)))
    if not plan.lengths:
        return run(blocks)
    step = jax.jit(step)  # Traced once for all the branches that share a shape.
    counts = sorted({-(-len(blocks.rows) * (i + 1) // plan.lengths) for i in range(plan.lengths)})
    branches = [functools.partial(lambda count: run(blocks.first(count, plan.stack)), count) for count in counts]
    return lax.switch(jnp.sum(blocks.filled > jnp.array(counts)), branches)


def _fold_blocks(
    step: Step[State], batch: Batch, blocks: Blocks, width: int, carry: tuple[State, Grads]
) -> tuple[State, Grads]:
    rows = blocks.rows.shape[1]

    def column_window(window: Batch, first: Array | int, carry: tuple[State, Grads]) -> tuple[State, Grads]:
        def tile(i: Array, carry: tuple[State, Grads]) -> tuple[State, Grads]:
            state = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * rows, rows), carry[0])
            state, grads = step(window.take_rows(blocks.rows[i]), state)
            states = jax.tree.map(lambda x, new: lax.dynamic_update_slice_in_dim(x, new, i * rows, 0), carry[0], state)
            return states, jax.tree.map(jnp.add, carry[1], grads)

        if blocks.alone:
            states, sums = step(window, carry[0])
        else:
            states, sums = loop(blocks.filled, tile, (carry[0], zero_sums(window, carry[1])))
        return states, put_columns(carry[1], sums, first)

    return fold_columns(column_window, batch.take_rows(blocks.rows[0]) if blocks.alone else batch, width, carry)


def _empty_like(x: Array) -> Array:
    return lax.empty(x.shape, x.dtype)


def put_columns(grads: Grads, windows: Grads, first: Array | int) -> Grads:
    def put(name: str, x: Array, window: Array) -> Array:
        update = functools.partial(lax.dynamic_update_slice_in_dim, axis=VOCAB_AXIS[name])
        return move(lambda i, x, new: update(x, new, i), first, x, window.astype(x.dtype))

    return tuple({k: put(k, x, new[k]) for k, x in old.items()} for old, new in zip(grads, windows, strict=True))
