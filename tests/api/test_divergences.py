import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jlogp
from tests.oracle import Problem, assert_matches, expected, value_and_grads
from tests.tiles import tiny

pytestmark = pytest.mark.quick_compile


def plain_kl(p, q):
    return (jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))).sum(-1)


def plain_js(p, q, beta=0.3):
    m = jnp.log(beta * jax.nn.softmax(p) + (1 - beta) * jax.nn.softmax(q))
    return beta * plain_kl(p, m) + (1 - beta) * plain_kl(q, m)


DIVERGENCES = {
    "kl": (jlogp.kl_divergence, plain_kl),
    "js": (lambda *z, **o: jlogp.js_divergence(*z, beta=0.3, **o), plain_js),
}


def check_divergence(name, p, q_head, wrt=None, place=lambda params: params, **options):
    q, (ours, plain) = dataclasses.replace(p, head=q_head, width=12, softcap=None, lora=None), DIVERGENCES[name]

    def both(poisoned):
        second = {f"q_{k}": x[..., ::-1] if k == "hidden" else -x for k, x in q.params(poisoned).items()}
        return p.params(poisoned) | {k: x for k, x in second.items() if k != "q_temperature"}

    def of_q(params):
        return {k[2:]: x for k, x in params.items() if k.startswith("q_")}

    run = lambda x: ours(p.logits(x), q.logits(of_q(x)), **p.options(x) | options)
    wanted = expected(lambda x: plain(p.full(x), q.full(of_q(x), x.get("temperature"))), both(False), p.mask, wrt)
    assert_matches(jax.jit(lambda x: value_and_grads(run, x, wrt))(place(both(True))), wanted, both(True))


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(
    ("p_head", "q_head", "wrt"),
    [
        ("kernel", "embedding", None),
        ("kernel", "embedding", ["hidden", "q_hidden"]),
        ("array", "kernel", ["q_hidden", "q_matrix"]),
        ("head_fn", "array", None),
    ],
)
def test_against_plain_autodiff(name, p_head, q_head, wrt):
    check_divergence(
        name, Problem(p_head, bias=True, softcap=4.0, temperature=1, masked=True, vocab_size=30).tiled(), q_head, wrt
    )


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize("ban", [-np.inf, np.finfo(np.float32).min])
def test_banned_tiles(name, ban):
    ours, plain = DIVERGENCES[name]
    p, q, bias = np.float32([0.5, 0, 1]), np.float32([1, 2, 0]), np.float32([ban, ban, 0, 0, ban, 0, ban, ban])
    lazy = lambda z: jlogp.lazy_logits(z, kernel=np.eye(8, dtype=np.float32)[[2, 3, 5]], bias=bias)
    actual = jax.jit(jax.value_and_grad(lambda p, q: ours(lazy(p), lazy(q), implementation=tiny(columns=2)), (0, 1)))(
        p, q
    )
    np.testing.assert_allclose(
        np.hstack(jax.tree.leaves(actual)),
        np.hstack(jax.tree.leaves(jax.value_and_grad(plain, (0, 1))(p, q))),
        atol=1e-6,
    )


def test_a_token_that_only_one_side_bans():
    p, q = np.float32([[0, 0, -np.inf], [0, 0, -200]]), np.zeros((2, 3), np.float32)
    np.testing.assert_allclose(jlogp.kl_divergence(p, q), np.log(1.5), rtol=1e-6)
    np.testing.assert_array_equal(jlogp.kl_divergence(p[::-1], p), [np.inf, 0])
    disjoint = np.float32([[0, -np.inf], [-np.inf, 0]])
    np.testing.assert_allclose(jlogp.js_divergence(disjoint, disjoint[::-1]), np.log(2), rtol=1e-6)


def test_a_common_offset_changes_nothing():
    p = np.float32([0, 8, 16])
    assert jlogp.kl_divergence(p + np.float32(1e8), p) == 0


def test_gradient_of_beta():
    p, q = np.float32([0, 1, 3]), np.float32([2, 1, 0])
    np.testing.assert_allclose(
        jax.grad(lambda b: jlogp.js_divergence(p, q, beta=b))(0.3), jax.grad(plain_js, 2)(p, q, 0.3), rtol=1e-5
    )


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize("widths", [(48, 40), (40, 48)])
def test_heads_with_different_paddings(name, widths):
    (ours, plain), rng = DIVERGENCES[name], np.random.default_rng(0)
    x, *heads = (np.float32(rng.normal(size=shape)) for shape in [(3, 4), *((4, n) for n in widths)])
    lazy = lambda w: jlogp.lazy_logits(x, kernel=jnp.where(np.arange(w.shape[1]) < 37, w, jnp.nan))
    actual = jax.jit(jax.value_and_grad(lambda *w: ours(*map(lazy, w), vocab_size=37).sum(), (0, 1)))(*heads)
    wanted = jax.value_and_grad(lambda p, q: plain(x @ p[:, :37], x @ q[:, :37]).sum(), (0, 1))(*heads)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="need vocab_size="):
        ours(*map(lazy, heads))
    with pytest.raises(ValueError, match=r"vocab_size is 41.*40 columns"):
        ours(*map(lazy, heads), vocab_size=41)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"q_logits has shape \(2, 4\).*\(2, 3\)"):
        jlogp.kl_divergence(np.zeros((2, 3)), np.zeros((2, 4)))
    with pytest.raises(ValueError, match=r"beta must be between 0 and 1.*kl_divergence"):
        jlogp.js_divergence(np.zeros(3), np.zeros(3), beta=1)
    assert np.isnan(jax.jit(lambda b: jlogp.js_divergence(np.zeros(3), np.arange(3.0), beta=b))(1.5))
