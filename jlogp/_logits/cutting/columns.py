"""Walk back from a matmul's matrix, through casts, dequantisation and the like, to the weights that are stored.

The walk stops at an operation that it does not know. That operation's result is then computed whole, which costs a copy
of the head but is never wrong.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive

from jlogp._base.graph import Value
from jlogp._base.shapes import Shape, is_float
from jlogp._base.steps import Builder, Op, elementwise_op, rounded
from jlogp._logits.cutting.views import Columns, Shared, View

Visit = Callable[[Value, View], int]


def column_step(builder: Builder, visit: Visit, value: Value, view: Columns) -> int | None:
    """Adds the step that computes a tile's columns of `value`, or returns None if its operation cannot be sliced.

    `visit(operand, view)` continues the walk, and returns the step of an operand.
    """
    eqn, operands = value.eqn, value.operands
    if eqn is None or view.repeat is not None:
        return None
    if eqn.primitive.name in ("reshape", "squeeze") and (
        eqn.primitive.name == "squeeze" or not eqn.params["dimensions"]
    ):
        return visit(operands[0], view)
    if _is_lookup(eqn, operands):
        table, codes = operands
        lookup = _Lookup(eqn.params["mode"], eqn.params["fill_value"], value.dtype)
        return builder.add(lookup, visit(table, Shared((math.prod(table.shape),))), visit(codes, view))
    if (op := elementwise_op(eqn)) is not None:
        views = [_before_broadcast(x.shape or (1,) * len(value.shape), value.shape, view) for x in operands]
    elif eqn.primitive.name == "broadcast_in_dim":
        sizes = dict(zip(eqn.params["broadcast_dimensions"], operands[0].shape, strict=True))
        views = [_before_broadcast(tuple(sizes.get(i, 1) for i in range(len(value.shape))), value.shape, view)]
    else:
        return _step_along(builder, visit, value, view)
    if None in views:
        return None
    steps = [
        visit(x, own) if own == view else builder.add(spread, visit(x, own))
        for x, (own, spread) in zip(operands, filter(None, views), strict=True)
    ]
    return steps[0] if op is None else builder.add(op, *steps)


@dataclasses.dataclass(frozen=True)
class Reshape:
    """Reshapes its operand. In `shape`, -1 stands for the number of columns in the tile."""

    shape: Shape

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        return jnp.reshape(operands[0], self.shape)


def _is_lookup(eqn: JaxprEqn, operands: Sequence[Value]) -> bool:
    """Whether the equation replaces each code by one entry of a flat table, as in dequantising with a code book."""
    if eqn.primitive.name != "gather" or eqn.params["dimension_numbers"].operand_batching_dims:
        return False
    table, codes = operands
    return len(table.shape) == 1 and codes.shape[-1] == 1 and tuple(eqn.params["slice_sizes"]) == (1,)


@dataclasses.dataclass(frozen=True)
class _Lookup:
    mode: Any
    fill_value: Any
    dtype: Any

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        table, codes = operands
        table = table.astype(wide) if wide is not None and is_float(self) else table
        numbers = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))
        return lax.gather(table, codes[..., None], numbers, (1,), mode=self.mode, fill_value=self.fill_value)


@dataclasses.dataclass(frozen=True)
class _Broadcast:
    """Broadcasts over the axes before and after the tile's columns, for which -1 stands in both shapes."""

    source: Shape
    target: Shape
    view: Columns

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        x = jnp.reshape(operands[0], self.source)
        x = jnp.broadcast_to(x, [have if n == -1 else n for have, n in zip(x.shape, self.target, strict=True)])
        return x.reshape(self.view.before, -1, self.view.after)


def _before_broadcast(source: Shape, target: Shape, view: Columns) -> tuple[View, Op] | None:
    """Follows a broadcast from the shape `source` to `target` backwards, where `view` is that of its result.

    Returns the view of the operand, and the op that does the broadcast in a tile. Returns None if the axes of `target`
    cannot be split at the places where the vocabulary begins and ends.
    """
    first, last = view.before, view.before * view.size
    ends = list(itertools.accumulate(target, lambda a, b: a * b))
    edges = sorted({1, first, last, *ends})
    if any(b % a for a, b in itertools.pairwise(edges)):
        return None
    # Split the axes at those places, and group them into those before, within and after the vocabulary.
    sizes: list[list[tuple[int, int]]] = [[], [], []]
    for a, b in itertools.pairwise(edges):
        is_kept = source[next(i for i, end in enumerate(ends) if end >= b)] > 1
        sizes[(b > first) + (b > last)].append((b // a if is_kept else 1, b // a))
    have, want = ([tuple(pair[i] for pair in zone) for zone in sizes] for i in range(2))
    before, size, after = map(math.prod, have)
    op = _Broadcast((*have[0], -1, *have[2]), (*want[0], -1, *want[2]), view)
    if size == 1 and view.size > 1:
        return Shared() if before * after == 1 else Shared((before, after)), op
    repeat = None if size == view.size else ((before, *have[1], after), (before, *want[1], after))
    return Columns(before, view.size, after, repeat), op


@dataclasses.dataclass(frozen=True)
class _Along:
    """Runs an equation that works on each column separately, such as a transpose, on operands reshaped to `shapes`."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[Any, ...]
    view: Columns
    dtype: Any

    def __call__(self, operands: Sequence[Array], wide: Any) -> Array:
        params, is_widened = dict(self.params), wide is not None and self.primitive is not lax.bitcast_convert_type_p
        columns = max(x.shape[1] for x, shape in zip(operands, self.shapes, strict=True) if -1 in shape)
        arrays = [
            jnp.broadcast_to(jnp.reshape(x, shape), [columns if n == -1 else n for n in shape])
            for x, shape in zip(operands, self.shapes, strict=True)
        ]
        arrays = [
            x.astype(wide if is_widened and is_float(x) else own) for x, own in zip(arrays, self.dtypes, strict=True)
        ]
        if is_widened and self.primitive is lax.dot_general_p and is_float(self):
            params["preferred_element_type"] = wide
        if self.primitive is lax.slice_p:
            params["limit_indices"] = tuple(columns if n == -1 else n for n in params["limit_indices"])
        result = self.primitive.bind(*arrays, **params).reshape(self.view.before, columns, self.view.after)
        return rounded(result, self.dtype) if is_widened and is_float(self) else result


def _step_along(builder: Builder, visit: Visit, value: Value, view: Columns) -> int | None:
    eqn, axis = value.eqn, view.axis(value.shape)
    if eqn is None or axis is None or (axes := _operand_axes(eqn, value.operands, axis)) is None:
        return None
    params: dict[str, Any] = {key: None if "sharding" in key else x for key, x in eqn.params.items()}
    if eqn.primitive.name == "slice":
        params["limit_indices"] = _with_columns(eqn.params["limit_indices"], axis)
    pairs = list(zip(value.operands, axes, strict=True))
    shapes, dtypes = tuple(_with_columns(x.shape, own) for x, own in pairs), tuple(x.dtype for x, _ in pairs)
    steps = [visit(x, Shared(x.shape) if own is None else Columns.along(x.shape, own)) for x, own in pairs]
    return builder.add(_Along(eqn.primitive, tuple(sorted(params.items())), shapes, dtypes, view, value.dtype), *steps)


def _operand_axes(eqn: JaxprEqn, operands: Sequence[Value], axis: int) -> list[int | None] | None:
    """Returns each operand's vocabulary axis, given the result's `axis`, or None if the equation may mix columns."""
    params, ranks = eqn.params, [len(x.shape) for x in operands]
    match eqn.primitive.name:
        case "transpose":
            return [params["permutation"][axis]]
        case "concatenate" if axis != params["dimension"]:
            return [axis] * len(ranks)
        case "stack" if axis != params["axis"]:
            return [axis - (axis > params["axis"])] * len(ranks)
        case "bitcast_convert_type" if axis < ranks[0]:
            return [axis]
        case "slice" if params["start_indices"][axis] == 0 and (params["strides"] or [1] * ranks[0])[axis] == 1:
            return [axis]
        case "gather" if (
            not params["dimension_numbers"].offset_dims and not params["dimension_numbers"].operand_batching_dims
        ):
            return [None, axis]  # It looks codes up in a table with several axes.
        case "dot_general" if not params["dimension_numbers"][1][0]:
            contracted = params["dimension_numbers"][0]
            side, own = [(i, j) for i in range(2) for j in range(ranks[i]) if j not in contracted[i]][axis]
            return [own, None] if side == 0 else [None, own]
    return None


def _with_columns(shape: Shape, axis: int | None) -> Shape:
    return tuple(-1 if i == axis else n for i, n in enumerate(shape))
