"""Read the adapters that qwix put into a model, without importing qwix.

qwix keeps a weight's factors beside it, as `<weight>_lora_a` and `<weight>_lora_b`. Their alpha is only in the rules
of the provider, which it keeps on the class of the module that it was given.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from flax import nnx

from jlogp.lora import bases
from jlogp.lora.factors import Adapter, make_settings
from jlogp.lora.weights import weight_name, weight_of


def has_adapter(layer: nnx.Module) -> bool:
    return f"{weight_name(layer)}_lora_a" in vars(layer)


def factors_of(layer: nnx.Module) -> tuple[nnx.Variable, nnx.Variable]:
    return getattr(layer, f"{weight_name(layer)}_lora_a"), getattr(layer, f"{weight_name(layer)}_lora_b")


def adapter_of(path: str, layer: Any, parents: Iterable[nnx.Module]) -> tuple[Adapter, float]:
    """Returns the adapter, in the shapes that jlogp uses, and its dropout rate. `parents` start with the nearest."""
    a, b = (np.asarray(factor[...]) for factor in factors_of(layer))
    operation = "einsum" if f"{weight_name(layer)}_lora_einsum_str" in vars(layer) else "dot_general"
    providers = (getattr(type(parent), "_qwix_provider", None) for parent in parents)
    rules = getattr(next(filter(None, providers), None), "_rules", ())
    name = "/".join(map(str, layer.qwix_path))
    matches = (rule for rule in rules if re.fullmatch(rule.module_path, name))
    rule: Any = next((rule for rule in matches if not rule.op_names or operation in rule.op_names), None)
    if getattr(rule, "rank", None) != a.shape[-1]:
        raise ValueError(
            f"{path} has an adapter from qwix, but the model holds no rule for it, so its alpha is unknown. Pass the "
            "model that qwix.apply_lora_to_model returned, made with qwix 0.1.10 or later."
        )
    a_shape, b_shape = bases.axes_of(layer, is_head=True).of_factors(weight_of(layer).shape, (), rule.rank)
    return Adapter(a.reshape(a_shape), b.reshape(b_shape), make_settings(rule.rank, rule.alpha)), rule.dropout
