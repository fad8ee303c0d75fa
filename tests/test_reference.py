import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import log_softmax

from jlogp import reference

pytestmark = pytest.mark.quick_compile

pytestmark = pytest.mark.parametrize("logprobs", [reference.naive_logprobs, reference.categorical_logprobs])


def test_matches_float64_and_differentiates_twice_in_both_modes(logprobs):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(2, 3, 7)), rng.integers(7, size=(2, 3))
    expected = np.take_along_axis(log_softmax(logits, -1), labels[..., None], -1)[..., 0]
    np.testing.assert_allclose(logprobs(logits, labels), expected, atol=1e-6)
    with jax.enable_x64():
        check_grads(jax.jit(lambda z: logprobs(z, labels)), (logits,), order=2)


@pytest.mark.parametrize(
    ("logits", "label", "expected"),
    [
        (np.array([0, -7], jnp.bfloat16), 0, -0.000911),
        (np.full(200, 1e8, np.float32), 0, -5.2983),
        (np.array([-np.inf, -np.inf, 0, 0]), 2, -np.log(2)),
        (np.zeros(300), np.uint8(200), -np.log(300)),
    ],
)
def test_known_values(logprobs, logits, label, expected):
    result = jax.jit(logprobs)(logits, label)
    assert result.dtype == jnp.float32
    np.testing.assert_allclose(result, expected, rtol=1e-3)


def test_ignored_label_gives_zero_even_on_a_nan_row(logprobs):
    value, grad = jax.jit(jax.value_and_grad(logprobs))(jnp.full(200, jnp.nan), -100)
    assert value == 0
    assert not grad.any()


def test_bad_labels(logprobs):
    with pytest.raises(ValueError, match="only 4 tokens"):
        logprobs(jnp.zeros(4), 4)
    assert np.isnan(jax.jit(logprobs)(jnp.zeros(4), 4))
    with pytest.raises(ValueError, match="labels"):
        logprobs(jnp.zeros((2, 4)), jnp.zeros(3, int))
    with pytest.raises(TypeError, match="integers"):
        logprobs(jnp.zeros(4), 1.5)


def test_a_vocabulary_on_an_explicit_axis(logprobs):
    logits = jax.device_put(np.zeros((2, 4)), jax.NamedSharding(jax.make_mesh((2, 2), ("a", "b")), jax.P("a", "b")))
    np.testing.assert_allclose(logprobs(logits, np.array([3, -1])), [-np.log(4), 0], rtol=1e-6)
