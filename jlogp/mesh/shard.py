"""One device's slice of the vocabulary, and the merge of its row statistics with the other slices'.

Every collective on values is here or in `unchecked`, outside the sweep's loops and its custom derivative.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp import sweep
from jlogp.axes import Axes
from jlogp.layout import VocabLayout
from jlogp.logits import Logits, map_parts, result_dtype, to_source
from jlogp.mesh import gradients, unchecked
from jlogp.shapes import Shape, per_token, to_int32
from jlogp.sweep import Batch, Job, Source, Summary, moments
from jlogp.sweep.moments import Moments, Statistic
from jlogp.sweep.varying import vary, vary_like, varying_axes
from jlogp.sweep.walk import where_live

T = TypeVar("T")


class Tokens(NamedTuple):
    """Arrays that begin with the tokens' shape, or with a part of it until they are spread."""

    mask: Any
    temperature: Array | None
    labels: Array | None
    inputs: Any

    def spread(self, shape: Shape) -> "Tokens":
        """Broadcast, with a boolean mask that also leaves out negative labels."""
        mask, temperature, labels, inputs = jax.tree.map(lambda x: per_token(x, shape), self)
        live = jnp.ones(shape, bool) if mask is None else mask.astype(bool)
        labels = None if labels is None else to_int32(labels)
        return Tokens(live if labels is None else live & (labels >= 0), temperature, labels, inputs)


def spread(logits: tuple[Logits, ...], tokens: Tokens) -> tuple[tuple[Logits, ...], Tokens]:
    """Give every per-token array the tokens' whole shape."""
    shape = logits[0].shape[:-1]
    parts = (map_parts(lambda x, has_tokens, _: per_token(x, shape) if has_tokens else x, part) for part in logits)
    return tuple(parts), tokens.spread(shape)


@dataclasses.dataclass(frozen=True)
class Task:
    """`fn(shard, (labels, inputs), shared, *settings)` maps flat per-token inputs to flat per-token results."""

    fn: Callable[..., Any]
    settings: tuple[Hashable, ...]
    vocab_size: int | VocabLayout
    vocab_axes: Axes
    implementation: str | None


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


def run_on_shard(task: Task, axes: Axes, logits: tuple[Logits, ...], tokens: Tokens, shared: Any) -> Any:
    """Flatten the tokens, run the task, and give its results their shape back. Ignored tokens get zeros."""
    shape = logits[0].shape[:-1]

    def flatten(x: Array) -> Array:
        return x.reshape(math.prod(shape), *x.shape[len(shape) :])

    logits = tuple(map_parts(lambda x, has_tokens, _: flatten(x) if has_tokens else x, part) for part in logits)
    live, temperature, labels, inputs = jax.tree.map(flatten, tokens)
    live, labels, inputs = replicated((live, labels, inputs), axes)
    inputs = jax.tree.map(lambda x: unchecked.replicated_input(x, axes), inputs)
    dtype = result_dtype([jax.ShapeDtypeStruct((), part.dtype) for part in logits])
    varying = varying_axes((logits, tokens, shared, lax.axis_index(axes) if axes else None))
    summed = functools.partial(gradients.summed, dtype=dtype, varying=varying)
    sources = tuple(to_source(part, dtype, live, summed) for part in logits)
    shard = Shard(Batch(sources, live), axes, task.vocab_size, task.implementation, live)
    rows = {}
    if temperature is not None:
        # As a compile-time constant it would be folded into the soft-cap, and change the last bit.
        rows["temperature"] = lax.optimization_barrier(jnp.where(temperature > 0, temperature.astype(dtype), jnp.nan))
    size = sources[0].size
    padded = shard.token_count < size * (lax.axis_size(axes) if axes else 1)
    columns = {"valid": shard.tokens_of(jnp.arange(size)) >= 0} if padded else {}
    sources = tuple(_prepare(source, rows, columns, varying, axes) for source in sources)
    shard = dataclasses.replace(shard, batch=Batch(sources, vary(live, varying)))

    results = task.fn(shard, (labels, inputs), shared, *task.settings)
    results = where_live(live, results, jax.tree.map(jnp.zeros_like, results))
    return jax.tree.map(lambda x: unchecked.replicated_result(x.reshape((*shape, *x.shape[1:])), axes), results)


def replicated(tree: T, axes: Axes) -> T:
    """Type as replicated what is equal on all shards, such as gathered labels. Else the results would count as one
    for each shard, and their cotangents add up."""

    def first(x: Array) -> Array:
        over = tuple(axis for axis in axes if axis in varying_axes(x))
        return lax.psum(jnp.where(lax.axis_index(over) == 0, x, jnp.zeros_like(x)), over).astype(x.dtype) if over else x

    return jax.tree.map(first, tree)


def _prepare(source: Source, rows: dict, columns: dict, varying: frozenset, axes: Axes) -> Source:
    """Add the options' arrays, and make gradients that are summed over devices add up before they are rounded."""

    def target(name: str, x: Array) -> Array:
        if name.startswith("captured"):  # The head function sums these itself.
            return unchecked.captured_input(x, axes)
        x = vary(x, varying) if name == "logits" else gradients.summed(x, source.dtype, varying)
        return unchecked.replicated_input(x, axes) if name != "logits" and name in source.rows else x

    source = dataclasses.replace(source, rows=source.rows | rows, columns=source.columns | columns)
    targets = {name: target(name, x) for name, x in (source.targets | rows).items()}
    source = source.map(lambda name, x: x if name.startswith("captured") else vary(lax.stop_gradient(x), varying))
    return dataclasses.replace(source, targets=targets)
