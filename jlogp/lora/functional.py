"""What the three layers compute, as pure functions that NNX and Linen share."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jlogp._base.shapes import check_per_token, first_offender, integers, to_int32
from jlogp._logits.adapters import LoRAWeights
from jlogp._logits.lazy import LazyLogits, lazy_logits
from jlogp.lora.factors import scale_of
from jlogp.lora.projection import Projection
from jlogp.lora.sharding import sharded_like
from jlogp.lora.update import Stack, low_rank_update, product, side_by_side
from jlogp.lora.vocabulary import Vocabulary

Dropout = Callable[[Array], Array] | None


class Adapters(NamedTuple):
    """A layer's adapters, and the ids that choose among them. In a stack, the first three have a leading axis `n`."""

    a: Array  # [*in, r]
    b: Array  # [r, *out]
    settings: Any  # [3]: rank, alpha and use_rslora
    ids: Array | None  # If None, the only adapter is on for every token.

    def stacked(self) -> tuple[Array, Array, Array]:
        """`a`, `b` and the scales, with a single adapter as a stack of one."""
        arrays = self.a, self.b, scale_of(self.settings)
        return arrays if self.settings.ndim == 2 else jax.tree.map(lambda array: array[None], arrays)


def checked_ids(adapter_ids: ArrayLike | None, num_adapters: int | None) -> Array | None:
    """Returns the ids as an array, or None for a single adapter that was given none. Traced ids are not checked."""
    if adapter_ids is None:
        if num_adapters:
            raise ValueError(
                f"This layer holds a stack of {num_adapters} adapters and none is chosen. Pass adapter_ids to it, or "
                "call with_adapters(model, adapter_ids); -1 chooses the base model."
            )
        return None
    ids, count = integers("adapter_ids", adapter_ids), num_adapters or 1
    if (bad := first_offender(lambda x: x >= count, ids)) is not None:
        raise ValueError(f"adapter_ids holds {bad}, but the layer's adapters are numbered 0 to {count - 1}.")
    return ids if ids.dtype == jnp.int32 else to_int32(ids)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def add_to_projection(
    y: Array, x: Array, adapters: Adapters, projection: Projection, precision: lax.PrecisionLike, is_head: bool = False
) -> Array:
    """Returns `y + lora(x)`, where `y` is the base layer's output. For a head, `defer` can cut the sum into tiles."""

    def added(y: Array, x: Array, adapters: Adapters) -> Array:
        to_flat, to_output = projection.transpositions
        x, ids = jnp.einsum(to_flat, x.astype(y.dtype)), adapters.ids
        a, b, scale = (adapters.a, adapters.b, scale_of(adapters.settings)) if ids is None else adapters.stacked()
        inputs, outputs = a.shape[scale.ndim : -1], b.shape[scale.ndim + 1 :]
        tokens = x.shape[: x.ndim - len(inputs)]
        x = x.reshape(*tokens, math.prod(inputs))
        stack = Stack(a.reshape(*scale.shape, -1, a.shape[-1]), b.reshape(*scale.shape, a.shape[-1], -1), scale)

        def like_y(flat: Array) -> Array:
            return jnp.einsum(to_output, flat.reshape(*tokens, *outputs))

        if ids is None:
            return y + like_y(product(x, stack, precision))
        if not is_head or ids.size <= 1:
            return y + like_y(low_rank_update(x, stack, ids, precision))
        flat, is_bad = side_by_side(x, stack, ids, precision)
        return jnp.where(like_y(jnp.broadcast_to(is_bad, flat.shape)), jnp.nan, y + like_y(flat))

    return sharded_like(y, added)(y, x, adapters)


@functools.partial(jax.jit, static_argnums=3)
def add_to_embedding(
    y: Array, tokens: Array, adapters: Adapters, vocabulary: Vocabulary, row_scale: Array | None = None
) -> Array:
    """Returns `y + row_scale * a[tokens] @ b`, where `y` holds the base table's rows, already scaled."""
    (a, b, scale), ids = adapters.stacked(), jnp.int32(0) if adapters.ids is None else adapters.ids
    check_per_token("adapter_ids", ids, tokens.shape)
    # Adapter and token are separate indices, so no token id can reach the next adapter's rows.
    rows = vocabulary.lookup(a, tokens, lax.expand_dims(ids, range(ids.ndim, tokens.ndim))).astype(y.dtype)
    update = sharded_like(y, low_rank_update)(rows, Stack(None, b, scale), ids)
    return y + (update if row_scale is None else row_scale * update)


def head_logits(
    hidden: Array,
    weights: dict[str, Any],
    dtype: DTypeLike | None,
    adapters: Adapters | None = None,
    dropout: Dropout = None,
    **options: Any,
) -> LazyLogits:
    """Calls `lazy_logits` with `weights`, after rounding them and the input as a Flax layer of this `dtype` would."""
    if dtype is not None and "head_fn" not in weights:
        hidden = hidden.astype(dtype)
        # Widening changes no value, and would copy the head.
        weights = jax.tree.map(lambda w: w if jnp.promote_types(w.dtype, dtype) == dtype else w.astype(dtype), weights)
    if adapters is None:
        return lazy_logits(hidden, **weights, **options)
    a, b, settings, ids = adapters
    lora = LoRAWeights(a, b, scale_of(settings), ids, inputs=dropout(hidden) if dropout else None)
    return lazy_logits(hidden, **weights, **options, lora=lora)
