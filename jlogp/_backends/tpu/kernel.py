"""A TPU matmul whose product never leaves VMEM: each tile of logits goes straight into running sums.

The grid runs over blocks of tokens and, inside each, over tiles of the head's columns. A vector register is 128 lanes
wide, and to reduce across lanes is slow. So each lane keeps moments of its own, over every 128th column, and the
caller merges the 128 of each token once. Only the Jacobian needs a maximum across lanes for each tile.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jlogp._backends.formula import Formula
from jlogp._backends.tpu.tiling import LANES, MXU, Tiling, equal_parts
from jlogp._logits.heads import Factors
from jlogp._sweep import moments
from jlogp._sweep.moments import Moments, Statistic


class Rows(NamedTuple):
    """N is a whole number of blocks. Each token's number is repeated over the lanes, so that none is broadcast."""

    hidden: Any  # [N, D]
    labels: Any  # [N, LANES] the label's column, or -1.
    inverse_temperature: Any  # [N, LANES], or None.


class Operands(NamedTuple):
    rows: Any
    matrix: Any  # [D, V] or [V, D]. The last tile may reach past its end, and then holds anything there.
    is_token: Any  # [1, V] as int32, filled up to whole tiles. None if no tile has padding.
    vectors: Any  # The formula's, each [1, V].


class Results(NamedTuple):
    """They are also the running sums, which stay in VMEM until a block has seen every tile."""

    moments: Any  # Each [N, LANES], without the label's column.
    label_logit: Any  # [N, LANES], and zero in all lanes but one.
    origin: Any = None  # [N, LANES] the largest of a token's peaks, in every lane.
    jacobian: Any = None  # [N, D] the derivative of `sum(exp(z - origin))` by `hidden`, times the temperature.


@dataclasses.dataclass(frozen=True)
class Kernel:
    statistic: Statistic
    formula: Formula
    vocab: int  # The matrix's vocabulary axis, as in `Factors`.
    with_jacobian: bool
    tiling: Tiling

    def launch(self, pallas_call: Callable[..., Any], operands: Operands, blocks: Array, vmem_limit: int) -> Results:
        """The results of the first `blocks` blocks of tokens. Those of the others are left unwritten."""
        (rows, columns), (tokens, depth) = self.tiling, operands.rows.hidden.shape
        tiles = pl.cdiv(operands.matrix.shape[self.vocab], columns)

        def by_block(x: Any) -> pl.BlockSpec:
            return pl.BlockSpec((rows, x.shape[1]), lambda block, tile, _: (block, 0))

        def by_tile(x: Any) -> pl.BlockSpec:
            return pl.BlockSpec((len(x), columns), lambda block, tile, _: (0, tile))

        table = pl.BlockSpec((columns, depth), lambda block, tile, _: (tile, 0))
        in_specs = Operands(
            jax.tree.map(by_block, operands.rows),
            by_tile(operands.matrix) if self.vocab == -1 else table,
            jax.tree.map(by_tile, operands.is_token),
            jax.tree.map(by_tile, operands.vectors),
        )
        types = jax.eval_shape(lambda: self._empty(tokens, depth))
        call = pallas_call(
            self._step,
            out_shape=[types],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(blocks, tiles),
                in_specs=[in_specs],
                out_specs=[jax.tree.map(by_block, types)],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("arbitrary", "arbitrary"), vmem_limit_bytes=vmem_limit
            ),
            name="jlogp_head",
        )
        is_token = jnp.ones(tiles, jnp.int32) if operands.is_token is None else operands.is_token
        return call(is_token.reshape(tiles, -1).min(axis=1), operands)[0]

    def _empty(self, rows: int, depth: int) -> Results:
        """The results of no columns."""
        lowest, zero = jnp.full((rows, LANES), jnp.finfo(jnp.float32).min), jnp.zeros((rows, LANES), jnp.float32)
        results = Results(Moments(lowest, zero, None if self.statistic.slopes[0] is None else zero), zero)
        if not self.with_jacobian:
            return results
        return results._replace(origin=lowest, jacobian=jnp.zeros((rows, depth), jnp.float32))

    def _step(self, has_no_padding: Any, operands: Operands, results: Results) -> None:
        """One point of the grid. The arguments are references, and the first has a flag for each tile."""
        tile, rows = pl.program_id(1), self.tiling.rows

        @pl.when(tile == 0)
        def _() -> None:
            _store(results, slice(None), self._empty(*operands.rows.hidden.shape))

        def sweep(operands: Operands) -> None:
            cleared = None
            if self.with_jacobian and operands.is_token is not None:
                # A NaN in a padding column would reach the Jacobian as 0 * NaN. One in a token's column still shows,
                # through that token's logit.
                wide = operands.matrix[...].astype(jnp.float32)
                cleared = jnp.where(jnp.abs(wide) < jnp.inf, wide, 0).astype(operands.matrix.dtype)
            # Strips of rows are independent, so the MXUs can multiply one while the vector unit sums another.
            height = equal_parts(rows, MXU)
            for start in range(0, rows, height):
                strip = slice(start, min(start + height, rows))
                loaded = operands._replace(rows=_load(operands.rows, strip), matrix=operands.matrix[...])
                _store(results, strip, self._absorb(_load(results, strip), loaded, cleared, tile))

        if operands.is_token is None:
            sweep(operands)
        else:
            unmasked = operands._replace(is_token=None)
            lax.cond(has_no_padding[tile] == 1, lambda: sweep(unmasked), lambda: sweep(operands))

    def _absorb(self, old: Results, strip: Operands, cleared: Array | None, tile: Array) -> Results:
        """Add one tile to the results of a strip of rows. `cleared` replaces the matrix in the Jacobian's matmul."""
        # bf16 products are exact at the default precision, and Mosaic takes any other for float32 operands alone.
        pair = Factors(strip.rows.hidden, strip.matrix, self.vocab, lax.Precision.DEFAULT)
        product, label_logit = pair.product(jnp.float32), old.label_logit
        logits, slopes = [], []
        for start in range(0, self.tiling.columns, LANES):
            lanes = slice(start, start + LANES)
            z, slope = self.formula(product[:, lanes], [ref[:, lanes] for ref in strip.vectors])
            z = z if strip.rows.inverse_temperature is None else z * strip.rows.inverse_temperature
            columns = tile * self.tiling.columns + start + lax.broadcasted_iota(jnp.int32, (1, LANES), 1)
            is_label = strip.rows.labels == columns
            label_logit = jnp.where(is_label, z, label_logit)
            logits.append(_unless_padding(strip, lanes, jnp.where(is_label, -jnp.inf, z), -jnp.inf))
            if self.with_jacobian:
                slopes.append(_unless_padding(strip, lanes, slope, 0))

        merged, exponentials = self._merge(old.moments, logits)
        if not self.with_jacobian:
            return Results(merged, label_logit)
        # The second matmul adds up all lanes, so their exponentials must first move to a common origin.
        origin = jnp.broadcast_to(merged.peak.max(axis=1, keepdims=True), merged.peak.shape)
        factor = jnp.exp(merged.peak - origin)
        d_product = jnp.concatenate([e * factor * slope for e, slope in zip(exponentials, slopes, strict=True)], axis=1)
        matrix = strip.matrix if cleared is None else cleared
        term = pair.dot(d_product.astype(matrix.dtype), matrix, -1, self.vocab, jnp.float32)
        return Results(merged, label_logit, origin, old.jacobian * jnp.exp(old.origin - origin)[:, :1] + term)

    def _merge(self, old: Moments, logits: list[Array]) -> tuple[Moments, list[Array]]:
        """Each lane's moments with some more `[R, LANES]` logits, and their exponentials about the lane's new peak."""
        peak = functools.reduce(jnp.maximum, logits, old.peak)
        shifted = [z - peak for z in logits]
        exponentials = list(map(jnp.exp, shifted))
        weighted = None
        if old.weighted is not None:
            weighted = functools.reduce(operator.add, map(moments.entropy_terms, shifted, exponentials))
        new = Moments(peak, functools.reduce(operator.add, exponentials), weighted)
        return moments.add([rescale_lanes(self.statistic, old, peak)], [new])[0], exponentials


def rescale_lanes(statistic: Statistic, old: Moments, peak: Array) -> Moments:
    """`moments.rescale` for arrays that are `[R, LANES]`."""
    return jax.vmap(lambda old, peak: moments.rescale(statistic, [old], [peak])[0])(old, peak)


def _unless_padding(strip: Operands, lanes: slice, x: Array, otherwise: float) -> Array:
    if strip.is_token is None:
        return x
    return jnp.where(jnp.broadcast_to(strip.is_token[:, lanes], x.shape) == 1, x, otherwise)


def _load(refs: Any, rows: slice) -> Any:
    return jax.tree.map(lambda ref: ref[rows, :], refs)


def _store(refs: Results, rows: slice, values: Results) -> None:
    for ref, x in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[rows, :] = x
