"""What the three layers compute, as pure functions that NNX and Linen share."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jlogp._base.axes import automatic, mesh_of
from jlogp._base.shapes import check_per_token
from jlogp._logits.adapters import LoRAWeights
from jlogp._logits.lazy import LazyLogits, lazy_logits
from jlogp.lora.factors import scale_of
from jlogp.lora.projection import Projection
from jlogp.lora.sharding import sharded_like
from jlogp.lora.update import Stack, check_adapter_ids, low_rank_update, product, side_by_side, take
from jlogp.lora.vocabulary import Vocabulary

Dropout = Callable[[Array], Array] | None


class Adapters(NamedTuple):
    """A layer's arrays, each with a stack's axis first if it has one, and each token's choice."""

    a: Array  # [*in, r]
    b: Array  # [r, *out]
    settings: Any  # [3]
    ids: Array | None  # None: the only adapter is on for every token.

    def stacked(self) -> tuple[Array, Array, Array]:
        """`a`, `b` and the scales, with a single adapter as a stack of one."""
        arrays = self.a, self.b, scale_of(self.settings)
        return arrays if self.settings.ndim == 2 else jax.tree.map(lambda array: array[None], arrays)


def checked_ids(adapter_ids: ArrayLike | None, num_adapters: int | None) -> Array | None:
    """A single adapter needs no ids, and is on unless its id is negative."""
    if adapter_ids is None and num_adapters:
        raise ValueError(
            f"This layer holds a stack of {num_adapters} adapters and none is chosen. Pass adapter_ids to it, or call "
            "with_adapters(model, adapter_ids); -1 chooses the base model."
        )
    return None if adapter_ids is None else check_adapter_ids(adapter_ids, num_adapters or 1)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def add_to_projection(
    y: Array, x: Array, adapters: Adapters, projection: Projection, precision: lax.PrecisionLike, is_head: bool = False
) -> Array:
    """`y + lora(x)`, where `y` is the base layer's output. A head's is written so that `defer` can cut it up."""

    def added(y: Array, x: Array, adapters: Adapters) -> Array:
        is_mixed = is_head and adapters.ids is not None and adapters.ids.size > 1
        adapters = _only_chosen(adapters) if is_mixed and _is_sparse(adapters) else adapters
        x, ids = jnp.einsum(projection.equations[0], x.astype(y.dtype)), adapters.ids
        a, b, scale = (adapters.a, adapters.b, scale_of(adapters.settings)) if ids is None else adapters.stacked()
        inputs, outputs = a.shape[scale.ndim : -1], b.shape[scale.ndim + 1 :]
        tokens = x.shape[: x.ndim - len(inputs)]
        x = x.reshape(*tokens, math.prod(inputs))
        stack = Stack(a.reshape(*scale.shape, -1, a.shape[-1]), b.reshape(*scale.shape, a.shape[-1], -1), scale)

        def like_y(flat: Array) -> Array:
            return jnp.einsum(projection.equations[1], flat.reshape(*tokens, *outputs))

        if ids is None:
            return y + like_y(product(x, stack, precision))
        if not is_mixed:
            return y + like_y(low_rank_update(x, stack, ids, precision))
        flat, is_bad = side_by_side(x, stack, ids, precision)
        return jnp.where(like_y(jnp.broadcast_to(is_bad, flat.shape)), jnp.nan, y + like_y(flat))

    return sharded_like(y, added)(y, x, adapters)


def add_to_embedding(
    y: Array, tokens: Array, adapters: Adapters, vocabulary: Vocabulary, row_scale: Array | None = None
) -> Array:
    """`y + row_scale * a[tokens] @ b`, where `y` holds the base table's rows, already scaled."""
    return _add_to_embedding(vocabulary, y, tokens, adapters, row_scale)


def head_logits(
    hidden: Array,
    weights: dict[str, Any],
    dtype: DTypeLike | None,
    adapters: Adapters | None = None,
    dropout: Dropout = None,
    **options: Any,
) -> LazyLogits:
    """Lazy logits of `weights` (`kernel` or `embedding`, and `bias`), rounded as a layer of this `dtype` would."""
    if dtype is not None:
        hidden = hidden.astype(dtype)
        # Widening changes no value, and would copy the head.
        weights = jax.tree.map(lambda w: w if jnp.promote_types(w.dtype, dtype) == dtype else w.astype(dtype), weights)
    if adapters is None:
        return lazy_logits(hidden, **weights, **options)
    a, b, settings, ids = _only_chosen(adapters) if _is_sparse(adapters) else adapters
    lora = LoRAWeights(a, b, scale_of(settings), ids, inputs=dropout(hidden) if dropout else None)
    return lazy_logits(hidden, **weights, **options, lora=lora)


@functools.partial(jax.jit, static_argnums=0)
def _add_to_embedding(
    vocabulary: Vocabulary, y: Array, tokens: Array, adapters: Adapters, row_scale: Array | None
) -> Array:
    (a, b, scale), ids = adapters.stacked(), jnp.int32(0) if adapters.ids is None else adapters.ids
    check_per_token("adapter_ids", ids, tokens.shape)
    # Adapter and token are separate indices, so no token id can reach the next adapter's rows.
    rows = vocabulary.lookup(a, tokens, lax.expand_dims(ids, range(ids.ndim, tokens.ndim))).astype(y.dtype)
    update = sharded_like(y, low_rank_update)(rows, Stack(None, b, scale), ids)
    return y + (update if row_scale is None else row_scale * update)


def _is_sparse(adapters: Adapters) -> bool:
    return adapters.ids is not None and adapters.settings.ndim == 2 and 0 < adapters.ids.size < len(adapters.b)


@jax.jit
def _only_chosen(adapters: Adapters) -> Adapters:
    """A head's tile pays for every adapter of its stack, so with fewer ids than adapters, stack one for each id."""
    (a, b, settings, _), ids = adapters, jnp.asarray(adapters.ids)

    def chosen(x: Array, fill: int) -> Array:
        return automatic(lambda x, i: take(x, i.ravel(), fill), mesh_of(adapters), jax.typeof(x).sharding.spec, x, ids)

    places = jnp.where(ids < len(b), jnp.arange(ids.size).reshape(ids.shape), ids.size)
    return Adapters(chosen(a, 0), chosen(b, 0), chosen(settings, 1), jnp.where(ids < 0, -1, places))
