"""Find the mesh of a call, and work with its three kinds of axes: Auto, Explicit and Manual."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

Axes = tuple[Any, ...]
T = TypeVar("T")


def as_axes(names: Hashable) -> Axes:
    """Converts None, one axis name or a sequence of names into a tuple of names."""
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def mesh_of(tree: Any) -> AbstractMesh:
    """Returns the mesh in context, or else the one that an array of `tree` lies on. It is empty if there is neither."""
    context = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return next((mesh for mesh in meshes if not mesh.empty), context) if context.empty else context


def free_axes(mesh: AbstractMesh) -> Axes:
    """Returns the axes left for our `shard_map`: those not taken by an outer one, or by `vmap` over a sharded axis."""
    taken: list[Hashable] = []
    if mesh.explicit_axes:
        # No public function says which axes `vmap` has taken, but by default `shard_map` takes all the others, so we
        # trace one and see which become Manual. The extra axis ensures that it has at least one to take.
        probe = AbstractMesh((*mesh.axis_sizes, 1), (*mesh.axis_names, "jlogp_probe"))
        record = lambda: taken.extend(jax.sharding.get_abstract_mesh().manual_axes)  # noqa: E731
        with jax.sharding.use_abstract_mesh(probe):
            jax.eval_shape(jax.shard_map(record, in_specs=(), out_specs=None))
    return tuple(a for a in mesh.axis_names if a in mesh.auto_axes or (a in mesh.explicit_axes and a in taken))


def axes_size(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def is_unchecked(axes: Axes) -> bool:
    """Whether these Manual axes belong to `pmap` or `check_vma=False`, under which JAX does not track replication."""
    return bool(axes) and not varying_axes(lax.axis_index(axes))


def explicit_axes(x: Any, dimension: int, without: Axes = ()) -> Axes:
    """Returns the Explicit axes that split a dimension of `x`. Auto axes are not part of an array's type."""
    spec = (*jax.typeof(x).sharding.spec, *[None] * x.ndim)
    return tuple(axis for axis in as_axes(spec[dimension % x.ndim]) if axis not in without)


def as_spec(*dimensions: Axes) -> P:
    """Makes a `PartitionSpec` from a tuple of axes for each dimension."""
    return P(*(axes or None for axes in dimensions))


def automatic(fn: Callable[..., T], mesh: AbstractMesh, out_spec: P, *args: Any) -> T:
    """Calls `fn(*args)` with Explicit axes treated as Auto ones, and shards its results as `out_spec`.

    Many operations raise on Explicit axes unless they are told their result's sharding. Here the compiler infers it.
    """
    if mesh.empty:
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return fn(*args)
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, out_spec))(*args)


def varying_axes(tree: Any) -> frozenset[Hashable]:
    """Returns the Manual axes over which JAX's types say that some leaf may differ between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary(tree: T, axes: Iterable[Hashable]) -> T:
    """Types every leaf as varying over `axes`. That costs nothing in the forward pass, and a `psum` in the backward."""

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(set(axes) - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)
