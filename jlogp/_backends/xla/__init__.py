"""The sweeps as plain JAX loops, which XLA compiles for any platform."""

import dataclasses
from typing import Self

from jax import Array

from jlogp._backends.xla import backward, forward, fused, plan, sparse
from jlogp._backends.xla.plan import Budget
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.spec import Jacobian, Spec, Summary


@dataclasses.dataclass(frozen=True)
class Xla:
    """A `Backend`. Unless it is given a budget, it takes that of the platform which it is lowered for."""

    budget: Budget = plan.CPU
    is_fixed: bool = False

    def check(self, spec: Spec, batch: Batch) -> None:
        pass

    def can_skip_backward(self, spec: Spec, zeros: Inputs, cotangents: Summary | None) -> bool:
        return True

    def function_rows(self, columns: int) -> int:
        return max(self.budget.function_block // columns, 8)

    def on(self, platform: str) -> Self:
        budget = {"cpu": plan.CPU, "cuda": plan.GPU}.get(platform, plan.TPU)
        return self if self.is_fixed else dataclasses.replace(self, budget=budget)

    def forward(self, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
        return forward.forward(self.budget, spec, batch, zeros)

    def backward(self, spec: Spec, batch: Batch, zeros: Inputs) -> Inputs:
        return backward.backward(self.budget, spec, batch, zeros)

    def fused(self, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
        return fused.fused(self.budget, spec, batch, zeros)

    def tangent(self, spec: Spec, batch: Batch) -> Summary:
        if spec.statistic is None:
            return Summary((), sparse.tangent(self.budget, spec, batch))
        return backward.tangent(self.budget, spec, batch)

    def gather(self, batch: Batch) -> Array:
        return sparse.gather(self.budget, batch)

    def gather_back(self, spec: Spec, batch: Batch, sums: Inputs) -> Inputs:
        return sparse.gather_back(self.budget, spec, batch, sums)
