"""What a sweep reads, and how it is cut down to a tile."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._sweep.bfloat16 import move
from jlogp._sweep.source import Arrays, Source

Grads = tuple[Arrays, ...]  # One dict for each source.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Everything that a sweep reads. Cut down to a block of rows or a window of columns, it is still a Batch."""

    sources: tuple[Source, ...]
    live: Array  # [N]
    ids: Array | None = None  # [N, K] columns of the first source to pick; negative for none
    given: Any = None  # [N, ...] constants for the statistic
    cotangents: Any = None  # [N, ...] in the backward pass
    predict: Any = None  # A pytree function from the summary to its likely cotangents.

    @property
    def size(self) -> int:
        return self.sources[0].size

    @property
    def dtype(self) -> jnp.dtype:
        return self.sources[0].dtype

    def take_rows(self, index: Array) -> "Batch":
        """The rows at `index`. One past the end gives a row that is not live."""
        rows = [source.rows for source in self.sources], self.ids, self.given, self.cotangents
        source_rows, *others = jax.tree.map(lambda x: move(gather_rows, index, x), rows)
        return Batch(tuple(map(Source.with_rows, self.sources, source_rows)), index < len(self.live), *others)

    def window(self, step: Array | int, width: int) -> tuple["Batch", Array | int]:
        """Window number `step` and its first column. The last overlaps the one before it, so nothing is padded."""
        start = jnp.minimum(step * width, self.size - width) if self.size % width else step * width
        skip = step * width - start
        ids = None if self.ids is None else jnp.where(self.ids >= step * width, self.ids - start, -1)
        sources = tuple(source.window(start, width, skip) for source in self.sources)
        return dataclasses.replace(self, sources=sources, ids=ids), start


def zero_sums(batch: Batch, like: Grads) -> Grads:
    """Accumulators for the gradients of the arrays named in `like`."""
    return tuple(
        {name: jnp.zeros_like(source.arrays[name], source.dtype) for name in names}
        for source, names in zip(batch.sources, like, strict=True)
    )


def gather_rows(index: Array, x: Array) -> Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)
