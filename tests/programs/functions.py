"""The heads and the public functions, each beside a plain formula that shares no code with jlogp.

To cover a new head or function, add a row to `HEADS` or `FUNCTIONS`. Throughout, `x` maps input names to arrays.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jlogp
from tests.programs.inputs import COLUMNS, VOCAB_SIZE, other_model, weighted_sum
from tests.tiles import tiny

SOFTCAP = 3.0
BETA = 0.3
STATS = ("logprobs", "entropy", "logsumexp")


def implementation(tiles):
    """The value of `implementation=` that gives tiles of this many rows and columns."""
    return tiles and tiny(*tiles)


class HeadKind(NamedTuple):
    inputs: tuple[str, ...]
    ours: Callable  # From `x` and the keywords of `lazy_logits` to the logits that jlogp is given.
    plain: Callable  # From `x` to the logits before the bias, the adapter and the soft-cap.
    has_extras: bool = True  # Whether it takes a bias, an adapter and a soft-cap.
    is_lazy: bool = True
    mixes_columns: bool = False  # If so, it means something else on a shard of the vocabulary.


def _head_fn(formula, *inputs, **properties):
    def ours(x, **extras):
        return jlogp.lazy_logits(x["hidden"], head_fn=lambda rows: formula(rows, x), **extras)

    return HeadKind(("hidden", *inputs), ours, lambda x: formula(x["hidden"], x), **properties)


def _deferred(formula, *inputs, **properties):
    ours = lambda x: jlogp.defer(lambda: formula(x["hidden"], x))()
    return HeadKind(("hidden", *inputs), ours, lambda x: formula(x["hidden"], x), has_extras=False, **properties)


def _adapted(rows, x):
    low_rank = jnp.einsum("btd,dr,rv->btv", rows, x["lora_a"][0], x["lora_b"][0])
    return jax.nn.softplus(jax.checkpoint(jnp.matmul)(rows, x["kernel"]) + x["lora_scale"][0] * low_rank)


def _normed(rows, x):
    rows = rows * lax.rsqrt((rows * rows).mean(-1, keepdims=True) + 0.1) * x["gain"][(None,) * (rows.ndim - 1)]
    return 4 * jnp.tanh(rows @ x["embedding"].T / 4)


def _centred(rows, x):
    z = rows @ x["kernel"]
    return z - z.mean(-1, keepdims=True)


HEADS = {
    "array": HeadKind(("logits",), lambda x: x["logits"], lambda x: x["logits"], has_extras=False, is_lazy=False),
    "kernel": HeadKind(
        ("hidden", "kernel"),
        lambda x, **extras: jlogp.lazy_logits(x["hidden"], kernel=x["kernel"], **extras),
        lambda x: x["hidden"] @ x["kernel"],
    ),
    "embedding": HeadKind(
        ("hidden", "embedding"),
        lambda x, **extras: jlogp.lazy_logits(x["hidden"], embedding=x["embedding"], **extras),
        lambda x: x["hidden"] @ x["embedding"].T,
    ),
    "normed_head_fn": _head_fn(_normed, "gain", "embedding"),
    "centred_head_fn": _head_fn(_centred, "kernel", mixes_columns=True),
    "deferred": _deferred(_normed, "gain", "embedding"),
    "deferred_with_adapter": _deferred(_adapted, "kernel", "lora_a", "lora_b", "lora_scale"),
}


def _our_logits(head, x):
    extras = {}
    if head.bias:
        extras["bias"] = x["bias"]
    if head.softcap:
        extras["softcap"] = SOFTCAP
    if head.lora == "one":
        extras["lora"] = jlogp.LoRAWeights(x["lora_a"][0], x["lora_b"][0], x["lora_scale"][0])
    if head.lora == "stack":
        extras["lora"] = jlogp.LoRAWeights(x["lora_a"], x["lora_b"], x["lora_scale"], x["adapter_ids"])
    return HEADS[head.kind].ours(x, **extras)


def _plain_logits(head, x):
    z = HEADS[head.kind].plain(x)
    if head.bias:
        z = z + x["bias"][None, None]
    if head.lora:
        ids = x["adapter_ids"] if head.lora == "stack" else np.zeros(2, np.int32)
        scales = (ids[:, None] == np.arange(2)[None]) * x["lora_scale"][None]
        z = z + jnp.einsum("btd,ndr,nrv,bn->btv", x["hidden"], x["lora_a"], x["lora_b"], scales)
    return SOFTCAP * jnp.tanh(z / SOFTCAP) if head.softcap else z


# Each entry is the option's value, and the columns that hold tokens, in the tokens' order.
VOCABULARIES = {
    None: (None, np.arange(COLUMNS)),
    "padded": (VOCAB_SIZE, np.arange(VOCAB_SIZE)),
    "layout": (jlogp.VocabLayout(12, 4, num_shards=2, padded_size=COLUMNS), np.r_[0:6, 10:16, 6:8, 16:18]),
}
TEMPERATURES = {
    None: lambda x: 1.0,
    "python": lambda x: 0.7,
    "scalar": lambda x: x["temperature"].mean(),
    "sequence": lambda x: x["temperature"].mean(1),
    "token": lambda x: x["temperature"],
}


class Function(NamedTuple):
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    ours: Callable  # From `x`, the logits and the options to a tuple of results.
    plain: Callable  # From `x`, which tokens are live, and the final logits in token order to the same.
    heads: int = 1
    has_options: bool = True  # If not, it takes only `vocab_size`, and only lazy logits.


def _is_id(ids, z):
    return ids[..., None] == np.arange(z.shape[-1]).reshape((1,) * ids.ndim + (-1,))


def _plain_stats(x, live, z):
    logp = jax.nn.log_softmax(z)
    stats = (_is_id(x["labels"], z) * logp).sum(-1), -(jnp.exp(logp) * logp).sum(-1), jax.nn.logsumexp(z, -1)
    return tuple(live * field for field in stats)


def _support(x):
    # Unlike a concatenation, a sum takes operands with different Explicit shardings.
    return jnp.pad(x["ids"], ((0, 0), (0, 0), (1, 0))) + (np.arange(4) == 0)[None, None] * x["labels"][..., None]


def _plain_stats_on_support(x, live, z):
    # A logit of -100 has no probability in f32, and needs none of the care that -inf does.
    return _plain_stats(x, live, jnp.where(_is_id(_support(x), z).any(-2), z, -100.0))


class _Stats(NamedTuple):
    logprobs: jax.Array
    entropy: jax.Array
    logsumexp: jax.Array


def _token_loss(loss, *closed_over):
    def ours(x, logits, **options):
        loss_fn = lambda stats, advantages: loss(stats, advantages, *(x[name] for name in closed_over))
        total, stats = jlogp.token_loss(loss_fn, logits, x["labels"], x["advantages"], **options)
        return total, *stats

    def plain(x, live, z):
        stats = _Stats(*_plain_stats(x, live, z))
        return (live * loss(stats, x["advantages"], *(x[name] for name in closed_over))).sum(), *stats

    return Function(("labels", "advantages", *closed_over), ("total", *STATS), ours, plain)


def _policy_loss(stats, advantages, coefficient):
    return -advantages * jnp.exp(stats.logprobs + 2) - coefficient * stats.entropy + 0.1 * stats.logsumexp**2


def _reweighted_loss(stats, advantages):
    return -lax.stop_gradient(jnp.exp(stats.logprobs + 2) + stats.entropy / 4) * advantages * stats.logprobs


def _sequence_loss(stats, advantages, coefficient):
    return advantages * jnp.exp(stats.logprobs.mean(1, keepdims=True) + 2) + coefficient * stats.entropy


def _top(logprobs, ids):
    return logprobs, logprobs * ids / VOCAB_SIZE


def _plain_top(x, live, z):
    logprobs, ids = lax.top_k(jax.nn.log_softmax(z), 3)
    return _top(live[..., None] * logprobs, ids)


def _plain_gather(x, live, z):
    return (live[..., None] * (_is_id(x["ids"], z) * jax.nn.log_softmax(z)[..., None, :]).sum(-1),)


def _sample(x, logits, **options):
    # No formula knows which token is drawn, so its log-prob is set against `token_logprobs`, which has one.
    sample = jlogp.sample_tokens(jax.random.key(x["seed"]), logits, **options)
    return (sample.logprobs - jlogp.token_logprobs(logits, sample.tokens, **options),)


def _sample_of_two(x, logits, **options):
    # The product of p and 1 - p is the same whichever of the two tokens is drawn.
    p = jnp.exp(jlogp.sample_tokens(jax.random.key(x["seed"]), logits, top_k=2, **options).logprobs)
    return (8 * p * (1 - p),)


def _plain_sample_of_two(x, live, z):
    p = jax.nn.softmax(lax.top_k(z, 2)[0])
    return (live * 8 * p[..., 0] * p[..., 1],)


def _sample_after_a_search(x, logits, **options):
    sample = jlogp.sample_tokens(jax.random.key(x["seed"]), logits, top_k=np.array(2), min_p=1e-30, **options)
    return (8 * jnp.exp(sample.logprobs) * -jnp.expm1(sample.logprobs),)


def _allowed(x):
    """The label, and most other tokens."""
    tokens = np.arange(COLUMNS)[None, None]
    return (tokens == x["labels"][..., None]) | (tokens % 4 != x["ids"][..., :1] % 4)


def _kl(logp, logq):
    return (jnp.exp(logp) * (logp - logq)).sum(-1)


def _plain_js(x, live, p, q):
    logp, logq = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
    logm = jnp.log(BETA * jnp.exp(logp) + (1 - BETA) * jnp.exp(logq))
    return (live * 4 * (BETA * _kl(logp, logm) + (1 - BETA) * _kl(logq, logm)),)


FUNCTIONS = {
    "token_logprobs": Function(
        ("labels",),
        ("logprobs",),
        lambda x, logits, **options: (jlogp.token_logprobs(logits, x["labels"], **options),),
        lambda *args: _plain_stats(*args)[:1],
    ),
    "token_logprobs(support)": Function(
        ("labels", "ids"),
        ("logprobs",),
        lambda x, logits, **options: (jlogp.token_logprobs(logits, x["labels"], support=_support(x), **options),),
        lambda *args: _plain_stats_on_support(*args)[:1],
    ),
    "token_stats": Function(
        ("labels",), STATS, lambda x, logits, **options: jlogp.token_stats(logits, x["labels"], **options), _plain_stats
    ),
    "token_stats(support)": Function(
        ("labels", "ids"),
        STATS,
        lambda x, logits, **options: jlogp.token_stats(logits, x["labels"], support=_support(x), **options),
        _plain_stats_on_support,
    ),
    "token_entropy": Function(
        (),
        ("entropy",),
        lambda x, logits, **options: (jlogp.token_entropy(logits, **options),),
        lambda x, live, z: (-live * (jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1),),
    ),
    "token_loss(weighted)": _token_loss(lambda stats, advantages: -advantages * stats.logprobs),
    "token_loss(policy)": _token_loss(_policy_loss, "coefficient"),
    "token_loss(reweighted)": _token_loss(_reweighted_loss),
    "token_loss(sequence)": _token_loss(_sequence_loss, "coefficient"),
    "gather_logprobs": Function(
        ("ids",),
        ("logprobs",),
        lambda x, logits, **options: (jlogp.gather_logprobs(logits, x["ids"], **options),),
        _plain_gather,
    ),
    "top_logprobs": Function(
        (),
        ("logprobs", "ids"),
        lambda x, logits, **options: _top(*jlogp.top_logprobs(logits, 3, **options)),
        _plain_top,
    ),
    "sample_tokens": Function(("seed",), ("logprobs",), _sample, lambda x, live, z: (0 * z[..., 0],)),
    "sample_tokens(top_k)": Function(("seed",), ("logprobs",), _sample_of_two, _plain_sample_of_two),
    "sample_tokens(search)": Function(("seed",), ("logprobs",), _sample_after_a_search, _plain_sample_of_two),
    "token_stats(allowed)": Function(
        ("labels", "ids"),
        STATS,
        lambda x, logits, **options: jlogp.token_stats(logits, x["labels"], allowed=_allowed(x), **options),
        lambda x, live, z: _plain_stats(x, live, jnp.where(_allowed(x)[..., : z.shape[-1]], z, -100.0)),
    ),
    "kl_divergence": Function(
        (),
        ("divergence",),
        lambda x, p, q, **options: (jlogp.kl_divergence(p, q, **options),),
        lambda x, live, p, q: (live * _kl(jax.nn.log_softmax(p), jax.nn.log_softmax(q)),),
        heads=2,
    ),
    "js_divergence": Function(
        (),
        ("divergence",),
        lambda x, p, q, **options: (4 * jlogp.js_divergence(p, q, beta=BETA, **options),),
        _plain_js,
        heads=2,
    ),
    "materialize": Function(
        (),
        ("logits",),
        lambda x, logits, vocab_size: (logits.materialize(vocab_size),),
        lambda x, live, z: (z,),
        has_options=False,
    ),
}


def _heads(task, x):
    """Each head with its inputs. The second head reads the second model's."""
    return zip(task.heads, (x, {other_model(name): value for name, value in x.items()}), strict=False)


def _reduce(task, results):
    """One scalar from the results that are used. The sine makes the cotangents depend on the forward pass."""
    named = dict(zip(FUNCTIONS[task.function].results, results, strict=True))
    total = sum(weighted_sum(x) / (1 + i) for i, (name, x) in enumerate(named.items()) if name not in task.unused)
    return total + jnp.sin(total) / 4


def by_jlogp(task, x, **mesh_options):
    function = FUNCTIONS[task.function]
    options = {"vocab_size": VOCABULARIES[task.vocabulary][0]}
    if function.has_options:
        options |= mesh_options | {
            "mask": x["mask"] if task.masked else None,
            "temperature": TEMPERATURES[task.temperature](x),
            "implementation": implementation(task.tiles),
            # With this much room, the tiles are kept for the backward pass.
            "scratch_bytes": 2**31 if task.tiles and task.masked else None,
        }
    return _reduce(task, function.ours(x, *(_our_logits(*pair) for pair in _heads(task, x)), **options))


def by_formula(task, x):
    function = FUNCTIONS[task.function]
    temperature = jnp.asarray(TEMPERATURES[task.temperature](x), jnp.float32)
    temperature = temperature.reshape(temperature.shape + (1,) * (3 - temperature.ndim))
    logits = [_plain_logits(*pair)[..., VOCABULARIES[task.vocabulary][1]] / temperature for pair in _heads(task, x)]
    live = jnp.ones(logits[0].shape[:-1], jnp.float32)
    if task.masked:
        live = live * x["mask"]
    if "labels" in function.inputs:
        live = live * (x["labels"] >= 0)
    return _reduce(task, function.plain(x, live, *logits))
