"""Draw tokens, and keep what a trainer needs to score them under the same distribution."""

from __future__ import annotations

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
from jlogp._api.keywords import lists_options, with_defaults
from jlogp._api.top import best_of, candidates
from jlogp._base.scopes import scoped
from jlogp._base.shapes import as_array, check_per_token, integers, to_int32
from jlogp._logits.layout import in_token_order
from jlogp._logits.lazy import Logits
from jlogp._sweep.bans import Cutoff
from jlogp._sweep.batch import Batch, Tokens
from jlogp._sweep.groups import largest, reduce_groups, take_few, take_groups
from jlogp._sweep.normalise import normalise
from jlogp._sweep.spec import Choice, Spec
from jlogp._sweep.sweeper import Sweeper


class Sample(NamedTuple):
    """The result of `sample_tokens`.

    Attributes:
        tokens: The drawn token ids `[...]`, in int32.
        logprobs: Their log-probs `[...]` under the distribution that they were drawn from, after the temperature and
            the filters.
        support: The ids `[..., K]` that passed the filters, best first and then -1. It is None if no filter was given.
            Pass it to `token_logprobs` as `support=` to score the tokens under the same distribution.

    Examples:
        >>> import jax, jax.numpy as jnp, jlogp
        >>> sample = jlogp.sample_tokens(jax.random.key(0), jnp.array([0.0, 30.0, 1.0]), top_k=2)
        >>> print(sample.tokens, sample.support)
        1 [1 2]
    """

    tokens: Array
    logprobs: Array
    support: Array | None


@lists_options
@scoped
def sample_tokens(
    key: Array,
    logits: Logits | ArrayLike,
    *,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Sample:
    """Draws one token from each row of logits.

    It applies the temperature, `top_k`, `top_p` and `min_p` in that order, and draws from what is left. Each of the
    four is a scalar, or has one value for each sequence or token. A row with temperature 0 is greedy, and reports its
    log-prob and support at temperature 1. Of tokens with equal logits, the lowest id ranks first.

    Args:
        key: One PRNG key for the whole batch.
        logits: `[..., V]`, an array or a `LazyLogits`. To continue a text, pass those of its last position.
        top_k: Keep this many of the likeliest tokens; 0 or less keeps them all. A Python integer sets the width of the
            returned `support`, so a new value compiles again. With any other filters `support` is `V` wide, which under
            `jit` costs nothing unless it is used.
        top_p: Keep the fewest likeliest tokens whose total probability reaches this. It is above 0 and at most 1.
        min_p: Keep the tokens that are at least this fraction as likely as the likeliest one. It is from 0 to 1.
        **options: `temperature`, `allowed` and the other keywords that `jlogp.Options` explains.

    Returns:
        A `Sample` of `tokens [...]`, their `logprobs [...]` and the `support`. A masked row has zeros. A row in which
        no token is possible has a NaN log-prob and its lowest allowed token, or -1 if it allows none.

    Raises:
        ValueError: If `top_p`, `min_p` or an option has the wrong shape or is out of range. Under `jit`, a bad value
            gives a NaN log-prob.
        TypeError: If the logits are not floats, `top_k` is not an integer, or a keyword is unknown.

    Examples:
        >>> import jax, jax.numpy as jnp, jlogp
        >>> logits = jnp.log(jnp.array([0.05, 0.75, 0.2]))
        >>> sample = jlogp.sample_tokens(jax.random.key(0), logits, temperature=0)
        >>> print(sample.tokens, sample.logprobs.round(2))
        1 -0.29
    """
    call = checked_call(with_defaults(**options), logits=logits)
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
    """Checks a filter's shape and values. Returns None if it is absent, or is the number `off` that disables it."""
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
    # All shards must draw alike, so they use the first one's random numbers even if their keys differ.
    noise = sweeper.gather(sweeper.tokens.noise)[:, :3]
    sweeper = dataclasses.replace(sweeper, tokens=sweeper.tokens._replace(extras=filters, noise=noise))
    tokens, logprobs, support = draw(sweeper, *settings)
    lowest = 0 if allowed is None else allowed.first()
    tokens = jnp.where(jnp.isnan(logprobs), jnp.where(lowest < sweeper.spec.token_count, lowest, -1), tokens)
    return Sample(tokens, logprobs + jnp.where(filters.are_valid(), 0, jnp.nan), support)


def _unfiltered(sweeper: Sweeper) -> Sample:
    """Samples with no filter: each shard draws one of its tokens, and then a shard is drawn by its probability."""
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
    """A `Chooser` that draws one of the device's columns in each row."""

    copies = 1

    def __call__(self, logits: Array, tile: Batch) -> Choice:
        def likeliest() -> Array:
            ids = jnp.where(logits == logits.max(axis=1, keepdims=True), tile.bans.token_ids[None], NO_LIMIT)
            return jnp.argmin(ids, axis=1)

        return Choice(_draw_or_take(logits, tile.tokens, likeliest))

    def blank(self, rows: int, dtype: Any) -> Choice:
        return Choice(jnp.zeros((rows, 1), jnp.int32))


def _among_the_best(sweeper: Sweeper, k: int) -> Sample:
    """Samples when `top_k` is a Python integer: finds the best `k` tokens, then filters and draws among those."""
    rest, logits, ids = candidates(sweeper, k)
    best, ids = best_of(sweeper, logits, ids, k)
    logits = take_few(logits, best)
    kept = sweeper.tokens.extras.keep(lax.stop_gradient(logits)) | jnp.isnan(logits) | ~sweeper.tokens.live[:, None]
    # A NaN logit outside the best k has made `rest.total` NaN, and must make the log-prob NaN too.
    logprobs = normalise(
        jnp.where(kept, logits, -jnp.inf) + jnp.where(jnp.isnan(rest.total), jnp.nan, 0)[:, None]
    ).logprobs
    winner = _draw_column(lax.stop_gradient(logprobs), sweeper.tokens.noise)[:, 0]
    winner = _unless_greedy(sweeper.tokens.extras, winner, lambda: jnp.zeros_like(winner))
    return Sample(_at(winner, ids), _at(winner, logprobs), jnp.where(kept, ids, -1))


def _after_a_search(sweeper: Sweeper) -> Sample:
    """Samples when any number of tokens may pass the filters, by searching each row for the lowest logit to keep.

    The support is listed by a second sweep, so that `jit` can drop that work if the caller does not use it.
    """
    how = type(sweeper), sweeper.spec, 2 * sweeper.shards
    local, logit, choice = sweeper.choose(_DrawAboveCutoff(*how), 1)
    logprobs = normalise(sweeper.sum(logit), sweeper.merge(local)).logprobs[:, 0]
    with_cutoff = dataclasses.replace(sweeper, tokens=sweeper.tokens._replace(extras=choice.cutoff))
    support = with_cutoff.choose(_ListSupport(*how), 1, constant=True)[2].notes
    # Every shard has the same results. Summing the first shard's alone makes JAX type them as replicated.
    tokens, support = sweeper.sum(jax.tree.map(lambda x: jnp.where(sweeper.offset == 0, x, 0), (choice.notes, support)))
    return Sample(tokens, logprobs, support)


@dataclasses.dataclass(frozen=True)
class _WholeRows:
    """A `Chooser` that gathers the columns of all shards in token order, so its choice does not depend on the mesh."""

    kind: type[Sweeper]
    spec: Spec
    copies: int

    def whole_rows(self, logits: Array, tile: Batch) -> Array:
        sweeper = self.kind(self.spec, tile.heads, tile.tokens)
        return in_token_order(sweeper.gather(logits), self.spec.vocab_size)


class _DrawAboveCutoff(_WholeRows):
    """Finds where the filters cut each row off, and draws one of the tokens that they keep."""

    def __call__(self, logits: Array, tile: Batch) -> Choice:
        z = self.whole_rows(logits, tile)
        cutoff, ids = tile.tokens.extras.cutoff(z).with_margin(z), jnp.arange(z.shape[1])[None]
        tokens = _draw_or_take(jnp.where(cutoff.drops(z, ids), -jnp.inf, z), tile.tokens, lambda: z.argmax(axis=1))
        places = jnp.arange(logits.shape[1], dtype=jnp.int32)[None]
        columns = jnp.where(tile.bans.token_ids[None] == tokens, places, -1).max(axis=1, keepdims=True)
        return Choice(columns, cutoff, tokens[:, 0])

    def blank(self, rows: int, dtype: Any) -> Choice:
        ids = jnp.zeros(rows, jnp.int32)
        return Choice(ids[:, None], Cutoff(jnp.zeros(rows, dtype), ids, jnp.zeros(rows, dtype)), ids)


class _ListSupport(_WholeRows):
    """Lists the tokens that a known cutoff keeps, best first. It sorts whole rows only if some row keeps very many."""

    def __call__(self, logits: Array, tile: Batch) -> Choice:
        z = self.whole_rows(logits, tile)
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
    """Draws a column `[R, 1]` in each row, or takes the likeliest in a greedy row. That search runs only if needed."""
    drawn, filters = _draw_column(z, tokens.noise)[:, 0], tokens.extras
    if filters.is_greedy is not None:
        drawn = lax.cond(filters.is_greedy.any(), lambda x: _unless_greedy(filters, x, likeliest), lambda x: x, drawn)
    return drawn[:, None]


def _at(index: Array, x: Array) -> Array:
    return take_few(x, index[:, None])[:, 0]


def _draw_column(z: Array, uniforms: Array) -> Array:
    """Draws a column `[R, 1]` in each row: first a group of about `sqrt(V)` columns, then a column of that group.

    This needs only two random numbers for each row, and keeps the cumulative sums short and therefore accurate.
    """
    width = 1 << int(math.log2(z.shape[1]) / 2)
    peak = jnp.maximum(z.max(axis=1), jnp.finfo(z.dtype).min)[:, None]
    group = _invert(reduce_groups(jnp.exp(z - peak), width, lax.add, 0), uniforms[:, 0])
    inside, columns = take_groups(z, group[:, None], width)
    return _at(_invert(jax.nn.softmax(inside), uniforms[:, 1]), columns)[:, None]


def _invert(masses: Array, uniform: Array) -> Array:
    """Samples by inverting the cumulative sum of `masses`. Even with rounding, it never picks a place with no mass."""
    ends = jnp.cumsum(masses, axis=1)
    starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
    reached = (masses > 0) & (starts <= uniform[:, None] * ends[:, -1:])
    return jnp.where(reached, lax.broadcasted_iota(jnp.int32, masses.shape, 1), 0).max(axis=1)
