"""The loops and reductions that a GPU or TPU gets, run on the CPU with small tiles."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jlogp
from jlogp._api import call as request
from jlogp._sweep import plan
from tests.api.test_loss import check_loss, regularised
from tests.oracle import Problem, check_stats

EVERYTHING = {"bias": True, "softcap": 4.0, "temperature": 2, "masked": True, "vocab_size": 30}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, cuda=None, **_: (cuda or default)(*args))
    monkeypatch.setattr(plan, "ACCELERATOR", plan.ACCELERATOR._replace(rows=(4, 4), tile=4 * 16, stack=2))
    monkeypatch.setattr(plan, "LANES", 1)
    request._run_jitted.clear_cache()
    yield
    request._run_jitted.clear_cache()


@pytest.mark.parametrize(
    "problem",
    [
        Problem("kernel", (2, 9), lora=2, **EVERYTHING),  # Three blocks of five are live: two tiles, one half empty.
        Problem("embedding", (7,), dtype="bfloat16"),  # One tile of both blocks.
        Problem("array", **EVERYTHING),
        Problem("array", dtype="bfloat16"),
    ],
)
def test_value_and_gradients(problem):
    check_stats(problem)


def test_frozen_head():
    check_stats(Problem("embedding", (2, 4), **EVERYTHING), "logprobs", wrt=["hidden"])


def test_token_loss_takes_the_backward_sweep():
    check_loss(Problem("kernel", (2, 2), masked=True), regularised)


def test_every_number_of_live_rows_gives_the_same_bits():
    problem = Problem("embedding", (18,))
    logits = problem.logits(problem.params())
    everyone = jlogp.token_logprobs(logits, problem.labels, mask=np.ones(18, bool))
    for live in range(18):
        mask = np.arange(18) >= 18 - live
        np.testing.assert_array_equal(jlogp.token_logprobs(logits, problem.labels, mask=mask), everyone * mask)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_one_read_of_hard_rows(dtype):
    rows = np.full((4, 200), -np.inf)
    rows[0], rows[1, [0, 150]], rows[2, [0, 7]], rows[3, [0, 9]] = 1e8, 0, (0, -16), (0, np.nan)
    stats = jlogp.token_stats(jnp.asarray(rows, dtype), np.zeros(4, int))
    np.testing.assert_allclose(stats.logprobs, [-np.log(200), -np.log(2), -np.log1p(np.exp(-16)), np.nan], rtol=1e-6)
    np.testing.assert_allclose(stats.entropy, [np.log(200), np.log(2), 17 * np.exp(-16), np.nan], rtol=1e-6)
