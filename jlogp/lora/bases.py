"""Dense layers and heads: which of them can take an adapter, what their axes are, and what a merged lazy head is."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jlogp._logits.lazy import LazyLogits
from jlogp.lora.factors import KERNEL, TIED_TABLE, WeightAxes
from jlogp.lora.functional import head_logits
from jlogp.lora.plain import own_step
from jlogp.lora.projection import Projection
from jlogp.lora.tables import is_table
from jlogp.lora.vocabulary import Vocabulary
from jlogp.lora.weights import Wrapper, is_quantised, unwrapped, weight_name, weight_of


class MergedHead(nnx.Module):
    """A head that returns `LazyLogits` with the options of the `LoRAHead` that it replaces.

    It is no `nnx.Linear`, since a model may read such a layer's kernel itself and would then miss the options.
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
    """A merged head that has no options, so its kernel and bias say everything."""


Head = nnx.Linear | nnx.Embed | MergedHead
KNOWN = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed, MergedHead)


def why_not_lazy(base: Any) -> str | None:
    """Why the weight and bias of this head do not give its logits, or None if they do."""
    name = type(base).__name__
    if not isinstance(base, Head):
        return f"wraps an nnx.Linear or nnx.Embed, not {name}"
    if is_quantised(base) or "qwix_path" in vars(base):
        return f"reads its base's weight, and would skip the quantisation of this {name}, or what else qwix does to it"
    own = own_step(base, "attend" if isinstance(base, nnx.Embed) else "__call__", KNOWN)
    return own and f"reads its base's weight, and would skip {name}'s own {own}"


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
    is_plain_module = isinstance(layer, nnx.Module) and not isinstance(layer, Wrapper)
    if is_plain_module and weight_name(layer) and isinstance(getattr(layer, "einsum_str", None), str):
        return Projection.from_einsum(layer.einsum_str)
    raise TypeError(f"LoRADense wraps an nnx.Linear, LinearGeneral or Einsum, not {type(layer).__name__}.")


def axes_of(layer: nnx.Module, *, is_head: bool = False) -> WeightAxes:
    """Axes beyond those that the layer knows of come from building layers with `nnx.vmap`, to scan over them."""
    layer, table = unwrapped(layer), TIED_TABLE if is_head else KERNEL
    axes, shape = table if is_table(layer) else projection_of(layer).axes, weight_of(layer).shape
    scanned = len(shape) - len(axes.inputs) - len(axes.outputs)
    if scanned and (own := _declared_shape(layer)) and shape[scanned:] != own:
        raise ValueError(f"Layers of shape {own} are stacked as {shape}, but LoRA needs the scanned axes first.")
    return dataclasses.replace(axes, scanned=scanned)


def columns_of(layer: nnx.Module) -> int:
    """How many logits the layer would give as a head."""
    return math.prod(axes_of(layer, is_head=True).split(weight_of(layer).shape)[2])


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
