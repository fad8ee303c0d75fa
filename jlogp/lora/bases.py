"""The NNX layers that can take an adapter, and how to read their weights."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jlogp.logits import LazyLogits
from jlogp.lora.factors import KERNEL, TIED_TABLE, WeightAxes
from jlogp.lora.functional import head_logits
from jlogp.lora.projection import Projection
from jlogp.lora.vocabulary import Vocabulary

WEIGHT_NAMES = ("kernel", "embedding", "w")


class MergedEmbed(nnx.Embed):
    """An `nnx.Embed` that keeps a `LoRAEmbed`'s vocabulary options, and the old table if a tied head may need it."""

    vocabulary: Vocabulary
    output_embedding: nnx.Variable | None

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        return embed(self, self.vocabulary, inputs, out_sharding)

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        table = self.embedding if self.output_embedding is None else self.output_embedding
        return nnx.Embed.attend(copy_of(self, embedding=table), query, out_sharding)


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


def copy_of(layer: nnx.Module, kind: type | None = None, /, **changes: Any) -> Any:
    """A new layer that shares every variable of `layer` but `changes`, so weights tied to it stay as they are."""
    copy = nnx.clone(layer, variables=False)
    copy.__class__ = kind or type(layer)
    for name, value in changes.items():
        setattr(copy, name, nnx.data(value) if isinstance(value, nnx.Variable) else value)
    return copy


def weight_name(layer: nnx.Module) -> str | None:
    return next((name for name in WEIGHT_NAMES if isinstance(vars(layer).get(name), nnx.Variable)), None)


def weight_of(layer: nnx.Module) -> nnx.Variable:
    return getattr(layer, str(weight_name(layer)))


def has_own_call(layer: nnx.Module) -> bool:
    """Whether a subclass of a Flax layer may compute more than the product with its weight."""
    known = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed, MergedEmbed, MergedHead)
    return isinstance(layer, known) and all(type(layer).__call__ is not kind.__call__ for kind in known)


def projection_of(layer: Any, input_ndim: int | None = None) -> Projection:
    """Also reads the einsum modules of Gemma and Tunix, which hold an `einsum_str` and a weight `w`."""
    if isinstance(layer, nnx.Linear | MergedHead):
        return Projection("...a", "ab", "...b")
    if isinstance(layer, nnx.LinearGeneral):
        if layer.batch_axis:
            raise ValueError("LoRA cannot adapt a LinearGeneral with a batch_axis.")
        contracted = layer.axis if input_ndim else range(len(layer.axis))
        return Projection.from_axes(contracted, input_ndim or len(layer.axis), len(layer.out_features))
    if isinstance(getattr(layer, "einsum_str", None), str) and weight_name(layer):
        return Projection.from_einsum(layer.einsum_str)
    raise TypeError(f"LoRADense wraps an nnx.Linear, LinearGeneral or Einsum, not {type(layer).__name__}.")


def axes_of(layer: nnx.Module, *, as_head: bool = False) -> WeightAxes:
    """Axes beyond those that the layer knows of come from building layers with `nnx.vmap`, to scan over them."""
    table = TIED_TABLE if as_head else KERNEL
    axes = table if isinstance(layer, nnx.Embed) else projection_of(layer).axes
    return dataclasses.replace(axes, scanned=weight_of(layer).ndim - len(axes.inputs) - len(axes.outputs))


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
