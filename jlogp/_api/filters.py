"""The sampler's filters: top-k, top-p and min-p, applied in that order.

Tokens rank by their logits. Of tokens with equal logits, the one with the lowest id ranks first.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jlogp._sweep.bans import Cutoff
from jlogp._sweep.groups import largest, reduce_groups, reduce_rows, take_few, take_groups

# The filters are first tried on this many of a row's best tokens. Only if all of them pass is the whole row searched.
CANDIDATES = 64
# Thresholds give way by this much to allow for rounding, so that `top_p=0.3` keeps exactly three of ten equal tokens.
SLACK = 2**-21
NO_LIMIT = 2**31 - 1


class Filters(NamedTuple):
    """Each row's settings. A field is an array `[N]`, or None if no row uses it."""

    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    is_greedy: Any = None  # A greedy row takes its likeliest token, and reports its log-prob at temperature 1.

    @property
    def limit(self) -> Array | None:
        """How many tokens each row may keep."""
        return None if self.top_k is None else jnp.where(self.top_k > 0, self.top_k, NO_LIMIT)

    def are_valid(self) -> Array | bool:
        top_p = True if self.top_p is None else (self.top_p > 0) & (self.top_p <= 1)
        return top_p & (True if self.min_p is None else (self.min_p >= 0) & (self.min_p <= 1))

    def keep(self, best: Array, mass: Array | None = None) -> Array:
        """Which of each row's `best [N, K]` logits, sorted from the largest down, pass the filters.

        The likeliest token always passes. If top-k may keep tokens beyond these K, `mass` must be the total
        probability of all that it keeps, as a multiple of the likeliest token's.
        """
        ranks, weights = lax.broadcasted_iota(jnp.int32, best.shape, 1), jnp.exp(best - best[:, :1])
        kept = best > -jnp.inf if (count := self.limit) is None else (best > -jnp.inf) & (ranks < count[:, None])
        if self.top_p is not None:
            ends = jnp.cumsum(jnp.where(kept, weights, 0), axis=1)
            starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
            kept &= (starts < self._target(ends[:, -1] if mass is None else mass)[:, None]) | (self.top_p == 1)[:, None]
        if self.min_p is not None:
            kept &= best >= self._floor(best[:, 0])[:, None]
        return kept | (ranks == 0)

    def cutoff(self, z: Array) -> Cutoff:
        """The last token that the filters keep in each of the whole rows `z [R, V]`, which are in token order.

        Most rows are settled by their best `CANDIDATES` tokens. The others are bisected, so no row is ever sorted.
        """
        peak, count = reduce_rows(z, lax.max, -jnp.inf), self.limit
        ids = jnp.arange(z.shape[1], dtype=jnp.int32)[None]
        floor = jnp.full_like(peak, -jnp.inf) if self.min_p is None else self._floor(peak)
        loosest = Cutoff(floor, jnp.full(len(z), NO_LIMIT, jnp.int32))
        if count is None and self.top_p is None:
            return loosest
        size, weights = min(CANDIDATES, z.shape[1]), lambda z: jnp.exp(z - peak[:, None])
        count = jnp.full(len(z), NO_LIMIT, jnp.int32) if count is None else count
        columns = largest(z, size)
        best, _ = take_groups(z, columns, 1)
        mass = None
        if self.top_p is not None:
            within = jnp.where(ids[:, :size] < count[:, None], weights(best), 0).sum(axis=1)
            mass = jnp.where(count <= size, within, reduce_rows(weights(z), lax.add, 0))
        last = self.keep(best, mass).sum(axis=1, keepdims=True) - 1
        found = Cutoff(*(take_few(x, last)[:, 0] for x in (best, columns)))
        by_count = (count > size) & (count < z.shape[1])
        by_mass = jnp.zeros(len(z), bool) if self.top_p is None else self.top_p < 1
        # The candidates settle a row if the filters stop among them. The exception is top-p after a top-k that keeps
        # more than the candidates, because `mass` was then that of the whole row.
        is_settled = ((count <= size) | ((last[:, 0] < size - 1) & ~(by_count & by_mass))) | jnp.isnan(peak)

        def search(needed: Array, cutoff: Cutoff, find: Any) -> Cutoff:
            needed &= ~is_settled
            return lax.cond(needed.any(), lambda: _select(needed, _stricter(find(), cutoff), cutoff), lambda: cutoff)

        def by_top_p() -> Cutoff:
            left = jnp.where(after_top_k.drops(z, ids), 0, weights(z))
            return _reaching(z, left, self._target(left.sum(axis=1)), peak)

        nothing = loosest._replace(logit=jnp.full_like(peak, -jnp.inf))
        after_top_k = (
            nothing
            if self.top_k is None
            else search(by_count, nothing, lambda: _reaching(z, None, count.astype(z.dtype), peak))
        )
        after_top_p = after_top_k if self.top_p is None else search(by_mass, after_top_k, by_top_p)
        return _select(is_settled, found, _stricter(after_top_p, loosest))

    def _target(self, mass: Array) -> Array:
        return mass * jnp.maximum(self.top_p.astype(mass.dtype) - SLACK, SLACK)

    def _floor(self, peak: Array) -> Array:
        return peak + (jnp.log(self.min_p.astype(peak.dtype)) - SLACK)


def _reaching(z: Array, weights: Array | None, target: Array, peak: Array) -> Cutoff:
    """The cutoff that keeps the fewest best tokens whose `weights` add up to `target`. With None, each weighs 1."""

    def total(chosen: Array) -> Array:
        return chosen.astype(z.dtype).sum(axis=1) if weights is None else jnp.where(chosen, weights, 0).sum(axis=1)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        reaches = total(z >= _in_order(middle, z.dtype)[:, None]) >= target
        return jnp.where(reaches, middle, low), jnp.where(reaches, high, middle - 1)

    # We look for the largest threshold at which the tokens still reach the target. Bisecting the floats' bit patterns
    # finds it exactly, in one step for each bit.
    integer = jnp.dtype(f"int{8 * z.itemsize}")
    bounds = _in_order(jnp.full_like(peak, -jnp.inf), integer), _in_order(peak, integer)
    bound = _in_order(lax.fori_loop(0, 8 * z.itemsize, halve, bounds)[0], z.dtype)
    logit = jnp.where(z >= bound[:, None], z, jnp.inf).min(axis=1)
    # Several tokens may have that logit. Of those, we keep as many as it takes to reach the target.
    each = 1 if weights is None else jnp.exp(logit - peak)
    wanted = jnp.maximum(jnp.ceil((target - total(z > logit[:, None])) / each), 1)
    return Cutoff(logit, _place_of(z, logit, wanted))


def _place_of(z: Array, logit: Array, rank: Array) -> Array:
    """The column in which `logit` occurs for the `rank`-th time, counting from 1. It is past the end if none does."""
    width, is_tie = 1 << int(math.log2(z.shape[1]) / 2), lambda z: (z == logit[:, None]).astype(z.dtype)
    ends = jnp.cumsum(reduce_groups(is_tie(z), width, lax.add, 0), axis=1)
    is_before = ends < rank[:, None]
    group, before = is_before.sum(axis=1, dtype=jnp.int32), jnp.where(is_before, ends, 0).max(axis=1)
    inside, _ = take_groups(z, group[:, None], width)
    return group * width + (jnp.cumsum(is_tie(inside), axis=1) < (rank - before)[:, None]).sum(axis=1, dtype=jnp.int32)


def _in_order(x: Array, dtype: Any) -> Array:
    """Convert floats to integers of the same size that sort in the same order, or convert such integers back."""
    bits = x.view(f"int{8 * x.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits).view(dtype)


def _stricter(a: Cutoff, b: Cutoff) -> Cutoff:
    return _select((a.logit > b.logit) | ((a.logit == b.logit) & (a.token < b.token)), a, b)


def _select(condition: Array, a: Cutoff, b: Cutoff) -> Cutoff:
    return Cutoff(jnp.where(condition, a.logit, b.logit), jnp.where(condition, a.token, b.token))
