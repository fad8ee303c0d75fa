"""The harness's checks, and that the suites still run. Nothing here depends on a measured time."""

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import harness
from benchmarks.__main__ import main
from benchmarks.harness import Result, Way
from benchmarks.workload import Batch


@pytest.mark.parametrize("wrong", [lambda x: x * 1.1, lambda x: x * jnp.nan, lambda x: x[:1]])
def test_a_peer_with_another_result_is_refused(wrong):
    x = np.ones(3, np.float32)
    with pytest.raises(AssertionError):
        harness.compare({"jlogp": Way(jnp.abs, x), "peer": Way(wrong, x)}, rounds=1)


def test_peers_are_shown_at_their_best():
    seconds = {"jlogp": 1.0, "scan/1": 5.0, "scan/2": 2.0, "optax": 3.0}
    results = {name: Result(time, None, None, None) for name, time in seconds.items()}
    assert list(harness.best_settings(results)) == ["jlogp", "scan/2", "optax"]
    assert harness.speedup(results) == ("scan/2", 2.0)


@pytest.mark.parametrize("tokens", [8, 600, 1024])
def test_exactly_half_is_masked(tokens):
    assert Batch(tokens, 8, 8).mask("half").sum() == tokens // 2


@pytest.mark.parametrize(
    ("suite", "cell", "peer"),
    [
        ("core", "lazy/trained/half", "optax/kernel"),
        ("core", "array/bf16/forward/half", "optax"),
        ("step", "loss/half", "scan-fused/256 kernel"),
        ("step", "kl/forward/half", "scan/256 kernel"),
        ("step", "top/array/half", "plain"),
        ("sampling", "decode/1/f32/min_p", "plain"),
        ("sampling", "allowed/lazy/forward", "plain-call"),
    ],
)
def test_cells_run_and_agree_with_a_peer(suite, cell, peer, capsys):
    main([suite, "--shape", "12", "8", "50", "--rounds", "1", "--cells", cell, "--peers", peer])
    summary = capsys.readouterr().out.splitlines()[-1]
    assert cell in summary
    assert peer in summary
