import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jlogp
from tests.oracle import Problem, check

KEY = jax.random.key(0)


def check_top(problem, k, wrt=None, **kwargs):
    ours = lambda logits, **options: jlogp.top_logprobs(logits, k, **options)[0]
    return check(problem, ours, lambda z: jax.lax.top_k(jax.nn.log_softmax(z), k)[0], wrt, **kwargs)


@pytest.mark.parametrize(("head", "wrt"), [("array", None), ("kernel", None), ("embedding", ["hidden"])])
@pytest.mark.quick_compile
def test_top_logprobs(head, wrt):
    check_top(Problem(head, columns=301, bias=True, temperature=1, masked=True, vocab_size=290).tiled(), 3, wrt)


@settings(max_examples=30)
@given(st.integers(0, 2**16), st.integers(1, 1000), st.sampled_from([1, 7]))
def test_top_ids_are_those_of_a_stable_sort(seed, levels, k):
    z = np.random.default_rng(seed).integers(levels, size=(3, 1001)).astype(np.float32)
    np.testing.assert_array_equal(jlogp.top_logprobs(z, k)[1], np.argsort(-z, kind="stable")[:, :k])


def test_top_beyond_the_possible_tokens():
    logprobs, ids = jlogp.top_logprobs(np.float32([-np.inf, -14, 0, 9]), 3, vocab_size=3)
    np.testing.assert_array_equal(ids, [2, 1, -1])
    np.testing.assert_allclose(logprobs, [-np.log1p(np.exp(-14)), -14.000001, -np.inf], rtol=1e-6)


def assert_frequencies(tokens, probabilities):
    """Every count within 4.5 standard deviations, and 0 for an impossible token."""
    counts, mean = np.bincount(np.ravel(tokens), minlength=len(probabilities)), np.size(tokens) * probabilities
    assert np.all(np.abs(counts - mean) <= 4.5 * np.sqrt(mean * (1 - probabilities))), (counts, mean)


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({}, 10),
        ({"top_k": 4}, 4),
        ({"top_p": 0.7}, 3),
        ({"top_k": 4, "top_p": 0.55}, 2),
        ({"top_k": 1}, 1),
        ({"top_k": 99, "top_p": np.float32(1)}, 10),
    ],
)
def test_frequencies_and_replay(filters, kept):
    p = np.array([0.02, 0.35, 0, 0.04, 0.15, 0.1, 0.25, 0.03, 0.025, 0.02, 0.015])
    bias = np.where(p > 0, 2 * np.log(np.maximum(p, 1e-9)), -np.inf)
    logits = jlogp.lazy_logits(np.zeros((20_000, 2)), kernel=np.zeros((2, 12)), bias=np.append(bias, 9), vocab_size=11)
    sample = jlogp.sample_tokens(KEY, logits, temperature=2.0, **filters)
    best = np.argsort(-p, kind="stable")[:kept]
    p = np.where(np.isin(np.arange(11), best), p, 0) / p[best].sum()
    assert_frequencies(sample.tokens, p)
    np.testing.assert_allclose(sample.logprobs, np.log(p[sample.tokens]), atol=1e-6)
    if filters:
        np.testing.assert_array_equal(sample.support[0][sample.support[0] >= 0], best)
    else:
        assert sample.support is None
    replayed = jlogp.token_logprobs(logits, sample.tokens, support=sample.support, temperature=2.0)
    np.testing.assert_allclose(replayed, sample.logprobs, atol=1e-6)


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.9}])
@pytest.mark.quick_compile
def test_a_sample_is_differentiable_as_its_replay_is(filters):
    problem = Problem(columns=300, masked=True, temperature=2)

    def sampled(p):
        sample = jlogp.sample_tokens(KEY, problem.logits(p), **filters, **problem.options(p))
        return sample.logprobs.sum(), sample

    grads, sample = jax.jit(jax.grad(sampled, has_aux=True))(problem.params())

    def replay(p):
        return jlogp.token_logprobs(
            problem.logits(p), sample.tokens, support=sample.support, **problem.options(p)
        ).sum()

    for name, wanted in jax.jit(jax.grad(replay))(problem.params()).items():
        np.testing.assert_allclose(grads[name], wanted, atol=1e-5, equal_nan=False)
    assert all(not x[~problem.mask].any() for x in jax.tree.leaves(sample))


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"top_p": 0.5}])
def test_a_nan_logit_shows(filters):
    z = np.zeros((2, 500), np.float32)
    z[0, 400], z[1, 400] = np.nan, -np.nan
    assert np.isnan(jlogp.sample_tokens(KEY, z, **filters).logprobs).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda z: jlogp.top_logprobs(z, 6), ValueError, "k is 6.*5"),
        (lambda z: jax.jit(jlogp.top_logprobs)(z, 2), TypeError, "static"),
        (lambda z: jlogp.sample_tokens(KEY, z, top_k=2.5), TypeError, "top_k must be integers"),
        (lambda z: jlogp.sample_tokens(KEY, z, min_p=-0.1), ValueError, "min_p must be from 0 to 1"),
        (lambda z: jlogp.sample_tokens(KEY, z, top_p=1.5), ValueError, "top_p must be above 0"),
        (lambda z: jlogp.sample_tokens(KEY, z, temperature=-1), ValueError, "temperature must be positive"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.zeros(5))
