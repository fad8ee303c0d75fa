"""Read and write the two files of a PEFT adapter."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # which also gives NumPy its bfloat16
import numpy as np
import safetensors.numpy

from jlogp.lora.peft.config import PeftConfig

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
# With a resized vocabulary or trained biases, PEFT also writes out the insides of a module in `modules_to_save`.
WRAPPED = re.compile(r"\.(?:original_module|modules_to_save(?:\.default)?)(?=\.)")


def read_adapter(directory: Path) -> tuple[PeftConfig, dict[str, np.ndarray]]:
    """The configuration, and the tensors by name without PEFT's prefix."""
    if (directory / PICKLE).exists() and not (directory / WEIGHTS).exists():
        raise ValueError(
            f"{directory / PICKLE} is a pickle, which can run code and is never opened. Load it with PEFT if you trust "
            "it, and save it again with safe_serialization=True."
        )
    for name in (CONFIG, WEIGHTS):
        if not (directory / name).is_file():
            raise FileNotFoundError(f"{directory} is not a folder with an {name}.")
    try:
        fields = json.loads((directory / CONFIG).read_bytes())
    except ValueError as error:
        raise ValueError(f"{directory / CONFIG} is not valid JSON: {error}") from error
    config = PeftConfig.from_json(fields)
    try:
        tensors = safetensors.numpy.load_file(directory / WEIGHTS)
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:  # the last two: a dtype that NumPy lacks
        raise ValueError(f"{directory / WEIGHTS} cannot be read: {error}") from error
    for key, tensor in tensors.items():
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(f"{key} has dtype {tensor.dtype}: quantised tensors are not supported.")
    named = {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}
    if len(named) < len(tensors):
        raise ValueError(f"{directory / WEIGHTS} holds a tensor both with and without the prefix {PREFIX!r}.")
    return config, {key: tensor for key, tensor in named.items() if not _is_repeat(key, named)}


def _is_repeat(key: str, tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether PEFT computes with the tensor of the plain name instead."""
    plain = WRAPPED.sub("", key)
    return plain != key and plain in tensors


def write_adapter(directory: Path, fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Both files are complete on disk before either replaces an old one, and a failure puts the old pair back."""
    # safetensors writes an array's buffer as it lies in memory, whatever its strides.
    named = {PREFIX + key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
    contents = {
        CONFIG: (json.dumps(fields, indent=2) + "\n").encode(),
        WEIGHTS: safetensors.numpy.save(named, metadata={"format": "pt"}),
    }
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".saving-") as folder:
        staged, old_config = Path(folder), Path(folder, "old.json")
        for name, content in contents.items():
            with (staged / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if (directory / CONFIG).exists():
            shutil.copy2(directory / CONFIG, old_config)
        try:
            os.replace(staged / CONFIG, directory / CONFIG)
            os.replace(staged / WEIGHTS, directory / WEIGHTS)
        except BaseException:
            if (staged / WEIGHTS).exists() and not (staged / CONFIG).exists():  # stopped between the two
                (directory / CONFIG).unlink()
                if old_config.exists():
                    old_config.rename(directory / CONFIG)
            raise
