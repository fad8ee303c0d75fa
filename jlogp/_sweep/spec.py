"""What describes a call: one static `Spec`, one pytree of per-token arrays, and what a back end must provide."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from jax import Array

from jlogp._base.axes import Axes
from jlogp._logits.layout import VocabLayout
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.moments import Moments


class Summary(NamedTuple):
    """What a sweep reduces each row to. The same tuple holds its tangents and cotangents, with None for a zero."""

    moments: tuple[Moments, ...]  # One for each head. The first leaves out the picked columns.
    picked: Any = None  # [N, K] final logits of the first head; 0 for a negative id
    ids: Any = None  # [N, K] the columns that `Spec.choose` chose


class Partial(NamedTuple):
    """Names the derivative of the sum `field` of distribution `of`, through the logits of the head `through`."""

    through: int
    of: int
    field: str


Jacobian = dict[Partial, Inputs]  # Each row's derivatives by that row's own inputs.


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything about a call that is known when it is traced."""

    backend: "Backend"
    vocab_size: int | VocabLayout
    vocab_axes: Axes
    vocab_grad: str | None
    precision: Any  # The caller's `jax.default_matmul_precision`, since sweeps are traced later.
    # `compute(sweeper, *settings)` gives the call's results, with a single token axis.
    compute: Any = None
    settings: tuple[Hashable, ...] = ()

    # The rest is set for each sweep of the call.
    # The `Statistic` to sum over each row. With None, only the picked columns are computed.
    statistic: Any = None
    # `choose(logits, extras)` gives the columns to pick, from whole rows.
    choose: Callable[[Array, Any], Array] | None = None
    # `loss(summary, tokens)` gives the cotangents of a summary under a loss that treats each row alone.
    loss: Callable[[Summary, Any], Summary] | None = None
    # Whether all rows' losses go into one total. It is false once `vmap` has made them those of several examples.
    one_total: bool = True

    @property
    def token_count(self) -> int:
        return self.vocab_size.size if isinstance(self.vocab_size, VocabLayout) else self.vocab_size

    def replace(self, **changes: Any) -> "Spec":
        return dataclasses.replace(self, **changes)


class Backend(Protocol):
    """The loops and kernels of the sweeps. A back end is hashable, and is never differentiated or mapped.

    Results for rows that are not live are those of no columns, and their gradients are zero. `zeros` has the structure,
    shapes and dtypes of the gradients that are wanted.
    """

    def check(self, spec: Spec, batch: Batch) -> None:
        """Raise `ValueError` unless it can run the sweep."""

    def can_skip_backward(self, spec: Spec, zeros: Inputs, cotangents: Summary | None) -> bool:
        """Whether it can give these gradients by `forward` or, with a loss that has these `cotangents`, by `fused`."""

    def function_rows(self, columns: int) -> int:
        """How many rows of a head function's logits one device may hold at a time."""

    def on(self, platform: str) -> "Backend":
        """Itself, with the tile sizes for the platform that the program is lowered for."""

    def forward(self, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
        """Each row's summary, and the derivatives of its sums."""

    def backward(self, spec: Spec, batch: Batch, zeros: Inputs) -> Inputs:
        """The gradients for `batch.cotangents`, from tiles that are made again."""

    def fused(self, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
        """The summary and the gradients of `spec.loss`, from tiles that are made once."""

    def tangent(self, spec: Spec, batch: Batch) -> Summary:
        """The summary's tangent for `batch.tangents`. `batch.cotangents` holds its peaks, and zeros."""

    def gather(self, batch: Batch) -> Array:
        """The picked logits, at the cost of their columns alone."""

    def gather_back(self, spec: Spec, batch: Batch, sums: Inputs) -> Inputs:
        """`sums` plus the gradients of the picked logits, at the cost of their columns alone."""
