"""A row of logits as groups of adjacent columns: to search it, find the group first and then the column."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def reduce_groups(z: Array, width: int, op: Callable[[Array, Array], Array], identity: float) -> Array:
    """`[R, V]` to `[R, groups]`. The last group may be short."""
    extra, first = -z.shape[1] % width, z.dtype.type(identity)

    def windows(z: Array) -> Array:  # A CPU would copy the rows to pad them.
        return lax.reduce_window(z, first, op, (1, width), (1, width), ((0, 0), (0, extra)))

    def reshaped(z: Array) -> Array:
        z = jnp.pad(z, ((0, 0), (0, extra)), constant_values=first)
        return lax.reduce(z.reshape(len(z), -1, width), first, op, (2,))

    return lax.platform_dependent(z, cpu=windows, default=reshaped)


def take_groups(z: Array, groups: Array, width: int) -> tuple[Array, Array]:
    """The logits `[R, K * width]` in `groups [R, K]`, -inf past the row's end, and their columns."""
    columns = lax.collapse(groups[:, :, None] * width + jnp.arange(width, dtype=groups.dtype)[None, None], 1)
    return jnp.take_along_axis(z, columns, axis=1, mode="fill", fill_value=-jnp.inf), columns
