"""Gradients from the exponentials that the forward pass has written, with no further pass over them.

Outside the label's column, a row of the product's gradient is its exponentials times one number. That number can
multiply the small operand or the result of a matmul instead, so the kernel's matmuls read the exponentials as they are.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.hopper import epilogues, kernel
from jlogp._backends.hopper.kernel import SPAN, Tiling
from jlogp._base.shapes import where_rows
from jlogp._logits.heads import Factors
from jlogp._sweep import picks
from jlogp._sweep.batch import Batch, slice_columns
from jlogp._sweep.moments import scale_rows
from jlogp._sweep.spec import Spec, Summary
from jlogp._sweep.tile import empty_summary, final_logits, multiply

# How far a row's peak may be from the origin of its exponentials. bf16 and f32 both reach about e^88, and the rest
# is room for the sum over the vocabulary at one end, and for small terms at the other.
REACH = 40
LEAST_WEIGHT = 2.0**-40  # Of a row's other columns, relative to its label's. f32 cannot tell it from 0 in their sum.
WAVES = 6  # With this many tiles for each cluster, few multiprocessors are idle during a matmul's last tiles.


class Exponentials(NamedTuple):
    matrix: Any  # [N, V] as `epilogues.summarize` writes them.
    factor: Any  # [N] It moves each row from its origin to its peak, and divides by the temperature.
    label_factor: Any  # [N] The derivative of the label's final logit by its product.


def write(tiling: Tiling, spec: Spec, rows: Batch, height: Array | int) -> tuple[Summary, Exponentials]:
    """The summary and the exponentials of the first `height` rows.

    A matmul needs one origin for a whole row before its peak is known. bf16 is as precise at any magnitude, so a rough
    one serves, taken from the first columns. Only if a peak is out of its reach does the kernel run again.
    """

    def attempt(state: tuple) -> tuple:
        origin = state[1]
        written = epilogues.summarize(tiling, spec, rows, height, "exponentials", origin)
        peak, total, _ = written.summary.moments[0]
        far = rows.live & (total > 0) & (jnp.abs(peak - origin) > REACH)
        return far.any(), jnp.where(far, peak, origin), written

    sample, _ = rows.window(0, SPAN)
    (logits,) = final_logits(sample, multiply(sample))
    guess = (logits if rows.ids is None else picks.ban(logits, rows.ids)).max(axis=1)  # The peak leaves out the label.
    inverse = jnp.ones_like(guess) if rows.tokens.temperature is None else 1 / rows.tokens.temperature
    # The peak is never below the guess, so the origin goes above it, unless a huge `1 / T` would then overflow.
    origin = jnp.where(jnp.isfinite(guess), guess, 0) + jnp.where(inverse < 2.0**20, REACH - 1, 0)
    matrix, slope = lax.empty((rows.rows, rows.columns), jnp.bfloat16), None if rows.ids is None else origin
    first = True, origin, epilogues.Written(empty_summary(spec, rows, rows.rows), matrix, slope)
    _, origin, (summary, matrix, slope) = lax.while_loop(lambda state: state[0], attempt, first)
    peak, total, _ = summary.moments[0]
    factor = jnp.where(total == 0, 1, jnp.exp(origin - peak)) * inverse
    return summary, Exponentials(matrix, factor, None if slope is None else slope * inverse)


def weigh(rows: Batch, exponentials: Exponentials) -> tuple[Array, Array]:
    """`(matrix, weights)`, such that `weights[:, None] * matrix` is the product's gradient for `rows.cotangents`."""
    (matrix, factor, label_factor), d_total = exponentials, rows.cotangents.moments[0].total
    weights = factor * (0 if d_total is None else d_total)
    if rows.cotangents.picked is not None:
        # The label's entry is divided by the row's weight, which therefore cannot be 0.
        d_label = rows.cotangents.picked[:, 0]
        least = jnp.abs(d_label) * (factor * LEAST_WEIGHT)
        weights = jnp.where(jnp.abs(weights) < least, least, weights)
        entries = jnp.where(rows.live & (weights != 0), d_label * label_factor / weights, 0).astype(matrix.dtype)
        labels = matrix.at[jnp.arange(rows.rows), rows.ids[:, 0]]
        matrix = labels.set(entries, mode="drop", unique_indices=True, wrap_negative_indices=False)
    return matrix, jnp.where(rows.live, weights, 0)


def times_head(tiling: Tiling, rows: Batch, matrix: Array, weights: Array, height: Array | int) -> Array:
    """`[N, D]` in f32: the gradient of the matmul's left operand. Rows that are not live hold anything."""
    (pair,), padding = rows.heads[0].factors(), rows.padding
    # Padding may hold NaN, so the kernel stops before it, and XLA multiplies a cleared copy of the last columns.
    clean = rows.columns if padding is None or padding.start is None else padding.start // SPAN * SPAN
    total = jnp.zeros(pair.left.shape, jnp.float32)
    if clean:
        tiles = rows.rows // tiling.rows * -(-pair.left.shape[1] // tiling.columns)
        splits = max(min(WAVES * tiling.clusters // tiles, clean // (32 * SPAN)), 1)
        operands, layout = kernel.Operands(matrix, pair.right, height, clean), kernel.Layout(0, ~pair.vocab, splits)
        total = _matmul(tiling, operands, layout, jnp.float32).reshape(splits, *pair.left.shape).sum(axis=0)
    if clean < rows.columns:
        (last,) = slice_columns(rows, clean, rows.columns - clean).without_padding().heads[0].factors()
        total += last.dot(matrix[:, clean:], last.right, -1, last.vocab, jnp.float32)
    return scale_rows(weights, total)


def weighted_left(rows: Batch, weights: Array) -> Factors:
    """The matmul's operands, with each row of the left one times its weight. A row with no weight may hold NaN."""
    (pair,) = rows.heads[0].factors()
    left = where_rows(weights != 0, scale_rows(weights, pair.left.astype(weights.dtype)), 0)
    return Factors(left.astype(pair.left.dtype), pair.right, pair.vocab)


def times_hidden(tiling: Tiling, pair: Factors, matrix: Array, height: Array, dtype: Any) -> Array:
    """The gradient of the matmul's right operand, summed over the first `height` rows and rounded once to `dtype`."""
    left, right = (pair.left, matrix) if pair.vocab == -1 else (matrix, pair.left)
    return _matmul(tiling, kernel.Operands(left, right, left.shape[1], height), kernel.Layout(1, 1), dtype)


def _matmul(tiling: Tiling, operands: kernel.Operands, layout: kernel.Layout, dtype: Any) -> Any:
    return kernel.multiply(lambda _, part: (None, part.product.astype(dtype)), operands, layout, tiling)[1]
