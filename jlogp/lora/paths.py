"""Find the modules of an NNX model by dotted path, tell which of them are heads, and replace them in place."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jlogp.lora import bases, tables
from jlogp.lora.layers import LoRALayer
from jlogp.lora.weights import unwrapped, weight_of

HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|logits_dense|output_head|to_logits|unembed\w*)|head")


@dataclasses.dataclass(frozen=True)
class Site:
    """A module and its place: an attribute of `owner`, and its position there if that is a list, tuple or dict."""

    module: Any
    owner: nnx.Pytree
    attribute: str
    leaf: int
    is_decoder: bool = False  # If True, the attribute holds an embedder, and `module` gives that embedder's logits.

    @property
    def base(self) -> Any:
        return unwrapped(self.module)


def sites_of(model: nnx.Module) -> dict[str, Site]:
    """Every submodule, under each path that reaches it. A LoRA layer takes its base's path.

    A model that gets its logits from an embedder's `decode` has an `lm_head` beside that embedder, as it has in PEFT.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, not {type(model).__name__}.")
    if isinstance(model, LoRALayer):
        raise TypeError(f"model is itself a {type(model).__name__}: pass the module that holds it.")
    sites = dict(_walk(model, "", ()))
    is_headless = not find_heads(sites)
    for path, site in list(sites.items()):
        if not (tables.is_embedder(site.base) and hasattr(site.base, "decode")):
            continue
        head = tables.head_of(site.module)
        if isinstance(head, LoRALayer) or is_headless:
            decoder = dataclasses.replace(site, module=head, is_decoder=True)
            sites.setdefault(path[: path.rfind(".") + 1] + "lm_head", decoder)
    return sites


def adaptable(sites: Mapping[str, Site]) -> dict[str, Any]:
    """The dense layers and the tables, without any adapters that they have."""
    return {path: site.base for path, site in sites.items() if tables.is_table(site.base) or bases.is_dense(site.base)}


def find_heads(sites: Mapping[str, Site]) -> set[str]:
    """The layers that give logits. If none has a head's name, it is the last whose shape transposes the embedding."""
    layers = adaptable(sites)
    marked = {path for path, layer in adapted(sites).items() if layer.is_head}
    named = marked | {path for path, x in layers.items() if HEAD.fullmatch(path) or isinstance(x, bases.MergedHead)}
    shapes = {path: weight_of(layer).shape for path, layer in layers.items() if tables.is_table(layer)}
    if named or not shapes:
        return named
    table = max(shapes, key=lambda path: shapes[path][-2])
    shaped = [
        path
        for path, layer in layers.items()
        if isinstance(layer, nnx.Linear)
        and weight_of(layer).shape == shapes[table][::-1]
        and table.startswith(path[: path.rfind(".") + 1])  # A head is never inside a block.
    ]
    return set(shaped[-1:])


def has_head(sites: Mapping[str, Site], table: nnx.Module) -> bool:
    """Whether another layer gives this table's logits. If none does, the model may get them from the table."""
    heads = (sites[path] for path in find_heads(sites) if not sites[path].is_decoder)
    return any(bases.columns_of(head.base) == bases.columns_of(table) for head in heads)


def adapted(sites: Mapping[str, Site]) -> dict[str, LoRALayer]:
    return {path: site.module for path, site in sites.items() if isinstance(site.module, LoRALayer)}


def replace(changes: Mapping[str, Any], sites: Mapping[str, Site]) -> None:
    """Puts a new module at each path."""
    for path in sorted(changes, key=lambda path: sites[path].is_decoder):  # A decoder goes into the new embedder.
        site, new = sites[path], changes[path]
        leaves, structure = jax.tree.flatten(vars(site.owner)[site.attribute], is_leaf=_is_node)
        leaves[site.leaf] = tables.with_head(leaves[site.leaf], new) if site.is_decoder else new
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
                yield from _walk(unwrapped(child), f"{path}.", (*ancestors, owner))


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)
