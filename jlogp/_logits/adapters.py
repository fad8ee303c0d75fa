"""A low-rank update to the head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._base.shapes import (
    Shape,
    as_array,
    check_per_token,
    check_shape,
    floats,
    integers,
    per_token,
    to_int32,
)

DOWN_BLOCK = 2048  # Rows that are widened to f32 at a time.


@jax.custom_jvp
def _tangent_only(x: Array) -> Array:
    """Zeros with the derivative of `x`, whose value is then never computed."""
    return jnp.where(False, x, 0)  # Unlike `zeros_like`, batched under `vmap` as the derivative is.


_tangent_only.defjvp(lambda primals, tangents: (_tangent_only(*primals), tangents[0]))


class LoRAWeights(NamedTuple):
    """Adds `scale * hidden @ a @ b` to the logits, without forming `a @ b`.

    Attributes:
        a: `[D, r]`, or `[n, D, r]` for a stack of `n` adapters.
        b: `[r, V]`, or `[n, r, V]`.
        scale: A scalar, or `[n]`.
        adapter_ids: Which adapter to use: a scalar, one for each sequence or one for each token. Negative means
            none. A stack needs them.
        inputs: `[..., D]`, what `a` multiplies if not the hidden states themselves: those after dropout, say.
    """

    a: Array
    b: Array
    scale: ArrayLike = 1.0
    adapter_ids: ArrayLike | None = None
    inputs: Array | None = None

    def down(self, hidden: Array) -> Array:
        """`[..., n * r]` scaled activations, zero for the adapters that a token does not use."""
        a, scale = self.a.astype(hidden.dtype), jnp.asarray(self.scale, hidden.dtype)
        if self.adapter_ids is None:
            return scale * (hidden @ a)
        a = lax.broadcast_to_rank(a, 3)
        ids = to_int32(jnp.asarray(self.adapter_ids))
        ids = lax.expand_dims(ids, range(ids.ndim, hidden.ndim + 1))
        slots, scale = (lax.broadcast_to_rank(x[..., None], ids.ndim) for x in (jnp.arange(len(a)), scale))
        low_rank = jnp.where(ids == slots, scale * jnp.einsum("...d,ndr->...nr", hidden, a), 0)
        return jnp.where(ids < len(a), low_rank, jnp.nan).reshape(*hidden.shape[:-1], a.shape[0] * a.shape[2])

    def down_live(self, hidden: Array, wide: Array, live: Array) -> Array:
        """`down` of the `live` rows of `hidden [N, D]`, in blocks: the gradient of `a` then keeps no f32 copy of them.

        Their own gradient goes to `wide`, their f32 stand-in, where it joins the head's before it is rounded.
        """

        def rows(lora: LoRAWeights, x: Array, live: Array) -> Array:
            return lora.down(jnp.where(live[..., None], x.astype(wide.dtype), 0))

        if len(hidden) <= DOWN_BLOCK:
            return rows(self, wide, live)
        ids = None if self.adapter_ids is None else per_token(self.adapter_ids, live.shape)
        # Widened out here, so that the loop sums their gradients in f32.
        shared = self._replace(a=self.a.astype(wide.dtype), scale=jnp.asarray(self.scale, wide.dtype))
        row = jax.checkpoint(lambda xs: rows(shared._replace(adapter_ids=xs[0]), *xs[1:]), prevent_cse=False)
        value = lax.map(row, (ids, lax.stop_gradient(hidden), live), batch_size=DOWN_BLOCK)
        return value + _tangent_only(rows(lax.stop_gradient(self), wide, live))

    def up(self) -> Array:
        """`[n * r, V]`, to go with `down`."""
        return self.b.reshape(-1, self.b.shape[-1])


def checked_lora(lora: Any, tokens: Shape, width: int, size: int) -> LoRAWeights:
    if not isinstance(lora, LoRAWeights):
        raise TypeError(f"lora must be a jlogp.LoRAWeights, but is a {type(lora).__name__}")
    a, b, scale = floats("lora.a", lora.a), floats("lora.b", lora.b), as_array(lora.scale)
    stack = a.shape[:1] if a.ndim == 3 else ()
    check_shape("lora.a", a, (*stack, width, None), "[D, r], or [n, D, r] for a stack")
    check_shape("lora.b", b, (*stack, a.shape[-1], size), f"[r, V] or [n, r, V], where lora.a has shape {a.shape}")
    check_shape("lora.scale", scale, stack if scale.ndim else (), "a scalar, or one for each adapter of a stack")
    inputs = None if lora.inputs is None else floats("lora.inputs", lora.inputs)
    if inputs is not None:
        check_shape("lora.inputs", inputs, (*tokens, width), "that of the hidden states")
    if lora.adapter_ids is None:
        if stack:
            raise ValueError(f"lora.a has shape {a.shape}, a stack of adapters, so lora.adapter_ids must choose")
        return LoRAWeights(a, b, scale, None, inputs)
    ids = integers("lora.adapter_ids", lora.adapter_ids)
    check_per_token("lora.adapter_ids", ids, tokens)
    return LoRAWeights(a, b, scale, ids, inputs)
