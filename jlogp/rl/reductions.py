"""Reduce per-token losses to one loss for the batch."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._base.shapes import check_shape
from jlogp.rl._arguments import Sequences, jitted, live_only, nan_where, setting

Axis = int | tuple[int, ...] | None
Mode = Literal["token_mean", "sequence_mean", "sequence_sum"]


@jitted
def masked_mean(values: ArrayLike, mask: ArrayLike | None = None, axis: Axis = None) -> jax.Array:
    """Averages the `values` on which `mask` is non-zero.

    Args:
        values: An array of any shape.
        mask: An array with as many axes as `values`, which broadcasts to them. By default every value counts.
        axis: The axes to average over; all of them by default.

    Returns:
        The means, with 0 where nothing is live. To average over sequences and leave empty ones out, use `reduce_loss`.

    Raises:
        ValueError: If the mask does not fit the values.

    Examples:
        >>> from jlogp import rl
        >>> float(rl.masked_mean([1.0, 2.0, 9.0], [1, 1, 0]))
        1.5
    """
    live, values = live_only(mask, values=values)
    return values.sum(axis) / jnp.maximum(live.sum(axis), 1).astype(values.dtype)


@jitted
def reduce_loss(
    losses: ArrayLike,
    mask: ArrayLike | None = None,
    mode: Mode = "token_mean",
    *,
    divisor: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_id: int = 0,
) -> jax.Array:
    """Reduces per-token losses to one loss for the batch. A sequence with no live token is left out.

    Args:
        losses: `[..., T]`, one for each token.
        mask: `[..., T]`, non-zero on live tokens.
        mode: `"token_mean"` is the mean over tokens. `"sequence_mean"` is the mean over sequences of each one's mean,
            and `"sequence_sum"` the mean over sequences of each one's sum.
        divisor: A positive scalar to divide by, in place of the number of live tokens or sequences. Pass a constant for
            Dr. GRPO. With gradient accumulation, pass the whole batch's count, and add up the microbatches' losses.
        segment_ids: `[..., T]`, for packed rows. The tokens of a row that share an id are one sequence. Without them,
            each row is one.
        padding_id: The segment id of padding. Pass -1 if sequences are numbered from 0.

    Returns:
        A scalar, which is 0 if nothing is live.

    Raises:
        ValueError: If the shapes differ, `mode` is unknown, `divisor` is not positive, a segment id is negative and is
            not `padding_id`, or `mask` is live on padding. Under `jit`, a bad value gives NaN.

    Examples:
        >>> from jlogp import rl
        >>> losses, mask = [[1.0, 3.0], [4.0, 9.0], [9.0, 9.0]], [[1, 1], [1, 0], [0, 0]]
        >>> float(rl.reduce_loss(losses, mask, "sequence_mean"))
        3.0
    """
    live, losses = live_only(mask, losses=losses)
    sequences = Sequences.of(live, segment_ids, padding_id, has_mask=mask is not None)
    shares, count = _shares(sequences, mode, divisor, losses.dtype)
    return (shares * jnp.where(sequences.live, losses, 0)).sum() / count


@jitted
def loss_weights(
    mask: ArrayLike,
    mode: Mode = "token_mean",
    *,
    divisor: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_id: int = 0,
) -> jax.Array:
    """Computes the weight that `reduce_loss` gives to each token's loss.

    `token_loss` always takes a sum. Multiplying by these weights in its `loss_fn` turns that sum into any reduction.

    Args:
        mask: `[..., T]`, non-zero on live tokens.
        mode: `"token_mean"`, `"sequence_mean"` or `"sequence_sum"`, as for `reduce_loss`.
        divisor: A positive scalar to divide by, in place of the number of live tokens or sequences.
        segment_ids: `[..., T]`, for packed rows. The tokens of a row that share an id are one sequence.
        padding_id: The segment id that marks padding. Pass -1 if sequences are numbered from 0.

    Returns:
        Weights `[..., T]`, with 0 on masked tokens. They are float32, or float64 if `mask` is.

    Raises:
        ValueError: If the shapes differ, `mode` is unknown, `divisor` is not positive, a segment id is negative and is
            not `padding_id`, or `mask` is live on padding. Under `jit`, a bad value gives NaN.

    Examples:
        >>> from jlogp import rl
        >>> rl.loss_weights([[1, 1], [1, 0], [0, 0]], "sequence_mean").tolist()
        [[0.25, 0.25], [0.5, 0.0], [0.0, 0.0]]
    """
    live, like = live_only(mask, tokens=mask)
    shares, count = _shares(Sequences.of(live, segment_ids, padding_id, has_mask=True), mode, divisor, like.dtype)
    return shares / count


def _shares(sequences: Sequences, mode: Mode, divisor: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Returns each token's factor in the numerator of the reduction, and the denominator."""
    live = sequences.live
    shares = live / sequences.lengths(dtype) if mode == "sequence_mean" else live.astype(dtype)
    if divisor is not None:
        check_shape("divisor", divisor, (), "one number for the batch")
        count = setting("divisor", divisor, jnp.zeros((), dtype))
    elif mode == "token_mean":
        count = jnp.maximum(live.sum(), 1)
    else:
        # `1 / length` adds up to 1 over each sequence, so rounding a row's sum counts its sequences exactly.
        count = jnp.maximum(jnp.round((live / sequences.lengths(dtype)).sum(-1)).sum(), 1)
    return nan_where(sequences.unsound, shares), count.astype(dtype)
