"""Logits that have not been computed: the hidden states and the head, kept apart."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jlogp._base.axes import Axes, as_spec, automatic, explicit_axes, mesh_of
from jlogp._base.closures import Closure
from jlogp._base.shapes import Shape, check_shape, floats
from jlogp._logits.adapters import LoRAWeights, checked_lora
from jlogp._logits.head_fn import MappedHead, captured_columns, trace_head
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._sweep import Source
from jlogp._sweep.source import VOCAB_AXIS

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazyLogits:
    """Stands for `[..., V]` logits in every jlogp function. Made by `lazy_logits`; a pytree."""

    hidden: Array
    kernel: Array | None
    embedding: Array | None
    head_fn: Closure | None
    bias: Array | None
    lora: LoRAWeights | None
    softcap: float | None = dataclasses.field(metadata=_STATIC)
    vocab_size: int | VocabLayout | None = dataclasses.field(metadata=_STATIC)
    head_fn_columns: int = dataclasses.field(metadata=_STATIC)
    product: Array | None = None  # What `head_fn` gave, once it has been applied.

    @property
    def shape(self) -> Shape:
        heads = (self.kernel, -1), (self.embedding, -2), (self.product, -1)
        columns = next((x.shape[axis] for x, axis in heads if x is not None), self.head_fn_columns)
        return (*self.hidden.shape[:-1], columns)

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    @property
    def dtype(self) -> jnp.dtype:
        """float32, or float64 if an input is."""
        lora = self.lora and (self.lora.a, self.lora.b)
        return result_dtype((self.hidden, self.kernel, self.embedding, self.head_fn, self.product, self.bias, lora))

    def materialize(self, vocab_size: int | VocabLayout | None = None) -> Array:
        """The whole array. Given a `vocab_size`, here or in `lazy_logits`, it is in token order without padding."""
        check_unbatched(self)
        return _materialize(self, self.vocab_size if vocab_size is None else vocab_size)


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
    closure, columns = (None, 0) if head_fn is None else trace_head(head_fn, states)
    matrices = _checked_matrix("kernel", kernel, states), _checked_matrix("embedding", embedding, states)
    logits = LazyLogits(states, *matrices, closure, None, None, _checked_softcap(softcap), vocab_size, columns)
    offsets = None if bias is None else floats("bias", bias)
    if offsets is not None:
        check_shape("bias", offsets, logits.shape[-1:], f"one for each column of the logits {logits.shape}")
    lora = None if lora is None else checked_lora(lora, states.shape[:-1], states.shape[-1], logits.shape[-1])
    return dataclasses.replace(logits, bias=offsets, lora=lora)


def _checked_matrix(name: str, matrix: ArrayLike | None, hidden: Array) -> Array | None:
    if matrix is None:
        return None
    array, width = floats(name, matrix), hidden.shape[-1]
    other, expected = ("embedding", (width, None)) if name == "kernel" else ("kernel", (None, width))
    swapped = array.ndim == 2 and array.shape[VOCAB_AXIS[name]] == width
    check_shape(name, array, expected, f"hidden has shape {hidden.shape}" + (f"; pass it as {other}=" * swapped))
    return array


def check_unbatched(logits: LazyLogits) -> None:
    for name in ("kernel", "embedding"):
        if (matrix := getattr(logits, name)) is not None:
            check_shape(
                name, matrix, (None, None), "a LazyLogits cannot be stacked; call lazy_logits after vmap or scan"
            )


def _checked_softcap(softcap: float | None) -> float | None:
    if isinstance(softcap, jax.core.Tracer):
        raise TypeError("softcap must be a Python number, but is traced; close over it or make it a static argument")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, but is {softcap}")
    return None if softcap is None else float(softcap)


def result_dtype(tree: Any) -> jnp.dtype:
    wide = any(x.dtype == jnp.float64 for x in jax.tree.leaves(tree))
    return jax.dtypes.canonicalize_dtype(jnp.float64 if wide else jnp.float32)


def map_parts(fn: Callable[[Any, bool, int | None], Any], logits: Any) -> Any:
    """Map `fn(array, has_token_axes, vocab_dimension)` over the arrays of either kind of logits."""
    if not isinstance(logits, LazyLogits):
        return fn(logits, True, -1)

    def apply(tree: Any, has_tokens: bool, vocab: int | None) -> Any:
        return jax.tree.map(lambda x: fn(x, has_tokens, vocab), tree)

    kinds = (False, None), (False, -1), (False, None), (True, None), (True, None)
    return dataclasses.replace(
        logits,
        hidden=apply(logits.hidden, True, None),
        kernel=apply(logits.kernel, False, 1),
        embedding=apply(logits.embedding, False, 0),
        head_fn=apply(logits.head_fn, False, None),
        bias=apply(logits.bias, False, 0),
        product=apply(logits.product, True, -1),
        lora=logits.lora and LoRAWeights(*(apply(x, *kind) for x, kind in zip(logits.lora, kinds, strict=True))),
    )


def vocabulary_parts(logits: Logits) -> list[tuple[Array, int]]:
    """The arrays that have a vocabulary dimension, each with that dimension."""
    found = []
    map_parts(lambda x, _, dimension: found.append((x, dimension)), logits)
    return [(x, dimension) for x, dimension in found if dimension is not None]


def explicit_layout(logits: Logits, vocab_axes: Axes = ()) -> tuple[list[Axes], Axes]:
    """The Explicit axes of each token dimension, and those of the vocabulary unless `vocab_axes` name them."""
    rows = logits.hidden if isinstance(logits, LazyLogits) else logits
    found = (explicit_axes(x, dimension) for x, dimension in vocabulary_parts(logits))
    vocab_axes = vocab_axes or next((axes for axes in found if axes), ())
    return [explicit_axes(rows, i, without=vocab_axes) for i in range(rows.ndim - 1)], vocab_axes


def to_source(
    logits: Logits, dtype: jnp.dtype, live: Array | None = None, summed: Callable[[Array], Array] = lambda x: x
) -> Source:
    """The sweep's view of logits. Rows that are not `live` are kept away from the adapter's gradient.

    The hidden states' gradient goes back through `summed`, once the head's and the adapter's parts are added.
    """
    if not isinstance(logits, LazyLogits):
        return Source({"logits": logits}, {}, logits.shape[-1], dtype, {"logits": logits})
    rows = {"hidden": logits.hidden} if logits.product is None else {"logits": logits.product}
    wide = summed(logits.hidden).astype(dtype)
    parts = {"kernel": logits.kernel, "embedding": logits.embedding, "bias": logits.bias}
    columns = {name: x for name, x in parts.items() if x is not None}
    head_fn = None
    if logits.head_fn is not None:
        columns |= captured_columns(logits.head_fn)
        head_fn = MappedHead(logits.head_fn.program)
    if logits.lora is not None:
        own = logits.lora.inputs
        narrow, inputs = (logits.hidden, wide) if own is None else (own, own.astype(dtype))
        rows["low_rank"] = logits.lora.down(inputs) if live is None else logits.lora.down_live(narrow, inputs, live)
        columns["up"] = logits.lora.up()
    arrays = (rows | columns).items()
    targets = {k: wide if k == "hidden" else x for k, x in arrays if jnp.issubdtype(x.dtype, jnp.floating)}
    return Source(rows, columns, logits.shape[-1], dtype, targets, logits.softcap, head_fn)


def apply_head_fn(logits: LazyLogits) -> LazyLogits:
    """The same logits with `head_fn` applied. It runs with the mesh's own axis types, as it was traced."""
    if logits.head_fn is None:
        return logits
    hidden, mesh, (token_axes, _) = logits.hidden, mesh_of(logits), explicit_layout(logits)
    with jax.sharding.use_abstract_mesh(mesh):
        hidden = jax.reshard(hidden, as_spec(*token_axes, ())) if mesh.explicit_axes else hidden
        product = MappedHead(logits.head_fn.program)(captured_columns(logits.head_fn), hidden)
    return dataclasses.replace(logits, head_fn=None, product=product)


@functools.partial(jax.jit, static_argnums=1)
def _materialize(logits: LazyLogits, vocab_size: int | VocabLayout | None) -> Array:
    count = token_count(vocab_size, logits.shape[-1])

    def compute(logits: LazyLogits) -> Array:
        source = to_source(logits, logits.dtype)
        z = source.finish(source.raw())
        return z[..., vocab_size.sharded_to_full[:count]] if isinstance(vocab_size, VocabLayout) else z[..., :count]

    logits = apply_head_fn(logits)
    tokens, vocab = explicit_layout(logits)
    return automatic(compute, mesh_of(logits), as_spec(*tokens, vocab if vocab_size is None else ()), logits)
