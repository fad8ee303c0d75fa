"""Parameters and results that are sharded like the arrays that they come from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jlogp._base.axes import automatic, mesh_of

Respec = Callable[[tuple], Sequence[Any]]


def sharded_like(y: Array, fn: Callable[..., Array]) -> Callable[..., Array]:
    """On Explicit axes, leaves the steps of `fn` to the compiler and gives its result the sharding of `y`."""
    return functools.partial(automatic, fn, mesh_of(y), jax.typeof(y).sharding.spec)


def parameter_like(
    weight: nnx.Variable, value: ArrayLike, respec: Respec = tuple, kind: type[nnx.Variable] | None = None
) -> nnx.Variable:
    """Makes a variable that is placed and annotated like `weight`. `respec` turns the weight's spec into its spec."""
    metadata = weight.get_metadata(exclude_required=True)
    if metadata.get("out_sharding"):
        metadata["out_sharding"] = _converted(metadata["out_sharding"], weight.ndim, respec)
    placement = _placement(weight.get_value())
    value = jax.device_put(value, _converted(placement, weight.ndim, respec)) if placement else jax.numpy.asarray(value)
    # A traced weight on Auto axes shows no placement, and then Flax applies the annotation.
    eager = weight.get_metadata("eager_sharding") and isinstance(value, jax.core.Tracer) and not placement
    return (kind or type(weight))(value, eager_sharding=eager, **metadata)


def _converted(sharding: Any, ndim: int, respec: Respec) -> Any:
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_converted(sharding.spec, ndim, respec))
    spec = respec((*sharding, *[None] * (ndim - len(sharding))))
    return PartitionSpec(*spec) if isinstance(sharding, PartitionSpec) else tuple(spec)


def _placement(array: Array) -> NamedSharding | None:
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding
        return sharding if sharding.mesh.explicit_axes else None
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None
