"""Fold adapters into the weights that they adapt."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jlogp.lora import bases, probe, tables
from jlogp.lora.factors import WeightAxes, scale_of
from jlogp.lora.layers import LoRAEmbed, LoRAHead, LoRALayer
from jlogp.lora.paths import adapted, has_head, replace, sites_of
from jlogp.lora.sharding import parameter_like, sharded_like
from jlogp.lora.weights import is_quantised, weight_of, with_weight


def merge_lora(model: nnx.Module, *, slot: int | None = None) -> None:
    """Folds the adapters into new weights, in place, so that the model computes the same with no LoRA layers.

    Each sum is made in float32 and rounded once to the weight's dtype. A merged weight is a new variable, so whatever
    was tied to the old one is unchanged. Layers are replaced one at a time, so there is never a second copy of the
    model.

    Args:
        model: A model with LoRA layers. If this function raises, it is unchanged.
        slot: The adapter to merge, if the layers hold stacks. The others are dropped.

    Raises:
        TypeError: If a base is quantised, or does more than multiply by its weight and add a bias.
        ValueError: If the model has no adapters, or `slot` is missing or out of range.

    Examples:
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
        >>> lora.apply_lora(model, rank=2)
        >>> lora.merge_lora(model)
        >>> type(model.layers[0]).__name__
        'Linear'
    """
    sites = sites_of(model)
    if not (layers := adapted(sites)):
        raise ValueError("The model has no adapters to merge.")
    for path, layer in layers.items():
        _check_mergeable(path, layer)
    adapters = {path: layer.adapter(slot, path) for path, layer in layers.items()}
    with_head = {path for path, layer in layers.items() if isinstance(layer, LoRAEmbed) and has_head(sites, layer.base)}
    while layers:  # Each layer is released before the next is merged, so only one weight is ever held twice.
        path, layer = next(iter(layers.items()))
        paths = [other for other in layers if layers[other] is layer]
        replace(dict.fromkeys(paths, _merged(layer, adapters[path], path in with_head)), sites)
        for path in paths:
            del layers[path], sites[path]


def _merged(layer: LoRALayer, adapter: tuple[Array, Array, Array], with_head: bool) -> nnx.Module:
    base, old = layer.base, weight_of(layer.base)
    with jax.named_scope("merge_lora"):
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
    if isinstance(layer, LoRAEmbed) or bases.is_plain(base):  # An embedding was checked when it was adapted.
        return
    # A subclass of a Flax layer is not tried, because its call may take arguments that change what it does.
    is_subclass = isinstance(base, bases.KNOWN) and not bases.has_known_call(base) and not tables.is_table(base)
    if is_subclass or not probe.only_multiplies(base, bases.call, bases.projection_of(base)):
        raise TypeError(
            f"{path} cannot be merged: {type(base).__name__}'s own __call__ or product would act on the update too."
        )


@functools.partial(jax.jit, static_argnames="axes")
def _add_update(weight: Array, a: Array, b: Array, settings: Array, axes: WeightAxes) -> Array:
    """Adds the update to the weight in float32 or wider, and rounds the sum once."""
    wide = jnp.result_type(weight, a, jnp.float32)

    def add(weight: Array, a: Array, b: Array, settings: Array) -> Array:
        update = jnp.tensordot(a.astype(wide), b.astype(wide), 1, precision="highest") * scale_of(settings).astype(wide)
        return (weight.astype(wide) + update.transpose(np.argsort(axes.inputs + axes.outputs))).astype(weight.dtype)

    for _ in range(axes.scanned):
        add = jax.vmap(add)
    return sharded_like(weight, add)(weight, a, b, settings)
