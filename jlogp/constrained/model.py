"""The caller's side of constrained decoding: its step function, its logits and its vocabulary."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jlogp.axes import as_spec, mesh_of
from jlogp.constrained.trie import TokenTrie
from jlogp.layout import VocabLayout
from jlogp.logits import LazyLogits, Logits, explicit_layout
from jlogp.request import request
from jlogp.shapes import check_shape, first_offender

StepFn = Callable[[Any, Array, Array], tuple[Logits, Any]]
VocabSize = int | VocabLayout | None


def count_tokens(logits: Logits, vocab_size: VocabSize) -> int:
    return request({"vocab_size": vocab_size}, logits=logits).token_count


def check_inputs(logits: Logits, trie: TokenTrie, vocab_size: VocabSize) -> None:
    size = count_tokens(logits, vocab_size)
    check_shape("logits", logits, (None, None), "[B, V], after the prompt's last token")
    if (token := first_offender(lambda token: token >= size, trie.largest_token)) is not None:
        raise ValueError(
            f"the trie has token id {token}, outside the vocabulary of {size} tokens; "
            "check that its options and eos_id come from this model's tokenizer"
        )


def as_pytree(step_fn: StepFn) -> StepFn:
    """`step_fn` as an argument for `jit`, with its weights as leaves where they can be seen.

    Any other function is traced once, as under `jax.jit`, and keeps the arrays that it saw then.
    """
    if isinstance(step_fn, Partial):
        return step_fn
    exposed = Partial(step_fn.__func__, step_fn.__self__) if inspect.ismethod(step_fn) else step_fn
    if all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(exposed)):
        return exposed
    return Partial(step_fn)


def jit_with_captured_arguments(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` for `fn(static, *args)`, except that weights which a `step_fn` closes over are not compiled in.

    As constants, those of a 135M model make compilation several times slower.
    """

    def run(static: Hashable, *args: Any) -> Any:
        traced, results = jax.make_jaxpr(fn, static_argnums=0, return_shape=True)(static, *args)
        leaves = _evaluate(traced.jaxpr, traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return run


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(jaxpr: Any, captured: list[Array], *args: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, captured, *args)


def call(step_fn: StepFn, state: Any, tokens: Array, valid: Array, like: Logits) -> tuple[Logits, Any]:
    """`step_fn` on a block whose rows are sharded as those of `like` are."""
    rows = as_spec(*explicit_layout(like)[0])
    logits, state = step_fn(state, _reshard(tokens, like, rows), _reshard(valid, like, rows))
    if not isinstance(logits, Array | np.ndarray | LazyLogits):
        raise TypeError(f"step_fn must return (logits, state), but its first result is a {type(logits).__name__}")
    return logits, state


def replicated(x: Array) -> Array:
    """The walk's own arrays are small, so on a mesh with Explicit axes every device keeps all of them."""
    return _reshard(x, x, jax.P())


def _reshard(x: Array, like: Any, spec: jax.P) -> Array:
    mesh = mesh_of(like)
    return jax.reshard(x, jax.NamedSharding(mesh, spec)) if mesh.explicit_axes else x


def materialize(logits: Logits, vocab_size: VocabSize) -> tuple[Array, VocabSize]:
    """The logits as an array, and the `vocab_size` that goes with that."""
    return (logits.materialize(vocab_size), None) if isinstance(logits, LazyLogits) else (logits, vocab_size)
