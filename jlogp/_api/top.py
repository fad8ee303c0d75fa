"""Find the likeliest tokens of each row."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._api.keywords import lists_options, with_defaults
from jlogp._base.axes import vary, varying_axes
from jlogp._base.scopes import scoped
from jlogp._logits.lazy import Logits
from jlogp._sweep.batch import Batch
from jlogp._sweep.groups import largest, take_few
from jlogp._sweep.moments import Moments
from jlogp._sweep.normalise import normalise
from jlogp._sweep.spec import Choice
from jlogp._sweep.sweeper import Sweeper


@lists_options
@scoped
def top_logprobs(logits: Logits | ArrayLike, k: int, **options: Unpack[Options]) -> tuple[Array, Array]:
    """Finds the `k` likeliest tokens of each row, and their log-probs under the whole distribution.

    Args:
        logits: `[..., V]`, an array or a `LazyLogits`.
        k: How many tokens to return, from 1 to `V`. It sets a shape, so under `jit` it must be static.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains.

    Returns:
        Differentiable log-probs `[..., k]` and int32 token ids `[..., k]`, best first. Of tokens with equal logits, the
        lowest id comes first. If fewer than `k` tokens are possible, the remaining places have log-prob `-inf` and id
        -1. A masked token has 0 in both arrays.

    Raises:
        ValueError: If `k` is out of range, or an option has the wrong shape or is out of range.
        TypeError: If `k` is not a Python integer, the logits are not floats, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> logprobs, ids = jlogp.top_logprobs(jnp.log(jnp.array([0.05, 0.75, 0.2])), 2)
        >>> print(logprobs.round(2), ids)
        [-0.29 -1.61] [1 2]
    """
    call = checked_call(with_defaults(**options), logits=logits)
    if isinstance(k, bool | Array) or not hasattr(k, "__index__"):
        raise TypeError(f"k sets a shape, so it must be a Python integer (static under jit), but is {k!r}")
    if k < 1:
        raise ValueError(f"k must be at least 1, but is {k}")
    if k > call.spec.token_count:
        raise ValueError(f"k is {k}, but must be at most the vocabulary's size, {call.spec.token_count}")
    return call.run(_top_logprobs, operator.index(k))


def _top_logprobs(sweeper: Sweeper, k: int) -> tuple[Array, Array]:
    rest, logits, ids = candidates(sweeper, k)
    best, ids = best_of(sweeper, logits, ids, k)
    return take_few(normalise(logits, rest).logprobs, best), ids


def candidates(sweeper: Sweeper, k: int) -> tuple[Moments, Array, Array]:
    """Takes the best `k` tokens of every shard. Returns the moments of all other tokens, then their logits and ids."""
    # Ties go to the lowest id, but the columns of a `VocabLayout` are in id order only within each of its shards. A
    # device that holds several of those shards therefore searches each one separately.
    pieces = getattr(sweeper.spec.vocab_size, "num_shards", sweeper.shards) // sweeper.shards
    chooser = _Largest(min(k, sweeper.columns // pieces), pieces)
    local, logits, choice = sweeper.choose(chooser, chooser.k * pieces)
    return sweeper.merge(local), sweeper.gather(logits), sweeper.gather(choice.columns)


def best_of(sweeper: Sweeper, logits: Array, ids: Array, k: int) -> tuple[Array, Array]:
    """Returns the positions and ids of the best `k` candidates. Ties go to the lowest id, on any mesh."""
    logits = lax.stop_gradient(logits)
    ids = jnp.where(jnp.isneginf(logits), -1, ids)
    places = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    if ids.shape[1] == k and sweeper.shards == 1 and isinstance(sweeper.spec.vocab_size, int):
        return places, ids  # The candidates of a single shard are sorted already.
    _, ids, places = lax.sort((-logits, ids, vary(places, varying_axes(ids))), num_keys=2)
    return places[:, :k], ids[:, :k]


@dataclasses.dataclass(frozen=True)
class _Largest:
    """A `Chooser` that splits each row into equal `pieces`, and takes the best `k` columns of each piece."""

    k: int
    pieces: int
    copies = 1

    def __call__(self, logits: Array, tile: Batch) -> Choice:
        width = logits.shape[1] // self.pieces
        columns = largest(logits.reshape(-1, width), self.k).reshape(len(logits), -1)
        return Choice(columns + width * (jnp.arange(columns.shape[1], dtype=jnp.int32)[None] // self.k))

    def blank(self, rows: int, dtype: Any) -> Choice:
        return Choice(jnp.zeros((rows, self.k * self.pieces), jnp.int32))
