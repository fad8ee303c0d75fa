"""Draw tokens, and keep what a trainer needs to score them under the same distribution."""

import math
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._api.top import best_of, candidates, checked_count
from jlogp._base.shapes import as_array, check_per_token
from jlogp._logits.lazy import Logits
from jlogp._sweep.groups import reduce_groups, take_groups
from jlogp._sweep.normalise import normalise
from jlogp._sweep.sweeper import Sweeper


class Sample(NamedTuple):
    """Drawn tokens, their log-probs under the distribution that they were drawn from, and that one's support.

    `support` is `[..., K]` ids, best first and then -1, or None if nothing was filtered. Pass it on as `support=`.
    """

    tokens: Array
    logprobs: Array
    support: Array | None


def sample_tokens(
    key: Array,
    logits: Logits | ArrayLike,
    *,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Sample:
    """Draw one token for each row: apply the temperature, then `top_k`, then `top_p`, and normalise over what is left.

    Args:
        key: One PRNG key.
        logits: `[..., V]`, an array or `LazyLogits`.
        top_k: Keep this many of the likeliest tokens. 1 is greedy.
        top_p: Keep the fewest likeliest tokens whose probability reaches this: a scalar, or one for each sequence or
            token. Without `top_k` any number may be needed, so rows are sorted and `support` is as wide as V.
        **options: `mask`, `temperature`, `vocab_size`, `vocab_axis` and `implementation`.
    """
    call = checked_call(options, logits=logits)
    mass = None if top_p is None or (isinstance(top_p, int | float) and top_p == 1) else as_array(top_p)
    if mass is not None:
        check_per_token("top_p", mass, call.shape)
        call.check_live("top_p", mass, lambda p: ~((p > 0) & (p <= 1)), "above 0 and at most 1")
    call = call.with_tokens(extras=mass, noise=jax.random.uniform(key, (*call.shape, 3), jnp.float32))
    if top_k is None and mass is None:
        return call.run(_sample)
    count = call.spec.token_count if top_k is None else min(checked_count("top_k", top_k), call.spec.token_count)
    return call.run(_sample_filtered, count)


def _sample(sweeper: Sweeper) -> Sample:
    """Each shard draws one of its tokens, and then a shard is drawn by its mass."""
    uniforms = sweeper.gather(sweeper.tokens.noise)[:, :3]  # The first shard's, should the keys differ.
    local, logits, ids = sweeper.choose(_draw_column, 1, uniforms)
    masses = sweeper.gather(jnp.logaddexp(logits, (local.peak + jnp.log(local.total))[:, None]))
    winner = _invert(jax.nn.softmax(lax.stop_gradient(masses)), uniforms[:, 2])
    logprobs = normalise(sweeper.gather(logits), sweeper.merge(local)).logprobs
    return Sample(_at(winner, sweeper.gather(ids)), _at(winner, logprobs), None)


def _sample_filtered(sweeper: Sweeper, k: int) -> Sample:
    uniforms, top_p = sweeper.tokens.noise, sweeper.tokens.extras
    rest, logits, ids = candidates(sweeper, k)
    best, ids = best_of(sweeper, logits, ids, k)
    logits = jnp.take_along_axis(logits, best, axis=1)
    # A NaN that was not among the best must still show.
    invalid = jnp.isnan(rest.total)
    if top_p is not None:
        # The mass from each token on, summed from the small end, is exact where `1 - cumsum` would not be.
        tail = lax.cumsum(jax.nn.softmax(lax.stop_gradient(logits)), axis=1, reverse=True)
        dropped = (tail <= 1 - top_p[:, None]) & (jnp.arange(k)[None] > 0)
        logits, ids = jnp.where(dropped, -jnp.inf, logits), jnp.where(dropped, -1, ids)
        invalid |= sweeper.tokens.live & ~((top_p > 0) & (top_p <= 1))
    logprobs = normalise(logits + jnp.where(invalid, jnp.nan, 0)[:, None]).logprobs
    winner = _draw_column(lax.stop_gradient(logprobs), sweeper.gather(uniforms))[:, 0]
    return Sample(_at(winner, ids), _at(winner, logprobs), ids)


def _at(index: Array, x: Array) -> Array:
    return jnp.take_along_axis(x, index[:, None], axis=1)[:, 0]


def _draw_column(z: Array, uniforms: Array) -> Array:
    """`[R, 1]`: draw a group of about `sqrt(V)` columns, then a column. Two random numbers a row, and short sums."""
    width = 1 << int(math.log2(z.shape[1]) / 2)
    peak = jnp.maximum(z.max(axis=1), jnp.finfo(z.dtype).min)[:, None]
    group = _invert(reduce_groups(jnp.exp(z - peak), width, lax.add, 0), uniforms[:, 0])
    inside, columns = take_groups(z, group[:, None], width)
    return _at(_invert(jax.nn.softmax(inside), uniforms[:, 1]), columns)[:, None]


def _invert(masses: Array, uniform: Array) -> Array:
    """The last place with mass that starts at or before `uniform` of the whole: never one with no mass."""
    ends = jnp.cumsum(masses, axis=1)
    starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
    reached = (masses > 0) & (starts <= uniform[:, None] * ends[:, -1:])
    return jnp.where(reached, lax.broadcasted_iota(jnp.int32, masses.shape, 1), 0).max(axis=1)
