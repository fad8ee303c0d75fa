"""Views: the shape that a value of the traced function has in a tile of `R` rows and `C` columns.

If the walk stops at a value, the view's `part` converts its array into a part of the head, and `role` says how that
part is sliced.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.graph import Value
from jlogp._base.shapes import Shape
from jlogp._logits.heads import Role

Read = Callable[[Value], Array]


class Move(NamedTuple):
    """An operation that the function applies to the token axes between a value and the logits, such as a slice.

    It is applied to the head's per-token parts instead, which have the token axes and one more axis at the end.
    """

    fn: Callable[..., Array]
    settings: tuple
    values: tuple[Value, ...] = ()


def reshape(x: Array, shape: Shape) -> Array:
    return x.reshape((*shape, x.shape[-1]))


def transpose(x: Array, order: tuple[int, ...]) -> Array:
    return x.transpose((*order, x.ndim - 1))


def broadcast(x: Array, shape: Shape, places: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(x, (*shape, x.shape[-1]), (*places, len(shape)))


def slice_tokens(x: Array, starts: Shape, limits: Shape, strides: Shape) -> Array:
    return lax.slice(x, (*starts, 0), (*limits, x.shape[-1]), (*strides, 1))


def dynamic_slice_tokens(x: Array, sizes: Shape, *starts: Array) -> Array:
    if not starts:
        return x
    return lax.dynamic_slice(
        x, (*starts, jnp.zeros_like(starts[0])), (*sizes, x.shape[-1]), allow_negative_indices=False
    )


@dataclasses.dataclass(frozen=True)
class Shared:
    """A value that is the same in every tile, such as a soft-cap's bound."""

    shape: Shape = ()

    def role(self, shape: Shape) -> Role:
        return Role(False, len(self.shape))

    def part(self, x: Array, read: Read) -> Array:
        return jnp.reshape(x, self.shape)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A per-token value with no vocabulary axis, such as the hidden states.

    It is `[R, K]` in a tile. The axes `features` are flattened into `K`, and all the others are token axes.
    """

    features: tuple[int, ...]
    moves: tuple[Move, ...]  # They are in the order in which the function applies them.

    def role(self, shape: Shape) -> Role:
        return Role(True, 1)

    def part(self, x: Array, read: Read) -> Array:
        tokens = [i for i in range(x.ndim) if i not in self.features]
        x = jnp.transpose(x, (*tokens, *self.features))
        x = x.reshape((*x.shape[: len(tokens)], math.prod(x.shape[len(tokens) :])))
        for fn, settings, values in self.moves:
            x = fn(x, *settings, *map(read, values))
        return x


@dataclasses.dataclass(frozen=True)
class Logits:
    """A value that is `[R, C]` in a tile, or broadcasts to that. `axis` is the vocabulary, and the rest are tokens."""

    axis: int
    moves: tuple[Move, ...]

    def role(self, shape: Shape) -> Role:
        return Role(True, 1, -1)

    def part(self, x: Array, read: Read) -> Array:
        return Rows((self.axis,), self.moves).part(x, read)


@dataclasses.dataclass(frozen=True)
class Columns:
    """A value with a vocabulary axis and no token axes, such as the head's matrix: `[before, C, after]` in a tile.

    Reshaped to `[before, size, after]`, the whole value has the vocabulary in the middle. A reshape in the function
    changes none of these three numbers, which lets the walk follow a head that is quantised in blocks. If the value
    holds one number for each block of columns, `repeat` gives the shapes from and to which it is first broadcast.
    """

    before: int
    size: int
    after: int
    repeat: tuple[Shape, Shape] | None = None

    @classmethod
    def along(cls, shape: Shape, axis: int) -> "Columns":
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    def axis(self, shape: Shape) -> int | None:
        """Returns the axis of `shape` that is the vocabulary, or None if a reshape has split it or merged it."""
        return next((i for i in range(len(shape)) if Columns.along(shape, i) == self), None)

    def role(self, shape: Shape) -> Role:
        axis = self.axis(shape)
        return Role(False, 3, -2) if axis is None else Role(False, len(shape), axis - len(shape))

    def part(self, x: Array, read: Read) -> Array:
        """Gives the vocabulary an axis of its own. A value that already has one is used unchanged, without this."""
        x = x if self.repeat is None else jnp.broadcast_to(x.reshape(self.repeat[0]), self.repeat[1])
        return x.reshape(self.before, self.size, self.after)


View = Shared | Rows | Logits | Columns


def without(items: Any, axis: int) -> tuple:
    return (*items[:axis], *items[axis + 1 :])
