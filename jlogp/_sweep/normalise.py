"""Turn the logits of a row's chosen tokens, and the sums over its other columns, into log-probs and entropy."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jlogp._sweep import moments
from jlogp._sweep.moments import Entropy, Moments, Statistic


class TokenStats(NamedTuple):
    """The statistics of each token that `token_stats` and `token_loss` compute.

    All three are `[...]`, in float32 or in float64 if an input is, and are 0 for an ignored token.

    Attributes:
        logprobs: The log-prob of the label.
        entropy: The entropy of the distribution over the vocabulary, in nats.
        logsumexp: The log-normaliser, `log(sum(exp(logits / temperature)))`. Its square is the usual z-loss.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> logprobs, entropy, logsumexp = jlogp.token_stats(jnp.ones((1, 4)), [2])
        >>> print((logprobs + logsumexp).round(2))  # This is the label's logit.
        [1.]
    """

    logprobs: Array
    entropy: Array
    logsumexp: Array


def normalise(picked: Array, rest: Moments | None = None, repeated: Array | None = None) -> TokenStats:
    """Computes the statistics of rows that consist of the logits `picked [N, K]` and of columns summed up in `rest`.

    The result has a log-prob for each picked logit. One that is marked as `repeated` is not counted again in the sums.

    If one picked token has most of the probability, all logits are measured from its own. Its log-prob is then
    `-log1p(others)`, so neither that nor its derivative loses accuracy by subtracting something from 1.
    """
    statistic = Statistic() if rest is not None and rest.weighted is None else Entropy()
    (rest,) = moments.empty(statistic, len(picked), picked.dtype) if rest is None else (rest,)
    picked = moments.unfused(picked)
    counted = jnp.ones(picked.shape, bool) if repeated is None else ~repeated

    z = lax.stop_gradient(picked)
    peak = jnp.maximum(rest.peak, z.max(axis=1, initial=-jnp.inf))
    mass = jnp.exp(z - peak[:, None])
    whole = mass.sum(axis=1, where=counted) + lax.stop_gradient(rest.total) * jnp.exp(rest.peak - peak)
    leads = (mass > 0.75 * whole[:, None]) & (z == peak[:, None])
    led = leads.any(axis=1)
    origin = jnp.where(led, picked.sum(axis=1, where=leads & counted), peak)

    (rest,) = moments.rescale(statistic, [rest], [origin])
    shifted = jnp.where(leads, 0, picked - origin[:, None])
    weights = jnp.where(leads | ~counted, 0, jnp.exp(shifted))
    others = weights.sum(axis=1) + moments.unfused(rest.total)
    log_total = jnp.where(led, jnp.log1p(others), jnp.log(jnp.where(led, 1, others)))
    weighted = (weights * jnp.where(weights > 0, shifted, 0)).sum(axis=1)
    weighted += jnp.nan if rest.weighted is None else rest.weighted
    entropy = log_total - weighted / (others + led.astype(others.dtype))
    return TokenStats(shifted - log_total[:, None], entropy, origin + log_total)
