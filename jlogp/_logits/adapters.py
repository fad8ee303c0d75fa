"""A low-rank update to the head."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._base.shapes import Shape, as_array, check_per_token, check_shape, floats, integers, to_int32, where_rows
from jlogp._logits.heads import STATIC, Matmul, Role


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """Checked `LoRAWeights`, as part of a head. If `inputs` is None, they are the hidden states of the head's base."""

    a: Any
    b: Any
    scale: Any
    ids: Any
    inputs: Any
    ranks: tuple[int, int] = dataclasses.field(metadata=STATIC)  # Of each factor, and of the scale.

    def roles(self) -> "Adapter":
        rank, scale = self.ranks
        shared = Role(False, rank), Role(False, rank, -1), Role(False, scale)
        return Adapter(*shared, Role(True, 0), Role(True, 1), self.ranks)

    @property
    def count(self) -> int:
        return len(self.a) if self.a.ndim == 3 else 1

    def as_matmul(self, base: Any, live: Array, dtype: Any) -> Matmul:
        """`[N, n * r]` scaled activations, zero for the adapters that a token does not use, and `[n * r, V]`."""
        inputs = where_rows(live, base.hidden if self.inputs is None else self.inputs, 0).astype(dtype)
        a, scale = lax.broadcast_to_rank(self.a.astype(dtype), 3), jnp.asarray(self.scale, dtype).reshape(1, -1, 1)
        low_rank = scale * jnp.einsum("td,ndr->tnr", inputs, a)
        if self.ids is not None:
            ids = to_int32(self.ids)[:, None, None]
            low_rank = jnp.where(ids == jnp.arange(self.count)[None, :, None], low_rank, 0)
            low_rank = jnp.where(ids < self.count, low_rank, jnp.nan)
        return Matmul(lax.collapse(low_rank, 1), lax.collapse(self.b, 0, self.b.ndim - 1), -1)


def checked_lora(lora: Any, tokens: Shape, width: int, size: int) -> Adapter:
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
    ids = None if lora.adapter_ids is None else integers("lora.adapter_ids", lora.adapter_ids)
    if ids is None and stack:
        raise ValueError(f"lora.a has shape {a.shape}, a stack of adapters, so lora.adapter_ids must choose")
    if ids is not None:
        check_per_token("lora.adapter_ids", ids, tokens)
    return Adapter(a, b, scale, ids, inputs, (a.ndim, scale.ndim))
