"""Plain formulas on the full logits: slow, but differentiable to any order and in forward mode.

Both are a `LogProbFunction`. A negative label gives 0 and no gradient. A label past the vocabulary raises
`ValueError`, or gives NaN under `jit`.
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def naive_logprobs(logits: Any, labels: ArrayLike) -> jax.Array:
    """Log-softmax of `logits [..., V]`, then the entry at `labels [...]`."""

    def gather(z: jax.Array, ids: jax.Array) -> jax.Array:
        return jnp.take_along_axis(jax.nn.log_softmax(z), ids[..., None], axis=-1)[..., 0]

    return _score(gather, logits, labels)


def categorical_logprobs(logits: Any, labels: ArrayLike) -> jax.Array:
    """Log-mass of `labels [...]` under the categorical distribution that `logits [..., V]` normalise to."""

    def log_mass(z: jax.Array, ids: jax.Array) -> jax.Array:
        z = z - jax.lax.stop_gradient(z.max(-1, keepdims=True))  # or a large common offset swallows the normaliser
        normalised = z - jax.nn.logsumexp(z, axis=-1, keepdims=True)
        return normalised.sum(-1, where=jax.nn.one_hot(ids, z.shape[-1], dtype=bool))

    return _score(log_mass, logits, labels)


def _score(formula: Callable[[jax.Array, jax.Array], jax.Array], logits: Any, labels: ArrayLike) -> jax.Array:
    z = logits.materialize() if hasattr(logits, "materialize") else jnp.asarray(logits)
    z = z.astype(jnp.promote_types(z.dtype, jnp.float32))
    ids = jnp.asarray(labels)
    chex.assert_type(ids, int, custom_message="labels must be integers", exception_type=TypeError)
    chex.assert_shape(ids, z.shape[:-1], custom_message=f"labels, for logits {z.shape}", exception_type=ValueError)
    ids = ids.astype(int)
    live, bad = ids >= 0, ids >= z.shape[-1]
    if not isinstance(bad, jax.core.Tracer) and bad.any():
        raise ValueError(f"labels hold {ids.max()}, but the vocabulary has only {z.shape[-1]} tokens")
    logprobs = formula(jnp.where(live[..., None], z, 0), jnp.where(live & ~bad, ids, 0))
    return jnp.where(bad, jnp.nan, jnp.where(live, logprobs, 0))
