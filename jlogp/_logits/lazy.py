"""`LazyLogits`: the hidden states and the head, kept apart until a function needs their product."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jlogp._base.axes import Axes, as_spec, automatic, mesh_of
from jlogp._base.scopes import scoped
from jlogp._base.shapes import Shape, as_array, check_shape, floats, where_rows
from jlogp._logits.adapters import LoRAWeights, checked_lora
from jlogp._logits.head_fn import Function, function_head
from jlogp._logits.heads import (
    STATIC,
    Adjusted,
    Given,
    Head,
    Matmul,
    fit_columns,
    innermost,
    map_parts,
    parts,
    with_innermost,
)
from jlogp._logits.layout import VocabLayout, in_token_order, token_count
from jlogp._logits.tokens import explicit_layout, flatten_tokens, spread_tokens, token_index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazyLogits:
    """Logits `[..., V]` that have not been computed. Make them with `defer` or `lazy_logits`.

    Every jlogp function takes them in place of an array, and computes them one tile at a time. They are a pytree, so
    they can be passed into and out of `jit`. They cannot be stacked as a result of `vmap` or `scan`.

    These operations give a `LazyLogits` again: indexing or reshaping the token axes, multiplying or dividing by a
    scalar, and `.astype(float32)`.

    These compute the whole array first, and need the memory for it: `np.asarray`, `jnp.asarray` and the functions that
    call it (such as `jax.nn.softmax`), `+`, `-`, `==`, `!=`, indexing the vocabulary axis, `.argmax`, `.max`, `.min`,
    `.sum` and `.mean`. For any other operation, call `materialize`.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> logits = jlogp.lazy_logits(jnp.ones((2, 5, 8)), kernel=jnp.ones((8, 100)))
        >>> last = logits[:, -1] / 2
        >>> last
        LazyLogits(shape=(2, 100), dtype=float32)
        >>> print(last.materialize()[0, :3])
        [4. 4. 4.]
    """

    head: Head
    vocab_size: int | VocabLayout | None = dataclasses.field(default=None, metadata=STATIC)
    # The mesh axes over which a deferred model splits its vocabulary. They affect speed, and never a result.
    vocab_axes: Axes = dataclasses.field(default=(), metadata=STATIC)

    __array_priority__ = 1000  # This makes `numpy_scalar * logits` call `__rmul__`, and so stay lazy.

    @property
    def shape(self) -> Shape:
        """The shape `[..., V]` of the logits, padding columns included."""
        return self.head.shape

    @property
    def ndim(self) -> int:
        """The number of axes, the vocabulary's included."""
        return len(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of results: float32, or float64 if an input is."""
        return self.head.dtype

    @scoped
    def materialize(self, vocab_size: int | VocabLayout | None = None) -> Array:
        """Computes the whole array of logits.

        Args:
            vocab_size: The number of real tokens, or a `VocabLayout`. It defaults to the one given to `lazy_logits`.

        Returns:
            The logits `[..., V]`. With a `vocab_size` they are in token order, and the padding columns are dropped.

        Raises:
            ValueError: If `vocab_size` does not fit the number of columns.
        """
        return _materialize(as_head("logits", self), self.vocab_size if vocab_size is None else vocab_size)

    def __getitem__(self, index: Any) -> Logits:
        if (own := token_index(index, self.ndim)) is None:
            return self.materialize()[index]
        return self._map_tokens(lambda x: x[own])

    def reshape(self, *shape: Any) -> Logits:
        """Reshapes the logits. They stay lazy if the last axis keeps its size."""
        new = jax.eval_shape(lambda x: x.reshape(*shape), jax.ShapeDtypeStruct(self.shape, self.dtype)).shape
        if new[-1:] != self.shape[-1:]:
            return self.materialize().reshape(*shape)
        return self._map_tokens(lambda x: x.reshape((*new[:-1], *x.shape[self.ndim - 1 :])))

    def astype(self, dtype: DTypeLike) -> Logits:
        """Casts the logits. They stay lazy if `dtype` is the one that they have."""
        return self if jax.dtypes.canonicalize_dtype(dtype) == self.dtype else self.materialize().astype(dtype)

    def __mul__(self, factor: ArrayLike) -> Logits:
        if jnp.shape(factor):
            return self.materialize() * factor
        return dataclasses.replace(self, head=Adjusted(self.head, scale=as_array(factor)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Logits:
        return self.materialize() / divisor if jnp.shape(divisor) else self * (1 / jnp.asarray(divisor, self.dtype))

    def __repr__(self) -> str:
        try:
            return f"LazyLogits(shape={self.shape}, dtype={self.dtype})"
        except (AttributeError, StopIteration, ValueError):  # `jax.tree.map` may have replaced the arrays by anything.
            return f"LazyLogits({self.head})"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Logits]:
        return (self[i] for i in range(len(self)))

    def __jax_array__(self) -> Array:
        return self.materialize()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.materialize(), dtype)

    def _map_tokens(self, fn: Callable[[Array], Array]) -> LazyLogits:
        head = spread_tokens(as_head("logits", self), self.shape[:-1])
        return dataclasses.replace(self, head=map_parts(lambda x, role: fn(x) if role.tokens else x, head))


def _on_array(name: str) -> Callable[..., Array]:
    """Makes a method that computes the whole array, and then calls the array's method of this name."""

    def method(self: LazyLogits, *args: Any, **kwargs: Any) -> Array:
        arrays = (x.materialize() if isinstance(x, LazyLogits) else x for x in args)
        return getattr(self.materialize(), name)(*arrays, **kwargs)

    return method


_OPERATORS = "__add__", "__radd__", "__sub__", "__rsub__", "__neg__", "__eq__", "__ne__"
for _name in (*_OPERATORS, "argmax", "max", "min", "sum", "mean"):
    setattr(LazyLogits, _name, _on_array(_name))


Logits: TypeAlias = Array | LazyLogits


@scoped
def lazy_logits(
    hidden: ArrayLike,
    *,
    kernel: ArrayLike | None = None,
    embedding: ArrayLike | None = None,
    head_fn: Callable[[Array], Array] | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    lora: LoRAWeights | None = None,
    vocab_size: int | VocabLayout | None = None,
) -> LazyLogits:
    """Makes a `LazyLogits` from hidden states and the weights of an output head, without multiplying them.

    The logits are `z = scale * (hidden @ W) + bias + lora`, followed by `softcap * tanh(z / softcap)`. They are
    accumulated in float32, and not rounded to the dtype of the inputs. Give exactly one of `kernel`, `embedding` and
    `head_fn`. If you have a whole model and not its hidden states, use `defer`.

    Args:
        hidden: The final hidden states `[..., D]`, after the model's last norm.
        kernel: The head's matrix `W`, `[D, V]`.
        embedding: The head's matrix as a tied embedding table, `[V, D]`. No transposed copy is made.
        head_fn: Any differentiable function from `[rows, D]` to `[rows, V]`, in place of `hidden @ W`. Gradients reach
            the arrays that it closes over.
        scale: A scalar, or one factor for each column, `[V]`. With it, `W` may be quantised to int8, int4 or fp8.
        bias: One offset for each column, `[V]`.
        softcap: The bound of a soft-cap, as in Gemma. It is a positive Python number, and cannot be traced.
        lora: A low-rank update to `W`, as `LoRAWeights`.
        vocab_size: The number of real tokens if the head has padding columns, or its `VocabLayout`. It becomes the
            default for the option of that name.

    Returns:
        A `LazyLogits` of shape `[..., V]`.

    Raises:
        ValueError: If not exactly one head is given, a shape does not fit, `softcap` is not positive, or `head_fn` both
            mixes rows and cannot be computed a few columns at a time.
        TypeError: If an array is not of floats, a quantised matrix has no `scale`, or `softcap` is traced.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> hidden, table = jnp.ones((2, 8)), jnp.ones((1000, 8))
        >>> logits = jlogp.lazy_logits(hidden, embedding=table, softcap=30.0)
        >>> print(logits.shape, jlogp.token_logprobs(logits, [5, 7]).round(2))
        (2, 1000) [-6.91 -6.91]
    """
    given = [name for name, x in (("kernel", kernel), ("embedding", embedding), ("head_fn", head_fn)) if x is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of kernel, embedding and head_fn; got {' and '.join(given) or 'none'}")
    states = floats("hidden", hidden)
    check_shape("hidden", states, (..., None), "[..., D]")
    if head_fn is not None:
        base = function_head(head_fn, states)
    else:
        base = _matmul(states, given[0], as_array(kernel if embedding is None else embedding), scale is not None)
    factor = None if scale is None else as_array(scale)
    if factor is not None:
        check_shape("scale", factor, (base.columns,) if factor.ndim else (), "a scalar, or one for each column")
    offsets = None if bias is None else floats("bias", bias)
    if offsets is not None:
        check_shape("bias", offsets, (base.columns,), f"one for each column of the logits {base.shape}")
    update = None if lora is None else checked_lora(lora, states.shape[:-1], states.shape[-1], base.columns)
    if update is not None and update.inputs is None and head_fn is not None:
        update = dataclasses.replace(update, inputs=states)
    head = Adjusted(
        base, factor, offsets, update, _checked_softcap(softcap), scales_columns=factor is not None and factor.ndim == 1
    )
    return LazyLogits(head, vocab_size)


def _matmul(hidden: Array, name: str, matrix: Array, has_scale: bool) -> Head:
    is_quantised = matrix.itemsize == 1 and jnp.issubdtype(matrix.dtype, jnp.number)
    if is_quantised and not has_scale:
        raise TypeError(
            f"{name} must be bfloat16, float16, float32 or float64 unless scale= is given, but is {matrix.dtype}"
        )
    if not is_quantised:
        floats(name, matrix)
    width = hidden.shape[-1]
    vocab, other, expected = (-1, "embedding", (width, None)) if name == "kernel" else (-2, "kernel", (None, width))
    swapped = matrix.ndim == 2 and matrix.shape[vocab] == width
    check_shape(name, matrix, expected, f"hidden has shape {hidden.shape}" + (f"; pass it as {other}=" * swapped))
    return Matmul(hidden, matrix, vocab)


def _checked_softcap(softcap: float | None) -> float | None:
    if isinstance(softcap, jax.core.Tracer):
        raise TypeError("softcap must be a Python number, but is traced; close over it or make it a static argument")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, but is {softcap}")
    return None if softcap is None else float(softcap)


def as_head(name: str, logits: Logits | ArrayLike) -> Head:
    """Returns the head of a `LazyLogits`, or wraps an array as one. `name` is the argument's name, for errors."""
    if not isinstance(logits, LazyLogits):
        array = floats(name, logits)
        check_shape(name, array, (..., None), "[..., V]")
        return Given(array)
    if any(x.ndim != role.rank for x, role in parts(logits.head) if not role.tokens):
        raise ValueError(f"{name}: a LazyLogits cannot be stacked; make it after vmap or scan, or use it inside")
    return logits.head


@functools.partial(jax.jit, static_argnums=1)
def _materialize(head: Head, vocab_size: int | VocabLayout | None) -> Array:
    count, shape, dtype = token_count(vocab_size, head.columns), head.shape, head.dtype

    is_token = vocab_size.token_ids >= 0 if isinstance(vocab_size, VocabLayout) else np.arange(shape[-1]) < count

    def compute(head: Head) -> Array:
        flat = flatten_tokens(head, shape[:-1])
        z = flat.prepared(jnp.ones(flat.shape[0], bool), dtype).logits(dtype).astype(dtype)
        spoilt = flat.spoilt_rows(jnp.asarray(is_token))
        z = (z if spoilt is False else where_rows(~spoilt, z, jnp.nan)).reshape(shape)
        return in_token_order(z, vocab_size)

    if isinstance(base := innermost(head), Function):
        head = with_innermost(head, Given(base.logits(dtype)))
    tokens, vocab = explicit_layout(head)
    head = fit_columns(head, shape[-1])
    return automatic(compute, mesh_of(head), as_spec(*tokens, vocab if vocab_size is None else ()), head)
