"""How gradients leave the devices: summed in f32, rounded once, and sharded as their inputs were."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import batching, mlir

from jlogp._base.axes import Axes, vary, varying_axes


def summed(x: Array, dtype: jnp.dtype, varying: frozenset) -> Array:
    """`x` as it varies over the axes `varying`: in `dtype` if several devices' gradients then add up."""
    axes = tuple(sorted(varying - varying_axes(x), key=str))
    if not axes or lax.axis_size(axes) == 1:
        return vary(x, axes)
    if x.dtype != dtype and x.ndim > 1 and len(x) % lax.axis_size(axes) == 0:
        return _rounded_in_transit(x.dtype, dtype, axes, x)
    return vary(x.astype(dtype), axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _rounded_in_transit(narrow: jnp.dtype, wide: jnp.dtype, axes: Axes, x: Array) -> Array:
    """A `psum` is a reduce-scatter and an all-gather. To round between them saves a quarter of the bytes."""
    return vary(x.astype(wide), axes)


def _sum_and_round(narrow: jnp.dtype, wide: jnp.dtype, axes: Axes, _: None, ct: Array) -> tuple[Array]:
    part = lax.psum_scatter(ct, axes, tiled=True).astype(narrow)
    return (lax.all_gather(part, axes, tiled=True, to="invarying"),)


_rounded_in_transit.defvjp(lambda *args: (_rounded_in_transit(*args), None), _sum_and_round)


@jax.custom_vjp
def sharded_alike(x: Array) -> Array:
    """We cannot see an input's Auto axes, but can tell the compiler that its gradient has the same."""
    return x


def _like_input(x: Array, ct: Array) -> tuple[Array | None]:
    if ct.dtype != x.dtype:  # An integer has no gradient.
        return (None,)
    # The select takes its sharding from `x` alone. Were its condition known, a GPU's compiler would drop it first.
    return (jnp.where(lax.optimization_barrier(True), _unknown_sharding.bind(ct), x),)


sharded_alike.defvjp(lambda x: (x, x), _like_input)


def _lower_barrier(context: Any, x: ir.Value) -> list[ir.Value]:
    if not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        return [x]
    return [
        sdy.propagation_barrier(x, ir.IntegerAttr.get(ir.IntegerType.get_signless(32), sdy.PropagationDirection.NONE))
    ]


# The identity, across which the compiler infers no sharding. JAX has no function for this op of Shardy's.
_unknown_sharding = Primitive("unknown_sharding")
_unknown_sharding.def_impl(lambda x: x)
_unknown_sharding.def_abstract_eval(lambda x: x)
batching.defvectorized(_unknown_sharding)
mlir.register_lowering(_unknown_sharding, _lower_barrier)
