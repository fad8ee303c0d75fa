"""Load an adapter that PEFT wrote. Everything is read, checked and placed before the model is first changed."""

import os
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jlogp._logits.layout import VocabLayout
from jlogp.lora import qwix_lora, tables
from jlogp.lora.factors import Adapter
from jlogp.lora.layers import LoRAEmbed, LoRALayer, rngs_or_default
from jlogp.lora.paths import adaptable, adapted, replace
from jlogp.lora.peft import fused
from jlogp.lora.peft.base_weights import new_base_weights, set_base_weights
from jlogp.lora.peft.config import PeftConfig
from jlogp.lora.peft.files import read_adapter
from jlogp.lora.peft.names import Rename
from jlogp.lora.peft.view import DENSE_KEYS, EMBED_KEYS, PeftView
from jlogp.lora.targets import wrap

Pair = Mapping[str, np.ndarray]  # A layer's two factors, by the ends of their names in the file.


def load_peft(
    model: nnx.Module,
    directory: str | os.PathLike,
    *,
    slot: int | None = None,
    num_adapters: int | None = None,
    rename: Rename = None,
    vocab_size: int | VocabLayout | None = None,
    lazy_head: bool = False,
    param_dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs | None = None,
) -> None:
    """Loads an adapter in PEFT's format into the model, in place.

    Layers that have no adapter yet are wrapped, with the file's dropout, which is off until `model.train()`. In adapted
    layers that the file does not name, the adapter is cleared. Base weights in the file replace the model's.

    Args:
        model: The base model, or one that has jlogp's adapters already. If this function raises, it is unchanged.
        directory: A folder with `adapter_config.json` and `adapter_model.safetensors`.
        slot: Loads into this adapter of a stack, and leaves the others alone.
        num_adapters: The size of the stack, if the model has none yet.
        rename: Gives the file's name for each dotted path of the model. It is a function, or a mapping of parts of
            paths such as `{"blocks": "model.layers", "query": "q_proj"}`. `TUNIX_NAMES` is the one for Tunix's models.
        vocab_size: The file's number of tokens if the model's tables are padded, or their `jlogp.VocabLayout`. It
            defaults to the layout of a `LoRAEmbed` or `LoRAHead` in the model.
        lazy_head: Whether an `nnx.Linear` head that the file adapts returns `jlogp.LazyLogits` from now on. By default
            it goes on returning an array, which `jlogp.defer` can fuse.
        param_dtype: The dtype of the factors, in the layers that are wrapped.
        rngs: For the layers that are wrapped, as for `LoRADense`.

    Raises:
        FileNotFoundError: If the folder lacks one of the two files.
        ValueError: If a file is damaged, in another format or not plain LoRA, or if its names or shapes do not fit the
            model. Also if `slot` does not fit the stack, or if the file would change base weights that slots share.
        TypeError: If the file adapts a layer that cannot take an adapter.

    Examples:
        >>> import tempfile
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
        >>> served = nnx.clone(model)
        >>> lora.apply_lora(model, rank=2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     lora.save_peft(model, folder)
        ...     lora.load_peft(served, folder, slot=1, num_adapters=2)
        >>> served.layers[0].lora_a.shape
        (2, 4, 2)
    """
    config, tensors = read_adapter(Path(directory).expanduser())
    view = PeftView(model, rename, vocab_size)
    if from_qwix := [path for path, site in view.sites.items() if qwix_lora.has_adapter(site.base)]:
        raise ValueError(f"{from_qwix[0]} has an adapter from qwix, which would stay on. Load into the base model.")
    layers = adapted(view.sites)
    options = {
        "num_adapters": _stack_size(layers, slot, num_adapters),
        "dropout": config.lora_dropout,
        "param_dtype": param_dtype,
        "rngs": rngs_or_default(rngs),
    }
    factors, others = _group(tensors, config)
    adapters, wrapped, made = _adapters(view, factors, config), {}, {}
    for path, adapter in adapters.items():
        if path not in layers:
            site = view.sites[path]
            place = id(site.owner), site.attribute, site.leaf, site.is_decoder
            if place not in made:  # A shared block has one adapter.
                is_head = _is_head(view, path, factors.get(view.names[path], {}))
                made[place] = layer = wrap(path, site.module, is_head, lazy_head, len(adapter.b), **options)
                if layer.dropout:
                    layer.dropout.eval()
            layers[path] = wrapped[path] = made[place]
    values = _new_values(layers, adapters, slot)
    base_weights = new_base_weights(view, others, config, shared=slot is not None)

    for layer, a, b, settings in values:
        if wrapped or base_weights:
            # An earlier view lacks the new layers and weights. It keeps the old variables, or it would compute a mix.
            layer.lora_a, layer.lora_b, layer.settings = nnx.clone((layer.lora_a, layer.lora_b, layer.settings))
        if base_weights:
            layer.has_new_base = True
        layer.lora_a.set_value(a)
        layer.lora_b.set_value(b)
        layer.set_settings(settings)
    replace(wrapped, view.sites)
    set_base_weights(model, base_weights)


def _stack_size(layers: Mapping[str, LoRALayer], slot: int | None, num_adapters: int | None) -> int | None:
    """The `num_adapters` for new layers, which must agree with that of the layers that are there."""
    sizes = {layer.num_adapters for layer in layers.values()}
    if slot is None:
        if any(sizes) or num_adapters is not None:
            raise ValueError("Say which adapter of the stack to fill, with slot=.")
        return None
    sizes |= set() if num_adapters is None else {num_adapters}
    if len(sizes) != 1 or (size := next(iter(sizes))) is None:
        raise ValueError(
            f"slot={slot} needs stacks of one size: give num_adapters for a model without adapters. Here the layers "
            f"and num_adapters give the sizes {[size or 'not a stack' for size in sizes]}."
        )
    if not 0 <= slot < size:
        raise ValueError(f"slot must be from 0 to {size - 1}, but is {slot}.")
    return size


def _group(tensors: Mapping[str, np.ndarray], config: PeftConfig) -> tuple[dict[str, dict], dict[str, np.ndarray]]:
    """The factors of each layer, and the tensors that are base weights."""
    factors: dict[str, dict[str, np.ndarray]] = {}
    others = {}
    for key, tensor in tensors.items():
        if suffix := next((suffix for suffix in DENSE_KEYS + EMBED_KEYS if key.endswith(f".{suffix}")), None):
            factors.setdefault(key.removesuffix(f".{suffix}"), {})[suffix] = tensor
        elif ".lora_" in key:
            raise ValueError(f"{key} belongs to a variant of LoRA that jlogp does not support.")
        else:
            others[key] = tensor
    if not factors:
        raise ValueError("adapter_model.safetensors holds no LoRA tensors.")
    if ignored := [name for name in factors if not config.targets(name)]:
        raise ValueError(f"The file adapts {ignored[0]}, but adapter_config.json does not target it.")
    return dict(sorted(factors.items())), others


def _adapters(view: PeftView, factors: Mapping[str, Pair], config: PeftConfig) -> dict[str, Adapter]:
    """The file's adapter for each path of the model, in the layer's shapes."""
    adapters, parts, layers, fused_paths = {}, {}, adaptable(view.sites), view.fused_paths
    for name, pair in factors.items():
        path = fused_paths[name] if name in fused_paths else view.path_of(name)
        if path not in layers:
            raise TypeError(f"{path} cannot take the adapter: it is a {type(view.sites[path].base).__name__}.")
        is_lookup = tables.is_table(layers[path]) and not _is_head(view, path, pair)
        keys, settings = EMBED_KEYS if is_lookup else DENSE_KEYS, config.settings(name)
        if set(pair) != set(keys):
            kind = "LoRAEmbed" if is_lookup else "LoRADense"
            raise ValueError(f"{name} is a {kind} and needs {keys}, but the file holds {tuple(pair)}.")
        forms = view.factor_forms(path, is_lookup, int(settings[0]), is_part=name in fused_paths)
        a, b = (form.from_file(f"{name}.{key}", pair[key]) for key, form in zip(keys, forms, strict=True))
        if name in fused_paths:
            parts[name] = Adapter(a, b, settings)
        else:
            adapters[path] = Adapter(a, b, settings)
    for path in sorted({fused_paths[name] for name in parts}):
        if path in adapters:
            raise ValueError(f"The file adapts {view.names[path]} both whole and in its parts.")
        adapters[path] = fused.join([parts.get(name) for name in view.parts(path)])
    return adapters


def _is_head(view: PeftView, path: str, pair: Pair) -> bool:
    """A plain `nnx.Embed` may be a table or a tied head, whatever its name. The file's keys show which."""
    site = view.sites[path]
    is_either = isinstance(site.base, nnx.Embed) and not isinstance(site.module, LoRALayer)
    return DENSE_KEYS[0] in pair if is_either else path in view.heads and not isinstance(site.module, LoRAEmbed)


def _new_values(
    layers: Mapping[str, LoRALayer], adapters: Mapping[str, Adapter], slot: int | None
) -> list[tuple[LoRALayer, Array, Array, np.ndarray]]:
    """Each layer with its new `a`, `b` and settings. The factors are already on their devices."""
    by_layer: dict[int, Adapter] = {}
    for path, adapter in adapters.items():
        if not all(map(np.array_equal, by_layer.setdefault(id(layers[path]), adapter), adapter)):
            raise ValueError(f"{path} shares its layer with another path, but the file gives them different adapters.")
    values = []
    for layer in layers.values():
        a, b, settings = _filled(layer, by_layer.get(id(layer)), slot)
        new_a, new_b = layer.as_parameters(a.astype(layer.lora_a.dtype), b.astype(layer.lora_b.dtype))
        values.append((layer, new_a[...], new_b[...], settings))
    return values


def _filled(layer: LoRALayer, adapter: Adapter | None, slot: int | None) -> Adapter:
    """The layer's arrays with `adapter` in `slot`. With no adapter, the slot has no effect and can still be trained."""
    if adapter is not None and slot is None:
        return adapter
    a, b, settings = map(np.array, (layer.lora_a[...], layer.lora_b[...], layer.get_settings()))
    if adapter is None:
        index = ... if slot is None else (slice(None),) * layer.axes.scanned + (slot,)
        starts_at_zero, other = (a, b) if isinstance(layer, LoRAEmbed) else (b, a)
        starts_at_zero[index] = 0
        other[index][~np.isfinite(other[index])] = 0  # Zero times a diverged adapter's NaN would still be NaN.
        return Adapter(a, b, settings)
    rank = max(a.shape[-1], len(adapter.b))
    a, b = _padded(a, -1, rank), _padded(b, 1, rank)
    a[slot], b[slot], settings[slot] = _padded(adapter.a, -1, rank), _padded(adapter.b, 0, rank), adapter.settings
    return Adapter(a, b, settings)


def _padded(factor: np.ndarray, axis: int, rank: int) -> np.ndarray:
    widths = np.zeros((factor.ndim, 2), int)
    widths[axis, 1] = rank - factor.shape[axis]
    return np.pad(factor, widths)
