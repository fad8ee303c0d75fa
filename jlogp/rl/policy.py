"""Functions of the ratio between two policies' probabilities of the same tokens."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._base.shapes import check_per_token, per_token
from jlogp._sweep.normalise import TokenStats
from jlogp.rl._arguments import Sequences, jitted, live_only, nan_where, setting

Level = Literal["token", "sequence"]
Limit = float | jax.Array | None

MAX_LOG_RATIO = 20.0
FINITE_LOG_RATIO = 80.0  # The exponential of this still fits in float32.


@jitted
def approx_kl(
    logprobs: ArrayLike | TokenStats,
    ref_logprobs: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    estimator: Literal["k1", "k2", "k3"] = "k3",
    max_log_ratio: Limit = MAX_LOG_RATIO,
) -> jax.Array:
    """Estimates `KL(policy || reference)` at each token, from the log-probs of tokens that the policy drew.

    For the exact divergence over the whole vocabulary, use `jlogp.kl_divergence`.

    Args:
        logprobs: The tokens' log-probs `[...]` under the policy, or a `TokenStats`.
        ref_logprobs: Their log-probs `[...]` under the reference model.
        mask: `[...]`, non-zero on live tokens.
        estimator: With `d = ref_logprobs - logprobs`, k1 is `-d`, k2 is `d**2 / 2` and k3 is `exp(d) - 1 - d`.
        max_log_ratio: For k3, `d` is capped at this so that `exp` cannot overflow. None removes the cap.

    Returns:
        The estimates `[...]`.

    Raises:
        ValueError: If the shapes differ, `estimator` is unknown, or a concrete `max_log_ratio` is negative.

    Examples:
        >>> from jlogp import rl
        >>> round(float(rl.approx_kl(-2.0, -1.0)), 4)
        0.7183
    """
    live, logprobs, ref_logprobs = live_only(mask, logprobs=logprobs, ref_logprobs=ref_logprobs)
    d = ref_logprobs - logprobs
    if estimator != "k3":
        return -d if estimator == "k1" else d**2 / 2
    cap = setting("max_log_ratio", max_log_ratio, d)
    d = nan_where(live & jnp.isnan(cap), _clip(d, -jnp.inf, cap))
    return jnp.expm1(d) - d


@jitted
def clipped_policy_loss(
    logprobs: ArrayLike | TokenStats,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    clip_low: float | jax.Array = 0.2,
    clip_high: float | jax.Array = 0.2,
    dual_clip: Limit = None,
    max_log_ratio: Limit = MAX_LOG_RATIO,
    level: Level = "token",
    segment_ids: ArrayLike | None = None,
    padding_id: int = 0,
) -> jax.Array:
    """Computes PPO's clipped loss for each token: `-min(r * A, clip(r, 1 - clip_low, 1 + clip_high) * A)`.

    `r` is the ratio of the token's probability under the policy to that under the old policy, and `A` is its advantage.
    The function can be passed to `token_loss` directly: `token_loss(clipped_policy_loss, logits, labels, old_logprobs,
    advantages)`.

    Args:
        logprobs: The tokens' log-probs `[..., T]` under the policy, or a `TokenStats`.
        old_logprobs: Their log-probs `[..., T]` under the policy that drew them. No gradient reaches these.
        advantages: One for each token, `[..., T]`, or one for each row, `[...]`.
        mask: `[..., T]`, non-zero on live tokens.
        clip_low: How far the ratio may fall below 1 before it is clipped, from 0 to 1.
        clip_high: How far the ratio may rise above 1 before it is clipped, 0 or more.
        dual_clip: A number `c` of at least 1. If it is given, the loss is at most `-c * A` where `A` is negative.
        max_log_ratio: `log(r)` is capped at this so that `exp` cannot overflow. A capped token has no gradient. None
            removes the cap.
        level: With `"token"`, `r = exp(logprobs - old_logprobs)`. With `"sequence"`, `r` is GSPO's ratio: the geometric
            mean of the token ratios over the sequence's live tokens. That requires `mask`. Each loss then has a
            gradient for its own token alone, as in GSPO-token, and with one advantage for each sequence their mean has
            GSPO's gradient.
        segment_ids: `[..., T]`, for packed rows. The tokens of a row that share an id are one sequence.
        padding_id: The segment id that marks padding. Pass -1 if sequences are numbered from 0.

    Returns:
        The losses `[..., T]`, with 0 on masked tokens. `reduce_loss` turns them into one number.

    Raises:
        ValueError: If the shapes differ, a setting is out of range, `level="sequence"` has no `mask`, a segment id is
            negative and is not `padding_id`, or `mask` is live on padding. Under `jit`, a bad value gives NaN.

    Examples:
        >>> from jlogp import rl
        >>> losses = rl.clipped_policy_loss([-1.0, -1.0], [-4.0, -4.0], [1.0, -1.0], dual_clip=3.0)
        >>> [round(loss, 4) for loss in losses.tolist()]
        [-1.2, 3.0]
    """
    live, logprobs, old_logprobs = live_only(mask, logprobs=logprobs, old_logprobs=old_logprobs)
    sequences = _sequences(live, level, mask, segment_ids, padding_id)
    check_per_token("advantages", jnp.asarray(advantages), live.shape)
    live, advantages = live_only(sequences.live, advantages=per_token(advantages, live.shape))
    log_ratio = jnp.where(live, logprobs - jax.lax.stop_gradient(old_logprobs), 0)
    if level == "sequence":
        finite = jnp.where(jnp.isfinite(log_ratio), log_ratio, 0)
        mean = sequences.total(jax.lax.stop_gradient(log_ratio)) / sequences.lengths(log_ratio.dtype)
        log_ratio = jnp.where(live, mean + (finite - jax.lax.stop_gradient(finite)), 0)

    low = jnp.log1p(-setting("clip_low", clip_low, log_ratio))
    high = jnp.log1p(setting("clip_high", clip_high, log_ratio))
    dual = jnp.log(setting("dual_clip", dual_clip, log_ratio))
    cap = setting("max_log_ratio", max_log_ratio, log_ratio)
    # The min leaves one bound for each sign of A. Applied before exp, it keeps a clipped ratio from overflowing.
    upper = jnp.minimum(jnp.where(advantages >= 0, high, dual), cap)
    upper = jnp.where(advantages == 0, jnp.minimum(upper, FINITE_LOG_RATIO), upper)  # 0 * inf would be NaN.
    losses = -advantages * jnp.exp(_clip(log_ratio, jnp.where(advantages >= 0, -jnp.inf, low), upper))
    return nan_where(sequences.unsound | (live & _any_nan(low, high, dual, cap)), losses)


@jitted
def importance_weights(
    old_logprobs: ArrayLike | TokenStats,
    sampler_logprobs: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    max_weight: Limit = 2.0,
    min_weight: float | jax.Array = 0.0,
    outside: Literal["clip", "drop"] = "clip",
    max_log_ratio: Limit = MAX_LOG_RATIO,
    level: Level = "token",
    segment_ids: ArrayLike | None = None,
    padding_id: int = 0,
) -> jax.Array:
    """Computes truncated importance weights, `min(exp(old_logprobs - sampler_logprobs), max_weight)`.

    An inference engine's log-probs differ slightly from the trainer's, even with the same parameters. Multiplying each
    token's policy loss by its weight corrects for that.

    Args:
        old_logprobs: The trainer's log-probs `[..., T]` with the parameters that drew the tokens, or a `TokenStats`.
        sampler_logprobs: The log-probs `[..., T]` that the sampler reported.
        mask: `[..., T]`, non-zero on live tokens.
        max_weight: The upper bound, at least 1, or None for no bound.
        min_weight: The lower bound, from 0 to 1.
        outside: What happens to a weight outside the bounds. `"clip"` moves it to the bound, and `"drop"` makes it 0.
        max_log_ratio: The log of a weight is capped at this so that `exp` cannot overflow. None removes the cap.
        level: With `"token"`, each token has its own ratio. With `"sequence"`, it has the product of the ratios of its
            sequence's live tokens, which requires `mask`.
        segment_ids: `[..., T]`, for packed rows. The tokens of a row that share an id are one sequence.
        padding_id: The segment id that marks padding. Pass -1 if sequences are numbered from 0.

    Returns:
        Weights `[..., T]`, with 0 on masked tokens. They have no gradient.

    Raises:
        ValueError: If the shapes differ, a setting is out of range, `level="sequence"` has no `mask`, a segment id is
            negative and is not `padding_id`, or `mask` is live on padding. Under `jit`, a bad value gives NaN.

    Examples:
        >>> from jlogp import rl
        >>> rl.importance_weights([-1.0, -1.0, -1.0], [-1.0, -9.0, -1.0], mask=[1, 1, 0]).tolist()
        [1.0, 2.0, 0.0]
    """
    live, old, sampler = live_only(mask, old_logprobs=old_logprobs, sampler_logprobs=sampler_logprobs)
    sequences = _sequences(live, level, mask, segment_ids, padding_id)
    log_ratio = jax.lax.stop_gradient(old - sampler)
    if level == "sequence":
        log_ratio = sequences.total(log_ratio)
    least, most = setting("min_weight", min_weight, log_ratio), setting("max_weight", max_weight, log_ratio)
    cap = setting("max_log_ratio", max_log_ratio, log_ratio)
    weights = _clip(jnp.exp(_clip(log_ratio, -jnp.inf, cap)), least, most)
    if outside == "drop":
        weights = jnp.where((log_ratio < jnp.log(least)) | (log_ratio > jnp.log(most)), 0, weights)
    bad = sequences.unsound | (sequences.live & _any_nan(least, most, cap))
    return jax.lax.stop_gradient(nan_where(bad, jnp.where(sequences.live, weights, 0)))


def _sequences(live: jax.Array, level: Level, mask: Any, segment_ids: Any, padding_id: int) -> Sequences:
    if level == "token" and segment_ids is None:
        return Sequences(live, None, jnp.asarray(False))
    if level == "sequence" and mask is None:
        # Inside token_loss an ignored token looks like a live one with a log-prob of 0.
        raise ValueError(
            'level="sequence" needs mask=, to know which tokens form each sequence\'s ratio. '
            "In token_loss, pass the mask to loss_fn as one of the per-token arguments."
        )
    return Sequences.of(live, segment_ids, padding_id, has_mask=mask is not None)


def _clip(x: jax.Array, low: ArrayLike, high: ArrayLike) -> jax.Array:
    """Unlike `jnp.clip`, this keeps the whole gradient on a bound, where an on-policy ratio may lie exactly."""
    return jnp.where(x > high, high, jnp.where(x < low, low, x))


def _any_nan(*settings: jax.Array) -> jax.Array:
    return sum((jnp.isnan(x) for x in settings), jnp.int32(0)) > 0
