"""Dense layers and heads: which of them can take an adapter, what their axes are, and what a merged lazy head is."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jlogp._logits.lazy import LazyLogits
from jlogp.lora.factors import KERNEL, WeightAxes
from jlogp.lora.functional import head_logits
from jlogp.lora.projection import TIED_HEAD, Projection, has_default_product, inherits
from jlogp.lora.tables import attend, is_table
from jlogp.lora.vocabulary import Vocabulary
from jlogp.lora.weights import Wrapper, unwrapped, weight_name, weight_of


class MergedHead(nnx.Module):
    """What a `LoRAHead` becomes when it is merged. It still returns `LazyLogits`, with the same options.

    It is not an `nnx.Linear`, because a model may multiply by such a layer's kernel itself, and so miss the soft-cap.
    """

    def __init__(self, base: Any, kernel: nnx.Variable, softcap: float | None, vocabulary: Vocabulary):
        self.kernel, self.bias = kernel, nnx.data(getattr(base, "bias", None))
        self.in_features, self.out_features = kernel.shape[-2:]
        self.use_bias, self.dtype, self.param_dtype = self.bias is not None, base.dtype, base.param_dtype
        self.softcap, self.vocabulary = softcap, vocabulary

    def __call__(self, inputs: Array) -> LazyLogits:
        return head_logits(
            inputs, head_weights(self), self.dtype, softcap=self.softcap, vocab_size=self.vocabulary.size
        )

    def attend(self, query: Array) -> Array:
        return self(query).materialize().astype(result_dtype(self, query))


class MergedLinear(MergedHead, nnx.Linear):  # type: ignore[misc]
    """A merged head without options. It can be an `nnx.Linear`, since its kernel and bias alone give the logits."""


Head = nnx.Linear | nnx.Embed | MergedHead
KNOWN = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed, MergedHead)


def has_known_call(layer: nnx.Module) -> bool:
    """Whether the method that multiplies by the weight is Flax's, and not that of a subclass or of another library."""
    return isinstance(layer, KNOWN) and inherits(layer, "attend" if is_table(layer) else "__call__", KNOWN)


def is_plain(layer: nnx.Module) -> bool:
    """Whether the layer is known, without trying it, to do no more than multiply by its weight and add its bias."""
    return has_known_call(layer) and has_default_product(layer) and not is_under_qwix(layer)


def is_under_qwix(layer: nnx.Module) -> bool:
    return "qwix_path" in vars(layer)


def call(layer: Any, *args: Any, **kwargs: Any) -> Array:
    """Calls a dense layer, or a table as the tied head that it also is."""
    return attend(layer, *args, **kwargs) if is_table(layer) else layer(*args, **kwargs)


def is_dense(layer: Any) -> bool:
    try:
        projection_of(layer)
    except (TypeError, ValueError):
        return False
    return not is_table(layer)


def projection_of(layer: Any, input_ndim: int | None = None) -> Projection:
    """The einsum that `call` computes. Raises unless the layer is a table, one of Flax's, or an einsum like Gemma's."""
    if isinstance(layer, Wrapper):
        raise TypeError(f"LoRADense wraps a plain layer, not {type(layer).__name__}.")
    if is_table(layer):
        return TIED_HEAD
    if isinstance(layer, nnx.Linear | MergedHead):
        return Projection("...a", "ab", "...b")
    if isinstance(layer, nnx.LinearGeneral):
        if layer.batch_axis:
            raise ValueError("LoRA cannot adapt a LinearGeneral with a batch_axis.")
        contracted = layer.axis if input_ndim else range(len(layer.axis))
        return Projection.from_axes(contracted, input_ndim or len(layer.axis), len(layer.out_features))
    equation = getattr(layer, "einsum_str", None)
    if isinstance(layer, nnx.Module) and weight_name(layer) and isinstance(equation, str):
        return Projection.from_einsum(equation)
    raise TypeError(f"LoRADense wraps an nnx.Linear, LinearGeneral or Einsum, not {type(layer).__name__}.")


def axes_of(layer: nnx.Module, *, is_head: bool = False) -> WeightAxes:
    """The roles of the weight's axes. Any extra ones come from building layers with `nnx.vmap`, to scan over them."""
    layer, shape = unwrapped(layer), weight_of(layer).shape
    axes = KERNEL if is_table(layer) and not is_head else projection_of(layer).axes
    scanned = len(shape) - len(axes.inputs) - len(axes.outputs)
    if scanned and (own := _declared_shape(layer)) and shape[scanned:] != own:
        raise ValueError(f"Layers of shape {own} are stacked as {shape}, but LoRA needs the scanned axes first.")
    return dataclasses.replace(axes, scanned=scanned)


def columns_of(layer: nnx.Module) -> int:
    """How many logits the layer would give as a head."""
    return math.prod(axes_of(layer, is_head=True).split(weight_of(layer).shape)[2])


def head_weights(layer: Head) -> dict[str, Any]:
    """The arguments that describe this head to `lazy_logits`."""
    if not is_plain(layer):
        return {"head_fn": functools.partial(call, layer)}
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
