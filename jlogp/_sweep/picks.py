"""Read the picked columns, such as the label's, and keep them out of a row's sums so that `1 - p` is a sum too.

`ids [R, K]` count from the tile's first column. One outside the tile picks nothing.
"""

import jax.numpy as jnp
from jax import Array, lax


def take(z: Array, ids: Array, picked: Array) -> Array:
    """`picked`, with the values that this tile holds filled in."""
    inside = (ids >= 0) & (ids < z.shape[1])
    values = jnp.take_along_axis(z, ids, axis=1, mode="clip", wrap_negative_indices=False)
    return jnp.where(inside, values.astype(picked.dtype), picked)


def hits(z: Array, ids: Array) -> Array:
    """Where a row's single pick is."""
    return lax.broadcasted_iota(jnp.int32, z.shape, 1) == ids


def ban(z: Array, ids: Array, picked: Array | None = None) -> Array:
    """`z` with -inf in the picked columns.

    If `picked` is given, the -inf is computed from it. XLA then writes it after reading them, and so needs no copy.
    """
    if ids.shape[1] == 1 and picked is None:
        return jnp.where(hits(z, ids), -jnp.inf, z)
    banned = -jnp.inf if picked is None else jnp.minimum(picked, -jnp.inf).astype(z.dtype)
    return z.at[jnp.arange(len(z))[:, None], ids].set(banned, mode="drop", wrap_negative_indices=False)


def add(dz: Array, ids: Array, d_picked: Array) -> Array:
    """Add the picks' cotangents to a gradient that is zero in their columns."""
    if ids.shape[1] == 1:
        return jnp.where(hits(dz, ids), d_picked, dz)
    return dz.at[jnp.arange(len(dz))[:, None], ids].add(d_picked, mode="drop", wrap_negative_indices=False)
