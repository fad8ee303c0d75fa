"""What the three layers compute, as pure functions that NNX and Linen share."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jlogp.adapters import LoRAWeights
from jlogp.axes import automatic, mesh_of
from jlogp.logits import LazyLogits, lazy_logits
from jlogp.lora.factors import scale_of
from jlogp.lora.projection import Projection
from jlogp.lora.update import Stack, check_adapter_ids, low_rank_update
from jlogp.lora.vocabulary import Vocabulary
from jlogp.shapes import check_per_token


class Adapters(NamedTuple):
    """A stack in the shape of its layer, and each token's choice from it."""

    a: Array  # [n, *in, r]
    b: Array  # [n, r, *out]
    scale: Array  # [n]
    ids: Array


def choose(a: Array, b: Array, settings: ArrayLike, adapter_ids: ArrayLike | None) -> Adapters:
    """A single adapter becomes a stack of one, which is on unless its id is negative."""
    scale = scale_of(settings)
    if scale.ndim == 0:
        a, b, scale, adapter_ids = a[None], b[None], scale[None], 0 if adapter_ids is None else adapter_ids
    if adapter_ids is None:
        raise ValueError(
            f"This layer holds a stack of {len(scale)} adapters and none is chosen. Pass adapter_ids to it, or call "
            "with_adapters(model, adapter_ids); -1 chooses the base model."
        )
    return Adapters(a, b, scale, check_adapter_ids(adapter_ids, len(scale)))


def add_to_projection(
    y: Array, x: Array, adapters: Adapters, projection: Projection, precision: lax.PrecisionLike = None
) -> Array:
    """`y + lora(x)`, where `y` is the base layer's output."""

    def update(x: Array, adapters: Adapters) -> Array:
        a, b, scale, ids = adapters
        inputs, outputs = a.shape[1:-1], b.shape[2:]
        x = jnp.einsum(projection.equations[0], x.astype(y.dtype))
        tokens = x.shape[: x.ndim - len(inputs)]
        stack = Stack(a.reshape(len(a), -1, a.shape[-1]), b.reshape(*b.shape[:2], -1), scale)
        flat = low_rank_update(x.reshape(*tokens, math.prod(inputs)), stack, ids, precision)
        return jnp.einsum(projection.equations[1], flat.reshape(*tokens, *outputs))

    return y + sharded_like(y, update)(x, adapters)


def add_to_embedding(
    y: Array, tokens: Array, adapters: Adapters, vocabulary: Vocabulary, dropout: Callable[[Array], Array] | None
) -> Array:
    """`y + a[tokens] @ b`, where `y` holds the base table's rows."""
    check_per_token("adapter_ids", adapters.ids, tokens.shape)
    # Adapter and token are separate indices, so no token id can reach the next adapter's rows.
    ids = jnp.clip(lax.expand_dims(adapters.ids, range(adapters.ids.ndim, tokens.ndim)), 0, len(adapters.a) - 1)
    rows = vocabulary.lookup(adapters.a, tokens, ids).astype(y.dtype)
    if dropout:
        rows = rows * dropout(jnp.ones_like(rows[..., :1]))  # the input is one-hot: a token drops out as a whole
    return y + sharded_like(y, low_rank_update)(rows, Stack(None, adapters.b, adapters.scale), adapters.ids)


def head_logits(
    hidden: Array,
    weights: dict[str, Any],
    dtype: DTypeLike | None,
    adapters: Adapters | None = None,
    dropout: Callable[[Array], Array] | None = None,
    **options: Any,
) -> LazyLogits:
    """Lazy logits of `weights` (`kernel` or `embedding`, and `bias`), rounded as a layer of this `dtype` would."""
    if dtype is not None:
        hidden = hidden.astype(dtype)
        # Widening changes no value, and would copy the head.
        weights = jax.tree.map(lambda w: w if jnp.promote_types(w.dtype, dtype) == dtype else w.astype(dtype), weights)
    if adapters is None:
        return lazy_logits(hidden, **weights, **options)
    lora = LoRAWeights(*_only_chosen(adapters), inputs=dropout(hidden) if dropout else None)
    return lazy_logits(hidden, **weights, **options, lora=lora)


def sharded_like(y: Array, fn: Callable[..., Array]) -> Callable[..., Array]:
    """On Explicit axes, leaves the steps of `fn` to the compiler and gives its result the sharding of `y`."""
    return functools.partial(automatic, fn, mesh_of(y), jax.typeof(y).sharding.spec)


def _only_chosen(adapters: Adapters) -> Adapters:
    """A head's tile pays for every adapter of its stack, so with fewer ids than adapters, stack one for each id."""
    *stacks, ids = adapters
    if not 0 < ids.size < len(adapters.b):
        return adapters
    index = jnp.clip(ids, 0, len(adapters.b) - 1)
    a, b, scale = (
        automatic(lambda x, i: x[i.ravel()], mesh_of(stacks), jax.typeof(x).sharding.spec, x, index) for x in stacks
    )
    places = jnp.arange(ids.size).reshape(ids.shape)
    return Adapters(a, b, scale, jnp.where(ids < 0, -1, jnp.where(ids == index, places, ids.size)))
