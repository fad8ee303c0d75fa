"""The sampler's filters and `allowed`, against a float64 sort."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import jlogp
from tests.meshes import TUNIX
from tests.oracle import Problem, check, plain_stats

KEY = jax.random.key(0)
sample = jax.jit(jlogp.sample_tokens, static_argnames="vocab_size")


def filtered(z, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """One row's distribution, and its support in order."""
    z = np.float64(z) / (temperature or 1)
    order = np.argsort(-z, kind="stable")[: top_k if top_k > 0 else None]
    e = np.exp(z[order] - z.max())
    kept = (z[order] > -np.inf) & (e >= min_p) & ((top_p == 1) | (np.cumsum(e) - e < (top_p - 1e-9) * e.sum()))
    p = np.zeros(len(z))
    p[order[kept]] = e[kept] / e[kept].sum()
    return p, order[kept]


def pack(flags):
    flags = np.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 32)])
    return np.packbits(flags, axis=-1, bitorder="little").view(np.int32)


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.sampled_from([3, 40, 4000]), st.sampled_from([0.3, 3.0]))
def test_each_row_has_its_own_filters(seed, levels, spread):
    rng = np.random.default_rng(seed)
    z = np.float32(np.round(rng.normal(size=(12, 700)) * levels) / levels * spread)
    z[rng.random(z.shape) < 0.1] = -np.inf
    choices = {
        "temperature": [0, 0.5, 1, 2],
        "top_k": [-1, 0, 1, 7, 64, 65, 300, 900],
        "top_p": [0.13, 0.62, 0.97, 1],
        "min_p": [0, 0, 0.03, 0.4],
    }
    rows = {name: rng.choice(values, len(z)) for name, values in choices.items()}
    tokens, logprobs, support = jax.device_get(sample(jax.random.key(seed), z, **rows))
    for i in range(len(z)):
        p, order = filtered(z[i], **{name: x[i] for name, x in rows.items()})
        np.testing.assert_array_equal(support[i], np.pad(order, (0, 700 - len(order)), constant_values=-1))
        np.testing.assert_allclose(np.exp(logprobs[i]), p[tokens[i]], rtol=1e-5)
        assert rows["temperature"][i] or tokens[i] == order[0]


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 90, "min_p": 0.2}, {"top_p": 0.9}, {"top_k": np.array(90), "top_p": 0.95}]
)
def test_chi_square(filters):
    z = np.float32(np.random.default_rng(0).normal(size=150) / 2)
    tokens = jlogp.sample_tokens(KEY, np.broadcast_to(z, (30_000, 150)), temperature=0.8, **filters).tokens
    (p, order), counts = filtered(z, 0.8, **filters), np.bincount(tokens, minlength=150)
    assert counts[order].sum() == 30_000 and chisquare(counts[order], 30_000 * p[order]).pvalue > 1e-3


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.9}])
def test_cold_rows(filters):
    z, temperatures = np.float32([[0, 30, 150, 60]] * 4), np.array([0, 1e-8, 1e-37, 1e-300])
    for tokens, logprobs, _ in (
        fn(KEY, z, temperature=temperatures, **filters)
        for fn in (jlogp.sample_tokens, jax.jit(jlogp.sample_tokens, static_argnames="top_k"))
    ):
        assert tokens.tolist() == [2] * 4 and not logprobs[1:].any()


@pytest.mark.parametrize("temperature", [1e-10, 3e-7, 1e-38])
def test_a_tiny_temperature_in_other_functions(temperature):
    z = np.float32([0, 30, 150, 60])
    assert jlogp.kl_divergence(z, z, temperature=temperature) == jlogp.js_divergence(z, z, temperature=temperature) == 0
    assert (
        jlogp.token_stats(z, 2, temperature=temperature)[:2]
        == (0, 0)
        == (0, jlogp.token_entropy(z, temperature=temperature))
    )


@pytest.mark.parametrize(("count", "top_k"), [(10, None), (10, 10), (1000, None)])
def test_top_p_at_a_boundary(count, top_k):
    support = jlogp.sample_tokens(KEY, np.zeros(count), top_k=top_k, top_p=0.3).support
    assert support[support >= 0].tolist() == list(range(3 * count // 10))


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.quick_compile
def test_ties_do_not_depend_on_the_mesh(devices):
    layout = jlogp.VocabLayout(4, 2, num_shards=2, padded_size=8)
    place = lambda z: jax.device_put(np.float32(z), jax.NamedSharding(jax.make_mesh((devices,), ("tp",)), jax.P("tp")))
    assert jlogp.top_logprobs(place(np.zeros(8)), 3, vocab_size=layout)[1].tolist() == [0, 1, 2]
    assert sample(KEY, place(np.zeros(8)), top_p=0.5, vocab_size=layout).support.tolist() == [0, 1, 2, -1, -1, -1]
    assert sample(KEY, place([0, 0, 1, 9, 0, 1, 0, 9]), temperature=0, vocab_size=layout).tokens == 3


@pytest.mark.parametrize("filters", [{}, {"top_k": 5}, {"top_p": 0.5}])
def test_an_empty_batch(filters):
    assert jlogp.sample_tokens(KEY, np.zeros((0, 200)), **filters).tokens.shape == (0,)


def test_the_last_kept_token_stays_kept_when_its_tile_is_made_again():
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.normal(size=(60, 5))), np.float32(rng.normal(size=(5, 20)))
    model = lambda x: 4 * jnp.tanh(x @ w / 4)

    def ours(x):
        return jlogp.sample_tokens(KEY, jlogp.defer(model)(x), top_k=np.array(2), temperature=0).logprobs

    plain = lambda x: jax.nn.log_softmax(jax.lax.top_k(model(x), 2)[0])[:, 0]
    actual, wanted = (jax.jit(lambda x, fn=fn: jax.jvp(fn, (x,), (x,)))(x) for fn in (ours, plain))
    np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_top_p_does_not_hold_the_logits():
    draw = lambda x, w: jlogp.sample_tokens(KEY, jlogp.lazy_logits(x, embedding=w), top_p=0.9, min_p=0.01)[:2]
    types = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8192, 1024), (2**17, 1024)])
    assert jax.jit(draw).lower(*types).compile().memory_analysis().temp_size_in_bytes <= 2**27


LAYOUT = jlogp.VocabLayout(70, 9, num_shards=4, padded_size=88)


@pytest.mark.parametrize(
    ("problem", "form", "wrt", "on_mesh"),
    [
        (Problem("array", columns=100, masked=True), pack, None, False),
        (Problem("kernel", columns=100, softcap=4.0).tiled(4, 45), pack, ["hidden"], False),
        (Problem("embedding", columns=100, temperature=1).tiled(4, 7), lambda flags: flags, None, False),
        (Problem("kernel", columns=88), pack, None, True),
        (Problem("kernel", columns=88, vocab_size=LAYOUT), lambda flags: flags, None, True),
    ],
)
@pytest.mark.quick_compile
def test_allowed_in_every_function(problem, form, wrt, on_mesh):
    labels, size = problem.labels % 60, len(problem.real)
    flags = (problem.rng(5).random((*problem.tokens, 60)) < 0.5) | (np.arange(60) == labels[..., None])

    def ours(z, **options):
        options["allowed"] = form(flags)
        loss = jlogp.token_loss(lambda stats: stats.entropy - stats.logprobs, z, labels, **options)[0]
        return loss / 10, jlogp.token_logprobs(z, labels, **options), jlogp.top_logprobs(z, 2, **options)[0]

    def plain(z):
        z = jnp.where(np.pad(flags, ((0, 0), (0, 0), (0, size - 60))), z, -jnp.inf)
        stats = plain_stats(z, labels)
        loss = ((stats.entropy - stats.logprobs) * problem.mask).sum()
        return loss / 10, stats.logprobs, jax.lax.top_k(jax.nn.log_softmax(z), 2)[0]

    check(problem, ours, plain, wrt, **{"place": TUNIX.placer(True, "kernel")} if on_mesh else {})


@pytest.mark.quick_compile
def test_one_mask_for_all_rows():
    (p, q), flags = np.float32(np.random.default_rng(0).normal(size=(2, 3, 40))), np.arange(40) % 3 == 1
    for fn in (jlogp.kl_divergence, jlogp.js_divergence):
        np.testing.assert_allclose(fn(p, q, allowed=pack(flags)), fn(p[:, flags], q[:, flags]), atol=1e-6)
    ids = np.array([[0, 1, 4]] * 3)
    assert np.isinf(jlogp.gather_logprobs(p, ids, allowed=flags)).tolist() == [[True, False, False]] * 3
    wanted = jax.nn.log_softmax(p[:, [1, 4]])[:, 0]
    np.testing.assert_allclose(jlogp.token_logprobs(p, ids[:, 1], support=ids, allowed=flags), wanted, atol=1e-6)


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"min_p": 0.1}])
@pytest.mark.quick_compile
def test_a_draw_is_always_allowed_and_replays(filters):
    z = np.float32([[0, 0, -np.inf, -np.inf], [9, 0, 1, 2], [0, 0, 0, 0]])
    allowed = np.array([[12], [6], [0]], np.int32)
    tokens, logprobs, support = jlogp.sample_tokens(KEY, z, allowed=allowed, **filters)
    assert tokens[0] == 2 and tokens[1] in (1, 2) and tokens[2] == -1
    assert np.isnan(logprobs).tolist() == [True, False, True]
    np.testing.assert_allclose(
        jlogp.token_logprobs(z, tokens, support=support, allowed=allowed)[1], logprobs[1], atol=1e-6
    )


@pytest.mark.parametrize(
    ("allowed", "error", "message"),
    [
        (np.ones(40, np.int32), ValueError, "as booleans"),
        (np.ones(40), TypeError, "booleans, or bits"),
        (np.ones((3, 40), bool), ValueError, r"allowed has shape \(3, 40\)"),
    ],
)
def test_a_bad_mask_is_refused(allowed, error, message):
    with pytest.raises(error, match=message):
        jlogp.token_logprobs(np.zeros((2, 40)), [0, 0], allowed=allowed)
