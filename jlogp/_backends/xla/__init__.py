"""The sweeps as plain JAX loops, which XLA compiles for any platform."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.xla import backward, forward, fused, kept_tiles, plan, sparse
from jlogp._backends.xla.plan import Budget
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.moments import Statistic
from jlogp._sweep.spec import Jacobian, Kept, Spec, Summary


@dataclasses.dataclass(frozen=True)
class Xla:
    """A `Backend`. Unless it is given a budget, it takes that of the platform which it is lowered for."""

    budget: Budget = plan.CPU
    is_fixed: bool = False
    scratch_bytes: int | None = None  # The caller's option of that name.

    def check(self, spec: Spec, batch: Batch) -> None:
        pass

    def can_keep_jacobian(self, spec: Spec, batch: Batch, wanted: Inputs) -> bool:
        return True

    def can_fuse(self, wanted: Inputs) -> bool:
        return self.scratch_bytes is None or self._has_room(plan.summed_bytes(wanted))

    def kept(self, spec: Spec, batch: Batch, wanted: Inputs, loss: Summary | None) -> Kept | None:
        # They are kept only on request, since each step of a `scan` under `grad` would hold its own.
        if self.scratch_bytes is None or (loss is not None and spec.one_total and self.can_fuse(wanted)):
            return None
        tiles = jax.ShapeDtypeStruct((plan.most_slots(batch.rows), batch.columns), batch.dtype)
        fits = self._has_room(tiles.size * tiles.dtype.itemsize)
        return Kept(jax.ShapeDtypeStruct((batch.rows,), bool), tiles, has_logits=True) if fits else None

    def function_rows(self, columns: int) -> int:
        return max(self.budget.within(self.scratch_bytes).function_block // columns, 8)

    def on(self, platform: str) -> "Xla":
        budget = self.budget if self.is_fixed else plan.for_platform(platform)
        return dataclasses.replace(self, budget=budget.within(self.scratch_bytes))

    def forward(self, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
        return forward.forward(self.budget, spec, batch, zeros)

    def keep(self, spec: Spec, batch: Batch, zeros: Kept) -> tuple[Summary, Kept]:
        return kept_tiles.keep(self.budget, spec, batch, zeros)

    def backward(self, spec: Spec, batch: Batch, zeros: Inputs, kept: Kept | None) -> Inputs:
        if kept is not None:
            return kept_tiles.backward(self.budget, spec, batch, zeros, kept)
        return backward.backward(self.budget, spec, batch, zeros)

    def fused(self, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
        budget = self.budget
        if self.scratch_bytes is not None:
            room = self.scratch_bytes - plan.summed_bytes(zeros)
            budget = budget._replace(kept_block=min(budget.kept_block, room // 8))
        return fused.fused(budget, spec, batch, zeros)

    def tangent(self, spec: Spec, batch: Batch) -> Summary:
        if spec.statistic is None:
            return Summary((), sparse.tangent(self.budget, spec, batch))
        return backward.tangent(self.budget, spec, batch)

    def gather(self, spec: Spec, batch: Batch) -> Array:
        if not self.budget.is_cached and _has_rounded_matmul(spec, batch):
            return self.forward(spec.replace(statistic=Statistic()), batch, {})[0].picked
        return sparse.gather(self.budget, batch)

    def gather_back(self, spec: Spec, batch: Batch, sums: Inputs) -> Inputs:
        return sparse.gather_back(self.budget, spec, batch, sums)

    def _has_room(self, size: int) -> bool:
        """Whether the caller's limit leaves so many bytes beside the tiles, which use most of their own budget."""
        limit = self.scratch_bytes or 0
        return size <= limit - min(limit, self.budget.scratch) * 15 // 16


def _has_rounded_matmul(spec: Spec, batch: Batch) -> bool:
    """Whether an accelerator rounds a matmul's f32 operands, to TF32 or bf16.

    It does not round them for a product of one row with a few columns. A sampler's logits came from the matmul, so to
    replay its support that way would give ratios that start off 1.
    """
    pairs = [pair for head in batch.heads for pair in head.factors()]
    precisions = {pair.precision or spec.precision for pair in pairs if jnp.result_type(pair.left, pair.right) == "f4"}
    return bool(precisions - {"highest", "float32", (lax.Precision.HIGHEST,) * 2})
