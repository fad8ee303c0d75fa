"""A head that is any function of the hidden states."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._base.axes import as_spec, explicit_axes, mesh_of, varying_axes
from jlogp._base.closures import Closure, close
from jlogp._base.shapes import check_shape, is_float, result_dtype
from jlogp._logits.heads import STATIC, Head, Role


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function(Head):
    """A `head_fn` that was traced for one row. No sweep takes it, since it has no columns to slice."""

    hidden: Any
    closure: Closure
    row: jax.ShapeDtypeStruct = dataclasses.field(metadata=STATIC)  # The type of one token's logits.

    def roles(self) -> Any:
        captured: list[Any] = [Role(False, var.aval.ndim) for var in self.closure.program.jaxpr.invars[:-1]]
        return Function(Role(True, 1), Closure(captured, self.closure.program), self.row)

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        """It takes any number of token axes, and runs with the mesh's own axis types, as it was traced."""
        hidden, mesh, rows = self.hidden, mesh_of(self), lambda x: self.closure(x[None])[0]
        for _ in hidden.shape[:-1]:
            rows = jax.vmap(rows)
        with jax.sharding.use_abstract_mesh(mesh):
            if mesh.explicit_axes:
                hidden = jax.reshard(hidden, as_spec(*(explicit_axes(hidden, i) for i in range(hidden.ndim - 1)), ()))
            return rows(hidden)

    @property
    def columns(self) -> int:
        return self.row.shape[0]

    @property
    def dtype(self) -> jnp.dtype:
        return result_dtype((self.hidden, self.row))


def function_head(head_fn: Callable[[Array], Array], hidden: Array) -> Head:
    def trace(varying: frozenset) -> tuple[Closure, Any]:
        mesh = mesh_of(hidden)
        sharding = None if mesh.empty else jax.NamedSharding(mesh, jax.P())
        kind = jax.sharding.ManualAxisType(varying=varying) if varying else None
        row = jax.ShapeDtypeStruct(
            (1, hidden.shape[-1]), jax.typeof(hidden).dtype, sharding=sharding, manual_axis_type=kind
        )
        with jax.sharding.use_abstract_mesh(mesh):
            return close(head_fn, row)

    if getattr(getattr(head_fn, "__self__", head_fn), "is_initializing", bool)():
        head_fn(jnp.zeros((1, hidden.shape[-1]), jax.typeof(hidden).dtype))  # A Linen module makes its parameters.
    closure, result = trace(varying_axes(hidden))
    if (axes := varying_axes((hidden, closure))) != varying_axes(hidden):
        closure, result = trace(axes)
    if not hasattr(result, "shape") or not is_float(result):
        raise TypeError(f"head_fn must return one floating-point array, but returns {result}")
    check_shape("head_fn's result", result, (1, None), f"it was given one row, of shape {(1, hidden.shape[-1])}")
    return Function(hidden, closure, jax.ShapeDtypeStruct(result.shape[1:], result.dtype))
