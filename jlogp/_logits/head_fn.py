"""A head that is given as an arbitrary function of the hidden states: the `head_fn` of `lazy_logits`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jlogp._base.axes import as_spec, automatic, explicit_axes, mesh_of, vary, varying_axes
from jlogp._base.closures import Closure, close
from jlogp._base.shapes import check_shape, is_float, per_token, result_dtype, where_rows
from jlogp._logits.cutting import CannotCutError
from jlogp._logits.heads import STATIC, Head, Role, innermost, with_innermost
from jlogp._logits.mixing import PROBE_ROWS, constants, mixing_operation
from jlogp._logits.modules import ModuleCall
from jlogp._logits.tracing import cut_head


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function(Head):
    """A `head_fn` that has been traced for one row.

    It has no columns to slice, so no sweep can take it. Before a sweep, `cut_if_possible` turns it into a `Traced`
    head, or else `_mesh/blocks.py` runs it on blocks of rows.
    """

    hidden: Any
    closure: Closure
    row: jax.ShapeDtypeStruct = dataclasses.field(metadata=STATIC)  # The type of one token's logits.

    def roles(self) -> Any:
        captured: list[Any] = [Role(False, var.aval.ndim) for var in self.closure.program.jaxpr.invars[:-1]]
        return Function(Role(True, 1), Closure(captured, self.closure.program), self.row)

    def finish(self, products: Sequence[Array], dtype: Any) -> Array:
        """Applies the function over any number of token axes, under the mesh axis types that it was traced with."""
        hidden, mesh, rows = self.hidden, mesh_of(self), lambda x: self.closure(x[None])[0]
        for _ in hidden.shape[:-1]:
            rows = jax.vmap(rows)
        with jax.sharding.use_abstract_mesh(mesh):
            if mesh.explicit_axes:
                hidden = jax.reshard(hidden, as_spec(*(explicit_axes(hidden, i) for i in range(hidden.ndim - 1)), ()))
            return rows(vary(hidden, varying_axes(self)))

    def without_ignored_rows(self, live: Array) -> "Function":
        """Replaces ignored rows, which may hold NaN, by ones. Zeros would make the gradient of a norm NaN."""
        # The function's input may vary only over the mesh axes that it was traced with. If the mask varies over others,
        # a row is kept when any of those devices needs it.
        if others := tuple(sorted(varying_axes(live) - varying_axes(self), key=str)):
            live = lax.pmax(live.astype(jnp.int32), others) > 0
        clear = lambda x, live: where_rows(per_token(live, x.shape[:-1]), x, 1)  # noqa: E731
        return self.replace(
            hidden=automatic(clear, mesh_of(self), jax.typeof(self.hidden).sharding.spec, self.hidden, live)
        )

    @property
    def columns(self) -> int:
        return self.row.shape[0]

    @property
    def dtype(self) -> jnp.dtype:
        return result_dtype((self.hidden, self.row))


def function_head(head_fn: Callable[[Array], Array], hidden: Array) -> Head:
    """Makes the head for a `head_fn`.

    A function that treats each row alone becomes a `Function`. One that does not, as with dropout, is cut at its matmul
    right away, so that the part before the matmul runs once on all rows.
    """
    call, width, dtype = ModuleCall(head_fn), hidden.shape[-1], jax.typeof(hidden).dtype
    if getattr(getattr(head_fn, "__self__", head_fn), "is_initializing", bool)():
        head_fn(jnp.zeros((1, width), dtype))  # This lets a Linen module create its parameters outside our trace.

    def trace(rows: int, varying: frozenset) -> Any:
        mesh = mesh_of(hidden)
        sharding = None if mesh.empty else jax.NamedSharding(mesh, jax.P())
        kind = jax.sharding.ManualAxisType(varying=varying) if varying else None
        with jax.sharding.use_abstract_mesh(mesh):
            block = jax.ShapeDtypeStruct((rows, width), dtype, sharding=sharding, manual_axis_type=kind)
            return close(lambda x: call(x)[0], block)

    closure, result = trace(1, varying_axes(hidden))
    if (axes := varying_axes((hidden, closure))) != varying_axes(hidden):
        closure, result = trace(1, axes)
    if not hasattr(result, "shape") or not is_float(result):
        raise TypeError(f"head_fn must return one floating-point array, but returns {result}")
    check_shape("head_fn's result", result, (1, None), f"it was given one row, of shape {(1, width)}")
    # Trace it again for a number of rows that no other axis has. That shows whether it mixes rows, or uses their count.
    sizes = [n for x in (hidden, result, *closure.captured) for n in x.shape[-2:]]
    rows = next((n for n in PROBE_ROWS if all(size % n for size in sizes)), PROBE_ROWS[0])
    probe, _ = trace(rows, axes)
    fixed = [
        {x.tobytes() if type(x) is np.ndarray and not x.ndim else x.shape for x in each.captured}
        | constants(each.program.jaxpr)
        for each in (closure, probe)
    ]
    mixing = mixing_operation(probe.program.jaxpr, rows) or (fixed[0] != fixed[1] and "their number")
    if not mixing:
        return Function(hidden, closure, jax.ShapeDtypeStruct(result.shape[1:], result.dtype))

    def on_all_rows() -> Any:
        logits, changes = call(jnp.asarray(hidden).reshape(-1, width))
        return logits.reshape(*hidden.shape[:-1], result.shape[1]), changes

    try:
        head, with_logits, _ = cut_head(on_all_rows)
    except CannotCutError as error:
        raise ValueError(
            f"head_fn cannot run on blocks of rows, since it mixes them through {mixing}, and {error}"
        ) from None
    call.commit(with_logits(None)[1])
    return head


def cut_if_possible(head: Head, live: Array) -> Head:
    """Turns the head's `Function` into a formula for one tile. Returns `head` if it has none, or it cannot be cut."""
    if not isinstance(function := innermost(head), Function):
        return head
    mesh, function = mesh_of(head), function.without_ignored_rows(live)
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            return with_innermost(head, cut_head(lambda: function.logits(head.dtype))[0])
    except CannotCutError:
        return head
