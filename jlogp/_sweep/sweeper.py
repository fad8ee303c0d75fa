"""A call on one device: flatten the tokens, and offer the sweeps in terms of token ids."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import vary, varying_axes
from jlogp._base.shapes import is_float, result_dtype, where_rows
from jlogp._logits.heads import Given, Head, Role, map_parts
from jlogp._logits.layout import VocabLayout
from jlogp._logits.tokens import flatten_tokens
from jlogp._sweep import moments
from jlogp._sweep.autodiff import sweep
from jlogp._sweep.batch import Batch, Inputs, Padding, Tokens, has_few_picks
from jlogp._sweep.moments import Moments, Statistic
from jlogp._sweep.spec import Spec, Summary

T = TypeVar("T")
Loss = Callable[[Summary, Tokens], Summary]  # From a summary over the whole vocabulary to its cotangents.


@dataclasses.dataclass(frozen=True)
class Sweeper:
    """What a public function computes its results from. This one holds the whole vocabulary.

    On a mesh, a subclass overrides the last group of methods, which say how the devices' results are put together.
    """

    spec: Spec
    heads: tuple[Head, ...]
    tokens: Tokens

    @classmethod
    def run(cls, spec: Spec, heads: tuple[Head, ...], tokens: Tokens) -> Any:
        """The results of `spec.compute`, with the tokens' shape. Those of ignored tokens are zero."""
        shape = heads[0].shape[:-1]
        results = cls(spec, *flatten_tokens((heads, tokens), shape)).results()
        return jax.tree.map(lambda x: x.reshape((*shape, *x.shape[1:])), results)

    def results(self) -> Any:
        results = self.spec.compute(self, *self.spec.settings)
        return jax.tree.map(lambda x: where_rows(self.tokens.live, x, 0), results)

    @property
    def dtype(self) -> jnp.dtype:
        return result_dtype([jax.ShapeDtypeStruct((), head.dtype) for head in self.heads])

    @property
    def columns(self) -> int:
        return self.heads[0].columns

    def only(self, rows: Array) -> Self:
        """With fewer live rows."""
        return dataclasses.replace(self, tokens=self.tokens._replace(live=self.tokens.live & rows))

    def summarize(
        self, statistic: Statistic, ids: Array | None = None, extras: Any = None, *, constant: bool = False
    ) -> Summary:
        """Sum a statistic over the whole vocabulary, and pick the tokens `ids`. A `constant` has no derivative."""
        local, _ = self._sweep(self.spec.replace(statistic=statistic), ids, extras, constant=constant)
        return self._total(self._rescaled(statistic, local), ids)

    def summarize_for(self, loss: Loss, statistic: Statistic) -> tuple[Summary, Array]:
        """The summary that picks the labels, and zeros whose sum has the derivative of the loss's total."""
        local_loss = functools.partial(type(self)._local_cotangents, self.spec, statistic, loss)
        spec, ids = self.spec.replace(statistic=statistic, loss=local_loss), self.tokens.labels[:, None]
        local, proxy = self._sweep(spec, ids, self.tokens.extras)
        return self._total(self._rescaled(statistic, local), ids), self.sum(proxy)

    def choose(
        self, choose: Callable[[Array, Any], Array], count: int, extras: Any = None
    ) -> tuple[Moments, Array, Array]:
        """Pick `count` of this device's columns by `choose(logits, extras)`.

        Returns the moments of its other columns, and the logits and token ids of the picks.
        """
        unknown = jnp.zeros((len(self.tokens.live), count), jnp.int32)
        ((rest,), picked, columns), _ = self._sweep(
            self.spec.replace(statistic=Statistic(), choose=choose), unknown, extras
        )
        return rest, picked, self._tokens_of(columns)

    def merge(self, local: Moments) -> Moments:
        """The moments of all devices' columns."""
        return self._total(self._rescaled(Statistic(), Summary((local,))), None).moments[0]

    def take(self, ids: Array) -> Array:
        """The final logits of `ids [N, K]`, at the cost of those columns alone where that is less."""
        local, _ = self._sweep(self.spec, ids, None)
        return self._total(Summary((), jnp.where(self._columns_of(ids) >= 0, local.picked, 0)), ids).picked

    def _sweep(self, spec: Spec, ids: Array | None, extras: Any, *, constant: bool = False) -> tuple[Summary, Array]:
        heads, (live, temperature, labels, *_), padding = self.heads, self.tokens, self._padding()
        ids = None if ids is None else self._columns_of(ids)
        if temperature is not None:
            # As a compile-time constant it would be folded into the soft-cap, and change the last bit.
            temperature = lax.optimization_barrier(jnp.where(temperature > 0, temperature.astype(self.dtype), jnp.nan))
        batch = Batch(heads, Tokens(live, temperature, labels, ids, extras), padding, self.dtype)
        if spec.statistic is None and isinstance(heads[0], Given) and batch.ids.size:
            # Ordinary autodiff can go back through this gather, which leaves a head of K columns.
            gathered = Given(jnp.take_along_axis(heads[0].array, batch.ids, axis=1, mode="clip"))
            batch = batch.replace(heads=(gathered,), padding=None)
        elif spec.statistic is None and not (has_few_picks(batch) and batch.ids.size):
            spec = spec.replace(statistic=Statistic())
        varying = varying_axes((batch, self.offset))

        def prepared(inputs: Inputs) -> Inputs:
            return inputs._replace(heads=tuple(head.prepared(live, self.dtype) for head in inputs.heads))

        floats = map_parts(lambda x, role: self.stand_in(x, role, varying) if is_float(x) else x, batch.inputs)
        stand_ins = None if constant else map_parts(lambda x, _: x if is_float(x) else None, prepared(floats))
        return sweep(spec, vary(batch.replace(heads=prepared(batch.inputs).heads), varying), vary(stand_ins, varying))

    @classmethod
    def _local_cotangents(cls, spec: Spec, statistic: Statistic, loss: Loss, local: Summary, tokens: Tokens) -> Summary:
        self, axes = cls(spec, (), tokens), varying_axes(tokens.live)
        rescaled = self._rescaled(statistic, local)
        cotangents = loss(vary(self._total(rescaled, tokens.labels[:, None]), axes), tokens)
        ((_, d_total, d_weighted),), (old,), (new,) = cotangents.moments, local.moments, rescaled.moments

        def rescale(total: Array, weighted: Array | None) -> Any:
            return moments.rescale(statistic, [Moments(old.peak, total, weighted)], [new.peak])[0][1:]

        _, pull_back = jax.vjp(rescale, old.total, None if d_weighted is None else old.weighted)
        return Summary((Moments(None, *pull_back((d_total, d_weighted))),), cotangents.picked)

    def _total(self, local: Summary, ids: Array | None) -> Summary:
        """Add up the devices' summaries, which are about common peaks.

        A row that is not live gets harmless moments, so that nothing after this divides by zero. An id past the
        vocabulary picks NaN, and a negative one -inf.
        """
        live, (sums, picked) = self.tokens.live, self.sum(([m[1:] for m in local.moments], local.picked))
        merged = (
            Moments(jnp.where(live, m.peak, 0), jnp.where(live, total, 1), weighted)
            for m, (total, weighted) in zip(local.moments, sums, strict=True)
        )
        if ids is not None:
            picked += jnp.where(live[:, None] & (ids >= self.spec.token_count), jnp.nan, 0)
            picked = jnp.where(ids < 0, -jnp.inf, picked)
        return Summary(tuple(merged), picked)

    def _padding(self) -> Padding | None:
        is_padded = self.spec.token_count < self.columns * self.shards
        return Padding(self._tokens_of(jnp.arange(self.columns)) >= 0) if is_padded else None

    def _tokens_of(self, columns: Array) -> Array:
        """The token in each of this device's columns; -1 for padding."""
        columns, size = columns + self.offset, self.spec.vocab_size
        if isinstance(size, VocabLayout):
            return jnp.asarray(size.token_ids).at[columns].get(mode="fill", fill_value=-1)
        return jnp.where(columns < size, columns, -1)

    def _columns_of(self, ids: Array) -> Array:
        """The column of each token on this device; -1 if it has none."""
        size = self.spec.vocab_size
        columns = jnp.asarray(size.sharded_to_full).at[ids].get(mode="clip") if isinstance(size, VocabLayout) else ids
        columns -= self.offset
        is_here = (ids >= 0) & (ids < self.spec.token_count) & (columns >= 0) & (columns < self.columns)
        return jnp.where(is_here, columns, -1)

    @property
    def shards(self) -> int:
        """How many devices share the vocabulary."""
        return 1

    @property
    def offset(self) -> Array | int:
        """How many columns the devices before this one hold."""
        return 0

    def sum(self, tree: T) -> T:
        """Over the devices that share the vocabulary."""
        return tree

    def gather(self, x: Array) -> Array:
        """From `[N, K]` on each of those devices to `[N, shards * K]` on all."""
        return x

    def stand_in(self, x: Array, role: Role, varying: frozenset) -> Array:
        """The array through which `x` gets its gradient. It is wide if that gradient may have several terms."""
        return x.astype(self.dtype) if role.vocab is None else x

    def _rescaled(self, statistic: Statistic, local: Summary) -> Summary:
        """The same summary about peaks that all those devices share."""
        return local
