"""The sweeps of `implementation="mosaic_gpu"`: which calls the kernel takes, and what it writes for each gradient.

In the forward pass the kernel writes each tile's moments, and XLA merges them. For a gradient it also writes a matrix:

- bf16 exponentials, for a gradient of log-probs that goes through the matmul alone. This is the usual case.
- The f32 product, for any other gradient of `token_loss`. XLA does the rest.
- The product's bf16 gradient, in a backward sweep.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._backends.formula import Formula
from jlogp._backends.hopper import epilogues, exponentials
from jlogp._backends.hopper.exponentials import Exponentials
from jlogp._backends.hopper.head import SUPPORTED, KernelHead
from jlogp._backends.hopper.kernel import SPAN, Tiling
from jlogp._backends.obstacles import kernel_obstacle
from jlogp._backends.xla import Xla, fused, plan
from jlogp._backends.xla.backward import walk_back
from jlogp._backends.xla.rows import live_blocks, map_rows, to_token_order
from jlogp._backends.xla.walk import split, zero_sums
from jlogp._base.shapes import round_up, where_rows
from jlogp._logits.heads import Factors, Head, combine, map_parts, parts
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.spec import Jacobian, Kept, Spec, Summary
from jlogp._sweep.tile import empty_summary, pull_back_factors, pull_back_matmul, with_loss


@dataclasses.dataclass(frozen=True)
class Hopper(Xla):
    """A `Backend`. Forward mode, and the gradients of anything but the matmul's operands, stay with XLA."""

    budget: plan.Budget = plan.GPU
    tiling: Tiling = Tiling()  # noqa: RUF009

    def check(self, spec: Spec, batch: Batch) -> None:
        if cause := _obstacle(spec, batch):
            raise ValueError(f'implementation="mosaic_gpu" cannot run this call: {cause}. Leave it out to use XLA.')

    def on(self, platform: str) -> Xla:
        if platform != "cuda" and not self.tiling.interpret:
            raise ValueError(
                f'implementation="mosaic_gpu" needs a Hopper GPU, but the program is lowered for {platform}'
            )
        return super().on("cuda")

    def can_keep_jacobian(self, spec: Spec, batch: Batch, wanted: Inputs) -> bool:
        return _is_through_matmul(batch, wanted)

    def kept(self, spec: Spec, batch: Batch, wanted: Inputs, loss: Summary | None) -> Kept | None:
        if not _is_through_matmul(batch, wanted) or (loss is not None and loss.moments[0].weighted is not None):
            return None
        rows, columns = round_up(batch.rows, self.tiling.rows), round_up(batch.columns, SPAN)
        room = self.scratch_bytes or 0
        if loss is not None and self.scratch_bytes is None:  # What `fused` would take.
            room = plan.summed_bytes(wanted) + self.budget.scratch // 2
        vector = jax.ShapeDtypeStruct((rows,), batch.dtype)
        matrix = jax.ShapeDtypeStruct((rows, columns), jnp.bfloat16)
        tiles = Exponentials(matrix, vector, None if batch.ids is None else vector)
        fits = rows * _row_bytes(batch, 2) + _copied_bytes(batch) <= room
        return Kept(jax.ShapeDtypeStruct((batch.rows,), bool), tiles, has_logits=False) if fits else None

    def forward(self, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
        def block(rows: Batch, carry: None) -> tuple[tuple[Summary, list[Array]], None]:
            height = rows.live.sum()
            if not zeros:
                return (epilogues.summarize(self.tiling, spec, rows, height).summary, []), carry
            summary, (matrix, factor, _) = exponentials.write(self.tiling, spec, rows, height)
            return (summary, [exponentials.times_head(self.tiling, rows, matrix, factor, height)]), carry

        (pair,), size = batch.heads[0].factors(), self._block_rows(batch, 2 if zeros else 0)
        blank = empty_summary(spec, batch, batch.rows), [jnp.zeros(pair.left.shape, batch.dtype) for _ in zeros]
        summary, d_left = map_rows(block, _for_kernel(batch), size, blank, None, compact=True)[0]
        return summary, {key: _pull_back(batch, zeros[key], x, None) for key, x in zip(zeros, d_left, strict=True)}

    def keep(self, spec: Spec, batch: Batch, zeros: Kept) -> tuple[Summary, Kept]:
        order = live_blocks(batch.live, len(zeros.tiles.matrix))
        rows = _for_kernel(batch).take_rows(order.rows[0])
        summary, tiles = exponentials.write(self.tiling, spec, rows, _height(batch.live))
        restore = functools.partial(to_token_order, batch.live, order.slot)
        return jax.tree.map(restore, summary, empty_summary(spec, batch, 1)), Kept(batch.live, tiles, has_logits=False)

    def backward(self, spec: Spec, batch: Batch, zeros: Inputs, kept: Kept | None) -> Inputs:
        if kept is not None:
            return self._from_exponentials(batch, zeros, kept)
        if not _is_through_matmul(batch, zeros):
            return super().backward(spec, batch, zeros, kept)

        def gradients(tile: Batch) -> Inputs:
            d_product = epilogues.product_gradient(self.tiling, spec, tile.replace(heads=(KernelHead.of(*tile.heads),)))
            (pair,) = tile.heads[0].factors()
            d_pair = pull_back_matmul(dataclasses.replace(pair, left=where_rows(tile.live, pair.left, 0)), d_product)
            return _pull_back(tile, zeros, d_pair.left, d_pair.right)

        tiles = plan.tiles(self.budget, batch, head_grad=True)
        return walk_back(lambda tile: gradients(tile.without_padding()), batch, zeros, tiles)

    def fused(self, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
        blank = empty_summary(spec, batch, batch.rows)
        cotangents = jax.eval_shape(spec.loss, blank, batch.tokens)  # type: ignore[arg-type]
        if cotangents.moments[0].weighted is not None or not _is_through_matmul(batch, zeros):
            return self._fused_from_products(spec, batch, zeros)

        def block(rows: Batch, total: Array) -> tuple[Any, Array]:
            # XLA's matmul adds to `total` in place. It reads every row, so every row is written.
            summary, tiles = exponentials.write(self.tiling, spec, rows, rows.rows)
            height, rows = rows.live.sum(), with_loss(spec, rows, summary)
            matrix, weights = exponentials.weigh(rows, tiles)
            d_left = where_rows(rows.live, exponentials.times_head(self.tiling, rows, matrix, weights, height), 0)
            d_right = pull_back_matmul(exponentials.weighted_left(rows, weights), matrix).right
            return (summary, d_left), total + d_right

        prepared = _for_kernel(batch)
        (pair,), size = zero_sums(prepared.heads[0].factors(), batch.dtype), self._block_rows(batch, 2, least_blocks=4)
        (summary, d_left), d_right = map_rows(block, prepared, size, (blank, pair.left), pair.right, compact=True)
        return summary, _pull_back(batch, zeros, d_left, d_right)

    def _fused_from_products(self, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
        def block(rows: Batch, sums: Inputs) -> tuple[Any, Inputs]:
            summary, product, _ = epilogues.summarize(self.tiling, spec, _for_kernel(rows), rows.rows, "product")
            d_own, sums = fused.add_gradients(
                spec, with_loss(spec, rows, summary), product[None, :, : batch.columns], zeros, sums
            )
            return (summary, d_own), sums

        (own, shared), size = split(zeros), self._block_rows(batch, 6, least_blocks=4)
        blank = empty_summary(spec, batch, batch.rows), own
        (summary, d_own), d_shared = map_rows(block, batch, size, blank, shared, compact=True)
        return summary, combine(d_own, d_shared)

    def _from_exponentials(self, batch: Batch, zeros: Inputs, kept: Kept) -> Inputs:
        order, height = live_blocks(kept.live, len(kept.tiles.matrix)), _height(kept.live)
        rows = _for_kernel(batch).take_rows(order.rows[0])
        matrix, weights = exponentials.weigh(rows, kept.tiles)
        d_left = exponentials.times_head(self.tiling, rows, matrix, weights, height)
        d_left = to_token_order(batch.live, order.slot, d_left, jnp.zeros_like(d_left[:1]))
        is_narrow = all(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(split(zeros)[1]))
        dtype = jnp.bfloat16 if is_narrow and not batch.heads[0].derives_matrix else batch.dtype
        d_right = exponentials.times_hidden(
            self.tiling, exponentials.weighted_left(rows, weights), matrix, height, dtype
        )
        return jax.tree.map(lambda x, like: x.astype(like.dtype), _pull_back(batch, zeros, d_left, d_right), zeros)

    def _block_rows(self, batch: Batch, logit_bytes: int, least_blocks: int = 1) -> int:
        """Equal blocks that fit the scratch memory. A large batch gets `least_blocks`, so that a mask skips some."""
        room = self.budget.scratch * 7 // 8 - _copied_bytes(batch)
        most = min(room // _row_bytes(batch, logit_bytes), max(batch.rows // least_blocks, self.budget.rows[1]))
        blocks = -(-batch.rows // max(most // self.tiling.rows * self.tiling.rows, self.tiling.rows))
        return round_up(-(-batch.rows // blocks), self.tiling.rows)


def _obstacle(spec: Spec, batch: Batch) -> str | None:
    """Why the kernel cannot run this sweep."""
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2 or later, and this is {jax.__version__}"
    if (device := jax.local_devices()[0]).platform == "gpu" and device.compute_capability != "9.0":
        return (
            "it needs a Hopper GPU such as an H100 or H200, whose compute capability is 9.0, "
            f"and this {device.device_kind} has {device.compute_capability}"
        )
    if cause := kernel_obstacle(spec, batch, SUPPORTED):
        return cause
    width = _pair(batch.heads[0]).left.shape[1]
    return f"D must be a multiple of {SPAN}, but is {width}" if width % SPAN else None


def _is_through_matmul(batch: Batch, wanted: Inputs) -> bool:
    """Whether the wanted gradients are those of the matmul's operands alone, and so need only its product's."""
    (head,), (own,) = batch.heads, wanted.heads
    if wanted.temperature is not None or Formula(head).reads(head, own):
        return False
    return all(role.tokens or x.size == _pair(head).right.size for x, role in parts(own))


def _pull_back(batch: Batch, like: Inputs, d_left: Array, d_right: Array | None) -> Inputs:
    """From the gradients of the matmul's operands to those of the head's parts, typed as `like`."""
    (head,), pair = batch.without_padding().heads, _pair(batch.heads[0])
    d_right = jnp.zeros(pair.right.shape) if d_right is None else d_right[tuple(map(slice, pair.right.shape))]
    d_pair = Factors(d_left, d_right.astype(batch.dtype), pair.vocab, pair.precision)
    grads = pull_back_factors(head, like.heads[0], [d_pair], batch.dtype)
    grads = map_parts(lambda x, role: where_rows(batch.live, x, 0) if role.tokens else x, grads)
    return Inputs((grads,), None)


def _for_kernel(batch: Batch) -> Batch:
    return epilogues.aligned(batch.replace(heads=(KernelHead.of(*batch.heads),)))


def _pair(head: Head) -> Factors:
    """The types of the matmul's operands."""
    return jax.eval_shape(lambda head: head.factors()[0], head)


def _height(live: Array) -> Array:
    """With no live row one is still computed, so that the matmuls never read memory that was not written."""
    return jnp.maximum(live.sum(), 1)


def _row_bytes(batch: Batch, logit_bytes: int) -> int:
    """Scratch memory for one row: its part of a matrix, its tiles' moments twice over, and its hidden state."""
    return batch.columns * logit_bytes + batch.columns // 8 + 2 * _pair(batch.heads[0]).left.shape[1]


def _copied_bytes(batch: Batch) -> int:
    is_copied = batch.heads[0].derives_matrix or batch.columns % SPAN
    return 2 * _pair(batch.heads[0]).right.size if is_copied else 0
