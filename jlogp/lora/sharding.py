"""New parameters that are sharded like the weight that they come from."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

Respec = Callable[[tuple], Sequence[Any]]


def parameter_like(
    weight: nnx.Variable, value: ArrayLike, respec: Respec = tuple, kind: type[nnx.Variable] | None = None
) -> nnx.Variable:
    """A variable for `value`, with the placement and the annotations of `weight`, its spec passed through `respec`."""

    def convert(sharding: Any) -> Any:
        if isinstance(sharding, NamedSharding):
            return sharding.update(spec=convert(sharding.spec))
        spec = respec((*sharding, *[None] * (weight.ndim - len(sharding))))
        return PartitionSpec(*spec) if isinstance(sharding, PartitionSpec) else tuple(spec)

    metadata = weight.get_metadata(exclude_required=True)
    if metadata.get("out_sharding"):
        metadata["out_sharding"] = convert(metadata["out_sharding"])
    placement = _placement(weight.get_value())
    value = jax.device_put(value, convert(placement)) if placement else jax.numpy.asarray(value)
    # A traced weight on Auto axes shows no placement, and then Flax applies the annotation.
    eager = weight.get_metadata("eager_sharding") and isinstance(value, jax.core.Tracer) and not placement
    return (kind or type(weight))(value, eager_sharding=eager, **metadata)


def _placement(array: Array) -> NamedSharding | None:
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding
        return sharding if sharding.mesh.explicit_axes else None
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None
