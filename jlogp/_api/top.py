"""The likeliest tokens."""

import dataclasses
import math
import operator
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._base.axes import vary, varying_axes
from jlogp._logits.lazy import Logits
from jlogp._sweep.groups import reduce_groups, take_groups
from jlogp._sweep.moments import Moments
from jlogp._sweep.normalise import normalise
from jlogp._sweep.sweeper import Sweeper


def top_logprobs(logits: Logits | ArrayLike, k: int, **options: Unpack[Options]) -> tuple[Array, Array]:
    """The log-probs `[..., k]` and ids `[..., k]` of each row's `k` likeliest tokens, best first.

    The log-probs are under the whole distribution, and differentiable. Where fewer than `k` tokens are possible, the
    rest have log-prob -inf and id -1.
    """
    call = checked_call(options, logits=logits)
    if not 1 <= checked_count("k", k) <= call.spec.token_count:
        raise ValueError(f"k is {k}, but must be at most the vocabulary's size, {call.spec.token_count}")
    return call.run(_top_logprobs, operator.index(k))


def checked_count(name: str, k: Any) -> int:
    if isinstance(k, bool | Array) or not hasattr(k, "__index__"):
        raise TypeError(f"{name} sets a shape, so it must be a Python integer (static under jit), but is {k!r}")
    if k < 1:
        raise ValueError(f"{name} must be at least 1, but is {k}")
    return operator.index(k)


def _top_logprobs(sweeper: Sweeper, k: int) -> tuple[Array, Array]:
    rest, logits, ids = candidates(sweeper, k)
    best, ids = best_of(sweeper, logits, ids, k)
    return jnp.take_along_axis(normalise(logits, rest).logprobs, best, axis=1), ids


def candidates(sweeper: Sweeper, k: int) -> tuple[Moments, Array, Array]:
    """The moments of all other tokens, and the logits and ids of every shard's best `k`."""
    count = min(k, sweeper.columns)
    local, logits, ids = sweeper.choose(_Largest(count), count)
    return sweeper.merge(local), sweeper.gather(logits), sweeper.gather(ids)


def best_of(sweeper: Sweeper, logits: Array, ids: Array, k: int) -> tuple[Array, Array]:
    """The places and ids of the best `k` candidates. Of equals the lowest id is first, however they were sharded."""
    logits = lax.stop_gradient(logits)
    ids = jnp.where(jnp.isneginf(logits), -1, ids)
    places = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    if sweeper.shards == 1:  # One shard's candidates are in order already.
        return places, ids
    _, ids, places = lax.sort((-logits, ids, vary(places, varying_axes(ids))), num_keys=2)
    return places[:, :k], ids[:, :k]


@dataclasses.dataclass(frozen=True)
class _Largest:
    """`lax.top_k`'s indices at about the cost of a maximum: the best `k` lie in the `k` groups with the best maxima."""

    k: int

    def __call__(self, z: Array, extras: None) -> Array:
        if z.shape[1] < 64 * self.k:
            return lax.top_k(z, self.k)[1]
        width = 1 << int(math.log2(z.shape[1] / self.k) / 2 + 0.5)
        best = jnp.sort(lax.top_k(reduce_groups(z, width, lax.max, -jnp.inf), self.k)[1], axis=1)
        logits, columns = take_groups(z, best, width)
        return jnp.take_along_axis(columns, lax.top_k(logits, self.k)[1], axis=1)
