"""LoRA layers, of rank 16 unless a cell says otherwise. The cells:

head/{logprobs,loss}                  an adapter on a frozen head, with its gradients, against the plain formula
head/stack                            4 sequences against a stack of 32 adapters of rank 32, and against one of 4
single/{long,decode}/{forward,grad}   LoRADense against nnx.LoRALinear, at 4096 x 4096
mixed/{long,packed,decode...}/...     32 adapters in one batch at 4096 x 4096, against one adapter and other ways to mix
memory                                the head cells' scratch memory at D 2304 and V 256,000, by compiling only
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jlogp
from benchmarks import harness, workload
from benchmarks.harness import MIB, Way
from benchmarks.workload import Batch
from jlogp._base.shapes import per_token
from jlogp.lora import LoRADense, LoRAHead

RANK, ADAPTERS, WIDTH = 16, 32, 4096
ONE_ADAPTER = "one adapter"
BATCHES = {  # the shape of the tokens, and each sequence's or token's adapter
    "long": ((8, 256), np.arange(8) * 4),
    "packed": ((1, 2048), np.repeat(np.arange(32), np.random.default_rng(0).multinomial(2048, [1 / 32] * 32))[None]),
    "decode": ((32, 1), np.random.default_rng(0).permutation(32)),
    "decode-8": ((8, 1), np.arange(8) * 4),
    "decode-128": ((128, 1), np.random.default_rng(0).integers(32, size=128)),
    "decode-128-skewed": ((128, 1), np.random.default_rng(0).zipf(1.5, size=128) % 32),
}


def noise(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, scale: float = 1.0) -> jax.Array:
    return jnp.asarray((scale * np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype))


def with_noise(layer):
    """A new adapter adds nothing, which would make any two ways agree."""
    layer.lora_b[...] = noise(1, layer.lora_b.shape, layer.lora_b.dtype, 0.2)
    return layer


def way(fn: Callable, module: nnx.Module, x: jax.Array, *rest, grad: bool = True, check: bool = True) -> Way:
    """`fn(module, x, *rest)`; with `grad`, also the gradients of the adapter and of `x`."""
    graphdef, adapter, frozen = nnx.split(module, nnx.LoRAParam, ...)

    def run(adapter, frozen, x, *rest):
        def forward(adapter, x):
            return fn(nnx.merge(graphdef, adapter, frozen), x, *rest)

        if not grad:
            return forward(adapter, x)
        y, pull_back = jax.vjp(forward, adapter, x)
        return y, pull_back(y)

    return Way(run, adapter, frozen, x, *rest, check=check)


def fused_logprobs(head, hidden, labels):
    return jlogp.token_logprobs(head(hidden), labels)


def fused_loss(head, hidden, labels):
    return jlogp.token_loss(lambda stats: stats.logprobs, head(hidden), labels)[0]


def plain_logprobs(head, hidden, labels):
    product = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    weight = head.base.embedding[...].T if isinstance(head.base, nnx.Embed) else head.base.kernel[...]
    logits = product(hidden, weight) + product(product(hidden, head.lora_a[...]), head.lora_b[...])
    return jnp.take_along_axis(logits, labels[:, None], -1)[:, 0] - jax.nn.logsumexp(logits, -1)


HEAD_CALLS = {
    "logprobs": (fused_logprobs, plain_logprobs),
    "loss": (fused_loss, lambda *arguments: plain_logprobs(*arguments).sum()),
}


def make_head(batch: Batch, layout: str) -> LoRAHead:
    options = {"param_dtype": workload.DTYPES[batch.dtype]}
    kind = functools.partial(nnx.Embed, batch.vocab, batch.width)
    if layout == "kernel":
        kind = functools.partial(nnx.Linear, batch.width, batch.vocab, use_bias=False)
    if batch.abstract:
        return nnx.eval_shape(lambda: LoRAHead(kind(**options, rngs=nnx.Rngs(0)), RANK))
    return with_noise(
        LoRAHead(kind(**options, **{f"{layout}_init": lambda *_: batch.head(layout)}, rngs=nnx.Rngs(0)), RANK)
    )


def head_ways(batch: Batch, layout: str, call: str) -> dict[str, Way]:
    ours, theirs = HEAD_CALLS[call]
    heads = {name: make_head(batch, name) for name in ("embedding", "kernel")}
    plain = {f"plain/{name}": way(theirs, head, batch.hidden, batch.labels) for name, head in heads.items()}
    return {"jlogp": way(ours, heads[layout], batch.hidden, batch.labels)} | plain


@functools.cache
def dense_layers(dtype: jnp.dtype) -> tuple[LoRADense, LoRADense, nnx.LoRALinear]:
    """A stack, one adapter, and that adapter in Flax's layer, all in `dtype` and over one kernel."""
    kernel = noise(2, (WIDTH, WIDTH), dtype, WIDTH**-0.5)
    options = {"use_bias": False, "kernel_init": lambda *_: kernel, "rngs": nnx.Rngs(0)}
    base = nnx.Linear(WIDTH, WIDTH, **options)
    stack, single = (with_noise(LoRADense(base, RANK, num_adapters=n, param_dtype=dtype)) for n in (ADAPTERS, None))
    flax = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=RANK, **options)
    flax.lora.lora_a, flax.lora.lora_b = single.lora_a, single.lora_b
    return stack, single, flax


def gathered(layer, x, ids):
    """Each token's own copy of its adapter."""
    ids = per_token(ids, x.shape[:-1])
    low = jnp.einsum("btd,btdr->btr", x, layer.lora_a[...][ids])
    return layer.base(x) + jnp.einsum("btr,btrf->btf", low, layer.lora_b[...][ids])


def ragged(layer, x, ids):
    ids = per_token(ids, x.shape[:-1]).ravel()
    order, sizes = jnp.argsort(ids), jnp.bincount(ids, length=ADAPTERS)
    low = jax.lax.ragged_dot(x.reshape(-1, WIDTH)[order], layer.lora_a[...], sizes)
    return layer.base(x) + jax.lax.ragged_dot(low, layer.lora_b[...], sizes)[jnp.argsort(order)].reshape(x.shape)


def stack_ways(batch: Batch) -> dict[str, Way]:
    labels = batch.labels[: batch.tokens // 4 * 4].reshape(4, -1)

    def total(hidden, a, b, table, ids):
        logits = jlogp.lazy_logits(hidden, embedding=table, lora=jlogp.LoRAWeights(a, b, 1.0, ids))
        return jlogp.token_logprobs(logits, labels).sum()

    hidden = batch.hidden[: batch.tokens // 4 * 4].reshape(4, -1, batch.width)
    a, b = noise(1, (32, batch.width, 32), hidden.dtype, 0.03), noise(2, (32, 32, batch.vocab), hidden.dtype, 0.1)
    return {
        name: Way(total, hidden, a[:slots], b[:slots], batch.embedding, jnp.arange(4))
        for name, slots in {"jlogp": 32, "4 slots": 4}.items()
    }


def single_ways(dtype: jnp.dtype, name: str, grad: bool) -> dict[str, Way]:
    (_, single, flax), x = dense_layers(dtype), noise(3, (*BATCHES[name][0], WIDTH), dtype)
    layers = {"jlogp": single, "nnx.LoRALinear": flax}
    return {name: way(lambda layer, x: layer(x), layer, x, grad=grad) for name, layer in layers.items()}


def mixed_ways(dtype: jnp.dtype, name: str, grad: bool) -> dict[str, Way]:
    (stack, single, _), (tokens, ids) = dense_layers(dtype), BATCHES[name]
    x, ids = noise(3, (*tokens, WIDTH), dtype), jnp.asarray(ids)
    peers = {} if grad else {"gather per token": gathered, "lax.ragged_dot": ragged}
    return {
        "jlogp": way(lambda layer, x, ids: layer(x, adapter_ids=ids), stack, x, ids, grad=grad),
        ONE_ADAPTER: way(lambda layer, x: layer(x), single, x, grad=grad, check=False),
    } | {name: way(fn, stack, x, ids, grad=False) for name, fn in peers.items()}


def cells(flags) -> Iterator[tuple[str, Callable[[], dict[str, Way]]]]:
    dtype, modes = workload.DTYPES[flags.dtype], {"forward": False, "grad": True}
    for shape, call in itertools.product(flags.shape, HEAD_CALLS):
        name = f"head/{call}/{'x'.join(map(str, shape))}"
        yield name, functools.partial(head_ways, Batch(*shape, flags.dtype), flags.layout, call)
    for shape in flags.shape:
        yield f"head/stack/{'x'.join(map(str, shape))}", functools.partial(stack_ways, Batch(*shape, flags.dtype))
    for name in ("long", "decode"):
        for mode, grad in modes.items():
            yield f"single/{name}/{mode}", functools.partial(single_ways, dtype, name, grad)
    for name in BATCHES:
        for mode, grad in modes.items():
            if not (grad and name.startswith("decode")):
                yield f"mixed/{name}/{mode}", functools.partial(mixed_ways, dtype, name, grad)


def print_memory(flags) -> None:
    rows = []
    for call, tokens in itertools.product(HEAD_CALLS, (8192, 81_920)):
        ways = head_ways(Batch(tokens, 2304, 256_000, flags.dtype, abstract=True), flags.layout, call)
        ours, *plain = (harness.scratch_bytes(way.fn, *way.args) / MIB for way in ways.values())
        rows.append([call, *(f"{n:,.0f}" for n in (tokens, ours, 128 + 2 * 4 * tokens * 2304 / MIB, min(plain)))])
    print(harness.table(["Call", "Tokens", "jlogp, MiB", "Bound, MiB", "Plain, MiB"], rows))


def main(argv: list[str]) -> None:
    flags = workload.parse(__doc__, argv)
    for name, ways in cells(flags):
        if workload.matches(name, flags.cells):
            results = harness.compare(ways(), rounds=flags.rounds, tolerance=5e-2)
            print(harness.report({name: results}))
            if ONE_ADAPTER in results:
                print(f"The mixed batch takes {results['jlogp'].seconds / results[ONE_ADAPTER].seconds:.2f}x as long.")
            print(flush=True)
    if workload.matches("memory", flags.cells):
        print_memory(flags)
