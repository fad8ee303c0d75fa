"""The NNX layers that can take an adapter or that a merge leaves, and how to read their weights."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jlogp._logits.lazy import LazyLogits
from jlogp.lora.factors import KERNEL, TIED_TABLE, WeightAxes
from jlogp.lora.functional import head_logits
from jlogp.lora.projection import Projection
from jlogp.lora.vocabulary import Vocabulary

WEIGHT_NAMES = ("kernel", "embedding", "w")


class MergedEmbed(nnx.Embed):
    """An `nnx.Embed` that keeps a `LoRAEmbed`'s vocabulary options, and the old table if a tied head may need it."""

    vocabulary: Vocabulary
    output_embedding: nnx.Variable | None
    original: type[nnx.Embed] = nnx.Embed

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        return embed(self, self.vocabulary, inputs, out_sharding)

    def attend(self, *args: Any, **kwargs: Any) -> Array:
        return as_head(self).attend(*args, **kwargs)


class MergedHead(nnx.Module):
    """A head that returns `LazyLogits` with the options of the `LoRAHead` that it replaces.

    It is no `nnx.Linear`, since a model may read such a layer's kernel itself and would then miss the options.
    """

    kernel: nnx.Param
    bias: nnx.Param | None
    dtype: DTypeLike | None
    softcap: float | None
    vocabulary: Vocabulary

    def __call__(self, inputs: Array) -> LazyLogits:
        return head_logits(
            inputs, head_weights(self), self.dtype, softcap=self.softcap, vocab_size=self.vocabulary.size
        )

    def attend(self, query: Array) -> Array:
        return self(query).materialize().astype(result_dtype(self, query))


class MergedLinear(MergedHead, nnx.Linear):  # type: ignore[misc]
    """A merged head that has no options, so its kernel and bias say everything."""


Head = nnx.Linear | nnx.Embed | MergedHead
KNOWN = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed, MergedEmbed, MergedHead)


def copy_of(layer: nnx.Module, kind: type | None = None, /, **changes: Any) -> Any:
    """A new layer that shares every variable of `layer` but `changes`, so weights tied to it stay as they are."""
    copy = nnx.clone(layer, variables=False)
    copy.__class__ = kind or type(layer)
    for name, value in changes.items():
        setattr(copy, name, nnx.data(value) if isinstance(value, nnx.Variable) else value)
    return copy


def with_table(base: nnx.Embed, table: nnx.Variable, vocabulary: Vocabulary, has_head: bool) -> nnx.Embed:
    """`base` with a new input table. Unless the model has a head for it, `attend` goes on using the old one."""
    old = getattr(base, "output_embedding", None)
    if old is None and not has_head:
        old = base.embedding
    if old is None and vocabulary == Vocabulary() and not any(jax.typeof(table[...]).sharding.spec):
        return copy_of(base, embedding=table)
    kind = type(base) if isinstance(base, MergedEmbed) else _merged_kind(type(base))
    return copy_of(base, kind, embedding=table, vocabulary=vocabulary, output_embedding=old)


def as_head(layer: Any) -> Any:
    """The layer whose weight gives the logits."""
    if not isinstance(layer, MergedEmbed):
        return layer
    table = layer.embedding if layer.output_embedding is None else layer.output_embedding
    return copy_of(layer, layer.original, embedding=table, output_embedding=None)


def weight_name(layer: nnx.Module) -> str | None:
    return next((name for name in WEIGHT_NAMES if isinstance(vars(layer).get(name), nnx.Variable)), None)


def weight_of(layer: nnx.Module) -> nnx.Variable:
    return getattr(layer, str(weight_name(layer)))


def vocabulary_of(layer: nnx.Module) -> Vocabulary:
    vocabulary = getattr(layer, "vocabulary", None)
    return vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary()


def is_dense(layer: Any) -> bool:
    try:
        projection_of(layer)
    except (TypeError, ValueError):
        return False
    return True


def projection_of(layer: Any, input_ndim: int | None = None) -> Projection:
    """Also reads the einsum modules of Gemma and Tunix, which hold an `einsum_str` and a weight `w`."""
    if isinstance(layer, nnx.Linear | MergedHead):
        return Projection("...a", "ab", "...b")
    if isinstance(layer, nnx.LinearGeneral):
        if layer.batch_axis:
            raise ValueError("LoRA cannot adapt a LinearGeneral with a batch_axis.")
        contracted = layer.axis if input_ndim else range(len(layer.axis))
        return Projection.from_axes(contracted, input_ndim or len(layer.axis), len(layer.out_features))
    if isinstance(layer, nnx.Module) and weight_name(layer) and isinstance(getattr(layer, "einsum_str", None), str):
        return Projection.from_einsum(layer.einsum_str)  # type: ignore[attr-defined]
    raise TypeError(f"LoRADense wraps an nnx.Linear, LinearGeneral or Einsum, not {type(layer).__name__}.")


def axes_of(layer: nnx.Module, *, is_head: bool = False) -> WeightAxes:
    """Axes beyond those that the layer knows of come from building layers with `nnx.vmap`, to scan over them."""
    table = TIED_TABLE if is_head else KERNEL
    axes, shape = table if isinstance(layer, nnx.Embed) else projection_of(layer).axes, weight_of(layer).shape
    scanned = len(shape) - len(axes.inputs) - len(axes.outputs)
    if scanned and (own := _declared_shape(layer)) and shape[scanned:] != own:
        raise ValueError(f"Layers of shape {own} are stacked as {shape}, but LoRA needs the scanned axes first.")
    return dataclasses.replace(axes, scanned=scanned)


def columns_of(layer: nnx.Module) -> int:
    """How many logits the layer would give as a head."""
    return math.prod(axes_of(layer, is_head=True).split(weight_of(layer).shape)[2])


def embed(layer: nnx.Embed, vocabulary: Vocabulary, tokens: Array, out_sharding: Any) -> Array:
    rows = vocabulary.lookup(layer.embedding[...], tokens, out_sharding=out_sharding)
    return layer.promote_dtype((rows,), dtype=layer.dtype, inexact=False)[0]


def head_weights(layer: Head) -> dict[str, Any]:
    """The arguments of `lazy_logits` that this layer holds."""
    if isinstance(layer, nnx.Embed):
        return {"embedding": layer.embedding[...]}
    return {"kernel": layer.kernel[...], "bias": None if layer.bias is None else layer.bias[...]}


def result_dtype(layer: Head, x: Array) -> DTypeLike:
    return layer.dtype or jnp.result_type(x, weight_of(layer).dtype)


def _declared_shape(layer: Any) -> tuple[int, ...] | None:
    if isinstance(layer, nnx.Linear):
        return layer.in_features, layer.out_features
    if isinstance(layer, nnx.LinearGeneral):
        return *layer.in_features, *layer.out_features
    return tuple(layer.kernel_shape) if isinstance(layer, nnx.Einsum) else None


@functools.cache
def _merged_kind(kind: type[nnx.Embed]) -> type[nnx.Embed]:
    """A subclass of `nnx.Embed` keeps its own methods."""
    if kind is nnx.Embed:
        return MergedEmbed
    return type(f"Merged{kind.__name__}", (kind, MergedEmbed), {"original": kind, "attend": MergedEmbed.attend})
