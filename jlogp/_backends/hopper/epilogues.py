"""What the kernel does with a tile of logits while it is in registers. The arithmetic is the sweep's own.

Every batch here has a `KernelHead`, and at most one picked column for each row: its label.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.hopper import kernel
from jlogp._backends.hopper.kernel import Part, Tiling
from jlogp._logits.heads import Given, Role, map_parts
from jlogp._sweep import moments, picks
from jlogp._sweep.batch import Batch, Padding
from jlogp._sweep.moments import Moments, Statistic
from jlogp._sweep.spec import Spec, Summary
from jlogp._sweep.tile import final_logits, logit_gradients


class Written(NamedTuple):
    """What `summarize` gives. Rows past `height` hold anything."""

    summary: Summary
    matrix: Any  # [N, V], if one was asked for.
    label_slope: Any  # [N] the derivative of the label's logit by its product, beside exponentials.


class _InRegisters(NamedTuple):
    tile: Batch  # Its head is the logits, as an array.
    slope: Array  # Their derivative by the product.
    part: Part  # Its flag says whether the tile holds a label or padding.


def summarize(
    tiling: Tiling,
    spec: Spec,
    batch: Batch,
    height: Array | int,
    write: Literal["product", "exponentials"] | None = None,
    origin: Array | None = None,
) -> Written:
    """The summary of the first `height` rows, and perhaps a matrix for their gradient.

    The product is in f32. The exponentials are `exp(z - origin[:, None])` times the slope, in bf16. They are 0 in the
    label's column and wherever they would not be finite, so that a row which is given no weight adds nothing.
    """

    def epilogue(before: Any, now: _InRegisters) -> tuple[Any, Array | None]:
        tile, statistic = now.tile, spec.statistic
        (z,) = final_logits(tile.replace(padding=None), [[]])
        nothing = [jnp.zeros(len(z), z.dtype)] * (0 if tile.ids is None else 2 if write == "exponentials" else 1)

        def without_label_or_padding(z: Array) -> tuple[Array, list[Array]]:
            z = z if tile.padding is None else jnp.where(tile.padding.is_token[None], z, -jnp.inf)
            picked = [jnp.where(picks.hits(z, tile.ids), x, 0).sum(axis=1) for x in (z, now.slope)[: len(nothing)]]
            return z if tile.ids is None else picks.ban(z, tile.ids), picked

        # Few tiles hold either, and the comparisons would be a third of the epilogue.
        z, picked = lax.cond(now.part.flag, without_label_or_padding, lambda z: (z, nothing), z)
        peak = jnp.maximum(z.max(axis=1), jnp.finfo(z.dtype).min if before is None else before[0].peak)
        (shifted,) = moments.shift([z], [peak])
        e = jnp.exp(shifted)
        weighted = moments.entropy_terms(shifted, e).sum(axis=1) if statistic.slopes[0] else None
        results = Moments(peak, e.sum(axis=1), weighted), picked
        if before is not None:
            (merged,) = moments.add(moments.rescale(statistic, before[:1], [peak]), results[:1])
            results = merged, jax.tree.map(jnp.add, before[1], picked)
        if write != "exponentials":
            return results, now.part.product if write else None
        e *= jnp.exp(peak - tile.tokens.extras)[:, None]
        e *= now.slope
        return results, jnp.where(jnp.abs(e) < jnp.inf, e, 0).astype(jnp.bfloat16)

    (tiles, picked), matrix = _multiply(tiling, epilogue, batch.with_tokens(extras=origin), height)
    logit, slope, *_ = *(x.sum(axis=0) for x in picked), None, None
    return Written(Summary((_merge(spec.statistic, tiles),), None if logit is None else logit[:, None]), matrix, slope)


def product_gradient(tiling: Tiling, spec: Spec, batch: Batch) -> Array:
    """The bf16 gradient of the product for `batch.cotangents`, which is 0 in padding and in rows that are not live."""

    def epilogue(_: None, now: _InRegisters) -> tuple[None, Array]:
        tile = now.tile
        (dz,) = logit_gradients(spec, tile, [[]])
        dz = dz if tile.tokens.temperature is None else moments.scale_rows(1 / tile.tokens.temperature, dz)
        dz = jnp.where(tile.live[:, None], dz * now.slope, 0)
        dz = dz if tile.padding is None else jnp.where(tile.padding.is_token[None], dz, 0)
        return None, dz.astype(jnp.bfloat16)

    return _multiply(tiling, epilogue, batch.with_tokens(extras=None), batch.rows)[1]


def aligned(batch: Batch, multiple: int = kernel.SPAN) -> Batch:
    """With padding columns up to a multiple. TMA needs that of the head, so one of an odd width is copied."""
    if not (extra := -batch.columns % multiple):
        return batch

    def pad(x: Array, role: Role) -> Array:
        return x if role.vocab is None else jnp.pad(x, [(0, extra * (i == role.vocab)) for i in range(-x.ndim, 0)])

    return map_parts(pad, batch.replace(padding=batch.padding or Padding(jnp.ones(batch.columns, bool))))


def _multiply(
    tiling: Tiling, epilogue: Callable[[Any, _InRegisters], tuple[Any, Array | None]], batch: Batch, height: Array | int
) -> tuple[Any, Any]:
    """Run `epilogue(vectors so far, part of a tile)` in the kernel, on the first `height` rows."""
    ((pair,), padded) = aligned(batch).heads[0].factors(), aligned(batch, tiling.columns)
    head: Any = padded.heads[0]
    tanh = jnp.tanh if tiling.interpret else kernel.exact_tanh
    rows = batch.tokens._replace(labels=None), batch.cotangents, head.row_vectors
    columns = padded.padding, head.column_vectors

    def in_registers(before: Any, part: Part) -> tuple[Any, Array | None]:
        tokens, cotangents, row_vectors = jax.tree.map(_unpack, part.rows, rows)
        padding, column_vectors = jax.tree.map(_unpack, part.columns, columns)
        tokens = tokens if batch.ids is None else tokens._replace(ids=(part.rows[0].ids - part.first_column)[:, None])
        own = head.replace(row_vectors=row_vectors, column_vectors=column_vectors)
        logits, slope = own.logits_and_slope(part.product, tanh)
        tile = Batch((Given(logits),), tokens, padding, batch.dtype, cotangents)
        return epilogue(before, _InRegisters(tile, slope, part))

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, -batch.rows % tiling.rows)] + [(0, 0)] * (x.ndim - 1))

    packed_rows, packed_columns = jax.tree.map(lambda x: pad(_pack(x)), rows), jax.tree.map(_pack, columns)
    flags = _has_label_or_padding(tiling, packed_rows[0], padded)
    operands = kernel.Operands(
        pad(pair.left), pair.right, height, pair.left.shape[1], packed_rows, packed_columns, flags
    )
    vectors, matrix = kernel.multiply(in_registers, operands, kernel.Layout(0, pair.vocab % 2), tiling)
    vectors = jax.tree.map(lambda x: x[:, : batch.rows], vectors)
    return vectors, None if matrix is None else matrix[: batch.rows, : batch.columns]


def _has_label_or_padding(tiling: Tiling, tokens: Any, padded: Batch) -> Array:
    """For each tile of columns and each warpgroup's rows."""
    tiles = padded.columns // tiling.columns
    flags = jnp.zeros((tiles, len(tokens.live) // kernel.GROUP_ROWS), bool)
    if tokens.ids is not None:
        places = (tokens.ids // tiling.columns).reshape(1, -1, kernel.GROUP_ROWS)
        flags |= (places == jnp.arange(tiles)[:, None, None]).any(axis=2)
    if padded.padding is not None:
        flags |= ~padded.padding.is_token.reshape(tiles, -1).all(axis=1, keepdims=True)
    return flags.astype(jnp.int32)


def _pack(x: Array) -> Array:
    """The kernel loads vectors of 32-bit numbers."""
    return x.ravel().astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


def _unpack(x: Array, like: Array) -> Array:
    return lax.expand_dims(x != 0 if like.dtype == bool else x, range(1, like.ndim))


def _merge(statistic: Statistic, tiles: Moments) -> Moments:
    peak = tiles.peak.max(axis=0)
    (rescaled,) = jax.vmap(lambda tile: moments.rescale(statistic, [tile], [peak]))(tiles)
    return Moments(peak, *jax.tree.map(_ordered_sum, rescaled[1:]))


def _ordered_sum(x: Array, radix: int = 32) -> Array:
    """Over axis 0. XLA orders a reduction by its shape, and a token's bits must not depend on the size of its block."""
    while len(x) > 1:
        count = min(radix, len(x))
        first, *others = jnp.split(lax.optimization_barrier(jnp.pad(x, ((0, -len(x) % count), (0, 0)))), count)
        x = sum(others, first)
    return x[0]
