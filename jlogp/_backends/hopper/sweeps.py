"""The sweeps of `implementation="mosaic_gpu"`: the same maths on tiles that a Hopper kernel holds in registers.

Forward, the kernel writes each tile's moments, and XLA merges them. For a gradient it also writes bf16 tiles to a
bounded workspace, which XLA multiplies: exponentials in the forward sweep, cotangents in the backward one.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.hopper import epilogues
from jlogp._backends.hopper.kernel import SPAN, Tiling
from jlogp._backends.xla import Xla, plan
from jlogp._backends.xla.backward import walk_back
from jlogp._backends.xla.rows import map_rows
from jlogp._backends.xla.walk import fold_columns, split
from jlogp._base.shapes import where_rows
from jlogp._logits.heads import Adjusted, Matmul, combine, map_parts
from jlogp._sweep import picks
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.moments import scale_rows
from jlogp._sweep.spec import Jacobian, Spec, Summary
from jlogp._sweep.tile import empty_summary, final_logits, multiply, pull_back, with_loss

# How far a row's peak may be from the origin of its exponentials. bf16 and f32 both reach about e^88, and the rest
# is room for the sum over the vocabulary at one end, and for small terms at the other.
REACH = 50


@dataclasses.dataclass(frozen=True)
class Hopper(Xla):
    """A `Backend`. Forward mode and the gradient of gathered columns stay with XLA."""

    # Tiles in device memory are bf16. A whole block of rows takes 512 MiB at most.
    budget: plan.Budget = plan.GPU._replace(rows=(512, 2048), tile=2**26, gradient_rows=None, wide_block=2**28)  # noqa: RUF009
    tiling: Tiling = Tiling()  # noqa: RUF009

    def check(self, spec: Spec, batch: Batch) -> None:
        head = batch.heads[0]
        if jax.__version_info__ < (0, 11, 2):
            cause = f"it needs jax 0.11.2 or later, and this is {jax.__version__}"
        elif len(batch.heads) > 1:
            cause = "it takes one distribution, and a divergence has two"
        elif spec.statistic is None or spec.chooser is not None or batch.ids is None or batch.ids.shape[1] != 1:
            cause = "it scores one given token for each row, as in token_logprobs, token_stats and token_loss"
        elif not isinstance(head, Adjusted) or not isinstance(head.base, Matmul):
            cause = "it takes lazy_logits with a kernel or an embedding, not an array or a head_fn"
        elif head.update is not None or head.scale is not None:
            cause = "it takes no LoRA weights and no scale"
        elif batch.bans is not None:
            cause = "it does not take allowed="
        elif batch.dtype != jnp.float32:
            cause = f"it computes in float32, and an input is {batch.dtype}"
        elif (dtypes := {str(x.dtype) for x in jax.tree.leaves(head.base)}) != {"bfloat16"}:
            cause = f"the hidden states and the head must be bfloat16, but are {' and '.join(sorted(dtypes))}"
        elif (width := head.base.hidden.shape[1]) % SPAN or not width:
            cause = f"D must be a positive multiple of {SPAN}, but is {width}"
        else:
            return
        raise ValueError(f'implementation="mosaic_gpu" cannot run this call: {cause}. Leave it out to use XLA.')

    def can_skip_backward(self, spec: Spec, zeros: Inputs, cotangents: Summary | None) -> bool:
        """The kernel writes exponentials alone. The entropy's gradient and the temperature's need the logits too."""
        return zeros.temperature is None and (cotangents is None or cotangents.moments[0].weighted is None)

    def on(self, platform: str) -> Self:
        if platform != "cuda" and not self.tiling.interpret:
            raise ValueError(
                f'implementation="mosaic_gpu" needs a Hopper GPU, but the program is lowered for {platform}'
            )
        return self

    def forward(self, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
        def block(rows: Batch, carry: None) -> tuple[tuple[Summary, Jacobian], None]:
            if not zeros:
                return (epilogues.summarize(self.tiling, spec, rows)[0], {}), carry
            summary, exponentials, factor = self._exponentials(spec, rows, with_pick=False)
            unscaled = {partial: self._pull_back(rows, exponentials, like) for partial, like in zeros.items()}
            return (summary, jax.tree.map(lambda x: scale_rows(factor / _temperature(rows), x), unscaled)), carry

        blank, rows = (empty_summary(spec, batch, batch.rows), zeros), self._rows(batch, emits=bool(zeros))
        return map_rows(block, epilogues.aligned(batch), rows, blank, None, compact=True)[0]

    def backward(self, spec: Spec, batch: Batch, zeros: Inputs) -> Inputs:
        def gradients(tile: Batch) -> Inputs:
            d_product, d_temperature = epilogues.product_gradient(
                self.tiling, spec, tile, zeros.temperature is not None
            )
            return _through_matmul(tile, d_product, zeros)._replace(temperature=d_temperature)

        return walk_back(gradients, batch, zeros, plan.tiles(self.budget, batch, head_grad=True))

    def fused(self, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
        def block(rows: Batch, sums: Inputs) -> tuple[Any, Inputs]:
            summary, exponentials, factor = self._exponentials(spec, rows, with_pick=True)
            rows = with_loss(spec, rows, summary)
            d_total, d_picked = rows.cotangents.moments[0].total * factor, rows.cotangents.picked
            weights = jnp.where(picks.hits(exponentials, rows.ids), d_picked, d_total[:, None])
            d_product = jnp.where(rows.live[:, None], scale_rows(1 / _temperature(rows), weights) * exponentials, 0)
            d_own, d_shared = split(self._pull_back(rows, d_product.astype(jnp.bfloat16), zeros))
            return (summary, d_own), jax.tree.map(_add_front, sums, d_shared)

        (own, shared), rows = split(zeros), self._rows(batch, emits=True)
        blank = empty_summary(spec, batch, batch.rows), own
        (summary, d_own), d_shared = map_rows(block, epilogues.aligned(batch), rows, blank, shared, compact=True)
        return summary, combine(d_own, d_shared)

    def _rows(self, batch: Batch, *, emits: bool) -> int:
        """Rows for one launch. The kernel skips ignored ones itself, but a matmul of what it `emits` cannot."""
        (least, most), fit = self.budget.rows, self.budget.wide_block // batch.columns
        rows = max(min(max(batch.rows // 4, least), most, fit), least // 2) if emits else max(8 * fit, least)
        return 1 << (rows.bit_length() - 1)

    def _exponentials(self, spec: Spec, rows: Batch, *, with_pick: bool) -> tuple[Summary, Array, Array]:
        """The summary, `epilogues.summarize`'s exponentials, and the factor that moves each row of them to its peak.

        A matmul needs one origin for a whole row before the peak is known. bf16 is as precise at any magnitude, so a
        rough one serves, taken from the first columns. Only if a peak is out of its reach does the kernel run again.
        """

        def attempt(state: tuple) -> tuple:
            origin = state[1]
            summary, exponentials = epilogues.summarize(self.tiling, spec, rows, origin, with_pick=with_pick)
            peak, total, _ = summary.moments[0]
            far = rows.live & (total > 0) & (jnp.abs(peak - origin) > REACH)
            return far.any(), jnp.where(far, peak, origin), summary, exponentials

        sample, _ = rows.window(0, SPAN)
        # As the peak does, it leaves out the pick.
        guess = picks.ban(final_logits(sample, multiply(sample))[0], rows.ids).max(axis=1)
        origin = jnp.where(jnp.isfinite(guess), guess, 0) + REACH / 2
        first = True, origin, empty_summary(spec, rows, rows.rows), lax.empty((rows.rows, rows.columns), jnp.bfloat16)
        _, origin, summary, exponentials = lax.while_loop(lambda state: state[0], attempt, first)
        peak, total, _ = summary.moments[0]
        return summary, exponentials, jnp.where(total == 0, 0, jnp.exp(origin - peak))

    def _pull_back(self, rows: Batch, d_product: Array, like: Inputs) -> Inputs:
        """With the head in place. Only if its padding may have spoilt the result is it cleared, a window at a time."""
        own, shared = split(_through_matmul(rows, d_product, like))
        if rows.padding is None or not (d_hidden := jax.tree.leaves(own)):
            return combine(own, shared)

        def add(window: Batch, start: Array | int, sums: Inputs) -> Inputs:
            part = lax.dynamic_slice_in_dim(d_product, start, window.columns, 1)
            part = jnp.where(window.padding.is_token[None], part, 0)  # type: ignore[union-attr]
            return jax.tree.map(jnp.add, sums, _through_matmul(window, part, own))

        def again(own: Inputs) -> Inputs:
            width = max(self.budget.gradient_window // d_hidden[0].shape[1], 1)
            return fold_columns(add, rows, width, jax.tree.map(jnp.zeros_like, own))

        finite = jnp.all(jnp.isfinite(d_hidden[0]) | ~rows.live[:, None])
        return combine(lax.cond(finite, lambda own: own, again, own), shared)


def _through_matmul(tile: Batch, d_product: Array, like: Inputs) -> Inputs:
    """The gradients of the hidden states, the matrix and the bias. The kernel has gone back through all the rest."""
    (head,), (wanted,) = tile.heads, like.heads
    # The kernel has cleared the rows of `d_product` that matter, and to do so again would copy it.
    head = map_parts(lambda x, role: where_rows(tile.live, x, 0) if role.tokens else x, head.replace(softcap=None))
    bare = tile.replace(heads=(head,), padding=None).with_tokens(temperature=None)
    inputs = Inputs((wanted.replace(softcap=None),), None)
    (grads,), _ = pull_back(bare, multiply(bare), [d_product.astype(tile.dtype)], inputs, None)
    return Inputs((grads.replace(softcap=wanted.softcap),), None)


def _add_front(total: Array, x: Array) -> Array:
    """Without the columns that `epilogues.aligned` added."""
    return total + lax.slice(x, (0,) * x.ndim, total.shape)


def _temperature(batch: Batch) -> Array:
    return jnp.ones(batch.rows, batch.dtype) if batch.tokens.temperature is None else batch.tokens.temperature
