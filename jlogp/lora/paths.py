"""The modules of an NNX model by dotted path, and their replacement in place."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jlogp.lora.layers import LoRALayer


@dataclasses.dataclass(frozen=True)
class Site:
    """A module, and the attribute that holds it: directly, or as a `leaf` of a list, tuple or dict."""

    module: Any
    owner: nnx.Pytree
    attribute: str
    leaf: int

    @property
    def base(self) -> Any:
        return self.module.base if isinstance(self.module, LoRALayer) else self.module


def sites_of(model: nnx.Module) -> dict[str, Site]:
    """Every submodule, under each path that reaches it. A LoRA layer stands for its base."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, not {type(model).__name__}.")
    if isinstance(model, LoRALayer):
        raise TypeError(f"model is itself a {type(model).__name__}: pass the module that holds it.")
    return dict(_walk(model, "", ()))


def adapted(sites: Mapping[str, Site]) -> dict[str, LoRALayer]:
    return {path: site.module for path, site in sites.items() if isinstance(site.module, LoRALayer)}


def replace(changes: Mapping[str, Any], sites: Mapping[str, Site]) -> None:
    """Puts a new module at each path."""
    for path, new in changes.items():
        site = sites[path]
        leaves, structure = jax.tree.flatten(vars(site.owner)[site.attribute], is_leaf=_is_node)
        leaves[site.leaf] = new
        setattr(site.owner, site.attribute, jax.tree.unflatten(structure, leaves))


def near_names(name: str, paths: Iterable[str]) -> str:
    """A sentence with the paths, or ends of paths, that are most like `name`."""
    paths = list(paths)
    ends = dict.fromkeys(".".join(path.split(".")[-name.count(".") - 1 :]) for path in paths)
    near = difflib.get_close_matches(name, ends, n=5, cutoff=0.5) or list(ends)[:8]
    return f"Near names: {', '.join(near)}." if near else "The model has no such layers."


def _walk(owner: nnx.Pytree, prefix: str, ancestors: tuple) -> Iterator[tuple[str, Site]]:
    for attribute, value in vars(owner).items():
        if attribute.startswith("_pytree__"):
            continue
        for leaf, (keys, child) in enumerate(jax.tree.leaves_with_path(value, is_leaf=_is_node)):
            if isinstance(child, nnx.Module) and not any(child is above for above in (*ancestors, owner)):
                path = prefix + ".".join([attribute, *(jax.tree_util.keystr((key,), simple=True) for key in keys)])
                yield path, Site(child, owner, attribute, leaf)
                if not isinstance(child, LoRALayer):
                    yield from _walk(child, f"{path}.", (*ancestors, owner))


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)
