"""Labels, positions and sums for rows that hold padding or several packed sequences.

The last axis is time. `segment_ids` number a row's sequences from 1, and 0 is padding, on either side. So an
attention mask is also valid as `segment_ids`.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp.shapes import check_shape, first_offender

IGNORED_LABEL = -100


@jax.jit
def next_token_labels(
    tokens: ArrayLike, *, mask: ArrayLike | None = None, segment_ids: ArrayLike | None = None
) -> jax.Array:
    """The token that each position predicts, or -100 where there is none, so that logits need no shifting.

    Args:
        tokens: Ids `[..., T]`.
        mask: `[..., T]`, non-zero on the tokens to be predicted, such as a completion. It is shifted with them.
        segment_ids: `[..., T]`. No label crosses from one sequence to the next, or into or out of padding.
    """
    tokens = _integer_rows("tokens", tokens)
    live = jnp.arange(tokens.shape[-1]) < tokens.shape[-1] - 1
    live = jnp.broadcast_to(live, tokens.shape)
    if mask is not None:
        mask = jnp.asarray(mask)
        check_shape("mask", mask, tokens.shape, "that of tokens")
        live &= jnp.roll(mask, -1, axis=-1) != 0
    if segment_ids is not None:
        segment_ids = _integer_rows("segment_ids", segment_ids)
        check_shape("segment_ids", segment_ids, tokens.shape, "that of tokens")
        live &= (segment_ids > 0) & (segment_ids == jnp.roll(segment_ids, -1, axis=-1))
    return jnp.where(live, jnp.roll(tokens, -1, axis=-1), IGNORED_LABEL)


@jax.jit
def reset_position_ids(segment_ids: ArrayLike) -> jax.Array:
    """Positions `[..., T]` that count from 0 in each sequence. Padding gets 0."""
    segment_ids = _integer_rows("segment_ids", segment_ids)
    index = jnp.broadcast_to(jnp.arange(segment_ids.shape[-1]), segment_ids.shape)
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=-1), index, 0)
    return jnp.where(segment_ids > 0, index - jax.lax.cummax(starts, axis=starts.ndim - 1), 0)


def sum_per_segment(values: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> jax.Array:
    """Sum `values [..., T]` over each sequence, in f32: entry `i` of `[..., num_segments]` is segment `i + 1`.

    Padding is left out, whatever it holds. An id past `num_segments` raises `ValueError`; under `jit` it makes
    its row NaN.
    """
    values, segment_ids = jnp.asarray(values), _integer_rows("segment_ids", segment_ids)
    check_shape("segment_ids", segment_ids, values.shape, "that of values")
    if (bad := first_offender(lambda ids: ids > num_segments, segment_ids)) is not None:
        raise ValueError(f"segment_ids hold {bad}, but num_segments is {num_segments}")
    return _sum_per_segment(values, segment_ids, num_segments)


@functools.partial(jax.jit, static_argnums=2)
def _sum_per_segment(values: jax.Array, segment_ids: jax.Array, num_segments: int) -> jax.Array:
    values = values.astype(jnp.float64 if values.dtype == jnp.float64 else jnp.float32)
    # A masked sum rather than a scatter: it is repeatable on a GPU, and follows any sharding of its inputs.
    member = jax.nn.one_hot(segment_ids - 1, num_segments, dtype=bool)
    sums = jnp.where(member, values[..., None], 0).sum(-2)
    return jnp.where((segment_ids > num_segments).any(-1, keepdims=True), jnp.nan, sums)


def _integer_rows(name: str, array: ArrayLike) -> jax.Array:
    array = jnp.asarray(array)
    if not jnp.isdtype(array.dtype, ("integral", "bool")):
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    if array.ndim == 0:
        raise ValueError(f"{name} must have a time axis, but is a scalar")
    return array.astype(int)  # signed and wide, so that it can hold -100
