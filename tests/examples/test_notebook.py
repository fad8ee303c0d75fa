"""The Colab notebook on CPU devices. Its first cell runs with a stand-in for pip."""

import json
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOK = json.loads((ROOT / "examples/colab_tpu.ipynb").read_text("utf-8"))
INSTALL, *CELLS = ("".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code")


@pytest.fixture
def install(monkeypatch):
    """Runs the first cell in a folder, and returns the requirement that it gave to pip."""

    def install(folder, source="", status=0):
        commands, result = [], subprocess.CompletedProcess([], status, stderr="no such repository")
        monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command) or result)
        monkeypatch.chdir(folder)
        exec(INSTALL.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return commands[0][-1]

    return install


def test_the_source_is_the_given_one_an_uploaded_wheel_or_the_checkout(install, tmp_path):
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        install(tmp_path)
    (wheel := tmp_path / "jlogp-0.2.0-py3-none-any.whl").touch()
    assert install(tmp_path).endswith(f"] @ {wheel.as_uri()}")
    assert install(tmp_path, "git+file:///repository").endswith("] @ git+file:///repository")
    assert install(ROOT / "examples").endswith(f"] @ {ROOT.as_uri()}")


@pytest.mark.parametrize(("package", "extra"), [("libtpu", "tpu"), ("jax_cuda12_plugin", "cuda12")])
def test_the_runtimes_plug_in_changes_along_with_jax(install, tmp_path, monkeypatch, package, extra):
    (tmp_path / f"{package}-0.1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert install(ROOT / "examples").startswith(f"jlogp[flax,{extra}")


def test_it_stops_if_pip_fails_or_an_imported_package_was_replaced(install, monkeypatch):
    with pytest.raises(RuntimeError, match="no such repository"):
        install(ROOT / "examples", status=1)
    monkeypatch.setattr(jax, "__version__", "0.7.2")
    with pytest.raises(RuntimeError, match=r"old jax\. .*Restart"):
        install(ROOT / "examples")


def test_the_other_cells():
    names = {}
    for cell in CELLS:
        exec(cell, names)
    assert dict(names["mesh"].shape) == {"data": 4, "model": 2}
    assert max(names["defer_error"], names["mesh_error"]) < 1e-5
    np.testing.assert_array_equal(np.sign(names["change"]), np.sign(names["advantages"]))
    assert names["results"]["jlogp"]["scratch MiB"] < names["results"]["plain"]["scratch MiB"] / 2
