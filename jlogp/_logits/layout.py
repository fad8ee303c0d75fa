"""Say which token each column holds, in a vocabulary that is padded and split into shards."""

import dataclasses
import functools
import math
import operator

import numpy as np
from jax import Array
from numpy.typing import NDArray

from jlogp._base.shapes import round_up

PADDING_MULTIPLE = 64


@dataclasses.dataclass(frozen=True)
class VocabLayout:
    """The column order of a head whose shards are padded as vLLM pads them.

    Each shard holds its share of the base tokens, padding, its share of the added tokens, and more padding, so a
    column's index is not its token's id. Pass the layout as `vocab_size`. Labels and returned ids are then token ids,
    and padding gets no probability. If your head is padded only at its end, pass a plain integer instead.

    The base tokens are padded at their end to a multiple of 64 and of `num_shards`, and split evenly. The added tokens
    are padded to fill the rest of `padded_size`, and split likewise. If a given `padded_size` has no room for that,
    each kind is padded only to a multiple of `num_shards`, and the spare columns come last in each shard.

    Args:
        base_size: The number of tokens of the base model.
        added_size: The number of tokens that were added to it. Their ids follow those of the base tokens.
        num_shards: The number of devices that share the vocabulary.
        padded_size: The number of columns on all shards together. By default the added tokens are padded as the base
            tokens are.

    Raises:
        ValueError: If a size is too small, or `padded_size` is not a multiple of `num_shards`.

    Examples:
        >>> import jlogp
        >>> layout = jlogp.VocabLayout(4, 2, num_shards=2, padded_size=8)
        >>> layout.token_ids.tolist()
        [0, 1, 4, -1, 2, 3, 5, -1]
        >>> layout.sharded_to_full.tolist()
        [0, 1, 4, 5, 2, 6, 3, 7]
    """

    base_size: int
    added_size: int = 0
    _: dataclasses.KW_ONLY
    num_shards: int
    padded_size: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("base_size", 1), ("added_size", 0), ("num_shards", 1)):
            if operator.index(getattr(self, name)) < least:
                raise ValueError(f"{name} must be at least {least}, but is {getattr(self, name)}")
        if self.padded_size is None:
            padded = round_up(self.base_size, self._multiple) + round_up(self.added_size, self._multiple)
            object.__setattr__(self, "padded_size", padded)
        least = round_up(self.base_size, self.num_shards) + round_up(self.added_size, self.num_shards)
        if self.columns % self.num_shards or self.columns < least:
            raise ValueError(
                f"padded_size must be a multiple of num_shards ({self.num_shards}) and at least {least} to hold "
                f"{self.base_size} base and {self.added_size} added tokens, but is {self.padded_size}"
            )

    @property
    def size(self) -> int:
        """The number of real tokens, base and added."""
        return self.base_size + self.added_size

    @property
    def columns(self) -> int:
        """The number of columns on all shards together, padding included."""
        assert self.padded_size is not None
        return operator.index(self.padded_size)

    @functools.cached_property
    def token_ids(self) -> NDArray[np.int32]:
        """The token id in each column, `[padded_size]`, shard after shard. Padding has -1."""
        base = round_up(self.base_size, self._multiple)
        added = self.columns - base
        if added < self.added_size:
            base, added = round_up(self.base_size, self.num_shards), round_up(self.added_size, self.num_shards)
        parts = (0, self.base_size, base), (self.base_size, self.size, added), (0, 0, self.columns - base - added)
        ids = (np.pad(np.arange(start, stop), (0, n - stop + start), constant_values=-1) for start, stop, n in parts)
        return _frozen(np.hstack([part.reshape(self.num_shards, -1) for part in ids]).ravel())

    @functools.cached_property
    def sharded_to_full(self) -> NDArray[np.int32]:
        """The column of each token, `[padded_size]`, followed by the padding columns."""
        return _frozen(np.argsort(np.where(self.token_ids < 0, self.size, self.token_ids), kind="stable"))

    @property
    def _multiple(self) -> int:
        return math.lcm(PADDING_MULTIPLE, self.num_shards)


def _frozen(array: NDArray) -> NDArray[np.int32]:
    array = array.astype(np.int32)
    array.flags.writeable = False
    return array


def in_token_order(logits: Array, vocab_size: int | VocabLayout | None) -> Array:
    """Reorders whole rows of logits by token id, and drops their padding columns."""
    if isinstance(vocab_size, VocabLayout):
        return logits[..., vocab_size.sharded_to_full[: vocab_size.size]]
    return logits[..., :vocab_size]


def token_count(vocab_size: int | VocabLayout | None, columns: int) -> int:
    """Returns how many of the `columns` hold tokens, after checking that `vocab_size` fits them."""
    if isinstance(vocab_size, VocabLayout):
        if vocab_size.columns != columns:
            raise ValueError(
                f"vocab_size is {vocab_size}, but the logits have {columns} columns on all shards together"
            )
        return vocab_size.size
    count = columns if vocab_size is None else operator.index(vocab_size)
    if not 1 <= count <= columns:
        raise ValueError(f"vocab_size is {count}, but must be from 1 to the logits' {columns} columns")
    return count
