"""The loops over tiles: blocks of live rows and windows of columns, in either order."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.xla.plan import Budget, Plan, derived_window
from jlogp._backends.xla.rows import live_blocks, map_rows, to_token_order
from jlogp._base.bfloat16 import move
from jlogp._logits.heads import Role, map_parts, only
from jlogp._sweep.batch import Batch, Inputs, slice_columns
from jlogp._sweep.tile import Products, multiply

Carry = TypeVar("Carry")
State = TypeVar("State")
Step = Callable[[Batch, State], tuple[State, Any]]
Place = tuple[Any, Any]  # A tile's first row, counted among the visited rows, and its first column.


def fold_columns(fn: Callable[[Batch, Array | int, Carry], Carry], batch: Batch, width: int, carry: Carry) -> Carry:
    """Fold `fn(window, start, carry)` over the columns, last window first: a later write replaces its overlap."""
    steps = -(-batch.columns // width)
    if steps == 1:
        return fn(*batch.window(0, batch.columns), carry)
    return lax.fori_loop(
        jnp.int32(0), jnp.int32(steps), lambda i, carry: fn(*batch.window(steps - 1 - i, width), carry), carry
    )


def products_of(budget: Budget, tile: Batch) -> Products:
    """`multiply`, but a tile of whole rows derives its matrix a window at a time."""
    if (width := derived_window(budget, tile)) == tile.columns:
        return multiply(tile)

    def put(window: Batch, start: Array | int, products: Products) -> Products:
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, 1), products, multiply(window)
        )

    blank = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), jax.eval_shape(multiply, tile))
    return fold_columns(put, tile, width, blank)


def walk(step: Step[State], batch: Batch, plan: Plan, blank: State, shared: Any = None) -> tuple[State, Any]:
    """Run `step(tile, state) -> (state, gradients of shared arrays)` on every tile that has a live row.

    A row's first state is the first row of `blank`, in the dtype of sums. Returns each row's last state, typed as
    `blank`, and the gradients summed over all tiles, typed as `shared`.
    """

    def row_block(block: Batch, sums: Any) -> tuple[State, Any]:
        def tile(window: Batch, _: Array | int, carry: tuple[State, Any]) -> tuple[State, Any]:
            state, grads = step(window, carry[0])
            return state, jax.tree.map(jnp.add, carry[1], grads)

        return fold_columns(tile, block, plan.columns, (_first_states(batch, blank, block.rows), sums))

    if plan.columns < batch.columns and (plan.rows < batch.rows or jax.tree.leaves(shared)):
        return columns_then_rows(lambda tile, state, *_: (*step(tile, state), None), batch, plan, blank, shared)[:2]
    states, sums = map_rows(row_block, batch, plan.rows, blank, zero_sums(shared, batch.dtype))
    return states, _typed_as(shared, sums)


def columns_then_rows(
    step: Callable[[Batch, State, Place, Carry], tuple[State, Any, Carry]],
    batch: Batch,
    plan: Plan,
    blank: State,
    shared: Any,
    carry: Any = None,
    visited: Array | None = None,
) -> tuple[State, Any, Carry]:
    """`walk` with the columns outermost, so that each window of the head is sliced once and its gradient rounded once.

    Here `step` is also told the tile's place, and passes on a `carry`. The rows are those `visited`, or the live ones.
    """
    blocks, rows = live_blocks(batch.live if visited is None else visited, plan.rows), plan.rows
    compacted = batch.take_rows(blocks.rows.ravel()) if plan.compacts_once else None

    def column_window(window: Batch, first: Array | int, carried: tuple[State, Any, Carry]) -> tuple[State, Any, Carry]:
        def tile(i: Array, carried: tuple[State, Any, Carry]) -> tuple[State, Any, Carry]:
            def cut(x: Array) -> Array:
                return lax.dynamic_slice_in_dim(x, i * rows, rows)

            if compacted is None:
                some = window.take_rows(blocks.rows[i])
            else:
                some = map_parts(lambda x, role: cut(x) if role.tokens else x, window)
            state, grads, carry = step(some, jax.tree.map(cut, carried[0]), (i * rows, first), carried[2])
            states = jax.tree.map(
                lambda x, new: lax.dynamic_update_slice_in_dim(x, new, i * rows, 0), carried[0], state
            )
            return states, jax.tree.map(jnp.add, carried[1], grads), carry

        zeros = zero_sums(slice_columns(shared, 0, plan.columns), batch.dtype)
        states, sums, carry = lax.fori_loop(0, blocks.filled, tile, (carried[0], zeros, carried[2]))
        return states, put_columns(carried[1], sums, first), carry

    # Every column is written, so they need not be cleared first.
    sums = map_parts(lambda x, role: lax.empty(x.shape, x.dtype) if role.vocab else x.astype(batch.dtype), shared)
    carried = _first_states(batch, blank, blocks.rows.size), sums, carry
    states, sums, carry = fold_columns(column_window, compacted or batch, plan.columns, carried)
    states = jax.tree.map(functools.partial(to_token_order, batch.live, blocks.slot), states, blank)
    return states, _typed_as(shared, sums), carry


def _first_states(batch: Batch, blank: State, rows: int) -> State:
    first = jax.tree.map(lambda x: x[0].astype(batch.dtype) if x.itemsize < 4 else x[0], blank)
    return jax.tree.map(lambda x: lax.broadcast(x, (rows,)), first)


def _typed_as(like: Any, sums: Any) -> Any:
    return jax.tree.map(lambda total, like: total.astype(like.dtype), sums, like)


def put_columns(grads: Any, window: Any, first: Array | int) -> Any:
    """Write a window's gradients. Those of arrays that serve all columns are added."""

    def put(x: Array, role: Role, new: Array) -> Array:
        if role.vocab is None:
            return x + new
        update = functools.partial(lax.dynamic_update_slice_in_dim, axis=role.vocab % x.ndim)
        return move(lambda i, x, new: update(x, new, i), first, x, new.astype(x.dtype))

    return map_parts(put, grads, window)


def zero_sums(like: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), like)


def split(grads: Inputs) -> tuple[Inputs, Inputs]:
    """The gradients of the rows' own arrays, and of those that all rows share."""
    return only(lambda role: role.tokens, grads), only(lambda role: not role.tokens, grads)
