"""The sweep of `token_loss`, whose loss is known in the forward pass.

Each block of rows keeps its logits while the loss gives their cotangents, so that no logit is computed twice.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.xla import kept_tiles
from jlogp._backends.xla.backward import add_to_rows, backward
from jlogp._backends.xla.forward import absorb, forward
from jlogp._backends.xla.plan import Budget, fused_tiles, is_one_tile
from jlogp._backends.xla.rows import map_rows
from jlogp._backends.xla.walk import fold_columns, put_columns, split
from jlogp._logits.heads import Role, combine, map_parts
from jlogp._sweep.batch import Batch, Inputs, slice_columns
from jlogp._sweep.spec import Spec, Summary
from jlogp._sweep.tile import empty_summary, gradients, multiply, with_loss


def fused(budget: Budget, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
    if is_one_tile(budget, batch, head_grad=False) and is_one_tile(budget, batch, head_grad=True):
        summary, _ = forward(budget, spec, batch, {})  # XLA keeps the one tile by itself.
        return summary, backward(budget, spec, with_loss(spec, batch, summary), zeros)
    (rows, width, _), (own, shared) = fused_tiles(budget, batch), split(zeros)

    def keep(tile: Batch, start: Array | int, carry: tuple[Summary, Array]) -> tuple[Summary, Array]:
        products = multiply(tile)
        kept = lax.dynamic_update_index_in_dim(carry[1], products[0][kept_tiles.deepest(tile)], -(-start // width), 0)
        return absorb(budget, spec, tile, products, carry[0])[0], kept

    def block(some: Batch, carry: tuple[Inputs, Array]) -> tuple[Any, tuple[Inputs, Array]]:
        summary, kept = fold_columns(keep, some, width, (empty_summary(spec, some, some.rows), carry[1]))
        d_own, d_shared = add_gradients(spec, with_loss(spec, some, summary), kept, zeros, carry[0])
        return (summary, d_own), (d_shared, kept)

    kept = lax.empty((-(-batch.columns // width), rows, width), batch.dtype)
    blank = empty_summary(spec, batch, batch.rows), own
    (summary, d_own), (d_shared, _) = map_rows(block, batch, rows, blank, (shared, kept))
    return summary, combine(d_own, d_shared)


def add_gradients(spec: Spec, block: Batch, kept: Array, zeros: Inputs, d_shared: Inputs) -> tuple[Inputs, Inputs]:
    """The gradients of a block's own arrays, and `d_shared` plus its share. `kept` is `[windows, rows, width]`."""
    width = kept.shape[2]

    def add(tile: Batch, start: Array | int, sums: tuple[Inputs, Inputs]) -> tuple[Inputs, Inputs]:
        products = kept_tiles.with_product(tile, kept[-(-start // width)])
        d_own, d_window = add_to_rows(sums[0], gradients(spec, tile, products, zeros))
        window = map_parts(_add_to_window, d_window, slice_columns(sums[1], start, width))
        return d_own, put_columns(sums[1], window, start)

    d_own = jax.tree.map(lambda x: jnp.zeros((block.rows, *x.shape[1:]), block.dtype), split(zeros)[0])
    return fold_columns(add, block, width, (d_own, d_shared))


def _add_to_window(gradient: Array, role: Role, so_far: Array) -> Array:
    return gradient if role.vocab is None else so_far + gradient
