"""The few numbers that stand for a row of logits, and the one rule that merges them across tiles and shards."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._sweep.groups import reduce_rows


class Moments(NamedTuple):
    """Sums over some columns of `e = exp(z - peak)`. The peak is a constant to autodiff.

    The same tuple holds the sums' derivatives and cotangents, with None for one that is zero.
    """

    peak: Any
    total: Any  # sum(e)
    weighted: Array | None  # sum(e * score), where the statistic has a score


@dataclasses.dataclass(frozen=True)
class Statistic:
    """What a sweep sums. This one asks for the normaliser alone; subclasses add a score for each column."""

    # slopes[i][j] is d score_i / d z_j for distributions i and j; None where distribution i has no score.
    slopes: ClassVar[tuple[tuple[int, ...] | None, ...]] = (None,)
    # Whether the score is usually differentiated, and so worth a matmul before anyone asks for its gradient.
    score_is_loss: ClassVar[bool] = False

    def scores(self, shifted: Sequence[Array], peaks: Sequence[Array], extras: Any) -> list[Array | None]:
        """Each distribution's score for each column of `shifted = z - peak`."""
        return [_combine(slopes, shifted) for slopes in self.slopes]

    def weigh(self, shifted: Array, score: Array) -> Array:
        """`exp(shifted) * score`: 0 for a banned token, and infinite for a possible one whose score is."""
        product = jnp.where(jnp.isinf(score), score, jnp.exp(shifted) * score)
        return jnp.where(jnp.isneginf(shifted), 0, product)


class Entropy(Statistic):
    slopes = ((1,),)

    def weigh(self, shifted: Array, score: Array) -> Array:
        return entropy_terms(shifted, jnp.exp(shifted))


ENTROPY = Entropy()


def _combine(slopes: tuple[int, ...] | None, values: Sequence[Array]) -> Array | None:
    if slopes is None:
        return None
    return sum((slope * value for slope, value in zip(slopes, values, strict=True) if slope), jnp.zeros_like(values[0]))


def empty(statistic: Statistic, rows: int, dtype: jnp.dtype) -> tuple[Moments, ...]:
    """The moments of no columns. The peak is finite so that `-inf - peak` is never NaN."""
    zero, lowest = jnp.zeros(rows, dtype), jnp.full(rows, jnp.finfo(dtype).min, dtype)
    return tuple(Moments(lowest, zero, None if slopes is None else zero) for slopes in statistic.slopes)


def rescale(statistic: Statistic, moments: Sequence[Moments], peaks: Sequence[Array]) -> tuple[Moments, ...]:
    """The same sums about other peaks. Moments about equal peaks merge by adding.

    The rule is linear in the sums, so it also serves their derivatives, which have one more axis or are None.
    """
    deltas = [old.peak - peak for old, peak in zip(moments, peaks, strict=True)]
    rescaled = []
    for (_, total, weighted), peak, delta, slopes in zip(moments, peaks, deltas, statistic.slopes, strict=True):
        factor, drift = jnp.exp(delta), _combine(slopes, deltas)
        total = None if total is None else scale_rows(factor, total)
        if weighted is not None:
            infinite = jnp.isinf(weighted)
            weighted = jnp.where(infinite, weighted, scale_rows(factor, jnp.where(infinite, 0, weighted)))
            if total is not None and drift is not None:
                weighted += scale_rows(jnp.where(factor > 0, drift, 0), total)
        rescaled.append(Moments(peak, total, weighted))
    return tuple(rescaled)


def scale_rows(factor: Array, x: Array) -> Array:
    return lax.expand_dims(factor, range(1, x.ndim)) * x


def add(a: Sequence[Moments], b: Sequence[Moments]) -> tuple[Moments, ...]:
    """Merge moments that are about the same peaks."""
    return tuple(Moments(x.peak, *jax.tree.map(jnp.add, x[1:], y[1:])) for x, y in zip(a, b, strict=True))


def absorb(
    statistic: Statistic, moments: Sequence[Moments], logits: Sequence[Array], extras: Any
) -> tuple[Moments, ...]:
    """Merge one tile of each distribution's logits into the moments."""
    peaks = [
        jnp.maximum(old.peak, reduce_rows(z, lax.max, -jnp.inf).astype(old.peak.dtype))
        for old, z in zip(moments, logits, strict=True)
    ]
    # XLA's CPU back end has two exponentials that differ in the last bit, and picks by what else reads the result.
    # The barrier gives `total` an exponential of its own, so its bits never depend on what else is computed.
    apart = lax.platform_dependent(peaks, cpu=lax.optimization_barrier, default=lambda peaks: peaks)
    totals = [reduce_rows(jnp.exp(x), lax.add, 0) for x in shift(logits, apart)]
    shifted = shift(logits, peaks)
    scores = statistic.scores(shifted, peaks, extras)
    weighted = [
        None if score is None else reduce_rows(statistic.weigh(x, score), lax.add, 0)
        for x, score in zip(shifted, scores, strict=True)
    ]
    return add(rescale(statistic, moments, peaks), list(map(Moments, peaks, totals, weighted)))


def absorb_in_groups(
    statistic: Statistic, moments: Sequence[Moments], logits: Sequence[Array], extras: Any, width: int
) -> tuple[Moments, ...]:
    """`absorb` for wide rows on a CPU: each group of `width` columns is summed as a row, and the groups are merged.

    XLA holds all of a row's terms before it sums them, in memory that it allocates at each step. A group's terms stay
    in cache. They are also too few for glibc to map and unmap, which it does or not depending on earlier allocations.
    """
    rows, count = len(logits[0]), logits[0].shape[1] // width
    repeat = functools.partial(jax.tree.map, lambda x: jnp.repeat(x, count, axis=0))
    # The barriers stop XLA from joining the groups into whole rows again.
    logits = lax.optimization_barrier([z.reshape(-1, width) for z in logits])
    groups = absorb(statistic, empty(statistic, rows * count, moments[0].peak.dtype), logits, repeat(extras))
    groups = lax.optimization_barrier(groups)
    peaks = [jnp.maximum(m.peak, g.peak.reshape(rows, count).max(axis=1)) for m, g in zip(moments, groups, strict=True)]
    terms = lax.optimization_barrier(rescale(statistic, groups, repeat(peaks)))
    return add(rescale(statistic, moments, peaks), jax.tree.map(lambda x: x.reshape(rows, count).sum(axis=1), terms))


def absorb_in_one_read(statistic: Statistic, old: Moments, z: Array, group: int) -> tuple[Moments, ...]:
    """`absorb` for one distribution on a GPU, where a tile is not in cache: the merge rule is itself the reduction.

    A merge costs two exponentials, so columns are first summed about their own peak in groups of `group`.
    """

    def merge(a: Moments, b: Moments) -> Moments:
        peaks = [jnp.maximum(a.peak, b.peak)]
        return add(rescale(statistic, [a], peaks), rescale(statistic, [b], peaks))[0]

    scalar = old.peak.dtype.type
    nothing = Moments(scalar(jnp.finfo(scalar).min), scalar(0), None if old.weighted is None else scalar(0))
    z = jnp.pad(z.astype(old.peak.dtype), ((0, 0), (0, -z.shape[1] % group)), constant_values=-jnp.inf)
    parts = jnp.split(z, group, axis=1)
    peak = functools.reduce(jnp.maximum, parts, nothing.peak)
    shifted = [part - peak for part in parts]
    weighted: Any = None if old.weighted is None else sum(entropy_terms(x, jnp.exp(x)) for x in shifted)
    groups = Moments(peak, sum(map(jnp.exp, shifted)), weighted)
    return (merge(old, lax.reduce(groups, nothing, merge, (1,))),)


def entropy_terms(shifted: Array, exponentials: Array) -> Array:
    """`e * shifted`, and 0 for a banned token. With no select, it fuses into the sum on a CPU."""
    return exponentials * jnp.maximum(shifted, jnp.finfo(shifted.dtype).min)


def shift(logits: Sequence[Array], peaks: Sequence[Array]) -> list[Array]:
    return [z.astype(peak.dtype) - peak[:, None] for z, peak in zip(logits, peaks, strict=True)]


def cotangent(
    statistic: Statistic, index: int, logits: Sequence[Array], cotangents: Sequence[Moments], extras: Any
) -> Array:
    """The gradient of distribution `index`'s logits. `cotangents` hold the true peaks, and None for an unused sum."""
    peaks = [ct.peak for ct in cotangents]
    shifted = shift(logits, peaks)
    _, d_total, d_weighted = cotangents[index]
    dz = jnp.zeros_like(shifted[index])
    if d_total is not None:
        dz += d_total[:, None] * jnp.exp(shifted[index])
    if d_weighted is not None and (score := statistic.scores(shifted, peaks, extras)[index]) is not None:
        finite = jnp.abs(score) < jnp.inf  # The Hopper kernel has no `isfinite`.
        dz += d_weighted[:, None] * jnp.where(finite, jnp.exp(shifted[index]) * score, 0)
    for ct, slopes, x in zip(cotangents, statistic.slopes, shifted, strict=True):
        if ct.weighted is not None and slopes is not None and slopes[index]:
            dz += (slopes[index] * ct.weighted)[:, None] * jnp.exp(x)
    return dz


def unfused(product: Array) -> Array:
    """Keeps a product from fusing with the next sum, which a CPU rounds once where other uses see it rounded twice.

    Otherwise `z * c - max(z * c)` need not be 0 at the peak, and bits depend on what else is computed.
    """
    return jnp.where(product == jnp.inf, jnp.nan, product)
