"""The rules that hold whatever the input: bits, accuracy, cost, memory and transforms."""

import dataclasses
import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jlogp
from jlogp._api import call
from jlogp._base.bfloat16 import round_to
from tests.oracle import Problem, assert_matches, check_stats, expected, plain_stats, value_and_grads
from tests.tiles import tiny


def logprobs(problem, params, **options):
    return jlogp.token_logprobs(problem.logits(params), problem.labels, **problem.options(params) | options)


@pytest.mark.parametrize(
    "problem",
    [
        Problem("embedding", (700,), 64, 9001, "bfloat16"),
        Problem("kernel", (600,), 32, 5000, bias=True, softcap=5.0, temperature=0),
        Problem("array", (300,), columns=9001, dtype="bfloat16"),
        Problem("array", (5,), columns=900, temperature=1),
        Problem("head_fn", (40,), 16, 2000),
    ],
    ids=lambda problem: problem.head,
)
def test_same_bits_with_and_without_grad_and_under_any_mask(problem):
    params, mask = problem.params(), dataclasses.replace(problem, masked=True).mask
    alone = np.asarray(logprobs(problem, params))
    np.testing.assert_array_equal(logprobs(problem, params, mask=mask), alone * mask)
    for wrt in (None, [next(iter(params))]):
        np.testing.assert_array_equal(
            jax.jit(lambda p, wrt=wrt: value_and_grads(lambda p: logprobs(problem, p), p, wrt))(params)[0], alone
        )
    np.testing.assert_array_equal(
        jlogp.token_stats(problem.logits(params), problem.labels, **problem.options(params)).logprobs, alone
    )


@pytest.mark.parametrize("wrt", [["hidden"], None])
def test_bf16_gradients_are_closer_than_the_plain_formulas(wrt):
    problem = Problem("kernel", (300,), 64, 5000, "bfloat16")
    params, plain = problem.params(), lambda z: plain_stats(z, problem.labels).logprobs
    _, exact = expected(lambda p: plain(problem.full(p)), params, problem.mask, wrt)

    def errors(fn):
        grads = jax.jit(lambda p: value_and_grads(fn, p, wrt)[1])(params)
        return np.array([np.linalg.norm(np.float64(grads[name]) - x) for name, x in exact.items()])

    ours, logits = errors(lambda p: logprobs(problem, p)), lambda p: (p["hidden"] @ p["matrix"]).astype("float32")
    assert np.all(ours <= errors(lambda p: plain(jax.lax.reduce_precision(logits(p), 8, 7))))
    # Left alone, XLA may keep those logits in f32. It then rounds what we round, and only the order of sums differs.
    assert np.all(ours / errors(lambda p: plain(logits(p))) < 1.0001)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_frozen_heads_gradient_on_a_confident_token(dtype):
    kernel = jnp.array([[1, 15, 0, -1], [0.5, 0.25, -2, 1]], dtype)
    value, grad = jax.value_and_grad(
        lambda h: jlogp.token_logprobs(jlogp.lazy_logits(h, kernel=kernel), 1, implementation=tiny(columns=2))
    )(jnp.array([1, 0], dtype))
    w = np.float64(kernel)
    p = np.exp(w[0]) / np.exp(w[0]).sum()
    np.testing.assert_allclose(value, np.log(p[1]), rtol=1e-6)
    np.testing.assert_allclose(np.float64(grad), (w[:, 1:2] - w) @ p, rtol=max(1e-5, 2 * float(jnp.finfo(dtype).eps)))


def test_float64_and_mixed_inputs():
    problem = Problem(dtype="float64", bias=True, temperature=1)
    params = problem.params() | {"hidden": Problem(dtype="bfloat16").params()["hidden"]}
    with jax.enable_x64():
        values, grads = jax.jit(lambda p: value_and_grads(lambda p: logprobs(problem, p), p))(params)
    wanted, wanted_grads = expected(
        lambda p: plain_stats(problem.full(p), problem.labels).logprobs, params, problem.mask
    )
    np.testing.assert_allclose(values, wanted, rtol=1e-12)
    np.testing.assert_allclose(grads["matrix"], wanted_grads["matrix"], rtol=1e-9)
    assert {name: x.dtype for name, x in grads.items()} == {name: x.dtype for name, x in params.items()}


def test_rounding_to_bf16_has_the_bits_of_astype():
    bits = np.random.default_rng(0).integers(2**32, size=10**5, dtype=np.uint32)
    x = np.append(np.append(bits, bits & 0xFFFF8000).view(np.float32), np.float32([np.inf, -np.inf, 3.4e38]))
    np.testing.assert_array_equal(
        np.float32(jax.jit(round_to, static_argnums=1)(x, jnp.bfloat16)),
        np.float32(jnp.asarray(x).astype(jnp.bfloat16)),
    )


@pytest.mark.parametrize("gradients", [(), (0,), (0, 1)])
def test_scratch_memory_of_lazy_logits(gradients):
    tokens, width = 8192, 2304
    total = lambda h, w, y: jlogp.token_logprobs(jlogp.lazy_logits(h, embedding=w), y).sum()
    shapes = ((tokens, width), "bfloat16"), ((256_000, width), "bfloat16"), ((tokens,), "int32")
    compiled = (
        jax.jit(jax.grad(total, gradients) if gradients else total)
        .lower(*(jax.ShapeDtypeStruct(*x) for x in shapes))
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**27 + 2 * 4 * tokens * width


def test_scratch_memory_of_array_logits():
    grad = jax.jit(jax.grad(lambda z, y: sum(jlogp.token_stats(z, y, temperature=0.7)).sum()))
    compiled = grad.lower(jax.ShapeDtypeStruct((81_920, 256_000), "bfloat16"), np.zeros(81_920, "int32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**26


def test_bf16_is_never_widened_whole():
    def scratch(fn, *shapes):
        arguments = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
        return jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    one_token = lambda x, table: jlogp.token_logprobs(jlogp.lazy_logits(x, embedding=table), 0)
    assert scratch(one_token, (1024,), (2**16, 1024)) < 2**22
    gather = jax.grad(lambda z: jlogp.gather_logprobs(z, np.ones((1024, 4), int)).sum())
    assert scratch(gather, (1024, 2**16)) < 3 * 2**26


def test_an_adapters_gradient_is_rounded_once_over_many_blocks():
    rng = np.random.default_rng(0)
    row, kernel, a, b = (jnp.asarray(rng.normal(size=s) / 2, jnp.bfloat16) for s in [(1, 8), (8, 5), (8, 2), (2, 5)])

    def total(a, scale, count):
        logits = jlogp.lazy_logits(jnp.tile(row, (count, 1)), kernel=kernel, lora=jlogp.LoRAWeights(a, b, scale))
        return jlogp.token_logprobs(logits, np.zeros(count, int), implementation=tiny()).sum()

    one, many = (jax.grad(total, (0, 1))(a, jnp.bfloat16(1), count) for count in (1, 4096))
    for x, y in zip(one, many, strict=True):
        np.testing.assert_allclose(np.float32(y), 4096 * np.float32(x), rtol=2**-7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_that_are_reduced_in_groups(dtype):
    z = np.random.default_rng(0).normal(size=(8, 40_000))
    z[0], z[1, :-2], z[2, 5], z[3, -1], z[4], z[5] = 1e8, -np.inf, 25, np.nan, np.nan, -200
    z, labels, mask = z.astype(jnp.dtype(dtype)), np.array([0, 39_999, 5, 0, 0, 0, 0, 0]), np.arange(8) != 4

    def total(z, mask):
        stats = jlogp.token_stats(z, labels, mask=mask)
        return stats.logprobs.sum(), stats

    grad, stats = jax.jit(jax.grad(total, has_aux=True))(z, mask)
    with jax.enable_x64():
        wanted = jax.tree.map(np.asarray, plain_stats(np.float64(z), labels))
    for x, y in zip(stats, wanted, strict=True):
        np.testing.assert_allclose(x, np.where(mask, y, 0), rtol=1e-5)
    assert np.isfinite(np.float32(grad)[np.arange(8) != 3]).all() and not np.float32(grad)[4].any()
    np.testing.assert_array_equal(jlogp.token_logprobs(z, labels, mask=np.arange(8) < 3)[:3], stats.logprobs[:3])


def test_one_token_of_a_large_bf16_head():
    check_stats(Problem("embedding", (), 128, 1100, "bfloat16"))


def test_lazy_logits_of_over_2_to_the_31_elements():
    tokens, columns = 2**14 + 1, 2**17 + 3
    bias, labels = np.linspace(0, 4, columns), np.arange(tokens) * 8
    logits = jlogp.lazy_logits(np.ones((tokens, 1)), kernel=bias[None])
    live = np.arange(tokens) >= tokens - 100
    np.testing.assert_allclose(
        jlogp.token_logprobs(logits, labels, mask=live), live * (bias[labels] - np.log(np.exp(bias).sum())), atol=1e-5
    )


def scanned(fn):
    return lambda p: jax.lax.scan(lambda _, scale: (None, scale * fn(p)), None, jnp.full(2, 0.5))[1].sum(0)


def mapped_over_heads(fn):
    return lambda p: jax.vmap(fn)(jax.tree.map(lambda x: jnp.stack([x, x]), p)).mean(0)


@pytest.mark.parametrize("wrt", [["hidden"], None])
def test_nested_transforms(wrt):
    problem = Problem(masked=True, dtype="float32", bias=True).tiled()
    fn = scanned(jax.checkpoint(mapped_over_heads(lambda p: logprobs(problem, p))))
    wanted = expected(
        lambda p: plain_stats(problem.full(p), problem.labels).logprobs, problem.params(False), problem.mask, wrt
    )
    assert_matches(jax.jit(lambda p: value_and_grads(fn, p, wrt))(problem.params()), wanted, problem.params())


@pytest.mark.parametrize("head", ["kernel", "head_fn"])
def test_vmap_over_sequences_with_different_masks(head):
    problem = Problem(head, (3, 9), lora=0 if head == "kernel" else None).tiled()
    mask = np.arange(9) < np.array([[0], [9], [2]])

    def fn(p):
        one = lambda h, y, m: jlogp.token_logprobs(problem.logits(p | {"hidden": h}), y, mask=m)
        return jax.vmap(one)(jnp.where(mask[..., None], p["hidden"], jnp.nan), problem.labels, mask)

    wanted = expected(lambda p: plain_stats(problem.full(p), problem.labels).logprobs, problem.params(), mask)
    assert_matches(jax.jit(lambda p: value_and_grads(fn, p))(problem.params()), wanted, problem.params())


def test_strict_promotion():
    problem = Problem(dtype="bfloat16", bias=True, softcap=3.0, temperature=1, masked=True, vocab_size=30, lora=2)
    params, labels = problem.params(), problem.labels

    def everything(p):
        z, options = problem.logits(p), problem.options(p)
        results = (
            jlogp.token_stats(z, labels, support=problem.ids(3), **options),
            jlogp.token_loss(lambda s: s.entropy, z, labels, **options),
            jlogp.gather_logprobs(z, problem.ids(3), **options),
            jlogp.top_logprobs(z, 2, **options)[0],
            jlogp.sample_tokens(jax.random.key(0), z, top_p=0.9, **options).logprobs,
            jlogp.sample_tokens(jax.random.key(0), z, **options).logprobs,
            jlogp.kl_divergence(z, z, **options) + jlogp.js_divergence(z, z, **options),
        )
        return sum(x.sum() for x in jax.tree.leaves(results))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.grad(everything), params).keys() == params.keys()


def test_eager_calls_do_not_compile_again_and_see_new_parameters():
    nnx = pytest.importorskip("flax.nnx")
    head, hidden, labels = nnx.Linear(4, 6, rngs=nnx.Rngs(0)), jnp.ones((3, 4)), jnp.arange(3)

    def score(mask, temperature):
        logits = jlogp.lazy_logits(hidden, head_fn=lambda x: head(jax.nn.gelu(x)))
        return jlogp.token_logprobs(logits, labels, mask=np.array(mask), temperature=temperature)

    score([1, 1, 0], 0.5)
    compiled, old = call._run._cache_size(), weakref.ref(head.kernel.get_value())
    head.kernel.set_value(jnp.zeros((4, 6)))
    np.testing.assert_allclose(score([0, 1, 1], 0.7), [0, -np.log(6), -np.log(6)], rtol=1e-6)
    gc.collect()
    assert (call._run._cache_size(), old()) == (compiled, None)


def test_head_functions_that_differ_in_a_constant_are_not_confused():
    for scale in (1.0, 1.0000001, 2.0):
        logits = jlogp.lazy_logits(jnp.array([0, 1e7]), head_fn=lambda x, scale=scale: x * scale)
        assert jlogp.token_logprobs(logits, 0) == -np.float32(1e7) * np.float32(scale)


def test_a_linen_head_makes_its_parameters():
    linen = pytest.importorskip("flax.linen")

    class Model(linen.Module):
        @linen.compact
        def __call__(self, hidden):
            return jlogp.token_logprobs(jlogp.lazy_logits(hidden, head_fn=linen.Dense(4)), 0)

    params = Model().init(jax.random.key(0), jnp.ones(3))
    np.testing.assert_allclose(Model().apply(params, jnp.zeros(3)), -np.log(4), rtol=1e-6)


def test_import_is_light():
    code = "import sys, jax, jlogp; jax.config.update('jax_num_cpu_devices', 2); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not {"flax", "jax.experimental.pallas"} & set(modules)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_wide_rows_whose_groups_of_columns_differ_widely(dtype):
    logits = np.random.default_rng(0).normal(size=(6, 30_000))
    logits[[1, 2, 3, 5], 9000] += 30, 60, 1e8, 40
    logits[4, 10_000:] = -np.inf
    logits, labels = logits.astype(jnp.dtype(dtype)), np.array([0, 1, 2, 3, 7000, 9000])
    ours = lambda p: jlogp.token_logprobs(p["z"], labels)
    wanted = expected(lambda p: plain_stats(p["z"], labels).logprobs, {"z": logits}, np.ones(6, bool))
    actual = jax.jit(lambda p: value_and_grads(ours, p))({"z": logits})
    assert_matches(actual, wanted, {"z": logits})
    others = np.exp(np.delete(np.float64(logits[5]), 9000) - np.float64(logits[5, 9000])).sum()
    np.testing.assert_allclose(actual[0][5], -others, rtol=1e-5)
    np.testing.assert_array_equal(jlogp.token_logprobs(logits, labels, mask=labels < 2)[:2], actual[0][:2])
