"""Advantages from the rewards of several completions of one prompt."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp.rl._arguments import jitted, live_only, setting
from jlogp.rl.reductions import masked_mean


@jitted
def group_advantages(
    rewards: ArrayLike,
    group_size: int | None = None,
    *,
    mask: ArrayLike | None = None,
    normalize: bool = True,
    eps: float = 1e-6,
) -> jax.Array:
    """Computes GRPO's advantages: `(reward - mean) / (std + eps)` within each group of completions.

    Args:
        rewards: One reward for each completion, `[..., N]`. No gradient reaches them.
        group_size: The number of completions of each prompt, which are consecutive along the last axis. By default the
            whole last axis is one group.
        mask: `[..., N]`, non-zero on the rewards that count.
        normalize: Whether to divide by the standard deviation, the one with `n - 1` in its denominator. False gives
            `reward - mean`, as in Dr. GRPO.
        eps: A small number that is added to the standard deviation.

    Returns:
        Advantages `[..., N]`. A group of equal rewards gets exactly 0, so the backward pass can skip its tokens.

    Raises:
        ValueError: If the shapes differ, `group_size` does not divide `N`, or a concrete `eps` is negative.

    Examples:
        >>> from jlogp import rl
        >>> rl.group_advantages([1.0, 0.0, 3.0, 3.0], group_size=2, normalize=False).tolist()
        [0.5, -0.5, 0.0, 0.0]
    """
    live, rewards = live_only(mask, rewards=rewards)
    shape = rewards.shape
    if not shape or (group_size is not None and (group_size < 1 or shape[-1] % group_size)):
        raise ValueError(f"rewards {shape} need a last axis that divides into groups of {group_size or 'any size'}")
    if group_size is not None:
        live, rewards = (x.reshape(*shape[:-1], shape[-1] // group_size, group_size) for x in (live, rewards))
    rewards = jax.lax.stop_gradient(rewards)
    # The mean of equal numbers can differ from them by rounding. Subtracting one of them first makes it exactly 0.
    rewards -= rewards[..., :1] if mask is None else rewards.max(-1, keepdims=True, where=live, initial=-jnp.inf)
    centred = jnp.where(live, rewards - masked_mean(rewards, live, -1)[..., None], 0)
    if normalize:
        degrees = jnp.maximum(live.sum(-1, keepdims=True) - 1, 1).astype(centred.dtype)
        std = jnp.sqrt((centred**2).sum(-1, keepdims=True) / degrees)
        centred = jnp.where(centred == 0, 0, centred / (std + setting("eps", eps, std)))
    return jnp.where(live, centred, 0).reshape(shape)
