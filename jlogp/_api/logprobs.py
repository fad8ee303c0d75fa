"""Score tokens that the caller names: log-probs, entropy and the log-normaliser."""

from __future__ import annotations

from typing import Protocol, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._api.keywords import lists_options, with_defaults
from jlogp._base.scopes import scoped
from jlogp._logits.lazy import Logits
from jlogp._sweep.moments import ENTROPY, Statistic
from jlogp._sweep.normalise import TokenStats, normalise
from jlogp._sweep.spec import Summary
from jlogp._sweep.sweeper import Sweeper


class LogProbFunction(Protocol):
    """The type of a function from `logits [..., V]` and `labels [...]` to log-probs `[...]`.

    `token_logprobs` and the two functions of `jlogp.reference` have this type, so code can accept any of them.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> def perplexity(method: jlogp.LogProbFunction, logits, labels):
        ...     return jnp.exp(-method(logits, labels).mean())
        >>> print(perplexity(jlogp.token_logprobs, jnp.zeros((2, 4)), [0, 3]).round())
        4.0
    """

    def __call__(self, logits: Logits, labels: ArrayLike, /) -> Array: ...


@lists_options
@scoped
def token_logprobs(
    logits: Logits | ArrayLike, labels: ArrayLike, *, support: ArrayLike | None = None, **options: Unpack[Options]
) -> Array:
    """Computes the log-probability of each label: `log_softmax(logits)[label]`.

    Its negative is the cross-entropy loss. Nothing is shifted, so `labels[..., t]` is scored under `logits[..., t, :]`.
    To score a text, pass `logits[:, :-1]` and `tokens[:, 1:]`, or make the labels with `next_token_labels`.

    Args:
        logits: `[..., V]`, an array or a `LazyLogits`.
        labels: Token ids `[...]`. A negative label, such as -100, is ignored.
        support: Token ids `[..., K]`, with negative numbers in unused places. If it is given, each row is normalised
            over these tokens alone, and a label that is not among them has log-prob `-inf`. Pass `Sample.support` to
            score tokens under the filtered distribution that they were drawn from.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains.

    Returns:
        Log-probs `[...]` in float32, or in float64 if an input is. An ignored token has 0, and no gradient.

    Raises:
        ValueError: If a shape does not fit, a label or id is past the vocabulary, or an option is out of range. Under
            `jit`, where values cannot be checked, a bad one gives NaN for its token.
        TypeError: If the logits are not floats, the labels are not integers, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> logits = jnp.log(jnp.array([[0.25, 0.75], [0.5, 0.5]]))
        >>> print(jlogp.token_logprobs(logits, [1, -100]).round(2))
        [-0.29  0.  ]
    """
    call = checked_call(with_defaults(**options), logits=logits)
    return call.with_labels(labels).with_ids("support", support).run(_logprobs)


@lists_options
@scoped
def token_stats(
    logits: Logits | ArrayLike, labels: ArrayLike, *, support: ArrayLike | None = None, **options: Unpack[Options]
) -> TokenStats:
    """Computes each label's log-prob, and each row's entropy and log-normaliser, in one pass over the logits.

    Args:
        logits: `[..., V]`, an array or a `LazyLogits`.
        labels: Token ids `[...]`, aligned with the logits as for `token_logprobs`. A negative label is ignored.
        support: Token ids `[..., K]`, with negative numbers in unused places. If it is given, all three results are
            those of the distribution over these tokens alone.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains.

    Returns:
        A `TokenStats` of `logprobs`, `entropy` and `logsumexp`. Each is `[...]`, differentiable, and 0 for an ignored
        token.

    Raises:
        ValueError: If a shape does not fit, a label or id is past the vocabulary, or an option is out of range. Under
            `jit`, a bad value gives NaN for its token.
        TypeError: If the logits are not floats, the labels are not integers, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> stats = jlogp.token_stats(jnp.zeros((1, 4)), [2])
        >>> print(stats.logprobs.round(2), stats.entropy.round(2), stats.logsumexp.round(2))
        [-1.39] [1.39] [1.39]
    """
    call = checked_call(with_defaults(**options), logits=logits)
    return call.with_labels(labels).with_ids("support", support).run(label_stats)


@lists_options
@scoped
def token_entropy(logits: Logits | ArrayLike, **options: Unpack[Options]) -> Array:
    """Computes the entropy of the distribution at each token, in nats.

    If you also need log-probs, `token_stats` gives both in one pass. It also keeps the relative accuracy of a tiny
    entropy when the label is the likely token, whereas this function cannot resolve an entropy below about 1e-7.

    Args:
        logits: `[..., V]`, an array or a `LazyLogits`.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains.

    Returns:
        Entropies `[...]` in float32, or in float64 if an input is. A masked token has 0.

    Raises:
        ValueError: If an option has the wrong shape or is out of range.
        TypeError: If the logits are not floats, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> print(jlogp.token_entropy(jnp.zeros((2, 4)), mask=[1, 0]).round(2))
        [1.39 0.  ]
    """
    return checked_call(with_defaults(**options), logits=logits).run(_entropy)


@lists_options
@scoped
def gather_logprobs(logits: Logits | ArrayLike, ids: ArrayLike, **options: Unpack[Options]) -> Array:
    """Computes the log-probs of several tokens in each row, normalised over the whole vocabulary.

    Use it to read a student's log-probs at the ids that `top_logprobs` gave for a teacher.

    Args:
        logits: `[..., V]`, an array or a `LazyLogits`.
        ids: Token ids `[..., K]`. They may repeat, and a negative one marks an unused place.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains.

    Returns:
        Log-probs `[..., K]` in float32, or in float64 if an input is. A negative id or a masked token has 0.

    Raises:
        ValueError: If a shape does not fit, an id is past the vocabulary, or an option is out of range. Under `jit`, a
            bad value gives NaN for its token.
        TypeError: If the logits are not floats, the ids are not integers, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> logits = jnp.log(jnp.array([0.05, 0.2, 0.75]))
        >>> print(jlogp.gather_logprobs(logits, [2, 1, -1]).round(2))
        [-0.29 -1.61  0.  ]
    """
    return checked_call(with_defaults(**options), logits=logits).with_ids("ids", ids).run(_gather)


def take_logits(logits: Logits | ArrayLike, ids: ArrayLike, **options: Unpack[Options]) -> Array:
    """Computes only the logits of `ids [..., K]`, divided by the temperature. A negative id gets -inf."""
    return checked_call(options, logits=logits).with_ids("ids", ids).run(_take)


def _entropy(sweeper: Sweeper) -> Array:
    (whole,) = sweeper.summarize(ENTROPY).moments
    return jnp.log(whole.total) - whole.weighted / whole.total


def _logprobs(sweeper: Sweeper) -> Array:
    return label_stats(sweeper, Statistic()).logprobs


def label_stats(sweeper: Sweeper, statistic: Statistic = ENTROPY) -> TokenStats:
    labels, support = sweeper.tokens.labels, sweeper.tokens.ids
    if support is not None:
        return _stats_on_support(sweeper, labels, support)
    return stats_of(sweeper.summarize(statistic, labels[:, None]))


def stats_of(summary: Summary) -> TokenStats:
    """Normalises a summary that holds the label's logit, `[N, 1]`, and the moments of the other columns."""
    stats = normalise(summary.picked, summary.moments[0])
    return stats._replace(logprobs=stats.logprobs[:, 0])


def _stats_on_support(sweeper: Sweeper, labels: Array, support: Array) -> TokenStats:
    ids = jnp.where(_repeats(support), -1, support)
    picked = jnp.where(sweeper.tokens.live[:, None], sweeper.take(ids), 0)
    stats = normalise(
        picked + jnp.where(sweeper.tokens.live & (labels >= sweeper.spec.token_count), jnp.nan, 0)[:, None]
    )
    found = ids == labels[:, None]
    logprobs = jnp.where(found.any(axis=1), stats.logprobs.sum(axis=1, where=found), -jnp.inf)
    return stats._replace(logprobs=jnp.where(jnp.isnan(stats.logsumexp), jnp.nan, logprobs))


def _gather(sweeper: Sweeper) -> Array:
    ids = sweeper.tokens.ids
    (rest,), picked, _ = sweeper.only(jnp.any(ids >= 0, axis=1)).summarize(Statistic(), ids)
    return jnp.where(ids < 0, 0, normalise(picked, rest, _repeats(ids)).logprobs)


def _take(sweeper: Sweeper) -> Array:
    return sweeper.take(sweeper.tokens.ids)


def _repeats(ids: Array) -> Array:
    """Marks each of `ids [N, K]` that has already appeared in its row."""
    count = ids.shape[1]
    if count <= 64:  # For so few, comparing all pairs is faster than sorting.
        return ((ids[:, :, None] == ids[:, None]) & jnp.tri(count, k=-1, dtype=bool)[None]).any(axis=2)
    order = jnp.argsort(ids, axis=1)
    ordered = jnp.take_along_axis(ids, order, axis=1)
    repeats = jnp.pad(ordered[:, 1:] == ordered[:, :-1], ((0, 0), (1, 0)))
    return jnp.put_along_axis(jnp.zeros_like(repeats), order, repeats, axis=1, inplace=False)
