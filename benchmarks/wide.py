"""Every function of logits beside the plain way to write it, over many shapes, dtypes, masks and interfaces.

Cells are named function/logits/interface/shape, and the table ends with the worst ratios.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jlogp
from benchmarks import core, harness, workload
from benchmarks.harness import Way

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
OTHER_INTERFACES = ("eager", "vmap", "mesh", "pmap")  # For token_logprobs; all but the first with gradients.


def totals(function: str, lazy: bool, **options) -> list[Callable]:
    ours, plain = FUNCTIONS[function]

    def our_total(x, head, labels, mask, other):
        z, q = (jlogp.lazy_logits(x, embedding=head) if lazy else x for x in (x, other))
        return ours(z, labels, q, mask=mask, **options).sum()

    def plain_total(x, head, labels, mask, other):
        z, q = (jnp.dot(x, head.T, preferred_element_type="f") if lazy else x.astype("f") for x in (x, other))
        return jnp.where(mask, plain(z, labels, q), 0).sum()

    return [our_total, plain_total]


def ways(batch: workload.Batch, masked: float, function: str, lazy: bool, interface: str) -> dict[str, Way]:
    x, mask = batch.hidden if lazy else batch.logits, np.random.default_rng(0).random(batch.tokens) >= masked
    labels = batch.labels % (batch.vocab // K * K)
    arguments = [x, batch.embedding if lazy else jnp.zeros(2), labels, jnp.asarray(mask), x[..., ::-1]]
    functions, rows = totals(function, lazy, **{"vocab_axis": "tp"} if interface == "mesh" else {}), (0, None, 0, 0, 0)
    if interface in ("vmap", "pmap"):
        arguments = [
            a if axis is None else a.reshape(2, -1, *a.shape[1:]) for a, axis in zip(arguments, rows, strict=True)
        ]
    if interface == "vmap":
        functions = [jax.vmap(fn, rows) for fn in functions]
    if interface == "mesh":
        mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ("tp",)), P() if lazy else P(None, "tp")
        arguments = jax.device_put(arguments, [jax.NamedSharding(mesh, s) for s in (spec, P("tp"), P(), P(), spec)])
    if interface not in ("jit", "eager"):
        functions = [core.differentiated(fn, 1 + lazy) for fn in functions]
    if interface == "pmap":
        functions = [jax.pmap(fn, in_axes=rows) for fn in functions]
    how = {"jit": interface not in ("eager", "pmap"), "check": not function.startswith("sample")}
    return {name: Way(fn, *arguments, **how) for name, fn in zip(("jlogp", "plain"), functions, strict=True)}


def cells() -> Iterator[tuple[str, Callable[[], dict[str, Way]]]]:
    for *shape, masked in SHAPES:
        batch = workload.Batch(*shape)
        uses = [(name, how) for name in FUNCTIONS for how in ("jit", "grad") if how == "jit" or "sample" not in name]
        uses += [
            ("logprobs", how) for how in OTHER_INTERFACES if how == "eager" or not (batch.tokens | batch.vocab) % 2
        ]
        for (function, interface), kind in itertools.product(uses, ("lazy", "array")):
            name = f"{function}/{kind}/{interface}/{'x'.join(map(str, shape))}"
            yield name, partial(ways, batch, masked, function, kind == "lazy", interface)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", nargs="+", default=[""], metavar="GLOB", help="run the cells whose names start so")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", 2)
    print(harness.machine())
    rows = []
    for name, make in cells():
        if workload.matches(name, flags.cells):
            ours, plain = harness.compare(make(), rounds=flags.rounds, tolerance=5e-2).values()
            compiles = ("" if r.compile_seconds is None else f"{r.compile_seconds:.2f}" for r in (ours, plain))
            times = map(harness.milliseconds, (ours.seconds, plain.seconds))
            rows.append([name, *times, f"{ours.seconds / plain.seconds:.2f}", *compiles])
            print(*rows[-1], flush=True)
    rows.sort(key=lambda row: float(row[3]))
    print(harness.table(["Cell", "jlogp, ms", "Plain, ms", "jlogp / plain", "Compile, s", "Plain"], rows))
