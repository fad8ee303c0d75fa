"""Control how gradients are combined across devices: summed in float32, rounded once, and sharded like their inputs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import batching, mlir

from jlogp._base.axes import Axes, is_unchecked, vary, varying_axes
from jlogp._base.shapes import is_float
from jlogp._mesh.linear import with_transpose

VOCAB_GRADS = ("whole", "jax")


def summed(x: Array, dtype: jnp.dtype, varying: frozenset) -> Array:
    """Types `x` as varying over the axes `varying`, so that the backward pass sums its gradient over those devices.

    If more than one device contributes, `x` is cast to `dtype` first, so that the sum is taken before rounding.
    """
    axes, narrow = tuple(sorted(varying - varying_axes(x), key=str)), x.dtype
    if not axes or lax.axis_size(axes) == 1:
        return vary(x, axes)
    if narrow == dtype or x.ndim < 2 or len(x) % lax.axis_size(axes) or jax.typeof(x).manual_axis_type.reduced:
        return vary(x.astype(dtype), axes)

    def sum_and_round(cotangent: Array) -> Array:
        """A `psum` is a reduce-scatter and then an all-gather. Rounding between them saves a quarter of the traffic."""
        part = lax.psum_scatter(cotangent, axes, tiled=True).astype(narrow)
        return lax.all_gather(part, axes, tiled=True, to="invarying")

    return with_transpose(x, sum_and_round, forward=lambda x: vary(x.astype(dtype), axes))


def check_vocab_grad(vocab_grad: str | None) -> None:
    if vocab_grad not in (None, *VOCAB_GRADS):
        raise ValueError(f"vocab_grad must be None or one of {VOCAB_GRADS}, but is {vocab_grad!r}")


def replicated_result(x: Array, axes: Axes, vocab_grad: str | None) -> Array:
    """Marks a result that is the same on all devices of `axes`, so that its gradient follows `vocab_grad`.

    Under `pmap`, JAX treats it as a separate result on each device, and adds up their cotangents. That is right for a
    `grad` outside the `pmap`. For one inside, it would count the loss once for each device, so `vocab_grad="whole"`
    divides the cotangent by the number of devices, and `replicated_input` then sums the inputs' gradients.
    """
    if vocab_grad == "jax" or not is_unchecked(axes):
        return x
    if vocab_grad == "whole":
        return with_transpose(x, lambda cotangent: cotangent / lax.axis_size(axes))
    return without_gradient(
        x,
        f"under pmap or check_vma=False, nothing shows which gradient through vocab_axis {axes} is wanted. Pass "
        'vocab_grad="whole" for a grad inside, so that each device gets the single-device gradient. Pass '
        'vocab_grad="jax" for a grad outside, or for a model with collectives of its own over that axis, to get what '
        "a hand-written psum formula gets. jax.shard_map with check_vma=True needs neither.",
    )


def replicated_input(x: Array, axes: Axes, vocab_grad: str | None) -> Array:
    """Marks an input that is the same on all devices of `axes`. For "whole", their partial gradients are summed."""
    if vocab_grad == "whole" and is_unchecked(axes) and is_float(x):
        return with_transpose(x, lambda cotangent: lax.psum(cotangent, axes))
    return x


def of_unknown_kind(x: Array, axes: Axes, vocab_grad: str | None) -> Array:
    """Marks an input that may be a shard, replicated, or made from both. For "whole", differentiating it raises."""
    if vocab_grad != "whole" or not is_unchecked(axes):
        return x
    return without_gradient(
        x,
        'vocab_grad="whole" must know which arrays are shards of the vocabulary. Nothing shows that for what a head '
        "function closes over if it cannot be cut into columns, or for weights that are combined before they are "
        'sliced. Use vocab_grad="jax", or jax.shard_map with check_vma=True.',
    )


def without_gradient(x: Array, message: str) -> Array:
    """Returns `x`, but raises `ValueError(message)` if a backward pass reaches it."""

    def refuse(cotangent: Array) -> Array:
        raise ValueError(message)

    return with_transpose(x, refuse) if is_float(x) else x


def sharded_alike(x: Array) -> Array:
    """Tells the compiler to shard the gradient of `x` as `x` is. We cannot name that sharding, as its axes are Auto."""
    return with_transpose(x, _like_input, x) if is_float(x) else x


def _like_input(cotangent: Array, x: Array) -> Array:
    # The select always returns the cotangent, but inherits its sharding from `x`. The barrier hides the condition, or a
    # GPU's compiler would remove the select before it infers shardings.
    return jnp.where(lax.optimization_barrier(True), _unknown_sharding.bind(cotangent), x)


def _lower_barrier(context: Any, x: ir.Value) -> list[ir.Value]:
    if not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        return [x]
    return [
        sdy.propagation_barrier(x, ir.IntegerAttr.get(ir.IntegerType.get_signless(32), sdy.PropagationDirection.NONE))
    ]


# This primitive is an identity across which the compiler infers no sharding. It lowers to Shardy's propagation barrier,
# for which JAX has no function.
_unknown_sharding = Primitive("unknown_sharding")
_unknown_sharding.def_impl(lambda x: x)
_unknown_sharding.def_abstract_eval(lambda x: x)
batching.defvectorized(_unknown_sharding)
mlir.register_lowering(_unknown_sharding, _lower_barrier)
