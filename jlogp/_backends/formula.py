"""What a head does after its matmul (a bias, a soft-cap, a model's own casts), in a form that a kernel can compile.

`Head.finish` is traced with its derivative. XLA computes whatever does not depend on the matmul's result, as vectors
over the rows or the columns. The kernel is left with elementwise operations on arrays of one shape.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jlogp._base.graph import PLAIN_CALLS, Scope, Value, bind
from jlogp._logits.heads import Head
from jlogp._sweep.moments import unfused


class Source(NamedTuple):
    """An input other than the product. It varies along `axis` of the logits, or with None it is a scalar."""

    value: Value
    axis: int | None


class Formula:
    """The logits of a head with one matmul, and their slope, as functions of that matmul's product."""

    def __init__(self, head: Head):
        def logits_and_slope(head: Head, product: Array) -> tuple[Array, Array]:
            def finish(product: Array) -> Array:
                return head.finish([product], jnp.float32).astype(jnp.float32)

            return jax.jvp(finish, (product,), (jnp.ones_like(product),))

        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), head)
        program = jax.make_jaxpr(logits_and_slope)(types, jax.ShapeDtypeStruct(head.shape, jnp.float32))
        # Derivative rules have been applied by now, so what is left of them is plain arithmetic.
        self._scope = Scope(program, calls=PLAIN_CALLS | {"custom_jvp_call"})
        *self._parts, self._product = self._scope.inputs
        self._results = [value.inlined() for value in self._scope.outputs]
        self._given: dict[Value, Source] = {}
        self._steps: dict[Value, None] = {}  # What the kernel computes, as an ordered set.
        for value in self._results:
            self._sort(value)
        self.sources = [s for s in dict.fromkeys(self._given.values()) if not isinstance(s.value.atom, Literal)]

    def _sort(self, value: Value) -> None:
        """Add `value`, and all that the kernel needs for it, to the steps or to the given values."""
        if value == self._product or value in self._given or value in self._steps:
            return
        operands = [operand.inlined() for operand in value.operands]
        if self._product not in value.ancestors():
            source, axes = value, range(2 - len(value.shape), 2)
            if value.eqn is not None and value.eqn.primitive.name == "broadcast_in_dim":
                source, axes = operands[0], value.eqn.params["broadcast_dimensions"]
            varying = [axis for axis, size in zip(axes, source.shape, strict=True) if size != 1]
            if len(varying) < 2:
                self._given[value] = Source(source, next(iter(varying), None))
                return
        self._steps[value] = None
        for operand in operands:
            self._sort(operand)

    def obstacle(self, supported: frozenset[str]) -> str | None:
        """Why a kernel with these operations, and rounding to bf16, cannot run it. None if it can."""
        for step in self._steps:
            if step.eqn is None or step.shape != self._product.shape:
                return "the head combines its logits with another array of their size"
            if step.eqn.primitive.name not in supported and not _rounds_to_bfloat16(step):
                return f"the head applies {step.eqn.primitive.name} to its logits"
            if others := {str(x.dtype) for x in (step, *step.operands)} - {"float32", "bool"}:
                return f"the head computes its logits in {min(others)}"
        return None

    def reads(self, head: Head, some: Head) -> bool:
        """Whether it reads a part of `head` that is not None in `some`, other than through the matmul."""
        used, is_given = (
            self._results[0].ancestors(),
            jax.tree.leaves(jax.tree.map(lambda _, x: x is not None, head, some)),
        )
        return any(given and part in used for given, part in zip(is_given, self._parts, strict=True))

    def vectors(self, head: Head) -> list[Array]:
        """The values of `sources`, flat and in f32."""
        arguments = [*jax.tree.leaves(head), jnp.zeros(head.shape, jnp.float32)]
        values = self._scope.run(arguments, [source.value for source in self.sources])[1]
        return [jnp.ravel(x).astype(jnp.float32) for x in values]

    def __call__(
        self, product: Array, vectors: Sequence[Array], replacements: Mapping[str, Callable] | None = None
    ) -> tuple[Array, Array]:
        """A tile's logits and their slope. `vectors` broadcast to it, and `replacements` stand in for operations."""

        @functools.cache
        def compute(value: Value) -> Any:
            if (source := self._given.get(value)) is not None:
                if isinstance(source.value.atom, Literal):
                    return jnp.full(product.shape, source.value.constant, value.dtype)
                return jnp.broadcast_to(vectors[self.sources.index(source)], product.shape).astype(value.dtype)
            if value == self._product:
                return product
            assert value.eqn is not None
            operands = [compute(operand.inlined()) for operand in value.operands]
            if _rounds_to_bfloat16(value):  # Mosaic has no `reduce_precision`. Unlike XLA, it keeps a pair of casts.
                return operands[0].astype(jnp.bfloat16).astype(jnp.float32)
            replacement = (replacements or {}).get(value.eqn.primitive.name)
            return bind(value.eqn, *operands)[0] if replacement is None else replacement(*operands)

        logits, slope = self._results
        ends_in_product = logits.eqn is not None and logits.eqn.primitive.name in ("mul", "div")
        return unfused(compute(logits)) if ends_in_product else compute(logits), compute(slope)


def _rounds_to_bfloat16(value: Value) -> bool:
    eqn = value.eqn
    if eqn is None or eqn.primitive.name != "reduce_precision":
        return False
    return (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (8, 7)
