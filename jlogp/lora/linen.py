"""`LoRADense`, `LoRAEmbed` and `LoRAHead` for Flax Linen.

They compute what the NNX layers of the same names do. Each holds `lora_a` and `lora_b` in the `"params"` collection.
Dropout draws on the `"dropout"` stream, unless a call is given `deterministic=True`.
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
from jlogp.lora.projection import Projection, has_default_product, inherits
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
        """Declares the factors for the base's parameter `name`, and partitions them like that parameter."""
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

    def _check_base(self, base: Any, *kinds: type) -> None:
        if not isinstance(base, kinds):
            wanted = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
            raise TypeError(f"{type(self).__name__} wraps an {wanted}, not {type(base).__name__}.")


class LoRADense(_LoRALayer):
    """A Linen dense layer with an adapter or a stack of them: `base(x) + scale * dropout(x) @ a @ b`.

    A call takes the base's arguments, and the keywords `adapter_ids` and `deterministic`. Its result has the shape and
    dtype of the base's. The parameters are `lora_a [*in, r]` and `lora_b [r, *out]`, after a stack's axis.

    Attributes:
        base (nn.Module): An `nn.Dense`, an `nn.Einsum`, or an `nn.DenseGeneral` without `batch_dims`.
        rank (int | Sequence[int]): An integer for one adapter, or one for each adapter of a stack.
        alpha (float | Sequence[float]): The update is scaled by `alpha / rank`. It defaults to the rank.
        use_rslora (bool | Sequence[bool]): Whether to scale by `alpha / sqrt(rank)` instead.
        num_adapters (int): Makes a stack of this many adapters.
        dropout (float): The dropout rate on the adapter's input.
        param_dtype (DTypeLike): The dtype of the factors.

    Raises:
        TypeError: At a call, if `base` is another kind of layer.
        ValueError: At a call, if a field is out of range, or `adapter_ids` does not fit the stack or the input.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> from jlogp.lora import linen
        >>> layer = linen.LoRADense(nn.Dense(6), rank=2)
        >>> params = layer.init(jax.random.key(0), jnp.ones((3, 4)))["params"]
        >>> params["lora_a"].shape, params["lora_b"].shape
        ((4, 2), (2, 6))
    """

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
    """A Linen embedding with an adapter or a stack of them: `base(tokens) + scale * a[tokens] @ b`.

    A call takes token ids `[...]` and `adapter_ids`, and returns `[..., D]`. The parameters are `lora_a [V, r]` and
    `lora_b [r, D]`. It also has the fields of `LoRADense`. As in PEFT there is no dropout, whatever the rate.

    Attributes:
        base (nn.Embed): The embedding without its adapter.
        vocab_size: The number of tokens if the table has padding rows, or the `jlogp.VocabLayout` of its rows.
        vocab_axis: The mesh axis that splits the rows. It is needed with Auto axes and inside `shard_map`.
        vocab_grad: `"whole"` or `"jax"`, as for `jlogp.token_logprobs`.

    Raises:
        TypeError: At a call, if `base` is not an `nn.Embed`, or has a `__call__` of its own.
        ValueError: At a call, if a field, a token or an adapter id is out of range.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> from jlogp.lora import linen
        >>> embed = linen.LoRAEmbed(nn.Embed(6, 4), rank=2)
        >>> rows, variables = embed.init_with_output(jax.random.key(0), jnp.array([[0, 5, 2]]))
        >>> rows.shape
        (1, 3, 4)
    """

    vocab_size: int | VocabLayout | None = None
    vocab_axis: str | tuple[str, ...] | None = None
    vocab_grad: str | None = None

    @nn.compact
    def __call__(self, inputs: Array, *, adapter_ids: ArrayLike | None = None, deterministic: bool = False) -> Array:
        self._check_base(self.base, nn.Embed)
        if not inherits(self.base, "__call__", [nn.Embed]):
            raise TypeError(f"LoRAEmbed reads the table, and would skip {type(self.base).__name__}'s own __call__.")
        vocabulary = Vocabulary(self.vocab_size, self.vocab_axis, self.vocab_grad)
        rows = vocabulary.lookup(self.base.embedding, inputs)
        (y,) = self.base.promote_dtype(rows, dtype=self.base.dtype, inexact=False)
        adapters = self._adapters(self.base, "embedding", KERNEL, adapter_ids)
        return functional.add_to_embedding(y, inputs, adapters, vocabulary)

    def attend(self, query: Array) -> Array:
        """Returns the logits of the tied head. As in PEFT, they do not include the embedding's adapter."""
        return self.base.attend(query)


class LoRAHead(_LoRALayer):
    """A Linen output head with an adapter or a stack of them, which returns `jlogp.LazyLogits`.

    A call takes hidden states `[..., D]`, `adapter_ids` and `deterministic`, and returns lazy logits `[..., V]`. The
    parameters are `lora_a [D, r]` and `lora_b [r, V]`. It also has the fields of `LoRADense`.

    Attributes:
        base (nn.Module): An `nn.Dense`, or for a tied head an `nn.Embed` or a `LoRAEmbed`, whose adapter is not used.
        softcap: If given, the logits are `softcap * tanh(z / softcap)`, where `z` includes the update.
        vocab_size: The number of tokens if the head has padding columns, or the `jlogp.VocabLayout` of its columns.

    Raises:
        TypeError: At a call, if `base` is another kind of layer.
        ValueError: At a call, if a field is out of range, or `adapter_ids` does not fit the stack or the input.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> from jlogp.lora import linen
        >>> head = linen.LoRAHead(nn.Dense(6), rank=2)
        >>> logits, variables = head.init_with_output(jax.random.key(0), jnp.ones((3, 4)))
        >>> logits.shape
        (3, 6)
    """

    softcap: float | None = None
    vocab_size: int | VocabLayout | None = None

    @nn.compact
    def __call__(
        self, inputs: Array, *, adapter_ids: ArrayLike | None = None, deterministic: bool = False
    ) -> LazyLogits:
        base, vocab_size = self.base, self.vocab_size
        if isinstance(base, LoRAEmbed):
            base, vocab_size = base.base, base.vocab_size if vocab_size is None else vocab_size
        self._check_base(base, nn.Dense, nn.Embed)
        if isinstance(base, nn.Embed):
            weights, name, axes, method = {"embedding": base.embedding}, "embedding", TIED_TABLE, "attend"
        else:
            if self.is_initializing():
                base(jnp.zeros((0, inputs.shape[-1]), inputs.dtype))  # A Dense makes its parameters when it is called.
            weights, name, axes, method = dict(nn.unbox(base.variables["params"])), "kernel", KERNEL, "__call__"
        if not (inherits(base, method, [nn.Dense, nn.Embed]) and has_default_product(base)):
            weights = {"head_fn": getattr(base, method)}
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
