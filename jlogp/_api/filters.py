"""Top-k, top-p and min-p, in that order. Tokens rank by logit, and of equal logits the lowest id ranks first."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jlogp._sweep.bans import Cutoff
from jlogp._sweep.groups import largest, reduce_groups, reduce_rows, take_groups

CANDIDATES = 64  # A row whose filters keep fewer tokens than this needs no search.
SLACK = 2**-21  # A share of the mass that is taken for rounding, so that 0.3 of ten equal tokens is three.
NO_LIMIT = 2**31 - 1


class Filters(NamedTuple):
    """`[N]` each, or None if no row has that filter."""

    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    is_greedy: Any = None  # Such a row takes its likeliest token, and reports its log-prob at temperature 1.

    @property
    def limit(self) -> Array | None:
        """How many tokens each row may keep."""
        return None if self.top_k is None else jnp.where(self.top_k > 0, self.top_k, NO_LIMIT)

    def are_valid(self) -> Array | bool:
        top_p = True if self.top_p is None else (self.top_p > 0) & (self.top_p <= 1)
        return top_p & (True if self.min_p is None else (self.min_p >= 0) & (self.min_p <= 1))

    def keep(self, best: Array, mass: Array | None = None) -> Array:
        """Which of the `best [N, K]` logits, in order, pass. `mass` is what top-k leaves, if it is not all in them.

        Masses are relative to that of the likeliest token, which always passes.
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
        """Where the filters cut whole rows `z [R, V]`, whose columns are in token order. Nothing is sorted."""
        peak, count = reduce_rows(z, lax.max, -jnp.inf), self.limit
        ids = jnp.arange(z.shape[1], dtype=jnp.int32)[None]
        floor = jnp.full_like(peak, -jnp.inf) if self.min_p is None else self._floor(peak)
        loosest = Cutoff(floor, jnp.full(len(z), NO_LIMIT, jnp.int32))
        if count is None and self.top_p is None:
            return loosest
        size, weights = min(CANDIDATES, z.shape[1]), lambda z: jnp.exp(z - peak[:, None])
        count = jnp.full(len(z), NO_LIMIT, jnp.int32) if count is None else count
        columns = largest(z, size)
        best = jnp.take_along_axis(z, columns, axis=1)
        mass = None
        if self.top_p is not None:
            within = jnp.where(ids[:, :size] < count[:, None], weights(best), 0).sum(axis=1)
            mass = jnp.where(count <= size, within, reduce_rows(weights(z), lax.add, 0))
        last = self.keep(best, mass).sum(axis=1, keepdims=True) - 1
        found = Cutoff(*(jnp.take_along_axis(x, last, axis=1)[:, 0] for x in (best, columns)))
        by_count = (count > size) & (count < z.shape[1])
        by_mass = jnp.zeros(len(z), bool) if self.top_p is None else self.top_p < 1
        is_settled = ((count <= size) | ((last[:, 0] < size - 1) & ~(by_count & by_mass))) | jnp.isnan(peak)

        def search(needed: Array, cutoff: Cutoff, find: Any) -> Cutoff:
            needed &= ~is_settled
            return lax.cond(needed.any(), lambda: _select(needed, _stricter(find(), cutoff), cutoff), lambda: cutoff)

        def by_top_p() -> Cutoff:
            left = jnp.where(top_k.drops(z, ids), 0, weights(z))
            return _reaching(z, left, self._target(left.sum(axis=1)), peak)

        nothing = loosest._replace(logit=jnp.full_like(peak, -jnp.inf))
        top_k = (
            nothing
            if self.top_k is None
            else search(by_count, nothing, lambda: _reaching(z, None, count.astype(z.dtype), peak))
        )
        top_p = top_k if self.top_p is None else search(by_mass, top_k, by_top_p)
        return _select(is_settled, found, _stricter(top_p, loosest))

    def _target(self, mass: Array) -> Array:
        return mass * jnp.maximum(self.top_p.astype(mass.dtype) - SLACK, SLACK)

    def _floor(self, peak: Array) -> Array:
        return peak + (jnp.log(self.min_p.astype(peak.dtype)) - SLACK)


def _reaching(z: Array, weights: Array | None, target: Array, peak: Array) -> Cutoff:
    """The cutoff of the fewest best tokens whose weights, or whose number, reach `target`."""

    def total(chosen: Array) -> Array:
        return chosen.astype(z.dtype).sum(axis=1) if weights is None else jnp.where(chosen, weights, 0).sum(axis=1)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        reaches = total(z >= _in_order(middle, z.dtype)[:, None]) >= target
        return jnp.where(reaches, middle, low), jnp.where(reaches, high, middle - 1)

    # Bisect the floats themselves, as integers in the same order, for the largest logit that is needed.
    integer = jnp.dtype(f"int{8 * z.itemsize}")
    bounds = _in_order(jnp.full_like(peak, -jnp.inf), integer), _in_order(peak, integer)
    bound = _in_order(lax.fori_loop(0, 8 * z.itemsize, halve, bounds)[0], z.dtype)
    logit = jnp.where(z >= bound[:, None], z, jnp.inf).min(axis=1)
    each = 1 if weights is None else jnp.exp(logit - peak)
    wanted = jnp.maximum(jnp.ceil((target - total(z > logit[:, None])) / each), 1)
    return Cutoff(logit, _place_of(z, logit, wanted))


def _place_of(z: Array, logit: Array, rank: Array) -> Array:
    """The column of each row's `rank`-th entry that equals `logit`, counted from 1. Past the end if there is none."""
    width, is_tie = 1 << int(math.log2(z.shape[1]) / 2), lambda z: (z == logit[:, None]).astype(z.dtype)
    ends = jnp.cumsum(reduce_groups(is_tie(z), width, lax.add, 0), axis=1)
    is_before = ends < rank[:, None]
    group, before = is_before.sum(axis=1, dtype=jnp.int32), jnp.where(is_before, ends, 0).max(axis=1)
    inside, _ = take_groups(z, group[:, None], width)
    return group * width + (jnp.cumsum(is_tie(inside), axis=1) < (rank - before)[:, None]).sum(axis=1, dtype=jnp.int32)


def _in_order(x: Array, dtype: Any) -> Array:
    """Floats as integers of the same size and order, or the reverse."""
    bits = x.view(f"int{8 * x.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits).view(dtype)


def _stricter(a: Cutoff, b: Cutoff) -> Cutoff:
    return _select((a.logit > b.logit) | ((a.logit == b.logit) & (a.token < b.token)), a, b)


def _select(condition: Array, a: Cutoff, b: Cutoff) -> Cutoff:
    return Cutoff(jnp.where(condition, a.logit, b.logit), jnp.where(condition, a.token, b.token))
