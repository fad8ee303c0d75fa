"""Divergences between two distributions over the whole vocabulary."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._base.shapes import as_array, check_per_token
from jlogp._logits.lazy import Logits
from jlogp._sweep.moments import Statistic
from jlogp._sweep.sweeper import Sweeper


def kl_divergence(p_logits: Logits | ArrayLike, q_logits: Logits | ArrayLike, **options: Unpack[Options]) -> Array:
    """`KL(p || q) = sum(p * log(p / q))` for each token, differentiable in both. Infinite where only `q` bans a token.

    The two have one shape `[..., V]`, but may be heads of different widths, or a head and an array. The options apply
    to both.
    """
    return checked_call(options, p_logits=p_logits, q_logits=q_logits).run(_kl)


def js_divergence(
    p_logits: Logits | ArrayLike, q_logits: Logits | ArrayLike, *, beta: ArrayLike = 0.5, **options: Unpack[Options]
) -> Array:
    """`beta * KL(p || m) + (1 - beta) * KL(q || m)` for each token, where `m = beta * p + (1 - beta) * q`.

    `beta` lies strictly between 0 and 1. The rest is as in `kl_divergence`.
    """
    call, weight = checked_call(options, p_logits=p_logits, q_logits=q_logits), as_array(beta)
    check_per_token("beta", weight, call.shape)
    call.check_live("beta", weight, lambda b: ~((b > 0) & (b < 1)), "between 0 and 1 (for the ends, use kl_divergence)")
    return call.with_tokens(extras=weight).run(_js)


class _LogRatio(Statistic):
    """Scores p's columns by `z_p - z_q`."""

    slopes = ((1, -1), None)
    score_is_loss = True


def _kl(sweeper: Sweeper) -> Array:
    p, q = sweeper.summarize(_LogRatio()).moments
    assert p.weighted is not None
    infinite = jnp.isinf(p.weighted)
    kl = jnp.where(infinite, 0, p.weighted) / p.total - jnp.log(p.total / q.total)
    return jnp.where(infinite, jnp.inf, _not_below_zero(kl))


class _Normalisers(Statistic):
    slopes = (None, None)


class _MixtureRatios(Statistic):
    """Scores p's columns by `log(p / m)` and q's by `log(q / m)`, as constants: their derivatives cancel in the sum."""

    slopes = ((0, 0), (0, 0))
    score_is_loss = True

    def scores(self, shifted: Sequence[Array], peaks: Sequence[Array], extras: Any) -> list[Array | None]:
        beta, normalisers = extras
        log_p, log_q = (
            x + (peak - top - jnp.log(total))[:, None]
            for x, peak, (top, total, _) in zip(shifted, peaks, normalisers, strict=True)
        )
        # Each of p, q and m over the larger of p and q.
        gap = log_p - log_q
        smaller = jnp.exp(-jnp.abs(gap))
        log_m = jnp.log(
            jnp.where(
                gap > 0, beta[:, None] + (1 - beta[:, None]) * smaller, 1 - beta[:, None] + beta[:, None] * smaller
            )
        )
        # A ratio is -inf only where its weight is 0, but `weigh` would keep that.
        lowest = jnp.finfo(gap.dtype).min
        return [jnp.clip(gap, lowest, 0) - log_m, jnp.clip(-gap, lowest, 0) - log_m]


def _js(sweeper: Sweeper) -> Array:
    beta = sweeper.tokens.extras.astype(sweeper.dtype)
    beta = beta + jnp.where(sweeper.tokens.live & ~((beta > 0) & (beta < 1)), jnp.nan, 0)
    normalisers = sweeper.summarize(_Normalisers(), constant=True).moments
    p, q = sweeper.summarize(_MixtureRatios(), extras=(beta, normalisers)).moments
    assert p.weighted is not None and q.weighted is not None
    beta = jnp.where(sweeper.tokens.live, beta, 0)
    return _not_below_zero(beta * p.weighted / p.total + (1 - beta) * q.weighted / q.total)


def _not_below_zero(x: Array) -> Array:
    """Take away a rounding error below 0, and leave the gradient."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))
