"""A CSV log of where a run's memory and time go."""

import csv
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def log_memory_and_time(stage: str, path: str | os.PathLike[str] = "memory.log") -> None:
    """Wait for pending work, then append a CSV row: `stage`, Unix time, and each local device's bytes in use and peak.

    On a CPU the bytes are the process's. A `stage` that a spreadsheet would run as a formula gets a leading `'`.
    """
    if isinstance(jnp.add(0, 0), jax.core.Tracer):
        raise RuntimeError("log_memory_and_time would log the tracing, not the run: call it outside jit")
    jax.block_until_ready(jax.live_arrays())
    jax.effects_barrier()
    stage = str(stage)
    row: dict[str, object] = {"stage": f"'{stage}" if stage.startswith(FORMULA_STARTS) else stage, "time": time.time()}
    for name, (in_use, peak) in _memory().items():
        row |= {f"{name}_bytes_in_use": in_use, f"{name}_peak_bytes": peak}
    _append(Path(path), row)


def _memory() -> dict[str, tuple[int, int]]:
    """Bytes in use and peak bytes, by device. A CPU device keeps no statistics."""
    statistics = {f"{device.platform}{device.id}": device.memory_stats() for device in jax.local_devices()}
    devices = {name: (stats["bytes_in_use"], stats["peak_bytes_in_use"]) for name, stats in statistics.items() if stats}
    return devices or {"process": _process_memory()}


def _process_memory() -> tuple[int, int]:
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return info.rss, info.peak_wset
    import resource  # psutil has the peak only on Windows, which has no such module

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return info.rss, max(peak, info.rss)  # the kernel updates the peak lazily


def _append(path: Path, row: dict[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    # A spreadsheet may have saved the log with a byte-order mark, in another encoding, or with no last newline.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = next(filter(None, csv.reader(file)), None)
    if header not in (None, list(row)):
        raise ValueError(f"{path} has the columns {header}, but this run has {list(row)}: log it to another path")
    with path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        if header is None:
            writer.writerow(row)
        elif _last_byte(path) != b"\n":
            writer.writerow([])
        writer.writerow(row.values())


def _last_byte(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read()
