"""Find the layers of a model that can take an adapter, wrap them, and choose among their adapters."""

import fnmatch
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from flax import nnx
from jax.typing import ArrayLike

from jlogp.lora import bases, qwix_lora, tables
from jlogp.lora.layers import LoRADense, LoRAEmbed, LoRAHead, LoRALayer, Options
from jlogp.lora.paths import Site, adaptable, find_heads, near_names, replace, sites_of
from jlogp.lora.weights import variables_in

Model = TypeVar("Model", bound=nnx.Module)

CLASSIFIER = re.compile(r"(score|classifier|v_head|value_head)(\..*)?")
PROJECTOR = re.compile(
    r"(.*\.)?(\w*projector\w*|merger\w*|deepstack_merger_list|connector|aligner|resampler|mlp1|embed_(vision|audio)"
    r"|(mm|modality|visual|vision|image|audio|language)_(input_)?proj\w*)(\..*)?"
)
VISION = re.compile(r"(.*\.)?(vision\w*|visual|vit|siglip\w*|image_(encoder|tower))(\..*)?")


def find_lora_targets(model: nnx.Module, *, include_vision: bool = True) -> list[str]:
    """The dotted paths of the dense layers that can take an adapter and have none.

    Embeddings, output heads and multimodal projectors are left out, and the vision tower if `include_vision` is False.
    A warning names any other weight matrices that cannot take an adapter, such as those of experts.
    """
    sites = sites_of(model)
    heads, skipped = find_heads(sites), [CLASSIFIER, PROJECTOR] + [VISION] * (not include_vision)
    wanted = {p: site for p, site in sites.items() if p not in heads and not any(x.fullmatch(p) for x in skipped)}
    layers = adaptable(sites)
    others = {"": model} | {f"{path}.": site.base for path, site in wanted.items() if path not in layers}
    if passed := [prefix + name for prefix, module in others.items() for name in _matrices(module)]:
        more = f" and {len(passed) - 6} more" * (len(passed) > 6)
        warnings.warn(
            f"LoRA cannot adapt {', '.join(passed[:6])}{more}, so the default targets leave these weights as they are. "
            "Give apply_lora the targets to do without this warning.",
            stacklevel=2,
        )
    return [path for path, site in wanted.items() if bases.is_dense(site.module) and not _has_adapter(site)]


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
        lazy_head: A targeted head that is a plain `nnx.Linear` or `nnx.Embed` becomes a `LoRAHead`, which returns
            `LazyLogits`. If False, such a `Linear` still returns an array, as any other head always does.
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
        key = id(sites[path].module), path in heads
        if key not in layers:  # a layer that two paths share has one adapter
            layers[key] = wrap(path, sites[path].module, path in heads, lazy_head, rank, **options)
        changes[path] = layers[key]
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


def wrap(path: str, base: Any, is_head: bool, lazy_head: bool, rank: int | Sequence[int], **options: Any) -> LoRALayer:
    """The kind of adapter that suits `base`. `path` names it in errors."""
    try:
        if not is_head:
            return (LoRAEmbed if tables.is_table(base) else LoRADense)(base, rank, **options)
        head = tables.head_of(base)
        if (lazy_head or isinstance(head, nnx.Embed | bases.MergedHead)) and not bases.why_not_lazy(head):
            return LoRAHead(base, rank, **options)
        return LoRADense(base, rank, is_head=True, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path} cannot take the adapter. {error}") from error


def _has_adapter(site: Site) -> bool:
    is_lookup = tables.is_embedder(site.base) and not site.is_decoder  # qwix adapts only an embedder's `decode`.
    return isinstance(site.module, LoRALayer) or (not is_lookup and qwix_lora.has_adapter(site.base))


def _matrices(module: nnx.Module) -> list[str]:
    """The module's own weights of two or more axes. Those of a norm, and biases, have that many only if scanned."""
    if "Norm" in type(module).__name__:
        return []
    own = {name: x for name, x in vars(module).items() if name != "bias" and not isinstance(x, nnx.LoRAParam)}
    return [name for name, x in own.items() if any(isinstance(v, nnx.Param) and v.ndim > 1 for v in variables_in(x))]


def _match(target: str, sites: Mapping[str, Site]) -> list[str]:
    layers = adaptable(sites)
    if target in layers:
        paths = [target]
    else:
        paths = [path for path in layers if any(fnmatch.fnmatchcase(path, p) for p in (target, f"*.{target}"))]
    if not paths:
        raise ValueError(f"Target {target!r} matches no layer that can take an adapter. {near_names(target, layers)}")
    if adapted := [path for path in paths if _has_adapter(sites[path])]:
        raise ValueError(f"{adapted[0]} has an adapter already. Merge it first, or apply a stack of adapters.")
    return paths
