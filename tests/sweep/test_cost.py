"""How many head matmuls a program really runs, and what it costs under `vmap`."""

import jax
import numpy as np
import pytest

import jlogp
from jlogp._logits.heads import Factors
from tests.oracle import Problem
from tests.tiles import tiny

pytestmark = pytest.mark.quick_compile

PROBLEM = Problem("kernel", (32,), 8, 16)
(HIDDEN, KERNEL), HALF, ONES = PROBLEM.params().values(), np.arange(32) % 2, np.ones(32)
LABEL = 1 / 16  # A frozen head's gradient also gathers the label's column.


@pytest.fixture
def matmuls(monkeypatch):
    """Counts, in units of the whole head's, the matmuls that are left after compiling and are run."""
    done, dot = [], Factors.dot

    def counted(self, a, b, a_axis, *others):
        product = dot(self, a, b, a_axis, *others)
        work = product.size * a.shape[a_axis] / (32 * 8 * 16)
        count = lambda _: done.append(work) or np.float32(0)
        return product + jax.pure_callback(
            count, jax.ShapeDtypeStruct((), "float32"), product, vmap_method="sequential"
        )

    def count(fn, wrt=(), mask=ONES, weights=ONES):
        done.clear()
        jax.block_until_ready(jax.jit(jax.value_and_grad(fn, wrt) if wrt else fn)(HIDDEN, KERNEL, mask, weights))
        return sum(done)

    monkeypatch.setattr(Factors, "dot", counted)
    return count


def logprobs(stats):
    return stats.logprobs


def regularised(stats):
    return jax.nn.relu(stats.logprobs + 9) + stats.entropy


def through_stats(loss, **options):
    def total(hidden, kernel, mask, weights):
        logits = jlogp.lazy_logits(hidden, kernel=kernel)
        return loss(jlogp.token_stats(logits, PROBLEM.labels, mask=mask, implementation=tiny(), **options)) @ weights

    return total


def through_loss(loss, **options):
    def total(hidden, kernel, mask, weights):
        logits, loss_fn = jlogp.lazy_logits(hidden, kernel=kernel), lambda stats: loss(stats) * weights
        return jlogp.token_loss(loss_fn, logits, PROBLEM.labels, mask=mask, implementation=tiny(), **options)[0]

    return total


@pytest.mark.parametrize(
    ("total", "wrt", "wanted"),
    [
        (through_stats(logprobs), (), 1),
        (through_stats(logprobs), (0,), 2 + LABEL),
        (through_stats(regularised), (0,), 3),
        (jax.checkpoint(through_stats(regularised)), (0,), 4),
        (through_stats(logprobs), (0, 1), 4),
        (through_stats(regularised, scratch_bytes=2**28), (0, 1), 3),
        (through_loss(logprobs), (), 1),
        (through_loss(logprobs), (0,), 2 + LABEL),
        (through_loss(regularised), (0,), 2),
        (through_loss(regularised), (0, 1), 3),
        (through_loss(lambda stats: stats.logprobs * stats.logprobs.mean()), (0, 1), 4),
    ],
)
def test_head_matmuls(matmuls, total, wrt, wanted):
    assert matmuls(total, wrt) == wanted


def test_rows_that_are_ignored_or_have_no_cotangent_are_skipped(matmuls):
    assert matmuls(through_stats(logprobs), mask=HALF) == 0.5
    assert matmuls(through_stats(logprobs), (0, 1), mask=HALF) == 2
    assert matmuls(through_stats(logprobs), (0, 1), weights=HALF) == 1 + 1.5
    assert matmuls(through_loss(logprobs), (0, 1), mask=HALF) == 1.5


def test_a_trained_head_takes_three_on_a_mesh(matmuls):
    with jax.set_mesh(jax.make_mesh((2, 2), ("dp", "tp"), (jax.sharding.AxisType.Auto,) * 2)):
        assert matmuls(through_loss(regularised, vocab_axis="tp"), (0, 1)) == 3


@pytest.mark.parametrize("wrt", [(0,), (0, 1)])
def test_grad_of_vmap_needs_the_memory_of_leading_axes(wrt):
    logprobs = lambda h, w, y: jlogp.token_logprobs(jlogp.lazy_logits(h, embedding=w), y)
    types = ((64, 128, 1024), "bfloat16"), ((65_536, 1024), "bfloat16"), ((64, 128), "int32")

    def scratch(fn):
        lowered = jax.jit(jax.grad(lambda *args: fn(*args).sum(), wrt)).lower(
            *(jax.ShapeDtypeStruct(*x) for x in types)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(jax.vmap(logprobs, (0, None, 0))) <= 1.2 * scratch(logprobs)
