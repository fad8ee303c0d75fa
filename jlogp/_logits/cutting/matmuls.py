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
    """From `[before, C, after]` to the right operand of `Factors`."""

    vocab: int
    depth: int

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        (x,) = operands
        return x.reshape(-1, self.depth) if self.vocab == -2 else x.swapaxes(1, 2).reshape(self.depth, -1)


@dataclasses.dataclass(frozen=True)
class Product:
    """A matmul inside a derivative rule, which the back end therefore cannot run itself."""

    vocab: int
    precision: Any

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        left, right = map(as_operand, operands)
        return Factors(left, right, self.vocab, self.precision).product(wide or jnp.float32)


@dataclasses.dataclass(frozen=True)
class WithRule:
    """`steps` give a value and its tangent. `wiring` has each input's operand, and whether it is that one's tangent."""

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
