"""Run many random programs, report each one that fails, and count what was covered."""

import argparse
import collections
import gc
import itertools
import os
import sys
import time

import jax

from tests.programs.check import outcome, shrink
from tests.programs.draw import order, programs
from tests.programs.execute import COMPILER_OPTIONS
from tests.programs.syntax import Call, Derivative, Jit, PerDevice


def features(program):
    """Yield the pairs of a heading and an entry under which a program is counted."""
    yield "global mesh", str(program.mesh)
    yield "order of derivative", str(order(program))
    yield "calls", str(sum(isinstance(node, Call) for node, _ in program.walk()))
    for node, ancestors in program.walk():
        if not ancestors and not isinstance(node, Jit):
            yield "transform", "no outer jit"
        match node:
            case Call():
                yield "function", node.task.function
                yield "tiles", str(node.task.tiles)
                yield from (("head", head.kind) for head in node.task.heads)
                if node.shared:
                    yield "transform", f"shared {node.shared}"
            case Derivative():
                yield "transform", node.mode
            case PerDevice():
                splits = ["data"] * bool(node.mapped) + ["vocabulary"] * node.splits_vocab
                yield "per device", f"{node.kind} over {' and '.join(splits)}"
            case _:
                yield "transform", type(node).__name__.lower()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many programs to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=3, help="the most calls in a program; fewer run faster")
    parser.add_argument("--start", type=int, default=0, help="how many of the seed's programs to skip")
    parser.add_argument("--shrink", action="store_true", help="shrink each program that fails")
    parser.add_argument("--stand-in", action="store_true", help="test the generator, with formulas in place of jlogp")
    parser.add_argument("--clear-every", type=int, default=200, help="how many programs share JAX's caches")
    args = parser.parse_args()

    # As flags, the options also reach the programs that have no outer `jit`.
    flags = " ".join(f"--{name}={str(value).lower()}" for name, value in COMPILER_OPTIONS.items())
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_num_cpu_devices", 4)

    counts, failures, began = collections.defaultdict(collections.Counter), [], time.monotonic()
    for index, program in itertools.islice(
        enumerate(programs(args.seed, args.calls)), args.start, args.start + args.count
    ):
        if index % args.clear_every == 0:
            # Every compiled kernel holds memory maps, of which Linux allows a process about 65,000.
            jax.clear_caches()
            gc.collect()
        print(f"Program {index}: ", end="", flush=True)
        start = time.monotonic()
        result = outcome(program, args.stand_in)
        print(f"{result.kind} in {time.monotonic() - start:.1f} s", flush=True)
        for heading, entry in {*features(program), ("outcome", result.kind)}:
            counts[heading][entry] += 1
        if result.failed:
            failures.append(index)
            print(program, result.details, sep="\n", flush=True)
            if args.shrink:
                small, result = shrink(program, result, args.stand_in)
                print("It shrinks to:", small, result.details, sep="\n", flush=True)
            else:
                options = (
                    f"--seed {args.seed} --calls {args.calls} --start {index} --count 1 --shrink"
                    + " --stand-in" * args.stand_in
                )
                print(f"To shrink it: {parser.prog} {options}")
                print("If it passes alone, it needs the caches of earlier programs, so start earlier.\n", flush=True)

    for heading, entries in sorted(counts.items()):
        print(f"\nPrograms by {heading}:", *(f"{n:6}  {entry}" for entry, n in entries.most_common()), sep="\n")
    seconds = f"{time.monotonic() - began:.0f} s, with {time.process_time():.0f} s of CPU time"
    print(f"\n{args.count} programs on jax {jax.__version__} took {seconds}. Failures: {failures or 'none'}.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
