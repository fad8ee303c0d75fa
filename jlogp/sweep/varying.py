"""Under `shard_map`'s `check_vma`, a loop's carry and a cotangent must vary over the same mesh axes as their inputs."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def varying_axes(tree: Any) -> frozenset[Hashable]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary(tree: T, axes: Iterable[Hashable]) -> T:
    """Mark every leaf as varying over `axes`. This is free, and its transpose is a `psum`."""

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(set(axes) - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def vary_like(tree: T, like: Any) -> T:
    return vary(tree, varying_axes(like))
