"""`LazyLogits` where a trainer treats it as an array, quantised heads, and head functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jlogp
from jlogp import reference
from tests.oracle import Problem, plain_stats
from tests.tiles import tiny

PROBLEM = Problem("kernel", (2, 6), bias=True, softcap=4.0, lora=2)
RNG = np.random.default_rng(0)
X, W = np.float32(RNG.normal(size=(2, 6, 8))), np.float32(RNG.normal(size=(8, 12)))


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z[:, :-1],
        lambda z: z[1, 2],
        lambda z: z[..., ::-2, :],
        lambda z: z[None, :, jnp.array([4, 0])],
        lambda z: z[np.arange(12).reshape(2, 6) % 5 == 0],
        lambda z: z.reshape(-1, 37)[3:] / 0.7,
        lambda z: np.float32(2) * z.astype(jnp.float32) * jnp.array(0.3),
    ],
)
@pytest.mark.quick_compile
def test_what_stays_lazy(use):
    params = PROBLEM.params()
    logits, wanted = use(PROBLEM.logits(params)), use(PROBLEM.full(params))
    assert isinstance(logits, jlogp.LazyLogits) and logits.shape == wanted.shape
    np.testing.assert_allclose(np.asarray(logits), wanted, atol=1e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z[..., 3],
        lambda z: z[..., None],
        lambda z: z.reshape(2, -1),
        lambda z: (1 + z).argmax(-1),
        lambda z: 4 * (z == jnp.asarray(z)) + 2 * (z == 0.5) + (z != jnp.asarray(z)),
        jnp.asarray,
    ],
)
def test_the_rest_gives_the_array(use):
    params = PROBLEM.params()
    np.testing.assert_allclose(jax.jit(use)(PROBLEM.logits(params)), use(PROBLEM.full(params)), atol=1e-5)


def test_it_prints_its_shape_or_whatever_has_replaced_its_arrays():
    logits = jlogp.lazy_logits(X, kernel=W)
    assert repr(logits) == "LazyLogits(shape=(2, 6, 12), dtype=float32)"
    assert "(8, 12)" in repr(jax.tree.map(np.shape, logits)) and "None" in repr(jax.tree.map(lambda x: None, logits))


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn"])
@pytest.mark.quick_compile
def test_a_quantised_head(dtype):
    codes, labels = RNG.integers(-7, 8, size=(12, 8)), np.arange(12).reshape(2, 6)
    lazy = lambda x, scale: jlogp.lazy_logits(x, embedding=jnp.asarray(codes, dtype), scale=scale, bias=W[1])

    def grads(fn):
        return jax.jit(jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1)))(X, W[0] / 9)

    wanted = grads(lambda x, scale: plain_stats(x @ codes.T * scale + W[1], labels).logprobs)
    for score in (reference.naive_logprobs, lambda *args: jlogp.token_logprobs(*args, implementation=tiny(4, 5))):
        for x, y in zip(
            *map(jax.tree.leaves, (grads(lambda *a, score=score: score(lazy(*a), labels)), wanted)), strict=True
        ):
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5)


def test_token_entropy():
    z = np.float32([[0, 0, -np.inf], [-3, 2, -2.5]])
    p = np.exp(np.float64(z[1])) / np.exp(np.float64(z[1])).sum()
    entropy = -(p * np.log(p)).sum()
    np.testing.assert_allclose(jlogp.token_entropy(z), [np.log(2), entropy], rtol=1e-5)
    grad = jax.grad(lambda z: jlogp.token_entropy(z).sum())(z)
    np.testing.assert_allclose(grad[1], -p * (np.log(p) + entropy), rtol=1e-4)
    np.testing.assert_allclose(grad[0], 0, atol=1e-7)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x - x.mean(0),
        lambda x: jnp.cumsum(x, 0) / 4,
        lambda x: x[::-1],
        jax.jit(lambda x: x / len(x)),
        lambda x: x / len(x),
        lambda x: x + np.arange(len(x), dtype="f")[:, None] / 9,
        lambda x: jnp.fft.fft(x, axis=0).real / 3,
    ],
)
@pytest.mark.quick_compile
def test_a_head_fn_that_mixes_rows_before_its_matmul_gives_its_own_result(before):
    logits = jlogp.lazy_logits(X, head_fn=lambda x: before(x) @ W)
    wanted = plain_stats((before(X.reshape(12, 8)) @ W).reshape(2, 6, 12)[:, 1:], np.ones((2, 5), int)).logprobs
    np.testing.assert_allclose(jlogp.token_logprobs(logits[:, 1:], np.ones((2, 5), int)), wanted, atol=1e-5)


def test_a_backward_rule_that_mixes_rows_sees_all_of_them():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, ct: (ct / jnp.linalg.norm(ct),))
    total = lambda x: jlogp.token_logprobs(
        jlogp.lazy_logits(x, head_fn=lambda x: clip(x) @ W), np.ones((2, 6), int)
    ).sum()
    np.testing.assert_allclose(np.linalg.norm(jax.grad(total)(X)), 1, rtol=1e-5)


def test_dividing_by_a_tiny_temperature():
    for logits in (jlogp.lazy_logits(X, kernel=W) / 1e-8, jlogp.defer(lambda x: x @ W * 1e8)(jnp.asarray(X))):
        assert not jlogp.token_entropy(logits).any() and not jlogp.kl_divergence(logits, logits).any()


def test_a_layout_on_one_side_only_is_ambiguous():
    logits = jlogp.lazy_logits(X, kernel=W, vocab_size=jlogp.VocabLayout(6, 6, num_shards=2, padded_size=12))
    with pytest.raises(ValueError, match="column order or in token order"):
        jlogp.kl_divergence(logits, logits + 0)


def test_a_head_fn_that_mixes_rows_and_cannot_be_cut_is_refused():
    with pytest.raises(ValueError, match=r"through reduce_sum.*cumsum"):
        jlogp.lazy_logits(X, head_fn=lambda x: jnp.cumsum((x - x.mean(0)) @ W, 1))


@pytest.mark.parametrize("after", [lambda z: z, lambda z: z - z.mean(1, keepdims=True)], ids=["cut", "blocks"])
@pytest.mark.quick_compile
def test_ignored_rows_do_not_spoil_a_norm_in_the_head(after):
    mask, labels = np.arange(12).reshape(2, 6) > 6, np.ones((2, 6), int)
    head = lambda x, gain: after(x / jnp.linalg.norm(x, axis=1, keepdims=True) * gain @ W)

    def ours(x, gain):
        logits = jlogp.lazy_logits(x, head_fn=lambda x: head(x, gain))
        return jlogp.token_logprobs(logits, labels, mask=mask, implementation=tiny()).sum()

    plain = lambda x, gain: plain_stats(head(x[mask], gain), labels[mask]).logprobs.sum()
    spoilt = np.where(mask[..., None], X, np.float32([[[0]], [[np.nan]]]))
    for x, y in zip(jax.jit(jax.grad(ours, (0, 1)))(spoilt, W[:, 0]), jax.grad(plain, (0, 1))(X, W[:, 0]), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)


def test_blocks_of_a_prime_length_with_every_token_axis_sharded_cost_no_more():
    mesh = jax.make_mesh((2, 2, 2), ("dp", "sp", "tp"))

    def compiled(length, spec):
        def total(x, w):
            logits = jlogp.lazy_logits(x, head_fn=lambda x: jax.nn.log_softmax(x @ w))
            return jlogp.token_logprobs(logits, np.ones((2, length), int)).sum()

        types = [((2, length, 16), spec), ((16, 2**16), P())]
        arguments = (
            jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, spec)) for shape, spec in types
        )
        return jax.jit(jax.grad(total)).lower(*arguments).compile()

    even, prime = compiled(8192, P("dp", "sp")), compiled(8191, P("dp"))
    assert even.memory_analysis().temp_size_in_bytes < 2**30  # A device's share of the logits alone would be that.
    assert 0.4 < prime.cost_analysis()["flops"] / even.cost_analysis()["flops"] < 2.5


def test_eager_functions_with_rules_and_changing_numbers_compile_once(compilations):
    def call(c):
        logits = jlogp.lazy_logits(X, head_fn=lambda x: c * jax.nn.relu(x) @ W)
        return jlogp.token_loss(lambda s: c * jax.nn.relu(-s.logprobs), logits, np.ones((2, 6), int))[0]

    call(0.5)
    compilations.clear()
    actual = call(0.25)
    assert compilations == []
    wanted = -0.25 * plain_stats(0.25 * np.maximum(X, 0) @ W, np.ones((2, 6), int)).logprobs.sum()
    np.testing.assert_allclose(actual, wanted, rtol=1e-5)


def test_functions_that_differ_only_in_a_derivative_rule_are_not_confused():
    def grad(slope):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return jax.grad(lambda x: jlogp.token_logprobs(jlogp.lazy_logits(x, head_fn=lambda x: same(x @ W)), 1))(X[0, 0])

    np.testing.assert_allclose(grad(3.0), 3 * grad(1.0), rtol=1e-5)
