"""Find the layers of a model that can take an adapter, wrap them, and choose among their adapters."""

import fnmatch
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from flax import nnx
from jax.typing import ArrayLike

from jlogp.lora import bases, qwix_lora, tables
from jlogp.lora.layers import LoRADense, LoRAEmbed, LoRAHead, LoRALayer, Options, rngs_or_default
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
    """Lists the dense layers that can take an adapter and have none. They are the default targets of `apply_lora`.

    Embeddings, output heads, classifiers and multimodal projectors are left out. They are recognised by their usual
    names, and a head also by having the transposed shape of the embedding.

    Args:
        model: Any NNX module.
        include_vision: Whether to include the layers of a vision tower, which is also recognised by name.

    Returns:
        Dotted paths, such as `"layers.0.attn.q_proj"`.

    Raises:
        TypeError: If `model` is not an `nnx.Module`, or is itself a LoRA layer.

    Warns:
        UserWarning: If the model has other weight matrices that cannot take an adapter, such as those of experts.

    Examples:
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> rngs = nnx.Rngs(0)
        >>> lora.find_lora_targets(nnx.Dict(up_proj=nnx.Linear(4, 6, rngs=rngs), lm_head=nnx.Linear(4, 6, rngs=rngs)))
        ['up_proj']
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
    """Adds adapters to a model, in place, by wrapping layers in `LoRADense`, `LoRAEmbed` or `LoRAHead`.

    The model computes what it did before until the adapters are trained. Their factors are `nnx.LoRAParam`s.

    Args:
        model: Any NNX module. If this function raises, it is unchanged.
        targets: Dotted paths, or ends of paths such as `"q_proj"`, with `*` as a wildcard. The default is
            `find_lora_targets(model)`. In a model that gets its logits from an embedder's `decode`, `"lm_head"` names
            that tied head.
        rank: An integer for one adapter, or one for each adapter of a stack.
        lazy_head: Whether a targeted head that is a plain `nnx.Linear` returns `jlogp.LazyLogits` from now on. Pass
            False if other code, such as a trainer's sampler, needs an array. `jlogp.defer` fuses the head either way.
        **options: `alpha`, `use_rslora`, `num_adapters`, `dropout`, `param_dtype` and `rngs`, as for `LoRADense`.

    Raises:
        ValueError: If a target matches no layer, a matched layer has an adapter already, or an option is out of range.
        TypeError: If a matched layer cannot take an adapter.

    Examples:
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Dict(up_proj=nnx.Linear(4, 6, rngs=rngs), gate=nnx.Linear(4, 6, rngs=rngs))
        >>> lora.apply_lora(model, "*_proj", rank=2, alpha=4)
        >>> type(model.up_proj).__name__, type(model.gate).__name__
        ('LoRADense', 'Linear')
    """
    sites = sites_of(model)
    targets = find_lora_targets(model) if targets is None else [targets] if isinstance(targets, str) else list(targets)
    if not targets:
        raise ValueError("There are no layers to adapt: targets is empty, or every dense layer has an adapter.")
    matched = {path for target in targets for path in _match(target, sites)}
    options["rngs"] = rngs_or_default(options.get("rngs"))  # The layers share it, so their first values differ.
    heads, layers, changes = find_heads(sites), {}, {}
    for path in sorted(matched):  # Sorting makes the first values independent of the order of the targets.
        key = id(sites[path].module), path in heads
        if key not in layers:  # A layer that two paths share gets one adapter.
            layers[key] = wrap(path, sites[path].module, path in heads, lazy_head, rank, **options)
        changes[path] = layers[key]
    replace(changes, sites)


def with_adapters(model: Model, adapter_ids: ArrayLike) -> Model:
    """Returns a view of the model that uses these adapters, so that the model's own code needs no extra argument.

    The view shares the model's variables, so gradients and updates reach them. It can be made under `jit`. The ids are
    run-time values: new ones of the same shape recompile nothing. `nnx.view(model, adapter_ids=ids)` does the same.

    Args:
        model: A model with LoRA layers, or one such layer.
        adapter_ids: Integers: a scalar, `[B]` for each sequence or `[B, T]` for each token. They are matched with the
            leading axes of each layer's input. -1 is the base model, and a model's only adapter is 0.

    Returns:
        A module of the same class. The model itself is unchanged.

    Raises:
        ValueError: If the model has no adapters, if an id is past the stack, or if it is -1 after `load_peft` has
            replaced base weights. A traced id gives NaN instead.
        TypeError: If the ids are not integers.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
        >>> lora.apply_lora(model, rank=2, num_adapters=2)
        >>> lora.with_adapters(model, [1, 0, -1])(jnp.ones((3, 4))).shape
        (3, 6)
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
    """Wraps `base` in the kind of LoRA layer that suits it. `path` names it in errors."""
    try:
        if not is_head:
            return (LoRAEmbed if tables.is_table(base) else LoRADense)(base, rank, **options)
        head = tables.head_of(base)
        is_lazy = isinstance(head, nnx.Embed | bases.MergedHead) or (lazy_head and isinstance(head, nnx.Linear))
        if is_lazy and bases.has_known_call(head) and not bases.is_under_qwix(head):
            return LoRAHead(base, rank, **options)
        return LoRADense(base, rank, is_head=True, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path} cannot take the adapter. {error}") from error


def _has_adapter(site: Site) -> bool:
    is_lookup = tables.is_embedder(site.base) and not site.is_decoder  # qwix adapts only an embedder's `decode`.
    return isinstance(site.module, LoRALayer) or (not is_lookup and qwix_lora.has_adapter(site.base))


def _matrices(module: nnx.Module) -> list[str]:
    """The names of the module's own matrices. A bias or a norm's scale is not one, even if scanning adds an axis."""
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
