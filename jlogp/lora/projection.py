"""The product that a dense layer of NNX or Linen computes, as an einsum, so that one adapter serves every kind."""

import dataclasses
import string
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jlogp.lora.factors import WeightAxes


@dataclasses.dataclass(frozen=True)
class Projection:
    """The subscripts of `output = einsum(input, kernel)`."""

    input: str
    kernel: str
    output: str

    @classmethod
    def from_einsum(cls, equation: str) -> "Projection":
        operands, _, output = equation.replace(" ", "").partition("->")
        input_, _, kernel = operands.partition(",")
        is_projection = all((axis in input_) != (axis in output) for axis in kernel)
        if not (kernel.isalpha() and is_projection and len(set(kernel)) == len(kernel)):
            raise ValueError(
                f"LoRA cannot adapt the einsum {equation!r}: each kernel axis must be named, and belong to either the "
                "input or the output. A kernel with batch axes, such as one for each expert, is not supported."
            )
        return cls(input_, kernel, output)

    @classmethod
    def from_axes(cls, contracted: Sequence[int], input_ndim: int, output_axes: int) -> "Projection":
        """A layer that contracts these axes of its input and appends `output_axes` new ones."""
        input_, outputs = string.ascii_lowercase[:input_ndim], string.ascii_uppercase[:output_axes]
        inputs = "".join(sorted(input_[axis] for axis in contracted))
        return cls(input_, inputs + outputs, "".join(axis for axis in input_ if axis not in inputs) + outputs)

    @property
    def axes(self) -> WeightAxes:
        inputs = tuple(i for i, axis in enumerate(self.kernel) if axis in self.input)
        return WeightAxes(inputs, tuple(i for i in range(len(self.kernel)) if i not in inputs))

    @property
    def equation(self) -> str:
        return f"{self.input},{self.kernel}->{self.output}"

    @property
    def transpositions(self) -> tuple[str, str]:
        """The einsums that transpose from the input to `[*tokens, *in]`, and from `[*tokens, *out]` to the output."""
        _, inputs, outputs = ("".join(part) for part in self.axes.split(self.kernel))
        tokens = "".join(axis for axis in self.input if axis not in inputs)
        return f"{self.input}->{tokens}{inputs}", f"{tokens}{outputs}->{self.output}"


TIED_HEAD = Projection("...a", "ba", "...b")


def inherits(layer: Any, method: str, kinds: Sequence[type]) -> bool:
    """Whether the layer's `method` is that of one of these classes."""
    return any(getattr(type(layer), method) is getattr(kind, method, None) for kind in kinds)


def has_default_product(layer: Any) -> bool:
    """Flax's layers can be given a function to multiply with, which may also quantise."""
    defaults = {"dot_general": lax.dot_general, "dot_general_cls": None, "einsum_op": jnp.einsum}
    return all(getattr(layer, name, None) in (None, default) for name, default in defaults.items())
