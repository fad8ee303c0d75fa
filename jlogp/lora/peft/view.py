"""The names and layouts that a model's arrays have in PEFT's file."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jlogp._logits.layout import VocabLayout
from jlogp.lora import bases, tables
from jlogp.lora.paths import Site, find_heads, has_head, near_names, sites_of
from jlogp.lora.peft.fused import parts_of
from jlogp.lora.peft.names import Rename, renamed
from jlogp.lora.vocabulary import Vocabulary
from jlogp.lora.weights import WEIGHT_NAMES, weight_name, weight_of

DENSE_KEYS, EMBED_KEYS = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
ORIGIN = "peft_origin"


class Origin(NamedTuple):
    """Metadata of a base weight that came from an adapter's file, so that a save writes it back."""

    copied: bool  # It is one of `modules_to_save`.
    transposed: bool  # The file stores it `[in, out]`, as GPT-2's Conv1D does.
    untied: bool = False  # It is a copy of a weight that is tied in the base model.


@dataclasses.dataclass(frozen=True)
class Form:
    """How an array of the model is stored in the file.

    Its axes are put in `order` and flattened to `shape`. If it has a padded vocabulary axis, only the rows `tokens` of
    that axis are stored.
    """

    model_shape: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]
    token_axis: int = 0
    tokens: np.ndarray | None = None

    @property
    def file_shape(self) -> tuple[int, ...]:
        if self.tokens is None:
            return self.shape
        return (*self.shape[: self.token_axis], len(self.tokens), *self.shape[self.token_axis + 1 :])

    def to_file(self, array: np.ndarray) -> np.ndarray:
        flat = self._flattened(array)
        return flat if self.tokens is None else flat.take(self.tokens, self.token_axis)

    def from_file(self, key: str, tensor: np.ndarray, old: Any = None) -> np.ndarray:
        """The file has no padding rows. They are taken from the model's `old` array if it is given, or else zero."""
        if tensor.shape != self.file_shape:
            raise ValueError(
                f"{key} has shape {tensor.shape}, but the model and adapter_config.json imply {self.file_shape}. "
                "Is it for another model? For a resized vocabulary, build the model at that size or give vocab_size."
            )
        if self.tokens is not None:
            padded = np.zeros(self.shape, tensor.dtype) if old is None else self._flattened(old).copy()
            padded.swapaxes(0, self.token_axis)[self.tokens] = tensor.swapaxes(0, self.token_axis)
            tensor = padded
        return tensor.reshape([self.model_shape[i] for i in self.order]).transpose(np.argsort(self.order).tolist())

    def _flattened(self, array: Any) -> np.ndarray:
        return np.asarray(array).transpose(self.order).reshape(self.shape)


class PeftView:
    """A model as PEFT's file sees it. A path is a module's place in the model, and a name its place in the file."""

    def __init__(self, model: nnx.Module, rename: Rename, vocab_size: int | VocabLayout | None):
        self.sites = sites_of(model)
        self.heads = find_heads(self.sites)
        self.names = {path: renamed(path, rename) for path in self.sites}
        self.paths: dict[str, str] = {}
        for path, name in self.names.items():
            base = self.sites[path].base
            if (parameters_of(base) or weight_name(base)) and self.paths.setdefault(name, path) != path:
                raise ValueError(f"rename gives {self.paths[name]} and {path} the same name, {name}.")
        self.fused_paths = {part: path for path in self.paths.values() for part in self.parts(path)}
        self.vocab_size = _layout_of(self.sites) if vocab_size is None else vocab_size
        self.vocab_rows = self._vocab_rows()

    def path_of(self, name: str) -> str:
        if name in self.paths:
            return self.paths[name]
        if name in self.fused_paths:
            raise ValueError(f"The file replaces the weight of {name}, which this model holds fused with others.")
        hint = "Pass rename= if the model calls it something else, such as jlogp.lora.TUNIX_NAMES."
        if name.endswith("lm_head") and not self.heads:
            hint = "For a tied head, give the model an `lm_head` that shares the embedding, such as a LoRAHead over it."
        raise ValueError(f"The model has no layer named {name}. {near_names(name, self.paths)} {hint}")

    def parts(self, path: str) -> list[str]:
        """The file's names for the parts of a fused layer, or none if the file has this layer whole."""
        base, parts = self.sites[path].base, parts_of(self.names[path])
        is_fused = bases.is_dense(base) and bases.axes_of(base).split(weight_of(base).shape)[2][:1] == (len(parts),)
        return parts if is_fused and self.paths.keys().isdisjoint(parts) else []

    def holders(self, variable: nnx.Variable) -> list[tuple[str, str]]:
        """The module paths and attributes that hold this variable: several if it is tied."""
        modules = ((path, self.sites[path].base) for path in self.paths.values())
        return [(path, name) for path, module in modules for name, value in vars(module).items() if value is variable]

    def is_tied(self, path: str) -> bool:
        """Whether the module shares a weight. An embedding counts as tied if the model has no other head for it."""
        base = self.sites[path].base
        if isinstance(base, nnx.Embed) and not has_head(self.sites, base):
            return weight_of(tables.head_of(self.sites[path].module)) is weight_of(base)
        return any(len(self.holders(getattr(base, name))) > 1 for name in parameters_of(base).values())

    def check_unscanned(self, path: str) -> None:
        if bases.axes_of(self.sites[path].base).scanned:
            raise ValueError(f"{path} is a stack of scanned layers, which PEFT's files cannot describe.")

    def factor_forms(self, path: str, is_lookup: bool, rank: int, is_part: bool = False) -> tuple[Form, Form]:
        """The forms of both factors. `a` is stored `[r, in]` and `b` `[out, r]`, whatever `fan_in_fan_out` says."""
        self.check_unscanned(path)
        base = self.sites[path].base
        _, inputs, outputs = bases.axes_of(base, is_head=not is_lookup).split(weight_of(base).shape)
        outputs = outputs[1:] if is_part else outputs
        a = _matrix((*inputs, rank), (len(inputs),), tuple(range(len(inputs))))
        b = _matrix((rank, *outputs), tuple(range(1, len(outputs) + 1)), (0,))
        if is_lookup:
            return self._with_tokens(a, axis=1), b
        return a, self._with_tokens(b) if path in self.heads or tables.is_table(base) else b

    def parameter_form(self, path: str, attribute: str, transposed: bool) -> Form:
        base = self.sites[path].base
        shape = getattr(base, attribute).shape
        form = Form(shape, tuple(range(len(shape))), shape)
        if bases.is_dense(base) and attribute == weight_name(base):
            self.check_unscanned(path)
            axes = bases.axes_of(base)
            parts = (axes.inputs, axes.outputs) if transposed else (axes.outputs, axes.inputs)
            form = _matrix(shape, *parts)
        elif bases.is_dense(base):
            form = dataclasses.replace(form, shape=(math.prod(shape),))
        elif attribute == "kernel":
            raise ValueError(f"{path} is a {type(base).__name__}, whose saved weights are not supported.")
        return self._with_tokens(form) if path in self.heads or tables.is_table(base) else form

    def _with_tokens(self, form: Form, axis: int = 0) -> Form:
        """Leaves out the padding of a vocabulary axis. A table of another size, such as one of positions, has none."""
        if form.shape[axis] not in self.vocab_rows:
            return form
        tokens = Vocabulary(self.vocab_size).rows_of_tokens(form.shape[axis])
        return dataclasses.replace(form, token_axis=axis, tokens=tokens)

    def _vocab_rows(self) -> set[int]:
        """The sizes of the heads and of the table of tokens."""
        if (size := self.vocab_size) is None:
            return set()
        lookups = [site.base for site in self.sites.values() if tables.is_table(site.base)]
        heads = [self.sites[path].base for path in self.heads]
        if isinstance(size, VocabLayout):
            if size.columns not in map(bases.columns_of, heads + lookups):
                raise ValueError(f"vocab_size is {size}, but no table or head has {size.columns} rows.")
            return {size.columns}
        of_heads, of_tables = ({n for n in map(bases.columns_of, layers) if n >= size} for layers in (heads, lookups))
        if len(of_tables := of_tables & of_heads or of_tables) > 1:
            raise ValueError(
                f"vocab_size={size} fits tables of {sorted(of_tables)} rows. To say which holds the tokens, give "
                f"VocabLayout({size}, num_shards=1, padded_size=rows)."
            )
        return of_heads | of_tables


def parameters_of(module: nnx.Module) -> dict[str, str]:
    """The attribute of each of the module's own parameters, by PyTorch's name for it."""
    own = [name for name, x in vars(module).items() if isinstance(x, nnx.Param) and not isinstance(x, nnx.LoRAParam)]
    weight = next((name for name in ("weight", *WEIGHT_NAMES, "scale") if name in own), None)
    return {"weight" if name == weight else name: name for name in own}


def _matrix(shape: tuple[int, ...], rows: tuple[int, ...], columns: tuple[int, ...]) -> Form:
    return Form(shape, rows + columns, tuple(math.prod(shape[i] for i in axes) for axes in (rows, columns)))


def _layout_of(sites: Mapping[str, Site]) -> VocabLayout | None:
    sizes = (tables.vocabulary_of(site.module).size for site in sites.values())
    return next((size for size in sizes if isinstance(size, VocabLayout)), None)
