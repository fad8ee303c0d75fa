"""Labels, positions and sums for rows that hold padding or several packed sequences.

The last axis is time. `segment_ids` number a row's sequences from 1, and 0 is padding, on either side. So an
attention mask is also valid as `segment_ids`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._base.axes import automatic, explicit_axes, mesh_of
from jlogp._base.shapes import as_array, check_shape, first_offender, integers, result_dtype, to_int32

IGNORED_LABEL = -100
FEW_SEGMENTS = 4  # Up to here, a masked sum for each segment is as fast on a CPU as one scatter.


def next_token_labels(
    tokens: ArrayLike, *, mask: ArrayLike | None = None, segment_ids: ArrayLike | None = None
) -> Array:
    """The token that each position predicts, or -100 where there is none, so that logits need no shifting.

    Args:
        tokens: Ids `[..., T]`.
        mask: `[..., T]`, non-zero on the tokens to be predicted, such as a completion. It is shifted with them.
        segment_ids: `[..., T]`. No label crosses from one sequence to the next, or into or out of padding.
    """
    given = None if mask is None else as_array(mask), None if segment_ids is None else _checked_segments(segment_ids)
    return _along_time(_labels, _rows("tokens", integers("tokens", tokens)), *given)


def _labels(tokens: Array, mask: Array | None, segment_ids: Array | None) -> Array:
    labels = _shift(to_int32(tokens), -1)
    live = labels >= 0
    if mask is not None:
        check_shape("mask", mask, tokens.shape, "that of tokens")
        live &= _shift(mask, -1) != 0
    if segment_ids is not None:
        check_shape("segment_ids", segment_ids, tokens.shape, "that of tokens")
        live &= (segment_ids > 0) & (segment_ids == _shift(segment_ids, -1))
    has_next = lax.broadcasted_iota(int, tokens.shape, tokens.ndim - 1) < tokens.shape[-1] - 1
    return jnp.where(live & has_next, labels, IGNORED_LABEL)


def reset_position_ids(segment_ids: ArrayLike) -> Array:
    """Positions `[..., T]` that count from 0 in each sequence. Padding gets 0."""
    return _along_time(_positions, _checked_segments(segment_ids))


def _positions(segment_ids: Array) -> Array:
    time = segment_ids.ndim - 1
    index = lax.broadcasted_iota(int, segment_ids.shape, time)
    starts = jnp.where(segment_ids != _shift(segment_ids, 1), index, 0)
    return jnp.where(segment_ids > 0, index - lax.cummax(starts, time), 0)


def sum_per_segment(values: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> Array:
    """Sum `values [..., T]` over each sequence, in f32: entry `i` of `[..., num_segments]` is segment `i + 1`.

    Padding is left out, whatever it holds. An id outside 0 to `num_segments` raises `ValueError`; under `jit` it makes
    its row NaN.
    """
    if isinstance(num_segments, jax.core.Tracer):
        raise TypeError("num_segments sets a shape, so it must be static under jit")
    count = operator.index(num_segments)
    return _sum_per_segment(as_array(values), _checked_segments(segment_ids, count), count)


@functools.partial(jax.jit, static_argnums=2)
def _sum_per_segment(values: Array, segment_ids: Array, count: int) -> Array:
    check_shape("segment_ids", segment_ids, values.shape, "that of values")
    values, ids = values.astype(result_dtype(values)), segment_ids.astype(int)

    def masked() -> Array:
        """Unlike a scatter, it is repeatable on a GPU, and follows any sharding of its inputs."""
        return jnp.where(jax.nn.one_hot(ids - 1, count, dtype=bool), values[..., None], 0).sum(-2)

    def scattered() -> Array:
        one_row = functools.partial(jax.ops.segment_sum, num_segments=count)
        return jnp.vectorize(one_row, signature="(t),(t)->(s)")(values, ids - 1)

    can_scatter = count > FEW_SEGMENTS and not mesh_of((values, ids)).explicit_axes
    sums = lax.platform_dependent(cpu=scattered, default=masked) if can_scatter else masked()
    return jnp.where(((ids < 0) | (ids > count)).any(-1, keepdims=True), jnp.nan, sums)


@functools.partial(jax.jit, static_argnums=0)
def _along_time(fn: Callable[..., Array], *arrays: Any) -> Array:
    """`fn(*arrays)`, also where an Explicit mesh axis splits time, which JAX would refuse to shift."""
    if split := [x for x in arrays if x is not None and x.ndim and explicit_axes(x, -1)]:
        return automatic(fn, mesh_of(split), jax.typeof(split[0]).sharding.spec, *arrays)
    return fn(*arrays)


def _shift(x: Array, places: int) -> Array:
    return jnp.roll(x, places, axis=-1)


def _checked_segments(segment_ids: ArrayLike, num_segments: int | None = None) -> Array:
    ids = _rows("segment_ids", as_array(segment_ids))
    if ids.size and not jnp.isdtype(ids.dtype, ("integral", "bool")):
        raise TypeError(f"segment_ids must be integers, but are {ids.dtype}")
    most = 2**31 - 1 if num_segments is None else num_segments
    if (bad := first_offender(lambda x: (x < 0) | (x > most), ids)) is not None:
        limit = f"the limit is {most}" if num_segments is None else f"num_segments is {most}"
        raise ValueError(f"segment_ids hold {bad}, but {limit if bad > 0 else 'count from 1, with 0 for padding'}")
    return ids


def _rows(name: str, array: Array) -> Array:
    if array.ndim == 0:
        raise ValueError(f"{name} must have a time axis, but is a scalar")
    return array
