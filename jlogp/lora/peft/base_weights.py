"""The base weights in an adapter's file: saved embeddings, trained biases and `modules_to_save`."""

from collections.abc import Mapping

import numpy as np
from flax import nnx

from jlogp.lora import bases, tables
from jlogp.lora.layers import LoRALayer
from jlogp.lora.paths import find_heads, has_head, replace, sites_of
from jlogp.lora.peft.config import PeftConfig
from jlogp.lora.peft.view import ORIGIN, Origin, PeftView, parameters_of
from jlogp.lora.sharding import parameter_like
from jlogp.lora.weights import is_quantised, weight_name, with_weight

Weights = dict[tuple[str, str], nnx.Variable]  # The keys are a module's path and an attribute of it.
HEAD_KEY = "lm_head.weight"
CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")


def new_base_weights(view: PeftView, tensors: Mapping[str, np.ndarray], config: PeftConfig, shared: bool) -> Weights:
    """New variables for the weights that the file changes. If other adapters share the base, it may change none."""
    copies: Weights = {}
    in_place: Weights = {}
    given: dict[int, np.ndarray] = {}
    tied_table = _table_repeated_as_head(view, tensors)
    for key, tensor in tensors.items():
        if tied_table and key == HEAD_KEY:
            continue
        path, attribute = _locate(view, key)
        old = getattr(view.sites[path].base, attribute)
        copied = config.copies(view.names[path]) and key != tied_table
        was_untied = old.get_metadata(ORIGIN, Origin(False, False)).untied
        if was_untied and not copied:
            raise _stale(path, attribute)
        transposed = _is_transposed(view, path, attribute, tensor, config)
        form = view.parameter_form(path, attribute, transposed)
        value, new = form.from_file(key, tensor, old[...]), old
        if not copied and not np.array_equal(given.setdefault(id(old), value), value):
            raise ValueError(
                f"{key} is tied to another weight in this model, but the file gives them different values."
            )
        is_same = _same(form.to_file(old[...]), tensor, shared)
        if shared and not is_same:
            raise ValueError(f"{key} changes a base weight, which all slots of a stack share. Load it alone.")
        if not shared and (copied or not is_same):
            new = parameter_like(old, value.astype(old.dtype))
            new.set_metadata(ORIGIN, Origin(copied, transposed, copied and (was_untied or view.is_tied(path))))
        if copied:
            copies[path, attribute] = new
        else:
            in_place |= dict.fromkeys(view.holders(old), new)
    weights = in_place | copies
    _check_nothing_stale(view, weights)
    return {
        (path, name): new for (path, name), new in weights.items() if new is not getattr(view.sites[path].base, name)
    }


def set_base_weights(model: nnx.Module, weights: Weights) -> None:
    """Puts the weights into the model. A copied table becomes a new module, so that its tied use keeps the old one."""
    sites = sites_of(model)
    for (path, attribute), weight in weights.items():
        site = sites[path]
        is_table = tables.is_table(site.base) and attribute == weight_name(site.base)
        if not (is_table and weight.get_metadata(ORIGIN).copied):
            setattr(site.base, attribute, weight)
            continue
        is_adapted = isinstance(site.module, LoRALayer)
        if path in find_heads(sites):
            untied = with_weight(site.base, weight)
        else:
            table = site.module.base if is_adapted else site.module
            untied = tables.with_table(table, weight, tables.vocabulary_of(table), has_head(sites, table))
        if is_adapted:
            site.module.base = untied
        else:
            replace({path: untied}, sites)
        sites = sites_of(model)


def _locate(view: PeftView, key: str) -> tuple[str, str]:
    """The path and the attribute of the parameter that this tensor of the file replaces."""
    name, _, parameter = key.rpartition(".")
    path = view.path_of(name.removesuffix(".base_layer"))
    base = view.sites[path].base
    if parameter == "weight" and weight_name(base) and is_quantised(base):
        raise ValueError(
            f"The file holds {key}, but that weight is quantised in this model. Load the adapter before quantising, or "
            "have PEFT leave out a weight that was not trained, with save_embedding_layers=False."
        )
    if parameter not in (parameters := parameters_of(base)):
        raise ValueError(f"The file holds {key}, but {path} has only the parameters {list(parameters)}.")
    return path, parameters[parameter]


def _table_repeated_as_head(view: PeftView, tensors: Mapping[str, np.ndarray]) -> str | None:
    """The key of a table that the file repeats as `lm_head`, if the model uses `attend` and so has no such module."""
    if HEAD_KEY not in tensors or "lm_head" in view.paths:
        return None
    equal = (key for key, tensor in tensors.items() if key != HEAD_KEY and np.array_equal(tensor, tensors[HEAD_KEY]))
    layers = {key: view.sites[_locate(view, key)[0]].base for key in equal}
    return next((key for key, x in layers.items() if isinstance(x, nnx.Embed) and not has_head(view.sites, x)), None)


def _is_transposed(view: PeftView, path: str, attribute: str, tensor: np.ndarray, config: PeftConfig) -> bool:
    """Whether a dense weight is stored `[in, out]`. PEFT sets `fan_in_fan_out` from the last layer that it wrapped."""
    base = view.sites[path].base
    if not bases.is_dense(base) or attribute != weight_name(base) or path in view.heads:
        return False
    if tensor.shape != tensor.shape[::-1]:
        return tensor.shape == view.parameter_form(path, attribute, transposed=True).file_shape
    flag_may_be_the_heads = any(config.targets(view.names[head]) for head in view.heads)
    if not config.fan_in_fan_out and flag_may_be_the_heads and view.names[path].endswith(CONV1D_NAMES):
        raise ValueError(
            f"The file does not show whether the square weight of {view.names[path]} is transposed. For GPT-2, set "
            "fan_in_fan_out to true in adapter_config.json."
        )
    return config.fan_in_fan_out


def _same(ours: np.ndarray, theirs: np.ndarray, allow_rounded: bool) -> bool:
    """Whether loading changes nothing. A model that was trained in bf16 saves a rounded copy of an unchanged table."""
    is_rounded_copy = allow_rounded and np.array_equal(ours.astype(theirs.dtype), theirs)
    return is_rounded_copy or np.array_equal(ours, theirs.astype(ours.dtype))


def _check_nothing_stale(view: PeftView, covered: Weights) -> None:
    for path in view.paths.values():
        base = view.sites[path].base
        for attribute in parameters_of(base).values():
            if getattr(base, attribute).has_metadata(ORIGIN) and (path, attribute) not in covered:
                raise _stale(path, attribute)


def _stale(path: str, attribute: str) -> ValueError:
    return ValueError(
        f"An adapter that was loaded earlier replaced {path}.{attribute}, and this one expects the original. Load it "
        "into a fresh copy of the base model."
    )
