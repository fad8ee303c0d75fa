"""Divergences between two distributions over the whole vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._api.keywords import lists_options, with_defaults
from jlogp._base.scopes import scoped
from jlogp._base.shapes import as_array, check_per_token
from jlogp._logits.lazy import Logits
from jlogp._sweep.moments import Statistic
from jlogp._sweep.sweeper import Sweeper


@lists_options
@scoped
def kl_divergence(p_logits: Logits | ArrayLike, q_logits: Logits | ArrayLike, **options: Unpack[Options]) -> Array:
    """Computes `KL(p || q) = sum(p * log(p / q))` over the whole vocabulary, for each token.

    It is differentiable in both arguments. For distillation, `p` is usually the teacher and `q` the student. The two
    may be heads with different hidden sizes, or a head and an array.

    Args:
        p_logits: `[..., V]`, an array or a `LazyLogits`.
        q_logits: `[..., V]`, an array or a `LazyLogits`. If `vocab_size` is given, the two may differ in their number
            of padding columns.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains. Each applies to both
            distributions.

    Returns:
        Divergences `[...]` in nats, in float32 or in float64 if an input is. A masked token has 0. A divergence is
        infinite if `q` gives no probability to a token that `p` gives some.

    Raises:
        ValueError: If the two shapes differ, or an option has the wrong shape or is out of range.
        TypeError: If the logits are not floats, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> p, q = jnp.log(jnp.array([0.5, 0.5])), jnp.log(jnp.array([0.1, 0.9]))
        >>> print(jlogp.kl_divergence(p, q).round(2))
        0.51
    """
    return checked_call(with_defaults(**options), p_logits=p_logits, q_logits=q_logits).run(_kl)


@lists_options
@scoped
def js_divergence(
    p_logits: Logits | ArrayLike, q_logits: Logits | ArrayLike, *, beta: ArrayLike = 0.5, **options: Unpack[Options]
) -> Array:
    """Computes the generalised Jensen-Shannon divergence over the whole vocabulary, for each token.

    It is `beta * KL(p || m) + (1 - beta) * KL(q || m)`, where `m = beta * p + (1 - beta) * q`. It is always finite, and
    is differentiable in both sets of logits.

    Args:
        p_logits: `[..., V]`, an array or a `LazyLogits`.
        q_logits: `[..., V]`, an array or a `LazyLogits`. If `vocab_size` is given, the two may differ in their number
            of padding columns.
        beta: The weight of `p` in the mixture, strictly between 0 and 1. It is a scalar, or has one value for each
            sequence or token.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains. Each applies to both
            distributions.

    Returns:
        Divergences `[...]` in nats, in float32 or in float64 if an input is. A masked token has 0.

    Raises:
        ValueError: If the two shapes differ, or `beta` or an option has the wrong shape or is out of range. Under
            `jit`, a bad value gives NaN for its token.
        TypeError: If the logits are not floats, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> p, q = jnp.array([0.0, -jnp.inf]), jnp.array([-jnp.inf, 0.0])
        >>> print(jlogp.js_divergence(p, q).round(2))
        0.69
    """
    call, weight = checked_call(with_defaults(**options), p_logits=p_logits, q_logits=q_logits), as_array(beta)
    check_per_token("beta", weight, call.shape)
    call.check_live("beta", weight, lambda b: ~((b > 0) & (b < 1)), "between 0 and 1 (for the ends, use kl_divergence)")
    return call.with_tokens(extras=weight).run(_js)


class _LogRatio(Statistic):
    """Asks the sweep for the mean under p of `z_p - z_q`. Adding the log-ratio of the normalisers gives the KL."""

    slopes = ((1, -1), None)
    score_is_loss = True


def _kl(sweeper: Sweeper) -> Array:
    p, q = sweeper.summarize(_LogRatio()).moments
    assert p.weighted is not None
    infinite = jnp.isinf(p.weighted)
    kl = jnp.where(infinite, 0, p.weighted) / p.total - jnp.log(p.total / q.total)
    return jnp.where(infinite, jnp.inf, _not_below_zero(kl))


class _Normalisers(Statistic):
    """Asks the sweep for the normalisers of both distributions and nothing else."""

    slopes = (None, None)


class _MixtureRatios(Statistic):
    """Asks the sweep for the mean of `log(p / m)` under p, and of `log(q / m)` under q.

    The slopes are 0 because the derivatives of these log-ratios cancel when the two means are added.
    """

    slopes = ((0, 0), (0, 0))
    score_is_loss = True

    def scores(self, shifted: Sequence[Array], peaks: Sequence[Array], extras: Any) -> list[Array | None]:
        beta, normalisers = extras
        log_p, log_q = (
            x + (peak - top - jnp.log(total))[:, None]
            for x, peak, (top, total, _) in zip(shifted, peaks, normalisers, strict=True)
        )
        # Dividing p, q and m by the larger of p and q keeps the exponential from overflowing.
        gap = log_p - log_q
        smaller = jnp.exp(-jnp.abs(gap))
        log_m = jnp.log(
            jnp.where(
                gap > 0, beta[:, None] + (1 - beta[:, None]) * smaller, 1 - beta[:, None] + beta[:, None] * smaller
            )
        )
        # A log-ratio is -inf only where its probability is 0. It is clipped because `weigh` passes infinities on.
        lowest = jnp.finfo(gap.dtype).min
        return [jnp.clip(gap, lowest, 0) - log_m, jnp.clip(-gap, lowest, 0) - log_m]


def _js(sweeper: Sweeper) -> Array:
    """Takes two sweeps, because the mixture cannot be formed until both normalisers are known."""
    beta = sweeper.tokens.extras.astype(sweeper.dtype)
    beta = beta + jnp.where(sweeper.tokens.live & ~((beta > 0) & (beta < 1)), jnp.nan, 0)
    normalisers = sweeper.summarize(_Normalisers(), constant=True).moments
    p, q = sweeper.summarize(_MixtureRatios(), extras=(beta, normalisers)).moments
    assert p.weighted is not None and q.weighted is not None
    beta = jnp.where(sweeper.tokens.live, beta, 0)
    return _not_below_zero(beta * p.weighted / p.total + (1 - beta) * q.weighted / q.total)


def _not_below_zero(x: Array) -> Array:
    """Raises a value that rounding has left below 0 to 0, without changing its gradient."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))
