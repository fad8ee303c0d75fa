"""One device's slice of the vocabulary, and the merge of its row statistics with the other slices'.

These collectives are outside the sweep's loops and its custom derivative.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp import _sweep as sweep
from jlogp._base.axes import Axes, vary_like
from jlogp._logits.layout import VocabLayout
from jlogp._sweep import Batch, Job, Summary, moments
from jlogp._sweep.moments import Moments, Statistic

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Shard:
    """A task's view of the logits. It speaks in token ids, and `axes` is empty if the vocabulary is whole."""

    batch: Batch
    axes: Axes
    vocab_size: int | VocabLayout
    implementation: str | None
    live: Array  # As `batch.live`, but not marked as varying over `axes`.

    def only(self, rows: Array) -> "Shard":
        """With fewer live rows."""
        batch = dataclasses.replace(self.batch, live=self.batch.live & rows)
        return dataclasses.replace(self, batch=batch, live=self.live & rows)

    @property
    def token_count(self) -> int:
        return self.vocab_size.size if isinstance(self.vocab_size, VocabLayout) else self.vocab_size

    def constant(self) -> "Shard":
        """For sweeps that no gradient goes through."""
        sources = tuple(dataclasses.replace(source, targets={}) for source in self.batch.sources)
        return dataclasses.replace(self, batch=dataclasses.replace(self.batch, sources=sources))

    def predicting(self, predict: Callable[[Summary], Summary]) -> "Shard":
        """With a pytree function that predicts the cotangents of a summary."""
        return dataclasses.replace(self, batch=dataclasses.replace(self.batch, predict=predict))

    def summarize(
        self, statistic: Statistic, ids: Array | None = None, given: Any = None, relative: bool = False
    ) -> Summary:
        """Over the whole vocabulary, picking the tokens `ids`."""
        summary = sweep.sweep(
            Job(statistic, None, self.implementation, relative and not self.axes), self._batch(ids, given)
        )
        picked = None if ids is None else self._guard(ids, summary.picked)
        return Summary(self._merge(statistic, summary.moments), picked, None)

    def choose(
        self, choose: Callable[[Array, Any], Array], count: int, given: Any = None
    ) -> tuple[Moments, Array, Array]:
        """Pick this shard's `count` columns `choose(logits, given)`. Gives its rest, and their logits and tokens."""
        batch = self._batch(jnp.zeros((len(self.live), count), jnp.int32), given)
        (rest,), picked, ids = sweep.sweep(Job(Statistic(), choose, self.implementation), batch)
        assert picked is not None and ids is not None
        return rest, picked, self.tokens_of(ids)

    def merge(self, local: Moments) -> Moments:
        return self._merge(Statistic(), (local,))[0]

    def take(self, ids: Array) -> Array:
        """The logits of `ids`: -inf for a negative one."""
        return self._guard(ids, sweep.take(self._batch(ids, None), self.implementation))

    def _guard(self, ids: Array, local: Any) -> Array:
        """All shards' picks, with NaN for an id past the vocabulary and -inf for a negative one."""
        bad = self.live[:, None] & (ids >= self.token_count)
        return jnp.where(ids < 0, -jnp.inf, self._sum(local) + jnp.where(bad, jnp.nan, 0))

    def _merge(self, statistic: Statistic, local: tuple[Moments, ...]) -> tuple[Moments, ...]:
        """All shards' moments. A row that is not live gets harmless ones, so nothing after this divides by zero."""
        if self.axes:
            rescaled = moments.rescale(statistic, local, lax.pmax([m.peak for m in local], self.axes))
            local = tuple(Moments(m.peak, *self._sum(m[1:])) for m in rescaled)
        live = self.live
        return tuple(Moments(jnp.where(live, m.peak, 0), jnp.where(live, m.total, 1), m.weighted) for m in local)

    def gather(self, x: Array) -> Array:
        """`[N, K]` on each shard to `[N, shards * K]` on all. As a sum, so that the result is typed as replicated."""
        if not self.axes:
            return x
        mine = jnp.arange(lax.axis_size(self.axes))[None, :, None] == lax.axis_index(self.axes)
        return lax.collapse(self._sum(jnp.where(mine, x[:, None], 0)), 1)

    def tokens_of(self, columns: Array) -> Array:
        """The token in each of this shard's columns; negative for padding."""
        columns = columns + self._offset
        if isinstance(self.vocab_size, VocabLayout):
            return jnp.asarray(self.vocab_size.token_ids).at[columns].get(mode="fill", fill_value=-1)
        return jnp.where(columns < self.vocab_size, columns, -1)

    @property
    def _offset(self) -> Array | int:
        return lax.axis_index(self.axes) * self.batch.size if self.axes else 0

    def _sum(self, tree: T) -> T:
        return jax.tree.map(lambda x: lax.psum(x, self.axes), tree) if self.axes else tree

    def _batch(self, ids: Array | None, given: Any) -> Batch:
        if ids is not None:
            real, columns = (ids >= 0) & (ids < self.token_count), ids
            if isinstance(self.vocab_size, VocabLayout):
                columns = jnp.asarray(self.vocab_size.sharded_to_full).at[ids].get(mode="clip")
            columns -= self._offset
            ids = jnp.where(real & (columns >= 0) & (columns < self.batch.size), columns, -1)
        ids, given = vary_like((ids, lax.stop_gradient(given)), self.batch.live)
        return dataclasses.replace(self.batch, ids=ids, given=given)
