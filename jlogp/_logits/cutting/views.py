"""How a value of the traced function appears in a tile, and how it becomes a part if the walk ends there."""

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
    """What the function does to the token axes on the way from a value to the logits.

    It is done to the head's per-token parts instead, which have those axes and one more.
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
    """The same in every tile, with this shape."""

    shape: Shape = ()

    def role(self, shape: Shape) -> Role:
        return Role(False, len(self.shape))

    def part(self, x: Array, read: Read) -> Array:
        return jnp.reshape(x, self.shape)


@dataclasses.dataclass(frozen=True)
class Rows:
    """`[R, K]` in a tile, where K runs over the axes `features`. All other axes are the tokens'."""

    features: tuple[int, ...]
    moves: tuple[Move, ...]  # In the order in which the function makes them.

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
    """`[R, C]` in a tile, or anything that broadcasts to that. `axis` is the vocabulary's, and the rest the tokens'."""

    axis: int
    moves: tuple[Move, ...]

    def role(self, shape: Shape) -> Role:
        return Role(True, 1, -1)

    def part(self, x: Array, read: Read) -> Array:
        return Rows((self.axis,), self.moves).part(x, read)


@dataclasses.dataclass(frozen=True)
class Columns:
    """`[before, C, after]` in a tile. Reshaped to `[before, size, after]`, the value has the vocabulary in the middle.

    Reshaping changes none of the three, which is how a head that is quantised in blocks can be followed. If the value
    holds one number for a block of several columns, `repeat` gives the axes to which it must first be broadcast.
    """

    before: int
    size: int
    after: int
    repeat: tuple[Shape, Shape] | None = None

    @classmethod
    def along(cls, shape: Shape, axis: int) -> "Columns":
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    def axis(self, shape: Shape) -> int | None:
        """The axis that is the vocabulary, if a single one is."""
        return next((i for i in range(len(shape)) if Columns.along(shape, i) == self), None)

    def role(self, shape: Shape) -> Role:
        axis = self.axis(shape)
        return Role(False, 3, -2) if axis is None else Role(False, len(shape), axis - len(shape))

    def part(self, x: Array, read: Read) -> Array:
        """Only for a value with no single vocabulary axis. Any other is a part as it stands."""
        x = x if self.repeat is None else jnp.broadcast_to(x.reshape(self.repeat[0]), self.repeat[1])
        return x.reshape(self.before, self.size, self.after)


View = Shared | Rows | Logits | Columns


def without(items: Any, axis: int) -> tuple:
    return (*items[:axis], *items[axis + 1 :])
