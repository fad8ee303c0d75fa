"""Where each token's column lies in a vocabulary that is padded and split into shards."""

import dataclasses
import functools
import math
import operator

import numpy as np
from numpy.typing import NDArray

PADDING_MULTIPLE = 64


@dataclasses.dataclass(frozen=True)
class VocabLayout:
    """vLLM's layout: each shard holds its part of the base tokens, then its part of the added ones, each padded.

    The base tokens are padded at their end to a multiple of 64 and of `num_shards`, and split evenly. The added
    tokens, whose ids follow the base ones, are padded to fill the rest of `padded_size` and split likewise. Where a
    given `padded_size` has no room for that, each kind is padded to a multiple of `num_shards` alone, and the spare
    columns end each shard.

    Args:
        base_size: Tokens of the base model.
        added_size: Tokens added to it.
        num_shards: Devices that share the vocabulary.
        padded_size: Columns on all shards together. By default the added tokens are padded as the base ones are.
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
            padded = _round_up(self.base_size, self._multiple) + _round_up(self.added_size, self._multiple)
            object.__setattr__(self, "padded_size", padded)
        least = _round_up(self.base_size, self.num_shards) + _round_up(self.added_size, self.num_shards)
        if self.columns % self.num_shards or self.columns < least:
            raise ValueError(
                f"padded_size must be a multiple of num_shards ({self.num_shards}) and at least {least} to hold "
                f"{self.base_size} base and {self.added_size} added tokens, but is {self.padded_size}"
            )

    @property
    def size(self) -> int:
        """How many tokens there are."""
        return self.base_size + self.added_size

    @property
    def columns(self) -> int:
        assert self.padded_size is not None
        return operator.index(self.padded_size)

    @functools.cached_property
    def token_ids(self) -> NDArray[np.int32]:
        """`[padded_size]`: the token in each column, shard after shard; -1 for padding."""
        base = _round_up(self.base_size, self._multiple)
        added = self.columns - base
        if added < self.added_size:
            base, added = _round_up(self.base_size, self.num_shards), _round_up(self.added_size, self.num_shards)
        parts = (0, self.base_size, base), (self.base_size, self.size, added), (0, 0, self.columns - base - added)
        ids = (np.pad(np.arange(start, stop), (0, n - stop + start), constant_values=-1) for start, stop, n in parts)
        return _frozen(np.hstack([part.reshape(self.num_shards, -1) for part in ids]).ravel())

    @functools.cached_property
    def sharded_to_full(self) -> NDArray[np.int32]:
        """`[padded_size]`: `gathered[..., sharded_to_full]` is in token order, with the padding last."""
        return _frozen(np.argsort(np.where(self.token_ids < 0, self.size, self.token_ids), kind="stable"))

    @property
    def _multiple(self) -> int:
        return math.lcm(PADDING_MULTIPLE, self.num_shards)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _frozen(array: NDArray) -> NDArray[np.int32]:
    array = array.astype(np.int32)
    array.flags.writeable = False
    return array


def token_count(vocab_size: int | VocabLayout | None, columns: int) -> int:
    """How many of `columns` are tokens."""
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
