"""NNX layers that add one adapter, or a stack of them, to a base layer."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.lazy import LazyLogits
from jlogp.lora import bases, functional, tables
from jlogp.lora.factors import WeightAxes, check_dropout, init_factors, make_settings
from jlogp.lora.projection import TIED_HEAD, Projection
from jlogp.lora.sharding import parameter_like
from jlogp.lora.update import check_adapter_ids
from jlogp.lora.vocabulary import Vocabulary
from jlogp.lora.weights import Wrapper, weight_of

SETTINGS = "lora_settings"


class LoRAState(nnx.Variable):
    """A stack's settings, or the ids of a view. These are run-time values, so a change recompiles nothing."""


class LoadedDropout(nnx.Dropout):
    """Dropout that is off, and holds no random state until it is first switched on.

    Trainers expect an adapted model to have no new variables but its `LoRAParam`s, and most files name a rate.
    """

    def __init__(self, rate: float, seed: int):
        super().__init__(rate, deterministic=True)
        self.seed: int | None = seed

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "deterministic" and value is False and self.rngs is None:
            if self.seed is None:  # Each new view would start from the seed, and repeat the same masks.
                raise ValueError("A view cannot be the first to use a loaded adapter's dropout: call model.train().")
            self.rngs = nnx.RngStream(jax.random.key(self.seed), tag="dropout")
        super().__setattr__(name, value)

    def set_view(self, deterministic: bool | None = None) -> None:
        self.seed = None
        super().set_view(deterministic)


class Options(TypedDict, total=False):
    """The keyword arguments that all three layers take."""

    alpha: float | Sequence[float] | None
    use_rslora: bool | Sequence[bool]
    num_adapters: int | None
    dropout: float
    param_dtype: DTypeLike
    rngs: nnx.Rngs | None


class LoRALayer(Wrapper):
    """A base layer and its adapters. Other attributes, such as `in_features`, are read from the base.

    With one adapter and no dropout, the two factors are the layer's only new variables. Its rank and alpha are then
    metadata of `lora_b`, so they go wherever that variable goes: into views, and through `nnx.split`.

    Args:
        rank: An integer for one adapter, or a sequence for a stack.
        alpha: The update is scaled by `alpha / rank`. It defaults to the rank.
        use_rslora: Scale by `alpha / sqrt(rank)` instead.
        num_adapters: Make a stack of this many, which share whatever is not given for each.
        dropout: The rate on the adapter's input. `model.eval()` turns it off.
        rngs: For the first values and for dropout; `nnx.Rngs(0)` if None.
    """

    is_head = False

    def __init__(
        self,
        base: Any,
        rank: int | Sequence[int],
        *,
        alpha: float | Sequence[float] | None = None,
        use_rslora: bool | Sequence[bool] = False,
        num_adapters: int | None = None,
        dropout: float = 0.0,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ):
        rngs = nnx.Rngs(0) if rngs is None else rngs
        settings = make_settings(rank, alpha, use_rslora, num_adapters)
        self.base = base
        self.num_adapters = len(settings) if settings.ndim == 2 else None
        shape, lookup = weight_of(base).shape, isinstance(self, LoRAEmbed)
        factors = init_factors(rngs.params(), shape, self.axes, settings, param_dtype, lookup=lookup)
        self.lora_a, self.lora_b = self.as_parameters(*factors)
        self.settings = self._state(jnp.asarray(settings)) if self.num_adapters else nnx.data(None)
        if not self.num_adapters:
            self.set_settings(settings)
        self.adapter_ids: LoRAState | None = nnx.data(None)
        has_dropout = check_dropout(dropout) and not lookup
        self.dropout: nnx.Dropout | None = self._dropout(dropout, rngs) if has_dropout else nnx.data(None)

    @property
    def axes(self) -> WeightAxes:
        """Read from the weight as it is now: `nnx.vmap` adds a scanned axis, and inside the scan it is gone."""
        return bases.axes_of(self.base, is_head=self.is_head)

    def get_settings(self) -> Any:
        """`(rank, alpha, use_rslora)` as an array `[3]`, or `[n, 3]` for a stack, after any scanned axes."""
        if self.settings is not None:
            return self.settings.get_value()
        settings = self.lora_b.get_metadata(SETTINGS, self.last_settings)  # A `lora_b` that a user put in has none.
        return np.broadcast_to(np.array(settings, np.float32), (*self._scanned_shape(), 3))

    def set_settings(self, settings: np.ndarray) -> None:
        if self.settings is not None:
            self.settings.set_value(jnp.asarray(settings))
        else:
            self.last_settings: tuple[float, ...] = tuple(settings.reshape(-1, 3)[0].tolist())
            self.lora_b.set_metadata(SETTINGS, self.last_settings)

    def set_view(self, adapter_ids: ArrayLike | None = None) -> None:
        """Chooses the adapters of calls that name none. `with_adapters` and `nnx.view` call this on a copy."""
        if adapter_ids is not None:
            self.adapter_ids = self._state(check_adapter_ids(adapter_ids, self.num_adapters or 1))
        if self.dropout:
            self.dropout.set_view()

    def as_parameters(self, a: ArrayLike, b: ArrayLike) -> tuple[nnx.Variable, nnx.Variable]:
        """Both factors as `nnx.LoRAParam`s, each axis sharded as the same axis of the base's weight."""
        weight, stack = weight_of(self.base), (None,) * bool(self.num_adapters)
        return (
            parameter_like(weight, a, lambda spec: self.axes.of_factors(spec, stack, None)[0], nnx.LoRAParam),
            parameter_like(weight, b, lambda spec: self.axes.of_factors(spec, stack, None)[1], nnx.LoRAParam),
        )

    def adapter(self, slot: int | None, path: str) -> tuple[Array, Array, Array]:
        """`a`, `b` and the settings of one adapter. `path` names this layer in errors."""
        arrays, count = (self.lora_a[...], self.lora_b[...], self.get_settings()), self.num_adapters or 1
        if self.num_adapters is None and slot in (None, 0):
            return arrays
        if slot is None or not 0 <= slot < count:
            raise ValueError(f"{path} holds {count} adapters: slot must be from 0 to {count - 1}, but is {slot}.")
        return jax.tree.map(lambda array: array[(slice(None),) * self.axes.scanned + (slot,)], arrays)

    def _adapters(self, adapter_ids: ArrayLike | None) -> functional.Adapters:
        settings = self.get_settings()
        if settings.ndim != 1 + bool(self.num_adapters):
            raise ValueError(
                "This layer's variables still have a scanned axis. Scan over all of them, not only the parameters."
            )
        if adapter_ids is None and self.adapter_ids is not None:
            ids = self.adapter_ids.get_value()
        else:
            ids = functional.checked_ids(adapter_ids, self.num_adapters)
        return functional.Adapters(self.lora_a[...], self.lora_b[...], settings, ids)

    def _scanned_shape(self) -> tuple[int, ...]:
        return weight_of(self.base).shape[: self.axes.scanned]

    def _state(self, value: Array) -> LoRAState:
        return LoRAState(jnp.broadcast_to(value, self._scanned_shape() + value.shape))

    def _dropout(self, rate: float, rngs: nnx.Rngs) -> nnx.Dropout:
        dropout = nnx.Dropout(rate, rngs=rngs)
        if self._scanned_shape():
            dropout.rngs = nnx.RngStream(jax.random.split(rngs["dropout"](), self._scanned_shape()), tag="dropout")
        return dropout


class LoRADense(LoRALayer):
    """`base(x) + scale * dropout(x) @ a @ b`, over an `nnx.Linear`, `LinearGeneral` or `Einsum`.

    `lora_a` is `[*in, r]` and `lora_b` is `[r, *out]`, after a stack's axis. The base is called, so it may be
    quantised or have a `__call__` of its own. See `LoRALayer` for the options.

    Args:
        is_head: The output is logits, which `jlogp.defer` can then fuse. The base may also be a tied table.
    """

    def __init__(
        self, base: nnx.Module, rank: int | Sequence[int], *, is_head: bool = False, **options: Unpack[Options]
    ):
        self.is_head, base = is_head, tables.head_of(base) if is_head else base
        if isinstance(base, Wrapper) or not (is_head and tables.is_table(base)):
            bases.projection_of(base)
        if isinstance(base, bases.MergedHead):
            raise TypeError("This head returns LazyLogits: wrap it in LoRAHead.")
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *args: Any, adapter_ids: ArrayLike | None = None, **kwargs: Any) -> Array:
        """`adapter_ids` is one id, one for each sequence or one for each token. Other arguments go to the base."""
        is_tied = tables.is_table(self.base)
        y = tables.attend(self.base, inputs, *args, **kwargs) if is_tied else self.base(inputs, *args, **kwargs)
        x = self.dropout(inputs) if self.dropout else inputs
        projection = TIED_HEAD if is_tied else self._projection(inputs, *args, **kwargs)
        precision = getattr(self.base, "precision", None)
        return functional.add_to_projection(y, x, self._adapters(adapter_ids), projection, precision, self.is_head)

    attend = __call__  # For a model that was written for a tied table.

    def _projection(self, inputs: Array, /, *args: Any, einsum_str: str | None = None, **_: Any) -> Projection:
        own = bases.projection_of(self.base, inputs.ndim)
        if not (isinstance(self.base, nnx.Einsum) and (equation := args[0] if args else einsum_str)):
            return own
        if (given := Projection.from_einsum(equation)).axes != own.axes:
            raise ValueError(f"{equation!r} contracts other kernel axes than {self.base.einsum_str!r} and its adapter.")
        return given


class LoRAEmbed(LoRALayer, tables.TableWrapper):
    """`base(tokens) + scale * a[tokens] @ b`, with `lora_a [V, r]` and `lora_b [r, D]`.

    The base is an `nnx.Embed`, or an embedder with `encode` and `input_embedding`. If its own call scales the rows,
    the update is scaled too. As in PEFT there is no dropout, whatever the rate. See `LoRALayer` for `options`.

    Args:
        vocab_size: The number of tokens in a padded table, or the `VocabLayout` of its rows.
        vocab_axis: The mesh axis that splits the rows. With Explicit axes it is read from the table.
        vocab_grad: Which gradient goes through `vocab_axis` under `pmap` or `check_vma=False`: "whole" or "jax".
    """

    def __init__(
        self,
        base: nnx.Module,
        rank: int | Sequence[int],
        *,
        vocab_size: int | VocabLayout | None = None,
        vocab_axis: str | tuple[str, ...] | None = None,
        vocab_grad: str | None = None,
        **options: Unpack[Options],
    ):
        inherited = tables.vocabulary_of(base)
        self.vocabulary = Vocabulary(
            inherited.size if vocab_size is None else vocab_size,
            vocab_axis or inherited.axis,
            vocab_grad or inherited.grad,
        )
        tables.check_adaptable(base, self.vocabulary)
        token_count(self.vocabulary.size, weight_of(base).shape[-2])
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *args: Any, adapter_ids: ArrayLike | None = None, **kwargs: Any) -> Array:
        """Other arguments, such as `out_sharding`, go to the base."""
        y, row_scale = tables.look_up(self.base, self.vocabulary, inputs, *args, **kwargs)
        return functional.add_to_embedding(y, inputs, self._adapters(adapter_ids), self.vocabulary, row_scale)


class LoRAHead(LoRALayer):
    """The `LazyLogits` of an `nnx.Linear` or a tied `nnx.Embed`, with `lora_a [D, r]` and `lora_b [r, V]`.

    `softcap` and `vocab_size` are those of `lazy_logits`; over a `LoRAEmbed`, the head takes its `vocab_size` and its
    table, without its adapter. See `LoRALayer` for the options.
    """

    is_head = True

    def __init__(
        self,
        base: nnx.Module,
        rank: int | Sequence[int],
        *,
        softcap: float | None = None,
        vocab_size: int | VocabLayout | None = None,
        **options: Unpack[Options],
    ):
        self.vocabulary = Vocabulary(tables.vocabulary_of(base).size if vocab_size is None else vocab_size)
        base = tables.head_of(base)
        if reason := bases.why_not_lazy(base):
            raise TypeError(f"LoRAHead {reason}. LoRADense(base, rank, is_head=True) calls its base instead.")
        self.softcap = base.softcap if softcap is None and isinstance(base, bases.MergedHead) else softcap
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *, adapter_ids: ArrayLike | None = None) -> LazyLogits:
        weights, adapters = bases.head_weights(self.base), self._adapters(adapter_ids)
        options = {"softcap": self.softcap, "vocab_size": self.vocabulary.size}
        return functional.head_logits(inputs, weights, self.base.dtype, adapters, self.dropout, **options)

    def attend(self, query: Array, *, adapter_ids: ArrayLike | None = None) -> Array:
        """The logits as an array, for a model that was written for `nnx.Embed.attend`."""
        return self(query, adapter_ids=adapter_ids).materialize().astype(bases.result_dtype(self.base, query))
