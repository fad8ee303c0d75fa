"""What a head does after its matmul (a bias, a soft-cap, a model's own casts), in a form that Mosaic can compile.

`Head.finish` is traced on one row of logits. Whatever does not depend on the matmul's result is the same for every
token, so XLA computes it once, as `[1, V]` vectors. The kernel is left with elementwise operations on equal shapes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jlogp._base.graph import PLAIN_CALLS, Scope, Value, bind
from jlogp._logits.heads import Head, map_parts, parts

# The operations that Mosaic lowers for float32 vectors on every supported version of JAX.
SUPPORTED = frozenset(
    """abs add add_any and clamp convert_element_type div eq exp ge gt integer_pow le logistic lt max min mul ne neg not
    one_minus_square or select_n square stop_gradient sub tanh""".split()  # noqa: SIM905
)


class Epilogue:
    """The final logits of a head with one matmul, and their slope, as functions of that matmul's result."""

    def __init__(self, head: Head):
        def logits_and_slope(head: Head, product: Array) -> tuple[Array, Array]:
            def finish(product: Array) -> Array:
                return head.finish([product], jnp.float32).astype(jnp.float32)

            return jax.jvp(finish, (product,), (jnp.ones_like(product),))

        self._row = map_parts(lambda x, role: jnp.zeros((1, *x.shape[1:]), x.dtype) if role.tokens else x, head)
        self._shape = (1, head.columns)
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._row)
        jaxpr = jax.make_jaxpr(logits_and_slope)(types, jax.ShapeDtypeStruct(self._shape, jnp.float32))
        self._scope = Scope(jaxpr, calls=PLAIN_CALLS | {"custom_jvp_call"})
        self._steps: list[Value] = []  # What the kernel computes.
        self._vectors: list[Value] = []  # What it is given.
        for output in self._scope.outputs:
            self._sort(output.inlined())

    def _sort(self, value: Value) -> None:
        """Add `value`, and all that the kernel needs for it, to the steps or to the vectors."""
        product = self._scope.inputs[-1]
        if value == product or value in (*self._steps, *self._vectors) or isinstance(value.atom, Literal):
            return
        if product not in value.ancestors():
            self._vectors.append(value)
            return
        self._steps.append(value)
        for operand in value.operands:
            self._sort(operand.inlined())

    def obstacle(self) -> str | None:
        """Why the kernel cannot run it, or None if it can."""
        used = set().union(*(value.ancestors() for value in self._vectors))
        if any(role.tokens and x in used for x, (_, role) in zip(self._scope.inputs, parts(self._row), strict=False)):
            return "the head uses an array with token axes after its matmul; pass a divisor as temperature="
        for step in self._steps:
            assert step.eqn is not None
            if step.eqn.primitive.name not in SUPPORTED and not _rounds_to_bfloat16(step):
                return f"the head applies {step.eqn.primitive.name} to its logits"
            if others := {str(x.dtype) for x in (step, *step.operands)} - {"float32", "bool"}:
                return f"the head computes its logits in {min(others)}"
        return None

    def vectors(self) -> list[Array]:
        """The float32 `[1, V]` arrays that the kernel needs."""
        _, values = self._scope.run([*jax.tree.leaves(self._row), jnp.zeros(self._shape, jnp.float32)], self._vectors)
        return [jnp.broadcast_to(jnp.asarray(x, jnp.float32), self._shape) for x in values]

    def __call__(self, product: Array, vectors: Sequence[Array]) -> tuple[Array, Callable[[], Array]]:
        """The logits for some columns of the product and of the vectors, and a function that gives their slope."""

        @functools.cache
        def compute(value: Value) -> Any:
            if isinstance(value.atom, Literal):
                return jnp.full(product.shape, value.constant, value.dtype)
            if value in self._vectors:
                return jnp.broadcast_to(vectors[self._vectors.index(value)], product.shape).astype(value.dtype)
            if value.eqn is None:
                return product
            operands = [compute(operand.inlined()) for operand in value.operands]
            if _rounds_to_bfloat16(value):
                # Mosaic has no `reduce_precision` on older versions of JAX. Unlike XLA, it keeps a pair of casts.
                return operands[0].astype(jnp.bfloat16).astype(jnp.float32)
            return bind(value.eqn, *operands)[0]

        logits, slope = (output.inlined() for output in self._scope.outputs)
        return compute(logits), lambda: compute(slope)


def _rounds_to_bfloat16(value: Value) -> bool:
    eqn = value.eqn
    if eqn is None or eqn.primitive.name != "reduce_precision":
        return False
    return (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (8, 7)
