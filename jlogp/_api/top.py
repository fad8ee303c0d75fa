"""The likeliest tokens."""

import dataclasses
import operator
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._base.axes import vary, varying_axes
from jlogp._logits.lazy import Logits
from jlogp._sweep.batch import Batch
from jlogp._sweep.groups import largest
from jlogp._sweep.moments import Moments
from jlogp._sweep.normalise import normalise
from jlogp._sweep.spec import Choice
from jlogp._sweep.sweeper import Sweeper


def top_logprobs(logits: Logits | ArrayLike, k: int, **options: Unpack[Options]) -> tuple[Array, Array]:
    """The log-probs `[..., k]` and ids `[..., k]` of each row's `k` likeliest tokens, best first.

    The log-probs are under the whole distribution, and differentiable. Where fewer than `k` tokens are possible, the
    rest have log-prob -inf and id -1.
    """
    call = checked_call(options, logits=logits)
    if not 1 <= _checked_count("k", k) <= call.spec.token_count:
        raise ValueError(f"k is {k}, but must be at most the vocabulary's size, {call.spec.token_count}")
    return call.run(_top_logprobs, operator.index(k))


def _checked_count(name: str, k: Any) -> int:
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
    # Only within one shard of a layout are columns in token order, which decides between equal logits.
    pieces = getattr(sweeper.spec.vocab_size, "num_shards", sweeper.shards) // sweeper.shards
    chooser = _Largest(min(k, sweeper.columns // pieces), pieces)
    local, logits, choice = sweeper.choose(chooser, chooser.k * pieces)
    return sweeper.merge(local), sweeper.gather(logits), sweeper.gather(choice.columns)


def best_of(sweeper: Sweeper, logits: Array, ids: Array, k: int) -> tuple[Array, Array]:
    """The places and ids of the best `k` candidates. Of equals the lowest id is first, however they were sharded."""
    logits = lax.stop_gradient(logits)
    ids = jnp.where(jnp.isneginf(logits), -1, ids)
    places = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    if (
        ids.shape[1] == k and sweeper.shards == 1 and isinstance(sweeper.spec.vocab_size, int)
    ):  # One shard's candidates are in order already.
        return places, ids
    _, ids, places = lax.sort((-logits, ids, vary(places, varying_axes(ids))), num_keys=2)
    return places[:, :k], ids[:, :k]


@dataclasses.dataclass(frozen=True)
class _Largest:
    """Chooses the best `k` columns of each of some equal `pieces` of a row."""

    k: int
    pieces: int
    copies = 1

    def __call__(self, logits: Array, tile: Batch) -> Choice:
        width = logits.shape[1] // self.pieces
        columns = largest(logits.reshape(-1, width), self.k).reshape(len(logits), -1)
        return Choice(columns + width * (jnp.arange(columns.shape[1], dtype=jnp.int32)[None] // self.k))

    def blank(self, rows: int, dtype: Any) -> Choice:
        return Choice(jnp.zeros((rows, self.k * self.pieces), jnp.int32))
