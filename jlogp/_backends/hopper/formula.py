"""A head in the form that the kernel takes: one bf16 matmul, and an elementwise formula from its product to logits."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.graph import PLAIN_CALLS, Scope, Value
from jlogp._base.steps import IDENTITIES
from jlogp._logits.heads import STATIC, Factors, Head, Matmul, Role
from jlogp._sweep.moments import unfused

ARITHMETIC = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": lambda x, y: x * (1 / y),  # The divisor is a vector or a scalar, so this saves a division for each logit.
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "reduce_precision": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),  # XLA may drop the casts; Mosaic does not.
}


class Source(NamedTuple):
    """An input of the formula other than the product. It varies along `axis` of the logits, or not at all."""

    value: Value
    axis: int | None


class Formula:
    """`head.finish` and its derivative by the product, traced so that they can run on a tile in registers."""

    def __init__(self, head: Head):
        def finish(head: Head, product: Array) -> tuple[Array, Array]:
            logits = lambda product: head.finish([product], jnp.float32).astype(jnp.float32)  # noqa: E731
            return jax.jvp(logits, (product,), (jnp.ones_like(product),))

        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), head)
        program = jax.make_jaxpr(finish)(types, jax.ShapeDtypeStruct(head.shape, jnp.float32))
        # Derivative rules have been applied by now, so what is left of them is plain arithmetic.
        self._scope = Scope(program, calls=PLAIN_CALLS | {"custom_jvp_call"})
        *self._parts, self._product = self._scope.inputs
        self.sources: dict[Value, Source] = {}
        self.obstacles: list[str] = []  # The operations that the kernel lacks.
        for result in self._scope.outputs:
            self._visit(result.inlined())

    def _visit(self, value: Value) -> None:
        if value == self._product or value in self.sources:
            return
        eqn, operands = value.eqn, [operand.inlined() for operand in value.operands]
        name = "an array of logits" if eqn is None else eqn.primitive.name
        if self._product not in value.ancestors():
            source, axes = value, range(len(value.shape))
            if eqn is not None and name == "broadcast_in_dim":
                source, axes = operands[0], eqn.params["broadcast_dimensions"]
            varying = [axis for axis, size in zip(axes, source.shape, strict=True) if size != 1]
            if len(varying) < 2 and len(value.shape) in (0, 2):
                self.sources[value] = Source(source, next(iter(varying), None))
                return
        is_known = name in {*ARITHMETIC, *IDENTITIES, "tanh", "convert_element_type"}
        if eqn is not None and name == "reduce_precision":
            is_known = (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (8, 7)
        if name == "div":
            is_known = self._product not in operands[1].ancestors()
        if not is_known or value.dtype != jnp.float32:
            self.obstacles.append(name if value.dtype == jnp.float32 else f"{name} to {value.dtype}")
            return
        for operand in operands:
            self._visit(operand)

    def reads(self, head: Head, some: Head) -> bool:
        """Whether it reads a part of `head` that is not None in `some`, other than through the matmul."""
        used = self._scope.outputs[0].ancestors()
        given = jax.tree.structure(head).flatten_up_to(some)
        return any(x is not None and part in used for x, part in zip(given, self._parts, strict=True))

    def vectors(self, head: Head) -> tuple[list[Array], list[Array]]:
        """The sources as f32 vectors: `[N]` for those of rows and for scalars, then `[V]` for those of columns."""
        sources = [*self._loaded(False), *self._loaded(True)]
        values = self._scope.run([*jax.tree.leaves(head), jnp.zeros(head.shape)], [s.value for s in sources])[1]
        flat = [
            jnp.broadcast_to(jnp.ravel(x).astype(jnp.float32), head.shape[source.axis or 0])
            for source, x in zip(sources, values, strict=True)
        ]
        count = len(self._loaded(False))
        return flat[:count], flat[count:]

    def _loaded(self, of_columns: bool) -> list[Source]:
        found = (s for s in self.sources.values() if (s.axis == 1) == of_columns and not _is_number(s.value))
        return list(dict.fromkeys(found))

    def __call__(
        self, product: Array, rows: Sequence[Array], columns: Sequence[Array], tanh: Callable = jnp.tanh
    ) -> tuple[Array, Array]:
        """The logits of a tile, and their slope in the product."""
        given = dict(zip([*self._loaded(False), *self._loaded(True)], [*rows, *columns], strict=True))

        @functools.cache
        def result(value: Value) -> Any:
            if value == self._product:
                return product
            if (source := self.sources.get(value)) is None:
                name, operands = value.eqn.primitive.name, [result(x.inlined()) for x in value.operands]  # type: ignore[union-attr]
                return (ARITHMETIC | {"tanh": tanh}).get(name, lambda x: x)(*operands)
            if source not in given:
                return jnp.full(product.shape, source.value.constant, jnp.float32)
            return lax.broadcast_in_dim(given[source], product.shape, (source.axis or 0,))

        logits, slope = (value.inlined() for value in self._scope.outputs)
        ends_in_product = logits.eqn is not None and logits.eqn.primitive.name in ("mul", "div")
        return unfused(result(logits)) if ends_in_product else result(logits), result(slope)


def _is_number(value: Value) -> bool:
    return not value.shape and isinstance(value.atom, jax.extend.core.Literal)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelHead(Head):
    """Any head that the kernel takes, with its operands and its formula's vectors already computed."""

    matmul: Matmul
    row_vectors: list[Any]
    column_vectors: list[Any]
    formula: Formula = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, head: Head) -> "KernelHead":
        (pair,), formula = head.factors(), Formula(head)
        return cls(Matmul(pair.left, pair.right, pair.vocab), *formula.vectors(head), formula)

    def roles(self) -> Any:
        rows, columns = [Role(True, 0)] * len(self.row_vectors), [Role(False, 1, -1)] * len(self.column_vectors)
        return KernelHead(self.matmul.roles(), rows, columns, self.formula)

    def factors(self, wide: Any = None) -> list[Factors]:
        return self.matmul.factors(wide)

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        return self.formula(products[0], self.row_vectors, self.column_vectors)[0]
