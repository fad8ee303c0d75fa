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
    if not is_table(layer):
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


def _own_call(table: Any, *args: Any, **kwargs: Any) -> Callable[[Array], Array]:
    """The table's own look-up, as a function of its weight."""

    def call(weight: Array) -> Array:
        copy = with_weight(table, nnx.Param(weight))
        return (copy.encode if is_embedder(copy) else copy)(*args, **kwargs)

    return call


def _only_scales(table: Any) -> bool:
    """Tries the call on eight made-up rows, whose entries are powers of two from tiny to huge, so nothing rounds.

    The table's other variables are made up too, because they may be abstract, or not yet loaded.
    """
    shape, scanned = (8, weight_of(table).shape[-1]), weight_of(table).ndim - 2
    rng = np.random.default_rng(0)
    weight = np.ldexp(rng.choice([-1, 1], shape), rng.integers(-6, 7, shape)).astype(np.float32)
    tokens = np.tile(rng.permutation(8).astype(np.int32), (jax.device_count(), 1))  # Any mesh divides this batch.

    def compare(weight: Array) -> Array:
        made_up = jax.tree.map(lambda x: jnp.full(x.shape[scanned:], 3, x.dtype), table)
        call = _own_call(made_up, jnp.asarray(tokens))
        rows, scale = call(weight), call(jnp.ones_like(weight))
        return jnp.all(rows == scale * weight[tokens]) if rows.shape == (*tokens.shape, shape[1]) else jnp.array(False)

    with jax.ensure_compile_time_eval():
        return bool(jax.jit(compare)(weight))
