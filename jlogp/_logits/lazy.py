"""Logits that have not been computed: the hidden states and the head, kept apart."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jlogp._base.axes import as_spec, automatic, mesh_of
from jlogp._base.shapes import Shape, check_shape, floats
from jlogp._logits.adapters import LoRAWeights, checked_lora
from jlogp._logits.head_fn import Function, function_head
from jlogp._logits.heads import STATIC, Adjusted, Given, Head, Matmul, innermost, parts, with_innermost
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.tokens import explicit_layout, flatten_tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazyLogits:
    """Stands for `[..., V]` logits in every jlogp function. Made by `lazy_logits`; a pytree."""

    head: Head
    vocab_size: int | VocabLayout | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def shape(self) -> Shape:
        return self.head.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        """float32, or float64 if an input is."""
        return self.head.dtype

    def materialize(self, vocab_size: int | VocabLayout | None = None) -> Array:
        """The whole array. Given a `vocab_size`, here or in `lazy_logits`, it is in token order without padding."""
        return _materialize(as_head("logits", self), self.vocab_size if vocab_size is None else vocab_size)


Logits: TypeAlias = Array | LazyLogits


def lazy_logits(
    hidden: ArrayLike,
    *,
    kernel: ArrayLike | None = None,
    embedding: ArrayLike | None = None,
    head_fn: Callable[[Array], Array] | None = None,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    lora: LoRAWeights | None = None,
    vocab_size: int | VocabLayout | None = None,
) -> LazyLogits:
    """`softcap * tanh((hidden @ W + bias + lora) / softcap)`, left for the function that uses it to compute in tiles.

    Args:
        hidden: `[..., D]`.
        kernel: `W`, `[D, V]`. Give exactly one of `kernel`, `embedding` and `head_fn`.
        embedding: `W` transposed, `[V, D]`: a tied table.
        head_fn: Any differentiable function from `[rows, D]` to `[rows, V]`. Gradients reach what it closes over.
        bias: `[V]`.
        softcap: A positive Python number.
        lora: A low-rank update to `W`.
        vocab_size: The default for the option of that name, for a head with padding columns.
    """
    given = [name for name, x in (("kernel", kernel), ("embedding", embedding), ("head_fn", head_fn)) if x is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of kernel, embedding and head_fn; got {' and '.join(given) or 'none'}")
    states = floats("hidden", hidden)
    check_shape("hidden", states, (..., None), "[..., D]")
    if head_fn is not None:
        base = function_head(head_fn, states)
    else:
        base = _matmul(states, given[0], floats(given[0], kernel if embedding is None else embedding))  # type: ignore[arg-type]
    offsets = None if bias is None else floats("bias", bias)
    if offsets is not None:
        check_shape("bias", offsets, (base.columns,), f"one for each column of the logits {base.shape}")
    update = None if lora is None else checked_lora(lora, states.shape[:-1], states.shape[-1], base.columns)
    if update is not None and update.inputs is None and head_fn is not None:
        update = dataclasses.replace(update, inputs=states)
    return LazyLogits(Adjusted(base, offsets, update, _checked_softcap(softcap)), vocab_size)


def _matmul(hidden: Array, name: str, matrix: Array) -> Head:
    width = hidden.shape[-1]
    vocab, other, expected = (-1, "embedding", (width, None)) if name == "kernel" else (-2, "kernel", (None, width))
    swapped = matrix.ndim == 2 and matrix.shape[vocab] == width
    check_shape(name, matrix, expected, f"hidden has shape {hidden.shape}" + (f"; pass it as {other}=" * swapped))
    return Matmul(hidden, matrix, vocab)


def _checked_softcap(softcap: float | None) -> float | None:
    if isinstance(softcap, jax.core.Tracer):
        raise TypeError("softcap must be a Python number, but is traced; close over it or make it a static argument")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, but is {softcap}")
    return None if softcap is None else float(softcap)


def as_head(name: str, logits: Logits | ArrayLike) -> Head:
    """Either kind of logits as a head. `name` is the argument's, for errors."""
    if not isinstance(logits, LazyLogits):
        array = floats(name, logits)
        check_shape(name, array, (..., None), "[..., V]")
        return Given(array)
    if any(x.ndim != role.rank for x, role in parts(logits.head) if not role.tokens):
        raise ValueError(f"{name}: a LazyLogits cannot be stacked; make it after vmap or scan, or use it inside")
    return logits.head


@functools.partial(jax.jit, static_argnums=1)
def _materialize(head: Head, vocab_size: int | VocabLayout | None) -> Array:
    count, shape, dtype = token_count(vocab_size, head.columns), head.shape, head.dtype

    def compute(head: Head) -> Array:
        flat = flatten_tokens(head, shape[:-1]).prepared(jnp.ones(math.prod(shape[:-1]), bool), dtype)
        z = flat.logits(dtype).astype(dtype).reshape(shape)
        return z[..., vocab_size.sharded_to_full[:count]] if isinstance(vocab_size, VocabLayout) else z[..., :count]

    if isinstance(base := innermost(head), Function):
        head = with_innermost(head, Given(base.logits(dtype)))
    tokens, vocab = explicit_layout(head)
    return automatic(compute, mesh_of(head), as_spec(*tokens, vocab if vocab_size is None else ()), head)
