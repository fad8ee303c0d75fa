"""The steps that stand for a matmul in a tile's formula."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._base.shapes import is_float
from jlogp._base.steps import Steps
from jlogp._logits.heads import Factors, as_operand


@dataclasses.dataclass(frozen=True)
class AsMatrix:
    """Reshapes a tile's `[before, C, after]` weights into the matrix that `Factors` takes as its right operand."""

    vocab: int
    depth: int

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        (x,) = operands
        return x.reshape(-1, self.depth) if self.vocab == -2 else x.swapaxes(1, 2).reshape(self.depth, -1)


@dataclasses.dataclass(frozen=True)
class Product:
    """A matmul inside a derivative rule. It runs as a step, because the back end cannot reach into the rule."""

    vocab: int
    precision: Any

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        left, right = map(as_operand, operands)
        return Factors(left, right, self.vocab, self.precision).product(wide or jnp.float32)


@dataclasses.dataclass(frozen=True)
class WithRule:
    """A `custom_jvp` that contains a matmul, rebuilt for a tile.

    Attributes:
        steps: They compute the value and its tangent.
        wiring: For each input of the steps, the index of an operand, and whether the input is that operand's tangent.
    """

    steps: Steps
    wiring: tuple[tuple[int, bool], ...]

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            inputs = [(tangents if is_tangent else primals)[i] for i, is_tangent in self.wiring]
            value, tangent = jnp.broadcast_arrays(*self.steps(inputs, wide))
            return value, tangent

        call: Any = jax.custom_jvp(lambda *primals: jvp(primals, primals)[0])
        call.defjvp(jvp)
        return call(*(x.astype(wide) if is_float(x) else x for x in operands))
