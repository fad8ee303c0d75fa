"""The loops and reductions that a GPU or TPU gets, run on the CPU with small tiles."""

import jax.numpy as jnp
import numpy as np
import pytest

import jlogp
from jlogp._backends.xla import plan
from tests.api.test_loss import check_loss, regularised
from tests.oracle import Problem, check_stats
from tests.tiles import tiny

EVERYTHING = {"bias": True, "softcap": 4.0, "temperature": 2, "masked": True, "vocab_size": 30}


GPU = {"implementation": tiny(4, 16, plan.GPU)}


@pytest.mark.parametrize(
    "problem",
    [
        Problem("kernel", (2, 9), lora=2, **EVERYTHING),
        Problem("embedding", (7,), dtype="bfloat16"),
        Problem("array", **EVERYTHING),
        Problem("array", dtype="bfloat16"),
    ],
)
def test_value_and_gradients(problem):
    check_stats(problem, **GPU)


def test_frozen_head():
    check_stats(Problem("embedding", (2, 4), **EVERYTHING), "logprobs", wrt=["hidden"], **GPU)


def test_token_loss():
    check_loss(Problem("kernel", (2, 2), masked=True), regularised, **GPU)


def test_every_number_of_live_rows_gives_the_same_bits():
    problem = Problem("embedding", (18,))
    logits = problem.logits(problem.params())
    everyone = jlogp.token_logprobs(logits, problem.labels, mask=np.ones(18, bool), **GPU)
    for live in range(18):
        mask = np.arange(18) >= 18 - live
        np.testing.assert_array_equal(jlogp.token_logprobs(logits, problem.labels, mask=mask, **GPU), everyone * mask)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_one_read_of_hard_rows(dtype):
    rows = np.full((4, 200), -np.inf)
    rows[0], rows[1, [0, 150]], rows[2, [0, 7]], rows[3, [0, 9]] = 1e8, 0, (0, -16), (0, np.nan)
    stats = jlogp.token_stats(jnp.asarray(rows, dtype), np.zeros(4, int), **GPU)
    np.testing.assert_allclose(stats.logprobs, [-np.log(200), -np.log(2), -np.log1p(np.exp(-16)), np.nan], rtol=1e-6)
    np.testing.assert_allclose(stats.entropy, [np.log(200), np.log(2), 17 * np.exp(-16), np.nan], rtol=1e-6)
