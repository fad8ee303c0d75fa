"""Compute only the few columns that each row asks for. Each row gathers those from the head, as a tile of its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._backends.xla.plan import Budget, gathered_rows
from jlogp._backends.xla.rows import map_rows
from jlogp._backends.xla.walk import split, zero_sums
from jlogp._base.bfloat16 import move
from jlogp._logits.heads import Role, combine, map_parts, only
from jlogp._sweep.batch import Batch, Inputs, Padding
from jlogp._sweep.spec import Spec
from jlogp._sweep.tile import final_logits, gradients, multiply, push_forward


def gather(budget: Budget, batch: Batch) -> Array:
    """The final logits of the picks; -inf for a negative id."""
    return _by_pick(lambda tile: final_logits(tile, multiply(tile))[0], budget, batch)


def tangent(budget: Budget, spec: Spec, batch: Batch) -> Array:
    return _by_pick(lambda tile: push_forward(spec, tile).picked, budget, batch)


def gather_back(budget: Budget, spec: Spec, batch: Batch, sums: Inputs) -> Inputs:
    (own, shared), picks_alone = split(sums), spec.replace(statistic=None)

    def block(rows: Batch, totals: Inputs) -> tuple[Inputs, Inputs]:
        def add(total: Array, role: Role, each_row: Array) -> Array:
            if role.vocab is None:
                return total + each_row.sum(axis=0)
            axis = role.vocab % total.ndim
            columns = total.at[(slice(None),) * axis + (rows.ids,)]
            return columns.add(jnp.moveaxis(each_row, 0, axis), mode="drop", wrap_negative_indices=False)

        d_own, d_shared = split(_each_row(lambda tile: gradients(picks_alone, tile, multiply(tile), sums), rows))
        return jax.tree.map(lambda x: x[:, 0], d_own), map_parts(add, totals, d_shared)

    d_own, totals = map_rows(block, batch, gathered_rows(budget, batch), own, zero_sums(shared, batch.dtype), add=True)
    return combine(d_own, jax.tree.map(lambda total, like: total.astype(like.dtype), totals, shared))


def _by_pick(fn: Callable[[Batch], Array], budget: Budget, batch: Batch) -> Array:
    blank = jnp.zeros(batch.ids.shape, batch.dtype)
    block = lambda rows, _: (_each_row(fn, rows)[:, 0].astype(batch.dtype), None)  # noqa: E731
    return map_rows(block, batch, gathered_rows(budget, batch), blank, None)[0]


def _each_row(fn: Callable[[Batch], Any], rows: Batch) -> Any:
    """`fn` on a `[1, K]` tile for each row. Array logits have been cut down to the picks already."""

    def one(own: Batch) -> Any:
        def cut(x: Array, role: Role) -> Array:
            if role.tokens or (axis := role.vocab) is None:
                return x[None] if role.tokens else x
            return move(lambda ids, x: jnp.take(x, ids, axis, mode="clip"), own.ids, x)

        # A negative id gathers the first column, which is padding only if all are.
        tile = map_parts(cut, combine(own, rows)).without_padding()
        return fn(tile.with_tokens(ids=None).replace(padding=Padding(own.ids >= 0), bans=None))

    return jax.vmap(one)(only(lambda role: role.tokens, rows))
