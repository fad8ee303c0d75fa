"""Prove and time jlogp on a GPU or TPU: `python -m benchmarks.accelerator`.

Each job runs in a process of its own under a time limit, so a hang or a crash loses that job alone. The results go
to a JSON file after every job, and to tables at the end. The exit status is 1 unless every job passed.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import accelerator_jobs as jobs
from benchmarks.harness import MIB, milliseconds, table

SHAPE, TINY_SHAPE = (8192, 4096, 131_072), (16, 64, 192)
ROOT = Path(__file__).parent.parent


def main(argv: list[str]) -> None:
    flags = _parse(argv)
    if flags.worker:
        jobs.run(flags.worker, flags.shape, flags.tiny, lambda row: print(json.dumps(row), flush=True))
        return
    deadline, results = time.monotonic() + flags.total_seconds, {}
    # This process never opens the device, which a TPU lends to one process at a time.
    results["device"] = _in_a_process("device", flags, flags.job_seconds)
    known = results["device"]["rows"][0]["jobs"] if results["device"]["rows"] else []
    for name in (name for name in known if any(fnmatch.fnmatchcase(name, f"{glob}*") for glob in flags.jobs)):
        results[name] = _in_a_process(name, flags, min(flags.job_seconds, deadline - time.monotonic()))
        print(f"{name}: {results[name]['status']} in {results[name]['seconds']:.0f} s", file=sys.stderr)
        flags.output.write_text(json.dumps({"shape": flags.shape, "jobs": results}, indent=1))
    print(report(results))
    if len(results) == 1 and known:
        sys.exit(f"--jobs matches none of {', '.join(known)}")
    if any(result["status"] != "passed" for result in results.values()):
        sys.exit(1)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--jobs", nargs="+", default=[""], metavar="GLOB", help="those that start so: check, limits, time, compile")
    add("--shape", nargs=3, type=int, metavar=("TOKENS", "D", "V"), help=f"to time; default: {SHAPE}")
    add("--tiny", action="store_true", help="try this script on a CPU, with the kernel in Pallas' interpreter")
    add("--output", type=Path, default=Path("accelerator.json"))
    add("--job-seconds", type=float, default=300, help="the limit for one job")
    add("--total-seconds", type=float, default=1200, help="the limit for all")
    add("--worker", help=argparse.SUPPRESS)
    flags = parser.parse_args(argv)
    flags.shape = flags.shape or (TINY_SHAPE if flags.tiny else SHAPE)
    return flags


def _in_a_process(name: str, flags: argparse.Namespace, limit: float) -> dict:
    """The rows that the job printed, even if it did not end well."""
    if limit <= 0:
        return {"status": "not run: out of time", "seconds": 0, "rows": []}
    command = [sys.executable, "-m", "benchmarks.accelerator", "--worker", name, "--shape", *map(str, flags.shape)]
    start = time.monotonic()
    try:
        done = subprocess.run(command + ["--tiny"] * flags.tiny, cwd=ROOT, capture_output=True, timeout=limit)
        out, err, status = done.stdout, done.stderr, f"crashed with status {done.returncode}" * bool(done.returncode)
    except subprocess.TimeoutExpired as stopped:
        out, err, status = stopped.stdout or b"", stopped.stderr or b"", "timed out"
    rows = [json.loads(line) for line in out.splitlines() if line.startswith(b'{"') and line.endswith(b"}")]
    status = status or ("failed" if any("failure" in row for row in rows) else "passed")
    result = {"status": status, "seconds": time.monotonic() - start, "rows": rows}
    return result if status == "passed" else result | {"stderr": err.decode(errors="replace")[-4000:]}


def report(results: dict[str, dict]) -> str:
    rows = [row | {"job": name} for name, result in results.items() for row in result["rows"]]
    checks = [
        [row["job"], row["name"], *_errors(row), row.get("failure", "passed")[:100]]
        for row in rows
        if row["job"].startswith("check") or "failure" in row
    ]
    limits = {row["name"]: row for row in rows if row["job"] == "limits" and "rate" in row}
    times = [
        [
            row["name"],
            row["way"],
            milliseconds(row["seconds"]),
            f"{row['ratio']:.2f}",
            _share(row, limits),
            f"{row['scratch_bytes'] / MIB:.0f}" if "scratch_bytes" in row else "",
        ]
        for row in rows
        if "seconds" in row
    ]
    statuses = [[name, result["status"], f"{result['seconds']:.0f}"] for name, result in results.items()]
    parts = [
        *(row["machine"] for row in rows if "machine" in row),
        *(f"The {name} limit is {row['rate']}." for name, row in limits.items()),
        checks and table(["Job", "Check", "Value error", "Gradient error", "Result"], checks),
        times and table(["Call", "Way", "Time, ms", "Over plain", "Share of the limit", "Scratch, MiB"], times),
        table(["Job", "Status", "Seconds"], statuses),
        *(f"{name} wrote:\n{result['stderr']}" for name, result in results.items() if result.get("stderr")),
    ]
    return "\n\n".join(filter(None, parts))


def _share(row: dict, limits: dict[str, dict]) -> str:
    """The least time that the row's work could take, over the time that it took."""
    if not row.get("work") or row["unit"] not in limits:
        return ""
    return f"{row['work'] * limits[row['unit']]['limit_seconds'] / row['seconds']:.0%}"


def _errors(row: dict) -> list[str]:
    return [f"{row[key]:.1e}" if key in row else "" for key in ("value_error", "gradient_error")]


if __name__ == "__main__":
    main(sys.argv[1:])
