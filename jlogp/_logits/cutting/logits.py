"""Walk back from the logits to the matmuls, through the values that have both token axes and a vocabulary axis."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jlogp._base.axes import Axes, as_axes, automatic, mesh_of
from jlogp._base.graph import PLAIN_CALLS, Scope, Value, linearised
from jlogp._base.shapes import is_float
from jlogp._base.steps import Builder, Cast, elementwise_op
from jlogp._logits.cutting import views
from jlogp._logits.cutting.check import FREE, CannotCutError, check_leaves, operation
from jlogp._logits.cutting.columns import Reshape, column_step
from jlogp._logits.cutting.matmuls import AsMatrix, Product, WithRule
from jlogp._logits.cutting.views import Columns, Logits, Move, Rows, Shared, View, without
from jlogp._logits.heads import Adjusted, Head, Role
from jlogp._logits.traced import Formula, MatmulSteps, Traced


class Cutter:
    """Cuts the head off a traced function whose logits are `result`, or raises `CannotCutError`.

    `in_rule` is set when the function is the derivative rule of a `custom_jvp`. Its matmuls then remain ordinary steps
    of the formula, and are not handed to the back end.
    """

    def __init__(self, result: Value, view: View | None = None, *, in_rule: bool = False):
        self.result, self.builder, self.in_rule = result, Builder(), in_rule
        self.matmuls: list[MatmulSteps] = []
        self.products: set[Value] = set()
        self.operands: set[Value] = set()  # These are the hidden states that the matmuls take.
        self.constraints: list[Axes] = []  # The mesh axes that sharding constraints give to the vocabulary.
        self.derives_matrix = False
        self.visit = functools.cache(self._visit)
        self.output = self.visit(result, view or Logits(len(result.shape) - 1, ()))
        if not in_rule:
            check_leaves(self.leaves, self.products, self.operands, result.shape[-1])

    @property
    def leaves(self) -> list[tuple[Value, View]]:
        """The values at which the walk stopped, each with its view. They become the head's parts."""
        return list(self.builder.inputs)

    @property
    def values(self) -> list[Value]:
        """The values whose arrays `head` needs: the leaves, and the start indices of any dynamic slices."""
        moves = (move for _, view in self.leaves for move in getattr(view, "moves", ()))
        return list(dict.fromkeys([*(value for value, _ in self.leaves), *(x for move in moves for x in move.values)]))

    def head(self, arrays: Sequence[Array]) -> Head:
        """Builds the head from the arrays that the function computed for `values`."""
        given, mesh = dict(zip(self.values, arrays, strict=True)), mesh_of(arrays)
        *token_axes, vocab_axes = self.result.atom.aval.sharding.spec

        def part(value: Value, view: View) -> Array:
            x, role = given[value], view.role(value.shape)
            if isinstance(view, Columns) and view.axis(value.shape) is not None:
                return x
            if not mesh.explicit_axes:
                return view.part(x, given.__getitem__)
            spec = jax.P(*token_axes) if role.tokens else jax.P(None, vocab_axes) if role.vocab else jax.P()
            return automatic(lambda x: view.part(x, given.__getitem__), mesh, spec, jnp.asarray(x))

        def role_of(value: Value, view: View) -> Role:
            role = view.role(value.shape)
            sources = (x for x in value.ancestors() if x.eqn is None and is_float(x)) if role.vocab else ()
            return dataclasses.replace(role, is_mixed=sum(not isinstance(x.atom, Literal) for x in sources) > 1)

        roles = tuple(role_of(*leaf) for leaf in self.leaves)
        steps, matmuls = self.builder.steps(self.output), tuple(self.matmuls)
        formula = Formula(steps, matmuls, roles, self.result.dtype, self.derives_matrix)
        return Adjusted(Traced(tuple(part(*leaf) for leaf in self.leaves), formula), width=self.result.shape[-1])

    def _visit(self, value: Value, view: View) -> int:
        """Adds the steps that compute `value` in a tile, where it looks like `view`, and returns the last one."""
        inner = value.inlined()
        name = inner.eqn and inner.eqn.primitive.name
        if name == "pvary":  # The sweep marks arrays as varying itself, after it has cast them to float32.
            return self.visit(inner.operands[0], view)
        if name in ("sharding_constraint", "reshard"):
            self._note_constraint(inner, view)
        if isinstance(view, Logits):
            return self._logit_step(inner, view)
        if isinstance(view, Columns):
            step = column_step(self.builder, self.visit, inner, view)
            self.derives_matrix |= step is not None and name not in FREE and view.before * view.after > 1
            if step is not None:
                return step
            leaf = self.builder.input((inner, view))
            return self.builder.add(Reshape((view.before, -1, view.after)), leaf)
        if (
            self.in_rule
            and (op := elementwise_op(inner.eqn))
            and all(x.shape in (inner.shape, ()) for x in inner.operands)
        ):
            return self.builder.add(op, *(self.visit(x, view if x.shape else Shared()) for x in inner.operands))
        return self.builder.input((inner if self.in_rule else value, view))

    def _logit_step(self, value: Value, view: Logits) -> int:
        """Visits a value that has both the token axes and the vocabulary axis."""
        eqn, axis, tokens = value.eqn, view.axis, without(value.shape, view.axis)
        name, params = (eqn.primitive.name, eqn.params) if eqn else (None, {})

        def through(own: int | None, fn: Any, *settings: Any, x: Value | None = None, values: tuple = ()) -> int:
            """Visits an operand whose vocabulary axis is `own`, noting that `fn` must be applied to its token axes."""
            x = x or value.operands[0]
            moves = (Move(fn, settings, values), *view.moves)
            if math.prod(x.shape) == 1 and value.shape[axis] > 1:
                return self.visit(x, Shared())
            if own is None or x.shape[own] < value.shape[axis]:
                return self.visit(x, Rows(() if own is None else (own,), moves))
            return self.visit(x, Logits(own, moves))

        if (op := elementwise_op(eqn)) is not None:
            places = tuple(range(len(tokens)))
            steps = [
                self.visit(x, view)
                if x.shape == value.shape
                else through(axis if x.shape else None, views.broadcast, tokens, places, x=x)
                for x in value.operands
            ]
            return self.builder.add(op, *steps)
        if name == "dot_general":
            return self._matmul(value, view)
        if name == "custom_jvp_call":
            return self._with_rule(value, view)
        if name == "broadcast_in_dim":
            given = params["broadcast_dimensions"]
            places = tuple(i - (i > axis) for i in given if i != axis)
            return through(given.index(axis) if axis in given else None, views.broadcast, tokens, places)
        if name == "transpose":
            order = params["permutation"]
            return through(order[axis], views.transpose, tuple(i - (i > order[axis]) for i in without(order, axis)))
        if name == "squeeze" or (name == "reshape" and not params["dimensions"]):
            if (own := Columns.along(value.shape, axis).axis(value.operands[0].shape)) is not None:
                return through(own, views.reshape, tokens)
        elif name == "slice":
            bounds = params["start_indices"], params["limit_indices"], params["strides"] or (1,) * len(value.shape)
            if (bounds[0][axis], bounds[2][axis]) == (0, 1):  # Columns that it drops at the end count as padding.
                return through(axis, views.slice_tokens, *(without(each, axis) for each in bounds))
        elif name == "dynamic_slice" and value.operands[0].shape[axis] == value.shape[axis] and not self.in_rule:
            return through(axis, views.dynamic_slice_tokens, tokens, values=without(value.operands[1:], axis))
        if math.prod(tokens) == 1:
            return self.builder.add(Reshape((1, -1)), self.visit(value, Columns.along(value.shape, axis)))
        return self.builder.input((value, view))

    def _matmul(self, value: Value, view: Logits) -> int:
        """Visits a matmul of the head: its hidden states become a part, and the walk continues into its matrix."""
        assert value.eqn is not None
        (contracted, batch), operands = value.eqn.params["dimension_numbers"], value.operands
        free = [(i, j) for i in range(2) for j in range(len(operands[i].shape)) if j not in (*contracted[i], *batch[i])]
        side, axis = free[view.axis - len(batch[0])] if view.axis >= len(batch[0]) else (0, None)
        matrix, rows = operands[side], operands[1 - side]
        depth = math.prod(matrix.shape[i] for i in contracted[side])
        if axis is None or math.prod(matrix.shape) != depth * matrix.shape[axis]:
            raise CannotCutError("its dot_general does not multiply all tokens by the same matrix")
        features = tuple(theirs for _, theirs in sorted(zip(contracted[side], contracted[1 - side], strict=True)))
        moves = (Move(views.reshape, (without(value.shape, view.axis),)), *view.moves)
        left = self.visit(rows, Rows(features, moves))
        while len(matrix.shape) == 2 and (inner := matrix.inlined()).eqn and inner.eqn.primitive.name == "transpose":
            matrix, axis = inner.operands[0], inner.eqn.params["permutation"][axis]
        columns = Columns.along(matrix.shape, axis)
        vocab, right = -2 if columns.before == 1 else -1, self.visit(matrix, columns)
        right = self.builder.add(AsMatrix(vocab, depth), right)
        precision = value.eqn.params["precision"]
        self.products.add(value)
        self.operands.add(rows)
        if self.in_rule:
            return self.builder.add(Cast(value.dtype), self.builder.add(Product(vocab, precision), left, right))
        self.matmuls.append(MatmulSteps(left, right, vocab, precision))
        return self.builder.add(Cast(value.dtype), self.builder.add(-len(self.matmuls)))

    def _with_rule(self, value: Value, view: Logits) -> int:
        """Visits a `custom_jvp` that contains a matmul. Its rule is cut too, so that a tile has the same derivative."""
        assert value.eqn is not None
        scope = Scope(linearised(value.eqn), calls=PLAIN_CALLS | {"custom_jvp_call"})
        operands, count = value.operands, len(value.eqn.outvars)
        owners = [*range(len(operands)), *(i for i, x in enumerate(operands) if is_float(x))]
        outputs = scope.outputs[value.eqn.outvars.index(value.atom) :: count]
        rule = Cutter(outputs[0], view, in_rule=True)
        steps = rule.builder.steps(rule.output, rule.visit(outputs[1], view))
        inputs, wiring = Builder(), []
        for leaf, own in rule.leaves:
            if leaf.constant is not None and own == Shared():
                wiring.append((inputs.input((leaf, own)), False))
            elif leaf in scope.inputs:
                place = scope.inputs.index(leaf)
                wiring.append((inputs.input((operands[owners[place]], own)), place >= len(operands)))
            else:
                raise CannotCutError(f"a custom_jvp round its matmul also holds {operation(leaf)}; move that out of it")
        self.products.add(value)
        self.derives_matrix |= rule.derives_matrix
        leaves = (self._operand_of_rule(*leaf) for leaf in inputs.inputs)
        return self.builder.add(WithRule(steps, tuple(wiring)), *leaves)

    def _operand_of_rule(self, value: Value, view: View) -> int:
        if isinstance(view, Rows):
            self.operands.add(value)
        return self.visit(value, view)

    def _note_constraint(self, value: Value, view: View) -> None:
        """Records the mesh axes that a sharding constraint gives to the vocabulary."""
        assert value.eqn is not None
        axis = view.axis if isinstance(view, Logits) else view.axis(value.shape) if isinstance(view, Columns) else None
        spec = getattr(value.eqn.params.get("sharding") or value.eqn.params.get("dst_sharding"), "spec", ())
        if axis is not None and axis < len(spec) and spec[axis] is not jax.P.UNCONSTRAINED:
            self.constraints.append(as_axes(spec[axis]))
