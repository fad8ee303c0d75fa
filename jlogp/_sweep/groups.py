"""Reduce or search a row of logits in two steps: first over groups of adjacent columns, and then across the groups."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Op = Callable[[Array, Array], Array]

CACHED = 4096  # The terms of this many columns fit in a CPU's innermost cache.
LANES = 128  # The width of a TPU's vector registers.


def reduce_rows(x: Array, op: Op, identity: float) -> Array:
    """Reduce `[R, V]` to `[R]`.

    A CPU computes all the terms of a row before it reduces them. There a wide row is reduced in groups, so that the
    terms stay in cache.
    """

    def whole(x: Array) -> Array:
        return lax.reduce(x, x.dtype.type(identity), op, (1,))

    # With few groups, the second reduction costs more than the cache saves. With very many, XLA fuses the two
    # reductions into one that is slower than the plain one.
    if x.shape[1] <= 4 * CACHED or not 64 < x.size // CACHED <= 2048:
        return whole(x)
    return lax.platform_dependent(x, cpu=lambda x: whole(_windows(x, CACHED, op, identity)), default=whole)


def reduce_groups(z: Array, width: int, op: Op, identity: float) -> Array:
    """Reduce each group of `width` columns, from `[R, V]` to `[R, groups]`. The last group may be short."""

    def reshaped(z: Array) -> Array:
        return lax.reduce(_grouped(z, width, identity), z.dtype.type(identity), op, (2,))

    return lax.platform_dependent(z, cpu=lambda z: _windows(z, width, op, identity), default=reshaped)


def _grouped(z: Array, width: int, filler: float) -> Array:
    """Reshape `[R, V]` to `[R, groups, width]`, with the last group filled up."""
    z = jnp.pad(z, ((0, 0), (0, -z.shape[1] % width)), constant_values=filler)
    return z.reshape(len(z), z.shape[1] // width, width)


def _windows(z: Array, width: int, op: Op, identity: float) -> Array:
    """`reduce_groups` for a CPU. `reduce_window` pads the rows as it reads them, where `jnp.pad` would copy them."""
    padding = (0, 0), (0, -z.shape[1] % width)
    return lax.reduce_window(z, z.dtype.type(identity), op, (1, width), (1, width), padding)


def largest(z: Array, k: int) -> Array:
    """The columns `[R, k]` of each row's `k` largest logits, best first. Of equal logits, the leftmost comes first.

    They lie in the `k` groups with the largest maxima, so only those groups are searched. That costs little more than
    one maximum over the row.
    """
    if z.shape[1] < 64 * k:
        return _top_indices(z, k)
    width = 1 << int(math.log2(z.shape[1] / k) / 2 + 0.5)
    # Sorted groups keep the columns in order, which decides between equal logits.
    groups = jnp.sort(_top_indices(reduce_groups(z, width, lax.max, -jnp.inf), k), axis=1)
    places = _top_indices(take_groups(z, groups, width)[0], k)
    return take_few(groups, places // width) * width + places % width


def _top_indices(z: Array, k: int) -> Array:
    return lax.top_k(jnp.where(z == 0, 0, z), k)[1]  # On its own, `top_k` would rank 0.0 above -0.0, which it equals.


def take_groups(z: Array, groups: Array, width: int) -> tuple[Array, Array]:
    """The logits `[R, K * width]` in `groups [R, K]`, with -inf past the end of a row, and their columns.

    `width` must be a power of two.
    """
    columns = lax.collapse(groups[:, :, None] * width + jnp.arange(width, dtype=groups.dtype)[None, None], 1)

    def by_element(z: Array) -> Array:
        return jnp.take_along_axis(z, columns, axis=1, mode="fill", fill_value=-jnp.inf)

    def by_slice(z: Array) -> Array:
        # A TPU pays for each index of a gather, and as much for one number as for a whole register of them. So we
        # gather the aligned slices that hold the groups, and then select each group from its slice.
        count = max(LANES // width, 1)
        slices = _grouped(z, count * width, -jnp.inf)
        slices = jnp.take_along_axis(slices, (groups // count)[:, :, None], axis=1, mode="fill", fill_value=-jnp.inf)
        is_wanted = (groups % count)[:, :, None] == jnp.arange(count, dtype=groups.dtype)[None, None]
        logits = slices.reshape(*groups.shape, count, width).sum(axis=2, where=is_wanted[..., None])
        return lax.collapse(logits, 1)

    return lax.platform_dependent(z, cpu=by_element, default=by_slice), columns


def take_few(x: Array, places: Array) -> Array:
    """`take_along_axis` on short rows `[R, C]`. An accelerator compares all `places [R, K]` with every column."""

    def by_comparison(x: Array) -> Array:
        is_wanted = places[:, :, None] == jnp.arange(x.shape[1], dtype=places.dtype)[None, None]
        return jnp.where(is_wanted, x[:, None], 0).sum(axis=2, dtype=x.dtype)

    def by_element(x: Array) -> Array:
        return jnp.take_along_axis(x, places, axis=1)

    is_short = x.shape[1] <= 8 * LANES
    return lax.platform_dependent(x, cpu=by_element, default=by_comparison) if is_short else by_element(x)
