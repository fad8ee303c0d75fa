"""A low-rank (LoRA) update to the head."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._base.axes import automatic, mesh_of
from jlogp._base.shapes import Shape, as_array, check_per_token, check_shape, floats, integers, to_int32, where_rows
from jlogp._logits.heads import STATIC, Matmul, Role

BLOCK = 2048  # The hidden states are cast to float32 this many rows at a time.


class LoRAWeights(NamedTuple):
    """A LoRA adapter on the head, for `lazy_logits(..., lora=...)`.

    It adds `scale * hidden @ a @ b` to the logits without forming `a @ b`. With a stack of `n` adapters, each sequence
    or token can use a different one. `lazy_logits` checks the shapes.

    Attributes:
        a: The first factor `[D, r]`, or `[n, D, r]` for a stack.
        b: The second factor `[r, V]`, or `[n, r, V]` for a stack.
        scale: A scalar, usually `alpha / r`, or `[n]` for a stack.
        adapter_ids: Which adapter to use, as a scalar or with one id for each sequence or token. A negative id means no
            adapter. A stack requires them.
        inputs: What `a` multiplies, `[..., D]`, if that is not the hidden states. Use it for LoRA's dropout.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> stack = jlogp.LoRAWeights(jnp.ones((2, 4, 1)), jnp.ones((2, 1, 3)), jnp.array([0.5, 2.0]), [1, -1])
        >>> logits = jlogp.lazy_logits(jnp.ones((2, 4)), kernel=jnp.zeros((4, 3)), lora=stack)
        >>> logits.materialize().tolist()
        [[8.0, 8.0, 8.0], [0.0, 0.0, 0.0]]
    """

    a: Array
    b: Array
    scale: ArrayLike = 1.0
    adapter_ids: ArrayLike | None = None
    inputs: Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """`LoRAWeights` that have been checked, as part of a head. If `inputs` is None, the hidden states are used."""

    a: Any
    b: Any
    scale: Any
    ids: Any
    inputs: Any
    # How many axes the factors have, and how many the scale has.
    ranks: tuple[int, int] = dataclasses.field(metadata=STATIC)
    slots: int = dataclasses.field(metadata=STATIC)  # How many adapters the caller's stack has.

    def roles(self) -> Adapter:
        rank, scale = self.ranks
        shared = Role(False, rank), Role(False, rank, -1), Role(False, scale)
        return Adapter(*shared, Role(True, 0), Role(True, 1), self.ranks, self.slots)

    def only_chosen(self) -> Adapter:
        """Keeps one adapter for each id if there are fewer ids than adapters, since a tile pays for the whole stack."""
        if self.a.ndim == 2 or not 0 < self.ids.size < self.slots:
            return self
        # NumPy ids must stay concrete, so that a bad one can still raise.
        xp: Any = np if isinstance(self.ids, np.ndarray) else jnp
        ids = self.ids if xp is np else to_int32(self.ids)
        places = xp.where((ids >= 0) & (ids < self.slots), np.arange(ids.size, dtype=np.int32).reshape(ids.shape), ids)
        a, b, scale = (_take(x, ids) if x.ndim else x for x in (self.a, self.b, self.scale))
        return dataclasses.replace(self, a=a, b=b, scale=scale, ids=places)

    def spoilt_rows(self, is_token: Array) -> Any:
        if self.ids is None:
            return False
        a, b, scale = (~jnp.isfinite(x) for x in self._stacked())
        is_spoilt = a.any(axis=(1, 2)) | (b.any(axis=1) & is_token[None]).any(axis=1) | scale
        return (is_spoilt[None] & self._choices()).any(axis=1)

    def as_matmul(self, inputs: Array, values: Array | None, live: Array, dtype: Any) -> Matmul:
        """Expresses the update as one matmul, of activations `[N, n * r]` by the stacked `b`, `[n * r, V]`.

        The activations are `scale * inputs @ a`, and are zero for the adapters that a token does not use.

        If `values` is given, it holds the real inputs, and `inputs` is the float32 stand-in through which they get
        their gradient. Only the derivative of the result is then meaningful.
        """
        a, b, scale = self._stacked()
        if self.ids is not None:  # Tokens that do not use an adapter multiply it by zero, which would not remove a NaN.
            a, b, scale = (jnp.where(jnp.isfinite(x), x, 0) for x in (a, b, scale))
        a = scale.astype(dtype)[:, None, None] * a.astype(dtype)

        def project(x: Array, live: Array, a: Array) -> Array:
            return jnp.einsum("...d,ndr->...nr", where_rows(live, x, 0).astype(dtype), a)

        # Working in blocks keeps this product and the gradient of `a` from holding a float32 copy of all inputs.
        rows = inputs if values is None else lax.stop_gradient(values), live
        one = jax.checkpoint(lambda row: project(row[0], row[1], a), prevent_cse=False)
        low_rank = project(*rows, a) if len(live) <= BLOCK else lax.map(one, rows, batch_size=BLOCK)
        if values is not None:
            low_rank += project(inputs, live, lax.stop_gradient(a))
        if self.ids is not None:
            low_rank = where_rows(to_int32(self.ids) < len(a), where_rows(self._choices(), low_rank, 0), jnp.nan)
        return Matmul(lax.collapse(low_rank, 1), lax.collapse(b, 0, 2), -1)

    def _stacked(self) -> tuple[Array, Array, Array]:
        a, b = (lax.broadcast_to_rank(x, 3) for x in (self.a, self.b))
        return a, b, jnp.broadcast_to(self.scale, (len(a),))

    def _choices(self) -> Array:
        return to_int32(self.ids)[:, None] == jnp.arange(len(self._stacked()[0]))[None]


@jax.jit
def _take(stack: Array, ids: Array) -> Array:
    spec = jax.P(None, *jax.typeof(stack).sharding.spec[1:])
    return automatic(
        lambda x, ids: jnp.take(x, ids.ravel(), axis=0, mode="clip"), mesh_of((stack, ids)), spec, stack, ids
    )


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
    return Adapter(a, b, scale, ids, inputs, (a.ndim, scale.ndim), len(a) if stack else 1).only_chosen()
