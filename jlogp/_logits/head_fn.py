"""A head that is any function: traced for one row, and mapped over however many a tile has."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._base.axes import mesh_of, varying_axes
from jlogp._base.closures import Closure, Program, close
from jlogp._base.shapes import check_shape
from jlogp._sweep.source import CAPTURED, Arrays


def trace_head(head_fn: Callable[[Array], Array], hidden: Array) -> tuple[Closure, int]:
    """Also returns how many columns it gives."""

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
    if not hasattr(result, "shape") or not jnp.issubdtype(result.dtype, jnp.floating):
        raise TypeError(f"head_fn must return one floating-point array, but returns {result}")
    check_shape("head_fn's result", result, (1, None), f"it was given one row, of shape {(1, hidden.shape[-1])}")
    return closure, result.shape[1]


def captured_columns(head: Closure) -> Arrays:
    """What it closes over, as a `Source`'s columns."""
    return {f"{CAPTURED}{i}": x for i, x in enumerate(head.captured)}


@dataclasses.dataclass(frozen=True)
class MappedHead:
    program: Program

    def __call__(self, columns: Arrays, hidden: Array) -> Array:
        if hidden.ndim > 1:
            return jax.vmap(functools.partial(self, columns))(hidden)
        count = sum(name.startswith(CAPTURED) for name in columns)
        return self.program([columns[f"{CAPTURED}{i}"] for i in range(count)], hidden[None])[0]
