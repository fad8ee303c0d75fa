"""What the Hopper kernel does with a tile of logits while it is in registers: the sweep's own maths, on one pick."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.hopper import kernel as hopper
from jlogp._base.axes import vary_like
from jlogp._sweep import moments, picks
from jlogp._sweep.backward import cotangents
from jlogp._sweep.batch import Batch
from jlogp._sweep.forward import Job, Summary
from jlogp._sweep.moments import Moments, Statistic
from jlogp._sweep.source import FACTOR, VOCAB_AXIS, Source

TILING = hopper.Tiling()


def summarize(
    job: Job, batch: Batch, origin: Array | None = None, *, with_pick: bool = False
) -> tuple[Summary, Array | None]:
    """The rows' summary and, given an `origin [N]`, bf16 `exp(z - origin)` times the soft-cap's slope.

    The picked column of that holds 0, or with `with_pick` the slope alone. Rows that are not live hold anything.
    """

    def epilogue(before: Any, tile: Batch, raw: Array) -> tuple[Any, Array | None]:
        (source,), statistic = tile.sources, job.statistic
        assert tile.ids is not None
        z = source.finish(raw)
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
        if tile.given is None:
            return results, None
        e *= jnp.exp(peak - tile.given)[:, None]
        e = jnp.where(picks.hits(e, tile.ids), 1, e) if with_pick else e
        return results, source.pull_back_softcap(raw, e).astype(jnp.bfloat16)

    (tiles, picked), emitted = _multiply(epilogue, dataclasses.replace(batch, given=origin), skip=True)
    return Summary((_merge(job.statistic, tiles),), picked.sum(axis=0)[:, None], None), emitted


def pull_back_finish(job: Job, batch: Batch, with_temperature: bool) -> tuple[Array, Array | None]:
    """The bf16 gradient of the raw logits, and perhaps the temperature's."""

    def epilogue(before: Array | None, tile: Batch, raw: Array) -> tuple[Array | None, Array]:
        (source,), (dz,) = tile.sources, cotangents(job, tile, [raw])
        d_raw = source.pull_back_finish(raw, dz, tile.live).astype(jnp.bfloat16)
        if not with_temperature:
            return None, d_raw
        (d_temperature,) = source.pull_back(raw, dz, tile.live, ("temperature",)).values()
        return d_temperature if before is None else before + d_temperature, d_raw

    d_temperature, d_raw = _multiply(epilogue, batch, skip=False)
    assert d_raw is not None
    return d_raw, None if d_temperature is None else d_temperature.sum(axis=0)


def matrix_name(source: Source) -> str:
    return "kernel" if "kernel" in source.columns else "embedding"


def aligned(source: Source, multiple: int = hopper.SPAN) -> Source:
    """With padding columns up to a multiple. TMA needs that of the head, so an odd one is copied."""
    if not (extra := -source.size % multiple):
        return source

    def pad(name: str, x: Array) -> Array:
        return jnp.pad(x, [(0, extra * (axis == VOCAB_AXIS[name])) for axis in range(x.ndim)])

    columns = {"valid": vary_like(jnp.ones(source.size, bool), source)} | source.columns
    return dataclasses.replace(source, columns={k: pad(k, x) for k, x in columns.items()}, size=source.size + extra)


def _multiply(
    epilogue: Callable[[Any, Batch, Array], tuple[Any, Array | None]], batch: Batch, *, skip: bool
) -> tuple[Any, Array | None]:
    """Run `epilogue(results so far, tile, raw)` in the kernel. With `skip`, only as far as the last live row."""
    tokens, source = len(batch.live), aligned(batch.sources[0])
    name, everything = matrix_name(source), dataclasses.replace(batch, sources=(), predict=None)
    vectors = dataclasses.replace(source, columns={k: x for k, x in source.columns.items() if k not in FACTOR})
    rows = everything, {k: x for k, x in source.rows.items() if k != "hidden"}
    columns = aligned(vectors, TILING.columns).columns

    def in_registers(before: Any, product: Array, first: Array, *loaded: Any) -> tuple[Any, Array | None]:
        (tile, own_rows), own_columns = jax.tree.map(_unpack, loaded, (rows, columns))
        part = Source(own_rows | {"logits": product}, own_columns, hopper.SPAN, source.dtype, {}, source.softcap)
        ids = (loaded[0][0].ids - first)[:, None]
        return epilogue(before, dataclasses.replace(tile, sources=(part,), ids=ids), part.raw())

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, -tokens % TILING.rows)] + [(0, 0)] * (x.ndim - 1))

    count = jnp.max(jnp.where(batch.live, jnp.arange(1, tokens + 1), 0)) if skip else jnp.array(tokens)
    packed_rows, packed_columns = jax.tree.map(_pack, (rows, columns))
    operands = hopper.Operands(
        pad(source.rows["hidden"]), source.columns[name], jax.tree.map(pad, packed_rows), packed_columns, count
    )
    results = hopper.multiply(in_registers, operands, VOCAB_AXIS[name], TILING, approx_math=source.softcap is None)
    per_tile, emitted = vary_like(results, batch)
    return jax.tree.map(lambda x: x[:, :tokens], per_tile), None if emitted is None else emitted[:tokens, : batch.size]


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
