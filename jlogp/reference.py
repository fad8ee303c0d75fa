"""Plain formulas on the full logits: slow, but differentiable to any order and in forward mode.

Both are a `LogProbFunction`. A negative label gives 0 and no gradient. A label past the vocabulary raises
`ValueError`, or gives NaN under `jit`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._base.axes import as_spec, automatic, mesh_of
from jlogp._base.shapes import check_shape, first_offender, integers, per_token, to_int32, where_rows
from jlogp._logits.adapters import Adapter
from jlogp._logits.head_fn import Function
from jlogp._logits.heads import Adjusted, Given, Head, Matmul, fit_columns, innermost, map_parts, with_innermost
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.lazy import LazyLogits, Logits, as_head
from jlogp._logits.tokens import explicit_layout, flatten_tokens, spread_tokens
from jlogp._logits.traced import Traced


def naive_logprobs(logits: Logits | ArrayLike, labels: ArrayLike) -> jax.Array:
    """Log-softmax of `logits [..., V]`, then the entry at `labels [...]`."""

    def gather(z: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.take_along_axis(jax.nn.log_softmax(z), ids[..., None], axis=-1)[..., 0]

    return _score(gather, logits, labels)


def categorical_logprobs(logits: Logits | ArrayLike, labels: ArrayLike) -> jax.Array:
    """Log-mass of `labels [...]` under the categorical distribution that `logits [..., V]` normalise to."""

    def log_mass(z: jax.Array, ids: jax.Array) -> jax.Array:
        z = z - jax.lax.stop_gradient(z.max(-1, keepdims=True))  # or a large common offset swallows the normaliser
        normalised = z - jax.nn.logsumexp(z, axis=-1, keepdims=True)
        return normalised.sum(-1, where=jax.nn.one_hot(ids, z.shape[-1], dtype=bool))

    return _score(log_mass, logits, labels)


def _score(
    formula: Callable[[jax.Array, jax.Array], jax.Array], logits: Logits | ArrayLike, labels: ArrayLike
) -> jax.Array:
    head, given = as_head("logits", logits), integers("labels", labels)
    vocab_size = logits.vocab_size if isinstance(logits, LazyLogits) else None
    size = token_count(vocab_size, head.columns)
    check_shape("labels", given, head.shape[:-1], f"the logits have shape {head.shape}")
    if (label := first_offender(lambda x: x >= size, given)) is not None:
        raise ValueError(f"labels hold {label}, but the vocabulary has only {size} tokens")
    ids, dtype = to_int32(jnp.asarray(given)), head.dtype
    mesh, spec = mesh_of(head), as_spec(*explicit_layout(head)[0])

    def without_ignored_rows(head: Head, ids: jax.Array) -> Head:
        """They may hold NaN, which would reach the head's gradient."""
        spread = spread_tokens(head, ids.shape)
        return map_parts(lambda x, role: where_rows(ids >= 0, x, 1 if role.rank else 0) if role.tokens else x, spread)

    def score(head: Head, ids: jax.Array) -> jax.Array:
        z = _full_logits(fit_columns(head, head.columns), dtype)
        z = z[..., vocab_size.sharded_to_full[:size]] if isinstance(vocab_size, VocabLayout) else z[..., :size]
        logprobs = formula(z, jnp.where((ids >= 0) & (ids < size), ids, 0))
        return jnp.where(ids >= size, jnp.nan, jnp.where(ids >= 0, logprobs, 0))

    if isinstance(function := innermost(head), Function):  # It runs with the mesh's own axis types, as it was traced.
        head = with_innermost(head, Given(function.without_ignored_rows(ids >= 0).logits(dtype)))
    return automatic(lambda head, ids: score(without_ignored_rows(head, ids), ids), mesh, spec, head, ids)


def _full_logits(head: Head, dtype: jnp.dtype) -> jax.Array:
    """By the formulas in the manual, and with none of the code that makes tiles."""
    match head:
        case Given(array):
            return array.astype(dtype)
        case Matmul(hidden, matrix, vocab):
            return hidden.astype(dtype) @ (matrix if vocab == -1 else matrix.T).astype(dtype)
        case Traced():  # The function itself is gone, so this runs its equations on the whole arrays.
            return flatten_tokens(head, head.shape[:-1]).logits(dtype).astype(dtype).reshape(head.shape)
        case Adjusted(base, scale, bias, update, softcap):
            z = _full_logits(base, dtype)
            z = z if scale is None else z * jnp.broadcast_to(jnp.asarray(scale, dtype), z.shape)
            z = z if bias is None else z + jnp.broadcast_to(bias.astype(dtype), z.shape)
            z = z if update is None else z + _low_rank_update(update, base, dtype)
            return z if softcap is None else softcap * jnp.tanh(z / softcap)
    raise TypeError(f"jlogp.reference has no formula for a {type(head).__name__}")


def _low_rank_update(adapter: Adapter, base: Any, dtype: jnp.dtype) -> jax.Array:
    inputs = (base.hidden if adapter.inputs is None else adapter.inputs).astype(dtype)
    a, b = (jax.lax.broadcast_to_rank(x.astype(dtype), 3) for x in (adapter.a, adapter.b))
    scales = jnp.broadcast_to(jnp.asarray(adapter.scale, dtype), (len(a),))
    ids = per_token(0 if adapter.ids is None else adapter.ids, inputs.shape[:-1])
    terms = (where_rows(ids == i, scales[i] * (inputs @ a[i] @ b[i]), 0) for i in range(len(a)))
    return where_rows(ids < len(a), functools.reduce(jnp.add, terms), jnp.nan)
