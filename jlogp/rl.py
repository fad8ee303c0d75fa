"""The small formulas around a policy's log-probs.

`mask` is non-zero on live entries. It is applied to the inputs, so a masked entry gives exactly 0 and no gradient,
even if it holds NaN. Results are f32, or f64 for f64 inputs. A setting such as `beta` is a scalar, or spread from the
left. Outside its range it raises `ValueError`, or gives NaN if it is traced.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, ParamSpec

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._base.axes import automatic, mesh_of
from jlogp._base.shapes import as_array, check_per_token, check_shape, first_offender, per_token, result_dtype
from jlogp._sweep.normalise import TokenStats

Axis = int | tuple[int, ...] | None
P = ParamSpec("P")

_STATIC = {"axis", "estimator", "group_size", "normalize"}
_UPPER_LIMITS = {"fraction": 1, "clip_low": 1, "clip_high": jnp.inf, "beta": jnp.inf, "eps": jnp.inf}  # All from 0.
_STATISTICS = {"logprobs": "logprobs", "old_logprobs": "logprobs", "ref_logprobs": "logprobs", "entropy": "entropy"}


def _jitted(fn: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    """`jit`, after the checks that need the arguments' values."""
    signature = inspect.signature(fn)
    jitted = jax.jit(fn, static_argnames=_STATIC & signature.parameters.keys())

    @functools.wraps(fn)
    def checked(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        return jitted(**{name: _argument(name, x) for name, x in signature.bind(*args, **kwargs).arguments.items()})

    return checked


@_jitted
def masked_mean(values: ArrayLike, mask: ArrayLike | None = None, axis: Axis = None) -> jax.Array:
    """The mean of the live `values` over `axis`, and 0 where none is live."""
    live, values = _live_only(mask, values=values)
    return values.sum(axis) / jnp.maximum(live.sum(axis), 1).astype(values.dtype)


@_jitted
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


@_jitted
def high_entropy_mask(
    entropy: ArrayLike | TokenStats,
    mask: ArrayLike | None = None,
    fraction: float | jax.Array = 0.2,
    *,
    axis: int | None = None,
) -> jax.Array:
    """True on the `ceil(fraction * live)` live tokens of highest entropy; a tie goes to the earlier token.

    Tokens are ranked across the whole batch, or within each sequence with `axis=-1`. NaN ranks highest, so that it
    shows in the loss.
    """
    live, entropy = _live_only(mask, entropy=entropy)
    if not entropy.size:
        return live
    # A CPU sorts integers several times faster than floats. These are in the same order, with padding lowest.
    size = jax.lax.bitcast_convert_type(jnp.abs(entropy), f"int{8 * entropy.itemsize}")
    keys = jnp.where(live, jnp.where(entropy < 0, -size, size), jnp.iinfo(size.dtype).min)

    def highest(keys: jax.Array, fraction: ArrayLike) -> jax.Array:
        rows = keys.ravel() if axis is None else keys
        return _highest(rows, fraction, axis or 0).reshape(keys.shape)

    # A sort refuses an explicitly sharded axis.
    spec = jax.typeof(keys).sharding.spec
    return automatic(highest, mesh_of(keys), spec, keys, fraction) if any(spec) else highest(keys, fraction)


def _highest(keys: jax.Array, fraction: ArrayLike, axis: int) -> jax.Array:
    ordered = jnp.sort(keys, axis, stable=False)
    count = (ordered > jnp.iinfo(keys.dtype).min).sum(axis, keepdims=True).astype(float)
    share = count * _setting("fraction", fraction, count)
    is_whole = share - jnp.floor(share) < share * 2**-22  # 0.3 * 50 is a little over 15 in f32.
    quota = jnp.where(is_whole, jnp.floor(share), jnp.ceil(share)).astype(int)
    lowest_kept = jnp.take_along_axis(ordered, keys.shape[axis] - quota, axis, mode="clip")
    tied, ties_kept = keys == lowest_kept, quota - (ordered > lowest_kept).sum(axis, keepdims=True)
    return (keys > lowest_kept) | (tied & (tied.cumsum(axis) <= ties_kept))


@_jitted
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
    # The mean of equal numbers may round, so one of them is subtracted first.
    rewards -= rewards[..., :1] if mask is None else rewards.max(-1, keepdims=True, where=live, initial=-jnp.inf)
    centred = jnp.where(live, rewards - masked_mean(rewards, live, -1)[..., None], 0)
    if normalize:
        degrees = jnp.maximum(live.sum(-1, keepdims=True) - 1, 1).astype(centred.dtype)
        std = jnp.sqrt((centred**2).sum(-1, keepdims=True) / degrees)
        centred = jnp.where(centred == 0, 0, centred / (std + _setting("eps", eps, std)))
    return jnp.where(live, centred, 0).reshape(shape)


@_jitted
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
    live, logprobs, old_logprobs = _live_only(mask, logprobs=logprobs, old_logprobs=old_logprobs)
    check_per_token("advantages", jnp.asarray(advantages), live.shape)
    _, advantages = _live_only(live, advantages=per_token(advantages, live.shape))
    log_ratio = logprobs - jax.lax.stop_gradient(old_logprobs)
    # The min leaves one bound for each sign of A. Applied before exp, it keeps a clipped ratio from overflowing.
    high = jnp.log1p(_setting("clip_high", clip_high, log_ratio))
    low = jnp.log1p(-_setting("clip_low", clip_low, log_ratio))
    inside = jnp.where(advantages >= 0, log_ratio <= high, log_ratio >= low) | jnp.isnan(log_ratio)
    return -advantages * jnp.exp(jnp.where(inside, log_ratio, jnp.where(advantages >= 0, high, low)))


@_jitted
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
    live, chosen, rejected, ref_chosen, ref_rejected = _live_only(
        mask, chosen=chosen, rejected=rejected, ref_chosen=ref_chosen, ref_rejected=ref_rejected
    )
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    return jnp.where(live, -jax.nn.log_sigmoid(_setting("beta", beta, margin) * margin), 0)


def _live_only(mask: ArrayLike | None, **named: Any) -> tuple[jax.Array, ...]:
    """The boolean mask, then each of the equally shaped arrays, widened and with 0 in masked places."""
    arrays = {name: jnp.asarray(x) for name, x in named.items()}
    (first, shape), dtype = next((name, x.shape) for name, x in arrays.items()), result_dtype(arrays)
    for name, x in arrays.items():
        check_shape(name, x, shape, f"that of {first}")
    live = jnp.asarray(True) if mask is None else jnp.asarray(mask).astype(bool)
    if mask is not None:
        check_shape("mask", live, (None,) * len(shape), f"{first} has shape {shape}")
        check_per_token("mask", live, shape)
    live = per_token(live, shape)
    return live, *(jnp.where(live, x.astype(dtype), 0) for x in arrays.values())


def _argument(name: str, x: Any) -> Any:
    if name in _STATIC or x is None:
        return x
    if isinstance(x, TokenStats):
        if name not in _STATISTICS:
            raise TypeError(f"{name} must be an array, but is a TokenStats: pass one of its fields")
        return getattr(x, _STATISTICS[name])
    if name in _UPPER_LIMITS and (bad := first_offender(lambda x: ~_in_range(name, x), x)) is not None:
        raise ValueError(f"{name} must be between 0 and {_UPPER_LIMITS[name]}, but is {bad}")
    return as_array(x)


def _in_range(name: str, x: Any) -> Any:
    return (x >= 0) & (x <= _UPPER_LIMITS[name])


def _setting(name: str, value: ArrayLike, like: jax.Array) -> jax.Array:
    """`value`, ready to broadcast against `like`, and NaN where it is out of range."""
    value = jnp.asarray(value, like.dtype)
    check_per_token(name, value, like.shape)
    return jax.lax.expand_dims(jnp.where(_in_range(name, value), value, jnp.nan), range(value.ndim, like.ndim))
