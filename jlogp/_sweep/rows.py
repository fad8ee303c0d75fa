"""Only live rows cost time: they move to the front, in blocks, and their results move back."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import vary, vary_like, varying_axes
from jlogp._sweep.batch import Batch, gather_rows
from jlogp._sweep.bfloat16 import movable, round_to
from jlogp._sweep.plan import in_place_pieces

Carry = TypeVar("Carry")
State = TypeVar("State")
Cut = Callable[[Array], Array]


class Blocks(NamedTuple):
    """The live rows, moved to the front."""

    rows: Array  # [blocks, rows] the row in each slot; N in an empty one
    slot: Array  # [N] the slot of each live row
    filled: Array | int  # how many blocks hold a live row

    @property
    def alone(self) -> bool:
        """Whether there is one block, and so no loop over them."""
        return isinstance(self.filled, int) and self.filled == 1

    def first(self, count: int, stack: int) -> "Blocks":
        """The first `count` blocks, joined into equal ones of at most `stack`."""
        joined = -(-count // stack)
        index = jnp.pad(self.rows[:count], ((0, -count % joined), (0, 0)), constant_values=len(self.slot))
        return Blocks(index.reshape(joined, -1), self.slot, joined)


def live_blocks(batch: Batch, rows: int) -> Blocks:
    total = len(batch.live)
    slots = -(-total // rows) * rows
    seen = jnp.cumsum(batch.live, dtype=jnp.int32)
    slot = jnp.where(batch.live, seen - 1, slots)
    index = jnp.full(slots, total, jnp.int32).at[slot].set(jnp.arange(total, dtype=jnp.int32), mode="drop")
    filled = -(-seen[-1] // rows)
    if any(source.head_fn for source in batch.sources) and (axes := jax.sharding.get_abstract_mesh().manual_axes):
        # A head function may hold collectives, so every device must call it equally often.
        filled = lax.pmax(vary(filled, axes), axes)
    return Blocks(index.reshape(-1, rows), slot, _largest_under_vmap(filled))


@jax.custom_batching.custom_vmap
def _largest_under_vmap(count: Array) -> Array:
    """A loop whose length is batched selects its whole carry at every step; a few empty blocks cost less."""
    return count


@_largest_under_vmap.def_vmap
def _(axis_size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return _largest_under_vmap(count.max(initial=0)), False


def where_live(live: Array, tree: State, otherwise: State) -> State:
    """Typed as `otherwise`. `live` has the leading axes of each leaf."""

    def select(x: Array, y: Array) -> Array:
        return round_to(jnp.where(lax.expand_dims(live, range(live.ndim, x.ndim)), x, y.astype(x.dtype)), y.dtype)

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

    With `compact`, the live rows move to the front even of a batch that is one block. With `add`, the results are
    added to `blank`, in place.
    """
    if len(batch.live) <= rows and not compact and not any(source.head_fn for source in batch.sources):
        results, carry = fn(batch, carry)
        return where_live(batch.live, jax.tree.map(jnp.add, results, blank) if add else results, blank), carry
    blocks = live_blocks(batch, min(rows, len(batch.live)))

    def body(i: Array, state: tuple[State, Carry]) -> tuple[State, Carry]:
        index = blocks.rows[i]
        results, carry = fn(batch.take_rows(index), state[1])

        def put(out: Array, x: Array, like: Array) -> Array:
            update = out.at[index].add if add else out.at[index].set
            return update(stored(round_to(x, like.dtype)), mode="drop", wrap_negative_indices=False)

        return jax.tree.map(put, state[0], results, blank), carry

    stored = (lambda x: x) if add else movable
    results, carry = loop(blocks.filled, body, (vary_like(jax.tree.map(stored, blank), batch), carry))
    return jax.tree.map(lambda x, like: x.view(like.dtype), results, blank), carry


def rewrite_rows(fn: Callable[[Array, Cut], Array], x: Array, count: int) -> Array:
    """`count` new rows for `x`, where `fn(x, cut)` gives those that `cut` takes from an array.

    XLA copies an array that it maps between two loops, so a large one is rewritten in place, from the last rows back.
    """
    pieces = in_place_pieces(x.size, count)
    if pieces == 1 or len(x) < count:
        return fn(x, lambda a: a)

    def piece(x: Array, first: Array) -> tuple[Array, None]:
        rows = fn(x, lambda a: lax.dynamic_slice_in_dim(a, first, count // pieces))
        return lax.dynamic_update_slice_in_dim(x, rows, first, 0), None

    return lax.scan(piece, x, jnp.arange(0, count, count // pieces), reverse=True)[0][:count]


def to_token_order(live: Array, slot: Array, x: Array, blank: Array) -> Array:
    """Each live row from its slot in `x`, and `blank [1, ...]` for the others."""

    def rows(x: Array, cut: Cut) -> Array:
        return where_live(cut(live), gather_rows(cut(slot), x), blank)

    # No row's slot is after it, so nothing is overwritten before it is read.
    return rewrite_rows(rows, x, len(slot)) if x.dtype == blank.dtype else rows(x, lambda a: a)


def loop(count: Array | int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    if isinstance(count, int):
        return lax.fori_loop(0, count, body, carry)
    return lax.fori_loop(vary(jnp.int32(0), varying_axes(count)), count, body, carry)
