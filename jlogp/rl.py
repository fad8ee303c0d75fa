"""The small formulas around a policy's log-probs.

`mask` is non-zero on live entries. It is applied to the inputs, so a masked entry gives exactly 0 and no gradient,
even if it holds NaN. Results are f32, or f64 for f64 inputs.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp.logits import result_dtype
from jlogp.normalise import TokenStats
from jlogp.shapes import check_per_token, check_shape, first_offender, per_token

Axis = int | tuple[int, ...] | None


def masked_mean(values: ArrayLike, mask: ArrayLike | None = None, axis: Axis = None) -> jax.Array:
    """The mean of the live `values` over `axis`, and 0 where none is live."""
    live, values = _live_only(mask, values=values)
    return values.sum(axis) / jnp.maximum(live.sum(axis), 1).astype(values.dtype)


def approx_kl(
    logprobs: ArrayLike | TokenStats,
    ref_logprobs: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    estimator: Literal["k1", "k2", "k3"] = "k3",
) -> jax.Array:
    """Each token's estimate of KL(policy || reference), for tokens drawn from the policy.

    With `d = ref_logprobs - logprobs`: k1 is `-d`, k2 is `d**2 / 2` and k3 is `exp(d) - 1 - d`.
    """
    _, logprobs, ref_logprobs = _live_only(mask, logprobs=logprobs, ref_logprobs=ref_logprobs)
    estimators = {"k1": lambda d: -d, "k2": lambda d: d**2 / 2, "k3": lambda d: jnp.expm1(d) - d}
    if estimator not in estimators:
        raise ValueError(f"estimator must be one of {list(estimators)}, not {estimator!r}")
    return estimators[estimator](ref_logprobs - logprobs)


def high_entropy_mask(
    entropy: ArrayLike, mask: ArrayLike | None = None, fraction: float | jax.Array = 0.2, *, axis: int | None = None
) -> jax.Array:
    """True on the `ceil(fraction * live)` live tokens of highest entropy; a tie goes to the earlier token.

    Tokens are ranked across the whole batch, or within each sequence with `axis=-1`.
    """
    _check_range("fraction", fraction, 0, 1)
    live, entropy = _live_only(mask, entropy=entropy)
    keys = jnp.where(live, -entropy, jnp.inf)
    if (sharding := jax.typeof(keys).sharding).mesh.explicit_axes:  # a sort refuses an explicitly sharded axis
        keys = jax.reshard(keys, sharding.update(spec=jax.P()))
    rank = jnp.argsort(jnp.argsort(keys, axis), axis).reshape(keys.shape)
    quota = fraction * live.sum(axis, keepdims=True).astype(entropy.dtype)
    return live & (rank.astype(quota.dtype) < quota * (1 - 2**-22))  # 0.3 * 50 is a little over 15 in f32


def group_advantages(
    rewards: ArrayLike,
    group_size: int | None = None,
    *,
    mask: ArrayLike | None = None,
    normalize: bool = True,
    eps: float = 1e-6,
) -> jax.Array:
    """GRPO's `(reward - mean) / (std + eps)` in each group, or `reward - mean` with `normalize=False`.

    A group is the last axis, or each run of `group_size` along it. `std` divides by `n - 1`. Equal rewards give exactly
    0, so that their tokens cost nothing in the backward pass. No gradient reaches `rewards`.
    """
    live, rewards = _live_only(mask, rewards=rewards)
    shape = rewards.shape
    if not shape or (group_size is not None and (group_size < 1 or shape[-1] % group_size)):
        raise ValueError(f"rewards {shape} need a last axis that divides into groups of {group_size or 'any size'}")
    if group_size is not None:
        live, rewards = (x.reshape(*shape[:-1], shape[-1] // group_size, group_size) for x in (live, rewards))
    rewards = jax.lax.stop_gradient(rewards)
    rewards -= rewards.max(-1, keepdims=True, where=live, initial=-jnp.inf)  # the mean of equal numbers may round
    centred = jnp.where(live, rewards - masked_mean(rewards, live, -1)[..., None], 0)
    if normalize:
        degrees = jnp.maximum(live.sum(-1, keepdims=True) - 1, 1).astype(centred.dtype)
        std = jnp.sqrt((centred**2).sum(-1, keepdims=True) / degrees)
        centred = jnp.where(centred == 0, 0, centred / (std + eps))
    return jnp.where(live, centred, 0).reshape(shape)


def clipped_policy_loss(
    logprobs: ArrayLike | TokenStats,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    clip_low: float | jax.Array = 0.2,
    clip_high: float | jax.Array = 0.2,
) -> jax.Array:
    """PPO's loss for each token: `-min(r * A, clip(r, 1 - clip_low, 1 + clip_high) * A)`.

    `r = exp(logprobs - old_logprobs)`, and no gradient reaches `old_logprobs`. The advantages `A` are one for each
    token or one for each sequence. It is a `loss_fn` as it stands:
    `token_loss(clipped_policy_loss, logits, labels, old_logprobs, advantages)`.
    """
    _check_range("clip_low", clip_low, 0, 1)
    _check_range("clip_high", clip_high, 0, jnp.inf)
    live, logprobs, old_logprobs = _live_only(mask, logprobs=logprobs, old_logprobs=old_logprobs)
    check_per_token("advantages", jnp.asarray(advantages), live.shape)
    _, advantages = _live_only(live, advantages=per_token(advantages, live.shape))
    log_ratio = logprobs - jax.lax.stop_gradient(old_logprobs)
    # The min leaves one bound for each sign of A. Applied before exp, it keeps a clipped ratio from overflowing.
    capped, floored = jnp.minimum(log_ratio, jnp.log1p(clip_high)), jnp.maximum(log_ratio, jnp.log1p(-clip_low))
    return -advantages * jnp.exp(jnp.where(advantages >= 0, capped, floored))


def dpo_loss(
    chosen: ArrayLike,
    rejected: ArrayLike,
    ref_chosen: ArrayLike,
    ref_rejected: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    beta: float | jax.Array = 0.1,
) -> jax.Array:
    """`-log sigmoid(beta * ((chosen - ref_chosen) - (rejected - ref_rejected)))` for each pair.

    The arguments are log-probs summed over each response, under the policy and under the reference.
    """
    _check_range("beta", beta, 0, jnp.inf)
    live, chosen, rejected, ref_chosen, ref_rejected = _live_only(
        mask, chosen=chosen, rejected=rejected, ref_chosen=ref_chosen, ref_rejected=ref_rejected
    )
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    return jnp.where(live, -jax.nn.log_sigmoid(beta * margin), 0)


def _live_only(mask: ArrayLike | None, **named: ArrayLike | TokenStats) -> tuple[jax.Array, ...]:
    """The boolean mask, then each of the equally shaped arrays, widened and with 0 in masked places."""
    arrays = {name: jnp.asarray(x.logprobs if isinstance(x, TokenStats) else x) for name, x in named.items()}
    (first, shape), dtype = next((name, x.shape) for name, x in arrays.items()), result_dtype(arrays)
    for name, x in arrays.items():
        check_shape(name, x, shape, f"that of {first}")
    live = jnp.asarray(True) if mask is None else jnp.asarray(mask).astype(bool)
    if mask is not None:
        check_shape("mask", live, (None,) * len(shape), f"{first} has shape {shape}")
        check_per_token("mask", live, shape)
    live = per_token(live, shape)
    return live, *(jnp.where(live, x.astype(dtype), 0) for x in arrays.values())


def _check_range(name: str, value: ArrayLike, low: float, high: float) -> None:
    if (bad := first_offender(lambda x: ~((low <= x) & (x <= high)), value)) is not None:
        raise ValueError(f"{name} must be between {low} and {high}, but is {bad}")
