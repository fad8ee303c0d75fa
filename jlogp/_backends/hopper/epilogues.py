"""What the Hopper kernel does with a tile of logits while it is in registers: the sweep's own maths, on one pick."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.hopper import kernel
from jlogp._backends.hopper.kernel import Tiling
from jlogp._logits.heads import Given, Role, innermost, map_parts, with_innermost
from jlogp._sweep import moments, picks
from jlogp._sweep.batch import Batch, Inputs, Padding
from jlogp._sweep.moments import Moments, Statistic
from jlogp._sweep.spec import Spec, Summary
from jlogp._sweep.tile import final_logits, logit_gradients, pull_back


def summarize(
    tiling: Tiling, spec: Spec, batch: Batch, origin: Array | None = None, *, with_pick: bool = False
) -> tuple[Summary, Any]:
    """The rows' summary and, given an `origin [N]`, bf16 `exp(z - origin)` times the soft-cap's slope.

    The picked column of that holds 0, or with `with_pick` the slope alone. Rows that are not live hold anything.
    """

    def epilogue(before: Any, tile: Batch) -> tuple[Any, Array | None]:
        (z,), statistic = final_logits(tile, [[]]), spec.statistic
        picked = jnp.where(picks.hits(z, tile.ids), z, 0).sum(axis=1)
        z = picks.ban(z, tile.ids)
        peak = jnp.maximum(z.max(axis=1), jnp.finfo(z.dtype).min if before is None else before[0].peak)
        (shifted,) = moments.shift([z], [peak])
        e = jnp.exp(shifted)
        weighted = moments.entropy_terms(shifted, e).sum(axis=1) if statistic.slopes[0] else None
        results = Moments(peak, e.sum(axis=1), weighted), picked
        if before is not None:
            (merged,) = moments.add(moments.rescale(statistic, before[:1], [peak]), results[:1])
            results = merged, before[1] + picked
        if tile.tokens.extras is None:
            return results, None
        e *= jnp.exp(peak - tile.tokens.extras)[:, None]
        e = jnp.where(picks.hits(e, tile.ids), 1, e) if with_pick else e
        return results, _pull_back(tile.with_tokens(temperature=None), e)[0]

    (tiles, picked), emitted = _multiply(tiling, epilogue, batch.with_tokens(extras=origin), skip=True)
    return Summary((_merge(spec.statistic, tiles),), picked.sum(axis=0)[:, None]), emitted


def product_gradient(tiling: Tiling, spec: Spec, batch: Batch, with_temperature: bool) -> tuple[Any, Array | None]:
    """The bf16 gradient of the matmul's result, and perhaps the temperature's."""

    def epilogue(before: Array | None, tile: Batch) -> tuple[Array | None, Array]:
        (dz,) = logit_gradients(spec, tile, [[]])
        d_product, d_temperature = _pull_back(tile, dz, tile.live, with_temperature=with_temperature)
        return d_temperature if before is None else before + d_temperature, d_product

    d_temperature, d_product = _multiply(tiling, epilogue, batch.with_tokens(extras=None), skip=False)
    return d_product, None if d_temperature is None else d_temperature.sum(axis=0)


def aligned(batch: Batch, multiple: int = kernel.SPAN) -> Batch:
    """With padding columns up to a multiple. TMA needs that of the head, so an odd one is copied."""
    if not (extra := -batch.columns % multiple):
        return batch

    def pad(x: Array, role: Role) -> Array:
        return x if role.vocab is None else jnp.pad(x, [(0, extra * (i == role.vocab)) for i in range(-x.ndim, 0)])

    return map_parts(pad, batch.replace(padding=batch.padding or Padding(jnp.ones(batch.columns, bool))))


def _pull_back(
    tile: Batch, dz: Array, used: Array | None = None, *, with_temperature: bool = False
) -> tuple[Array, Any]:
    """The bf16 gradient of the product, and perhaps the temperature's. Clearing it last takes the fewest registers."""
    heads = map_parts(lambda x, role: x if role.tokens else None, tile.heads)
    like = Inputs(heads, tile.tokens.temperature if with_temperature else None)
    grads = pull_back(tile.replace(padding=None), [[]], [dz], like, None)
    (d_product,) = jax.tree.leaves(grads.heads)
    d_product = d_product if used is None else jnp.where(used[:, None], d_product, 0)
    d_product = d_product if tile.padding is None else jnp.where(tile.padding.is_token[None], d_product, 0)
    return d_product.astype(jnp.bfloat16), grads.temperature


def _multiply(
    tiling: Tiling, epilogue: Callable[[Any, Batch], tuple[Any, Array | None]], batch: Batch, *, skip: bool
) -> tuple[Any, Array | None]:
    """Run `epilogue(results so far, tile)` in the kernel. With `skip`, only as far as the last live row.

    In the tile, the head's matmul has been replaced by its result.
    """
    tokens, (pair,) = batch.rows, innermost(aligned(batch).heads[0]).factors()
    padded = aligned(batch, tiling.columns)
    head = with_innermost(padded.heads[0], Given(None))
    rows, columns = (batch.tokens._replace(labels=None), batch.cotangents), (head, padded.padding)

    def in_registers(before: Any, product: Array, first: Array, *loaded: Any) -> tuple[Any, Array | None]:
        (own, cotangents), (head, padding) = jax.tree.map(_unpack, loaded, (rows, columns))
        own = own._replace(ids=(loaded[0][0].ids - first)[:, None])
        tile = Batch((with_innermost(head, Given(product)),), own, padding, batch.dtype, cotangents)
        return epilogue(before, tile)

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, -tokens % tiling.rows)] + [(0, 0)] * (x.ndim - 1))

    count = jnp.max(jnp.where(batch.live, jnp.arange(1, tokens + 1), 0)) if skip else jnp.array(tokens)
    packed_rows, packed_columns = jax.tree.map(_pack, (rows, columns))
    operands = kernel.Operands(pad(pair.left), pair.right, jax.tree.map(pad, packed_rows), packed_columns, count)
    approx_math = getattr(head, "softcap", None) is None
    per_tile, emitted = kernel.multiply(in_registers, operands, pair.vocab % 2, tiling, approx_math=approx_math)
    return jax.tree.map(lambda x: x[:, :tokens], per_tile), None if emitted is None else emitted[
        :tokens, : batch.columns
    ]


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
