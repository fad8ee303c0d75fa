"""Refuse a cut that would still compute the whole logits, and name the operation that is in the way."""

from typing import Any

from jax.extend.core import JaxprEqn

from jlogp._base.graph import Value
from jlogp._base.steps import IDENTITIES, elementwise_op
from jlogp._logits.cutting.views import View

# These operations change no number, so a matmul can read its operand through them at no cost.
FREE = IDENTITIES | {"reshape", "squeeze", "transpose", "slice"}
_MATMULS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}


class CannotCutError(ValueError):
    """The function's logits cannot be computed in tiles."""

    def __init__(self, cause: str):
        super().__init__(f"the logits cannot be computed a few columns at a time: {cause}")


def check_leaves(leaves: list[tuple[Value, View]], products: set[Value], operands: set[Value], columns: int) -> None:
    """Raises `CannotCutError` if computing one of the head's parts would take the whole logits.

    Args:
        leaves: The values at which the walk stopped, which are to become the parts.
        products: The results of the head's matmuls.
        operands: The hidden states that those matmuls take.
        columns: The width of the logits.
    """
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
    """Whether the equation is a matmul of any kind or contains one, as a loop or a `custom_vjp` may."""
    params = (x for param in eqn.params.values() for x in (param if isinstance(param, tuple) else (param,)))
    return eqn.primitive.name in _MATMULS or any(_multiplies(inner) for x in params for inner in getattr(x, "eqns", ()))


def operation(value: Value) -> str:
    """Names the primitive that computes `value`, for an error message."""
    eqn = value.inlined().eqn
    return "an input" if eqn is None else eqn.primitive.name
