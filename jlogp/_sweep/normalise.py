"""From a row's picked logits and the moments of its other columns to log-probs, entropy and logsumexp."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jlogp._sweep import moments
from jlogp._sweep.moments import Entropy, Moments, Statistic


class TokenStats(NamedTuple):
    """For each token: the label's log-prob, the distribution's entropy, and the logsumexp of the final logits."""

    logprobs: Array
    entropy: Array
    logsumexp: Array


def normalise(picked: Array, rest: Moments | None = None, repeated: Array | None = None) -> TokenStats:
    """Statistics of `picked [N, K]` together with `rest`, with a log-prob for each pick. A `repeated` pick counts once.

    A pick that holds most of the mass becomes the origin. Its log-prob is then `-log1p(others)`, and neither that nor
    its derivative subtracts anything from 1.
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
