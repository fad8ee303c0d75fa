"""Fold adapters into the weights that they adapt."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jlogp.lora import bases, tables
from jlogp.lora.factors import WeightAxes, scale_of
from jlogp.lora.layers import LoRAEmbed, LoRAHead, LoRALayer
from jlogp.lora.paths import adapted, has_head, replace, sites_of
from jlogp.lora.plain import inherits, only_multiplies
from jlogp.lora.projection import TIED_HEAD
from jlogp.lora.sharding import parameter_like, sharded_like
from jlogp.lora.weights import is_quantised, weight_of, with_weight


def merge_lora(model: nnx.Module, *, slot: int | None = None) -> None:
    """Replaces each LoRA layer, in place, by a plain one that computes the same. A stack needs the `slot` to merge.

    Merged weights are new variables, so whatever was tied to the old ones is unchanged. Every layer is checked before
    the first is replaced.
    """
    sites = sites_of(model)
    if not (layers := adapted(sites)):
        raise ValueError("The model has no adapters to merge.")
    for path, layer in layers.items():
        _check_mergeable(path, layer)
    adapters = {path: layer.adapter(slot, path) for path, layer in layers.items()}
    with_head = {path for path, layer in layers.items() if isinstance(layer, LoRAEmbed) and has_head(sites, layer.base)}
    while layers:  # Each layer is let go before the next, so that the weights are never all held twice.
        path, layer = next(iter(layers.items()))
        paths = [other for other in layers if layers[other] is layer]
        replace(dict.fromkeys(paths, _merged(layer, adapters[path], path in with_head)), sites)
        for path in paths:
            del layers[path], sites[path]


def _merged(layer: LoRALayer, adapter: tuple[Array, Array, Array], with_head: bool) -> nnx.Module:
    base, old = layer.base, weight_of(layer.base)
    weight = parameter_like(old, _add_update(old[...], *adapter, layer.axes))
    if isinstance(layer, LoRAEmbed):
        return tables.with_table(base, weight, layer.vocabulary, with_head)
    if not isinstance(layer, LoRAHead):
        return with_weight(base, weight)
    kernel = parameter_like(weight, weight[...].T, lambda spec: spec[::-1]) if tables.is_table(base) else weight
    kind = bases.MergedLinear if layer.softcap is None and layer.vocabulary.size is None else bases.MergedHead
    return kind(base, kernel, layer.softcap, layer.vocabulary)


def _check_mergeable(path: str, layer: LoRALayer) -> None:
    base = layer.base
    if is_quantised(base):
        dtype = weight_of(base).dtype
        raise TypeError(f"{path} cannot be merged: its weight is quantised to {dtype}, which would lose the update.")
    if isinstance(layer, LoRAEmbed | LoRAHead):  # These were checked when they were made.
        return
    is_known = isinstance(base, bases.KNOWN) and not tables.is_table(base)
    if not (inherits(base, "__call__", bases.KNOWN) if is_known else _is_plain(layer)):
        raise TypeError(f"{path} cannot be merged: {type(base).__name__}'s own __call__ would act on the update too.")


def _is_plain(layer: LoRALayer) -> bool:
    """Traces an einsum or a tied head on one token. Of scanned modules, it traces one."""
    weight, scanned, is_tied = weight_of(layer.base), layer.axes.scanned, tables.is_table(layer.base)
    projection = TIED_HEAD if is_tied else bases.projection_of(layer.base)
    sizes = dict(zip(projection.kernel, weight.shape[scanned:], strict=True))
    x = jax.ShapeDtypeStruct([sizes.get(axis, 1) for axis in projection.input.replace("...", "")], weight.dtype)
    module = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[scanned:], array.dtype), layer.base)
    return only_multiplies(tables.attend if is_tied else lambda module, x: module(x), module, x)


@functools.partial(jax.jit, static_argnames="axes")
def _add_update(weight: Array, a: Array, b: Array, settings: Array, axes: WeightAxes) -> Array:
    """Summed in f32 or wider, and rounded once."""
    wide = jnp.result_type(weight, a, jnp.float32)

    def add(weight: Array, a: Array, b: Array, settings: Array) -> Array:
        update = jnp.tensordot(a.astype(wide), b.astype(wide), 1, precision="highest") * scale_of(settings).astype(wide)
        return (weight.astype(wide) + update.transpose(np.argsort(axes.inputs + axes.outputs))).astype(weight.dtype)

    for _ in range(axes.scanned):
        add = jax.vmap(add)
    return sharded_like(weight, add)(weight, a, b, settings)
