"""What `benchmarks.accelerator` times: each call through jlogp, and as the plain formula on bf16 logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jlogp
from benchmarks import peers

ROOMY = 2**35  # `scratch_bytes` with room for all the logits.
DECODE_ROWS = 64


class Cell(NamedTuple):
    """Both functions take `(hidden, table, labels, mask)`, and `ours` takes jlogp's options too."""

    ours: Callable
    plain: Callable
    wrt: tuple[int, ...] = ()  # The arguments to differentiate the sum of the result by.
    matmuls: int = 1  # The fewest head matmuls that it could take.


def differentiated(fn: Callable, wrt: tuple[int, ...]) -> Callable:
    return jax.value_and_grad(lambda *arguments: fn(*arguments).sum(), wrt) if wrt else fn


def in_chunks(plain: Callable, rows: int, hidden: jax.Array, table: jax.Array, *per_token: jax.Array) -> Any:
    return peers.in_chunks(lambda hidden, *rest: plain(hidden, table, *rest), rows, hidden, *per_token)


def _model(hidden, table):
    return (hidden @ table.T).astype(jnp.float32)


def _lazy(hidden, table):
    return jlogp.lazy_logits(hidden, embedding=table)


def _logprobs(head, hidden, table, labels, mask, **options):
    return jlogp.token_logprobs(head(hidden, table), labels, mask=mask, **options)


def _loss(head, entropy, hidden, table, labels, mask, **options):
    def loss(stats):
        return stats.logprobs + entropy * stats.entropy if entropy else stats.logprobs

    return jlogp.token_loss(loss, head(hidden, table), labels, mask=mask, **options)[0]


def _plain_logprobs(hidden, table, labels, mask):
    return peers.optax_logprobs(_model(hidden, table), labels, mask)


def _entropy(hidden, table, labels, mask, **options):
    return jlogp.token_entropy(_lazy(hidden, table), mask=mask, **options)


def _plain_entropy(hidden, table, labels, mask):
    logits = _model(hidden, table)
    return jnp.where(mask, jax.nn.logsumexp(logits, -1) - (jax.nn.softmax(logits) * logits).sum(-1), 0)


def _plain_entropy_loss(*arguments):
    return _plain_logprobs(*arguments) + 0.1 * _plain_entropy(*arguments)


def _teacher(hidden):
    return jax.lax.stop_gradient(jnp.roll(hidden, 1, axis=-1))


def _kl(hidden, table, labels, mask, **options):
    return jlogp.kl_divergence(_lazy(_teacher(hidden), table), _lazy(hidden, table), mask=mask, **options)


def _plain_kl(hidden, table, labels, mask):
    p, q = (jax.nn.log_softmax(_model(x, table)) for x in (_teacher(hidden), hidden))
    return jnp.where(mask, (jnp.exp(p) * (p - q)).sum(-1), 0)


def _top(hidden, table, labels, mask, **options):
    return jlogp.top_logprobs(_lazy(hidden, table), 20, mask=mask, **options)[0]


def _plain_top(hidden, table, labels, mask):
    logits = hidden @ table.T
    normaliser = jax.nn.logsumexp(logits.astype(jnp.float32), -1, keepdims=True)
    return jnp.where(mask[:, None], jax.lax.top_k(logits, 20)[0] - normaliser, 0)


def _decode(top_k, hidden, table, labels, mask, **options):
    logits = _lazy(hidden[:DECODE_ROWS], table)
    return jlogp.sample_tokens(jax.random.key(labels[0]), logits, top_k=top_k, **options)[:2]


def _plain_decode(top_k, hidden, table, labels, mask):
    logits = _model(hidden[:DECODE_ROWS], table)
    logits, ids = (logits, None) if top_k is None else jax.lax.top_k(logits, top_k)
    drawn = jax.random.categorical(jax.random.key(labels[0]), logits)[:, None]
    tokens = drawn if ids is None else jnp.take_along_axis(ids, drawn, 1)
    return tokens[:, 0], jnp.take_along_axis(jax.nn.log_softmax(logits), drawn, 1)[:, 0]


partial, _deferred = functools.partial, jlogp.defer(_model)
MAIN = {
    "forward": Cell(partial(_logprobs, _lazy), _plain_logprobs),
    "frozen": Cell(partial(_logprobs, _lazy), _plain_logprobs, (0,), 2),
    "token_loss": Cell(partial(_loss, _lazy, 0), _plain_logprobs, (0, 1), 3),
    "trained, kept": Cell(partial(_logprobs, _lazy, scratch_bytes=ROOMY), _plain_logprobs, (0, 1), 3),
    "trained": Cell(partial(_logprobs, _lazy), _plain_logprobs, (0, 1), 3),
}
OTHERS = {
    "defer, forward": Cell(partial(_logprobs, _deferred), _plain_logprobs),
    "defer, frozen": Cell(partial(_logprobs, _deferred), _plain_logprobs, (0,), 2),
    "defer, token_loss": Cell(partial(_loss, _deferred, 0), _plain_logprobs, (0, 1), 3),
    "entropy": Cell(_entropy, _plain_entropy),
    "token_loss with entropy": Cell(partial(_loss, _lazy, 0.1), _plain_entropy_loss, (0, 1), 3),
}
# No kernel takes these. A decoding step counts no matmuls, and its random results are not compared.
WHOLE_ROWS = {
    "KL": Cell(_kl, _plain_kl, (), 2),
    "KL, frozen": Cell(_kl, _plain_kl, (0,), 3),
    "top 20": Cell(_top, _plain_top),
    "decode": Cell(partial(_decode, None), partial(_plain_decode, None), matmuls=0),
    "decode, top_k 50": Cell(partial(_decode, 50), partial(_plain_decode, 50), matmuls=0),
}
