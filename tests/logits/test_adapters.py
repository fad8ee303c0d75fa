"""Stacks of adapters on the head."""

import jax
import numpy as np
import pytest

import jlogp
from tests.oracle import plain_stats

pytestmark = pytest.mark.quick_compile

RNG = np.random.default_rng(0)
X, W, A, B = (np.float32(RNG.normal(size=shape) / 2) for shape in [(3, 4, 8), (8, 12), (5, 8, 2), (5, 2, 12)])
LABELS = np.arange(12).reshape(3, 4)


@pytest.mark.parametrize("ids", [np.array([4, -1, 1]), np.repeat([[4], [-1], [1]], 4, 1)], ids=["sequence", "token"])
@pytest.mark.parametrize("factor", [0, 1])
def test_a_nan_in_one_adapter_reaches_only_its_own_tokens(ids, factor):
    def ours(x, w, a, b):
        logits = jlogp.lazy_logits(x, kernel=w, lora=jlogp.LoRAWeights(a, b, 2.0, ids))
        total, stats = jlogp.token_loss(lambda stats: stats.logprobs, logits, LABELS)
        return total, (stats.logprobs, logits.materialize())

    def plain(x, w, a, b):
        z = x[:2] @ w + 2 * (x[:2] @ a[4] @ b[4]) * np.float32([1, 0])[:, None, None]
        return plain_stats(z, LABELS[:2]).logprobs.sum()

    factors = [A.copy(), B.copy()]
    factors[factor][[0, 1], 1, 1] = np.nan  # Slot 0 is not used, and slot 1 by the last sequence.
    grads, (logprobs, full) = jax.jit(jax.grad(ours, range(4), has_aux=True))(X, W, *factors)
    assert np.isnan(logprobs).all(1).tolist() == np.isnan(full).any((1, 2)).tolist() == [False, False, True]
    for actual, wanted in zip(grads, jax.grad(plain, range(4))(X, W, A, B), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5, equal_nan=False)


def test_only_the_adapters_in_use_are_multiplied():
    def flops(slots):
        def logprobs(a, b, ids):
            return jlogp.token_logprobs(jlogp.lazy_logits(X, kernel=W, lora=jlogp.LoRAWeights(a, b, 1.0, ids)), LABELS)

        arguments = np.zeros((slots, 8, 2)), np.zeros((slots, 2, 12)), np.arange(3)
        return jax.jit(logprobs).lower(*arguments).compile().cost_analysis()["flops"]

    assert flops(32) < 1.15 * flops(3)


def test_a_bad_id_is_refused_whatever_the_size_of_the_stack():
    with pytest.raises(ValueError, match="less than 5, but holds 7"):
        jlogp.token_logprobs(jlogp.lazy_logits(X, kernel=W, lora=jlogp.LoRAWeights(A, B, 1.0, [0, 4, 7])), LABELS)
