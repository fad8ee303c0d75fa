"""Read and write the two files of a PEFT adapter.

Two files cannot be replaced at once. A save therefore takes the old config away first and puts the new one in last,
so no reader ever finds a config beside another adapter's weights. While there is no config, the adapter is the old
one, whose files wait in a hidden folder. Once there is one it is read as it stands, so an edit by hand counts.
"""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # which also gives NumPy its bfloat16
import numpy as np
import safetensors.numpy

from jlogp.lora.peft.config import PeftConfig

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
MLX_WEIGHTS = "adapters.safetensors"
SAVING, OLD, NEW = ".saving", ".saving/old", ".saving/new"
PREFIX = "base_model.model."
# With a resized vocabulary or trained biases, PEFT also writes out the insides of a module in `modules_to_save`.
WRAPPED = re.compile(r"\.(?:original_module|modules_to_save(?:\.default)?)(?=\.)")


def read_adapter(directory: Path) -> tuple[PeftConfig, dict[str, np.ndarray]]:
    """The configuration, and the tensors by name without PEFT's prefix."""
    with _locked(directory, to_write=False):
        config_file, weights_file = _current_files(directory)
        try:
            fields = json.loads(config_file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{config_file} is not valid JSON: {error}") from error
        config = PeftConfig.from_json(fields)
        try:
            tensors = safetensors.numpy.load_file(weights_file)
        except (safetensors.SafetensorError, AttributeError, TypeError) as error:  # or a dtype that NumPy lacks
            raise ValueError(f"{weights_file} cannot be read: {error}") from error
    for key, tensor in tensors.items():
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(f"{key} has dtype {tensor.dtype}: quantised tensors are not supported.")
    named = {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}
    if len(named) < len(tensors):
        raise ValueError(f"{directory / WEIGHTS} holds a tensor both with and without the prefix {PREFIX!r}.")
    return config, {key: tensor for key, tensor in named.items() if not _is_repeat(key, named)}


def _current_files(directory: Path) -> tuple[Path, Path]:
    config, weights = directory / CONFIG, directory / WEIGHTS
    if not config.exists() and (directory / OLD / CONFIG).exists():  # A save was killed.
        config = directory / OLD / CONFIG
        if (directory / OLD / WEIGHTS).exists() or not (directory / NEW / WEIGHTS).exists():
            weights = directory / OLD / WEIGHTS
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
    """Whether PEFT computes with the tensor of the plain name instead."""
    plain = WRAPPED.sub("", key)
    return plain != key and plain in tensors


def write_adapter(directory: Path, fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Both files are complete on disk before an old one is touched, and a failure puts the old pair back."""
    # safetensors writes an array's buffer as it lies in memory, whatever its strides.
    named = {PREFIX + key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
    weights = safetensors.numpy.save(named, metadata={"format": "pt"})
    config = (json.dumps(fields, indent=2) + "\n").encode()
    directory.mkdir(parents=True, exist_ok=True)
    with _locked(directory, to_write=True):
        _settle(directory)
        try:
            _swap_in(directory, config, weights)
        finally:
            _settle(directory)


def _swap_in(directory: Path, config: bytes, weights: bytes) -> None:
    for folder in (OLD, NEW):
        (directory / folder).mkdir(parents=True, exist_ok=True)
    for name, content in ((WEIGHTS, weights), (CONFIG, config)):
        with (directory / NEW / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    if (directory / CONFIG).exists() and (directory / CONFIG).read_bytes() == config:
        os.replace(directory / NEW / WEIGHTS, directory / WEIGHTS)  # One step, as from checkpoint to checkpoint.
        return
    _move((CONFIG, WEIGHTS), directory, directory / OLD)
    _move((WEIGHTS, CONFIG), directory / NEW, directory)


def _settle(directory: Path) -> None:
    """Undoes a save that stopped before its config was in place, last step first, and removes the hidden folder."""
    if not (directory / CONFIG).exists():
        if (directory / NEW / CONFIG).exists() and not (directory / NEW / WEIGHTS).exists():
            _move((WEIGHTS,), directory, directory / NEW)
        _move((WEIGHTS, CONFIG), directory / OLD, directory)
    for file in (directory / NEW / CONFIG, directory / OLD / CONFIG):  # These two mark a save as unfinished.
        file.unlink(missing_ok=True)
    shutil.rmtree(directory / SAVING, ignore_errors=True)


def _move(names: tuple[str, ...], source: Path, target: Path) -> None:
    for name in names:
        if os.path.lexists(source / name):
            os.replace(source / name, target / name)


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
