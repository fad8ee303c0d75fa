"""Draw tokens, and keep what a trainer needs to score them under the same distribution."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Call, Options, checked_call
from jlogp._api.filters import CANDIDATES, NO_LIMIT, Filters
from jlogp._api.top import best_of, candidates
from jlogp._base.shapes import as_array, check_per_token, integers, to_int32
from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import Logits
from jlogp._sweep.bans import Cutoff
from jlogp._sweep.batch import Batch, Tokens
from jlogp._sweep.groups import largest, reduce_groups, take_groups
from jlogp._sweep.normalise import normalise
from jlogp._sweep.spec import Choice, Spec
from jlogp._sweep.sweeper import Sweeper


class Sample(NamedTuple):
    """Drawn tokens, their log-probs under the distribution that they were drawn from, and that one's support.

    `support` is `[..., K]` ids, best first and then -1, or None if nothing was filtered. Pass it on as `support=`.
    """

    tokens: Array
    logprobs: Array
    support: Array | None


def sample_tokens(
    key: Array,
    logits: Logits | ArrayLike,
    *,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Sample:
    """Draw one token for each row: apply the temperature, `top_k`, `top_p` and `min_p`, and normalise what is left.

    Each of the four is a scalar, or has a value for each sequence or token. Temperature 0 is greedy, and such a row
    reports its log-prob and support at temperature 1. Of tokens with equal logits, the lowest id ranks first.

    Args:
        key: One PRNG key.
        logits: `[..., V]`, an array or `LazyLogits`.
        top_k: Keep this many of the likeliest tokens; 0 or less keeps all. A Python integer is the width of `support`,
            so a new one compiles again. With any other filters `support` is as wide as V, and costs nothing under
            `jit` unless it is read.
        top_p: Keep the fewest likeliest tokens whose probability reaches this.
        min_p: Keep the tokens that have at least this share of the likeliest one's probability.
        **options: Those of every function of logits, such as `temperature` and `allowed`.

    Returns:
        `Sample(tokens [...], logprobs [...], support)`. A row in which no token is possible has a NaN log-prob and
        its lowest allowed token, or -1 if it allows none.

    Raises:
        ValueError: If a known `top_p` is outside (0, 1], a `min_p` outside [0, 1], or a temperature negative.
    """
    call = checked_call(options, logits=logits)
    width = operator.index(top_k) if isinstance(top_k, int | np.integer) else None
    filters = Filters(
        None if top_k is None or width is not None else _checked(call, "top_k", integers("top_k", top_k)),
        _checked(call, "top_p", top_p, 1, lambda p: (p > 0) & (p <= 1), "above 0 and at most 1"),
        _checked(call, "min_p", min_p, 0, lambda p: (p >= 0) & (p <= 1), "from 0 to 1"),
    )
    is_filtered, temperature = bool(jax.tree.leaves(filters)), call.tokens.temperature
    if temperature is not None:
        call.check_live("temperature", temperature, lambda t: ~((t >= 0) & (t < np.inf)), "positive and finite, or 0")
        filters, temperature = (
            filters._replace(is_greedy=temperature == 0),
            temperature + (temperature == 0).astype(temperature.dtype),
        )
    noise = jax.random.uniform(key, (*call.shape, 3), jnp.float32)
    call = call.with_tokens(temperature=temperature, extras=filters, noise=noise)
    if width is not None and width > 0:
        return call.run(_sample, _among_the_best, min(width, call.spec.token_count))
    return call.run(_sample, _after_a_search if is_filtered else _unfiltered)


def _checked(call: Call, name: str, x: Any, off: Any = None, is_valid: Any = None, rule: str = "") -> Any:
    if x is None or (isinstance(x, int | float) and x == off):
        return None
    array = as_array(x)
    check_per_token(name, array, call.shape)
    if is_valid is not None:
        call.check_live(name, array, lambda x: ~is_valid(x), rule)
    return array


def _sample(sweeper: Sweeper, draw: Any, *settings: int) -> Sample:
    filters, allowed = sweeper.tokens.extras, sweeper.tokens.allowed
    filters = filters._replace(top_k=jax.tree.map(to_int32, filters.top_k))
    noise = sweeper.gather(sweeper.tokens.noise)[:, :3]  # The first shard's, should the keys differ.
    sweeper = dataclasses.replace(sweeper, tokens=sweeper.tokens._replace(extras=filters, noise=noise))
    tokens, logprobs, support = draw(sweeper, *settings)
    lowest = 0 if allowed is None else allowed.first()
    tokens = jnp.where(jnp.isnan(logprobs), jnp.where(lowest < sweeper.spec.token_count, lowest, -1), tokens)
    return Sample(tokens, logprobs + jnp.where(filters.are_valid(), 0, jnp.nan), support)


def _unfiltered(sweeper: Sweeper) -> Sample:
    """Each shard draws one of its tokens, and then a shard is drawn by its mass."""
    local, logits, choice = sweeper.choose(_Draw(), 1)
    masses = sweeper.gather(jnp.logaddexp(logits, (local.peak + jnp.log(local.total))[:, None]))
    winner = _invert(jax.nn.softmax(lax.stop_gradient(masses)), sweeper.tokens.noise[:, 2])
    logits, ids = sweeper.gather(logits), sweeper.gather(choice.columns)
    winner = _unless_greedy(sweeper.tokens.extras, winner, lambda: best_of(sweeper, logits, ids, 1)[0][:, 0])
    return Sample(_at(winner, ids), _at(winner, normalise(logits, sweeper.merge(local)).logprobs), None)


def _unless_greedy(filters: Filters, drawn: Array, likeliest: Callable[[], Array]) -> Array:
    if (is_greedy := filters.is_greedy) is None:
        return drawn
    return jnp.where(is_greedy, likeliest().astype(drawn.dtype), drawn)


@dataclasses.dataclass(frozen=True)
class _Draw:
    copies = 1

    def __call__(self, logits: Array, tile: Batch) -> Choice:
        def likeliest() -> Array:
            ids = jnp.where(logits == logits.max(axis=1, keepdims=True), tile.bans.token_ids[None], NO_LIMIT)
            return jnp.argmin(ids, axis=1)

        return Choice(_draw_or_take(logits, tile.tokens, likeliest))

    def blank(self, rows: int, dtype: Any) -> Choice:
        return Choice(jnp.zeros((rows, 1), jnp.int32))


def _among_the_best(sweeper: Sweeper, k: int) -> Sample:
    rest, logits, ids = candidates(sweeper, k)
    best, ids = best_of(sweeper, logits, ids, k)
    logits = jnp.take_along_axis(logits, best, axis=1)
    kept = sweeper.tokens.extras.keep(lax.stop_gradient(logits)) | jnp.isnan(logits) | ~sweeper.tokens.live[:, None]
    # A NaN that was not among the best must still show.
    logprobs = normalise(
        jnp.where(kept, logits, -jnp.inf) + jnp.where(jnp.isnan(rest.total), jnp.nan, 0)[:, None]
    ).logprobs
    winner = _draw_column(lax.stop_gradient(logprobs), sweeper.tokens.noise)[:, 0]
    winner = _unless_greedy(sweeper.tokens.extras, winner, lambda: jnp.zeros_like(winner))
    return Sample(_at(winner, ids), _at(winner, logprobs), jnp.where(kept, ids, -1))


def _after_a_search(sweeper: Sweeper) -> Sample:
    """Any number of tokens may pass, so the filters become a cutoff. The support is a sweep of its own."""
    how = type(sweeper), sweeper.spec, 2 * sweeper.shards
    local, logit, choice = sweeper.choose(_DrawAboveCutoff(*how), 1)
    logprobs = normalise(sweeper.sum(logit), sweeper.merge(local)).logprobs[:, 0]
    with_cutoff = dataclasses.replace(sweeper, tokens=sweeper.tokens._replace(extras=choice.cutoff))
    support = with_cutoff.choose(_ListSupport(*how), 1, constant=True)[2].notes
    # Every shard has found the same, and the sum of the first one's is typed so.
    tokens, support = sweeper.sum(jax.tree.map(lambda x: jnp.where(sweeper.offset == 0, x, 0), (choice.notes, support)))
    return Sample(tokens, logprobs, support)


@dataclasses.dataclass(frozen=True)
class _WholeRows:
    """A chooser that sees all shards' columns, in token order, so that nothing it does depends on the mesh."""

    kind: type[Sweeper]
    spec: Spec
    copies: int

    def in_token_order(self, logits: Array, tile: Batch) -> Array:
        sweeper, size = self.kind(self.spec, tile.heads, tile.tokens), self.spec.vocab_size
        z = sweeper.gather(logits)
        return z[:, size.sharded_to_full[: size.size]] if isinstance(size, VocabLayout) else z[:, :size]


class _DrawAboveCutoff(_WholeRows):
    def __call__(self, logits: Array, tile: Batch) -> Choice:
        z = self.in_token_order(logits, tile)
        cutoff, ids = tile.tokens.extras.cutoff(z).with_margin(z), jnp.arange(z.shape[1])[None]
        tokens = _draw_or_take(jnp.where(cutoff.drops(z, ids), -jnp.inf, z), tile.tokens, lambda: z.argmax(axis=1))
        places = jnp.arange(logits.shape[1], dtype=jnp.int32)[None]
        columns = jnp.where(tile.bans.token_ids[None] == tokens, places, -1).max(axis=1, keepdims=True)
        return Choice(columns, cutoff, tokens[:, 0])

    def blank(self, rows: int, dtype: Any) -> Choice:
        ids = jnp.zeros(rows, jnp.int32)
        return Choice(ids[:, None], Cutoff(jnp.zeros(rows, dtype), ids, jnp.zeros(rows, dtype)), ids)


class _ListSupport(_WholeRows):
    def __call__(self, logits: Array, tile: Batch) -> Choice:
        z = self.in_token_order(logits, tile)
        z = jnp.where(tile.tokens.extras.drops(z, jnp.arange(z.shape[1])[None]), -jnp.inf, z)
        counts = (z > -jnp.inf).sum(axis=1, keepdims=True)

        def best(k: int) -> Array:
            ids = jnp.pad(largest(z, min(k, z.shape[1])), ((0, 0), (0, max(z.shape[1] - k, 0))))
            return jnp.where(jnp.arange(z.shape[1])[None] < counts, ids, -1)

        support = lax.cond(counts.max() <= 16 * CANDIDATES, lambda: best(16 * CANDIDATES), lambda: best(z.shape[1]))
        return self.blank(len(z), z.dtype)._replace(notes=support)

    def blank(self, rows: int, dtype: Any) -> Choice:
        return Choice(jnp.zeros((rows, 1), jnp.int32), None, jnp.zeros((rows, self.spec.token_count), jnp.int32))


def _draw_or_take(z: Array, tokens: Tokens, likeliest: Callable[[], Array]) -> Array:
    """`[R, 1]`. The pass that finds the likeliest columns runs only for a block with a greedy row."""
    drawn, filters = _draw_column(z, tokens.noise)[:, 0], tokens.extras
    if filters.is_greedy is not None:
        drawn = lax.cond(filters.is_greedy.any(), lambda x: _unless_greedy(filters, x, likeliest), lambda x: x, drawn)
    return drawn[:, None]


def _at(index: Array, x: Array) -> Array:
    return jnp.take_along_axis(x, index[:, None], axis=1)[:, 0]


def _draw_column(z: Array, uniforms: Array) -> Array:
    """`[R, 1]`: draw a group of about `sqrt(V)` columns, then a column. Two random numbers a row, and short sums."""
    width = 1 << int(math.log2(z.shape[1]) / 2)
    peak = jnp.maximum(z.max(axis=1), jnp.finfo(z.dtype).min)[:, None]
    group = _invert(reduce_groups(jnp.exp(z - peak), width, lax.add, 0), uniforms[:, 0])
    inside, columns = take_groups(z, group[:, None], width)
    return _at(_invert(jax.nn.softmax(inside), uniforms[:, 1]), columns)[:, None]


def _invert(masses: Array, uniform: Array) -> Array:
    """The last place with mass that starts at or before `uniform` of the whole: never one with no mass."""
    ends = jnp.cumsum(masses, axis=1)
    starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
    reached = (masses > 0) & (starts <= uniform[:, None] * ends[:, -1:])
    return jnp.where(reached, lax.broadcasted_iota(jnp.int32, masses.shape, 1), 0).max(axis=1)
