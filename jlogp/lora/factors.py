"""The ranks, scales and first values of a layer's two factors, `a [*in, r]` and `b [r, *out]`.

A stack pads each adapter with zeros up to its largest rank. The padding needs no mask: the gradient of a column of `a`
is proportional to the matching row of `b` and the other way round, so both stay zero in training.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jlogp._base.axes import vary

T = TypeVar("T")


def make_settings(
    rank: int | Sequence[int],
    alpha: float | Sequence[float] | None = None,
    use_rslora: bool | Sequence[bool] = False,
    num_adapters: int | None = None,
) -> np.ndarray:
    """`(rank, alpha, use_rslora)` as an array `[3]`, or `[n, 3]` for a stack. Alpha defaults to the rank."""
    columns = [np.asarray(value) for value in (rank, rank if alpha is None else alpha, use_rslora)]
    if columns[0].dtype.kind not in "iu" or not columns[0].size or columns[0].min() < 1:
        raise ValueError(f"rank must be a positive integer, or one for each adapter, but is {rank!r}.")
    if columns[1].dtype.kind not in "iuf" or not np.isfinite(columns[1]).all():
        raise ValueError(f"alpha must be a finite number, or one for each adapter, but is {alpha!r}.")
    shapes = {column.shape for column in columns if column.ndim} | ({(num_adapters,)} - {(None,)})
    if len(shapes) > 1 or any(len(shape) > 1 or shape[0] < 1 for shape in shapes):
        raise ValueError(f"{rank=}, {alpha=}, {use_rslora=} and {num_adapters=} must agree on one or more adapters.")
    shape = shapes.pop() if shapes else ()
    return np.stack([np.broadcast_to(column, shape) for column in columns], axis=-1).astype(np.float32)


def check_dropout(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, but is {rate}.")
    return rate


def dropout_key(a: Array, b: Array) -> Array:
    """A random key that is a checksum of the factors, so that every optimiser step brings new masks without any state.

    A sum of integers is exact, so the key is the same on every device and when a layer is recomputed under `remat`.
    """
    bits = (lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32) for x in (a, b))
    checksum, axes = sum(x.sum(dtype=jnp.uint32) for x in bits), jax.sharding.get_abstract_mesh().manual_axes
    return jax.random.fold_in(jax.random.key(0), lax.psum(vary(checksum, axes), axes))


@jax.jit
def scale_of(settings: ArrayLike) -> Array:
    """`alpha / rank`, or `alpha / sqrt(rank)` with rank-stabilised scaling."""
    rank, alpha, use_rslora = jnp.unstack(lax.stop_gradient(jnp.asarray(settings, float)), axis=-1)
    return alpha / jnp.where(use_rslora > 0, jnp.sqrt(rank), rank)


class Adapter(NamedTuple):
    """One adapter of one layer, as NumPy arrays."""

    a: np.ndarray  # [*in, r]
    b: np.ndarray  # [r, *out]
    settings: np.ndarray  # [3]

    @property
    def scale(self) -> float:
        return float(scale_of(self.settings))


def with_rank(adapter: Adapter, kept: np.ndarray) -> Adapter:
    """The adapter with only the ranks at the indices `kept`, and with the alpha that leaves its scale as it was."""
    rank, alpha, use_rslora = adapter.settings
    alpha = alpha * (len(kept) / rank) ** (0.5 if use_rslora else 1)
    return Adapter(adapter.a[..., kept], adapter.b[kept], np.array([len(kept), alpha, use_rslora], np.float32))


@dataclasses.dataclass(frozen=True)
class WeightAxes:
    """What each axis of a base weight is: an input, an output, or one of the `scanned` leading axes of layers."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scanned: int = 0

    def split(self, per_axis: Sequence[T]) -> tuple[tuple[T, ...], tuple[T, ...], tuple[T, ...]]:
        """A weight's shape or partition spec as its scanned, input and output parts."""
        own = per_axis[self.scanned :]
        return tuple(per_axis[: self.scanned]), tuple(own[i] for i in self.inputs), tuple(own[i] for i in self.outputs)

    def of_factors(self, per_axis: Sequence[T], stack: tuple[T, ...], rank: T) -> tuple[tuple[T, ...], ...]:
        """The shapes or partition specs of `a` and `b`, from the weight's."""
        scanned, inputs, outputs = self.split(per_axis)
        return (*scanned, *stack, *inputs, rank), (*scanned, *stack, rank, *outputs)


KERNEL = WeightAxes(inputs=(0,), outputs=(1,))
TIED_TABLE = WeightAxes(inputs=(1,), outputs=(0,))


def init_factors(
    key: Array, shape: Sequence[int], axes: WeightAxes, settings: np.ndarray, dtype: DTypeLike, *, lookup: bool = False
) -> tuple[Array, Array]:
    """First values as in PEFT: `a` is uniform and `b` is zero, but for an embedding `a` is zero and `b` is normal."""
    scanned, inputs, outputs = axes.split(shape)
    ranks = settings[..., 0]
    a_shape, b_shape = axes.of_factors(shape, ranks.shape, int(ranks.max()))
    used = np.arange(a_shape[-1]) < ranks[..., None]  # [*stack, r]
    if lookup:
        used = np.expand_dims(used, (*range(len(scanned)), *range(-len(outputs), 0)))
        return jnp.zeros(a_shape, dtype), jnp.where(used, jax.random.normal(key, b_shape, dtype), 0)
    used = np.expand_dims(used, (*range(len(scanned)), *range(-len(inputs) - 1, -1)))
    bound = math.prod(inputs) ** -0.5
    return jnp.where(used, jax.random.uniform(key, a_shape, dtype, -bound, bound), 0), jnp.zeros(b_shape, dtype)
