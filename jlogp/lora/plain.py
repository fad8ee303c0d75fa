"""Whether a base layer is only the product with its weight, so that the weight may be read or changed in its stead."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

# To multiply, to add a bias, and to move or convert arrays.
PLAIN_STEPS = frozenset({
    "add", "broadcast_in_dim", "convert_element_type", "copy", "dot_general", "jit", "name", "reshape", "reshard",
    "sharding_constraint", "squeeze", "transpose",
})  # fmt: skip


def inherits(base: Any, method: str, kinds: Sequence[type]) -> bool:
    return any(getattr(type(base), method) is getattr(kind, method, None) for kind in kinds)


def only_multiplies(fn: Callable, *args: Any) -> bool:
    return set(_steps(jax.make_jaxpr(fn)(*args))) <= PLAIN_STEPS


def own_step(base: Any, method: str, kinds: Sequence[type]) -> str | None:
    """The name of `base`'s `method` or of its `dot_general`, if that may do more than it does in `kinds`."""
    if not inherits(base, method, kinds):
        return method
    return None if _has_plain_dot(base) else "dot_general"


def _has_plain_dot(base: Any) -> bool:
    if getattr(base, "dot_general_cls", None):
        return False
    if (dot := getattr(base, "dot_general", None)) is None or dot is lax.dot_general:
        return True
    options = {"precision": None} | ({"out_sharding": None} if isinstance(base, nnx.Module) else {})
    square = jax.ShapeDtypeStruct((jax.device_count() * 128,) * 2, jnp.float32)  # Any mesh divides it.
    return only_multiplies(lambda x, w: dot(x, w, (((1,), (0,)), ((), ())), **options), square, square)


def _steps(program: Any) -> Iterator[str]:
    for equation in program.eqns:
        yield equation.primitive.name
        if "jaxpr" in equation.params:
            yield from _steps(equation.params["jaxpr"])
