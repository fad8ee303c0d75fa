"""Checks and summaries of a run's numbers, on the host and in float64."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jlogp._base.shapes import check_shape


def r_squared(actual: ArrayLike, predicted: ArrayLike) -> float:
    """`1 - sum((actual - predicted)**2) / sum((actual - mean(actual))**2)`, over all entries.

    A constant `actual` has no variance to explain: that gives 1 if it is predicted exactly, and otherwise NaN.
    """
    y, fit = np.asarray(actual, np.float64), np.asarray(predicted, np.float64)
    check_shape("predicted", fit, y.shape, "that of actual")
    if y.size == 0:
        raise ValueError("actual and predicted are empty")
    unexplained, variance = np.mean((y - fit) ** 2), np.var(y - y.flat[0])  # shifted, so a constant gives exactly 0
    if variance == 0:
        return 1.0 if unexplained == 0 else math.nan
    return float(1 - unexplained / variance)


def shapes_match(a: Any, b: Any) -> bool:
    """True if the shapes are equal, or one is the other with a batch axis in front. Otherwise raises `ValueError`."""
    first, second = _shape(a), _shape(b)
    if first not in (second, second[1:]) and first[1:] != second:
        raise ValueError(f"shapes {first} and {second} differ, and not just by a leading batch axis")
    return True


def _shape(x: Any) -> tuple[int, ...]:
    if not hasattr(x, "shape") and (x := np.asarray(x)).dtype == object:  # NumPy takes a dict for a scalar.
        raise TypeError("shapes_match compares two arrays; for pytrees, use jax.tree.map(shapes_match, a, b)")
    return tuple(x.shape)


def smooth(iterable: Iterable[Any], factor: float) -> Iterator[Any]:
    """A lazy exponential moving average: the first value, then `factor * average + (1 - factor) * value`."""
    if not 0 <= factor <= 1:
        raise ValueError(f"factor is the weight of the past and must be between 0 and 1, not {factor}")
    past = float(factor)
    return itertools.accumulate(map(_widen, iterable), lambda average, value: past * average + (1 - past) * value)


def _widen(value: Any) -> Any:
    """An average kept in bf16 would stop moving."""
    return float(value) if isinstance(value, (float, np.generic)) or not np.ndim(value) else np.asarray(value, float)
