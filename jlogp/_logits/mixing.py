"""Whether a function of `[rows, D]` treats each row alone, and all rows alike, as far as its jaxpr shows."""

import math
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jlogp._base.graph import PLAIN_CALLS

# The function is traced for a prime number of rows, so that the row axis can be told by its size.
PROBE_ROWS = (7919, 7927)
_WORKS_ALONG = {"sort": "dimension", "rev": "dimensions", "concatenate": "dimension", "iota": "dimension"}
_WORKS_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")


def mixing_operation(jaxpr: Any, rows: int) -> str | None:
    """The name of the first operation that mixes rows or tells them apart, as dropout does. None if there is none."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in PLAIN_CALLS and _mixes(eqn, rows):
            return eqn.primitive.name
        for inner in jaxprs_in_params(eqn.params):
            if found := mixing_operation(inner, rows):
                return found
    return None


def _mixes(eqn: JaxprEqn, rows: int) -> bool:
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
