"""Find the layers of a model that can take an adapter, wrap them, and choose among their adapters."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from flax import nnx
from jax.typing import ArrayLike

from jlogp.lora import bases
from jlogp.lora.layers import LoRADense, LoRAEmbed, LoRAHead, LoRALayer, Options
from jlogp.lora.paths import Site, near_names, replace, sites_of

Model = TypeVar("Model", bound=nnx.Module)

HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|logits_dense|output_head|to_logits|unembed\w*)|head")
CLASSIFIER = re.compile(r"(score|classifier|v_head|value_head)(\..*)?")
PROJECTOR = re.compile(
    r"(.*\.)?(\w*projector\w*|merger\w*|deepstack_merger_list|connector|aligner|resampler|mlp1|embed_(vision|audio)"
    r"|(mm|modality|visual|vision|image|audio|language)_(input_)?proj\w*)(\..*)?"
)
VISION = re.compile(r"(.*\.)?(vision\w*|visual|vit|siglip\w*|image_(encoder|tower))(\..*)?")


def find_lora_targets(model: nnx.Module, *, include_vision: bool = True) -> list[str]:
    """The dotted paths of the dense layers that can take an adapter and have none.

    Embeddings, output heads and multimodal projectors are left out, and the vision tower if `include_vision` is False.
    """
    sites = sites_of(model)
    heads, skipped = find_heads(sites), [CLASSIFIER, PROJECTOR] + [VISION] * (not include_vision)
    return [
        path
        for path, site in sites.items()
        if bases.is_dense(site.module) and path not in heads and not any(name.fullmatch(path) for name in skipped)
    ]


def apply_lora(
    model: nnx.Module,
    targets: str | Iterable[str] | None = None,
    *,
    rank: int | Sequence[int],
    lazy_head: bool = True,
    **options: Unpack[Options],
) -> None:
    """Wraps layers of `model` in place. If it raises, nothing has changed.

    Args:
        targets: Full paths, or ends of paths such as `"q_proj"`, with `*` as a wildcard. None takes those of
            `find_lora_targets`.
        lazy_head: A targeted head becomes a `LoRAHead`, which returns `LazyLogits`. If False, a `Linear` head becomes
            a `LoRADense`, for a model that goes on to compute with the logits.
        options: `alpha`, `use_rslora`, `num_adapters`, `dropout`, `param_dtype` and `rngs`, as for the layers.
    """
    sites = sites_of(model)
    targets = find_lora_targets(model) if targets is None else [targets] if isinstance(targets, str) else list(targets)
    if not targets:
        raise ValueError("There are no layers to adapt: targets is empty, or every dense layer has an adapter.")
    matched = {path for target in targets for path in _match(target, sites)}
    if options.get("rngs") is None:
        options["rngs"] = nnx.Rngs(0)
    heads, layers, changes = find_heads(sites), {}, {}
    for path in sorted(matched):  # sorted, so that the first values do not depend on the order of the targets
        base = sites[path].module
        kind = layer_kind(base, path in heads, lazy_head)
        if (id(base), kind) not in layers:  # a layer that two paths share has one adapter
            layers[id(base), kind] = wrap(path, kind, base, rank, **options)
        changes[path] = layers[id(base), kind]
    replace(changes, sites)


def with_adapters(model: Model, adapter_ids: ArrayLike) -> Model:
    """A view of `model` whose layers use these adapters. It shares the model's variables, and works under `jit`.

    `adapter_ids` is one id, one for each sequence or one for each token; -1 is the base model. They are run-time
    values: new ids of the same shape recompile nothing.
    """
    if adapter_ids is None:
        raise TypeError("adapter_ids must be integers, with -1 for no adapter, but is None.")
    view = nnx.clone(model, variables=False)
    layers = [layer for _, layer in nnx.iter_modules(view) if isinstance(layer, LoRALayer)]
    if not layers:
        raise ValueError("The model has no adapters: call apply_lora or load_peft first.")
    for layer in layers:
        layer.set_view(adapter_ids)
    return view


def find_heads(sites: Mapping[str, Site]) -> set[str]:
    """The layers that give logits: known by name, or else as a late layer that is the transpose of an embedding."""
    layers = _adaptable(sites)
    named = {
        path
        for path, layer in layers.items()
        if HEAD.fullmatch(path) or isinstance(sites[path].module, LoRAHead) or isinstance(layer, bases.MergedHead)
    }
    tables = {path: layer.embedding.shape for path, layer in layers.items() if isinstance(layer, nnx.Embed)}
    if named or not tables:
        return named
    table = max(tables, key=lambda path: tables[path][-2])
    shaped = [
        path
        for path, layer in layers.items()
        if isinstance(layer, nnx.Linear)
        and layer.kernel.shape == tables[table][::-1]
        and table.startswith(path[: path.rfind(".") + 1])  # beside the embedding or above it, not inside a block
    ]
    return set(shaped[-1:])


def has_head(sites: Mapping[str, Site], table: nnx.Embed) -> bool:
    """Whether a head gives this table's logits. If none does, the model may get them from `attend`."""
    return any(bases.columns_of(sites[path].base) == bases.columns_of(table) for path in find_heads(sites))


def layer_kind(base: Any, is_head: bool, lazy_head: bool) -> type[LoRADense | LoRAEmbed | LoRAHead]:
    if is_head and isinstance(base, bases.Head) and (lazy_head or isinstance(base, nnx.Embed | bases.MergedHead)):
        return LoRAHead
    return LoRAEmbed if isinstance(base, nnx.Embed) else LoRADense


def wrap(path: str, kind: type[LoRALayer], base: Any, rank: int | Sequence[int], **options: Any) -> LoRALayer:
    try:
        return kind(base, rank, **options)
    except (TypeError, ValueError) as error:
        can_be_called = kind is LoRAHead and isinstance(base, nnx.Linear) and isinstance(error, TypeError)
        hint = " Pass lazy_head=False to have it called." * can_be_called
        raise type(error)(f"{path} cannot take the adapter. {error}{hint}") from error


def _adaptable(sites: Mapping[str, Site]) -> dict[str, Any]:
    layers = {path: site.base for path, site in sites.items()}
    return {path: layer for path, layer in layers.items() if isinstance(layer, nnx.Embed) or bases.is_dense(layer)}


def _match(target: str, sites: Mapping[str, Site]) -> list[str]:
    layers = _adaptable(sites)
    if target in layers:
        paths = [target]
    else:
        paths = [path for path in layers if any(fnmatch.fnmatchcase(path, p) for p in (target, f"*.{target}"))]
    if not paths:
        raise ValueError(f"Target {target!r} matches no layer that can take an adapter. {near_names(target, layers)}")
    if adapted := [path for path in paths if isinstance(sites[path].module, LoRALayer)]:
        raise ValueError(f"{adapted[0]} has an adapter already. Merge it first, or apply a stack of adapters.")
    return paths
