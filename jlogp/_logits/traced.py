"""A head whose formula was found in a traced function."""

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
    """The steps that give a matmul's operands. The rest is as in `Factors`."""

    left: int
    right: int
    vocab: int
    precision: Any


@dataclasses.dataclass(frozen=True)
class Formula:
    """The inputs of the steps are the parts and, numbered from -1 down, the matmuls' results."""

    steps: Steps
    matmuls: tuple[MatmulSteps, ...]
    roles: tuple[Role, ...]
    result: Any  # The dtype of the function's own logits.
    derives_matrix: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced(Head):
    arrays: tuple[Any, ...]
    formula: Formula = dataclasses.field(metadata=STATIC)
    # The mesh axes that split the matrix along the hidden size, as the model shows them. They affect speed alone.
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
