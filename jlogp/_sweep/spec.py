"""What describes a call: one static `Spec`, one pytree of per-token arrays, and what a back end must provide."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from jlogp._base.axes import Axes
from jlogp._logits.heads import STATIC, Role
from jlogp._logits.layout import VocabLayout
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.moments import Moments


class Summary(NamedTuple):
    """What a sweep reduces each row to. The same tuple holds its tangents and cotangents, with None for a zero."""

    moments: tuple[Moments, ...]  # One for each head. The first leaves out the picked columns.
    picked: Any = None  # [N, K] final logits of the first head; 0 for a negative id
    choice: Any = None  # What `Spec.chooser` chose.


class Choice(NamedTuple):
    """What a chooser makes of whole rows."""

    columns: Any  # [N, K] to pick; negative for none
    cutoff: Any = None  # A `Cutoff`, past which tokens are banned from the sums.
    notes: Any = None  # Any other per-row arrays, which are passed on.


class Chooser(Protocol):
    """Chooses the columns to pick, from whole rows of logits. It must be hashable."""

    @property
    def copies(self) -> int:
        """A block of rows is this many times smaller than usual, to leave room for its own arrays."""

    def __call__(self, logits: Array, tile: Batch) -> Choice: ...

    def blank(self, rows: int, dtype: Any) -> Choice:
        """Zeros of the types that it returns."""


class Partial(NamedTuple):
    """Names the derivative of the sum `field` of distribution `of`, through the logits of the head `through`."""

    through: int
    of: int
    field: str


Jacobian = dict[Partial, Inputs]  # Each row's derivatives by that row's own inputs.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kept:
    """Tiles that the forward pass keeps, so that the backward pass does not multiply them again."""

    live: Any  # [N] the rows that the tiles hold, moved to the front in this order.
    tiles: Any
    # Whether they are the matmul's own results, which serve any gradient. Exponentials do not serve the entropy's.
    has_logits: bool = dataclasses.field(metadata=STATIC)

    def roles(self) -> "Kept":
        """They are not in token order, so `vmap` must not take them for arrays of rows."""
        return jax.tree.map(lambda _: Role(False, 0), self)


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
    mapped_axes: Axes = ()  # The mesh axes that split a dimension which `vmap` maps.

    # The rest is set for each sweep of the call.
    # The `Statistic` to sum over each row. With None, only the picked columns are computed.
    statistic: Any = None
    chooser: Chooser | None = None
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

    def can_keep_jacobian(self, spec: Spec, batch: Batch, wanted: Inputs) -> bool:
        """Whether `forward` can give each row's derivatives by these inputs."""

    def can_fuse(self, wanted: Inputs) -> bool:
        """Whether `fused` has room to sum these gradients in f32."""

    def kept(self, spec: Spec, batch: Batch, wanted: Inputs, loss: Summary | None) -> Kept | None:
        """The types of what `keep` would give for these gradients, or None if there is no room or no gain.

        `loss` has the types of the cotangents, if `spec.loss` tells them.
        """

    def function_rows(self, columns: int) -> int:
        """How many rows of a head function's logits one device may hold at a time."""

    def on(self, platform: str) -> "Backend":
        """Itself, with the tile sizes for the platform that the program is lowered for."""

    def forward(self, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
        """Each row's summary, and the derivatives of its sums."""

    def keep(self, spec: Spec, batch: Batch, zeros: Kept) -> tuple[Summary, Kept]:
        """Each row's summary, and the tiles that it came from."""

    def backward(self, spec: Spec, batch: Batch, zeros: Inputs, kept: Kept | None) -> Inputs:
        """The gradients for `batch.cotangents`, from tiles that were kept or are made again."""

    def fused(self, spec: Spec, batch: Batch, zeros: Inputs) -> tuple[Summary, Inputs]:
        """The summary and the gradients of `spec.loss`, from tiles that are made once."""

    def tangent(self, spec: Spec, batch: Batch) -> Summary:
        """The summary's tangent for `batch.tangents`. `batch.cotangents` holds its peaks, and zeros."""

    def gather(self, spec: Spec, batch: Batch) -> Array:
        """The picked logits, at the cost of their columns alone."""

    def gather_back(self, spec: Spec, batch: Batch, sums: Inputs) -> Inputs:
        """`sums` plus the gradients of the picked logits, at the cost of their columns alone."""
