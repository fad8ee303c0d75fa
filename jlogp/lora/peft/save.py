"""Write a model's adapter as PEFT does."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from flax import nnx

from jlogp._logits.layout import VocabLayout
from jlogp.lora import qwix_lora, tables
from jlogp.lora.factors import Adapter, with_rank
from jlogp.lora.layers import LoRAEmbed
from jlogp.lora.paths import adaptable, adapted, near_names
from jlogp.lora.peft import fused
from jlogp.lora.peft.config import PeftConfig
from jlogp.lora.peft.files import write_adapter
from jlogp.lora.peft.names import Rename
from jlogp.lora.peft.view import DENSE_KEYS, EMBED_KEYS, ORIGIN, Origin, PeftView, parameters_of
from jlogp.lora.weights import is_quantised, weight_name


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
    """Saves the model's adapter as `adapter_config.json` and `adapter_model.safetensors`, which PEFT can load.

    If this function raises, the folder's old files are still there. If the process is killed, the folder loads as the
    old adapter or the new one, never as a mix. One process must be able to address all of the adapter's arrays.

    Args:
        model: A model with jlogp's adapters, or one that `qwix.apply_lora_to_model` returned.
        directory: The folder to write to. It is made if need be.
        slot: The adapter to save, if the layers hold stacks.
        rename: Gives the file's name for each path of the model, as for `load_peft`.
        vocab_size: The number of tokens to save if the model's tables are padded, or their `jlogp.VocabLayout`.
        modules_to_save: Paths, or parts of paths, of modules whose own weights were trained too. Base weights that
            `load_peft` put into the model are saved without being named.
        fan_in_fan_out: Whether the PyTorch model stores its dense weights `[in, out]`, as GPT-2 does.
        base_model: The base model's name on the Hugging Face hub, which PEFT's `AutoPeftModel` classes need.
        task_type: PEFT's name for the kind of model, or None for a PyTorch module that is not from Transformers.

    Raises:
        ValueError: If the model has no adapters, or `slot` is missing or out of range. Also if PEFT could not load all
            that was trained: scanned layers, a `LoRAParam` of another library, or a quantised or fused base weight.
        OSError: If the files cannot be written.

    Examples:
        >>> import os, tempfile
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
        >>> lora.apply_lora(model, rank=2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     lora.save_peft(model, folder)
        ...     print(sorted(os.listdir(folder)))
        ['adapter_config.json', 'adapter_model.safetensors']
    """
    view = PeftView(model, rename, vocab_size)
    layers, dropout = _adapters(model, view, slot)
    tensors, settings = {}, {}
    for path, whole in layers.items():
        is_lookup, parts = isinstance(view.sites[path].module, LoRAEmbed), view.parts(path)
        named = zip(parts, fused.split(whole), strict=True) if parts else [(view.names[path], whole)]
        for name, (a, b, settings[name]) in named:
            forms = view.factor_forms(path, is_lookup, len(b), is_part=bool(parts))
            for key, form, factor in zip(EMBED_KEYS if is_lookup else DENSE_KEYS, forms, (a, b), strict=True):
                tensors[f"{name}.{key}"] = form.to_file(factor)
    origins = _origins(view, _matching(view, modules_to_save), set(layers), fan_in_fan_out)
    for (path, key), origin in origins.items():
        site = view.sites[path]
        attribute, inside = parameters_of(site.base)[key], ".base_layer" * (path in layers)
        form = view.parameter_form(path, attribute, origin.transposed)
        tensors[f"{view.names[path]}{inside}.{key}"] = form.to_file(getattr(site.base, attribute)[...])
    config = PeftConfig.from_settings(
        settings,
        lora_dropout=dropout,
        modules_to_save=list({view.names[path]: None for (path, _), origin in origins.items() if origin.copied}),
        fan_in_fan_out=fan_in_fan_out or any(origin.transposed for origin in origins.values()),
    )
    if lost := [name for name in settings if config.saves_whole(name)]:
        raise ValueError(f"PEFT would ignore the adapter of {lost[0]}, since it matches one of modules_to_save too.")
    write_adapter(Path(directory).expanduser(), config.to_json(base_model, task_type), tensors)


def _adapters(model: nnx.Module, view: PeftView, slot: int | None) -> tuple[dict[str, Adapter], float]:
    """The adapter of each path, and the highest dropout rate. Every `LoRAParam` of the model must be among them."""
    adapters, rates, saved = {}, [0.0], set()
    for path, layer in adapted(view.sites).items():
        view.check_unscanned(path)
        adapters[path] = _unpadded(Adapter(*map(np.asarray, layer.adapter(slot, path))))
        rates.append(layer.dropout.rate if layer.dropout else 0.0)
        saved |= {id(layer.lora_a), id(layer.lora_b)}
    for path, base in adaptable(view.sites).items():
        is_lookup = tables.is_table(base) and path not in view.heads  # qwix adapts only a table's logits.
        if path in adapters or is_lookup or not qwix_lora.has_adapter(base):
            continue
        if slot not in (None, 0):
            raise ValueError(f"{path} holds one adapter from qwix, so slot must be None, but is {slot}.")
        view.check_unscanned(path)
        parents = [site.module for above, site in reversed(view.sites.items()) if f"{path}.".startswith(f"{above}.")]
        adapters[path], rate = qwix_lora.adapter_of(path, base, [*parents, model])
        rates.append(rate)
        saved |= set(map(id, qwix_lora.factors_of(base)))
    for keys, value in nnx.iter_graph(model):
        if isinstance(value, nnx.LoRAParam) and id(value) not in saved:
            raise ValueError(f"{'.'.join(map(str, keys))} is part of an adapter that has no place in PEFT's file.")
    if not adapters:
        raise ValueError("The model has no adapters to save: call apply_lora or load_peft first.")
    return adapters, max(rates)


def _unpadded(adapter: Adapter) -> Adapter:
    """Drops a stack's padding. If an optimiser has made some of it non-zero, that part is kept as extra rank."""
    a, b, settings = adapter
    active = (a != 0).reshape(-1, len(b)).any(0) & (b != 0).reshape(len(b), -1).any(1)
    return with_rank(adapter, np.arange(max(int(settings[0]), int(np.flatnonzero(active).max(initial=-1)) + 1)))


def _matching(view: PeftView, modules: str | Iterable[str]) -> set[str]:
    """The paths that hold parameters, among these modules and the modules inside them."""
    matched = set()
    for module in [modules] if isinstance(modules, str) else modules:
        if not (paths := {path for path in view.paths.values() if f".{module}." in f".{path}."}):
            raise ValueError(f"modules_to_save: {module!r} matches no module. {near_names(module, view.sites)}")
        matched |= paths
    for path in sorted(matched):
        if weight_name(base := view.sites[path].base) and (is_quantised(base) or view.parts(path)):
            raise ValueError(f"modules_to_save: the weight of {path} is quantised or fused, so PEFT could not load it.")
    return matched


def _origins(
    view: PeftView, named: set[str], adapters: set[str], fan_in_fan_out: bool
) -> dict[tuple[str, str], Origin]:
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
        is_adapted = path in adapters
        if is_adapted and origin.untied:
            raise ValueError(f"{path} has its own copy of a tied weight and an adapter: PEFT cannot load both.")
        # The weights of an adapted layer, and a table that is still tied, are loaded in place.
        copied = (origin.copied or path in named) and not is_adapted and not view.is_tied(path)
        origins[path, key] = origin._replace(copied=copied)
    return origins
