"""The jobs of `benchmarks.accelerator`. Each yields rows for the report, as soon as it has them."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jlogp
from benchmarks import accelerator_cells as cells
from benchmarks import accelerator_checks as checks
from benchmarks import accelerator_function_checks as function_checks
from benchmarks import harness, peers
from benchmarks.accelerator_cells import Cell, differentiated
from benchmarks.workload import LOGIT_SPREAD, Batch
from jlogp._backends.xla import Xla, plan

CHUNK_ROWS = 2048
_THREADS = concurrent.futures.ThreadPoolExecutor(8)  # Compiling is most of a job's time, and runs in parallel.


@dataclasses.dataclass
class Setup:
    shape: tuple[int, int, int]
    tiny: bool

    @functools.cached_property
    def kernel(self) -> str | None:
        """The kernel that this device can run. With `tiny` it is the Hopper one, in Pallas' interpreter."""
        if jax.default_backend() == "tpu":
            return "mosaic_tpu"
        hopper = self.tiny or getattr(jax.devices()[0], "compute_capability", None) == "9.0"
        return "mosaic_gpu" if hopper and jax.__version_info__ >= (0, 11, 2) else None

    @functools.cached_property
    def inputs(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Hidden states, an embedding and labels."""
        tokens, width, size = self.shape
        table = self.normal(1, (size, width), LOGIT_SPREAD * width**-0.5)
        return self.normal(0, (tokens, width), 1.0), table, Batch(*self.shape).labels

    def mask(self, live: str) -> jax.Array:
        return Batch(*self.shape).mask(live)

    def backend(self, name: str, small_tiles: bool) -> Any:
        """What to pass as `implementation`."""
        if name == "mosaic_tpu":
            return name
        backend = Xla()
        if name == "mosaic_gpu":
            from jlogp._backends.hopper.sweeps import Hopper, Tiling

            backend = Hopper(tiling=Tiling(interpret=self.tiny))
        budget = plan.GPU if self.tiny else plan.for_platform(jax.default_backend())
        budget = budget.within(2**24)._replace(gradient_window=2**19) if small_tiles else budget
        return dataclasses.replace(backend, budget=budget, is_fixed=True)

    def normal(self, seed: int, shape: tuple[int, int], scale: float) -> jax.Array:
        """Made on the device: NumPy would take seconds in every job."""
        return jax.jit(lambda key: (scale * jax.random.normal(key, shape)).astype(jnp.bfloat16))(jax.random.key(seed))


def run(name: str, shape: tuple[int, int, int], tiny: bool, emit: Callable[[dict], None]) -> None:
    for row in _all_jobs(Setup(shape, tiny))[name]():
        emit(row)


def _all_jobs(setup: Setup) -> dict[str, Callable[[], Iterator[dict]]]:
    """The most telling first, should time run out."""
    found = {"device": lambda: iter([{"machine": harness.machine(), "jobs": list(found)[1:]}])}
    found |= {f"check/{name}": functools.partial(_check, setup, name) for name in (setup.kernel, "xla") if name}
    found["check/functions"] = functools.partial(_check_functions, setup)
    found["limits"] = functools.partial(_limits, setup)
    named = {"jlogp": None} | ({setup.kernel: setup.kernel} if setup.kernel and not setup.tiny else {})
    found["time/main"] = functools.partial(_time, setup, cells.MAIN, named, in_detail=True)
    found["time/others"] = functools.partial(_time, setup, cells.OTHERS, named)
    found["time/rows"] = functools.partial(_time, setup, cells.WHOLE_ROWS, {"jlogp": None})
    found["time/array"] = functools.partial(_time_array, setup)
    found["compile"] = functools.partial(_time_compiling, setup)
    return found


def _check(setup: Setup, implementation: str) -> Iterator[dict]:
    cases = checks.TINY_CASES if setup.tiny else checks.CASES
    cases = [case for case in cases if implementation == "xla" or not (case.head == "array" or case.f32)]

    def check(case: checks.Case) -> list[dict]:
        # The interpreter rounds by a row's position, and on a TPU `token_loss` does not use the kernel.
        same_bits = {"mosaic_gpu": not setup.tiny, "mosaic_tpu": "loss" not in case.route}.get(implementation, True)
        return list(checks.run(case, setup.backend(implementation, case.small_tiles), same_bits))

    return _each(check, cases)


def _check_functions(setup: Setup) -> Iterator[dict]:
    shape = function_checks.TINY_SHAPE if setup.tiny else function_checks.SHAPE
    implementation = setup.backend("xla", small_tiles=False) if setup.tiny else None
    return _each(lambda name: [function_checks.run(name, shape, implementation)], list(function_checks.CHECKS))


def _each(check: Callable[[Any], list[dict]], cases: list) -> Iterator[dict]:
    """A case that raises loses only its own rows."""
    for case, future in [(case, _THREADS.submit(check, case)) for case in cases]:
        error = future.exception()
        yield from future.result() if error is None else [{"name": str(case), "failure": repr(error)[:2000]}]


def _limits(setup: Setup) -> Iterator[dict]:
    """One head matmul, and one read and write of bf16 logits."""
    (tokens, width, size), (hidden, table, _) = setup.shape, setup.inputs
    logits = setup.normal(2, (tokens, size), 1.0)
    ways = {"matmul": harness.Way(lambda h, w: h @ w.T, hidden, table), "copy": harness.Way(jnp.negative, logits)}
    amounts = {"matmul": (2 * tokens * width * size / 1e12, "TFLOP/s"), "copy": (2 * logits.nbytes / 1e9, "GB/s")}
    for name, way in ways.items():
        seconds, (amount, unit) = harness.compare({name: way})[name].seconds, amounts[name]
        yield {"name": name, "limit_seconds": seconds, "rate": f"{amount / seconds:.4g} {unit}"}


def _time(setup: Setup, chosen: dict[str, Cell], named: dict[str, Any], in_detail: bool = False) -> Iterator[dict]:
    """With `in_detail`, also with half of the tokens masked, and against rematerialised chunks."""
    arguments = (*setup.inputs, setup.mask("all"))

    @functools.cache
    def start(fn: Callable, wrt: tuple[int, ...], rows: int | None = None) -> concurrent.futures.Future:
        return _compile(differentiated(functools.partial(cells.in_chunks, fn, rows) if rows else fn, wrt), *arguments)

    races = {}
    for name, cell in chosen.items():
        ours = {way: start(functools.partial(cell.ours, implementation=x), cell.wrt) for way, x in named.items()}
        ways = {way: (future, arguments) for way, future in {"plain": start(cell.plain, cell.wrt), **ours}.items()}
        if in_detail:
            ways |= {f"{way}, half masked": (x, (*setup.inputs, setup.mask("half"))) for way, x in ours.items()}
            ways["chunks"] = start(cell.plain, cell.wrt, CHUNK_ROWS), arguments
        races[name] = ways, {"work": cell.matmuls, "unit": "matmul"}
    return _race(races)


def _time_array(setup: Setup) -> Iterator[dict]:
    """A forward pass is half a copy, and one with its gradient three halves."""
    arguments = setup.normal(2, setup.shape[::2], LOGIT_SPREAD), setup.inputs[2], setup.mask("all")
    functions = {"plain": peers.optax_logprobs, "jlogp": lambda z, y, m: jlogp.token_logprobs(z, y, mask=m)}
    races = {}
    for name, (wrt, work) in {"array, forward": ((), 0.5), "array, gradient": ((0,), 1.5)}.items():
        ways = {way: (_compile(differentiated(fn, wrt), *arguments), arguments) for way, fn in functions.items()}
        races[name] = ways, {"work": work, "unit": "copy"}
    return _race(races)


def _time_compiling(setup: Setup) -> Iterator[dict]:
    """One program at a time, tracing included. Each has a width of its own, so none finds its matmuls tuned already."""
    (tokens, width, size), (hidden, _, labels) = setup.shape, setup.inputs
    for i, name in enumerate(["forward", "frozen", "token_loss"]):
        cell, seconds = cells.MAIN[name], {}
        for j, (way, fn) in enumerate({"plain": cell.plain, "jlogp": cell.ours}.items()):
            table = jax.ShapeDtypeStruct((size + 256 * (1 + 2 * i + j), width), jnp.bfloat16)
            start = time.perf_counter()
            jax.jit(differentiated(fn, cell.wrt)).lower(hidden, table, labels, jnp.ones(tokens, bool)).compile()
            seconds[way] = time.perf_counter() - start
        for way, taken in seconds.items():
            yield {"name": f"compiling {name}", "way": way, "seconds": taken, "ratio": taken / seconds["plain"]}


def _compile(fn: Callable, *arguments: jax.Array) -> concurrent.futures.Future:
    return _THREADS.submit(jax.jit(fn).lower(*arguments).compile)


def _race(races: dict[str, tuple[dict, dict]]) -> Iterator[dict]:
    """Time each race's ways in turns. All are compiled first, since compiling tunes matmuls on the device."""
    concurrent.futures.wait([future for ways, _ in races.values() for future, _ in ways.values()])
    for name, (ways, facts) in races.items():
        try:
            entrants = {
                way: harness.Way(future.result(), *x, jit=False, view=_front, check=facts["work"] and "half" not in way)
                for way, (future, x) in ways.items()
            }
            results = harness.compare(entrants, tolerance=5e-2)  # The plain formula's bf16 logits are that far off.
        except (jax.errors.JaxRuntimeError, AssertionError) as error:
            yield {"name": name, "failure": str(error)}
            continue
        for way, result in results.items():
            row = {
                "name": name,
                "way": way,
                "seconds": result.seconds,
                "ratio": result.seconds / results["plain"].seconds,
            }
            row["scratch_bytes"] = entrants[way].fn.memory_analysis().temp_size_in_bytes
            yield row | facts | ({"work": facts["work"] / 2} if "half" in way else {})


def _front(results: Any) -> Any:
    """The first rows of each result. To fetch a whole head's gradient would take longer than to time it."""
    return jax.tree.map(lambda x: x[:1024] if x.ndim else x, results)
