"""The jobs of `benchmarks.accelerator`. Each yields rows for the report, as soon as it has them."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jlogp
from benchmarks import accelerator_checks as checks
from benchmarks import harness, peers
from benchmarks.workload import LOGIT_SPREAD, Batch
from jlogp._backends.xla import Xla, plan

# Each cell's arguments to differentiate, and the fewest head matmuls that it could take.
CELLS = {"forward": ((), 1), "frozen": ((0,), 2), "trained": ((0, 1), 4), "loss": ((0, 1), 3)}
KERNEL_TILINGS = [{"cluster": 1}, {"stages": 3}, {"band": 4}, {"band": 16}, {"columns": 128, "stages": 6}]
XLA_TILES = [{"tile": 2**26}, {"rows": (512, 512)}, {"rows": (2048, 2048), "tile": 2**29}, {"one_read": False}]
CHUNK_ROWS = (1024, 4096)


@dataclasses.dataclass
class Setup:
    shape: tuple[int, int, int]
    tiny: bool

    @functools.cached_property
    def implementations(self) -> list[str]:
        hopper = self.tiny or getattr(jax.devices()[0], "compute_capability", None) == "9.0"
        return ["mosaic_gpu", "xla"] if hopper and jax.__version_info__ >= (0, 11, 2) else ["xla"]

    @functools.cached_property
    def inputs(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Hidden states, an embedding and labels."""
        tokens, width, size = self.shape
        table = self.normal(1, (size, width), LOGIT_SPREAD * width**-0.5)
        return self.normal(0, (tokens, width), 1.0), table, Batch(*self.shape).labels

    @functools.cached_property
    def masks(self) -> dict[str, jax.Array]:
        return {live: Batch(*self.shape).mask(live) for live in ("all", "half")}

    def backend(self, name: str, **changes: Any) -> Any:
        """What to pass as `implementation`, with `changes` to its tile sizes."""
        if name == "xla":
            budget = plan.TPU if jax.default_backend() == "tpu" else plan.GPU
            return Xla(budget._replace(**changes), is_fixed=True) if changes else name
        from jlogp._backends.hopper.sweeps import Hopper, Tiling

        return Hopper(tiling=Tiling(interpret=self.tiny, **changes))

    def normal(self, seed: int, shape: tuple[int, int], scale: float) -> jax.Array:
        """Made on the device: NumPy would take seconds in every job."""
        return jax.jit(lambda key: (scale * jax.random.normal(key, shape)).astype(jnp.bfloat16))(jax.random.key(seed))


def run(name: str, shape: tuple[int, int, int], tiny: bool, emit: Callable[[dict], None]) -> None:
    for row in _all_jobs(Setup(shape, tiny))[name]():
        emit(row)


def _all_jobs(setup: Setup) -> dict[str, Callable[[], Iterator[dict]]]:
    """The most telling first, should time run out."""
    found = {"device": lambda: iter([{"machine": harness.machine(), "jobs": list(found)[1:]}])}
    found |= {f"check/{name}": functools.partial(_check, setup, name) for name in setup.implementations}
    found["limits"] = functools.partial(_limits, setup)
    found |= {f"time/{name}": functools.partial(_time_ours, setup, name) for name in setup.implementations}
    found |= {"time/peers": functools.partial(_time_peers, setup), "time/array": functools.partial(_time_array, setup)}
    found |= {f"tiles/{name}": functools.partial(_tiles, setup, name) for name in setup.implementations}
    return found


def _check(setup: Setup, implementation: str) -> Iterator[dict]:
    cases = checks.TINY_CASES if setup.tiny else checks.CASES
    cases = [case for case in cases if implementation == "xla" or not (case.head == "array" or case.f32)]
    same_bits = not (setup.tiny and implementation == "mosaic_gpu")  # The interpreter rounds by a row's position.

    def check(case: checks.Case) -> list[dict]:
        backend = setup.backend(implementation)
        if case.small_tiles:
            budget = plan.for_platform(jax.default_backend()).within(2**24)._replace(gradient_window=2**19)
            backend = dataclasses.replace(Xla() if backend == "xla" else backend, budget=budget, is_fixed=True)
        try:
            return list(checks.run(case, backend, same_bits))
        except Exception as error:
            return [{"name": str(case), "failure": repr(error)[:2000]}]

    with concurrent.futures.ThreadPoolExecutor() as pool:  # Compiling is most of the time, and runs in parallel.
        for rows in pool.map(check, cases):
            yield from rows


def _limits(setup: Setup) -> Iterator[dict]:
    """One head matmul, and one read and write of bf16 logits."""
    (tokens, width, size), (hidden, table, _) = setup.shape, setup.inputs
    logits = setup.normal(2, (tokens, size), 1.0)
    ways = {"matmul": _lower(lambda h, w: h @ w.T, hidden, table), "copy": _lower(jnp.negative, logits)}
    amounts = {"matmul": (2 * tokens * width * size / 1e12, "TFLOP/s"), "copy": (2 * logits.nbytes / 1e9, "GB/s")}
    for row in _measure(ways):
        amount, unit = amounts[row["name"]]
        yield row if "failure" in row else row | {"rate": f"{amount / row['seconds']:.4g} {unit}"}


def _time_ours(setup: Setup, implementation: str) -> Iterator[dict]:
    ways = {}
    for cell in ["forward"] if setup.tiny and implementation == "mosaic_gpu" else CELLS:  # The interpreter is slow.
        way = _lower_cell(setup, cell, functools.partial(ours, cell, setup.backend(implementation)))
        ways |= {f"{cell}/{live}": way.with_mask(mask) for live, mask in setup.masks.items()}
    yield from _measure(ways)


def _time_peers(setup: Setup) -> Iterator[dict]:
    """They do the same work whatever the mask, and have no way of their own to a per-token loss."""
    ways = {}
    for cell in ("forward", "frozen", "trained"):
        for name, rows in {"plain": None, **{f"chunks of {rows}": rows for rows in CHUNK_ROWS}}.items():
            ways[f"{cell}/{name}"] = _lower_cell(setup, cell, functools.partial(_plain, cell, rows))
    yield from _measure(ways)


def _time_array(setup: Setup) -> Iterator[dict]:
    """A forward pass is half a copy, and one with its gradient three halves."""
    arguments = setup.normal(2, setup.shape[::2], LOGIT_SPREAD), setup.inputs[2], setup.masks["all"]
    ways = {}
    for name, fn in {
        "jlogp": lambda z, y, m: jlogp.token_logprobs(z, y, mask=m),
        "optax": peers.optax_logprobs,
    }.items():
        ways[f"forward/{name}"] = _lower(fn, *arguments, work=0.5, unit="copy")
        ways[f"gradient/{name}"] = _lower(differentiated(fn, (0,)), *arguments, work=1.5, unit="copy")
    yield from _measure(ways)


def _tiles(setup: Setup, implementation: str) -> Iterator[dict]:
    """The defaults, and one change at a time."""
    changes, cells = (XLA_TILES, ["forward", "frozen"]) if implementation == "xla" else (KERNEL_TILINGS, ["forward"])
    ways = {}
    for fields in changes[:1] if setup.tiny else [{}, *changes]:
        label = " ".join(f"{key}={value}" for key, value in fields.items()) or "default"
        for cell in cells:
            way = functools.partial(ours, cell, setup.backend(implementation, **fields))
            ways[f"{cell}/{label}"] = _lower_cell(setup, cell, way)
    yield from _measure(ways)


def ours(
    cell: str, implementation: Any, hidden: jax.Array, table: jax.Array, labels: jax.Array, mask: jax.Array
) -> Any:
    logits, options = jlogp.lazy_logits(hidden, embedding=table), {"mask": mask, "implementation": implementation}
    if cell == "loss":
        return jlogp.token_loss(lambda stats: stats.logprobs, logits, labels, **options)[0]
    return (jlogp.token_stats if cell == "forward" else jlogp.token_logprobs)(logits, labels, **options)


def _plain(cell: str, rows: int | None, hidden: jax.Array, table: jax.Array, labels: jax.Array, mask: jax.Array) -> Any:
    """On bf16 logits, which is faster than ours may be: it rounds them."""

    def formula(hidden: jax.Array, labels: jax.Array, mask: jax.Array) -> Any:
        logits = (hidden @ table.T).astype(jnp.float32)
        logprobs = peers.optax_logprobs(logits, labels, mask)
        if cell != "forward":
            return logprobs
        return logprobs, jax.nn.logsumexp(logits, -1) - (jax.nn.softmax(logits) * logits).sum(-1)

    return formula(hidden, labels, mask) if rows is None else peers.in_chunks(formula, rows, hidden, labels, mask)


@dataclasses.dataclass(frozen=True)
class Way:
    """A program that is being compiled, and the least work that it needs, counted in the limit named `unit`."""

    compiled: concurrent.futures.Future
    arguments: tuple
    facts: dict

    def with_mask(self, mask: jax.Array) -> "Way":
        facts = self.facts | {"work": self.facts["work"] * float(mask.mean())}
        return Way(self.compiled, (*self.arguments[:-1], mask), facts)


_COMPILERS = concurrent.futures.ThreadPoolExecutor(4)


def _lower(fn: Callable, *arguments: jax.Array, **facts: Any) -> Way:
    return Way(_COMPILERS.submit(jax.jit(fn).lower(*arguments).compile), arguments, facts)


def _lower_cell(setup: Setup, cell: str, fn: Callable) -> Way:
    wrt, matmuls = CELLS[cell]
    return _lower(differentiated(fn, wrt), *setup.inputs, setup.masks["all"], work=matmuls, unit="matmul")


def differentiated(fn: Callable, wrt: tuple[int, ...]) -> Callable:
    return jax.value_and_grad(lambda *arguments: fn(*arguments).sum(), wrt) if wrt else fn


def _measure(ways: dict[str, Way]) -> Iterator[dict]:
    """Once all are compiled, since compiling tunes matmuls on the device. One that cannot run loses only its row."""
    concurrent.futures.wait([way.compiled for way in ways.values()])
    for name, way in ways.items():
        try:
            compiled = way.compiled.result()
            (result,) = harness.compare({name: harness.Way(compiled, *way.arguments, jit=False)}).values()
        except jax.errors.JaxRuntimeError as error:
            yield {"name": name, "failure": str(error)}
        else:
            scratch = compiled.memory_analysis().temp_size_in_bytes
            yield {"name": name, "seconds": result.seconds, "scratch_bytes": scratch} | way.facts
