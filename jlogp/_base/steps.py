"""Rebuild part of a jaxpr as steps that run on arrays of any size, such as a block of tokens or a tile of logits.

A jaxpr has its shapes fixed. Steps keep only the operations, and take their shapes from their inputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Primitive

from jlogp._base.axes import vary, varying_axes
from jlogp._base.graph import PLAIN_CALLS, Scope, Value, linearised
from jlogp._base.shapes import is_float

# Primitives that return their operand, with at most a new type or placement.
IDENTITIES = frozenset({"copy", "device_put", "mesh_cast", "name", "pvary", "reshard", "sharding_constraint"})
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp cos cosh digamma
    div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p log2 logistic lt max
    min mul ne neg not one_minus_square or pow reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)

# An op is a hashable function `op(operands, wide)`. If `wide` is None, it computes in the dtypes that were traced. If
# it is a dtype such as float32, narrower floats are held in that dtype, and are rounded wherever the traced function
# rounded them. The values are then the same, but derivatives are never rounded.
Op = Callable[[Sequence[Array], Any], Array]


@dataclasses.dataclass(frozen=True)
class Steps:
    """A small hashable program. A step is an op with the indices of its operands' steps, or the index of an input."""

    steps: tuple[tuple[Op | int, tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def __call__(self, inputs: Sequence[Any], wide: Any = None) -> list[Array]:
        @functools.cache
        def result(step: int) -> Array:
            op, operands = self.steps[step]
            return inputs[op] if isinstance(op, int) else op(list(map(result, operands)), wide)

        return list(map(result, self.outputs))


class Builder:
    """Collects steps without duplicates, and numbers the values that become their inputs."""

    def __init__(self, inputs: Sequence[Hashable] = ()):
        self.inputs: dict[Any, int] = {key: i for i, key in enumerate(inputs)}
        self._steps: dict[tuple[Op | int, tuple[int, ...]], int] = {}

    def add(self, op: Op | int, *operands: int) -> int:
        return self._steps.setdefault((op, operands), len(self._steps))

    def input(self, key: Hashable) -> int:
        return self.add(self.inputs.setdefault(key, len(self.inputs)))

    def steps(self, *outputs: int) -> Steps:
        return Steps(tuple(self._steps), outputs)


def elementwise_op(eqn: Any) -> Op | None:
    """Converts an equation to an op. Returns None unless the equation is elementwise."""
    if eqn is None or len(eqn.outvars) != 1:
        return None
    if eqn.primitive.name in IDENTITIES:
        return _identity
    if eqn.primitive.name == "convert_element_type":
        return Cast(eqn.outvars[0].aval.dtype)
    if eqn.primitive.name in ELEMENTWISE:
        return _Elementwise(eqn.primitive, tuple(sorted(eqn.params.items())), eqn.outvars[0].aval.dtype)
    if eqn.primitive.name == "custom_jvp_call" and (primal := _whole(eqn.params["call_jaxpr"])):
        jvp = _whole(linearised(eqn))
        return None if jvp is None else _Custom(primal, jvp)
    return None


def peel(result: Value) -> tuple[Steps, list[Value]]:
    """Walks back from `result` through elementwise operations. Returns them as steps, with their input values."""
    builder = Builder()

    @functools.cache
    def visit(value: Value) -> int:
        inner = value.inlined()
        op = elementwise_op(inner.eqn) if value.shape == result.shape else None
        return builder.input(inner) if op is None else builder.add(op, *map(visit, inner.operands))

    return builder.steps(visit(result)), list(builder.inputs)


def _whole(jaxpr: Any) -> Steps | None:
    """Converts a whole jaxpr to steps, without its derivative rules. Returns None unless all of it is elementwise."""
    scope = Scope(jaxpr, calls=PLAIN_CALLS | {"custom_jvp_call"})
    builder = Builder(scope.inputs)
    count = len(builder.inputs)

    @functools.cache
    def visit(value: Value) -> int:
        value = value.inlined()
        if isinstance(value.atom, Literal) and not value.shape:
            return builder.add(_Constant(np.asarray(value.atom.val, value.dtype).tobytes(), value.dtype))
        if value.eqn and value.eqn.primitive.name == "broadcast_in_dim" and not value.operands[0].shape:
            return visit(value.operands[0])
        op = elementwise_op(value.eqn)
        return builder.input(value) if op is None else builder.add(op, *map(visit, value.operands))

    steps = builder.steps(*map(visit, scope.outputs))
    return steps if len(builder.inputs) == count else None


def _identity(operands: Sequence[Array], wide: Any) -> Array:
    return operands[0]


@dataclasses.dataclass(frozen=True)
class _Constant:
    data: bytes
    dtype: Any

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        return jnp.asarray(np.frombuffer(self.data, self.dtype)[0])


@dataclasses.dataclass(frozen=True)
class Cast:
    dtype: Any

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        if wide is None or not is_float(self):
            return operands[0].astype(self.dtype)
        return rounded(operands[0].astype(wide), self.dtype)


@dataclasses.dataclass(frozen=True)
class _Elementwise:
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    dtype: Any

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        result = self.primitive.bind(*_aligned(operands, wide), **dict(self.params))
        return result if wide is None or not is_float(self) else rounded(result, self.dtype)


@dataclasses.dataclass(frozen=True)
class _Custom:
    """A function with a derivative rule of its own, such as `relu` or a straight-through estimator."""

    primal: Steps
    jvp: Steps

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            value, tangent = self.jvp([*primals, *filter(is_float, tangents)], wide)
            return like(value, primals[0]), like(tangent, primals[0])

        def like(x: Array, operand: Array) -> Array:
            return vary(jnp.broadcast_to(_aligned([x], wide)[0], operand.shape), varying_axes(operand))

        call = jax.custom_jvp(lambda *args: like(self.primal(args, wide)[0], args[0]))
        call.defjvp(jvp)
        return call(*_aligned(operands, wide))


def _aligned(operands: Sequence[Array], wide: Any) -> list[Array]:
    """Gives operands one shape and the same varying mesh axes, as a primitive requires."""
    operands = [x.astype(wide) if wide is not None and is_float(x) else x for x in operands]
    return vary(list(jnp.broadcast_arrays(*operands)), varying_axes(operands))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(x: Array, dtype: Any) -> Array:
    """Rounds `x` to the precision of `dtype` without changing its dtype. The derivative is that of the identity."""
    if jnp.dtype(dtype).itemsize >= x.dtype.itemsize:
        return x
    # XLA may drop a pair of casts, but never `reduce_precision`. That one flushes subnormal numbers to zero, so it
    # suits only bfloat16, which has the range of float32.
    return lax.reduce_precision(x, 8, 7) if dtype == jnp.bfloat16 else x.astype(dtype).astype(x.dtype)


rounded.defjvp(lambda dtype, primals, tangents: (rounded(primals[0], dtype), tangents[0]))
