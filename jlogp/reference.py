"""The plain formulas on the full logits, for checking results and for second derivatives.

They hold the whole `[..., V]` array, so they are slow, but they can be differentiated to any order. Both are a
`LogProbFunction`, and take none of the options of `token_logprobs`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._base.axes import as_spec, automatic, mesh_of
from jlogp._base.scopes import scoped
from jlogp._base.shapes import check_shape, first_offender, integers, per_token, to_int32, where_rows
from jlogp._logits.adapters import Adapter
from jlogp._logits.head_fn import Function
from jlogp._logits.heads import Adjusted, Given, Head, Matmul, fit_columns, innermost, map_parts, with_innermost
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.lazy import LazyLogits, Logits, as_head
from jlogp._logits.tokens import explicit_layout, flatten_tokens, spread_tokens
from jlogp._logits.traced import Traced

__all__ = ["categorical_logprobs", "naive_logprobs"]


@scoped
def naive_logprobs(logits: Logits | ArrayLike, labels: ArrayLike) -> jax.Array:
    """Computes `log_softmax(logits)`, and reads the entry at each label.

    Args:
        logits: `[..., V]`, an array or a `LazyLogits`, which is computed whole.
        labels: Token ids `[...]`. A negative label is ignored.

    Returns:
        Log-probs `[...]` in float32, or in float64 if an input is. An ignored token has 0, and no gradient.

    Raises:
        ValueError: If the shapes do not fit, or a label is past the vocabulary. Under `jit`, such a label gives NaN.
        TypeError: If the logits are not floats, or the labels are not integers.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jlogp.reference import naive_logprobs
        >>> print(jax.jit(jax.hessian(naive_logprobs))(jnp.zeros(2), 0))
        [[-0.25  0.25]
         [ 0.25 -0.25]]
    """

    def gather(z: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.take_along_axis(jax.nn.log_softmax(z), ids[..., None], axis=-1)[..., 0]

    return _score(gather, logits, labels)


@scoped
def categorical_logprobs(logits: Logits | ArrayLike, labels: ArrayLike) -> jax.Array:
    """Normalises the logits as a categorical distribution does, and selects each label with a one-hot mask.

    Args:
        logits: `[..., V]`, an array or a `LazyLogits`, which is computed whole.
        labels: Token ids `[...]`. A negative label is ignored.

    Returns:
        Log-probs `[...]` in float32, or in float64 if an input is. An ignored token has 0, and no gradient.

    Raises:
        ValueError: If the shapes do not fit, or a label is past the vocabulary. Under `jit`, such a label gives NaN.
        TypeError: If the logits are not floats, or the labels are not integers.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jlogp.reference import categorical_logprobs
        >>> print(jax.jit(categorical_logprobs)(jnp.zeros(4), 2).round(2))
        -1.39
    """

    def log_mass(z: jax.Array, ids: jax.Array) -> jax.Array:
        # Without this shift, a large offset common to all logits would round the normaliser away.
        z = z - jax.lax.stop_gradient(z.max(-1, keepdims=True))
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
        """Ignored rows may hold NaN, which would reach the head's gradient, so they are overwritten."""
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
    """Computes all logits by the formulas in the manual, independently of the code that makes tiles."""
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
