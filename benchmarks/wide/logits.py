"""The functions of logits, lazy and as arrays."""

import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jlogp
from benchmarks import workload
from benchmarks.harness import Way
from benchmarks.wide import interfaces
from benchmarks.wide.interfaces import INTERFACES, Case, Cells

# Tokens, D, V, dtype, and the share of tokens that is masked. Nothing was tuned on these.
SHAPES = [
    (1, 768, 50_257, "bf16", 0.0),
    (16, 256, 262_144, "f32", 0.0),
    (64, 64, 32, "f32", 0.3),
    (200, 384, 8000, "f16", 0.0),
    (1000, 128, 1000, "bf16", 0.0),
    (2000, 256, 32_003, "bf16", 0.95),
    (16_384, 128, 260, "f32", 0.1),
    (16_384, 64, 4096, "bf16", 0.5),
]
K = 8


def at(logp, ids):
    return jnp.take_along_axis(logp, ids, -1)


def entropy(logp):
    return -(jnp.exp(logp) * logp).sum(-1)


def kl(p, q):
    return (jnp.exp(p) * (p - q)).sum(-1)


def js(p, q):
    m = jnp.logaddexp(p, q) - np.log(2)
    return (kl(p, m) + kl(q, m)) / 2


def ids_near(labels):
    """The label and K - 1 others."""
    return labels[..., None] ^ jnp.arange(K)


def plain_sample(z, labels, other, top_k=None):
    z = z if top_k is None else jax.lax.top_k(z, top_k)[0]
    return at(jax.nn.log_softmax(z), jax.random.categorical(jax.random.key(0), z)[..., None])[..., 0]


log_softmax = jax.nn.log_softmax
# Ours, and the plain way: each from (logits, labels, other logits) to one number a token.
FUNCTIONS: dict[str, tuple[Callable, Callable]] = {
    "logprobs": (
        lambda z, y, q, **o: jlogp.token_logprobs(z, y, **o),
        lambda z, y, q: at(z, y[..., None])[..., 0] - jax.nn.logsumexp(z, -1),
    ),
    "stats": (
        lambda z, y, q, **o: sum(jlogp.token_stats(z, y, **o)[:2]),
        lambda z, y, q: at(log_softmax(z), y[..., None])[..., 0] + entropy(log_softmax(z)),
    ),
    "loss": (
        lambda z, y, q, **o: jlogp.token_loss(lambda stats: stats.logprobs, z, y, **o)[0],
        lambda z, y, q: at(z, y[..., None])[..., 0] - jax.nn.logsumexp(z, -1),
    ),
    "support": (
        lambda z, y, q, **o: jlogp.token_logprobs(z, y, support=ids_near(y), **o),
        lambda z, y, q: log_softmax(at(z, ids_near(y)))[..., 0],
    ),
    "gather": (
        lambda z, y, q, **o: jlogp.gather_logprobs(z, ids_near(y), **o).sum(-1),
        lambda z, y, q: at(log_softmax(z), ids_near(y)).sum(-1),
    ),
    "top": (
        lambda z, y, q, **o: jlogp.top_logprobs(z, K, **o)[0].sum(-1),
        lambda z, y, q: jax.lax.top_k(log_softmax(z), K)[0].sum(-1),
    ),
    "kl": (lambda z, y, q, **o: jlogp.kl_divergence(z, q, **o), lambda z, y, q: kl(log_softmax(z), log_softmax(q))),
    "js": (lambda z, y, q, **o: jlogp.js_divergence(z, q, **o), lambda z, y, q: js(log_softmax(z), log_softmax(q))),
    "sample": (lambda z, y, q, **o: jlogp.sample_tokens(jax.random.key(0), z, **o).logprobs, plain_sample),
    "sample-top-k": (
        lambda z, y, q, **o: jlogp.sample_tokens(jax.random.key(0), z, top_k=K, **o).logprobs,
        partial(plain_sample, top_k=K),
    ),
}


def ways(batch: workload.Batch, masked: float, function: str, lazy: bool, interface: str) -> dict[str, Way]:
    ours, plain = FUNCTIONS[function]
    options = {"vocab_axis": "x"} if interface == "mesh" else {}

    def our_total(x, head, labels, mask, other):
        z, q = (jlogp.lazy_logits(x, embedding=head) if lazy else x for x in (x, other))
        return ours(z, labels, q, mask=mask, **options).sum()

    def plain_total(x, head, labels, mask, other):
        z, q = (jnp.dot(x, head.T, preferred_element_type="f") if lazy else x.astype("f") for x in (x, other))
        return jnp.where(mask, plain(z, labels, q), 0).sum()

    x, mask = batch.hidden if lazy else batch.logits, np.random.default_rng(0).random(batch.tokens) >= masked
    labels, spec = batch.labels % (batch.vocab // K * K), P() if lazy else P(None, "x")
    arguments = x, batch.embedding if lazy else jnp.zeros(2), labels, jnp.asarray(mask), x[..., ::-1]
    random = function.startswith("sample")
    batched, specs = (True, False, True, True, True), (spec, P("x"), P(), P(), spec)
    case = Case(our_total, plain_total, arguments, batched, 0 if random else 1 + lazy, specs, not random)
    return interfaces.ways(case, interface)


def cells() -> Cells:
    """`token_logprobs` takes every interface. The others take `jit` and `grad`, and the rest in turn."""
    for i, (*shape, masked) in enumerate(SHAPES):
        batch = workload.Batch(*shape)
        others = ("eager",) if (batch.tokens | batch.vocab) % 2 else ("eager", "vmap", "mesh", "pmap")
        for (j, function), (k, kind) in itertools.product(enumerate(FUNCTIONS), enumerate(("lazy", "array"))):
            chosen = ["jit", *(others if function == "logprobs" else [others[(i + j + 2 * k) % len(others)]])]
            chosen += [] if function.startswith("sample") else ["grad"]
            for interface in filter(chosen.__contains__, INTERFACES):
                name = f"{function}/{kind}/{interface}/{'x'.join(map(str, shape))}"
                yield name, partial(ways, batch, masked, function, kind == "lazy", interface)
