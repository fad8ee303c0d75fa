"""Vocabulary-parallel `token_logprobs` beside the plain formula under `jit`.

By default, times a frozen head with its gradient on two devices, and on a mesh of one. With --traffic, compiles for
eight devices at 65,536 tokens, D 8192 and V 262,144, and prints each device's scratch memory and bytes sent.
"""

import argparse
import math
import re
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jlogp
from benchmarks import core, harness, peers, workload
from benchmarks.harness import MIB, Way

# The mesh's (fsdp, tp) sizes, and the specs of the hidden states and the kernel.
LAYOUTS = {
    "tp 8": ((1, 8), P("fsdp"), P(None, "tp")),
    "SkyRL, fsdp 2 x tp 4": ((2, 4), P("fsdp"), P(None, "tp")),
    "Tunix, fsdp 2 x tp 4": ((2, 4), P("fsdp", "tp"), P("fsdp", "tp")),
}
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\((.*)"
)


def ours(layout, hidden, head, labels, mask):
    return jlogp.token_logprobs(jlogp.lazy_logits(hidden, **{layout: head}), labels, mask=mask, vocab_axis="tp")


def plain(layout, hidden, head, labels, mask):
    return peers.optax_logprobs(peers.full_logits(hidden, head, layout), labels, mask)


def timed_ways(batch: workload.Batch, devices: int, live: str) -> dict[str, Way]:
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("tp",))

    def way(fn, layout):
        specs = P(), P("tp") if layout == "embedding" else P(None, "tp"), P(), P()
        arguments = batch.hidden, batch.head(layout), batch.labels, batch.mask(live)
        placed = jax.device_put(arguments, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
        return Way(core.differentiated(partial(fn, layout), 1), *placed)

    if devices == 1:
        alone = core.lazy_way(partial(core.ours_lazy, "embedding"), "embedding", batch, 1, live)
        return {"jlogp": way(ours, "embedding"), "no mesh": alone}
    return {"jlogp": way(ours, "embedding")} | {f"plain/{layout}": way(plain, layout) for layout in peers.LAYOUTS}


def bytes_sent(program: str) -> float:
    """By one device, if each collective runs as a ring."""
    total = 0.0
    for result, kind, rest in COLLECTIVE.findall(program):
        result = re.sub(r"^\(\(.*?\), ", "", result)  # An asynchronous one lists its operands first.
        arrays = re.findall(r"[a-z](\d+)\[([\d,]*)\]", result)
        sizes = [int(bits) // 8 * math.prod(int(n) for n in dims.split(",") if n) for bits, dims in arrays]
        n = group_size(rest)
        share = {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1, "collective-permute": 1}.get(kind, (n - 1) / n)
        total += share * sum(sizes)
    return total


def group_size(attributes: str) -> int:
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", attributes):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(iota[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes):
        sizes = dict(re.findall(r"('\w+')=(\d+)", named[1]))
        return math.prod(int(sizes[axis]) for axis in named[2].split(","))
    return 2


def traffic(devices: Sequence[jax.Device], tokens: int = 65_536, width: int = 8192, vocab: int = 262_144) -> str:
    rows = []
    for name, (sizes, hidden, kernel) in LAYOUTS.items():
        mesh = jax.sharding.Mesh(np.reshape(devices, sizes), ("fsdp", "tp"))
        types = [((tokens, width), jnp.bfloat16, hidden), ((width, vocab), jnp.bfloat16, kernel)]
        types += [((tokens,), dtype, P("fsdp")) for dtype in (jnp.int32, bool)]
        arguments = [jax.ShapeDtypeStruct(s, dtype, sharding=jax.NamedSharding(mesh, spec)) for s, dtype, spec in types]
        for mode, gradients in core.LAZY_MODES.items():
            programs = [
                jax.jit(core.differentiated(partial(fn, "kernel"), gradients)).lower(*arguments).compile()
                for fn in (ours, plain)
            ]
            scratch = [program.memory_analysis().temp_size_in_bytes / MIB for program in programs]
            sent = [bytes_sent(program.as_text()) / MIB for program in programs]
            rows.append(
                [
                    name,
                    mode,
                    *(f"{x:,.0f}" for x in scratch),
                    f"{scratch[1] / scratch[0]:.1f}x",
                    *(f"{x:,.1f}" for x in sent),
                ]
            )
    return harness.table(["Mesh", "Head", "Scratch, MiB", "Plain", "Ratio", "Sent, MiB", "Plain"], rows)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traffic", action="store_true")
    parser.add_argument("--shape", nargs=3, type=int, metavar=("TOKENS", "D", "V"))
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", 8 if flags.traffic else 2)
    print(harness.machine())
    if flags.traffic:
        print(traffic(jax.devices()[:8], *flags.shape or ()))
        return
    batch = workload.Batch(*flags.shape or workload.MAIN_SHAPE)
    cells = {"2 devices/all": (2, "all"), "2 devices/half": (2, "half"), "1 device/all": (1, "all")}
    print(
        harness.report(
            {name: harness.compare(timed_ways(batch, *cell), rounds=flags.rounds) for name, cell in cells.items()}
        )
    )
