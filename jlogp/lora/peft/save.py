"""Write a model's adapter as PEFT does."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from flax import nnx

from jlogp._logits.layout import VocabLayout
from jlogp.lora.layers import LoRALayer
from jlogp.lora.paths import adapted, near_names
from jlogp.lora.peft.config import PeftConfig
from jlogp.lora.peft.files import write_adapter
from jlogp.lora.peft.view import ORIGIN, Origin, PeftView, Rename, factor_keys, parameters_of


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
    if not (layers := adapted(view.sites)):
        raise ValueError("The model has no adapters to save: call apply_lora or load_peft first.")
    tensors, settings = {}, {}
    for path, layer in layers.items():
        name = view.names[path]
        view.check_unscanned(path)
        *factors, settings[name] = _unpadded(*map(np.asarray, layer.adapter(slot, path)))
        forms = view.factor_forms(path, layer, factors[0].shape[-1])
        for key, form, factor in zip(factor_keys(layer), forms, factors, strict=True):
            tensors[f"{name}.{key}"] = form.to_file(factor)
    origins = _origins(view, _matching(view, modules_to_save), fan_in_fan_out)
    for (path, key), origin in origins.items():
        site = view.sites[path]
        attribute, inside = parameters_of(site.base)[key], ".base_layer" * (path in layers)
        form = view.parameter_form(path, attribute, origin.transposed)
        tensors[f"{view.names[path]}{inside}.{key}"] = form.to_file(getattr(site.base, attribute)[...])
    config = PeftConfig.from_settings(
        settings,
        lora_dropout=max(layer.dropout.rate if layer.dropout else 0.0 for layer in layers.values()),
        modules_to_save=list({view.names[path]: None for (path, _), origin in origins.items() if origin.copied}),
        fan_in_fan_out=fan_in_fan_out or any(origin.transposed for origin in origins.values()),
    )
    write_adapter(Path(directory).expanduser(), config.to_json(base_model, task_type), tensors)


def _unpadded(a: np.ndarray, b: np.ndarray, settings: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Padding that is no longer zero, as after an optimiser that adds noise, counts as rank, at the same scale."""
    rank, alpha, use_rslora = settings
    active = (a != 0).reshape(-1, len(b)).any(0) & (b != 0).reshape(len(b), -1).any(1)
    used = max(int(rank), np.flatnonzero(active).max(initial=-1) + 1)
    alpha = alpha * (used / rank) ** (0.5 if use_rslora else 1)
    return a[..., :used], b[:used], np.array([used, alpha, use_rslora], np.float32)


def _matching(view: PeftView, modules: str | Iterable[str]) -> set[str]:
    """The paths of these modules and of those inside them, as far as they hold parameters."""
    matched = set()
    for module in [modules] if isinstance(modules, str) else modules:
        if not (paths := {path for path in view.paths.values() if f".{module}." in f".{path}."}):
            raise ValueError(f"modules_to_save: {module!r} matches no module. {near_names(module, view.sites)}")
        matched |= paths
    return matched


def _origins(view: PeftView, named: set[str], fan_in_fan_out: bool) -> dict[tuple[str, str], Origin]:
    """The base weights that go into the file, by module path and PyTorch's name."""
    marks = {
        (path, key): getattr(view.sites[path].base, attribute).get_metadata(ORIGIN, None)
        for path in view.paths.values()
        for key, attribute in parameters_of(view.sites[path].base).items()
    }
    transposed = fan_in_fan_out or any(mark.transposed for mark in marks.values() if mark)
    origins = {}
    for (path, key), mark in marks.items():
        if not (mark or path in named):
            continue
        origin = mark or Origin(True, transposed and path not in view.heads)
        is_adapted = isinstance(view.sites[path].module, LoRALayer)
        if is_adapted and origin.untied:
            raise ValueError(f"{path} has its own copy of a tied weight and an adapter: PEFT cannot load both.")
        # The weights of an adapted layer, and a table that is still tied, are loaded in place.
        copied = (origin.copied or path in named) and not is_adapted and not view.is_tied(path)
        origins[path, key] = origin._replace(copied=copied)
    return origins
