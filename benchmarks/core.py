"""`token_logprobs` against its peers. The cells:

lazy/{forward,frozen,trained}/{all,half}     from hidden states; frozen and trained are gradients, by the head's part
array/{bf16,f32}/{forward,grad}/{all,half}   from given logits
small/{lazy,array}/...                       8 tokens and V 1000, against the plain formula
memory/{8192,81920}/{lazy,array}/...         scratch memory at D 2304 and V 256,000, by compiling only
"""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jlogp
from benchmarks import peers, workload
from benchmarks.harness import Way
from benchmarks.workload import MASKS, Batch, Cell

LAZY_MODES = {"forward": 0, "frozen": 1, "trained": 2}  # how many of (hidden, head) get a gradient
ARRAY_MODES = {"forward": 0, "grad": 1}


def differentiated(logprobs: Callable, gradients: int) -> Callable:
    """`logprobs` itself, or its sum with the gradients of its first arguments."""
    if not gradients:
        return logprobs
    return jax.value_and_grad(lambda *args: logprobs(*args).sum(), argnums=tuple(range(gradients)))


def lazy_way(logprobs: Callable, layout: str, batch: Batch, gradients: int, live: str, check: bool = True) -> Way:
    def as_embedding(output):
        total, (d_hidden, d_kernel) = output
        return total, (d_hidden, d_kernel.T)

    view = as_embedding if gradients == 2 and layout == "kernel" else lambda output: output
    arguments = batch.hidden, batch.head(layout), batch.labels, batch.mask(live)
    return Way(differentiated(logprobs, gradients), *arguments, view=view, check=check)


def lazy_peer_ways(batch: Batch, gradients: int, live: str) -> dict[str, Way]:
    return {
        # jax-cce has no per-token output to check; its total is checked along with its gradients.
        name: lazy_way(fn, layout, batch, gradients, live, check=bool(gradients) or not name.startswith("jax-cce"))
        for name, (fn, layout) in peers.lazy_peers().items()
    }


def ours_lazy(layout, hidden, head, labels, mask, **options):
    return jlogp.token_logprobs(jlogp.lazy_logits(hidden, **{layout: head}), labels, mask=mask, **options)


def ours_array(logits, labels, mask):
    return jlogp.token_logprobs(logits, labels, mask=mask)


def plain_array(logits, labels, mask):
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return jnp.where(mask, jnp.take_along_axis(logprobs, labels[:, None], -1)[:, 0], 0)


def plain_lazy(layout, hidden, head, labels, mask):
    return plain_array(peers.full_logits(hidden, head, layout), labels, mask)


def lazy_ways(batch: Batch, gradients: int, live: str, flags: argparse.Namespace) -> dict[str, Way]:
    ways = {"jlogp": lazy_way(partial(ours_lazy, flags.layout), flags.layout, batch, gradients, live)}
    if gradients == 2 and not batch.abstract:
        roomy = partial(ours_lazy, flags.layout, scratch_bytes=2**35)
        ways["jlogp, kept tiles"] = lazy_way(roomy, flags.layout, batch, gradients, live)
    ways |= lazy_peer_ways(batch, gradients, live)
    if "torch" in flags.peers and not batch.abstract:
        ways["torch"] = peers.torch_way((batch.hidden, batch.embedding), batch.labels, batch.mask(live), gradients)
    return ways | workload.matmul_probes(batch)


def array_ways(batch: Batch, gradients: int, live: str, flags: argparse.Namespace) -> dict[str, Way]:
    arguments = batch.logits, batch.labels, batch.mask(live)
    functions = {"jlogp": ours_array, "optax": peers.optax_logprobs}
    ways = {name: Way(differentiated(fn, gradients), *arguments) for name, fn in functions.items()}
    if batch.abstract:
        return ways
    if "torch" in flags.peers:
        ways["torch"] = peers.torch_way(arguments[:1], *arguments[1:], gradients)
    # The logits' bytes as f32, which needs no conversion: one read of them, and for a gradient one write.
    words = jnp.ones((batch.tokens, batch.logits.nbytes // batch.tokens // 4), jnp.float32)
    probes = {"copy": jnp.negative} if gradients else {"sum": partial(jnp.sum, axis=1), "max": partial(jnp.max, axis=1)}
    return ways | {f"limit/{name}": Way(probe, words, check=False) for name, probe in probes.items()}


def small_lazy_ways(batch: Batch, gradients: int, layout: str) -> dict[str, Way]:
    functions = {"jlogp": ours_lazy, "plain": plain_lazy}
    return {name: lazy_way(partial(fn, layout), layout, batch, gradients, "all") for name, fn in functions.items()}


def small_array_ways(batch: Batch, gradients: int) -> dict[str, Way]:
    arguments = batch.logits, batch.labels, batch.mask("all")
    functions = {"jlogp": ours_array, "plain": plain_array}
    return {name: Way(differentiated(fn, gradients), *arguments) for name, fn in functions.items()}


def speed_cells(batch: Batch, flags: argparse.Namespace) -> Iterator[Cell]:
    for (mode, gradients), live in itertools.product(LAZY_MODES.items(), MASKS):
        limit = workload.matmul_limit(batch, 1 + gradients, live)
        yield Cell(f"lazy/{mode}/{live}", partial(lazy_ways, batch, gradients, live, flags), limit)
    for dtype in ("bf16", "f32"):
        given = dataclasses.replace(batch, dtype=dtype)
        for (mode, gradients), live in itertools.product(ARRAY_MODES.items(), MASKS):
            limit = 1.0 if gradients else float(given.mask(live).mean())  # a gradient is written whole
            yield Cell(f"array/{dtype}/{mode}/{live}", partial(array_ways, given, gradients, live, flags), limit)


def small_cells(batch: Batch, flags: argparse.Namespace) -> Iterator[Cell]:
    for mode, gradients in LAZY_MODES.items():
        yield Cell(f"small/lazy/{mode}", partial(small_lazy_ways, batch, gradients, flags.layout))
    for mode, gradients in ARRAY_MODES.items():
        yield Cell(f"small/array/{mode}", partial(small_array_ways, batch, gradients))


def memory_cells(batch: Batch, flags: argparse.Namespace) -> Iterator[Cell]:
    for kind, ways, modes in [("lazy", lazy_ways, LAZY_MODES), ("array", array_ways, ARRAY_MODES)]:
        for mode, gradients in modes.items():
            yield Cell(f"memory/{batch.tokens}/{kind}/{mode}", partial(ways, batch, gradients, "half", flags))


def main(argv: list[str]) -> None:
    flags = workload.parse(__doc__, argv)
    for shape in flags.shape:
        batch = Batch(*shape, flags.dtype)
        workload.time_cells(batch, speed_cells(batch, flags), flags)
    batch = Batch(8, 64, 1000, flags.dtype)
    workload.time_cells(batch, small_cells(batch, flags), flags)
    for tokens in (8192, 81_920):
        batch = Batch(tokens, 2304, 256_000, flags.dtype, abstract=True)
        workload.measure_scratch(batch, memory_cells(batch, flags), flags)
