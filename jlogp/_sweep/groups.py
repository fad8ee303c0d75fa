"""A row of logits as groups of adjacent columns, to reduce it or to search it in two steps."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Op = Callable[[Array, Array], Array]

CACHED = 4096  # Columns whose terms stay in a CPU's innermost cache.


def reduce_rows(x: Array, op: Op, identity: float) -> Array:
    """`[R, V]` to `[R]`. A CPU makes all of a row's terms before it reduces them, so a wide row goes in groups."""

    def whole(x: Array) -> Array:
        return lax.reduce(x, x.dtype.type(identity), op, (1,))

    # With fewer groups, the second step costs more than is saved. With more, XLA fuses the two, and is slower still.
    if x.shape[1] <= 4 * CACHED or not 64 < x.size // CACHED <= 2048:
        return whole(x)
    return lax.platform_dependent(x, cpu=lambda x: whole(_windows(x, CACHED, op, identity)), default=whole)


def reduce_groups(z: Array, width: int, op: Op, identity: float) -> Array:
    """`[R, V]` to `[R, groups]`. The last group may be short."""

    def reshaped(z: Array) -> Array:
        z = jnp.pad(z, ((0, 0), (0, -z.shape[1] % width)), constant_values=identity)
        return lax.reduce(z.reshape(len(z), z.shape[1] // width, width), z.dtype.type(identity), op, (2,))

    return lax.platform_dependent(z, cpu=lambda z: _windows(z, width, op, identity), default=reshaped)


def _windows(z: Array, width: int, op: Op, identity: float) -> Array:
    """A CPU would copy the rows to pad them."""
    padding = (0, 0), (0, -z.shape[1] % width)
    return lax.reduce_window(z, z.dtype.type(identity), op, (1, width), (1, width), padding)


def largest(z: Array, k: int) -> Array:
    """`lax.top_k`'s indices at about the cost of a maximum: the best `k` lie in the `k` groups with the best maxima."""
    if z.shape[1] < 64 * k:
        return _top_indices(z, k)
    width = 1 << int(math.log2(z.shape[1] / k) / 2 + 0.5)
    best = jnp.sort(_top_indices(reduce_groups(z, width, lax.max, -jnp.inf), k), axis=1)
    logits, columns = take_groups(z, best, width)
    return jnp.take_along_axis(columns, _top_indices(logits, k), axis=1)


def _top_indices(z: Array, k: int) -> Array:
    return lax.top_k(jnp.where(z == 0, 0, z), k)[1]  # It would rank 0.0 above -0.0, which is a tie.


def take_groups(z: Array, groups: Array, width: int) -> tuple[Array, Array]:
    """The logits `[R, K * width]` in `groups [R, K]`, -inf past the row's end, and their columns."""
    columns = lax.collapse(groups[:, :, None] * width + jnp.arange(width, dtype=groups.dtype)[None, None], 1)
    return jnp.take_along_axis(z, columns, axis=1, mode="fill", fill_value=-jnp.inf), columns
