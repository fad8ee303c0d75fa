"""Round a result to its final dtype."""

import jax.numpy as jnp
from jax import Array, lax


def round_to(x: Array, dtype: jnp.dtype) -> Array:
    """`x.astype(dtype)`, bit for bit. On a CPU, XLA's own f32 to bf16 halves the speed of an `exp` fused with it."""
    if (x.dtype, dtype) != (jnp.float32, jnp.bfloat16) or x.size < 2**16:
        return x.astype(dtype)
    return lax.platform_dependent(x, cpu=_upper_half, default=lambda x: x.astype(dtype))


def _upper_half(x: Array) -> Array:
    bits = lax.bitcast_convert_type(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7), jnp.uint32)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
