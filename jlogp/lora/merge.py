"""Fold adapters into the weights that they adapt."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jlogp.lora import bases
from jlogp.lora.factors import WeightAxes, scale_of
from jlogp.lora.functional import sharded_like
from jlogp.lora.layers import LoRAEmbed, LoRAHead, LoRALayer
from jlogp.lora.paths import replace, sites_of
from jlogp.lora.sharding import parameter_like
from jlogp.lora.targets import find_heads
from jlogp.lora.vocabulary import Vocabulary


def merge_lora(model: nnx.Module, *, slot: int | None = None) -> None:
    """Replaces each LoRA layer, in place, by a plain one that computes the same. A stack needs the `slot` to merge.

    Merged weights are new variables, so whatever was tied to the old ones is unchanged.
    """
    sites = sites_of(model)
    layers = {path: site.module for path, site in sites.items() if isinstance(site.module, LoRALayer)}
    if not layers:
        raise ValueError("The model has no adapters to merge.")
    has_head = bool(find_heads(sites))
    unique = {id(layer): (path, layer) for path, layer in layers.items()}
    merged = {key: _merged(path, layer, slot, has_head) for key, (path, layer) in unique.items()}
    replace({path: merged[id(layer)] for path, layer in layers.items()}, sites)


def adapter_in(path: str, layer: LoRALayer, slot: int | None) -> tuple[Array, Array, Array]:
    """`a`, `b` and the settings of one adapter of `layer`."""
    arrays = layer.lora_a[...], layer.lora_b[...], layer.settings[...]
    if layer.num_adapters is None and slot in (None, 0):
        return arrays
    if slot is None or not 0 <= slot < (layer.num_adapters or 1):
        count = layer.num_adapters or 1
        raise ValueError(f"{path} holds {count} adapters: slot must be from 0 to {count - 1}, but is {slot}.")
    return jax.tree.map(lambda array: array[(slice(None),) * layer.axes.scanned + (slot,)], arrays)


def with_table(base: nnx.Embed, table: nnx.Variable, vocabulary: Vocabulary, has_head: bool) -> nnx.Embed:
    """`base` with a new input table. In a model with no head of its own, `attend` goes on using the old one."""
    old = getattr(base, "output_embedding", None)
    if old is None and not has_head:
        old = base.embedding
    if old is None and vocabulary == Vocabulary() and not any(jax.typeof(table[...]).sharding.spec):
        return bases.copy_of(base, embedding=table)
    return bases.copy_of(base, bases.MergedEmbed, embedding=table, vocabulary=vocabulary, output_embedding=old)


def _merged(path: str, layer: LoRALayer, slot: int | None, has_head: bool) -> nnx.Module:
    base = layer.base
    if bases.has_own_call(base):
        raise TypeError(f"{path} cannot be merged: {type(base).__name__}'s own __call__ would act on the update too.")
    old = bases.weight_of(base)
    weight = parameter_like(old, _add_update(old[...], *adapter_in(path, layer, slot), layer.axes))
    if isinstance(layer, LoRAEmbed):
        return with_table(base, weight, layer.vocabulary, has_head)
    if isinstance(layer, LoRAHead):
        linear = _as_linear(base, weight) if isinstance(base, nnx.Embed) else bases.copy_of(base, kernel=weight)
        kind = bases.MergedLinear if layer.softcap is None and layer.vocabulary.size is None else bases.MergedHead
        return bases.copy_of(linear, kind, softcap=layer.softcap, vocabulary=layer.vocabulary)
    return bases.copy_of(base, **{str(bases.weight_name(base)): weight})


def _as_linear(base: nnx.Embed, table: nnx.Variable) -> nnx.Linear:
    options: dict[str, Any] = {"use_bias": False, "dtype": base.dtype, "param_dtype": base.param_dtype}
    linear = nnx.Linear(base.features, base.num_embeddings, kernel_init=lambda *_: 0, rngs=nnx.Rngs(0), **options)
    return bases.copy_of(linear, kernel=parameter_like(table, table[...].T, lambda spec: spec[::-1]))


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
