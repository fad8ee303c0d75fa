"""Flax is an optional dependency. The parts that need it import it here, so that its absence gets a clear error."""

import importlib
import re
from types import ModuleType

import jax

OLDEST_FLAX = "0.12.8"  # The `flax` extra in pyproject.toml has the same bound.
HOW_TO_INSTALL = """Install jlogp's `flax` extra, which picks a jax and a Flax that work together. In jlogp's checkout:

    pip install ".[flax]"

On a GPU or TPU, add `cuda12`, `cuda13` or `tpu`, so that the device's plug-in changes along with jax:

    pip install ".[flax,cuda13]"

Without a checkout, write "jlogp[flax] @ git+<the repository's URL>" in place of ".[flax]"."""


def import_flax(module: str, *, needed_by: str) -> ModuleType:
    """Import one of Flax's modules, or raise an `ImportError` that says how to get a Flax that works."""
    try:
        version = importlib.import_module("flax").__version__
        imported = importlib.import_module(module)
    except Exception as error:  # A Flax that does not suit this jax can fail with any kind of error.
        problem = f"{module} cannot be imported with jax {jax.__version__} ({type(error).__name__}: {error})"
        raise ImportError(f"{needed_by} needs Flax, but {problem}.\n{HOW_TO_INSTALL}") from error
    if _release(version) < _release(OLDEST_FLAX):
        raise ImportError(f"{needed_by} needs Flax {OLDEST_FLAX} or later, but this is {version}.\n{HOW_TO_INSTALL}")
    return imported


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
