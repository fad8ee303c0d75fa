"""Find a backward pass's collectives in the linear program that JAX is transposing."""

from typing import Any

import jax
from jax.extend.core import Var, jaxprs_in_params

from jlogp._base.axes import Axes, as_axes


def follows_collective(jaxpr: Any, last: Any, axes: Axes) -> bool:
    """Whether the gradient of an input of the equation `last` will pass through a collective over `axes`."""
    needed = {var for var in last.invars if isinstance(var, Var)}
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(eqn.outvars):
            if _communicates(eqn, axes):
                return True
            needed |= {var for var in eqn.invars if isinstance(var, Var)}
    return False


def _communicates(eqn: Any, axes: Axes) -> bool:
    if eqn.primitive.name == "axis_index":
        return False
    names = (*as_axes(eqn.params.get("axis_name")), *as_axes(eqn.params.get("axes")))
    inner = [_backward_rule(eqn)] if eqn.primitive.name == "custom_lin" else jaxprs_in_params(eqn.params)
    return any(name in axes for name in names) or any(_communicates(e, axes) for jaxpr in inner for e in jaxpr.eqns)


def _backward_rule(eqn: Any) -> Any:
    """The program of a `custom_vjp`'s rule. Megatron's layers keep their `psum` there."""
    inputs, count = list(map(_abstract, eqn.invars)), eqn.params["num_res"]

    def differentiable(results: list) -> list:
        return [x for x in results if x.dtype != jax.dtypes.float0]

    def transposed(saved: list, cotangents: list) -> Any:
        def linear(*xs: Any) -> Any:
            return differentiable(eqn.primitive.bind(*saved, *xs, **eqn.params))

        return jax.linear_transpose(linear, *inputs[count:])(cotangents)

    with eqn.ctx.manager:
        return jax.make_jaxpr(transposed)(inputs[:count], differentiable(list(map(_abstract, eqn.outvars)))).jaxpr


def _abstract(var: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, sharding=var.aval.sharding)
