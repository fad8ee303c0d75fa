import importlib
import sys

import numpy as np
import pytest

from benchmarks import lora as benchmark
from examples import llama


def test_each_adapter_of_the_example_learns_its_own_task(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama", llama)
    losses = importlib.import_module("examples.multi_adapter").main(["--steps", "60", "--output", str(tmp_path)])
    own = np.eye(4, 3, k=-1, dtype=bool)
    assert losses[own].max() < 0.5 and losses[~own].min() > 2


@pytest.mark.parametrize(("cell", "peer"), [("head/logprobs", "plain"), ("mixed/decode/", "lax.ragged_dot")])
def test_benchmark_cells_agree_with_their_peers(cell, peer, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "WIDTH", 32)
    benchmark.main(["--shape", "12", "8", "50", "--rounds", "1", "--cells", cell])
    assert peer in capsys.readouterr().out
