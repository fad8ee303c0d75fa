"""Write a model's adapter as PEFT does."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from flax import nnx

from jlogp.layout import VocabLayout
from jlogp.lora.layers import LoRALayer
from jlogp.lora.merge import adapter_in
from jlogp.lora.paths import near_names
from jlogp.lora.peft_config import PeftConfig
from jlogp.lora.peft_files import write_adapter
from jlogp.lora.peft_tensors import ORIGIN, Origin, PeftView, Rename, factor_keys, parameters_of


def save_peft(
    model: nnx.Module,
    directory: str | os.PathLike,
    *,
    slot: int | None = None,
    rename: Rename = None,
    vocab_size: int | VocabLayout | None = None,
    modules_to_save: str | Iterable[str] = (),
    fan_in_fan_out: bool = False,
    base_model: str | None = None,
    task_type: str | None = "CAUSAL_LM",
) -> None:
    """Writes `adapter_config.json` and `adapter_model.safetensors`. If it raises, the old files are still there.

    Args:
        slot: Which adapter of a stack.
        rename, vocab_size: As for `load_peft`.
        modules_to_save: Modules whose own weights were trained too, by path or end of path. Base weights that
            `load_peft` put into the model are saved without being named.
        fan_in_fan_out: The PyTorch model stores its dense weights `[in, out]`, as GPT-2 does.
        base_model, task_type: For PEFT's `AutoPeftModel` classes.
    """
    view = PeftView(model, rename, vocab_size)
    layers = {path: site.module for path, site in view.sites.items() if isinstance(site.module, LoRALayer)}
    if not layers:
        raise ValueError("The model has no adapters to save: call apply_lora or load_peft first.")
    tensors, settings = {}, {}
    for path, layer in layers.items():
        name = view.names[path]
        a, b, settings[name] = map(np.asarray, adapter_in(path, layer, slot))
        rank = int(settings[name][..., 0].max())
        forms = view.factor_forms(path, layer, rank)
        for key, form, factor in zip(factor_keys(layer), forms, (a[..., :rank], b[:rank]), strict=True):
            tensors[f"{name}.{key}"] = form.to_file(factor)
    origins = _origins(view, _matching(view, modules_to_save), fan_in_fan_out)
    for path, origin in origins.items():
        tensors |= _base_tensors(view, path, origin)
    config = PeftConfig.from_settings(
        settings,
        lora_dropout=max(layer.dropout.rate if layer.dropout else 0.0 for layer in layers.values()),
        modules_to_save=[view.names[path] for path, origin in origins.items() if origin.copied],
        fan_in_fan_out=fan_in_fan_out or any(origin.transposed for origin in origins.values()),
    )
    write_adapter(Path(directory).expanduser(), config.to_json(base_model, task_type), tensors)


def _matching(view: PeftView, modules: str | Iterable[str]) -> set[str]:
    """The paths of these modules and of those inside them, as far as they hold parameters."""
    matched = set()
    for module in [modules] if isinstance(modules, str) else modules:
        if not (paths := {path for path in view.paths.values() if f".{module}." in f".{path}."}):
            raise ValueError(f"modules_to_save: {module!r} matches no module. {near_names(module, view.sites)}")
        matched |= paths
    return matched


def _origins(view: PeftView, named: set[str], fan_in_fan_out: bool) -> dict[str, Origin]:
    """The modules whose base weights go into the file."""
    origins = {}
    for path in view.paths.values():
        site = view.sites[path]
        marks = [getattr(site.base, name).get_metadata(ORIGIN, None) for name in parameters_of(site.base).values()]
        if loaded := [mark for mark in marks if mark]:
            origin = Origin(*map(any, zip(*loaded, strict=True)))
        elif path in named:
            origin = Origin(True, fan_in_fan_out and path not in view.heads)
        else:
            continue
        is_adapted = isinstance(site.module, LoRALayer)
        if is_adapted and origin.untied:
            raise ValueError(f"{path} has its own copy of a tied weight and an adapter: PEFT cannot load both.")
        # The weights of an adapted layer, and a table that is still tied, are loaded in place.
        origins[path] = origin._replace(copied=origin.copied and not is_adapted and not view.is_tied(path))
    return origins


def _base_tensors(view: PeftView, path: str, origin: Origin) -> dict[str, np.ndarray]:
    site = view.sites[path]
    name = view.names[path] + (".base_layer" if isinstance(site.module, LoRALayer) else "")
    return {
        f"{name}.{key}": view.parameter_form(path, attribute, origin.transposed).to_file(
            getattr(site.base, attribute)[...]
        )
        for key, attribute in parameters_of(site.base).items()
    }
