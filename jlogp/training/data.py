"""Random-access data, and batches of one shape so that a jitted step compiles once."""

import abc
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


class Dataset(abc.ABC):
    """A base class for random-access data, which adds iteration and shuffled batches.

    Subclass it, and define `__len__` and `__getitem__`. Grain's and PyTorch's loaders accept the same object. An item
    is an array, a list of numbers, a scalar, or dicts and tuples of those.

    Examples:
        >>> from jlogp import training
        >>> class Squares(training.Dataset):
        ...     def __len__(self):
        ...         return 5
        ...     def __getitem__(self, index):
        ...         return {"x": index, "y": index**2}
        >>> [batch["y"].tolist() for batch in Squares().batches(2, shuffle=False)]
        [[0, 1], [4, 9]]
    """

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def batches(self, batch_size: int, *, seed: int = 0, shuffle: bool = True, epochs: int | None = 1) -> Iterator[Any]:
        """Iterates over batches that all have the same shape, so that a jitted step compiles once.

        Args:
            batch_size: The number of items in a batch. Those left over at the end of an epoch are skipped in it.
            seed: The seed of the shuffling.
            shuffle: Whether each epoch takes the items in a new random order.
            epochs: The number of passes over the data, or None to go on for ever.

        Returns:
            An iterator of batches. Each has the structure of an item, with NumPy arrays `[batch_size, ...]` as leaves.

        Raises:
            ValueError: If `batch_size` is not from 1 to `len(self)`, `epochs` is negative, or an item's shapes differ
                from those of the first.
        """
        if not 1 <= batch_size <= len(self):
            raise ValueError(f"batch_size must be from 1 to the dataset's {len(self)} items, not {batch_size}")
        if epochs is not None and epochs < 0:
            raise ValueError(f"epochs must be None or at least 0, not {epochs}")
        rng, count = np.random.default_rng(seed), len(self) // batch_size
        order = rng.permutation if shuffle else np.arange
        shapes = _shapes(_as_arrays(self[0]))
        return (
            _stack({index: _as_arrays(self[index]) for index in indices}, shapes)
            for _ in (itertools.count() if epochs is None else range(epochs))
            for indices in order(len(self))[: count * batch_size].reshape(count, batch_size).tolist()
        )


def _as_arrays(item: Any) -> Any:
    return jax.tree.map(np.asarray, item, is_leaf=lambda node: isinstance(node, list))


def _shapes(item: Any) -> Any:
    return jax.tree.map(np.shape, item)


def _stack(items: dict[int, Any], shapes: Any) -> Any:
    for index, item in items.items():
        if _shapes(item) != shapes:
            raise ValueError(f"item {index} has shapes {_shapes(item)}, but item 0 has {shapes}: pad them to one shape")
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items.values())
