"""Checks of shapes, dtypes and values, with errors that name the argument."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

Shape = tuple[int, ...]


def as_array(x: Any) -> Any:
    """Leaves JAX arrays and tracers alone, and converts anything else to NumPy, whose values can always be checked."""
    if hasattr(x, "__jax_array__") and not isinstance(x, Array):  # This is a Flax variable, for example.
        return jnp.asarray(x)
    return x if isinstance(x, Array) else np.asarray(x)


def floats(name: str, x: Any) -> Any:
    """Converts the argument `name` to an array, and raises `TypeError` unless it holds floats of 16 bits or more."""
    x = as_array(x)
    if x.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64):
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, but is {x.dtype}")
    return x


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def result_dtype(tree: Any) -> jnp.dtype:
    """Returns float32, or float64 if a leaf has that dtype and JAX has it enabled."""
    wide = any(x.dtype == jnp.float64 for x in jax.tree.leaves(tree))
    return jax.dtypes.canonicalize_dtype(jnp.float64 if wide else jnp.float32)


def integers(name: str, x: Any) -> Any:
    """Converts the argument `name` to an array, and raises `TypeError` unless it holds integers."""
    x = as_array(x)
    if x.size and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, but is {x.dtype}")
    if isinstance(x, np.ndarray) and x.dtype != np.int32:  # JAX would wrap a large 64-bit id round to a valid one.
        return np.clip(x.astype(np.float64), -1, 2**31 - 1).astype(np.int32)
    return x


def to_int32(ids: Array) -> Array:
    """Casts ids to int32 with saturation, so that an id past the vocabulary stays past it."""
    if ids.itemsize >= 4:
        ids = jnp.clip(ids, 0 if ids.dtype.kind == "u" else -1, 2**31 - 1)
    return ids.astype(jnp.int32)


def check_shape(name: str, x: Any, expected: tuple[Any, ...], why: str) -> None:
    """Raises `ValueError` unless `x` fits the chex pattern `expected`. `why` ends the message, and gives the reason."""
    try:
        chex.assert_shape(x, expected)
    except AssertionError:
        wanted = str(tuple(expected)).replace("None", "_").replace("Ellipsis", "...")
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have shape {wanted}: {why}") from None


def check_per_token(name: str, x: Any, shape: Shape, trailing: bool = False) -> None:
    """Checks that `x` is a scalar, or has a value for each sequence or token. With `trailing`, more axes may follow."""
    expected = tuple(1 if have == 1 else want for have, want in zip(x.shape, shape, strict=False))
    check_shape(name, x, expected + (...,) * trailing, f"a scalar, or a leading part of the tokens' shape {shape}")


def per_token(x: ArrayLike, shape: Shape) -> Array:
    """Broadcasts `x` to the tokens' `shape` by aligning the leading axes, where NumPy would align the trailing ones."""
    x = jnp.asarray(x)
    return jnp.broadcast_to(lax.expand_dims(x, range(x.ndim, len(shape))), (*shape, *x.shape[len(shape) :]))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def where_rows(keep: Array, x: Array, otherwise: ArrayLike) -> Array:
    """`jnp.where` for a condition that has only the leading axes of `x`."""
    return jnp.where(lax.expand_dims(keep, range(keep.ndim, x.ndim)), x, jnp.asarray(otherwise, x.dtype))


def first_offender(is_bad: Callable[..., Any], x: Any, *others: Any) -> Any:
    """Returns the first element of `x` for which `is_bad(x, *others)` holds.

    Returns None if there is none, and also if the values cannot be read, because they are traced or on another host.
    """
    arrays = [x, *(other for other in others if other is not None)]
    if any(isinstance(a, jax.core.Tracer) or not getattr(a, "is_fully_addressable", True) for a in arrays):
        return None
    x, *rest = (None if a is None else np.asarray(a) for a in (x, *others))
    bad = is_bad(x, *rest)
    return np.broadcast_to(x, bad.shape)[bad][0] if bad.any() else None
