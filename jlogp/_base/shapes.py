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
    """JAX arrays and tracers as they are, and anything else in NumPy, which costs no transfer and no trace."""
    if hasattr(x, "__jax_array__") and not isinstance(x, Array):  # A Flax variable.
        return jnp.asarray(x)
    return x if isinstance(x, Array) else np.asarray(x)


def floats(name: str, x: Any) -> Any:
    x = as_array(x)
    if x.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64):
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, but is {x.dtype}")
    return x


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def result_dtype(tree: Any) -> jnp.dtype:
    """float32, or float64 if a leaf is."""
    wide = any(x.dtype == jnp.float64 for x in jax.tree.leaves(tree))
    return jax.dtypes.canonicalize_dtype(jnp.float64 if wide else jnp.float32)


def integers(name: str, x: Any) -> Any:
    x = as_array(x)
    if x.size and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, but is {x.dtype}")
    if isinstance(x, np.ndarray) and x.dtype != np.int32:  # JAX would wrap a 64-bit id round.
        return np.clip(x.astype(np.float64), -1, 2**31 - 1).astype(np.int32)
    return x


def to_int32(ids: Array) -> Array:
    """Saturating, so that an id past the vocabulary stays past it."""
    return (jnp.clip(ids, 0 if ids.dtype.kind == "u" else -1, 2**31 - 1) if ids.itemsize >= 4 else ids).astype(
        jnp.int32
    )


def check_shape(name: str, x: Any, expected: tuple[Any, ...], why: str) -> None:
    """`expected` is a chex pattern. `why` says where it comes from and, if that is plain, how to fix the call."""
    try:
        chex.assert_shape(x, expected)
    except AssertionError:
        wanted = str(tuple(expected)).replace("None", "_").replace("Ellipsis", "...")
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have shape {wanted}: {why}") from None


def check_per_token(name: str, x: Any, shape: Shape, trailing: bool = False) -> None:
    """A scalar, one value for each sequence, or one for each token; with `trailing`, more axes may follow."""
    expected = tuple(1 if have == 1 else want for have, want in zip(x.shape, shape, strict=False))
    check_shape(name, x, expected + (...,) * trailing, f"a scalar, or a leading part of the tokens' shape {shape}")


def per_token(x: ArrayLike, shape: Shape) -> Array:
    """Broadcast from the left, where NumPy would from the right."""
    x = jnp.asarray(x)
    return jnp.broadcast_to(lax.expand_dims(x, range(x.ndim, len(shape))), (*shape, *x.shape[len(shape) :]))


def where_rows(keep: Array, x: Array, otherwise: ArrayLike) -> Array:
    """`jnp.where` for a condition that has only the leading axes of `x`."""
    return jnp.where(lax.expand_dims(keep, range(keep.ndim, x.ndim)), x, jnp.asarray(otherwise, x.dtype))


def first_offender(is_bad: Callable[..., Any], x: Any, *others: Any) -> Any:
    """The first element of `x` where `is_bad(x, *others)`. None if there is none, or if a value is not known yet."""
    arrays = [x, *(other for other in others if other is not None)]
    if any(isinstance(a, jax.core.Tracer) or not getattr(a, "is_fully_addressable", True) for a in arrays):
        return None
    x, *rest = (None if a is None else np.asarray(a) for a in (x, *others))
    bad = is_bad(x, *rest)
    return np.broadcast_to(x, bad.shape)[bad][0] if bad.any() else None
