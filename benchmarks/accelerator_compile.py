"""Compile for an H100 without one, and show scratch memory and register spills: nothing runs.

pip install "jax[cuda13]==0.11.2"
JAX_PLATFORMS=cpu python -m benchmarks.accelerator_compile
"""

import argparse
import contextlib
import functools
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jlogp
from benchmarks.accelerator import SHAPE
from benchmarks.accelerator_cells import MAIN as CELLS
from benchmarks.accelerator_cells import differentiated
from benchmarks.harness import MIB, table

# What XLA would ask an H100 SXM, as a GpuTargetConfigProto.
LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * MIB,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": n for axis, n in zip("xyz", (2**31 - 1, 65_535, 65_535), strict=True)},
}
TARGET = f"""platform_name: "CUDA" device_description_str: "H100" dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{ name: "H100" driver_version: "13.0.0" runtime_version: "13.0.0"
cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
{" ".join(f"{key}: {value}" for key, value in LIMITS.items())} }}"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs=3, type=int, default=SHAPE, metavar=("TOKENS", "D", "V"))
    parser.add_argument("--widths", nargs="*", type=int, default=[768, 4096, 8192], help="each D to look for spills at")
    parser.add_argument("--cells", nargs="*", default=list(CELLS), choices=CELLS, help="to show scratch memory of")
    flags = parser.parse_args(argv)
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"

    rows = []
    for cell in flags.cells:
        ours, _, wrt, _ = CELLS[cell]
        ways = [differentiated(functools.partial(ours, implementation=name), wrt) for name in ("xla", "mosaic_gpu")]
        rows.append([cell, *(f"{_compile(fn, *flags.shape)[0] / MIB:,.0f}" for fn in ways)])
    print(table(["Cell", "xla, MiB", "mosaic_gpu, MiB"], rows), end="\n\n", flush=True)

    rows = []
    for width, options in itertools.product(flags.widths, ("none", "all")):
        spills = []
        for wrt in [(0,), (0, 1)]:  # Between them, the kernels for moments, exponentials and cotangents.
            fn = differentiated(functools.partial(_with_options, options == "all", len(wrt) == 2), wrt)
            spills += _compile(fn, 512, width, flags.shape[2])[1]
        rows.append([width, options, len(spills), max(spills)])
    print(table(["D", "Options", "Kernels", "Most bytes spilled"], rows))


def _with_options(
    options: bool, trained: bool, hidden: jax.Array, matrix: jax.Array, labels: jax.Array, mask: jax.Array
) -> jax.Array:
    head, more = {"embedding": matrix}, {}
    if options:
        head = {
            "kernel": matrix.T,
            "bias": jax.lax.stop_gradient(matrix[:, 0]),
            "softcap": 30.0,
            "vocab_size": len(matrix) - 3,
        }
        more = {"temperature": 0.7}
    stats = jlogp.token_stats(jlogp.lazy_logits(hidden, **head), labels, mask=mask, implementation="mosaic_gpu", **more)
    return sum(stats) if trained else stats.logprobs


def _compile(fn: Callable, tokens: int, width: int, size: int) -> tuple[int, list[int]]:
    """Scratch bytes, and the bytes that each of Mosaic GPU's kernels spills."""
    types = [((tokens, width), jnp.bfloat16), ((size, width), jnp.bfloat16), ((tokens,), jnp.int32), ((tokens,), bool)]
    lowered = jax.jit(fn).lower(*(jax.ShapeDtypeStruct(*kind, sharding=_h100()) for kind in types))
    with _compiler_log() as log:
        scratch = lowered.compile().memory_analysis().temp_size_in_bytes
        log.seek(0)
        return scratch, [int(n) for n in re.findall(rb"stack frame, (\d+) bytes spill stores", log.read())]


@functools.cache
def _h100() -> jax.sharding.Sharding:
    jax.devices()  # Registers the CUDA plug-in.
    topology = topologies.get_topology_desc("h100", platform="cuda", target_config=TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


@contextlib.contextmanager
def _compiler_log() -> Iterator:
    """Native code writes it straight to the standard output's descriptor."""
    saved = os.dup(1)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 1)
        try:
            yield log
        finally:
            os.dup2(saved, 1)
            os.close(saved)


if __name__ == "__main__":
    main(sys.argv[1:])
