"""What the package's requirements promise, and what a user sees where Flax is missing or does not work."""

import os
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jlogp._base.optional import OLDEST_FLAX, import_flax

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
WITHOUT_FLAX = """
import jax.numpy as jnp
from jlogp import constrained, reference, rl, training

assert training.mixed_precision(jnp.sum)(jnp.ones(2)).grads.tolist() == [1, 1]
assert training.optimal_n_tokens(jnp.ones(99), tokens_per_step=1) == training.optimal_n_tokens(99, tokens_per_step=1)
for needs_flax in ["import jlogp.lora", "training.mixed_precision(jnp.sum, jnp.float16)(jnp.ones(2))"]:
    try:
        exec(needs_flax)
    except ImportError as error:
        print(error)
"""


def requirements(extra=None):
    lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    return {requirement.name: requirement for requirement in map(Requirement, lines)}


@pytest.mark.parametrize("device", [None, "cuda12", "cuda13", "tpu"])
def test_the_core_accepts_any_later_jax_and_a_device_brings_its_plug_in(device):
    assert "flax" not in requirements(device)
    assert "99" in requirements(device)["jax"].specifier
    assert requirements(device)["jax"].extras == ({device} if device else set())


def test_only_lora_and_the_loss_scale_need_flax_and_they_give_the_command(tmp_path):
    (tmp_path / "flax.py").write_text("raise AttributeError('made for another jax')")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT]))}
    run = subprocess.run([sys.executable, "-c", WITHOUT_FLAX], env=env, check=True, capture_output=True, text=True)
    assert run.stdout.startswith("jlogp.lora needs Flax")
    assert run.stdout.count('pip install ".[flax]"') == run.stdout.count("made for another jax") == 2


def test_a_flax_older_than_the_extra_allows_is_refused(monkeypatch):
    assert requirements("flax")["flax"].specifier == f">={OLDEST_FLAX}"
    flax = types.ModuleType("flax")
    monkeypatch.setitem(sys.modules, "flax", flax)
    flax.__version__ = "0.100.0"
    assert import_flax("flax", needed_by="LoRA") is flax
    flax.__version__ = "0.9.0"
    with pytest.raises(ImportError, match=r"(?s)but this is 0\.9\.0.*pip install"):
        import_flax("flax", needed_by="LoRA")
