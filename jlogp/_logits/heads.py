"""What logits are made from. A head is a pytree of arrays, its parts, with the formula that turns them into logits.

Cut down to some rows and columns, a head is still a head, and its formula then gives one tile of the logits.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import automatic, mesh_of
from jlogp._base.shapes import Shape, is_float, result_dtype

T = TypeVar("T")

STATIC = {"static": True}
ONE_ROW = 2**17  # A CPU widens all of a bf16 matrix to multiply one row by it. Past this size we give it two.


@dataclasses.dataclass(frozen=True)
class Role:
    """How an array is laid out: whether it begins with the token axes, and how many axes of its own it has.

    `vocab` is the axis that runs over the vocabulary, counted from the end.
    """

    tokens: bool
    rank: int
    vocab: int | None = None
    is_mixed: bool = False  # Whether it was computed from several arrays, of which some may have no vocabulary axis.

    @property
    def is_row(self) -> bool:
        """Whether each token has its own, which serves the whole vocabulary, as with the hidden states."""
        return self.tokens and self.vocab is None


def map_parts(fn: Callable[..., Any], tree: T, *others: Any) -> T:
    """`fn(array, role, *others)` for each array of a tree. One whose node has no `roles` method is per token.

    Gradients have the structure of their inputs, with None where none is wanted, and those places stay None.
    """

    def role_of(node: Any) -> Any:
        return node.roles() if hasattr(node, "roles") else Role(True, 0)

    roles = jax.tree.map(role_of, tree, is_leaf=lambda node: hasattr(node, "roles"))
    return jax.tree.map(lambda x, *rest: None if x is None else fn(x, *rest), tree, roles, *others, is_leaf=is_none)


def parts(tree: Any) -> list[tuple[Any, Role]]:
    """The leaves of a tree, each with its role."""
    found: list[tuple[Any, Role]] = []
    map_parts(lambda *part: found.append(part), tree)
    return found


def only(keep: Callable[[Role], bool], tree: T) -> T:
    """The tree with None for every array whose role is not kept."""
    return map_parts(lambda x, role: x if keep(role) else None, tree)


def combine(some: T, others: T) -> T:
    """`some`, with its Nones filled in from `others`."""
    return jax.tree.map(lambda x, other: other if x is None else x, some, others, is_leaf=is_none)


def is_none(x: Any) -> bool:
    return x is None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """The operands of one matmul: `left [R, K]`, and `right [C, K]` or `[K, C]`, as `vocab` is -2 or -1."""

    left: Array
    right: Array
    vocab: int = dataclasses.field(metadata=STATIC)
    precision: Any = dataclasses.field(default=None, metadata=STATIC)

    def product(self, dtype: Any) -> Array:
        return self.dot(self.left, self.right, -1, -3 - self.vocab, dtype)

    def dot(self, a: Array, b: Array, a_axis: int, b_axis: int, dtype: Any) -> Array:
        """Contract one axis of two matrices, with sums in `dtype`."""
        if a.dtype != b.dtype:
            a, b = a.astype(dtype), b.astype(dtype)
        if len(a) == 1 and a_axis == -1 and b.dtype == jnp.bfloat16 and b.size > ONE_ROW:
            return self.dot(jnp.pad(a, ((0, 1), (0, 0))), b, a_axis, b_axis, dtype)[:1]
        axes = ((a_axis % 2,), (b_axis % 2,)), ((), ())
        return lax.dot_general(a, b, axes, self.precision, preferred_element_type=dtype)


def as_operand(x: Array, like: Any = jnp.bfloat16) -> Array:
    """Integers and 8-bit floats as the floats that a matmul takes. Every such dtype holds a byte's values exactly."""
    return x if is_float(x) and x.itemsize > 1 else x.astype(like if x.itemsize == 1 else jnp.float32)


class Head(abc.ABC):
    """The logits of a head are `finish(products)`, with a product for each of its `factors`.

    The matmuls are kept apart from the rest so that a back end can run them, keep them or pull a gradient through
    them in its own way. Both methods need a single token axis, and must be differentiable in the parts.
    """

    @abc.abstractmethod
    def roles(self) -> Any:
        """The same tree, with a `Role` in the place of each part. The first part with token axes has all of them."""

    def factors(self, wide: Any = None) -> list[Factors]:
        """With a dtype as `wide`, the caller wants their derivatives, which must not be rounded below it."""
        return []

    @abc.abstractmethod
    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        """`[R, C]` logits. Arithmetic is done in `dtype`."""

    def prepared(self, live: Array, dtype: Any, values: Any = None) -> "Head":
        """The same logits, after any work that is done once for all columns. Only `live` rows need be right.

        If this head is a stand-in through which another is differentiated, `values` is that other.
        """
        return self

    def spoilt_rows(self, is_token: Array) -> Any:
        """The rows whose own adapter holds NaN or an infinity outside the padding, or plain False."""
        return False

    def logits(self, dtype: Any) -> Array:
        return self.finish([pair.product(dtype) for pair in self.factors()], dtype)

    @property
    def columns(self) -> int:
        return next(x.shape[role.vocab] for x, role in parts(self) if role.vocab is not None)

    @property
    def shape(self) -> Shape:
        return (*next(x.shape[: x.ndim - role.rank] for x, role in parts(self) if role.tokens), self.columns)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of results: float32, or float64 if a part other than a scalar is."""
        return result_dtype([x for x, role in parts(self) if role.rank])

    @property
    def is_plain(self) -> bool:
        """Whether its formula is known to be finite where its parts are ones, and not to end in a large product."""
        return True

    @property
    def derives_matrix(self) -> bool:
        """Whether a matmul's matrix is cast or otherwise computed, so that a wide tile would copy the head."""
        return False

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Given(Head):
    """Logits that are an array already."""

    array: Any

    def roles(self) -> Any:
        return Given(Role(True, 1, -1))

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        return self.array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matmul(Head):
    """`hidden @ matrix` for a kernel, whose `vocab` axis is -1, and `hidden @ matrix.T` for a table, with -2."""

    hidden: Any
    matrix: Any
    vocab: int = dataclasses.field(metadata=STATIC)

    def roles(self) -> Any:
        return Matmul(Role(True, 1), Role(False, 2, self.vocab), self.vocab)

    def factors(self, wide: Any = None) -> list[Factors]:
        return [Factors(self.hidden, as_operand(self.matrix, self.hidden.dtype), self.vocab)]

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        return products[0]

    @property
    def derives_matrix(self) -> bool:
        return self.matrix.dtype != self.hidden.dtype and self.matrix.itemsize < 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adjusted(Head):
    """`softcap * tanh((scale * base + bias + update) / softcap)`, where each adjustment may be None.

    With a `width`, the logits are that many of the columns. Their parts may then differ in width until `fit_columns`.
    """

    base: Any
    scale: Any = None  # `[V]`, or `[]`.
    bias: Any = None
    update: Any = None  # An `Adapter` until it is prepared, and then the `Matmul` of its two low-rank factors.
    softcap: float | None = dataclasses.field(default=None, metadata=STATIC)
    width: int | None = dataclasses.field(default=None, metadata=STATIC)
    scales_columns: bool = dataclasses.field(default=False, metadata=STATIC)

    def roles(self) -> Any:
        vector, update = Role(False, 1, -1), self.update and self.update.roles()
        scale = vector if self.scales_columns else Role(False, 0)
        return self.replace(base=self.base.roles(), scale=scale, bias=vector, update=update)

    def factors(self, wide: Any = None) -> list[Factors]:
        return self.base.factors(wide) + (self.update.factors(wide) if self.update else [])

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        z = self.base.finish(products, dtype).astype(dtype)
        z = z if self.scale is None else z * lax.broadcast_to_rank(jnp.asarray(self.scale, dtype), 2)
        z = z if self.update is None else z + products[-1]
        z = z if self.bias is None else z + self.bias.astype(dtype)[None]
        return z if self.softcap is None else self.softcap * jnp.tanh(z * (1 / self.softcap))

    def prepared(self, live: Array, dtype: Any, values: Any = None) -> Head:
        update = self.update and self.update.as_matmul(
            self._adapter_inputs, values and values._adapter_inputs, live, dtype
        )
        return self.replace(base=self.base.prepared(live, dtype, values and values.base), update=update)

    @property
    def _adapter_inputs(self) -> Array:
        return self.base.hidden if self.update.inputs is None else self.update.inputs

    def spoilt_rows(self, is_token: Array) -> Any:
        return self.base.spoilt_rows(is_token) | (self.update is not None and self.update.spoilt_rows(is_token))

    @property
    def columns(self) -> int:
        return self.width or self.base.columns

    @property
    def is_plain(self) -> bool:
        return self.base.is_plain and self.scale is None

    @property
    def derives_matrix(self) -> bool:
        return self.base.derives_matrix

    @property
    def dtype(self) -> jnp.dtype:
        own = [x for x, role in parts(self.replace(base=Given(None))) if role.rank > 1 or role.vocab]
        return result_dtype([jax.ShapeDtypeStruct((), self.base.dtype), *own])


def fit_columns(head: Head, columns: int) -> Head:
    """With exactly `columns` in every part. Any that this adds must count as padding."""

    def fit(x: Array, role: Role) -> Array:
        if role.vocab is None or (extra := columns - x.shape[role.vocab]) == 0:
            return x
        widths = [(0, extra * (i == role.vocab), 0) for i in range(-x.ndim, 0)]
        pad = lambda x: lax.pad(x, jnp.ones((), x.dtype), widths)  # noqa: E731
        return automatic(
            pad,
            mesh_of(x),
            jax.P(*(None if i == role.vocab else axes for i, axes in enumerate(jax.typeof(x).sharding.spec, -x.ndim))),
            x,
        )

    def without_width(head: Head) -> Head:
        return head.replace(base=without_width(head.base), width=None) if isinstance(head, Adjusted) else head

    return without_width(map_parts(fit, head))


def innermost(head: Head) -> Head:
    """The head without its adjustments."""
    return innermost(head.base) if isinstance(head, Adjusted) else head


def with_innermost(head: Head, base: Head) -> Head:
    """The adjustments of `head`, applied to another base."""
    return head.replace(base=with_innermost(head.base, base)) if isinstance(head, Adjusted) else base
