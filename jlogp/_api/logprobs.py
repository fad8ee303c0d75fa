"""Log-probs of given tokens."""

from collections.abc import Callable
from typing import Any, TypeAlias, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jlogp._api.call import Options, request
from jlogp._api.normalise import TokenStats, normalise
from jlogp._base.shapes import to_int32
from jlogp._logits.lazy import Logits
from jlogp._mesh import Shard
from jlogp._sweep.moments import Entropy, Moments, Statistic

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
    call = request(options, logits=logits).with_labels(labels)
    return call.run(_logprobs, None if support is None else call.checked_ids("support", support))


def token_stats(
    logits: Logits | ArrayLike, labels: ArrayLike, *, support: ArrayLike | None = None, **options: Unpack[Options]
) -> TokenStats:
    """As `token_logprobs`, with each token's entropy and logsumexp from the same pass. All are differentiable."""
    call = request(options, logits=logits).with_labels(labels)
    return call.run(label_stats, None if support is None else call.checked_ids("support", support), Entropy())


def gather_logprobs(logits: Logits | ArrayLike, ids: ArrayLike, **options: Unpack[Options]) -> Array:
    """The log-probs of `ids [..., K]` under the whole distribution. A negative id gives 0."""
    call = request(options, logits=logits)
    return call.run(_gather, call.checked_ids("ids", ids))


def take_logits(logits: Logits | ArrayLike, ids: ArrayLike, **options: Unpack[Options]) -> Array:
    """The final logits of `ids [..., K]`, at the cost of those columns alone. A negative id gives -inf."""
    call = request(options, logits=logits)
    return call.run(_take, call.checked_ids("ids", ids))


def _logprobs(shard: Shard, inputs: tuple[Array, Array | None], shared: None) -> Array:
    return label_stats(shard, inputs, shared, Statistic()).logprobs


def label_stats(shard: Shard, inputs: tuple[Array, Array | None], shared: Any, statistic: Statistic) -> TokenStats:
    labels, support = inputs
    if support is not None:
        return _stats_on_support(shard, labels, support)
    (rest,), picked, _ = shard.summarize(statistic, labels[:, None], relative=statistic == Statistic())
    return stats_of(rest, picked)


def stats_of(rest: Moments, picked: Any) -> TokenStats:
    """From the label's logit, `[N, 1]`, and the moments of the other columns."""
    stats = normalise(picked, rest)
    return stats._replace(logprobs=stats.logprobs[:, 0])


def _stats_on_support(shard: Shard, labels: Array, support: Array) -> TokenStats:
    ids = to_int32(support)
    ids = jnp.where(_repeats(ids), -1, ids)
    picked = jnp.where(shard.live[:, None], shard.take(ids), 0)
    stats = normalise(picked + jnp.where(shard.live & (labels >= shard.token_count), jnp.nan, 0)[:, None])
    found = ids == labels[:, None]
    logprobs = jnp.where(found.any(axis=1), stats.logprobs.sum(axis=1, where=found), -jnp.inf)
    return stats._replace(logprobs=jnp.where(jnp.isnan(stats.logsumexp), jnp.nan, logprobs))


def _gather(shard: Shard, inputs: tuple[None, Array], shared: None) -> Array:
    ids = to_int32(inputs[1])
    shard = shard.only(jnp.any(ids >= 0, axis=1))
    (rest,), picked, _ = shard.summarize(Statistic(), ids)
    return jnp.where(ids < 0, 0, normalise(picked, rest, _repeats(ids)).logprobs)


def _take(shard: Shard, inputs: tuple[None, Array], shared: None) -> Array:
    return shard.take(to_int32(inputs[1]))


def _repeats(ids: Array) -> Array:
    """Which of `ids [N, K]` are in their row already."""
    count = ids.shape[1]
    if count <= 64:  # To compare all pairs is then faster than to sort.
        return ((ids[:, :, None] == ids[:, None]) & jnp.tri(count, k=-1, dtype=bool)[None]).any(axis=2)
    order = jnp.argsort(ids, axis=1)
    ordered = jnp.take_along_axis(ids, order, axis=1)
    repeats = jnp.pad(ordered[:, 1:] == ordered[:, :-1], ((0, 0), (1, 0)))
    return jnp.put_along_axis(jnp.zeros_like(repeats), order, repeats, axis=1, inplace=False)
