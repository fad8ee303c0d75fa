"""A `head_fn` on a mesh. Only the compiler knows how it is sharded, so it runs as written, on chunks of tokens."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import as_spec, automatic, mesh_of
from jlogp._base.shapes import per_token
from jlogp._logits.lazy import LazyLogits, Logits, apply_head_fn, explicit_layout, map_parts
from jlogp._mesh.task import Tokens

LOGITS_PER_DEVICE = 2**24


def map_chunks(
    fn: Callable[[tuple[Logits, ...], Tokens], Any], logits: tuple[Logits, ...], tokens: Tokens, devices: int
) -> Any:
    """`fn` on chunks in which every `head_fn` has been applied."""
    shape, mesh, (token_axes, _) = logits[0].shape[:-1], mesh_of((logits, tokens)), explicit_layout(logits[0])

    def place(x: Array) -> Array:
        return automatic(lambda x: per_token(x, shape), mesh, as_spec(*token_axes), x)

    logits = tuple(map_parts(lambda x, rows, vocab: place(x) if rows and vocab is None else x, part) for part in logits)
    tokens = automatic(lambda some: some.spread(shape), mesh, as_spec(*token_axes), tokens)
    whole = [i for i, axes in enumerate(token_axes) if not axes]
    if not whole or not math.prod(shape):
        return fn(tuple(_compute(part, tokens.mask) for part in logits), tokens)
    axis = max(whole, key=shape.__getitem__)
    least = min(math.ceil(math.prod(logits[0].shape) / (LOGITS_PER_DEVICE * devices)), shape[axis])
    count = next(n for n in range(least, shape[axis] + 1) if shape[axis] % n == 0)

    def cut(x: Array) -> Array:
        """Chunks of every `count`-th token, so that each device has its share however the axis is split."""
        return jnp.moveaxis(x.reshape(*x.shape[:axis], shape[axis] // count, count, *x.shape[axis + 1 :]), axis + 1, 0)

    # Shared arrays are widened out here so that the loop sums their gradients in f32.
    shared = tuple(map_parts(lambda x, has_tokens, _: None if has_tokens else _widen(x), part) for part in logits)
    chunks = tuple(map_parts(lambda x, has_tokens, _: cut(x) if has_tokens else None, part) for part in logits)

    @jax.checkpoint
    def chunk(inputs: tuple[Any, Tokens]) -> Any:
        own, some = inputs
        parts = jax.tree.map(lambda like, x, wide: wide.astype(like.dtype) if x is None else x, logits, own, shared)
        return fn(tuple(_compute(part, some.mask) for part in parts), some)

    with jax.sharding.use_abstract_mesh(mesh):
        results = lax.map(chunk, (chunks, jax.tree.map(cut, tokens)))
    return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, axis + 1), axis, axis + 2), results)


def _widen(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x


def _compute(logits: Logits, live: Any) -> Logits:
    if not isinstance(logits, LazyLogits) or logits.head_fn is None:
        return logits
    # An ignored row may hold NaN. Ones replace it, since zeros are a singular point of a norm.
    return apply_head_fn(dataclasses.replace(logits, hidden=jnp.where(live[..., None], logits.hidden, 1)))
