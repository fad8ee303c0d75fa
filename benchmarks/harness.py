"""Time several ways to one result in turns, check that they agree, and print the comparison.

    results = compare({"jlogp": Way(ours, x), "scan/128": Way(scan_128, x), "scan/512": Way(scan_512, x)})
    print(report({"forward": results}))

The first way is the one under test and the rest are its peers. Names that share the part before a "/" are settings
of one peer, and only its fastest is shown. Times drift between runs, so compare only within one call.
"""

import dataclasses
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

MIB = 2**20
SHORTEST_SAMPLE = 0.02  # seconds; a faster call is repeated to fill them
SUSTAINED = 0.1  # The same for an accelerator, which runs faster for a moment than its power limit allows for long.
LONGEST_PAUSE = 0.4
FAR_BEHIND = 1.3


class Way:
    """One way to a result: `fn(*args)`, compiled with `jax.jit` unless `jit=False`.

    `view` turns its output into the form that the first way returns, outside the timing. With `check=False` the
    output is not compared, as for a speed limit that computes something else.
    """

    def __init__(self, fn: Callable, *args: Any, jit: bool = True, view: Callable = lambda x: x, check: bool = True):
        self.fn, self.args, self.jit, self.view, self.check = fn, args, jit, view, check


@dataclasses.dataclass(frozen=True)
class Result:
    seconds: float  # the median round
    compile_seconds: float | None  # tracing included; None without `jit`
    scratch_bytes: int | None  # beyond inputs and outputs; None without `jit`
    error: float | None  # relative distance from the first way's output


def compare(ways: Mapping[str, Way], *, rounds: int = 5, tolerance: float = 2e-2) -> dict[str, Result]:
    """Run every way once a round. Raises if an output is further than `tolerance` from the first way's."""
    prepared = {name: _prepare(way) for name, way in ways.items()}
    errors = _check_agreement(ways, {name: call for name, (call, _, _) in prepared.items()}, tolerance)
    samples: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name in _still_in_the_race(samples):
            samples[name].append(_time(prepared[name][0]))
    return {
        name: Result(statistics.median(samples[name]), compile_seconds, scratch, errors.get(name))
        for name, (_, compile_seconds, scratch) in prepared.items()
    }


def scratch_bytes(fn: Callable, *args: Any) -> int:
    """Temporary memory of `jit(fn)`. Nothing runs, so `args` may be `jax.ShapeDtypeStruct`s of any size."""
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def relative_error(actual: Any, expected: Any) -> float:
    """The largest `|actual - expected| / |expected|` over the leaves, in the 2-norm. NaN if either holds NaN."""
    errors = []
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a, np.float32), np.asarray(e, np.float32)
        if a.shape != e.shape:
            raise AssertionError(f"outputs have shapes {a.shape} and {e.shape}")
        difference = np.subtract(a, e, out=np.zeros_like(e), where=a != e)  # equal infinities agree
        errors.append(np.linalg.norm(difference) / (np.linalg.norm(np.where(np.isinf(e), 0, e)) or 1))
    return float(np.max(errors))


def peer(name: str) -> str:
    return name.partition("/")[0]


def best_settings(results: Mapping[str, Result]) -> dict[str, Result]:
    """`results` with only the fastest setting of each peer."""
    best: dict[str, str] = {}
    for name, result in results.items():
        if result.seconds <= results[best.get(peer(name), name)].seconds:
            best[peer(name)] = name
    return {name: results[name] for name in best.values()}


def speedup(results: Mapping[str, Result]) -> tuple[str, float]:
    """The fastest peer, and how many times faster than it the first way is."""
    ours, *peers = results
    fastest = min(peers, key=lambda name: results[name].seconds)
    return fastest, results[fastest].seconds / results[ours].seconds


def report(cells: Mapping[str, Mapping[str, Result]]) -> str:
    """A Markdown table with a row for each way of each cell. "Ratio" is its time over the first way's."""
    rows = []
    for cell, results in cells.items():
        ours = next(iter(results.values()))
        for name, result in best_settings(results).items():
            scratch = None if result.scratch_bytes is None else result.scratch_bytes / MIB
            rows.append([
                cell if result is ours else "",
                name,
                milliseconds(result.seconds),
                f"{result.seconds / ours.seconds:.2f}x",
                _optional(scratch, ".1f"),
                _optional(result.compile_seconds, ".2f"),
                _optional(result.error, ".0e"),
            ])  # fmt: skip
    return table(["Cell", "Way", "Time, ms", "Ratio", "Scratch, MiB", "Compile, s", "Difference"], rows)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table, padded so that it also reads in a terminal."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def machine() -> str:
    """One line on what the numbers were measured with."""
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return f"jax {jax.__version__}, Python {platform.python_version()}, {devices}, {os.cpu_count()} CPU cores"


def _prepare(way: Way) -> tuple[Callable[[], Any], float | None, int | None]:
    if not way.jit:
        return lambda: way.fn(*way.args), None, None
    start = time.perf_counter()
    compiled = jax.jit(way.fn).lower(*way.args).compile()
    seconds = time.perf_counter() - start
    return lambda: compiled(*way.args), seconds, compiled.memory_analysis().temp_size_in_bytes


def _check_agreement(ways: Mapping[str, Way], calls: Mapping[str, Callable], tolerance: float) -> dict[str, float]:
    """Also the warm-up: every way runs once."""
    first, *others = ways
    expected = jax.block_until_ready(ways[first].view(calls[first]()))
    errors = {}
    for name in others:
        output = jax.block_until_ready(calls[name]())
        if ways[name].check:
            errors[name] = relative_error(ways[name].view(output), expected)
            if not errors[name] <= tolerance:
                raise AssertionError(f"{name} differs from {first} by {errors[name]:.2g}; the limit is {tolerance:g}")
    return errors


def _still_in_the_race(samples: Mapping[str, list[float]]) -> list[str]:
    """Every way but the settings that are far behind another of the same peer."""
    fastest = {name: min(times, default=0.0) for name, times in samples.items()}
    return [
        name
        for name in samples
        if all(fastest[name] <= FAR_BEHIND * fastest[rival] for rival in samples if peer(rival) == peer(name))
    ]


def _time(call: Callable[[], Any]) -> float:
    start, calls = time.perf_counter(), 0
    is_cpu = jax.default_backend() == "cpu"
    while (elapsed := time.perf_counter() - start) < (SHORTEST_SAMPLE if is_cpu else SUSTAINED) or not calls:
        jax.block_until_ready(call())
        calls += 1
    if calls == 1 and is_cpu:  # The system reclaims a large call's memory after it returns, which would slow the next.
        time.sleep(min(elapsed, LONGEST_PAUSE))
    return elapsed / calls


def _optional(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)
