"""Two ways round slow conversions of bf16 in XLA's CPU back end. Neither changes a bit, and accelerators skip both."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def movable(x: Array) -> Array:
    """`x`, or its bits. Before jax 0.11.2, a CPU widens a whole bf16 array to f32 to slice, gather or update it."""
    return x.view(jnp.uint16) if _is_widened(x) else x


def move(op: Callable[..., Array], index: Any, *arrays: Array) -> Array:
    """`op(index, *arrays)` on `movable` arrays, tied to the index so that the cast stays inside a loop."""
    if not _is_widened(arrays[0]):
        return op(index, *arrays)
    index, arrays = lax.optimization_barrier((index, arrays))
    return op(index, *map(movable, arrays)).view(jnp.bfloat16)


def _is_widened(x: Array) -> bool:
    return x.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11, 2) and jax.default_backend() == "cpu"


def round_to(x: Array, dtype: jnp.dtype) -> Array:
    """`x.astype(dtype)`, bit for bit. On a CPU, XLA's own f32 to bf16 halves the speed of an `exp` fused with it."""
    if (x.dtype, dtype) != (jnp.float32, jnp.bfloat16):
        return x.astype(dtype)
    return lax.platform_dependent(x, cpu=_upper_half, default=lambda x: x.astype(dtype))


def _upper_half(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return lax.bitcast_convert_type(jnp.where(jnp.isnan(x), 0x7FC0, nearest_even).astype(jnp.uint16), jnp.bfloat16)
