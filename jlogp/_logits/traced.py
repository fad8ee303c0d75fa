"""A head whose formula was taken from a traced function, by `defer` or from a `head_fn`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._base.axes import Axes
from jlogp._base.shapes import result_dtype
from jlogp._base.steps import Steps
from jlogp._logits.heads import STATIC, Factors, Head, Role, as_operand


class MatmulSteps(NamedTuple):
    """One matmul of a formula. `left` and `right` index the steps of its operands; see `Factors` for the rest."""

    left: int
    right: int
    vocab: int
    precision: Any


@dataclasses.dataclass(frozen=True)
class Formula:
    """The static description of a traced head: how to compute a tile of logits from the head's arrays.

    The steps' inputs 0, 1, ... are those arrays, and their inputs -1, -2, ... are the results of the matmuls.
    """

    steps: Steps
    matmuls: tuple[MatmulSteps, ...]
    roles: tuple[Role, ...]
    result: Any  # The dtype of the function's own logits.
    derives_matrix: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced(Head):
    """A head that consists of the `arrays` that a function's logits depend on, and the `formula` that combines them."""

    arrays: tuple[Any, ...]
    formula: Formula = dataclasses.field(metadata=STATIC)
    # The mesh axes over which the model splits the matrix's hidden dimension. They affect speed, and never a result.
    depth_axes: Axes = dataclasses.field(default=(), metadata=STATIC)

    def roles(self) -> Any:
        return self.replace(arrays=self.formula.roles)

    def factors(self, wide: Any = None) -> list[Factors]:
        pairs = []
        for left, right, vocab, precision in self.formula.matmuls:
            x, matrix = map(as_operand, Steps(self.formula.steps.steps, (left, right))(self.arrays, wide))
            shape = (x.shape[1], self.columns) if vocab == -1 else (self.columns, x.shape[1])
            pairs.append(Factors(x, jnp.broadcast_to(matrix, shape), vocab, precision))
        return pairs

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        (z,) = self.formula.steps([*self.arrays, *reversed(products[: len(self.formula.matmuls)])], dtype)
        return jnp.broadcast_to(z, self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return result_dtype(jax.ShapeDtypeStruct((), self.formula.result))

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def derives_matrix(self) -> bool:
        return self.formula.derives_matrix
