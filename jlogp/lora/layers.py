"""NNX layers that add one adapter, or a stack of them, to a base layer."""

import inspect
import types
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.lazy import LazyLogits
from jlogp.lora import bases, functional
from jlogp.lora.factors import WeightAxes, check_dropout, init_factors, make_settings
from jlogp.lora.plain import check_plain
from jlogp.lora.projection import Projection
from jlogp.lora.sharding import parameter_like
from jlogp.lora.vocabulary import Vocabulary


class LoRAState(nnx.Variable):
    """What an adapter holds besides parameters. These are run-time values, so a change recompiles nothing."""


class Options(TypedDict, total=False):
    """The keyword arguments that all three layers take."""

    alpha: float | Sequence[float] | None
    use_rslora: bool | Sequence[bool]
    num_adapters: int | None
    dropout: float
    param_dtype: DTypeLike
    rngs: nnx.Rngs | None


class LoRALayer(nnx.Module):
    """A base layer and its adapters. Other attributes, such as `in_features`, are read from the base.

    Args:
        rank: An integer for one adapter, or a sequence for a stack.
        alpha: The update is scaled by `alpha / rank`. It defaults to the rank.
        use_rslora: Scale by `alpha / sqrt(rank)` instead.
        num_adapters: Make a stack of this many, which share whatever is not given for each.
        dropout: The rate on the adapter's input. `model.eval()` turns it off.
        rngs: For the first values and for dropout; `nnx.Rngs(0)` if None.
    """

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
        shape, lookup = bases.weight_of(base).shape, isinstance(self, LoRAEmbed)
        factors = init_factors(rngs.params(), shape, self.axes, settings, param_dtype, lookup=lookup)
        self.lora_a, self.lora_b = self.as_parameters(*factors)
        self.settings = self._state(jnp.asarray(settings))
        self.adapter_ids = nnx.data(None if self.num_adapters else self._state(jnp.int32(0)))
        self.dropout = self._dropout(dropout, rngs) if check_dropout(dropout) else nnx.data(None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "base" not in vars(self):
            raise AttributeError(name)
        if name in bases.WEIGHT_NAMES:
            raise AttributeError(
                f"{type(self).__name__} has no .{name}: using it would skip the adapter. Call the layer (a head as a "
                f"LoRAHead), or read .base.{name} for the weight without its adapter."
            )
        value = getattr(self.base, name)
        # A method of the base runs on this layer, so that where it calls `self` it meets the adapter.
        is_method = inspect.ismethod(value) and value.__self__ is self.base
        return types.MethodType(value.__func__, self) if is_method else value

    @property
    def axes(self) -> WeightAxes:
        """Read from the weight as it is now: `nnx.vmap` adds a scanned axis, and inside the scan it is gone."""
        return bases.axes_of(self.base, is_head=isinstance(self, LoRAHead))

    def set_view(self, adapter_ids: ArrayLike | None = None) -> None:
        """Chooses the adapters of calls that name none. `with_adapters` and `nnx.view` call this on a copy."""
        if adapter_ids is not None:
            self.adapter_ids = self._state(functional.checked_ids(adapter_ids, self.num_adapters))

    def as_parameters(self, a: ArrayLike, b: ArrayLike) -> tuple[nnx.Variable, nnx.Variable]:
        """Both factors as `nnx.LoRAParam`s, each axis sharded as the same axis of the base's weight."""
        weight, stack = bases.weight_of(self.base), (None,) * bool(self.num_adapters)
        return (
            parameter_like(weight, a, lambda spec: self.axes.of_factors(spec, stack, None)[0], nnx.LoRAParam),
            parameter_like(weight, b, lambda spec: self.axes.of_factors(spec, stack, None)[1], nnx.LoRAParam),
        )

    def adapter(self, slot: int | None, path: str) -> tuple[Array, Array, Array]:
        """`a`, `b` and the settings of one adapter. `path` names this layer in errors."""
        arrays, count = (self.lora_a[...], self.lora_b[...], self.settings[...]), self.num_adapters or 1
        if self.num_adapters is None and slot in (None, 0):
            return arrays
        if slot is None or not 0 <= slot < count:
            raise ValueError(f"{path} holds {count} adapters: slot must be from 0 to {count - 1}, but is {slot}.")
        return jax.tree.map(lambda array: array[(slice(None),) * self.axes.scanned + (slot,)], arrays)

    def _adapters(self, adapter_ids: ArrayLike | None) -> functional.Adapters:
        settings = self.settings.get_value()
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
        return bases.weight_of(self.base).shape[: self.axes.scanned]

    def _state(self, value: Array) -> LoRAState:
        return LoRAState(jnp.broadcast_to(value, self._scanned_shape() + value.shape))

    def _dropout(self, rate: float, rngs: nnx.Rngs) -> nnx.Dropout:
        dropout = nnx.Dropout(rate, rngs=rngs)
        if self._scanned_shape():
            dropout.rngs = nnx.RngStream(jax.random.split(rngs["dropout"](), self._scanned_shape()), tag="dropout")
        return dropout


class LoRADense(LoRALayer):
    """`base(x) + scale * dropout(x) @ a @ b`, over an `nnx.Linear`, `LinearGeneral` or `Einsum`.

    `lora_a` is `[*in, r]` and `lora_b` is `[r, *out]`, after a stack's axis. See `LoRALayer` for the options.
    """

    def __init__(self, base: nnx.Module, rank: int | Sequence[int], **options: Unpack[Options]):
        bases.projection_of(base)
        if isinstance(base, bases.MergedHead):
            raise TypeError("This head returns LazyLogits: wrap it in LoRAHead.")
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *args: Any, adapter_ids: ArrayLike | None = None, **kwargs: Any) -> Array:
        """`adapter_ids` is one id, one for each sequence or one for each token. Other arguments go to the base."""
        y = self.base(inputs, *args, **kwargs)
        x = self.dropout(inputs) if self.dropout else inputs
        projection = self._projection(inputs, *args, **kwargs)
        precision = getattr(self.base, "precision", None)
        return functional.add_to_projection(y, x, self._adapters(adapter_ids), projection, precision)

    def _projection(self, inputs: Array, /, *args: Any, einsum_str: str | None = None, **_: Any) -> Projection:
        own = bases.projection_of(self.base, inputs.ndim)
        if not (isinstance(self.base, nnx.Einsum) and (equation := args[0] if args else einsum_str)):
            return own
        if (given := Projection.from_einsum(equation)).axes != own.axes:
            raise ValueError(f"{equation!r} contracts other kernel axes than {self.base.einsum_str!r} and its adapter.")
        return given


class LoRAEmbed(LoRALayer):
    """`base(tokens) + scale * a[tokens] @ b`, with `lora_a [V, r]` and `lora_b [r, D]`.

    See `LoRALayer` for `options`.

    Args:
        vocab_size: The number of tokens in a padded table, or the `VocabLayout` of its rows.
        vocab_axis: The mesh axis that splits the rows. With Explicit axes it is read from the table.
        vocab_grad: Which gradient goes through `vocab_axis` under `pmap` or `check_vma=False`: "whole" or "jax".
    """

    def __init__(
        self,
        base: nnx.Embed,
        rank: int | Sequence[int],
        *,
        vocab_size: int | VocabLayout | None = None,
        vocab_axis: str | tuple[str, ...] | None = None,
        vocab_grad: str | None = None,
        **options: Unpack[Options],
    ):
        if not isinstance(base, nnx.Embed):
            raise TypeError(f"LoRAEmbed wraps an nnx.Embed, not {type(base).__name__}.")
        check_plain("LoRAEmbed", base, "__call__", bases.KNOWN)
        inherited = bases.vocabulary_of(base)
        self.vocabulary = Vocabulary(
            inherited.size if vocab_size is None else vocab_size,
            vocab_axis or inherited.axis,
            vocab_grad or inherited.grad,
        )
        token_count(self.vocabulary.size, base.embedding.shape[-2])
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, out_sharding: Any = None, *, adapter_ids: ArrayLike | None = None) -> Array:
        y = bases.embed(self.base, self.vocabulary, inputs, out_sharding)
        return functional.add_to_embedding(y, inputs, self._adapters(adapter_ids), self.vocabulary, self.dropout)

    def attend(self, *args: Any, **kwargs: Any) -> Array:
        """The base's: as in PEFT, an embedding's adapter leaves a tied head alone."""
        return self.base.attend(*args, **kwargs)


class LoRAHead(LoRALayer):
    """The `LazyLogits` of an `nnx.Linear` or a tied `nnx.Embed`, with `lora_a [D, r]` and `lora_b [r, V]`.

    `softcap` and `vocab_size` are those of `lazy_logits`; over a `LoRAEmbed`, the head takes its `vocab_size` and its
    table, without its adapter. See `LoRALayer` for the options.
    """

    def __init__(
        self,
        base: bases.Head | LoRAEmbed,
        rank: int | Sequence[int],
        *,
        softcap: float | None = None,
        vocab_size: int | VocabLayout | None = None,
        **options: Unpack[Options],
    ):
        self.vocabulary = Vocabulary(bases.vocabulary_of(base).size if vocab_size is None else vocab_size)
        base = bases.as_head(base.base if isinstance(base, LoRAEmbed) else base)
        if not isinstance(base, bases.Head):
            raise TypeError(f"LoRAHead wraps an nnx.Linear or nnx.Embed, not {type(base).__name__}.")
        check_plain("LoRAHead", base, "attend" if isinstance(base, nnx.Embed) else "__call__", bases.KNOWN)
        self.softcap = base.softcap if softcap is None and isinstance(base, bases.MergedHead) else softcap
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *, adapter_ids: ArrayLike | None = None) -> LazyLogits:
        weights, adapters = bases.head_weights(self.base), self._adapters(adapter_ids)
        options = {"softcap": self.softcap, "vocab_size": self.vocabulary.size}
        return functional.head_logits(inputs, weights, self.base.dtype, adapters, self.dropout, **options)

    def attend(self, query: Array, *, adapter_ids: ArrayLike | None = None) -> Array:
        """The logits as an array, for a model that was written for `nnx.Embed.attend`."""
        return self(query, adapter_ids=adapter_ids).materialize().astype(bases.result_dtype(self.base, query))
