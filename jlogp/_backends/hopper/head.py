"""A head as the kernel takes it: one bf16 matmul, and the vectors of the formula that follows it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.formula import Formula
from jlogp._logits.heads import STATIC, Factors, Head, Matmul, Role

SUPPORTED = frozenset(
    {"add", "add_any", "convert_element_type", "div", "mul", "neg", "one_minus_square", "sub", "tanh"}
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelHead(Head):
    """Its operands and vectors are computed already, so to cut it into blocks of rows repeats no work."""

    matmul: Matmul
    # For each source of the formula, one of these two holds a vector and the other None. A scalar goes with the rows.
    row_vectors: list[Any]
    column_vectors: list[Any]
    formula: Formula = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, head: Head) -> "KernelHead":
        (pair,), formula = head.factors(), Formula(head)
        vectors = [(source.axis, x) for source, x in zip(formula.sources, formula.vectors(head), strict=True)]
        rows = [None if axis else jnp.broadcast_to(x, len(pair.left)) for axis, x in vectors]
        columns = [x if axis else None for axis, x in vectors]
        return cls(Matmul(pair.left, pair.right, pair.vocab), rows, columns, formula)

    def roles(self) -> Any:
        rows, columns = [Role(True, 0)] * len(self.row_vectors), [Role(False, 1, -1)] * len(self.column_vectors)
        return KernelHead(self.matmul.roles(), rows, columns, self.formula)

    def factors(self, wide: Any = None) -> list[Factors]:
        return self.matmul.factors(wide)

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        return self.logits_and_slope(products[0], jnp.tanh)[0]

    def logits_and_slope(self, product: Array, tanh: Callable[[Array], Array]) -> tuple[Array, Array]:
        vectors = [
            lax.broadcast_in_dim(column if row is None else row, product.shape, (int(row is None),))
            for row, column in zip(self.row_vectors, self.column_vectors, strict=True)
        ]
        # A divisor is nearly always a scalar or a vector, so its inverse saves a division for each logit.
        return self.formula(product, vectors, {"tanh": tanh, "div": lambda x, y: x * (1 / y)})
