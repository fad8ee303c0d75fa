"""Log-probs of given tokens."""

from collections.abc import Callable
from typing import TypeAlias, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jlogp._api.call import Options, checked_call
from jlogp._logits.lazy import Logits
from jlogp._sweep.moments import ENTROPY, Statistic
from jlogp._sweep.normalise import TokenStats, normalise
from jlogp._sweep.spec import Summary
from jlogp._sweep.sweeper import Sweeper

LogProbFunction: TypeAlias = Callable[[Logits, ArrayLike], Array]


def token_logprobs(
    logits: Logits | ArrayLike, labels: ArrayLike, *, support: ArrayLike | None = None, **options: Unpack[Options]
) -> Array:
    """The log-prob of each label, in f32.

    Args:
        logits: `[..., V]`, an array or `LazyLogits`.
        labels: `[...]`. A negative one is ignored, and gives 0.
        support: `[..., K]`, negative for unused. Normalise over these tokens alone, as a top-k sampler did.
        **options: `mask`, `temperature`, `vocab_size`, `vocab_axis` and `implementation`.
    """
    return checked_call(options, logits=logits).with_labels(labels).with_ids("support", support).run(_logprobs)


def token_stats(
    logits: Logits | ArrayLike, labels: ArrayLike, *, support: ArrayLike | None = None, **options: Unpack[Options]
) -> TokenStats:
    """As `token_logprobs`, with each token's entropy and logsumexp from the same pass. All are differentiable."""
    return checked_call(options, logits=logits).with_labels(labels).with_ids("support", support).run(label_stats)


def token_entropy(logits: Logits | ArrayLike, **options: Unpack[Options]) -> Array:
    """The entropy of each token's distribution, in nats. It is accurate to about 1e-7 absolute in f32."""
    return checked_call(options, logits=logits).run(_entropy)


def gather_logprobs(logits: Logits | ArrayLike, ids: ArrayLike, **options: Unpack[Options]) -> Array:
    """The log-probs of `ids [..., K]` under the whole distribution. A negative id gives 0."""
    return checked_call(options, logits=logits).with_ids("ids", ids).run(_gather)


def take_logits(logits: Logits | ArrayLike, ids: ArrayLike, **options: Unpack[Options]) -> Array:
    """The final logits of `ids [..., K]`, at the cost of those columns alone. A negative id gives -inf."""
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
    """From the label's logit, `[N, 1]`, and the moments of the other columns."""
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
    """Which of `ids [N, K]` are in their row already."""
    count = ids.shape[1]
    if count <= 64:  # To compare all pairs is then faster than to sort.
        return ((ids[:, :, None] == ids[:, None]) & jnp.tri(count, k=-1, dtype=bool)[None]).any(axis=2)
    order = jnp.argsort(ids, axis=1)
    ordered = jnp.take_along_axis(ids, order, axis=1)
    repeats = jnp.pad(ordered[:, 1:] == ordered[:, :-1], ((0, 0), (1, 0)))
    return jnp.put_along_axis(jnp.zeros_like(repeats), order, repeats, axis=1, inplace=False)
