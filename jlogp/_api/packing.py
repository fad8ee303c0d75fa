"""Labels, positions and sums for rows that hold padding or several packed sequences.

The last axis is time. By default `segment_ids` number a row's sequences from 1 and 0 is padding, on either side, so an
attention mask is also valid as `segment_ids`. With any other `padding_id`, sequences are numbered from 0.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._base.axes import automatic, explicit_axes, mesh_of
from jlogp._base.scopes import scoped
from jlogp._base.shapes import as_array, check_shape, first_offender, integers, result_dtype, to_int32

IGNORED_LABEL = -100
INVALID = 2**31 - 1  # Integers have no NaN. This one is past every vocabulary, so as a label it gives a NaN log-prob.
FEW_SEGMENTS = 4  # With at most this many segments, a masked sum for each is as fast on a CPU as one scatter.


@scoped
def next_token_labels(
    tokens: ArrayLike, *, mask: ArrayLike | None = None, segment_ids: ArrayLike | None = None, padding_id: int = 0
) -> Array:
    """Makes the labels for next-token prediction, with the same shape as the tokens.

    Position `t` gets token `t + 1`, so the logits need no slicing. A position with nothing to predict gets -100, which
    every function of logits ignores.

    Args:
        tokens: Token ids `[..., T]`.
        mask: `[..., T]`, non-zero on the tokens that are to be predicted, such as a completion's. It is shifted along
            with the tokens, so do not pass it to `token_logprobs` again. The shifted mask is `labels >= 0`.
        segment_ids: `[..., T]`, the number of the sequence that each token belongs to. No label then crosses from one
            sequence to the next, or into or out of padding. An attention mask is valid here too.
        padding_id: The segment id that marks padding. By default it is 0 and sequences are numbered from 1. If yours
            are numbered from 0, pass the id of your padding, usually -1.

    Returns:
        int32 labels `[..., T]`. Under `jit`, a row with a negative segment id other than `padding_id` gets `2**31 - 1`
        throughout, a label whose log-prob is NaN.

    Raises:
        ValueError: If the shapes differ, or a segment id is negative and is not `padding_id`.
        TypeError: If the ids are not integers, or `padding_id` is traced.

    Examples:
        >>> import jlogp
        >>> jlogp.next_token_labels([10, 11, 12, 20, 21], segment_ids=[1, 1, 1, 2, 2]).tolist()
        [11, 12, -100, 21, -100]
    """
    padding_id = checked_padding_id(padding_id)
    mask = None if mask is None else as_array(mask)
    segment_ids = None if segment_ids is None else checked_segments(segment_ids, padding_id)
    return _along_time(_labels, padding_id, _rows("tokens", integers("tokens", tokens)), mask, segment_ids)


def _labels(padding_id: int, tokens: Array, mask: Array | None, segment_ids: Array | None) -> Array:
    labels = _shift(to_int32(tokens), -1)
    live = (labels >= 0) & (_times(tokens) < tokens.shape[-1] - 1)
    if mask is not None:
        check_shape("mask", mask, tokens.shape, "that of tokens")
        live &= _shift(mask, -1) != 0
    if segment_ids is None:
        return jnp.where(live, labels, IGNORED_LABEL)
    check_shape("segment_ids", segment_ids, tokens.shape, "that of tokens")
    live &= ~is_padding(segment_ids, padding_id) & (segment_ids == _shift(segment_ids, -1))
    # The whole row is marked, because the caller's own mask would hide a bad label that lies only on the padding.
    return jnp.where(misnumbered_rows(segment_ids, padding_id), INVALID, jnp.where(live, labels, IGNORED_LABEL))


@scoped
def reset_position_ids(segment_ids: ArrayLike, *, padding_id: int = 0) -> Array:
    """Makes position ids that count from 0 in each sequence of a packed or padded row.

    Args:
        segment_ids: `[..., T]`, the number of the sequence that each token belongs to. An attention mask is valid here
            too.
        padding_id: The segment id that marks padding. Pass -1 if sequences are numbered from 0.

    Returns:
        Integer positions `[..., T]`, with 0 on padding. Under `jit`, a row with a negative segment id other than
        `padding_id` gets `2**31 - 1` throughout.

    Raises:
        ValueError: If a segment id is negative and is not `padding_id`.
        TypeError: If the ids are not integers, or `padding_id` is traced.

    Examples:
        >>> import jlogp
        >>> jlogp.reset_position_ids([0, 0, 0, 1, 1, -1], padding_id=-1).tolist()
        [0, 1, 2, 0, 1, 0]
    """
    padding_id = checked_padding_id(padding_id)
    return _along_time(_positions, padding_id, checked_segments(segment_ids, padding_id))


def _positions(padding_id: int, segment_ids: Array) -> Array:
    index = _times(segment_ids)
    starts = jnp.where(segment_ids != _shift(segment_ids, 1), index, 0)
    positions = jnp.where(is_padding(segment_ids, padding_id), 0, index - lax.cummax(starts, index.ndim - 1))
    return jnp.where(misnumbered_rows(segment_ids, padding_id), INVALID, positions)


@scoped
def segment_ids_from_positions(position_ids: ArrayLike, *, mask: ArrayLike | None = None, padding_id: int = 0) -> Array:
    """Makes segment ids for a packed row that is described by its position ids alone.

    A new sequence starts at each token whose position is no higher than that of the real token before it.

    Args:
        position_ids: `[..., T]`. A negative position marks padding.
        mask: `[..., T]`, zero on padding, such as an attention mask. Without it, each padding token at position 0
            counts as a sequence of one token.
        padding_id: The segment id to give padding, 0 or negative. Sequences are numbered from 1 if it is 0, and from 0
            otherwise.

    Returns:
        int32 segment ids `[..., T]`.

    Raises:
        ValueError: If the shapes differ, or `padding_id` is positive.
        TypeError: If the positions are not integers, or `padding_id` is traced.

    Examples:
        >>> import jlogp
        >>> jlogp.segment_ids_from_positions([0, 1, 2, 0, 1, 0], mask=[1, 1, 1, 1, 1, 0]).tolist()
        [1, 1, 1, 2, 2, 0]
    """
    if (padding_id := checked_padding_id(padding_id)) > 0:
        raise ValueError(f"padding_id must be 0 or negative, so that no sequence gets it, but is {padding_id}")
    positions = _rows("position_ids", integers("position_ids", position_ids))
    return _along_time(_segments, padding_id, positions, None if mask is None else as_array(mask))


def _segments(padding_id: int, positions: Array, mask: Array | None) -> Array:
    positions, index = to_int32(positions), _times(positions)
    real = positions >= 0
    if mask is not None:
        check_shape("mask", mask, positions.shape, "that of position_ids")
        real &= mask != 0
    latest = lax.cummax(jnp.where(real, index, -1), index.ndim - 1)
    previous = jnp.where(index > 0, _shift(latest, 1), -1)  # This is the index of the real token before each token.
    starts = real & ((previous < 0) | (positions <= jnp.take_along_axis(positions, previous, -1)))
    return jnp.where(real, starts.cumsum(-1, dtype=jnp.int32) - 1 + _first_id(padding_id), padding_id)


@scoped
def sum_per_segment(values: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, padding_id: int = 0) -> Array:
    """Sums `values` over each sequence of a packed row. Padding is left out, whatever it holds.

    Args:
        values: `[..., T]`, such as per-token log-probs.
        segment_ids: `[..., T]`, the number of the sequence that each token belongs to.
        num_segments: The largest number of sequences in a row. It sets a shape, so under `jit` it must be static.
        padding_id: The segment id that marks padding. Pass -1 if sequences are numbered from 0.

    Returns:
        `[..., num_segments]` in f32, or f64 for f64 values. Entry `i` is segment `i + 1` if `padding_id` is 0, and
        segment `i` otherwise. Under `jit`, an id that is out of range makes its row NaN.

    Raises:
        ValueError: If the shapes differ, or an id other than `padding_id` is negative or needs more segments.
        TypeError: If the ids are not integers, or `num_segments` or `padding_id` is traced.

    Examples:
        >>> import jlogp
        >>> jlogp.sum_per_segment([1.0, 2.0, 4.0, 8.0], [1, 1, 2, 0], 2).tolist()
        [3.0, 4.0]
    """
    if isinstance(num_segments, jax.core.Tracer):
        raise TypeError("num_segments sets a shape, so it must be static under jit")
    count, padding_id = operator.index(num_segments), checked_padding_id(padding_id)
    return _sum_per_segment(as_array(values), checked_segments(segment_ids, padding_id, count), count, padding_id)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sum_per_segment(values: Array, segment_ids: Array, count: int, padding_id: int) -> Array:
    check_shape("segment_ids", segment_ids, values.shape, "that of values")
    values, padding = values.astype(result_dtype(values)), is_padding(segment_ids, padding_id)
    entries = jnp.where(padding, -1, segment_ids.astype(int) - _first_id(padding_id))

    def masked() -> Array:
        """Unlike a scatter, a masked sum is deterministic on a GPU and accepts any sharding of its inputs."""
        return jnp.where(jax.nn.one_hot(entries, count, dtype=bool), values[..., None], 0).sum(-2)

    can_scatter = count > FEW_SEGMENTS and not mesh_of((values, entries)).explicit_axes
    scattered = functools.partial(_scatter_sums, values, entries, count)
    sums = lax.platform_dependent(cpu=scattered, default=masked) if can_scatter else masked()
    return jnp.where((~padding & ((entries < 0) | (entries >= count))).any(-1, keepdims=True), jnp.nan, sums)


def sequence_totals(values: Array, segment_ids: Array | None) -> Array:
    """Returns, for each token of `values [..., T]`, the sum over the tokens of its row that share its segment id."""
    if segment_ids is None:
        return jnp.zeros_like(values) + values.sum(-1, keepdims=True)

    def totals(values: Array, ids: Array) -> Array:
        # Ids may be arbitrarily large, so they are replaced by their ranks in the row, which are below T.
        ranks = jnp.vectorize(jnp.searchsorted, signature="(t),(t)->(t)")(jnp.sort(ids, stable=False), ids)
        return jnp.take_along_axis(_scatter_sums(values, ranks, ids.shape[-1]), ranks, -1)

    return automatic(totals, mesh_of((values, segment_ids)), jax.typeof(values).sharding.spec, values, segment_ids)


def _scatter_sums(values: Array, entries: Array, count: int) -> Array:
    one_row = functools.partial(jax.ops.segment_sum, num_segments=count)
    return jnp.vectorize(one_row, signature="(t),(t)->(s)")(values, entries)


def is_padding(segment_ids: Any, padding_id: int) -> Any:
    """Compares NumPy or JAX ids with `padding_id`, which must not wrap round if their dtype cannot hold it."""
    ids = segment_ids.astype("int8") if segment_ids.dtype == bool else segment_ids
    fits = jnp.iinfo(ids.dtype).min <= padding_id <= jnp.iinfo(ids.dtype).max
    return ids == padding_id if fits else ids != ids


def misnumbered_rows(segment_ids: Array, padding_id: int) -> Array:
    """Marks, as `[..., 1]`, the rows with a negative id other than `padding_id`. They follow another convention."""
    return ((segment_ids.astype(int) < 0) & ~is_padding(segment_ids, padding_id)).any(-1, keepdims=True)


def checked_padding_id(padding_id: int) -> int:
    if isinstance(padding_id, jax.core.Tracer) or not hasattr(padding_id, "__index__"):
        raise TypeError(f"padding_id must be an integer that is static under jit, but is {padding_id!r}")
    if not -(2**31) <= padding_id < 2**31:
        raise ValueError(f"padding_id must fit in int32, but is {padding_id}")
    return operator.index(padding_id)


def checked_segments(segment_ids: ArrayLike, padding_id: int, num_segments: int | None = None) -> Array:
    ids = _rows("segment_ids", as_array(segment_ids))
    if not jnp.isdtype(ids.dtype, ("integral", "bool")):
        if ids.size:
            raise TypeError(f"segment_ids must be integers, but are {ids.dtype}")
        ids = ids.astype("int32")
    most = 2**31 - 1 if num_segments is None else num_segments - 1 + _first_id(padding_id)
    bad = first_offender(lambda x: ((x < 0) | (x > most)) & ~is_padding(x, padding_id), ids)
    if bad is not None and bad < 0:
        raise ValueError(f"segment_ids hold {bad}, but padding_id is {padding_id}; pass padding_id={bad} if it pads")
    if bad is not None:
        limit = f"the limit is {most}" if num_segments is None else f"num_segments is {num_segments}"
        raise ValueError(f"segment_ids hold {bad}, but {limit} and sequences count from {_first_id(padding_id)}")
    return ids


def _first_id(padding_id: int) -> int:
    return 1 if padding_id == 0 else 0


@functools.partial(jax.jit, static_argnums=(0, 1))
def _along_time(fn: Callable[..., Array], padding_id: int, *arrays: Any) -> Array:
    """Calls `fn(padding_id, *arrays)`, even if an Explicit mesh axis splits time, along which JAX refuses to shift."""
    if split := [x for x in arrays if x is not None and x.ndim and explicit_axes(x, -1)]:
        spec = jax.typeof(split[0]).sharding.spec
        return automatic(functools.partial(fn, padding_id), mesh_of(split), spec, *arrays)
    return fn(padding_id, *arrays)


def _times(x: Array) -> Array:
    return lax.broadcasted_iota(int, x.shape, x.ndim - 1)


def _shift(x: Array, places: int) -> Array:
    return jnp.roll(x, places, axis=-1)


def _rows(name: str, array: Array) -> Array:
    if array.ndim == 0:
        raise ValueError(f"{name} must have a time axis, but is a scalar")
    return array
