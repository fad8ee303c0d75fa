"""The arithmetic of one tile: its logits, what they add to a summary, and the gradients that go back through them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.bfloat16 import move, round_to
from jlogp._base.shapes import where_rows
from jlogp._logits.heads import Factors, Head, combine, map_parts
from jlogp._sweep import moments, picks
from jlogp._sweep.batch import Batch, Inputs, Padding
from jlogp._sweep.in_place import CHEAP_COPY
from jlogp._sweep.spec import Spec, Summary

Products = list[list[Array]]  # For each head, the results of its matmuls.


def multiply(tile: Batch) -> Products:
    return [[pair.product(tile.dtype) for pair in head.factors()] for head in tile.heads]


def final_logits(tile: Batch, products: Products) -> list[Array]:
    """Each head's logits, divided by the temperature and with -inf for padding and for banned tokens."""

    def final(z: Array) -> Array:
        if tile.tokens.temperature is not None:
            z = z.astype(tile.dtype) * (1 / tile.tokens.temperature)[:, None]
        z = z if tile.tokens.temperature is None and all(head.is_plain for head in tile.heads) else moments.unfused(z)
        # Given bf16 logits that need no arithmetic stay so, which halves the bytes to move.
        z = z if z.dtype == jnp.bfloat16 else z.astype(tile.dtype)
        z = z if tile.bans is None else tile.bans.apply(z)
        return z if tile.padding is None else jnp.where(tile.padding.is_token[None], z, -jnp.inf)

    return [final(head.finish(own, tile.dtype)) for head, own in zip(tile.heads, products, strict=True)]


def empty_summary(spec: Spec, batch: Batch, rows: int) -> Summary:
    """The summary of no columns."""
    choice = spec.chooser and spec.chooser.blank(rows, batch.dtype)
    ids = choice.columns if choice else batch.ids
    picked = None if ids is None else jnp.zeros((rows, ids.shape[1]), batch.dtype)
    return Summary(() if spec.statistic is None else moments.empty(spec.statistic, rows, batch.dtype), picked, choice)


def with_cotangents(batch: Batch, summary: Summary, cotangents: Summary) -> Batch:
    """The batch for a backward pass, in which a row with no cotangent is not live."""
    used = (ct.any(axis=range(1, ct.ndim)) for ct in jax.tree.leaves(cotangents))
    sums = tuple(ct._replace(peak=true.peak) for ct, true in zip(cotangents.moments, summary.moments, strict=True))
    live = batch.live & functools.reduce(operator.or_, used)
    if summary.choice is not None:
        batch = batch.with_tokens(ids=summary.choice.columns).with_cutoff(summary.choice.cutoff)
    return batch.with_tokens(live=live).replace(cotangents=Summary(sums, cotangents.picked))


def with_loss(spec: Spec, batch: Batch, summary: Summary) -> Batch:
    """The batch for the backward pass of `spec.loss`."""
    assert spec.loss is not None
    return with_cotangents(batch, summary, spec.loss(summary, batch.tokens))


def logit_gradients(spec: Spec, tile: Batch, products: Products) -> list[Any]:
    """The gradient of each head's final logits, for `tile.cotangents`."""
    if spec.statistic is None:  # The tile's columns are the picks.
        return [tile.cotangents.picked, *[None] * len(tile.heads[1:])]
    logits, sums = final_logits(tile, products), tile.cotangents.moments
    logits[0] = logits[0] if tile.ids is None else picks.ban(logits[0], tile.ids)
    dzs = [moments.cotangent(spec.statistic, i, logits, sums, tile.tokens.extras) for i in range(len(logits))]
    if tile.cotangents.picked is not None:
        dzs[0] = picks.add(dzs[0], tile.ids, tile.cotangents.picked)
    return dzs


def gradients(spec: Spec, tile: Batch, products: Products, like: Inputs) -> Inputs:
    """One tile's part of the gradients that are not None in `like`, for `tile.cotangents`."""
    return pull_back(tile, products, logit_gradients(spec, tile, products), like, tile.live)


def pull_back(tile: Batch, products: Products, dzs: Sequence[Any], like: Inputs, used: Array | None) -> Inputs:
    """The gradients that are not None in `like`, in `tile.dtype`, given those of some heads' final logits.

    Rows that are not `used` add nothing, whatever they hold. With None, the caller drops such rows itself.
    """
    heads, d_temperature = list(like.heads), None
    factor = None if tile.tokens.temperature is None else 1 / tile.tokens.temperature
    for i, (dz, z) in enumerate(zip(dzs, final_logits(tile, products), strict=True)):
        if dz is None:
            continue
        if like.temperature is not None:
            term = -factor * _finite_part(z, dz).sum(axis=1)  # type: ignore[operator]
            d_temperature = term if d_temperature is None else d_temperature + term
        if jax.tree.leaves(like.heads[i]):
            dz = dz if factor is None else dz * factor[:, None]
            heads[i] = _pull_back_head(tile, tile.heads[i], products[i], dz, like.heads[i], used)
    return Inputs(tuple(heads), d_temperature)


def _finite_part(z: Array, dz: Array) -> Array:
    """`z * dz`, and 0 for a banned token. The Hopper kernel has no `isfinite`."""
    is_finite = jnp.abs(z) < jnp.inf
    return jnp.where(is_finite, dz, 0) * jnp.where(is_finite, z, 0)


def _pull_back_head(tile: Batch, head: Head, products: list[Array], dz: Array, like: Head, used: Array | None) -> Head:
    def filled(x: Array, has_columns: bool = True) -> Array:
        x = x if used is None else tile.filled(x, used, 0)
        return x if tile.padding is None or not has_columns else tile.filled(x, tile.padding.is_token, -1)

    def cleared(x: Array) -> Array:
        x = x if used is None else where_rows(used, x, 0)
        return x if tile.padding is None else jnp.where(tile.padding.is_token[None], x, 0)

    def finish(some: Head, products: list[Array]) -> Array:
        return combine(some, head).finish(products, dtype).astype(dtype)

    products, dtype = list(map(filled, products)), tile.dtype
    head = map_parts(lambda x, role: filled(x, role.vocab is not None) if role.tokens else x, head)
    wanted = map_parts(lambda _, role, x: x.astype(dtype), like, head)
    direct, d_products = jax.vjp(finish, wanted, products)[1](cleared(dz))
    d_products = d_products if head.is_plain else list(map(cleared, d_products))
    # Forward mode transposes this function, and has no use for the rounding that speeds up a gradient's matmuls.
    pairs = head.factors() if tile.tangents is None else _wide_factors(head, wanted, dtype)
    d_factors = [pull_back_matmul(*both, tile.padding) for both in zip(pairs, d_products, strict=True)]
    grads = jax.tree.map(lax.add, direct, pull_back_factors(head, like, d_factors, dtype))
    if head.is_plain:
        return grads
    # With no row or no column to copy, the formula has run on ones.
    has_any = (used is None or used.any()) & (tile.padding is None or tile.padding.is_token.any())
    return jax.tree.map(lambda x: jnp.where(has_any, x, 0), grads)


def pull_back_factors(head: Head, like: Head, d_factors: list[Factors], dtype: Any) -> Head:
    """From the gradients of the matmuls' operands to those of the parts that are not None in `like`."""
    wanted = map_parts(lambda _, role, x: x.astype(dtype), like, head)
    return jax.vjp(lambda some: _wide_factors(head, some, dtype), wanted)[1](d_factors)[0]


def _wide_factors(head: Head, some: Head, dtype: Any) -> list[Factors]:
    return jax.tree.map(lambda x: x.astype(dtype), combine(some, head).factors(dtype))


def pull_back_matmul(pair: Factors, d_product: Array, padding: Padding | None = None) -> Factors:
    """The gradients of a matmul's operands, in f32 or wider. `d_product` is 0 in the columns of `padding`."""
    # bf16 has the range for small probabilities and a fast matmul; f16 lacks the range.
    dtype, is_bf16 = (
        jnp.promote_types(d_product.dtype, jnp.float32),
        pair.left.dtype == pair.right.dtype == jnp.bfloat16,
    )
    d_product = round_to(d_product, pair.left.dtype) if is_bf16 else d_product
    operands = (pair.left, d_product) if pair.vocab == -1 else (d_product, pair.left)
    d_left = _times_matrix(pair, d_product, padding, dtype)
    return Factors(d_left, pair.dot(*operands, 0, 0, dtype), pair.vocab, pair.precision)


def _times_matrix(pair: Factors, d_product: Array, padding: Padding | None, dtype: Any) -> Array:
    """If padding that has not been cleared holds NaN or an infinity, the matrix is cleared a window at a time."""
    axis, columns = pair.vocab % 2, d_product.shape[1]

    def whole() -> Array:
        return pair.dot(d_product, pair.right, -1, pair.vocab, dtype)

    if padding is None or padding.start is None or pair.right.size <= CHEAP_COPY:
        return whole()
    width = max(CHEAP_COPY // pair.left.shape[1], 1)

    def add_window(step: Array, total: Array) -> Array:
        start = jnp.minimum(step * width, columns - width)
        is_new = lax.dynamic_slice_in_dim(padding.is_token, start, width) & (start + jnp.arange(width) >= step * width)
        window = move(lambda i, x: lax.dynamic_slice_in_dim(x, i, width, axis), start, pair.right)
        window = jnp.where(lax.expand_dims(is_new, (1 - axis,)), window, 0)
        part = move(lambda i, x: lax.dynamic_slice_in_dim(x, i, width, 1), start, d_product)
        return total + pair.dot(part, window, -1, pair.vocab, dtype)

    @jax.named_scope("rare")
    def by_windows() -> Array:
        return lax.fori_loop(0, -(-columns // width), add_window, jnp.zeros(pair.left.shape, dtype))

    # The very largest f32 numbers become infinite when an accelerator rounds them for its matmul.
    magnitudes = jnp.abs(lax.slice_in_dim(pair.right, padding.start, None, axis=axis).astype(dtype))
    return lax.cond((magnitudes < 2.0**127).all(), whole, by_windows)


def push_forward(spec: Spec, tile: Batch) -> Summary:
    """One tile's part of the summary's tangent. It is the transpose of `gradients`, so the two modes always agree."""
    products, tangents = multiply(tile), tile.tangents
    assert tangents is not None
    _, transposed = jax.vjp(
        lambda ct: gradients(spec, tile.replace(cotangents=ct), products, tangents), tile.cotangents
    )
    return transposed(jax.tree.map(lambda x: x.astype(tile.dtype), tangents))[0]
