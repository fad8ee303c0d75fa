"""Embedding tables: an `nnx.Embed`, or an embedder as in Gemma and Tunix, which has `encode` and `decode`.

A table has two uses. It looks rows up, and as a tied head it gives logits. Each use has its own adapter, as in PEFT.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jlogp._logits.layout import VocabLayout
from jlogp.lora import probe
from jlogp.lora.vocabulary import Vocabulary
from jlogp.lora.weights import Wrapper, is_quantised, unwrapped, weight_name, weight_of, with_weight


class TableWrapper(Wrapper):
    """A wrapper with both uses of a table: `__call__` and `attend`, which an embedder names `encode` and `decode`."""

    def __getattr__(self, name: str) -> Any:
        if name in ("encode", "decode") and "base" in vars(self) and is_embedder(self):
            return getattr(self, "__call__" if name == "encode" else "attend")
        return super().__getattr__(name)

    def attend(self, *args: Any, **kwargs: Any) -> Array:
        """Returns the logits of the tied head. As in PEFT, they do not include the embedding's adapter."""
        return attend(head_of(self), *args, **kwargs)


class SplitTable(TableWrapper):
    """A table together with what its own class cannot hold: a `vocabulary`, or a separate `head` for its logits.

    The head is a table too. It is separate because it has an adapter, or has kept its weight from before a merge.
    """

    _hidden = ("input_embedding",)  # Trainers read an embedder's weight for the logits, and would miss the head.

    def __init__(self, base: nnx.Module, head: nnx.Module | None, vocabulary: Vocabulary):
        self.base, self.head, self.vocabulary = base, nnx.data(head), vocabulary

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        if _has_own_call(self.base):
            return _own_call(self.base, *args, **kwargs)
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
    """Returns the table with a new weight for its look-ups. If the model has no other head, logits use the old one."""
    table, head = unwrapped(layer), head_of(layer)
    if has_head and head is table:
        head = None
    if head is None and vocabulary == Vocabulary() and not any(jax.typeof(weight[...]).sharding.spec):
        return with_weight(table, weight)
    return SplitTable(with_weight(table, weight), head, vocabulary)


def with_head(layer: nnx.Module, head: nnx.Module) -> nnx.Module:
    """Returns the table, adapted or not, with `head` for its logits. If it is a wrapper, it is changed in place."""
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

    def rows_in(weight: Array) -> Array:
        return _own_call(with_weight(table, nnx.Param(weight)), inputs, *args, **kwargs)

    weight = weight_of(table)[...]
    return jax.jvp(rows_in, (weight,), (jnp.ones_like(weight),))  # The derivative in the weight is that factor.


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
    if is_quantised(table) or not probe.only_scales(table, _own_call):
        method = "encode" if is_embedder(table) else "__call__"
        raise TypeError(f"LoRAEmbed cannot follow {name}'s own {method}, which does more than scale each token's row.")


def _has_own_call(table: Any) -> bool:
    return is_embedder(table) or type(table).__call__ is not nnx.Embed.__call__


def _own_call(table: Any, *args: Any, **kwargs: Any) -> Array:
    return (table.encode if is_embedder(table) else table)(*args, **kwargs)
