"""Choosing the tokens at which the policy is least sure."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._base.axes import automatic, mesh_of
from jlogp._sweep.normalise import TokenStats
from jlogp.rl._arguments import jitted, live_only, setting


@jitted
def high_entropy_mask(
    entropy: ArrayLike | TokenStats,
    mask: ArrayLike | None = None,
    fraction: float | jax.Array = 0.2,
    *,
    axis: int | None = None,
) -> jax.Array:
    """Selects the live tokens with the highest entropy, so that a loss can be restricted to them.

    It keeps `ceil(fraction * n)` of `n` live tokens. Of tokens with equal entropy, the earlier is kept first.

    Args:
        entropy: `[..., T]`, or a `TokenStats`. NaN ranks highest, so that it shows in the loss.
        mask: `[..., T]`, non-zero on live tokens.
        fraction: The share to keep, from 0 to 1. A traced one outside that range keeps nothing.
        axis: None ranks tokens across the whole batch, and -1 within each row.

    Returns:
        Booleans `[..., T]`.

    Raises:
        ValueError: If the shapes differ, or a concrete `fraction` is out of range.

    Examples:
        >>> from jlogp import rl
        >>> rl.high_entropy_mask([9.0, 0.1, 2.0], [0, 1, 1], fraction=0.5).tolist()
        [False, False, True]
    """
    live, entropy = live_only(mask, entropy=entropy)
    if not entropy.size:
        return live
    # A CPU sorts integers several times faster than floats. These keys have the entropies' order, masked tokens lowest.
    size = jax.lax.bitcast_convert_type(jnp.abs(entropy), f"int{8 * entropy.itemsize}")
    keys = jnp.where(live, jnp.where(entropy < 0, -size, size), jnp.iinfo(size.dtype).min)

    def highest(keys: jax.Array, fraction: ArrayLike) -> jax.Array:
        rows = keys.ravel() if axis is None else keys
        return _highest(rows, fraction, axis or 0).reshape(keys.shape)

    # JAX refuses to sort along a dimension that an Explicit mesh axis splits.
    spec = jax.typeof(keys).sharding.spec
    return automatic(highest, mesh_of(keys), spec, keys, fraction) if any(spec) else highest(keys, fraction)


def _highest(keys: jax.Array, fraction: ArrayLike, axis: int) -> jax.Array:
    ordered = jnp.sort(keys, axis, stable=False)
    count = (ordered > jnp.iinfo(keys.dtype).min).sum(axis, keepdims=True).astype(float)
    share = count * setting("fraction", fraction, count)
    # In float32, 0.3 * 50 is a little over 15, and must not be rounded up to 16.
    is_whole = share - jnp.floor(share) < share * 2**-22
    quota = jnp.where(is_whole, jnp.floor(share), jnp.ceil(share)).astype(int)
    lowest_kept = jnp.take_along_axis(ordered, keys.shape[axis] - quota, axis, mode="clip")
    tied, ties_kept = keys == lowest_kept, quota - (ordered > lowest_kept).sum(axis, keepdims=True)
    return (keys > lowest_kept) | (tied & (tied.cumsum(axis) <= ties_kept))
