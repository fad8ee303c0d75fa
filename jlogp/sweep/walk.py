"""The loops: over blocks of live rows, over windows of columns, and over both in either order."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp.sweep.bfloat16 import move, round_to
from jlogp.sweep.plan import Plan, in_place_pieces
from jlogp.sweep.source import VOCAB_AXIS, Arrays, Source
from jlogp.sweep.varying import vary, vary_like, varying_axes

Carry = TypeVar("Carry")
State = TypeVar("State")
Cut = Callable[[Array], Array]
Grads = tuple[Arrays, ...]  # One dict for each source.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Everything that a sweep reads. Cut down to a block of rows or a window of columns, it is still a Batch."""

    sources: tuple[Source, ...]
    live: Array  # [N]
    ids: Array | None = None  # [N, K] columns of the first source to pick; negative for none
    given: Any = None  # [N, ...] constants for the statistic
    cotangents: Any = None  # [N, ...] in the backward pass
    predict: Any = None  # A pytree function from the summary to its likely cotangents.

    @property
    def size(self) -> int:
        return self.sources[0].size

    @property
    def dtype(self) -> jnp.dtype:
        return self.sources[0].dtype

    def take_rows(self, index: Array) -> "Batch":
        """The rows at `index`. One past the end gives a row that is not live."""
        rows = [source.rows for source in self.sources], self.ids, self.given, self.cotangents
        source_rows, *others = jax.tree.map(lambda x: move(_gather, index, x), rows)
        return Batch(tuple(map(Source.with_rows, self.sources, source_rows)), index < len(self.live), *others)

    def window(self, step: Array | int, width: int) -> tuple["Batch", Array | int]:
        """Window number `step` and its first column. The last overlaps the one before it, so nothing is padded."""
        start = jnp.minimum(step * width, self.size - width) if self.size % width else step * width
        skip = step * width - start
        ids = None if self.ids is None else jnp.where(self.ids >= step * width, self.ids - start, -1)
        sources = tuple(source.window(start, width, skip) for source in self.sources)
        return dataclasses.replace(self, sources=sources, ids=ids), start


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

        def put(out: Array, x: Array) -> Array:
            update = out.at[index].add if add else out.at[index].set
            return update(x.astype(out.dtype), mode="drop", wrap_negative_indices=False)

        return jax.tree.map(put, state[0], results), carry

    return _loop(blocks.filled, body, (vary_like(blank, batch), carry))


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


def fold_columns(fn: Callable[[Batch, Array | int, Carry], Carry], batch: Batch, width: int, carry: Carry) -> Carry:
    """Fold `fn(window, start, carry)` over the columns, last window first: a later write replaces its overlap."""
    steps = -(-batch.size // width)
    if steps == 1:
        return fn(*batch.window(0, batch.size), carry)
    body = lambda i, carry: fn(*batch.window(steps - 1 - i, width), carry)  # noqa: E731
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), body, vary_like(carry, batch))


def _loop(count: Array | int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    if isinstance(count, int):
        return lax.fori_loop(0, count, body, carry)
    return lax.fori_loop(vary(jnp.int32(0), varying_axes(count)), count, body, carry)


def zero_sums(batch: Batch, like: Grads) -> Grads:
    """Accumulators for the gradients of the arrays named in `like`."""
    return tuple(
        {name: jnp.zeros_like(source.arrays[name], source.dtype) for name in names}
        for source, names in zip(batch.sources, like, strict=True)
    )


Step = Callable[[Batch, State], tuple[State, Grads]]


def walk(
    step: Step[State], batch: Batch, plan: Plan, start: Callable[[int], State], blank: State, column_grads: Grads
) -> tuple[State, Grads]:
    """Run `step(tile, state) -> (state, column gradients)` on every tile that has a live row.

    `start(n)` is the first state of `n` rows. Returns each row's last state, typed as `blank`, and the column
    gradients summed over rows, typed as `column_grads`.
    """
    if plan.lengths or (plan.columns < batch.size and (plan.columns_outer or jax.tree.leaves(column_grads))):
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
        return jax.tree.map(functools.partial(_to_token_order, batch.live, blocks.slot), states, blank_row), grads

    blocks = live_blocks(batch, min(plan.rows, len(batch.live)))
    if not plan.lengths:
        return run(blocks)
    step = jax.jit(step)  # Traced once for all the branches that share a shape.
    counts = sorted({-(-len(blocks.rows) * (i + 1) // plan.lengths) for i in range(plan.lengths)})
    branches = [functools.partial(lambda count: run(blocks.first(count, plan.stack)), count) for count in counts]
    return lax.switch(jnp.sum(blocks.filled > jnp.array(counts)), branches)


def _to_token_order(live: Array, slot: Array, x: Array, blank: Array) -> Array:
    def rows(x: Array, cut: Cut) -> Array:
        return where_live(cut(live), _gather(cut(slot), x), blank)

    # No row's slot is after it, so nothing is overwritten before it is read.
    return rewrite_rows(rows, x, len(slot)) if x.dtype == blank.dtype else rows(x, lambda a: a)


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
            states, sums = _loop(blocks.filled, tile, (carry[0], zero_sums(window, carry[1])))
        return states, put_columns(carry[1], sums, first)

    return fold_columns(column_window, batch.take_rows(blocks.rows[0]) if blocks.alone else batch, width, carry)


def _empty_like(x: Array) -> Array:
    return lax.empty(x.shape, x.dtype)


def put_columns(grads: Grads, windows: Grads, first: Array | int) -> Grads:
    def put(name: str, x: Array, window: Array) -> Array:
        update = functools.partial(lax.dynamic_update_slice_in_dim, axis=VOCAB_AXIS[name])
        return move(lambda i, x, new: update(x, new, i), first, x, window.astype(x.dtype))

    return tuple({k: put(k, x, new[k]) for k, x in old.items()} for old, new in zip(grads, windows, strict=True))


def _gather(index: Array, x: Array) -> Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)
