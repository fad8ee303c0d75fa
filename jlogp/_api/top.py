"""The likeliest tokens."""

import dataclasses
import math
import operator
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, request
from jlogp._api.normalise import normalise
from jlogp._base.axes import vary_like
from jlogp._logits.lazy import Logits
from jlogp._mesh import Shard
from jlogp._sweep.groups import reduce_groups, take_groups
from jlogp._sweep.moments import Moments


def top_logprobs(logits: Logits | ArrayLike, k: int, **options: Unpack[Options]) -> tuple[Array, Array]:
    """The log-probs `[..., k]` and ids `[..., k]` of each row's `k` likeliest tokens, best first.

    The log-probs are under the whole distribution, and differentiable. Where fewer than `k` tokens are possible, the
    rest have log-prob -inf and id -1.
    """
    call = request(options, logits=logits)
    if not 1 <= checked_count("k", k) <= call.token_count:
        raise ValueError(f"k is {k}, but must be at most the vocabulary's size, {call.token_count}")
    return call.run(_top_logprobs, None, operator.index(k))


def checked_count(name: str, k: Any) -> int:
    if isinstance(k, bool | Array) or not hasattr(k, "__index__"):
        raise TypeError(f"{name} sets a shape, so it must be a Python integer (static under jit), but is {k!r}")
    if k < 1:
        raise ValueError(f"{name} must be at least 1, but is {k}")
    return operator.index(k)


def _top_logprobs(shard: Shard, inputs: Any, shared: None, k: int) -> tuple[Array, Array]:
    rest, logits, ids = candidates(shard, k)
    best, ids = best_of(shard, logits, ids, k)
    return jnp.take_along_axis(normalise(logits, rest).logprobs, best, axis=1), ids


def candidates(shard: Shard, k: int) -> tuple[Moments, Array, Array]:
    """The moments of all other tokens, and the logits and ids of every shard's best `k`."""
    count = min(k, shard.batch.size)
    local, logits, ids = shard.choose(_Largest(count), count)
    return shard.merge(local), shard.gather(logits), shard.gather(ids)


def best_of(shard: Shard, logits: Array, ids: Array, k: int) -> tuple[Array, Array]:
    """The places and ids of the best `k` candidates. Of equals the lowest id is first, however they were sharded."""
    logits = lax.stop_gradient(logits)
    ids = jnp.where(jnp.isneginf(logits), -1, ids)
    places = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    if not shard.axes:  # One shard's candidates are in order already.
        return places, ids
    _, ids, places = lax.sort((-logits, ids, vary_like(places, ids)), num_keys=2)
    return places[:, :k], ids[:, :k]


@dataclasses.dataclass(frozen=True)
class _Largest:
    """`lax.top_k`'s indices at about the cost of a maximum: the best `k` lie in the `k` groups with the best maxima."""

    k: int

    def __call__(self, z: Array, given: None) -> Array:
        if z.shape[1] < 64 * self.k:
            return lax.top_k(z, self.k)[1]
        width = 1 << int(math.log2(z.shape[1] / self.k) / 2 + 0.5)
        best = jnp.sort(lax.top_k(reduce_groups(z, width, lax.max, -jnp.inf), self.k)[1], axis=1)
        logits, columns = take_groups(z, best, width)
        return jnp.take_along_axis(columns, lax.top_k(logits, self.k)[1], axis=1)
