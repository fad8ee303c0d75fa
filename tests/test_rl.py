import math
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

import jlogp
from jlogp import rl

seeded = settings(max_examples=40)
close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)

# Each as a function of one [2, 3] array and its mask.
FORMULAS = {
    "mean": lambda x, mask: rl.masked_mean(x, mask, -1),
    "k1": lambda x, mask: rl.approx_kl(x, x / 2, mask=mask, estimator="k1"),
    "k2": lambda x, mask: rl.approx_kl(x, x / 2, mask=mask, estimator="k2"),
    "k3": lambda x, mask: rl.approx_kl(x, x / 2, mask=mask),
    "entropy": lambda x, mask: rl.high_entropy_mask(x, mask, 0.5).astype(jnp.float32),
    "advantages": lambda x, mask: rl.group_advantages(x, mask=mask),
    "policy": lambda x, mask: rl.clipped_policy_loss(x, x / 2, x, mask=mask),
    "dpo": lambda x, mask: rl.dpo_loss(x, x / 2, -x, x / 4, mask=mask),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_masked_places_change_nothing_and_get_no_gradient(name):
    @jax.jit
    def run(x, mask):
        return FORMULAS[name](x, mask), jax.grad(lambda x: FORMULAS[name](x, mask).sum())(x)

    mask, x = np.array([[1, 0, 1], [0, 0, 0]]), jnp.array([[-0.1, -1, -2], [-3, -4, -5]], jnp.bfloat16)
    expected = run(x, mask)
    assert expected[0].dtype == jnp.float32
    assert expected[0][0].any()
    assert not expected[0][1].any()
    assert not expected[1][mask == 0].any()
    assert jnp.isfinite(expected[1]).all()
    for poison in (jnp.nan, jnp.inf, -jnp.inf, -1e10):
        jax.tree.map(np.testing.assert_array_equal, run(jnp.where(mask, x, poison), mask), expected)


@pytest.mark.parametrize("name", FORMULAS)
def test_batch_sharded_over_an_explicit_axis(name):
    mesh = jax.make_mesh((2,), ("data",))
    arguments = np.float32([[-0.1, -1, -2], [-3, -0.5, -5]]), np.array([[1, 0, 1], [1, 1, 0]])
    formula = jax.jit(FORMULAS[name])
    with jax.set_mesh(mesh):
        sharded = formula(*jax.device_put(arguments, jax.P("data")))
    close(sharded, formula(*arguments))


def test_masked_mean():
    values, mask = np.arange(6.0).reshape(2, 3), np.array([[1, 0, 1], [0, 0, 1]])
    close(rl.masked_mean(values, mask), 7 / 3)
    close(rl.masked_mean(values, mask, axis=1), [1, 5])
    close(rl.masked_mean(values, np.array([[0], [1]])), 4)
    close(rl.masked_mean(values), 2.5)
    assert jax.value_and_grad(rl.masked_mean)(1.0, 0) == (0, 0)


def test_kl_estimators():
    p, q = np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.2, 0.6])
    estimate = partial(rl.approx_kl, np.log(p), np.log(q))
    close(p @ estimate(estimator="k1"), stats.entropy(p, q))
    close(estimate(estimator="k2"), np.log(p / q) ** 2 / 2)
    close(estimate(), q / p - 1 - np.log(q / p))
    np.testing.assert_allclose(rl.approx_kl(-1e-4, 0.0), 5e-9, rtol=1e-2)  # exp(d) - 1 - d would be all rounding
    assert jax.value_and_grad(rl.approx_kl)(-1e10, 0.0, mask=0) == (0, 0)


def test_padding_never_wins_an_entropy_tie():
    for entropy in ([0, 0, 0], [0, -0.0, 0]):
        assert rl.high_entropy_mask(entropy, [0, 1, 1], 0.5).tolist() == [False, True, False]


@seeded
@given(arrays(int, (3, 5), elements=st.integers(-2, 2)), arrays(bool, (3, 5)), st.integers(0, 10))
def test_high_entropy_mask_against_sorting(entropy, mask, tenths):
    def expected(entropy, mask):
        ranked = sorted(np.flatnonzero(mask), key=lambda i: -entropy[i])
        return np.isin(range(len(mask)), ranked[: math.ceil(Fraction(tenths, 10) * len(ranked))])

    keep = partial(rl.high_entropy_mask, entropy, mask, tenths / 10)
    np.testing.assert_array_equal(keep().ravel(), expected(entropy.ravel(), mask.ravel()))
    np.testing.assert_array_equal(keep(axis=-1), list(map(expected, entropy, mask)))


def test_a_live_token_beats_padding_whatever_its_entropy():
    entropy, mask = [9, 1, np.nan, -np.inf], [0, 1, 1, 1]
    assert rl.high_entropy_mask(entropy, mask, 1.0).tolist() == [False, True, True, True]
    assert rl.high_entropy_mask(entropy, mask, 0.3).tolist() == [False, False, True, False]


def test_token_stats_are_ranked_by_their_entropy():
    token_stats = jlogp.TokenStats(*jnp.array([[-0.1, -3], [0.1, 3], [1, 0]]))
    assert rl.high_entropy_mask(token_stats, fraction=0.5).tolist() == [False, True]
    with pytest.raises(TypeError, match="one of its fields"):
        rl.masked_mean(token_stats)


def test_a_setting_for_each_sequence_is_spread_over_its_tokens():
    x, each = np.zeros((2, 2)), np.array([0.0, 1.0])
    close(rl.clipped_policy_loss(x, x - 5, x + 1, clip_high=each), [[-1, -1], [-2, -2]])
    close(rl.dpo_loss(x + 1, x, x, x, beta=each), -special.log_expit([[0, 0], [1, 1]]))
    assert rl.high_entropy_mask(x, fraction=each, axis=-1).tolist() == [[False, False], [True, True]]


def test_a_traced_setting_out_of_range_gives_nan():
    @jax.jit
    def run(bad):
        clipped = rl.clipped_policy_loss(0.0, 0.0, 1.0, clip_high=bad), rl.clipped_policy_loss(0, 0, -1, clip_low=bad)
        return *clipped, rl.dpo_loss(1, 0, 0, 0, beta=bad), rl.group_advantages([1, 2], eps=bad)[0]

    assert np.isnan(run(-0.5)).all()


def test_rounding_adds_no_token_to_the_quota():
    assert rl.high_entropy_mask(np.zeros(50), fraction=0.3).sum() == 15


def test_group_advantages():
    rewards = np.random.default_rng(0).normal(size=(3, 4))
    close(rl.group_advantages(rewards, eps=0), stats.zscore(rewards, axis=1, ddof=1))
    close(rl.group_advantages(rewards.ravel(), 4, normalize=False), (rewards.T - rewards.mean(1)).T.ravel())
    close(rl.group_advantages([1, 9, 3], mask=[1, 0, 1]), [-(0.5**0.5), 0, 0.5**0.5])
    assert np.isnan(rl.group_advantages([1, np.nan, 3])).all()


@pytest.mark.parametrize("size", [1, 7])
def test_equal_rewards_have_exactly_no_advantage(size):
    assert not rl.group_advantages(np.linspace(0.1, 1000.1, 50)[:, None].repeat(size, 1), eps=0).any()


def test_clipped_policy_loss_is_the_textbook_formula():
    def textbook(logprobs, old, advantages):
        ratio = jnp.exp(logprobs - old)
        return -jnp.minimum(ratio * advantages[:, None], jnp.clip(ratio, 0.9, 1.3) * advantages[:, None])

    def with_gradient(loss):  # a square batch, so that advantages spread along the wrong axis would pass unchecked
        logprobs, old = np.random.default_rng(0).normal(-1, 0.3, (2, 8, 8))
        arguments = logprobs, old, np.linspace(-2, 2, 8)
        return jax.jit(loss)(*arguments), jax.jit(jax.grad(lambda *x: loss(*x).sum(), (0, 2)))(*arguments)

    ours = partial(rl.clipped_policy_loss, clip_low=0.1, clip_high=0.3)
    jax.tree.map(close, with_gradient(ours), with_gradient(textbook))


def test_clipped_policy_loss_at_its_edges():
    loss = jax.value_and_grad(rl.clipped_policy_loss)
    close(loss(0.0, -200.0, 1.0), (-1.2, 0))  # the ratio overflows f32
    assert loss(0.0, -200.0, 0.0) == (0, 0)
    assert jax.grad(lambda x: rl.clipped_policy_loss(x, x, 2.0))(-1.0) == -2
    assert loss(-1.0, -1.0, 2.0, clip_high=0.0) == (-2, -2)  # on the bound is inside it
    assert np.isnan(loss(np.nan, 0.0, 1.0)[0])


def test_losses_take_token_stats():
    token_stats = jlogp.TokenStats(*jnp.log(jnp.array([0.5, 2, 2])))
    close(rl.clipped_policy_loss(token_stats, np.log(0.55), 1.1), -1)
    close(rl.approx_kl(token_stats, np.log(0.25), estimator="k1"), np.log(2))


def test_dpo_loss():
    chosen, rejected, ref_chosen, ref_rejected = x = np.random.default_rng(0).normal(size=(4, 5))
    close(rl.dpo_loss(*x, beta=0.5), -special.log_expit(0.5 * (chosen - rejected - ref_chosen + ref_rejected)))
    close(jax.value_and_grad(rl.dpo_loss)(-1e4, 0.0, 0.0, 0.0), (1000, -0.1))


def test_float64_is_kept():
    with jax.enable_x64():
        assert rl.masked_mean(np.array([1, 1 + 2e-12])) == pytest.approx(1 + 1e-12, abs=1e-15)
        assert rl.high_entropy_mask(np.array([1, 1 + 2e-12]), fraction=0.5).tolist() == [False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rl.masked_mean(x, np.ones(2)), r"mask has shape \(2,\)"),
        (lambda x: rl.masked_mean(x, np.ones((2, 2))), r"mask has shape \(2, 2\)"),
        (lambda x: rl.approx_kl(x, x[:, :1]), r"ref_logprobs has shape \(2, 1\), but must have shape \(2, 3\)"),
        (lambda x: rl.approx_kl(x, x, estimator="k4"), "k4"),
        (lambda x: rl.high_entropy_mask(x, fraction=20), "fraction"),
        (lambda x: rl.group_advantages(x, 2), "groups of 2"),
        (lambda x: rl.clipped_policy_loss(x, x, np.ones(3)), r"advantages has shape \(3,\)"),
        (lambda x: rl.clipped_policy_loss(x, x, x, clip_low=-0.2), "clip_low"),
        (lambda x: rl.dpo_loss(x, x, x, x, beta=-1), "beta"),
        (lambda x: rl.dpo_loss(x, x, x, x, beta=np.ones(3)), r"beta has shape \(3,\)"),
        (lambda x: rl.group_advantages(x, eps=-1), "eps"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3)))
