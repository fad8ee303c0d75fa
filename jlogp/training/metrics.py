"""Checks and summaries of a run's numbers, on the host and in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jlogp._base.shapes import check_shape


def r_squared(actual: ArrayLike, predicted: ArrayLike) -> float:
    """Computes the coefficient of determination over all entries, on the host and in float64.

    Args:
        actual: The true values, of any shape.
        predicted: The predictions, of the same shape.

    Returns:
        `1 - sum((actual - predicted)**2) / sum((actual - mean(actual))**2)`. A constant `actual` has no variance to
        explain, so the result is then 1 if it is predicted exactly, and otherwise NaN.

    Raises:
        ValueError: If the shapes differ, or the arrays are empty.

    Examples:
        >>> from jlogp import training
        >>> training.r_squared([1, 2, 3], [1, 2, 4])
        0.5
    """
    y, fit = np.asarray(actual, np.float64), np.asarray(predicted, np.float64)
    check_shape("predicted", fit, y.shape, "that of actual")
    if y.size == 0:
        raise ValueError("actual and predicted are empty")
    # Subtracting the first value makes the variance of a constant exactly 0.
    unexplained, variance = np.mean((y - fit) ** 2), np.var(y - y.flat[0])
    if variance == 0:
        return 1.0 if unexplained == 0 else math.nan
    return float(1 - unexplained / variance)


def shapes_match(a: Any, b: Any) -> bool:
    """Checks that two arrays have the same shape, apart from a leading batch axis that one of them may have.

    Args:
        a: An array, or anything else with a shape.
        b: The array to compare it with.

    Returns:
        True. It never returns False.

    Raises:
        ValueError: If the shapes differ in any other way. The message shows both.
        TypeError: If an argument is a pytree. For those, use `jax.tree.map(shapes_match, a, b)`.

    Examples:
        >>> import numpy as np
        >>> from jlogp import training
        >>> training.shapes_match(np.zeros((8, 3)), np.zeros(3))
        True
    """
    first, second = _shape(a), _shape(b)
    if first not in (second, second[1:]) and first[1:] != second:
        raise ValueError(f"shapes {first} and {second} differ, and not just by a leading batch axis")
    return True


def _shape(x: Any) -> tuple[int, ...]:
    if not hasattr(x, "shape") and (x := np.asarray(x)).dtype == object:  # NumPy takes a dict for a scalar.
        raise TypeError("shapes_match compares two arrays; for pytrees, use jax.tree.map(shapes_match, a, b)")
    return tuple(x.shape)


def smooth(iterable: Iterable[Any], factor: float) -> Iterator[Any]:
    """Smooths a series, such as a run's losses, with an exponential moving average.

    Args:
        iterable: Numbers, or arrays of one shape. They are read only as the result is.
        factor: The weight of the past, from 0 to 1.

    Returns:
        An iterator that yields the first value, and then `factor * average + (1 - factor) * value` for each of the
        others, in float64.

    Raises:
        ValueError: If `factor` is out of range.

    Examples:
        >>> from jlogp import training
        >>> list(training.smooth([1, 2, 3], 0.5))
        [1.0, 1.5, 2.25]
    """
    if not 0 <= factor <= 1:
        raise ValueError(f"factor is the weight of the past and must be between 0 and 1, not {factor}")
    past = float(factor)
    return itertools.accumulate(map(_widen, iterable), lambda average, value: past * average + (1 - past) * value)


def _widen(value: Any) -> Any:
    """Converts to float64, since an average kept in bfloat16 would stop moving."""
    return float(value) if isinstance(value, (float, np.generic)) or not np.ndim(value) else np.asarray(value, float)
