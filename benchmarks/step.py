"""The rest of an RL or distillation step, against the plain JAX ways to the same result. The cells:

loss/{all,half}                    `token_loss` with the gradients of the hidden states and a trained head
kl/{forward,reverse}/{all,half}    KL(teacher || student) and its reverse, with the student's gradient, head frozen
top/{lazy,array}/{all,half}        `top_logprobs` with k 20
memory/...                         scratch memory at 8192 tokens, D 2304 and V 256,000, by compiling only

The peer "scan-fused" differentiates each chunk as it goes, so it recomputes nothing.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import optax

import jlogp
from benchmarks import core, peers, workload
from benchmarks.harness import Way
from benchmarks.workload import MASKS, Batch, Cell

TOP_K = 20


def fused_scan(fn: Callable, rows: int, weights: tuple, first: jax.Array, *rest: jax.Array) -> tuple:
    """The sum of `fn(first, *rest, *weights)` over chunks of rows, and its gradients in `first` and `weights`."""

    def add_chunk(d_weights, chunk):
        def total(x, weights):
            return fn(x, *chunk[1:], *weights).sum()

        value, (d_first, d_chunk) = jax.value_and_grad(total, (0, 1))(chunk[0], weights)
        return jax.tree.map(jnp.add, d_weights, d_chunk), (value, d_first)

    def split(x):  # the mask is among `rest`, and its padding switches the added rows off
        return jnp.pad(x, [(0, -len(x) % rows)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, rows, *x.shape[1:])

    zeros = jax.tree.map(jnp.zeros_like, weights)
    d_weights, (values, d_first) = jax.lax.scan(add_chunk, zeros, [split(x) for x in (first, *rest)])
    return values.sum(), (d_first.reshape(-1, first.shape[-1])[: len(first)], *d_weights)


def loss_ways(batch: Batch, live: str, flags: argparse.Namespace) -> dict[str, Way]:
    def ours(hidden, head, labels, mask):
        logits = jlogp.lazy_logits(hidden, **{flags.layout: head})
        return jlogp.token_loss(lambda stats: stats.logprobs, logits, labels, mask=mask)[0]

    def fused(layout, rows, hidden, head, labels, mask):
        def chunk(hidden, labels, mask, head):
            return peers.optax_logprobs(peers.full_logits(hidden, head, layout), labels, mask)

        return fused_scan(chunk, rows, (head,), hidden, labels, mask)

    ways = {"jlogp": core.lazy_way(ours, flags.layout, batch, 2, live)} | core.lazy_peer_ways(batch, 2, live)
    for rows, layout in peers.SCAN_SETTINGS:
        whole = ways[f"optax/{layout}"]
        ways[f"scan-fused/{rows} {layout}"] = Way(partial(fused, layout, rows), *whole.args, view=whole.view)
    return ways | workload.matmul_probes(batch)


def kl_ways(student: Batch, teacher: Batch, direction: str, live: str, flags: argparse.Namespace) -> dict[str, Way]:
    def ordered(of_student, of_teacher):
        return (of_teacher, of_student) if direction == "forward" else (of_student, of_teacher)

    def ours(hidden, teacher_hidden, mask, heads):
        pair = [jlogp.lazy_logits(x, **{flags.layout: w}) for x, w in zip((hidden, teacher_hidden), heads, strict=True)]
        return jlogp.kl_divergence(*ordered(*pair), mask=mask)

    def whole(layout, hidden, teacher_hidden, mask, heads):
        pair = [peers.full_logits(x, w, layout) for x, w in zip((hidden, teacher_hidden), heads, strict=True)]
        log_p, log_q = map(jax.nn.log_softmax, ordered(*pair))
        return jnp.where(mask, optax.losses.kl_divergence_with_log_targets(log_q, log_p), 0)

    def scan(layout, rows, hidden, teacher_hidden, mask, heads):
        return peers.in_chunks(partial(whole, layout, heads=heads), rows, hidden, teacher_hidden, mask)

    def fused(layout, rows, hidden, teacher_hidden, mask, heads):
        return fused_scan(partial(whole, layout, heads=heads), rows, (), hidden, teacher_hidden, mask)

    def way(fn, layout):
        return Way(fn, student.hidden, teacher.hidden, student.mask(live), (student.head(layout), teacher.head(layout)))

    ways = {"jlogp": way(core.differentiated(ours, 1), flags.layout)}
    for layout in peers.LAYOUTS:
        ways[f"optax/{layout}"] = way(core.differentiated(partial(whole, layout), 1), layout)
    for rows, layout in peers.SCAN_SETTINGS:
        ways[f"scan/{rows} {layout}"] = way(core.differentiated(partial(scan, layout, rows), 1), layout)
        ways[f"scan-fused/{rows} {layout}"] = way(partial(fused, layout, rows), layout)
    return ways | workload.matmul_probes(student)


def plain_top(logits, mask):
    logits = logits.astype(jnp.float32)
    values, ids = jax.lax.top_k(logits, TOP_K)
    return jnp.where(mask[..., None], values - jax.nn.logsumexp(logits, -1, keepdims=True), 0), ids


def top_way(fn: Callable, *arguments: jax.Array) -> Way:
    return Way(fn, *arguments, view=lambda output: output[0])  # ids may differ where logits tie


def lazy_top_ways(batch: Batch, live: str, flags: argparse.Namespace) -> dict[str, Way]:
    def ours(hidden, mask, head):
        return jlogp.top_logprobs(jlogp.lazy_logits(hidden, **{flags.layout: head}), TOP_K, mask=mask)

    def whole(layout, hidden, mask, head):
        return plain_top(peers.full_logits(hidden, head, layout), mask)

    def scan(layout, rows, hidden, mask, head):
        return peers.in_chunks(partial(whole, layout, head=head), rows, hidden, mask)

    functions = {"jlogp": (ours, flags.layout)}
    functions |= {f"plain/{layout}": (partial(whole, layout), layout) for layout in peers.LAYOUTS}
    functions |= {f"scan/{n} {layout}": (partial(scan, layout, n), layout) for n, layout in peers.SCAN_SETTINGS}
    ways = {
        name: top_way(fn, batch.hidden, batch.mask(live), batch.head(layout))
        for name, (fn, layout) in functions.items()
    }
    return ways | workload.matmul_probes(batch)


def array_top_ways(batch: Batch, live: str) -> dict[str, Way]:
    functions = {"jlogp": lambda logits, mask: jlogp.top_logprobs(logits, TOP_K, mask=mask), "plain": plain_top}
    functions |= {f"scan/{rows}": partial(peers.in_chunks, plain_top, rows) for rows in (4, 32)}
    return {name: top_way(fn, batch.logits, batch.mask(live)) for name, fn in functions.items()}


def cells(batch: Batch, masks: tuple[str, ...], flags: argparse.Namespace) -> Iterator[Cell]:
    teacher, limit = dataclasses.replace(batch, seed=1), partial(workload.matmul_limit, batch)
    for live in masks:
        yield Cell(f"loss/{live}", partial(loss_ways, batch, live, flags), limit(3, live))
        for direction in ("forward", "reverse"):
            yield Cell(
                f"kl/{direction}/{live}", partial(kl_ways, batch, teacher, direction, live, flags), limit(3, live)
            )
        yield Cell(f"top/lazy/{live}", partial(lazy_top_ways, batch, live, flags), limit(1, live))
        yield Cell(f"top/array/{live}", partial(array_top_ways, batch, live))


def main(argv: list[str]) -> None:
    flags = workload.parse(__doc__, argv)
    for shape in flags.shape:
        batch = Batch(*shape, flags.dtype)
        workload.time_cells(batch, cells(batch, MASKS, flags), flags)
    batch = Batch(8192, 2304, 256_000, flags.dtype, abstract=True)
    large = [Cell(f"memory/{cell.name.removesuffix('/half')}", cell.ways) for cell in cells(batch, ("half",), flags)]
    workload.measure_scratch(batch, large, flags)
