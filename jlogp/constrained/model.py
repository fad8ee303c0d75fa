"""The caller's side of constrained decoding: its step function, its logits and its vocabulary."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax import Array

from jlogp._api.call import checked_call
from jlogp._base.axes import as_axes, as_spec, mesh_of, vary, varying_axes
from jlogp._base.shapes import check_shape, first_offender
from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import LazyLogits, Logits, as_head
from jlogp._logits.tokens import explicit_layout
from jlogp.constrained.trie import TokenTrie

StepFn = Callable[[Any, Array, Array], tuple[Logits, Any]]
T = TypeVar("T")
# A model call must read all weights once. That takes about as long as the arithmetic for this many tokens.
CPU_CALL_TOKENS, ACCELERATOR_CALL_TOKENS = 20, 256
_KINDS_OF_LOGITS = (Array, np.ndarray, LazyLogits)


class Head(NamedTuple):
    """The options that describe the vocabulary, to be passed on to each function of logits."""

    vocab_size: int | VocabLayout | None
    vocab_axis: Hashable


def count_tokens(logits: Logits, head: Head) -> int:
    return checked_call({"vocab_size": head.vocab_size, "vocab_axis": head.vocab_axis}, logits=logits).spec.token_count


def call_overhead(batch: int) -> float:
    """Estimates the fixed cost of a model call, as the number of extra tokens in each row that would cost as much."""
    return (CPU_CALL_TOKENS if jax.default_backend() == "cpu" else ACCELERATOR_CALL_TOKENS) / max(1, batch)


def check_inputs(logits: Logits, trie: TokenTrie, head: Head) -> None:
    if not isinstance(trie, TokenTrie):
        raise TypeError(f"trie is a {type(trie).__name__}: make one with TokenTrie.from_strings or from_sequences")
    size = count_tokens(logits, head)
    check_shape("logits", logits, (None, None), "[B, V], after the prompt's last token")
    if (token := first_offender(lambda token: token >= size, trie.largest_token)) is not None:
        raise ValueError(
            f"the trie has token id {token}, outside the vocabulary of {size} tokens; "
            "check that its options and eos_id come from this model's tokenizer"
        )


def call(step_fn: StepFn, state: Any, tokens: Array, valid: Array, like: Logits, head: Head) -> tuple[Logits, Any]:
    """Calls `step_fn` on a block, and checks its results. The rows are sharded like the prompt's logits, `like`."""
    rows = as_spec(*explicit_layout(as_head("logits", like))[0])
    copy = jax.tree.map(lambda leaf: leaf, state)  # It may update a dict or an NNX module in place.
    result = step_fn(copy, _reshard(tokens, like, rows), _reshard(valid, like, rows))
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], _KINDS_OF_LOGITS)):
        found = [type(part).__name__ for part in result] if isinstance(result, tuple | list) else "no tuple"
        raise TypeError(f"step_fn must return (logits, state), but returns {found}")
    logits, after = result
    if (size := count_tokens(logits, head)) != (expected := count_tokens(like, head)):
        raise ValueError(f"step_fn's first result has logits for {size} tokens, but the prompt's are for {expected}")
    given, changed = cast(list[object], [jax.tree.structure(state), jax.tree.structure(after)])
    if changed != given:
        raise TypeError(f"step_fn must return a state of the structure that it is given, {given}, not {changed}")
    return logits, after


def replicated(x: Array) -> Array:
    """Replicates `x` over any Explicit mesh axes. The arrays that track the position in the trie are small."""
    return _reshard(x, x, jax.P())


def _reshard(x: Array, like: Any, spec: jax.P) -> Array:
    mesh = mesh_of(like)
    return jax.reshard(x, jax.NamedSharding(mesh, spec)) if mesh.explicit_axes else x


def materialize(logits: Logits, head: Head) -> tuple[Array, Head]:
    """Computes all columns of the logits, padding included. Returns the array, and the options that describe it."""
    if not isinstance(logits, LazyLogits):
        return logits, head
    size = logits.vocab_size if head.vocab_size is None else head.vocab_size
    return dataclasses.replace(logits, vocab_size=None).materialize(), head._replace(vocab_size=size)


def vary_by_row(carry: T, like: Any, head: Head) -> T:
    """Types a loop's carry in `shard_map` as varying over the axes that `like` does, except the vocabulary's."""
    return vary(carry, varying_axes(like) - set(as_axes(head.vocab_axis)))
