"""Broadcast, flatten and index the token axes of heads and of per-token arrays."""

import math
from typing import Any, TypeVar

from jlogp._base.axes import Axes, explicit_axes
from jlogp._base.shapes import Shape, per_token
from jlogp._logits.heads import Head, map_parts, parts

T = TypeVar("T")


def spread_tokens(tree: T, shape: Shape) -> T:
    """Broadcasts every per-token array to the tokens' `shape`. A per-sequence value has only its leading axes."""
    return map_parts(lambda x, role: per_token(x, shape) if role.tokens else x, tree)


def flatten_tokens(tree: T, shape: Shape) -> T:
    """Reshapes every per-token array to have a single token axis."""
    return map_parts(
        lambda x, role: x.reshape(math.prod(shape), *x.shape[len(shape) :]) if role.tokens else x,
        spread_tokens(tree, shape),
    )


def token_index(index: Any, ndim: int) -> tuple | None:
    """Rewrites an index into logits with `ndim` axes as one into their token axes, or None if it selects columns."""
    items = list(index) if isinstance(index, tuple) else [index]

    def axes(item: Any) -> int:
        if item is None or item is Ellipsis or isinstance(item, bool):
            return 0
        return item.ndim if getattr(item, "dtype", None) == bool else 1  # noqa: E721

    spare = ndim - sum(map(axes, items))
    place = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[place : place + 1] = [slice(None)] * spare
    return tuple(items[:-1]) if spare >= 0 and isinstance(items[-1], slice) and items[-1] == slice(None) else None


def explicit_layout(head: Head, vocab_axes: Axes = ()) -> tuple[list[Axes], Axes]:
    """Returns the Explicit mesh axes of each token dimension, and those of the vocabulary (`vocab_axes`, if given)."""
    rows = next(x for x, role in parts(head) if role.tokens)
    found = (explicit_axes(x, role.vocab) for x, role in parts(head) if role.vocab is not None)
    vocab_axes = vocab_axes or next((axes for axes in found if axes), ())
    return [explicit_axes(rows, i, without=vocab_axes) for i in range(len(head.shape) - 1)], vocab_axes
