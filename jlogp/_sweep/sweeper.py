"""A call on one device: flatten the tokens, and offer the sweeps in terms of token ids."""

import dataclasses
import functools
import operator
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
from jlogp._sweep.bans import Bans
from jlogp._sweep.batch import Batch, Inputs, Padding, Tokens, has_few_picks
from jlogp._sweep.moments import Moments, Statistic
from jlogp._sweep.spec import Choice, Chooser, Spec, Summary

COLDEST = 2.0**-100  # A lower temperature counts as this one, by which a logit can still be divided in f32.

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
        # These are left out of the sweeps, where their NaN would reach the gradients of all that they share.
        is_token = self._tokens_of(jnp.arange(self.columns)) >= 0
        spoilt = functools.reduce(operator.or_, (head.spoilt_rows(is_token) for head in self.heads))
        spoilt = spoilt is not False and self.sum(spoilt.astype(jnp.int32)) > 0
        healthy = self if spoilt is False else self.only(~spoilt)

        def finish(x: Array) -> Array:
            x = x if spoilt is False else where_rows(~spoilt, x, jnp.nan if is_float(x) else -1)
            return where_rows(self.tokens.live, x, 0)

        return jax.tree.map(finish, self.spec.compute(healthy, *self.spec.settings))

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

    def choose(self, chooser: Chooser, count: int, *, constant: bool = False) -> tuple[Moments, Array, Choice]:
        """Let `chooser` pick `count` of this device's columns.

        Returns the moments of the other columns, the logits of the picks, and the choice with their token ids.
        """
        unknown, spec = jnp.zeros((len(self.tokens.live), count), jnp.int32), self.spec.replace(chooser=chooser)
        ((rest,), picked, choice), _ = self._sweep(
            spec.replace(statistic=Statistic()), unknown, self.tokens.extras, constant=constant
        )
        tokens = jnp.where(choice.columns < 0, -1, self._tokens_of(choice.columns))
        return rest, picked, choice._replace(columns=tokens)

    def merge(self, local: Moments) -> Moments:
        """The moments of all devices' columns."""
        return self._total(self._rescaled(Statistic(), Summary((local,))), None).moments[0]

    def take(self, ids: Array) -> Array:
        """The final logits of `ids [N, K]`, at the cost of those columns alone where that is less."""
        local, _ = self._sweep(self.spec, ids, None)
        return self._total(Summary((), jnp.where(self._columns_of(ids) >= 0, local.picked, 0)), ids).picked

    def _sweep(self, spec: Spec, ids: Array | None, extras: Any, *, constant: bool = False) -> tuple[Summary, Array]:
        heads, temperature, bans = self.heads, self.tokens.temperature, None
        ids = None if ids is None else self._columns_of(ids)
        if temperature is not None:
            # As a compile-time constant it would be folded into the soft-cap, and change the last bit.
            positive = jnp.maximum(temperature.astype(self.dtype), COLDEST)
            temperature = lax.optimization_barrier(
                jnp.where((temperature > 0) & (positive < jnp.inf), positive, jnp.nan)
            )
        if spec.statistic is not None and (self.tokens.allowed is not None or spec.chooser is not None):
            is_run, columns = not isinstance(spec.vocab_size, VocabLayout), jnp.arange(self.columns, dtype=jnp.int32)
            bans = Bans(columns + self.offset if is_run else self._tokens_of(columns), is_run, self.tokens.allowed)
        tokens = self.tokens._replace(temperature=temperature, ids=ids, extras=extras)
        batch = Batch(heads, tokens, self._padding(), self.dtype, bans=bans)
        if spec.statistic is None and isinstance(heads[0], Given) and batch.ids.size:
            # Ordinary autodiff can go back through this gather, which leaves a head of K columns.
            gathered = Given(jnp.take_along_axis(heads[0].array, batch.ids, axis=1, mode="clip"))
            batch = batch.replace(heads=(gathered,), padding=None)
        elif spec.statistic is None and not (has_few_picks(batch) and batch.ids.size):
            spec = spec.replace(statistic=Statistic())
        varying = varying_axes((batch, self.offset))

        batch, stand_ins = vary(batch, varying), None if constant else self._stand_ins(batch, varying)
        prepared = tuple(head.prepared(batch.live, self.dtype) for head in batch.heads)
        return sweep(spec, vary(batch.replace(heads=prepared), varying), stand_ins)

    def _stand_ins(self, batch: Batch, varying: frozenset) -> Inputs:
        wide = map_parts(lambda x, role: self.stand_in(x, role, varying) if is_float(x) else x, batch.inputs)
        heads = tuple(
            own.prepared(batch.live, self.dtype, head) for own, head in zip(wide.heads, batch.heads, strict=True)
        )
        return vary(map_parts(lambda x, _: x if is_float(x) else None, wide._replace(heads=heads)), varying)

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
        vocabulary picks NaN, and a negative or banned one -inf.
        """
        live, (sums, picked) = self.tokens.live, self.sum(([m[1:] for m in local.moments], local.picked))
        merged = tuple(
            Moments(jnp.where(live, m.peak, 0), jnp.where(live, total, 1), weighted)
            for m, (total, weighted) in zip(local.moments, sums, strict=True)
        )
        if ids is not None:
            allowed, live = self.tokens.allowed, live[:, None]
            picked = jnp.where(ids < 0 if allowed is None else (ids < 0) | (live & ~allowed.has(ids)), -jnp.inf, picked)
            picked += jnp.where(live & (ids >= self.spec.token_count), jnp.nan, 0)
        return Summary(merged, picked)

    def _padding(self) -> Padding | None:
        size, count = self.spec.vocab_size, self.spec.token_count
        if count == self.columns * self.shards:
            return None
        start = max(count - (self.shards - 1) * self.columns, 0)
        if isinstance(size, VocabLayout):
            start = int((size.token_ids.reshape(self.shards, -1) < 0).any(axis=0).argmax())
        return Padding(self._tokens_of(jnp.arange(self.columns)) >= 0, start)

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
