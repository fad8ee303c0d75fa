"""What the `core`, `step` and `sampling` suites share: their inputs, their flags, and how a cell is run and shown."""

import argparse
import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness, peers
from benchmarks.harness import MIB, Result, Way

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
MAIN_SHAPE = (1024, 896, 151_936)
UNTUNED_SHAPES = [(1500, 576, 49_153), (700, 2048, 100_277), (600, 4096, 32_001)]
MASKS = ("all", "half")
LOGIT_SPREAD = 3.0  # about a language model's, so that a wrong softmax would show in the agreement check


@dataclasses.dataclass
class Batch:
    """Seeded inputs, each made on first use. With `abstract`, only their shapes: enough to compile."""

    tokens: int
    width: int
    vocab: int
    dtype: str = "bf16"
    abstract: bool = False
    seed: int = 0

    @functools.cached_property
    def hidden(self) -> jax.Array:
        return self._normal(0, (self.tokens, self.width), 1.0)

    @functools.cached_property
    def embedding(self) -> jax.Array:
        return self._normal(1, (self.vocab, self.width), LOGIT_SPREAD * self.width**-0.5)

    @functools.cached_property
    def kernel(self) -> jax.Array:
        return jax.eval_shape(jnp.transpose, self.embedding) if self.abstract else self.embedding.T

    @functools.cached_property
    def logits(self) -> jax.Array:
        return self._normal(2, (self.tokens, self.vocab), LOGIT_SPREAD)

    @functools.cached_property
    def labels(self) -> jax.Array:
        return jnp.asarray(np.random.default_rng(self.seed).integers(self.vocab, size=self.tokens))

    def head(self, layout: str) -> jax.Array:
        return self.kernel if layout == "kernel" else self.embedding

    def mask(self, live: str) -> jax.Array:
        """Every token, or exactly half: completions of uneven length between runs of padding and prompt."""
        if live == "all":
            return jnp.ones(self.tokens, bool)
        rng, runs = np.random.default_rng(self.seed), max(1, self.tokens // 128)
        lengths = np.zeros(2 * runs + 1, int)
        lengths[1::2] = rng.multinomial(self.tokens // 2, rng.dirichlet(np.full(runs, 4.0)))
        lengths[::2] = rng.multinomial(self.tokens - self.tokens // 2, rng.dirichlet(np.full(runs + 1, 4.0)))
        return jnp.asarray(np.repeat(np.arange(len(lengths)) % 2 == 1, lengths))

    def _normal(self, stream: int, shape: tuple[int, int], scale: float) -> jax.Array:
        if self.abstract:
            return jax.ShapeDtypeStruct(shape, DTYPES[self.dtype])
        values = np.random.default_rng([self.seed, stream]).standard_normal(shape, np.float32)
        values *= scale
        return jnp.asarray(values.astype(DTYPES[self.dtype]))


@dataclasses.dataclass(frozen=True)
class Cell:
    """One comparison. `limit` is the least work it needs, in units of its ways named "limit/..."."""

    name: str
    ways: Callable[[], dict[str, Way]]
    limit: float | None = None


def matmul_probes(batch: Batch) -> dict[str, Way]:
    """Bare products of the head's width and dtype, in the shapes and layouts that run fastest."""
    ways = {}
    for rows, columns in [(512, 8192), (2048, 2048)]:
        probe = Batch(rows, batch.width, columns, batch.dtype, batch.abstract)
        for layout in peers.LAYOUTS:
            product = functools.partial(peers.full_logits, layout=layout)
            ways[f"limit/{rows}x{columns} {layout}"] = Way(product, probe.hidden, probe.head(layout), check=False)
    return ways


def matmul_limit(batch: Batch, matmuls: int, live: str) -> float:
    """How many of `matmul_probes` make `matmuls` head products on the live tokens."""
    return matmuls * int(batch.mask(live).sum()) * batch.vocab / 2048**2


def parse(description: str, argv: list[str], shape: tuple[int, int, int] = MAIN_SHAPE) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--cells", nargs="+", default=[""], metavar="GLOB", help="run the cells whose names start so; default: all")
    add("--peers", nargs="*", default=peers.JAX_PEERS, metavar="GLOB", help=f"of {peers.JAX_PEERS} and torch")
    add("--shape", nargs=3, type=int, action="append", metavar=("TOKENS", "D", "V"), help=f"default: {shape}")
    add("--untuned", dest="shape", action="store_const", const=UNTUNED_SHAPES, help=f"use {UNTUNED_SHAPES}")
    add("--dtype", choices=DTYPES, default="bf16", help="of the hidden states and the head")
    add("--layout", choices=peers.LAYOUTS, default="embedding", help="of jlogp's head; a peer gets its best")
    add("--rounds", type=int, default=5)
    flags = parser.parse_args(argv)
    flags.shape = flags.shape or [shape]
    print(harness.machine())
    return flags


def time_cells(batch: Batch, cells: Iterable[Cell], flags: argparse.Namespace) -> None:
    """Print each cell's ways as it ends, then one row a cell."""
    rows = []
    for cell in _chosen(batch, cells, flags):
        # Peers that round their logits or sums to bf16 are a few percent off.
        results = harness.compare(_chosen_ways(cell, flags), rounds=flags.rounds, tolerance=5e-2)
        probes = [results.pop(name).seconds for name in list(results) if harness.peer(name) == "limit"]
        print(harness.report({cell.name: results}), end="\n\n", flush=True)
        rows.append(_summary(cell.name, results, cell.limit * min(probes) if cell.limit else None))
    if rows:
        header = ["Cell", "jlogp, ms", "Fastest JAX peer", "Its time, ms", "Speed-up", "Limit, ms", "jlogp / limit"]
        print(harness.table(header, rows), flush=True)


def measure_scratch(batch: Batch, cells: Iterable[Cell], flags: argparse.Namespace) -> None:
    """Print each cell's scratch memory, with every peer at its leanest setting. Nothing runs."""
    rows = []
    for cell in _chosen(batch, cells, flags):
        least: dict[str, int] = {}
        for name, way in _chosen_ways(cell, flags).items():
            if way.jit and harness.peer(name) != "limit":
                size = harness.scratch_bytes(way.fn, *way.args)
                least[harness.peer(name)] = min(size, least.get(harness.peer(name), size))
        rows.append({"Cell": cell.name} | {f"{name}, MiB": f"{size / MIB:,.1f}" for name, size in least.items()})
    if header := list(dict.fromkeys(column for row in rows for column in row)):
        print(harness.table(header, [[row.get(column, "") for column in header] for row in rows]), flush=True)
        print(f"\nOne f32 copy of the hidden states is {4 * batch.tokens * batch.width / MIB:,.0f} MiB.")


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, f"{glob}*") for glob in globs)


def _chosen(batch: Batch, cells: Iterable[Cell], flags: argparse.Namespace) -> list[Cell]:
    if chosen := [cell for cell in cells if matches(cell.name, flags.cells)]:
        print(f"\n## {batch.tokens:,} tokens, D {batch.width}, V {batch.vocab:,}, {batch.dtype}\n", flush=True)
    return chosen


def _chosen_ways(cell: Cell, flags: argparse.Namespace) -> dict[str, Way]:
    return {name: way for name, way in cell.ways().items() if matches(name, ["jlogp", "limit", "plain", *flags.peers])}


def _summary(name: str, results: Mapping[str, Result], limit: float | None) -> list[str]:
    ms, ours = harness.milliseconds, results["jlogp"].seconds
    in_jax = {way: result for way, result in results.items() if harness.peer(way) not in ("torch", "jlogp, kept tiles")}
    versus = ["", "", ""]
    if len(in_jax) > 1:
        fastest, ratio = harness.speedup(in_jax)
        versus = [fastest, ms(results[fastest].seconds), f"{ratio:.2f}x"]
    return [name, ms(ours), *versus, *([ms(limit), f"{ours / limit:.2f}"] if limit else ["", ""])]
