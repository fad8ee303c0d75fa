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
    """Waits for pending device work, then appends the time and the memory in use to a CSV file.

    The columns are `stage`, `time` in Unix seconds, and a pair such as `gpu0_bytes_in_use` and `gpu0_peak_bytes` for
    each local accelerator. On a CPU the pair is `process_bytes_in_use` and `process_peak_bytes`, the resident memory.

    Args:
        stage: A label for the row. If a spreadsheet would run it as a formula, it gets a leading `'`.
        path: The file. It is created, with its folder and a header, if it does not exist.

    Raises:
        RuntimeError: If it is called inside `jit`.
        ValueError: If the file has other columns, as after a run on other devices. The file is left unchanged.

    Examples:
        >>> from jlogp import training
        >>> training.log_memory_and_time("loaded", "memory.csv")
        >>> with open("memory.csv") as file:
        ...     [line.split(",")[0] for line in file]
        ['stage', 'loaded']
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
    """Returns the bytes in use and at peak for each device, or for the process, since a CPU device reports none."""
    statistics = {f"{device.platform}{device.id}": device.memory_stats() for device in jax.local_devices()}
    devices = {name: (stats["bytes_in_use"], stats["peak_bytes_in_use"]) for name, stats in statistics.items() if stats}
    return devices or {"process": _process_memory()}


def _process_memory() -> tuple[int, int]:
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return info.rss, info.peak_wset
    import resource  # psutil reports the peak only on Windows, which in turn lacks this module.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return info.rss, max(peak, info.rss)  # The kernel updates the peak lazily, so it can lag behind.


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
