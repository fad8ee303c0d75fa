"""Every public function and module beside the plain way to write it, over many shapes, dtypes, masks and interfaces.

Cells are named function/kind/interface/shape. The report ends with each function's ratios, and the worst cells.
"""

import argparse
import collections
import itertools
import statistics

import jax

from benchmarks import harness, workload
from benchmarks.wide import logits, lora, utilities

GROUPS = (logits, lora, utilities)
CLOSE = 1.2  # A ratio above this counts as slower than the plain way.


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", nargs="+", default=[""], metavar="GLOB", help="run the cells whose names start so")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", 2)
    print(harness.machine())
    print("cell, our ms, plain ms, ratio, our compile s, plain compile s")
    ratios = collections.defaultdict(dict)
    for name, make in itertools.chain.from_iterable(group.cells() for group in GROUPS):
        if workload.matches(name, flags.cells):
            ours, plain = harness.compare(make(), rounds=flags.rounds, tolerance=5e-2).values()
            ratio = ratios[harness.peer(name)][name] = ours.seconds / plain.seconds
            times = map(harness.milliseconds, (ours.seconds, plain.seconds))
            compiles = ("-" if r.compile_seconds is None else f"{r.compile_seconds:.2f}" for r in (ours, plain))
            print(name, *times, f"{ratio:.2f}", *compiles, flush=True)
    header = ["Function", "Cells", f"Over {CLOSE}", "Median", "Worst", "Worst cell"]
    print(harness.table(header, (summary(*item) for item in ratios.items())))


def summary(function: str, ratios: dict[str, float]) -> list[object]:
    worst, median = max(ratios, key=ratios.__getitem__), statistics.median(ratios.values())
    slower = sum(ratio > CLOSE for ratio in ratios.values())
    return [function, len(ratios), slower, f"{median:.2f}", f"{ratios[worst]:.2f}", worst]
