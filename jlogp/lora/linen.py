"""`LoRADense`, `LoRAEmbed` and `LoRAHead` for Flax Linen.

Each holds `lora_a` and `lora_b` in the "params" collection, beside its base's. The fields are the arguments of the NNX
layers of the same names. Dropout draws on the "dropout" stream unless a call is `deterministic`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import LazyLogits
from jlogp.lora import functional
from jlogp.lora.factors import KERNEL, TIED_TABLE, WeightAxes, check_dropout, init_factors, make_settings
from jlogp.lora.plain import own_step
from jlogp.lora.projection import Projection
from jlogp.lora.vocabulary import Vocabulary

__all__ = ["LoRADense", "LoRAEmbed", "LoRAHead"]


class _LoRALayer(nn.Module):
    base: Any
    rank: int | Sequence[int]
    alpha: float | Sequence[float] | None = None
    use_rslora: bool | Sequence[bool] = False
    num_adapters: int | None = None
    dropout: float = 0.0
    param_dtype: DTypeLike = jnp.float32

    def _adapters(self, base: Any, name: str, axes: WeightAxes, adapter_ids: ArrayLike | None) -> functional.Adapters:
        """The factors for the base's parameter `name`, partitioned as it is."""
        settings = make_settings(self.rank, self.alpha, self.use_rslora, self.num_adapters)
        weight = base.get_variable("params", name)
        boxed = isinstance(weight, nn.Partitioned)

        def init(key: Array, which: int) -> Any:
            shape, lookup = (weight.value if boxed else weight).shape, isinstance(self, LoRAEmbed)
            factor = init_factors(key, shape, axes, settings, self.param_dtype, lookup=lookup)[which]
            if not boxed:
                return factor
            names = axes.of_factors(weight.names, (None,) * (settings.ndim - 1), None)[which]
            return dataclasses.replace(weight, value=factor, names=names)

        if adapter_ids is None and self.is_initializing():
            adapter_ids = -1
        ids = functional.checked_ids(adapter_ids, len(settings) if settings.ndim == 2 else None)
        return functional.Adapters(self.param("lora_a", init, 0), self.param("lora_b", init, 1), settings, ids)

    def _dropout(self, deterministic: bool) -> nn.Dropout | None:
        return nn.Dropout(self.dropout, deterministic=deterministic) if check_dropout(self.dropout) else None

    def _check_base(self, base: Any, method: str, *kinds: type) -> None:
        if not isinstance(base, kinds):
            wanted = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
            raise TypeError(f"{type(self).__name__} wraps an {wanted}, not {type(base).__name__}.")
        if own := own_step(base, method, kinds):
            user = type(self).__name__
            raise TypeError(f"{user} reads its base's weight, and would skip {type(base).__name__}'s own {own}.")


class LoRADense(_LoRALayer):
    """An adapter or a stack over an `nn.Dense`, `nn.DenseGeneral` or `nn.Einsum`."""

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        *args: Any,
        adapter_ids: ArrayLike | None = None,
        deterministic: bool = False,
        **kwargs: Any,
    ) -> Array:
        projection = _projection(self.base, inputs.ndim, args[0] if args else kwargs.get("einsum_str"))
        y = self.base(inputs, *args, **kwargs)
        x = dropout(inputs) if (dropout := self._dropout(deterministic)) else inputs
        adapters = self._adapters(self.base, "kernel", projection.axes, adapter_ids)
        return functional.add_to_projection(y, x, adapters, projection, self.base.precision)


class LoRAEmbed(_LoRALayer):
    """An adapter or a stack over an `nn.Embed`. As in PEFT, it has no dropout, whatever the rate."""

    vocab_size: int | VocabLayout | None = None
    vocab_axis: str | tuple[str, ...] | None = None
    vocab_grad: str | None = None

    @nn.compact
    def __call__(self, inputs: Array, *, adapter_ids: ArrayLike | None = None, deterministic: bool = False) -> Array:
        self._check_base(self.base, "__call__", nn.Embed)
        vocabulary = Vocabulary(self.vocab_size, self.vocab_axis, self.vocab_grad)
        rows = vocabulary.lookup(self.base.embedding, inputs)
        (y,) = self.base.promote_dtype(rows, dtype=self.base.dtype, inexact=False)
        adapters = self._adapters(self.base, "embedding", KERNEL, adapter_ids)
        return functional.add_to_embedding(y, inputs, adapters, vocabulary)

    def attend(self, query: Array) -> Array:
        """The base's: an embedding's adapter leaves a tied head alone."""
        return self.base.attend(query)


class LoRAHead(_LoRALayer):
    """The `LazyLogits` of an `nn.Dense` or a tied `nn.Embed` or `LoRAEmbed`, with an adapter or a stack."""

    softcap: float | None = None
    vocab_size: int | VocabLayout | None = None

    @nn.compact
    def __call__(
        self, inputs: Array, *, adapter_ids: ArrayLike | None = None, deterministic: bool = False
    ) -> LazyLogits:
        base, vocab_size = self.base, self.vocab_size
        if isinstance(base, LoRAEmbed):
            base, vocab_size = base.base, base.vocab_size if vocab_size is None else vocab_size
        self._check_base(base, "attend" if isinstance(base, nn.Embed) else "__call__", nn.Dense, nn.Embed)
        if isinstance(base, nn.Embed):
            weights, name, axes = {"embedding": base.embedding}, "embedding", TIED_TABLE
        else:
            if self.is_initializing():
                base(jnp.zeros((0, inputs.shape[-1]), inputs.dtype))  # a Dense makes its parameters when called
            weights, name, axes = dict(nn.unbox(base.variables["params"])), "kernel", KERNEL
        adapters, dropout = self._adapters(base, name, axes, adapter_ids), self._dropout(deterministic)
        options = {"softcap": self.softcap, "vocab_size": vocab_size}
        return functional.head_logits(inputs, weights, base.dtype, adapters, dropout, **options)


def _projection(base: Any, input_ndim: int, equation: str | None) -> Projection:
    if isinstance(base, nn.Dense):
        return Projection.from_axes((-1,), input_ndim, 1)
    if isinstance(base, nn.DenseGeneral) and not base.batch_dims:
        contracted = (base.axis,) if isinstance(base.axis, int) else base.axis
        return Projection.from_axes(contracted, input_ndim, 1 if isinstance(base.features, int) else len(base.features))
    if isinstance(base, nn.Einsum):
        return Projection.from_einsum(nn.merge_param("einsum_str", base.einsum_str, equation))
    raise TypeError(f"LoRADense wraps an nn.Dense, a DenseGeneral without batch_dims or an Einsum, not {base!r}.")
