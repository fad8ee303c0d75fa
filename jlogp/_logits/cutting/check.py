"""Refuse a cut that would still hold the logits, and name the operation that is in the way."""

from typing import Any

from jax.extend.core import JaxprEqn

from jlogp._base.graph import Value
from jlogp._base.steps import IDENTITIES, elementwise_op
from jlogp._logits.cutting.views import View

# Reading through these costs a matmul nothing, since they leave each number as it is.
FREE = IDENTITIES | {"reshape", "squeeze", "transpose", "slice"}
_MATMULS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}


class CannotCutError(ValueError):
    def __init__(self, cause: str):
        super().__init__(f"the logits cannot be computed a few columns at a time: {cause}")


def check_leaves(leaves: list[tuple[Value, View]], products: set[Value], operands: set[Value], columns: int) -> None:
    """No part may need the whole logits. `operands` are what the matmuls take from the tokens' side."""
    roles = [view.role(value.shape) for value, view in leaves]
    if not products or not any(role.vocab for role in roles):
        raise CannotCutError(f"they come from {operation(leaves[0][0])}, where a matmul by the head was expected")
    for (leaf, _), role in zip(leaves, roles, strict=True):
        is_large = role.tokens and role.vocab

        def is_logits(value: Value, is_large: Any = is_large) -> bool:
            is_wide = is_large and columns in value.shape
            return value in products or bool(is_wide and value.eqn and _multiplies(value.eqn))

        if leaf not in operands and any(map(is_logits, leaf.ancestors())):
            while elementwise_op((leaf := leaf.inlined()).eqn) or operation(leaf) in FREE | {"broadcast_in_dim"}:
                leaf = next(x for x in leaf.operands if any(map(is_logits, x.ancestors())))
            if is_logits(leaf):
                raise CannotCutError(f"a term of them comes whole from {operation(leaf)}")
            raise CannotCutError(f"{operation(leaf)} is applied to the head's result, and needs all of it")


def _multiplies(eqn: JaxprEqn) -> bool:
    """Whether it is a matmul of any kind, or has one in its body, as a loop or a `custom_vjp` may."""
    params = (x for param in eqn.params.values() for x in (param if isinstance(param, tuple) else (param,)))
    return eqn.primitive.name in _MATMULS or any(_multiplies(inner) for x in params for inner in getattr(x, "eqns", ()))


def operation(value: Value) -> str:
    eqn = value.inlined().eqn
    return "an input" if eqn is None else eqn.primitive.name
