"""A linear function with a transpose of our choosing. Unlike `custom_vjp`, it also works in forward mode."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def with_transpose(
    x: Array, transpose: Callable[..., Array], *constants: Array, forward: Callable[[Array], Array] = lambda x: x
) -> Array:
    """Returns `forward(x)`, a linear function whose backward pass is `transpose(cotangent, *constants)`."""
    return _linear_p.bind(x, *constants, forward=forward, transpose=transpose)


def _apply(x: Array, *constants: Array, forward: Callable[[Array], Array], transpose: Any) -> Array:
    return forward(x)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **functions: Any) -> tuple[Array, Any]:
    result = _linear_p.bind(*primals, **functions)
    if isinstance(tangents[0], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, _linear_p.bind(tangents[0], *primals[1:], **functions)


def _transpose(cotangent: Any, x: Any, *constants: Array, forward: Any, transpose: Callable[..., Array]) -> list:
    return [None if isinstance(cotangent, ad.Zero) else transpose(cotangent, *constants), *[None] * len(constants)]


def _batch(args: Sequence[Array], dims: Sequence[Any], *, forward: Any, transpose: Any) -> tuple[Array, Any]:
    if dims[0] is None:
        return forward(args[0]), None
    forward, transpose = jax.vmap(forward, dims[0]), jax.vmap(transpose, (0, *dims[1:]), dims[0])
    return _linear_p.bind(*args, forward=forward, transpose=transpose), 0


_linear_p = Primitive("jlogp_linear")
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda x, *_, forward, transpose: jax.make_jaxpr(forward)(x).out_avals[0])
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
