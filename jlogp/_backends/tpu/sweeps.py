"""The back end of `implementation="mosaic_tpu"`: which calls it takes, and the rows' way into and out of the kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jlogp._backends.formula import Formula
from jlogp._backends.obstacles import kernel_obstacle
from jlogp._backends.tpu import tiling
from jlogp._backends.tpu.kernel import Kernel, Operands, Results, Rows, rescale_lanes
from jlogp._backends.tpu.tiling import LANES
from jlogp._backends.xla import Xla
from jlogp._backends.xla.rows import live_blocks
from jlogp._base.shapes import where_rows
from jlogp._logits.heads import Head, combine
from jlogp._sweep.batch import Batch, Inputs, gather_rows
from jlogp._sweep.moments import Moments, Statistic, scale_rows
from jlogp._sweep.spec import Jacobian, Spec, Summary
from jlogp._sweep.tile import empty_summary

# The operations that Mosaic lowers for float32 vectors on every supported version of JAX.
SUPPORTED = frozenset(
    """abs add add_any and clamp convert_element_type div eq exp ge gt integer_pow le logistic lt max min mul ne neg not
    one_minus_square or select_n square stop_gradient sub tanh""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class MosaicTpu(Xla):
    """A `Backend` whose forward sweep is a kernel. Backward sweeps, fused losses and forward mode stay with XLA."""

    vmem_bytes: int = 0  # One core's VMEM. `on` reads it from the chip that the program is lowered for.
    pallas_call: Callable[..., Any] = pl.pallas_call  # The tests put the interpreter here.

    def check(self, spec: Spec, batch: Batch) -> None:
        if cause := kernel_obstacle(spec, batch, SUPPORTED):
            _refuse(cause)
        if batch.heads[0].derives_matrix:
            _refuse("the head's matrix is cast or dequantised before the matmul, which would copy it")
        if any(source.axis == 0 for source in Formula(batch.heads[0]).sources):
            _refuse("the head uses an array with token axes after its matmul; pass a divisor as temperature=")

    def can_keep_jacobian(self, spec: Spec, batch: Batch, wanted: Inputs) -> bool:
        """The kernel's Jacobian is by the hidden states alone."""
        return wanted.temperature is None

    def kept(self, spec: Spec, batch: Batch, wanted: Inputs, loss: Summary | None) -> None:
        """The kernel writes no tiles."""

    def on(self, platform: str) -> Self:
        if platform != "tpu":
            _refuse(f"it needs a TPU, but the program is lowered for {platform}")
        vmem_bytes = pltpu.get_tpu_info().vmem_capacity_bytes
        return dataclasses.replace(self, budget=super().on(platform).budget, vmem_bytes=vmem_bytes)

    def forward(self, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
        (head,), temperature = batch.heads, batch.tokens.temperature
        inverse = None if temperature is None else 1 / temperature
        results = self._sweep(spec.statistic, batch, inverse, with_jacobian=bool(zeros))
        label_logit = None if batch.ids is None else results.label_logit.sum(axis=1, keepdims=True)
        summary = Summary((_merge_lanes(spec.statistic, results.moments),), label_logit)

        def hidden_of(own: Head) -> Array:
            return combine(own, head).factors(batch.dtype)[0].left.astype(batch.dtype)

        def pull_back(like: Inputs) -> Inputs:
            d_hidden = results.jacobian if inverse is None else scale_rows(inverse, results.jacobian)
            return Inputs(jax.vjp(hidden_of, like.heads[0])[1](d_hidden), None)

        jacobian = {partial: pull_back(like) for partial, like in zeros.items()}
        blank = empty_summary(spec, batch, batch.rows), zeros
        return jax.tree.map(lambda x, otherwise: where_rows(batch.live, x, otherwise), (summary, jacobian), blank)

    def _sweep(
        self, statistic: Statistic, batch: Batch, inverse_temperature: Array | None, *, with_jacobian: bool
    ) -> Results:
        """The kernel's results in token order. Those of ignored tokens hold anything."""
        (pair,), formula = batch.heads[0].factors(), Formula(batch.heads[0])
        vectors = [jnp.broadcast_to(x, (1, batch.columns)) for x in formula.vectors(batch.heads[0])]
        depth = pair.left.shape[1]
        # The tiles get half of VMEM. The compiler may take another quarter, for spills and whatever is not counted.
        budget, limit = self.vmem_bytes // 2, self.vmem_bytes * 3 // 4
        footprint = tiling.Footprint(depth, len(vectors) + 1, with_jacobian)
        if (tile := tiling.choose(budget, footprint, batch.rows, batch.columns)) is None:
            _refuse(f"at a hidden size of {depth}, even its smallest tile needs more than {budget >> 20} MiB of VMEM")
        blocks = live_blocks(batch.live, tile.rows)
        labels = jnp.full(batch.rows, -1, jnp.int32) if batch.ids is None else batch.ids[:, 0]
        # Repeated over the lanes first, a token's numbers move as whole rows, which a TPU gathers fastest.
        lane_wide = jax.tree.map(
            lambda x: lax.broadcast_in_dim(x, (batch.rows, LANES), (0,)), (labels, inverse_temperature)
        )
        rows = jax.tree.map(lambda x: gather_rows(blocks.rows.ravel(), x), Rows(pair.left, *lane_wide))
        operands = Operands(rows, pair.right, _is_token(batch, tile.columns), vectors)
        kernel = Kernel(statistic, formula, pair.vocab, with_jacobian, tile)
        results = kernel.launch(self.pallas_call, operands, jnp.maximum(blocks.filled, 1), limit)
        return jax.tree.map(lambda x: gather_rows(blocks.slot, x), results)


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f'implementation="mosaic_tpu" cannot run this call: {cause}. Leave it out to use XLA.')


def _is_token(batch: Batch, width: int) -> Array | None:
    """`Operands.is_token` for tiles of this width."""
    extra = -batch.columns % width
    if batch.padding is None and not extra:
        return None
    is_token = jnp.ones(batch.columns, bool) if batch.padding is None else batch.padding.is_token
    return jnp.pad(is_token.astype(jnp.int32), (0, extra))[None]


def _merge_lanes(statistic: Statistic, lanes: Moments) -> Moments:
    peak = lanes.peak.max(axis=1)
    rescaled = rescale_lanes(statistic, lanes, jnp.broadcast_to(peak[:, None], lanes.peak.shape))
    return Moments(peak, *jax.tree.map(lambda x: x.sum(axis=1), rescaled[1:]))
