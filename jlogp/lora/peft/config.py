"""PEFT's `adapter_config.json`: what it says of each layer, and what in it must be refused."""

import collections
import dataclasses
import math
import re
import types
from collections.abc import Mapping
from typing import Any, get_args, get_origin

import numpy as np

from jlogp.lora.factors import make_settings

KNOWN_VERSION = (0, 22, 0)  # The newest PEFT whose fields are all in `PeftConfig` or in these two sets.
# These do not change what a saved adapter computes. They describe the file, affect only training or first values, or
# configure an option that is itself refused.
INERT_FIELDS = frozenset({
    "astra_config", "auto_mapping", "base_model_name_or_path", "bias", "corda_config", "eva_config", "inference_mode",
    "loftq_config", "lora_ga_config", "megatron_config", "megatron_core", "merge_weights", "modules_to_tie",
    "peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules_to_tie", "task_type",
})  # fmt: skip
# With any of these, PEFT computes something other than plain LoRA.
VARIANT_FIELDS = frozenset({
    "alora_invocation_tokens", "arrow_config", "enable_lora", "kasa_config", "layer_replication", "lora_bias",
    "monteclora_config", "target_parameters", "trainable_token_indices", "use_bdlora", "use_dora", "use_qalora",
    "velora_config",
})  # fmt: skip
# The other methods (PiSSA, OLoRA, CorDA, LoftQ, ...) rewrite the base weights, and the adapter is relative to those.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
TIED_NAMES = ("embed_tokens", "lm_head")


@dataclasses.dataclass(frozen=True)
class PeftConfig:
    """The fields that decide the result, with PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: dict[str, float] = dataclasses.field(default_factory=dict)
    lora_dropout: float = 0.0
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not isinstance(value := getattr(self, field.name), _json_types(field.type)):
                raise ValueError(f"adapter_config.json has {field.name}={value!r}, which is of the wrong type.")
        patterns = [self.target_modules, self.exclude_modules, *self.rank_pattern, *self.alpha_pattern]
        for pattern in (pattern for pattern in patterns if isinstance(pattern, str)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} in adapter_config.json is not a regular expression: {error}") from error

    @classmethod
    def from_json(cls, fields: Any) -> "PeftConfig":
        """Ignores unknown fields, as PEFT does, unless they come from a newer PEFT and so may be a variant of LoRA."""
        if not isinstance(fields, dict):
            raise ValueError(f"adapter_config.json must hold an object, not a {type(fields).__name__}.")
        given = {name: value for name, value in fields.items() if value is not None and name not in INERT_FIELDS}
        if (kind := given.pop("peft_type", None)) != "LORA":
            raise ValueError(f"adapter_config.json has peft_type {kind!r}, but only 'LORA' is supported.")
        if (init := given.pop("init_lora_weights", True)) not in PLAIN_INITS:
            raise ValueError(
                f"init_lora_weights={init!r} is not supported: it may change the base weights. Convert the adapter to "
                "plain LoRA with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)."
            )
        known = {field.name for field in dataclasses.fields(cls)}
        others = {name: f"{name}={value!r}" for name, value in given.items() if name not in known and value}
        if refused := [text for name, text in others.items() if name in VARIANT_FIELDS]:
            raise ValueError(f"adapter_config.json sets {', '.join(refused)}, which jlogp does not support.")
        if others and _version(fields.get("peft_version")) > KNOWN_VERSION:
            raise ValueError(
                f"adapter_config.json is from PEFT {fields['peft_version']}, which is newer than jlogp knows, and sets "
                f"{', '.join(others.values())}. If that leaves the adapter plain LoRA, delete it from the file."
            )
        given["r"] = _whole(given.get("r", cls.r))
        if isinstance(ranks := given.get("rank_pattern"), dict):
            given["rank_pattern"] = {pattern: _whole(rank) for pattern, rank in ranks.items()}
        return cls(**{name: value for name, value in given.items() if name in known})

    @classmethod
    def from_settings(cls, settings: Mapping[str, np.ndarray], **fields: Any) -> "PeftConfig":
        """Describes layers with these `(rank, alpha, use_rslora)`. The commonest rank and alpha become the defaults."""
        use_rslora = all(stabilised for _, _, stabilised in settings.values())
        ranks, alphas = {}, {}
        for name, (rank, alpha, stabilised) in settings.items():
            # The file has one use_rslora for all layers. If they differ, alpha is changed to give the same scale.
            exact = float(str(alpha)) * (math.sqrt(rank) if stabilised and not use_rslora else 1)
            ranks[name], alphas[name] = int(rank), int(exact) if exact.is_integer() else exact
        (r, rank_pattern), (alpha, alpha_pattern) = _default_and_pattern(ranks), _default_and_pattern(alphas)
        return cls(r, alpha, use_rslora, rank_pattern, alpha_pattern, target_modules=list(settings), **fields)

    def to_json(self, base_model: str | None, task_type: str | None) -> dict[str, Any]:
        """Newer fields are left out unless they are set, so that older readers take the file."""
        fields = {name: value for name, value in dataclasses.asdict(self).items() if value or name == "lora_alpha"}
        about = {"peft_type": "LORA", "task_type": task_type, "base_model_name_or_path": base_model}
        return about | {"inference_mode": True, "bias": "none", "use_rslora": False, "lora_dropout": 0.0} | fields

    def settings(self, name: str) -> np.ndarray:
        """`(rank, alpha, use_rslora)` of the layer with this name."""
        rank = _first_match(self.rank_pattern, name, self.r)
        return make_settings(rank, _first_match(self.alpha_pattern, name, self.lora_alpha), self.use_rslora)

    def targets(self, name: str) -> bool:
        """Whether PEFT would put an adapter on this layer. It ignores the tensors of any other."""
        if _names(self.exclude_modules, name):
            return False
        if self.target_modules in (None, "all-linear") or self.ensure_weight_tying:
            return True
        if isinstance(self.target_modules, list) and name in self.target_modules:
            return True
        return _names(self.target_modules, name) and self._transforms(name)

    def copies(self, name: str) -> bool:
        """Whether this module's saved weights are its own, no longer shared with a layer that was tied to it."""
        # PEFT ties the copies only if it knows one of them by name, which leaves out GPT-2's `wte`.
        names = {module.split(".")[-1] for module in self.modules_to_save or ()}
        ties = self.ensure_weight_tying and not names.isdisjoint(TIED_NAMES)
        return not ties and self.saves_whole(name)

    def saves_whole(self, name: str) -> bool:
        """Whether this module is one of `modules_to_save`, or lies inside one. PEFT puts no adapter on such a layer."""
        return any(f".{module}." in f".{name}." for module in self.modules_to_save or ())

    def _transforms(self, name: str) -> bool:
        if self.layers_to_transform in (None, []):
            return True
        blocks = "|".join(np.atleast_1d(self.layers_pattern or "[^.]*"))
        index = re.search(rf"(?:^|\.)(?:{blocks})\.(?P<index>\d+)\.", name)
        return index is not None and int(index["index"]) in np.atleast_1d(self.layers_to_transform)


def _version(text: Any) -> tuple[int, ...]:
    """The leading numbers of a version such as `0.22.1.dev0@UNKNOWN`, or none."""
    numbers = re.match(r"\d+(\.\d+){0,2}", str(text))
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def _whole(rank: Any) -> Any:
    return int(rank) if isinstance(rank, float) and rank.is_integer() else rank


def _json_types(annotation: Any) -> tuple[type, ...]:
    options = get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    return (int, float) if annotation is float else tuple(get_origin(option) or option for option in options)


def _names(modules: list[str] | str | None, name: str) -> bool:
    """Whether `modules` matches. A string is a regular expression for the whole name, and a list holds its ends."""
    if isinstance(modules, str):
        return re.fullmatch(modules, name) is not None
    return any(f".{name}".endswith(f".{module}") for module in modules or ())


def _first_match(patterns: Mapping[str, Any], name: str, default: Any) -> Any:
    matches = (value for pattern, value in patterns.items() if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name))
    return next(matches, patterns.get(name, default))


def _default_and_pattern(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    default = collections.Counter(values.values()).most_common(1)[0][0]
    return default, {f"^{re.escape(name)}": value for name, value in values.items() if value != default}
