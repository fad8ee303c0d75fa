"""Small inputs that break libraries of this kind, on every path that a row of logits can take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jlogp
from tests.tiles import tiny

INF = np.inf


def as_array(z):
    return z


def as_head(z):
    """The logits as a bias, which may hold -inf where a matmul could not."""
    return jlogp.lazy_logits(jnp.ones(1, z.dtype), kernel=jnp.zeros((1, len(z)), z.dtype), bias=z)


@pytest.fixture(params=["array", "lazy", "sharded"])
def stats(request):
    """`stats(z, label)` gives the statistics of one row, and their Jacobians."""
    wrap = as_array if request.param == "array" else as_head

    def stats(z, label, **options):
        z = jnp.asarray(z, None if hasattr(z, "dtype") else float)
        if request.param == "sharded":
            z, options = (
                jax.device_put(
                    z, jax.NamedSharding(jax.make_mesh((2,), ("tp",), (jax.sharding.AxisType.Auto,)), jax.P())
                ),
                options | {"vocab_axis": "tp"},
            )
        fn = lambda z: (jlogp.token_stats(wrap(z), label, implementation=tiny(columns=2), **options),) * 2
        return jax.device_get(jax.jit(jax.jacrev(fn, has_aux=True))(z))[::-1]

    return stats


def close(actual, wanted, rtol=2e-6):
    np.testing.assert_allclose(actual, wanted, rtol=rtol, equal_nan=False)


def test_low_precision_normaliser(stats):
    values, _ = stats(jnp.array([0, -7], jnp.bfloat16), 0)
    assert values.logprobs.dtype == np.float32
    close(values.logprobs, -np.log1p(np.exp(-7)))


def test_large_common_offset(stats):
    values, grads = stats(np.full(200, 1e8, np.float32), 3)
    close([values.logprobs, values.entropy], [-np.log(200), np.log(200)])
    close(grads.logprobs, (np.arange(200) == 3) - 1 / 200)


@pytest.mark.parametrize("ban", [-INF, np.finfo(np.float32).min])
def test_banned_tile_and_shard(stats, ban):
    values, grads = stats([ban, ban, 0, 0], 2)
    close(values, [-np.log(2), np.log(2), np.log(2)])
    np.testing.assert_allclose(grads, [[0, 0, 0.5, -0.5], [0, 0, 0, 0], [0, 0, 0.5, 0.5]], atol=1e-7)


def test_banned_label_and_only_token(stats):
    values, grads = stats([-INF, 3, -INF], 0)
    np.testing.assert_array_equal(values, [-INF, 0, 3])
    np.testing.assert_array_equal(grads, [[1, -1, 0], [0, 0, 0], [0, 1, 0]])


def test_tile_padding_in_the_normaliser(stats):
    close(stats([-10, -10, -10], 1)[0].logprobs, -np.log(3))


def test_confident_token_keeps_relative_accuracy(stats):
    z = np.float32([-3, -2.5, 14, -4, -20])
    p = np.exp(z.astype(np.float64) - 14) / np.exp(z.astype(np.float64) - 14).sum()
    values, grads = stats(z, 2)
    entropy = -(p * np.log(p)).sum()
    close([values.logprobs, values.entropy], [np.log(p[2]), entropy])
    close(grads.logprobs, (np.arange(5) == 2) - p, 1e-5)
    close(grads.entropy, -p * (np.log(p) + entropy), 1e-5)


@pytest.mark.parametrize("place", [0, 4])
def test_a_live_nan_stays_nan(stats, place):
    assert np.isnan(stats(np.where(np.arange(5) == place, np.nan, 1), 0)[0]).all()


def test_ignore_index_does_not_wrap_round(stats):
    assert not any(x.any() for x in jax.tree.leaves(stats(np.arange(200.0), -100)))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_narrow_label_type(dtype, convert):
    z = np.linspace(0, 5, 300)
    close(jlogp.token_logprobs(z, convert(dtype(200))), z[200] - np.log(np.exp(z).sum()))


def test_softcap_comes_before_temperature():
    logits = jlogp.lazy_logits(np.ones(1), kernel=np.array([[0.0, 60]]), softcap=30)
    close(jlogp.token_logprobs(logits, 0, temperature=2), -14.4604, 1e-5)


def test_temperature_gradient_with_a_banned_token():
    grad = jax.grad(lambda t: jlogp.token_logprobs(np.array([0, 1, -INF]), 0, temperature=t))(2.0)
    close(grad, 0.25 / (1 + np.exp(-0.5)))


@pytest.mark.parametrize("head", ["kernel", "head_fn"])
def test_gradient_is_not_rounded_at_every_chunk(head):
    row, kernel = jnp.array([0.7, -1.3], jnp.bfloat16), jnp.array([[0.1, 0.9, -0.4], [1.1, 0.3, 0.2]], jnp.bfloat16)

    def grad(rows):
        lazy = lambda w: jlogp.lazy_logits(
            jnp.tile(row, (rows, 1)), **{head: w if head == "kernel" else lambda x: x @ w}
        )
        return np.float32(
            jax.grad(lambda w: jlogp.token_logprobs(lazy(w), np.ones(rows, int), implementation=tiny(8, 2)).sum())(
                kernel
            )
        )

    np.testing.assert_array_equal(grad(1024), 1024 * grad(1))


def test_each_token_has_its_own_cotangent():
    hidden, kernel, labels = np.float32([[1, 2], [3, -1]]), np.float32([[0.5, 0, 1], [1, 0.2, 0]]), np.array([0, 1])
    logprobs = lambda w, rows: jlogp.token_logprobs(jlogp.lazy_logits(hidden[rows], kernel=w), labels[rows])
    weighted = lambda w: logprobs(w, slice(2)) @ jnp.array([0.0, 1])
    np.testing.assert_array_equal(jax.grad(weighted)(kernel), jax.grad(logprobs)(kernel, 1))
    np.testing.assert_array_equal(jax.grad(lambda w: 2 * weighted(w))(kernel), 2 * jax.grad(weighted)(kernel))


def test_the_heads_adapter_is_not_dropped():
    def logprob(b):
        lora = jlogp.LoRAWeights(np.ones((1, 1)), b)
        return jlogp.token_logprobs(jlogp.lazy_logits(np.ones(1), kernel=np.zeros((1, 2)), lora=lora), 1)

    value, grad = jax.value_and_grad(logprob)(np.array([[0.0, 1]]))
    close([value, *grad[0]], [-0.31326, -0.26894, 0.26894], 1e-4)


def test_shard_order_to_token_order():
    layout = jlogp.VocabLayout(4, 2, num_shards=2, padded_size=8)
    assert layout.token_ids.tolist() == [0, 1, 4, -1, 2, 3, 5, -1]
    assert layout.sharded_to_full.tolist() == [0, 1, 4, 5, 2, 6, 3, 7]


def test_default_layout_pads_base_and_added_tokens_to_64():
    layout = jlogp.VocabLayout(100, 3, num_shards=2)
    assert layout.token_ids.reshape(2, 96).tolist() == [
        [*range(64), 100, 101, 102, *[-1] * 29],
        [*range(64, 100), *[-1] * 60],
    ]
