"""Plain formulas on the full logits: slow, but differentiable to any order and in forward mode.

Both are a `LogProbFunction`. A negative label gives 0 and no gradient. A label past the vocabulary raises
`ValueError`, or gives NaN under `jit`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._base.axes import as_spec, automatic, explicit_axes, mesh_of
from jlogp._base.shapes import check_shape, first_offender, floats, integers, to_int32
from jlogp._logits.lazy import LazyLogits, Logits, explicit_layout, result_dtype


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
    z = logits.materialize() if isinstance(logits, LazyLogits) else jnp.asarray(floats("logits", logits))
    z, given = z.astype(result_dtype(z)), integers("labels", labels)
    check_shape("labels", given, z.shape[:-1], f"the logits have shape {z.shape}")
    if (label := first_offender(lambda x: x >= z.shape[-1], given)) is not None:
        raise ValueError(f"labels hold {label}, but the vocabulary has only {z.shape[-1]} tokens")
    ids = to_int32(jnp.asarray(given))
    live, bad = ids >= 0, ids >= z.shape[-1]
    z, ids = jnp.where(live[..., None], z, 0), jnp.where(live & ~bad, ids, 0)
    if explicit_axes(z, -1):  # JAX would refuse to gather from it.
        formula = functools.partial(automatic, formula, mesh_of(z), as_spec(*explicit_layout(z)[0]))
    logprobs = formula(z, ids)
    return jnp.where(bad, jnp.nan, jnp.where(live, logprobs, 0))
