"""Skip ignored tokens: gather the live rows into blocks at the front, and put their results back in token order."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.bfloat16 import movable, round_to
from jlogp._sweep.batch import Batch, gather_rows
from jlogp._sweep.in_place import Cut, rewrite_rows

Carry = TypeVar("Carry")
State = TypeVar("State")


class Blocks(NamedTuple):
    """The live rows, moved to the front."""

    rows: Array  # [blocks, rows] the row in each slot; N in an empty one
    slot: Array  # [N] the slot of each live row
    filled: Array  # how many blocks hold a live row


def live_blocks(live: Array, rows: int) -> Blocks:
    total = len(live)
    slots = -(-total // rows) * rows
    seen = jnp.cumsum(live, dtype=jnp.int32)
    slot = jnp.where(live, seen - 1, slots)
    index = jnp.full(slots, total, jnp.int32).at[slot].set(jnp.arange(total, dtype=jnp.int32), mode="drop")
    return Blocks(index.reshape(-1, rows), slot, -(-seen[-1] // rows))


def where_live(live: Array, tree: State, otherwise: State) -> State:
    """Typed as `otherwise`. `live` has the leading axis of each leaf."""

    def select(x: Array, y: Array) -> Array:
        return round_to(jnp.where(lax.expand_dims(live, range(1, x.ndim)), x, y.astype(x.dtype)), y.dtype)

    return jax.tree.map(select, tree, otherwise)


def map_rows(
    fn: Callable[[Batch, Carry], tuple[State, Carry]],
    batch: Batch,
    rows: int,
    blank: State,
    carry: Carry,
    *,
    compact: bool = False,
    add: bool = False,
) -> tuple[State, Carry]:
    """`lax.map` over blocks of live rows, with a run-time length and a carry. Other rows stay as in `blank`.

    With `compact`, every block has `rows` rows and its live ones first, even if the batch is smaller. With `add`, the
    results are added to `blank`, in place.
    """
    if batch.rows <= rows and not compact:
        results, carry = fn(batch, carry)
        return where_live(batch.live, jax.tree.map(jnp.add, results, blank) if add else results, blank), carry
    blocks = live_blocks(batch.live, rows)

    def body(i: Array | int, state: tuple[State, Carry]) -> tuple[State, Carry]:
        index = blocks.rows[i]
        results, carry = fn(batch.take_rows(index), state[1])

        def put(out: Array, x: Array, like: Array) -> Array:
            update = out.at[index].add if add else out.at[index].set
            return update(stored(round_to(x, like.dtype)), mode="drop", wrap_negative_indices=False)

        return jax.tree.map(put, state[0], results, blank), carry

    stored = (lambda x: x) if add else movable
    first = jax.tree.map(stored, blank), carry
    results, carry = body(0, first) if len(blocks.rows) == 1 else lax.fori_loop(0, blocks.filled, body, first)
    return jax.tree.map(lambda x, like: x.view(like.dtype), results, blank), carry


def to_token_order(live: Array, slot: Array, x: Array, blank: Array) -> Array:
    """Each live row from its slot in `x`, and the first row of `blank` for the others."""

    def rows(x: Array, cut: Cut) -> Array:
        return where_live(cut(live), gather_rows(cut(slot), x), blank[:1])

    # No row's slot is after it, so nothing is overwritten before it is read.
    return rewrite_rows(rows, x, len(slot)) if x.dtype == blank.dtype else rows(x, lambda a: a)
