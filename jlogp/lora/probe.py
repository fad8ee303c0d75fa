"""Tries a layer on made-up weights, to learn whether adding an update to its weight adds the update to its output.

A layer with a call of its own may do anything, such as cap or quantise its result. The real weights cannot be used to
find out, because they may be traced, or not loaded yet.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jlogp.lora.projection import Projection
from jlogp.lora.weights import weight_of, with_weight

Call = Callable[[Any, Array], Array]  # It takes a layer and that layer's input.
PERIOD = 251  # A made-up weight repeats this many random numbers.


def only_scales(table: nnx.Module, look_up: Call) -> bool:
    """Whether `look_up` gives each token's row, times a factor that does not depend on the table."""
    return _passes(_scales, *_outline(table, weight_ndim=2), look_up)


def only_multiplies(layer: nnx.Module, call: Call, projection: Projection) -> bool:
    """Whether `call` gives the product of its input and the weight, plus a term that does not depend on the weight."""
    return _passes(_multiplies, *_outline(layer, len(projection.kernel)), call, projection)


def _scales(table: nnx.Module, numbers: Array, look_up: Call) -> Array:
    rows, width = weight_of(table).shape
    # Powers of two from tiny to huge, so that scaling them rounds nothing and any clipping shows.
    weight = _repeated(jnp.ldexp(jnp.sign(numbers), numbers % 19 - 9), (rows, width))
    some = np.linspace(0, rows - 1, 16, dtype=np.int32)[::-1]
    tokens = jnp.tile(some, (jax.device_count(), 1))  # Any mesh divides this batch.
    actual, scale = (look_up(with_weight(table, nnx.Param(w)), tokens) for w in (weight, jnp.ones_like(weight)))
    return jnp.array(actual.shape == (*tokens.shape, width) and jnp.all(actual == scale * weight[tokens]))


def _multiplies(layer: nnx.Module, numbers: Array, call: Call, projection: Projection) -> Array:
    # These values are exact in bfloat16, and only eight inputs are non-zero, so the sums are exact on every device.
    values = (numbers / 16).astype(weight_of(layer).dtype)
    weight = _repeated(values, weight_of(layer).shape)
    sizes = dict(zip(projection.kernel, weight.shape, strict=True))
    x = _repeated(values, tuple(sizes.get(axis, 1) for axis in projection.input.replace("...", "BT")))
    x = jnp.where(jnp.arange(x.size).reshape(x.shape) < 8, x, 0)
    actual, bias = (call(with_weight(layer, nnx.Param(w)), x) for w in (weight, jnp.zeros_like(weight)))
    product = jnp.einsum(projection.equation, x, weight, preferred_element_type=jnp.float32)
    if actual.shape != product.shape:
        return jnp.array(False)
    # The layer may round the product to bfloat16, and round again when it adds the bias.
    return jnp.all(jnp.abs(actual - (product + bias)) <= 2**-7 * (jnp.abs(product) + jnp.abs(bias)))


def _outline(layer: nnx.Module, weight_ndim: int) -> tuple[Any, tuple]:
    """The layer's structure and the types of its arrays. Of scanned layers, it describes one."""
    arrays, structure = jax.tree.flatten(layer)
    scanned = weight_of(layer).ndim - weight_ndim
    return structure, tuple((array.shape[scanned:], array.dtype) for array in arrays)


@functools.lru_cache
def _passes(check: Callable[..., Array], structure: Any, types: tuple, *options: Any) -> bool:
    """Runs `check` on a layer of this outline, and on random integers of eight bits and a sign."""

    def run(numbers: Array) -> Array:
        layer = jax.tree.unflatten(structure, [jnp.full(shape, 3, dtype) for shape, dtype in types])
        return check(layer, numbers, *options)

    numbers = np.random.default_rng(0).integers(-255, 256, PERIOD, dtype=np.int32)
    # A compiled function runs at once, even while the model is being built under `jit`.
    return bool(jax.jit(run).lower(numbers).compile()(numbers))


def _repeated(values: Array, shape: tuple[int, ...]) -> Array:
    index = sum(31**axis % PERIOD * lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape)))
    return values[index % PERIOD]
