"""Embedding tables: an `nnx.Embed`, or an embedder as in Gemma and Tunix, which has `encode` and `decode`.

A table has two uses. It looks rows up, and as a tied head it gives logits. Each use has its own adapter, as in PEFT.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jlogp._logits.layout import VocabLayout
from jlogp.lora.vocabulary import Vocabulary
from jlogp.lora.weights import Wrapper, is_quantised, unwrapped, weight_name, weight_of, with_weight


class TableWrapper(Wrapper):
    """A wrapper that is called for rows, and attends for logits. Over an embedder these are `encode` and `decode`."""

    def __getattr__(self, name: str) -> Any:
        if name in ("encode", "decode") and "base" in vars(self) and is_embedder(self):
            return getattr(self, "__call__" if name == "encode" else "attend")
        return super().__getattr__(name)

    def attend(self, *args: Any, **kwargs: Any) -> Array:
        """The logits of the tied head. As in PEFT, an embedding's adapter leaves them alone."""
        return attend(head_of(self), *args, **kwargs)


class SplitTable(TableWrapper):
    """A table that needs more than its own class can hold: a `vocabulary`, or a tied `head` that has parted from it.

    The head is a table too, which has an adapter or has kept the weight from before a merge.
    """

    _hidden = ("input_embedding",)  # Trainers read an embedder's weight for the logits, and would miss the head.

    def __init__(self, base: nnx.Module, head: nnx.Module | None, vocabulary: Vocabulary):
        self.base, self.head, self.vocabulary = base, nnx.data(head), vocabulary

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        if _has_own_call(self.base):
            return _own_method(self.base)(*args, **kwargs)
        return look_up(self.base, self.vocabulary, *args, **kwargs)[0]


def is_embedder(layer: Any) -> bool:
    return weight_name(layer) == "input_embedding" and hasattr(unwrapped(layer), "encode")


def is_table(layer: Any) -> bool:
    return isinstance(unwrapped(layer), nnx.Embed) or (isinstance(layer, nnx.Module) and is_embedder(layer))


def vocabulary_of(layer: nnx.Module) -> Vocabulary:
    vocabulary = getattr(layer, "vocabulary", None)
    return vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary()


def head_of(layer: Any) -> Any:
    """The layer that gives the logits of a wrapped table. Any other layer gives its own."""
    if isinstance(layer, SplitTable) and layer.head is not None:
        return layer.head
    return head_of(layer.base) if isinstance(layer, TableWrapper) else layer


def attend(table: Any, *args: Any, **kwargs: Any) -> Array:
    is_decoded = is_embedder(table) and not isinstance(table, Wrapper)
    return (table.decode if is_decoded else table.attend)(*args, **kwargs)


def with_table(layer: nnx.Module, weight: nnx.Variable, vocabulary: Vocabulary, has_head: bool) -> nnx.Module:
    """The table `layer` with a new weight to look rows up in. Unless the model has a head, logits use the old one."""
    table, head = unwrapped(layer), head_of(layer)
    if has_head and head is table:
        head = None
    if head is None and vocabulary == Vocabulary() and not any(jax.typeof(weight[...]).sharding.spec):
        return with_weight(table, weight)
    return SplitTable(with_weight(table, weight), head, vocabulary)


def with_head(layer: nnx.Module, head: nnx.Module) -> nnx.Module:
    """The table `layer`, which may have an adapter, with `head` for its logits. A wrapper is changed in place."""
    if isinstance(layer, SplitTable):
        layer.head = head
    elif isinstance(layer, TableWrapper):
        layer.base = with_head(layer.base, head)
    else:
        return SplitTable(layer, head, Vocabulary())
    return layer


def look_up(layer: Any, vocabulary: Vocabulary, inputs: Array, *args: Any, **kwargs: Any) -> tuple[Array, Array | None]:
    """The rows of the tokens `inputs`, and the factor by which the table's own call has scaled them, if it has one."""
    table = unwrapped(layer)
    if not _has_own_call(table):
        rows = vocabulary.lookup(table.embedding[...], inputs, None, *args, **kwargs)
        return table.promote_dtype((rows,), dtype=table.dtype, inexact=False)[0], None
    weight = weight_of(table)[...]
    return jax.jvp(_own_call(table, inputs, *args, **kwargs), (weight,), (jnp.ones_like(weight),))


def check_adaptable(layer: Any, vocabulary: Vocabulary) -> None:
    """Refuses a table for which adding a scaled update to the rows is not the same as adding it to the weight."""
    if not is_table(layer) or (isinstance(layer, Wrapper) and not isinstance(layer, SplitTable)):
        raise TypeError(f"LoRAEmbed wraps an nnx.Embed or an embedder like Tunix's, not {type(layer).__name__}.")
    table, name = unwrapped(layer), type(unwrapped(layer)).__name__
    if len(jax.tree.leaves(getattr(table, str(weight_name(table))))) > 1:
        raise TypeError(f"LoRAEmbed cannot look rows up in this {name}, whose table is quantised.")
    if not _has_own_call(table):
        return
    if isinstance(vocabulary.size, VocabLayout):
        raise TypeError(f"{name} looks its rows up itself, so it cannot follow a VocabLayout.")
    if is_quantised(table) or not _only_scales(table):
        method = "encode" if is_embedder(table) else "__call__"
        raise TypeError(f"LoRAEmbed cannot follow {name}'s own {method}, which does more than scale each token's row.")


def _has_own_call(table: Any) -> bool:
    return is_embedder(table) or type(table).__call__ is not nnx.Embed.__call__


def _own_method(table: Any) -> Callable[..., Array]:
    return table.encode if is_embedder(table) else table


def _own_call(table: Any, *args: Any, **kwargs: Any) -> Callable[[Array], Array]:
    """The table's own look-up, as a function of its weight."""
    return lambda weight: _own_method(with_weight(table, nnx.Param(weight)))(*args, **kwargs)


def _only_scales(table: Any) -> bool:
    """Tries the call on made-up rows, whose entries are powers of two from tiny to huge, so that nothing rounds.

    The table's other weights are made up too, because they may be traced, or not yet loaded.
    """
    *scanned, rows, width = weight_of(table).shape
    rng = np.random.default_rng(0)
    pattern = np.ldexp(rng.choice([-1, 1], (11, width)), rng.integers(-9, 10, (11, width))).astype(np.float32)
    some = np.concatenate([np.arange(4) % rows, rng.integers(rows, size=11), [rows - 1]]).astype(np.int32)
    tokens = np.tile(some[::-1], (jax.device_count(), 1))  # Any mesh divides this batch.

    def made_up(x: Array) -> Array:
        return jnp.full(x.shape[len(scanned) :], 3, x.dtype) if jnp.issubdtype(x.dtype, jnp.number) else x

    def compare(pattern: Array, tokens: Array) -> Array:
        call, weight = _own_call(jax.tree.map(made_up, table), tokens), pattern[np.arange(rows) % len(pattern)]
        actual, scale = call(weight), call(jnp.ones_like(weight))
        return jnp.array(actual.shape == (*tokens.shape, width) and jnp.all(actual == scale * weight[tokens]))

    # A compiled function runs at once, even while the model is being built under `jit`.
    return bool(jax.jit(compare).lower(pattern, tokens).compile()(pattern, tokens))
