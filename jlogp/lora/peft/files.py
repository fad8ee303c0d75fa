"""Read and write the two files of a PEFT adapter.

Two files cannot be replaced in one step. A save therefore takes the old config away first and puts the new one in last,
so that no reader ever finds a config beside another adapter's weights. While there is no config, the adapter is the
old one, whose files wait under hidden names. Once there is a config it is read as it stands, so an edit by hand counts.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp  # Importing it also gives NumPy its bfloat16.
import numpy as np
import safetensors.numpy

from jlogp.lora.peft.config import PeftConfig

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
MLX_WEIGHTS = "adapters.safetensors"
PREFIX = "base_model.model."
# With a resized vocabulary or trained biases, PEFT also writes out the insides of a module in `modules_to_save`.
WRAPPED = re.compile(r"\.(?:original_module|modules_to_save(?:\.default)?)(?=\.)")


class Files(NamedTuple):
    config: Path
    weights: Path


def _files_in(directory: Path) -> tuple[Files, Files, Files]:
    """The adapter's files, and the hidden names of the old and the new ones during a save.

    All are in the same folder, because a relative symbolic link would break if it were moved to another.
    """
    current, old, new = (
        Files(directory / pattern.format(CONFIG), directory / pattern.format(WEIGHTS))
        for pattern in ("{}", ".{}.replaced", ".{}.saving")
    )
    return current, old, new


def read_adapter(directory: Path) -> tuple[PeftConfig, dict[str, np.ndarray]]:
    """Returns the configuration, and the tensors by their names without PEFT's prefix."""
    with _locked(directory, to_write=False):
        config_file, weights_file = _current_files(directory)
        try:
            fields = json.loads(config_file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{config_file} is not valid JSON: {error}") from error
        config = PeftConfig.from_json(fields)
        try:
            tensors = safetensors.numpy.load_file(weights_file)
        except (safetensors.SafetensorError, AttributeError, TypeError) as error:  # NumPy may lack the dtype.
            raise ValueError(f"{weights_file} cannot be read: {error}") from error
    for key, tensor in tensors.items():
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(f"{key} has dtype {tensor.dtype}: quantised tensors are not supported.")
    named = {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}
    if len(named) < len(tensors):
        raise ValueError(f"{directory / WEIGHTS} holds a tensor both with and without the prefix {PREFIX!r}.")
    return config, {key: tensor for key, tensor in named.items() if not _is_repeat(key, named)}


def _current_files(directory: Path) -> tuple[Path, Path]:
    (config, weights), old, new = _files_in(directory)
    if not config.exists() and old.config.exists():  # A save was killed.
        config = old.config
        if old.weights.exists() or not new.weights.exists():
            weights = old.weights
    if not weights.exists() and (directory / PICKLE).exists():
        raise ValueError(
            f"{directory / PICKLE} is a pickle, which can run code and is never opened. Load it with PEFT if you trust "
            "it, and save it again with safe_serialization=True."
        )
    if not weights.exists() and (directory / MLX_WEIGHTS).exists():
        raise ValueError(
            f"{directory} holds an adapter in mlx-lm's format ({MLX_WEIGHTS}), whose names, shapes and scale differ "
            "from PEFT's. Convert it to PEFT's format first."
        )
    for file in (config, weights):
        if not file.is_file():
            raise FileNotFoundError(f"{directory} is not a folder with an {file.name}.")
    return config, weights


def _is_repeat(key: str, tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether this is an extra copy of a saved module's tensor, which PEFT ignores when it loads the file."""
    plain = WRAPPED.sub("", key)
    return plain != key and plain in tensors


def write_adapter(directory: Path, fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Both files are complete on disk before an old one is touched, and a failure puts the old pair back."""
    # safetensors writes an array's buffer as it lies in memory, whatever its strides.
    named = {PREFIX + key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
    weights = safetensors.numpy.save(named, metadata={"format": "pt"})
    config = (json.dumps(fields, indent=2) + "\n").encode()
    directory.mkdir(parents=True, exist_ok=True)
    current, old, new = _files_in(directory)
    with _locked(directory, to_write=True):
        _settle(current, old, new)
        try:
            _write(new.weights, weights)
            _write(new.config, config)
            if current.config.exists() and current.config.read_bytes() == config:
                _move(new.weights, current.weights)  # From one checkpoint to the next, this single step is enough.
            else:
                _move(current.config, old.config)
                _move(current.weights, old.weights)
                _move(new.weights, current.weights)
                _move(new.config, current.config)
        finally:
            _settle(current, old, new)


def _settle(current: Files, old: Files, new: Files) -> None:
    """Undoes a save that stopped before its config was in place, last step first, and removes the hidden files."""
    if not current.config.exists():
        if new.config.exists() and not new.weights.exists():
            _move(current.weights, new.weights)
        _move(old.weights, current.weights)
        _move(old.config, current.config)
    for file in (new.config, old.config, new.weights, old.weights):  # The configs go first: they mark a killed save.
        file.unlink(missing_ok=True)


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _move(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        os.replace(source, target)


@contextlib.contextmanager
def _locked(directory: Path, to_write: bool) -> Iterator[None]:
    """Keeps a save apart from other saves and loads of this folder, on a system and a file system that can lock it."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                handle = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
        yield
