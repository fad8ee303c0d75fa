"""NNX layers that add one adapter, or a stack of them, to a base layer."""

import functools
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jlogp._base.shapes import first_offender
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.lazy import LazyLogits
from jlogp.lora import bases, functional, tables
from jlogp.lora.factors import WeightAxes, check_dropout, dropout_key, init_factors, make_settings
from jlogp.lora.projection import Projection
from jlogp.lora.sharding import parameter_like
from jlogp.lora.vocabulary import Vocabulary
from jlogp.lora.weights import Wrapper, weight_of

SETTINGS = "lora_settings"


class LoRAState(nnx.Variable):
    """A stack's ranks and alphas, or a view's ids. They are run-time values, so changing them recompiles nothing."""


class Options(TypedDict, total=False):
    """The keyword arguments that all three layers take. `LoRADense` explains them."""

    alpha: float | Sequence[float] | None
    use_rslora: bool | Sequence[bool]
    num_adapters: int | None
    dropout: float
    param_dtype: DTypeLike
    rngs: nnx.Rngs | None


class LoRALayer(Wrapper):
    """What the three layers share: a base layer, the two factors, their settings and the choice of adapter.

    Trainers expect one adapter to add no variables but `LoRAParam`s. Its rank and alpha are therefore metadata of
    `lora_b`, and go wherever that variable goes: into views, and through `nnx.split`.
    """

    is_head = False
    has_new_base = False  # Whether the adapter's file replaced base weights, anywhere in the model.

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
        rngs = rngs_or_default(rngs)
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
        self.dropout: nnx.Dropout | None = self._new_dropout(dropout, rngs) if has_dropout else nnx.data(None)

    @property
    def axes(self) -> WeightAxes:
        """The roles of the weight's axes. They are not stored, since a scanned axis is gone inside the scan."""
        return bases.axes_of(self.base, is_head=self.is_head)

    def get_settings(self) -> Any:
        """Returns `(rank, alpha, use_rslora)` as an array `[3]`, or `[n, 3]` for a stack, after any scanned axes."""
        if self.settings is not None:
            return self.settings.get_value()
        # If the user has replaced `lora_b` by a variable of their own, it has no metadata.
        settings = self.lora_b.get_metadata(SETTINGS, self.last_settings)
        return np.broadcast_to(np.array(settings, np.float32), (*self._scanned_shape(), 3))

    def set_settings(self, settings: np.ndarray) -> None:
        if self.settings is not None:
            self.settings.set_value(jnp.asarray(settings))
        else:
            self.last_settings: tuple[float, ...] = tuple(settings.reshape(-1, 3)[0].tolist())
            self.lora_b.set_metadata(SETTINGS, self.last_settings)

    def set_view(self, adapter_ids: ArrayLike | None = None) -> None:
        """Chooses the adapters for calls that name none. `with_adapters` and `nnx.view` call this on a copy."""
        if adapter_ids is not None:
            self.adapter_ids = self._state(self._checked_ids(adapter_ids))

    def as_parameters(self, a: ArrayLike, b: ArrayLike) -> tuple[nnx.Variable, nnx.Variable]:
        """Makes `nnx.LoRAParam`s of both factors, with each axis sharded like the same axis of the base's weight."""
        weight, stack = weight_of(self.base), (None,) * bool(self.num_adapters)
        return (
            parameter_like(weight, a, lambda spec: self.axes.of_factors(spec, stack, None)[0], nnx.LoRAParam),
            parameter_like(weight, b, lambda spec: self.axes.of_factors(spec, stack, None)[1], nnx.LoRAParam),
        )

    def adapter(self, slot: int | None, path: str) -> tuple[Array, Array, Array]:
        """Returns `a`, `b` and the settings of one adapter. `path` names this layer in errors."""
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
            ids = self._checked_ids(adapter_ids)
        return functional.Adapters(self.lora_a[...], self.lora_b[...], settings, ids)

    def _checked_ids(self, adapter_ids: ArrayLike | None) -> Any:
        ids = functional.checked_ids(adapter_ids, self.num_adapters)
        if ids is None or not self.has_new_base:
            return ids
        if first_offender(lambda ids: ids < 0, ids) is not None:
            raise ValueError(
                "This adapter's file also replaced base weights, so switching it off would not give the base model. "
                "Use a copy of the model from before load_peft: reference = nnx.clone(model)."
            )
        return jnp.abs(ids)  # A traced negative id cannot raise, so it becomes one past the adapter, which gives NaN.

    def _scanned_shape(self) -> tuple[int, ...]:
        return weight_of(self.base).shape[: self.axes.scanned]

    def _state(self, value: Array) -> LoRAState:
        return LoRAState(jnp.broadcast_to(value, self._scanned_shape() + value.shape))

    def _new_dropout(self, rate: float, rngs: nnx.Rngs) -> nnx.Dropout:
        if "dropout" not in rngs and "default" not in rngs:
            return nnx.Dropout(rate)
        dropout = nnx.Dropout(rate, rngs=rngs)
        if self._scanned_shape():
            dropout.rngs = nnx.RngStream(jax.random.split(rngs["dropout"](), self._scanned_shape()), tag="dropout")
        return dropout

    def _active_dropout(self) -> functional.Dropout:
        if self.dropout is None or self.dropout.deterministic:
            return None
        if self.dropout.rngs is not None:
            return self.dropout
        return functools.partial(self.dropout, rngs=dropout_key(self.lora_a[...], self.lora_b[...]))


def rngs_or_default(rngs: nnx.Rngs | None) -> nnx.Rngs:
    """The default has no stream for dropout, so that the layers hold no random state."""
    return nnx.Rngs(params=0) if rngs is None else rngs


class LoRADense(LoRALayer):
    """A dense layer with an adapter or a stack of them: `base(x) + scale * dropout(x) @ a @ b`.

    A new layer computes exactly what its base does. The base is called, so it may be quantised or have a `__call__` of
    its own. Attributes such as `in_features` are read from it. Reading `.kernel` or `.w` raises, because code that
    multiplies by the weight itself would skip the adapter.

    Args:
        base: An `nnx.Linear`, `nnx.LinearGeneral` or `nnx.Einsum`, or a module like Gemma's, which has an `einsum_str`
            and a weight `w`.
        rank: An integer for one adapter, or one for each adapter of a stack.
        is_head: Whether the output is logits. The update is then computed so that `jlogp.defer` can fuse it, and
            `base` may also be an embedding that serves as a tied head.

    Keyword Args:
        alpha (float | Sequence[float]): The update is scaled by `alpha / rank`. It defaults to the rank.
        use_rslora (bool | Sequence[bool]): Whether to scale by `alpha / sqrt(rank)` instead. The default is False.
        num_adapters (int): Makes a stack of this many adapters, as a sequence for `rank`, `alpha` or `use_rslora` does.
        dropout (float): The dropout rate on the adapter's input, 0 by default. `model.eval()` turns it off.
        param_dtype (DTypeLike): The dtype of the factors, float32 by default. The output has the base's dtype.
        rngs (nnx.Rngs): The `params` stream gives the first values. If there is a `dropout` or default stream, the
            layer keeps random state and draws a new mask at every call. If not, it keeps no state, and draws a new mask
            whenever the factors change. The default is `nnx.Rngs(params=0)`.

    Attributes:
        base (nnx.Module): The layer without its adapter.
        lora_a (nnx.LoRAParam): `[*in, r]`, or `[n, *in, r]` for a stack, where `r` is the highest rank.
        lora_b (nnx.LoRAParam): `[r, *out]`, or `[n, r, *out]` for a stack. It starts at zero.

    Raises:
        TypeError: If `base` is another kind of layer.
        ValueError: If the weight has a batch axis, as experts do, if an option is out of range, or if the sequences
            differ in length.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> layer = lora.LoRADense(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), rank=2, alpha=4)
        >>> layer.lora_a.shape, layer.lora_b.shape, layer(jnp.ones((3, 4))).shape
        ((4, 2), (2, 6), (3, 6))
    """

    def __init__(
        self, base: nnx.Module, rank: int | Sequence[int], *, is_head: bool = False, **options: Unpack[Options]
    ):
        self.is_head = is_head
        base = tables.head_of(base) if is_head else base
        bases.projection_of(base)  # This raises unless the base is a dense layer or a table.
        if tables.is_table(base) and not is_head:
            raise TypeError(f"LoRADense wraps a dense layer, not {type(base).__name__}. Use LoRAEmbed, or is_head.")
        if isinstance(base, bases.MergedHead):
            raise TypeError("This head returns LazyLogits: wrap it in LoRAHead.")
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *args: Any, adapter_ids: ArrayLike | None = None, **kwargs: Any) -> Array:
        """Returns the base's output plus the update.

        Args:
            inputs: What the base takes: `[..., in]` for an `nnx.Linear`.
            *args: Passed to the base.
            adapter_ids: The adapter to use: a scalar, `[B]` for each sequence or `[B, T]` for each token, with -1 for
                none. A stack needs them, unless it is part of a view from `with_adapters`.
            **kwargs: Passed to the base.

        Raises:
            ValueError: If a stack has no ids, their shape does not fit, or one is past the stack. Under `jit`, an id
                past the stack gives NaN instead.
        """
        with jax.named_scope("LoRADense"):
            y = bases.call(self.base, inputs, *args, **kwargs)
            x = dropout(inputs) if (dropout := self._active_dropout()) else inputs
            projection, precision = self._projection(inputs, *args, **kwargs), getattr(self.base, "precision", None)
            return functional.add_to_projection(y, x, self._adapters(adapter_ids), projection, precision, self.is_head)

    attend = __call__  # A model that was written for a tied table calls this.

    def _projection(self, inputs: Array, /, *args: Any, einsum_str: str | None = None, **_: Any) -> Projection:
        """An `nnx.Einsum` may be given another equation at each call, which the adapter then has to follow."""
        own = bases.projection_of(self.base, inputs.ndim)
        if not (isinstance(self.base, nnx.Einsum) and (equation := args[0] if args else einsum_str)):
            return own
        if (given := Projection.from_einsum(equation)).axes != own.axes:
            raise ValueError(f"{equation!r} contracts other kernel axes than {self.base.einsum_str!r} and its adapter.")
        return given


class LoRAEmbed(LoRALayer, tables.TableWrapper):
    """An embedding with an adapter or a stack of them: `base(tokens) + scale * a[tokens] @ b`.

    It follows PEFT in three ways. If the base's own call scales its rows, the update is scaled too. There is no
    dropout, whatever the rate. A head that is tied to the table, through `attend` or `decode`, does not get the update.

    Args:
        base: An `nnx.Embed`, or an embedder like Tunix's, which has `encode` and a table `input_embedding`.
        rank: An integer for one adapter, or one for each adapter of a stack.
        vocab_size: The number of tokens if the table has padding rows, or the `jlogp.VocabLayout` of its rows.
        vocab_axis: The mesh axis that splits the rows. It is needed with Auto axes and inside `shard_map`.
        vocab_grad: `"whole"` or `"jax"`, as for `jlogp.token_logprobs`. It is needed only to differentiate through
            `vocab_axis` under `pmap` or `check_vma=False`.
        **options: `alpha`, `use_rslora`, `num_adapters`, `param_dtype` and `rngs`, as for `LoRADense`.

    Attributes:
        base (nnx.Module): The embedding without its adapter.
        lora_a (nnx.LoRAParam): `[V, r]`, or `[n, V, r]` for a stack. It starts at zero.
        lora_b (nnx.LoRAParam): `[r, D]`, or `[n, r, D]` for a stack.

    Raises:
        TypeError: If `base` is not an embedding, if its table is quantised, or if its own call does more than scale
            each row. That call is tried once, on made-up rows.
        ValueError: If `vocab_size` does not fit the table, or an option is out of range.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> embed = lora.LoRAEmbed(nnx.Embed(6, 4, rngs=nnx.Rngs(0)), rank=2)
        >>> embed(jnp.array([[0, 5, 2]])).shape
        (1, 3, 4)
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
        token_count(self.vocabulary.size, weight_of(base).shape[-2])  # This raises if the size does not fit the table.
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *args: Any, adapter_ids: ArrayLike | None = None, **kwargs: Any) -> Array:
        """Returns the tokens' rows with their updates, `[..., D]`.

        Args:
            inputs: Integer token ids `[...]`.
            *args: Passed to the base.
            adapter_ids: As for `LoRADense`.
            **kwargs: Passed to the base, such as `out_sharding`.

        Raises:
            ValueError: If the ids are bad, or a token is outside the vocabulary. Under `jit`, that token gives NaN.
        """
        with jax.named_scope("LoRAEmbed"):
            y, row_scale = tables.look_up(self.base, self.vocabulary, inputs, *args, **kwargs)
            return functional.add_to_embedding(y, inputs, self._adapters(adapter_ids), self.vocabulary, row_scale)


class LoRAHead(LoRALayer):
    """An output head with an adapter or a stack of them, which returns `jlogp.LazyLogits`.

    The update stays lazy too, so neither the logits nor `a @ b` is ever held whole. A plain base's weight is read, as
    by `jlogp.lazy_logits(kernel=...)`. A base with a call or a `dot_general` of its own is used as a `head_fn`.

    Args:
        base: An `nnx.Linear`, or an `nnx.Embed` for a tied head. Given a `LoRAEmbed`, the head uses its table and its
            `vocab_size`, but not its adapter.
        rank: An integer for one adapter, or one for each adapter of a stack.
        softcap: If given, the logits are `softcap * tanh(z / softcap)`, where `z` includes the update.
        vocab_size: The number of tokens if the head has padding columns, or the `jlogp.VocabLayout` of its columns.
        **options: `alpha`, `use_rslora`, `num_adapters`, `dropout`, `param_dtype` and `rngs`, as for `LoRADense`.

    Attributes:
        base (nnx.Module): The head without its adapter.
        lora_a (nnx.LoRAParam): `[D, r]`, or `[n, D, r]` for a stack.
        lora_b (nnx.LoRAParam): `[r, V]`, or `[n, r, V]` for a stack. It starts at zero.

    Raises:
        TypeError: If `base` is another kind of layer. Use `LoRADense` with `is_head=True` for those.
        ValueError: If an option is out of range.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> from flax import nnx
        >>> from jlogp import lora
        >>> head = lora.LoRAHead(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), rank=2)
        >>> logits = head(jnp.ones((3, 4)))
        >>> isinstance(logits, jlogp.LazyLogits), logits.shape
        (True, (3, 6))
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
        if not isinstance(base, bases.Head):
            raise TypeError(
                f"LoRAHead wraps an nnx.Linear or nnx.Embed, not {type(base).__name__}. Use "
                "LoRADense(base, rank, is_head=True), and jlogp.defer for lazy logits."
            )
        self.softcap = base.softcap if softcap is None and isinstance(base, bases.MergedHead) else softcap
        super().__init__(base, rank, **options)

    def __call__(self, inputs: Array, *, adapter_ids: ArrayLike | None = None) -> LazyLogits:
        """Returns the lazy logits `[..., V]`.

        Args:
            inputs: The hidden states `[..., D]`.
            adapter_ids: As for `LoRADense`.
        """
        with jax.named_scope("LoRAHead"):
            weights, adapters = bases.head_weights(self.base), self._adapters(adapter_ids)
            options = {"softcap": self.softcap, "vocab_size": self.vocabulary.size}
            return functional.head_logits(inputs, weights, self.base.dtype, adapters, self._active_dropout(), **options)

    def attend(self, query: Array, *, adapter_ids: ArrayLike | None = None) -> Array:
        """Returns the logits of `query [..., D]` as an array, for a model that was written for `nnx.Embed.attend`."""
        return self(query, adapter_ids=adapter_ids).materialize().astype(bases.result_dtype(self.base, query))
