"""Tell from its jaxpr whether a function of `[rows, D]` gives the same result when it runs on blocks of rows."""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters import partial_eval

from jlogp._base.graph import PLAIN_CALLS, bind
from jlogp._base.shapes import is_float

# The function is traced for a prime number of rows, so that the row axis can be recognised by its size.
PROBE_ROWS = (7919, 7927)
# Primitives whose result depends on the position along one axis, with the parameter that names the axis.
_WORKS_ALONG = {"sort": "dimension", "rev": "dimensions", "concatenate": "dimension", "iota": "dimension"}
_WORKS_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")


def mixing_operation(jaxpr: Any, rows: int) -> str | None:
    """Returns the name of the first operation that mixes rows or tells them apart, as dropout does, or else None."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in PLAIN_CALLS and _mixes(eqn, rows):
            return eqn.primitive.name
        backward = [_backward_rule(eqn, rows)] if eqn.primitive.name == "custom_vjp_call" else []
        for inner in (*jaxprs_in_params(eqn.params), *backward):
            if found := mixing_operation(inner, rows):
                return found
    return None


def constants(jaxpr: Any) -> set:
    """Collects the float literals and the shapes of constants. If these vary with the row count, so does the result."""
    found: set = {var.aval.shape for var in jaxpr.constvars}
    for eqn in jaxpr.eqns:
        found |= {np.asarray(x.val).tobytes() for x in eqn.invars if isinstance(x, Literal) and is_float(x.aval)}
        found = found.union(*map(constants, jaxprs_in_params(eqn.params)))
    return found


def _backward_rule(eqn: Any, rows: int) -> Any:
    """Traces a `custom_vjp`'s backward rule for its per-row operands. The rule may mix rows, as in clipping a norm."""
    types = [atom.aval for atom in eqn.invars]
    places = [i for i, x in enumerate(types) if is_float(x) and any(n and n % rows == 0 for n in x.shape)]

    def gradients(*args: Any) -> Any:
        def call(own: dict) -> list:
            return list(filter(is_float, bind(eqn, *(dict(enumerate(args)) | own).values())))

        results, pull_back = jax.vjp(call, {i: args[i] for i in places})
        return pull_back(results)

    with eqn.ctx.manager:
        jaxpr = jax.make_jaxpr(gradients)(*types).jaxpr
    return partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[0]


def _mixes(eqn: Any, rows: int) -> bool:
    """Whether this one equation mixes rows or tells them apart. A row axis is one whose size `rows` divides."""

    def row_axes(atom: Any) -> list[int]:
        return [i for i, n in enumerate(getattr(atom.aval, "shape", ())) if n and n % rows == 0]

    name, params, before, after = (
        eqn.primitive.name,
        eqn.params,
        list(map(row_axes, eqn.invars)),
        list(map(row_axes, eqn.outvars)),
    )
    if any(len(axes) > 1 for axes in after) or (any(before) and not all(after)):
        return True
    if not any(after):
        return False
    if name in _WORKS_ALONG:
        along = params[_WORKS_ALONG[name]]
        return after[0][0] in (along if isinstance(along, tuple) else (along,))
    if not any(before):
        return name != "broadcast_in_dim"
    if not before[0]:
        return False
    (axis,), shape = before[0], eqn.invars[0].aval.shape
    match name:
        case "reshape":
            return math.prod(shape[:axis]) != math.prod(eqn.outvars[0].aval.shape[: after[0][0]])
        case "fft":
            return axis >= len(shape) - len(params["fft_lengths"])
        case "pad":
            return any(params["padding_config"][axis])
        case "gather":
            return axis in params["dimension_numbers"].start_index_map
        case "conv_general_dilated":
            return axis != params["dimension_numbers"].lhs_spec[0]
        case "dot_general":
            return axis in params["dimension_numbers"][0][0]
        case "dynamic_update_slice":
            return not before[1]
    if name.startswith("scatter"):
        return axis in params["dimension_numbers"].scatter_dims_to_operand_dims
    return name.startswith("reduce_window") and params["window_dimensions"][axis] > 1
