"""A few columns for each row, at the cost of those columns: each row is a one-row tile of its own gathered head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._base.axes import vary_like
from jlogp._sweep.backward import join, split
from jlogp._sweep.batch import Batch, Grads, zero_sums
from jlogp._sweep.bfloat16 import move
from jlogp._sweep.plan import Plan, gathers, on_platform
from jlogp._sweep.rows import map_rows
from jlogp._sweep.source import VOCAB_AXIS, Arrays, Source, zero_padding

T = TypeVar("T")


def gathered(source: Source, ids: Array) -> Source:
    """Array logits cut down to the columns `ids`, by a gather that autodiff can go back through."""

    def cut(arrays: Arrays) -> Arrays:
        take = functools.partial(jnp.take_along_axis, indices=ids, axis=1, mode="clip")
        return {name: take(x) if name == "logits" else x for name, x in arrays.items()}

    return dataclasses.replace(
        source, rows=cut(source.rows), targets=cut(source.targets), columns={}, size=ids.shape[1]
    )


def forward(batch: Batch, ids: Array) -> Array:
    """The final logits of `ids`; -inf for a negative one."""

    def block(rows: Batch, carry: None) -> tuple[Array, None]:
        return jax.vmap(lambda tile: tile.finish(tile.raw())[0])(_row_tiles(rows)), carry

    blank = jnp.zeros(ids.shape, batch.dtype)
    return _with_plan(lambda plan: vary_like(map_rows(block, batch, plan.rows, blank, None)[0], batch), batch, ids)


def backward(batch: Batch, ids: Array, zeros: Grads) -> Grads:
    """The gradients named in `zeros`, given `batch.cotangents.picked`. Those of row arrays are added to `zeros`."""
    row_zeros, column_zeros = split(batch, zeros)

    def pull_back(tile: Source, dz: Array, used: Array) -> Arrays:
        return tile.pull_back(tile.raw(), dz[None], used[None], tuple(zeros[0]))

    def block(rows: Batch, sums: Grads) -> tuple[Grads, Grads]:
        assert rows.ids is not None
        dz = jnp.where(rows.ids >= 0, rows.cotangents.picked, 0)
        row_grads, (column_grads,) = split(rows, (jax.vmap(pull_back)(_row_tiles(rows), dz, rows.live),))
        sums = (
            {
                name: _scatter_add(total, rows.ids, column_grads[name], VOCAB_AXIS[name])
                for name, total in sums[0].items()
            },
        )
        return jax.tree.map(lambda x: x[:, 0], row_grads), sums

    def run(plan: Plan) -> Grads:
        rows, sums = map_rows(block, batch, plan.rows, row_zeros, zero_sums(batch, column_zeros), add=True)
        columns = jax.tree.map(lambda total, like: total.astype(like.dtype), sums, column_zeros)
        return vary_like(join((rows, columns)), batch)

    return _with_plan(run, batch, ids)


def _with_plan(run: Callable[[Plan], T], batch: Batch, ids: Array) -> T:
    return on_platform(run, lambda platform: gathers(platform, batch.sources[0], *ids.shape))


def _row_tiles(rows: Batch) -> Source:
    """A stack of `[1, K]` tiles."""
    (source,) = rows.sources
    assert rows.ids is not None

    def tile(row: Arrays, ids: Array) -> Source:
        columns = {name: _take(x, ids, VOCAB_AXIS[name]) for name, x in source.columns.items()}
        columns["valid"] = columns.get("valid", True) & (ids >= 0)
        row = {name: x[None] for name, x in row.items()}
        return dataclasses.replace(source, rows=row, columns=zero_padding(columns), size=len(ids))

    return jax.vmap(tile)(source.rows, rows.ids)


def _take(x: Array, ids: Array, axis: int) -> Array:
    return move(lambda ids, x: jnp.take(x, ids, axis, mode="clip"), ids, x)


def _scatter_add(total: Array, ids: Array, grads: Array, axis: int) -> Array:
    where = (slice(None),) * axis + (ids,)
    return total.at[where].add(jnp.moveaxis(grads, 0, axis), mode="drop", wrap_negative_indices=False)
