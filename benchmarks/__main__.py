"""Run benchmark suites: `python -m benchmarks [suite ...] [flags]`. A suite is a module here with `main(argv)`."""

import importlib
import itertools
import pkgutil
import sys

import benchmarks

SUPPORT_MODULES = {"__main__", "accelerator_checks", "accelerator_jobs", "harness", "peers", "workload"}


def main(argv: list[str]) -> None:
    known = sorted({module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - SUPPORT_MODULES)
    suites = list(itertools.takewhile(lambda word: not word.startswith("-"), argv))
    if unknown := set(suites) - set(known):
        sys.exit(f"No such suite: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    for suite in suites or ["core"]:
        importlib.import_module(f"benchmarks.{suite}").main(argv[len(suites) :])


if __name__ == "__main__":
    main(sys.argv[1:])
