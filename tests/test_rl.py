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

pytestmark = pytest.mark.quick_compile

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
    "gspo": lambda x, mask: rl.clipped_policy_loss(x, x / 2, x, mask=mask, level="sequence", dual_clip=3),
    "weights": lambda x, mask: rl.importance_weights(x, x / 2, mask=mask, level="sequence"),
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


@pytest.mark.parametrize("stray", [100.0, np.inf])
def test_a_stray_token_leaves_the_loss_and_gradient_finite(stray):
    policy, kl = jax.value_and_grad(rl.clipped_policy_loss), jax.value_and_grad(rl.approx_kl)
    close(policy(0.0, -stray, -1.0), (np.exp(20), 0))
    close(policy(0.0, -stray, 1.0, clip_high=np.inf), (-np.exp(20), 0))
    close(kl(-stray, 0.0), (np.exp(20) - 21, 0))
    close(rl.importance_weights(0.0, -stray, max_weight=None), np.exp(20))
    for cap in (20.0, None):
        assert policy(0.0, -stray, 0.0, clip_high=np.inf, max_log_ratio=cap) == (0, 0)


@pytest.mark.parametrize(("cap", "used"), [(None, 30), (np.inf, 30), (5, 5)])
def test_the_cap_can_be_changed_or_lifted(cap, used):
    close(rl.clipped_policy_loss(0.0, -30.0, -1.0, max_log_ratio=cap), np.exp(used))
    close(rl.approx_kl(-30.0, 0.0, max_log_ratio=cap), np.expm1(used) - used)
    close(rl.approx_kl(-30.0, 0.0, max_log_ratio=cap, estimator="k1"), -30)


SHAPE = (3, 6)
packings = arrays(np.int32, SHAPE, elements=st.sampled_from([-1, 0, 1, 1000])), arrays(bool, SHAPE)
NEW, OLD, ADVANTAGES = np.random.default_rng(0).normal(0, 0.7, (3, *SHAPE)).astype(np.float32).astype(np.float64)


def sequences_of(segments, mask):
    """The live tokens of each sequence that has any, as a mask over the batch."""
    rows = np.indices(SHAPE)[0]
    return [mask & (rows == row) & (segments == i) for row in range(len(mask)) for i in set(segments[row][mask[row]])]


@seeded
@given(*packings, st.booleans())
def test_reductions_against_python_loops(segments, mask, packed):
    mask = mask & (segments >= 0)
    options = {"segment_ids": segments, "padding_id": -1} if packed else {}
    parts = [NEW[tokens] for tokens in sequences_of(segments * packed, mask)]
    for mode, total, count in [
        ("token_mean", NEW[mask].sum(), mask.sum()),
        ("sequence_mean", sum(map(np.mean, parts)), len(parts)),
        ("sequence_sum", NEW[mask].sum(), len(parts)),
    ]:
        close(rl.reduce_loss(np.where(mask, NEW, np.nan), mask, mode, **options), total / max(count, 1))
        close(np.sum(np.asarray(rl.loss_weights(mask, mode, divisor=7, **options)) * NEW), total / 7)


def test_empty_rows_are_left_out_of_a_mean_of_means():
    assert rl.reduce_loss(np.ones((4, 3)), np.array([[1], [0], [1], [0]]), "sequence_mean") == 1
    assert rl.reduce_loss(np.ones((0, 3)), None, "sequence_mean") == 0


@seeded
@given(*packings)
def test_sequence_ratios_against_python_loops(segments, mask):
    mask, (losses, gradient, weights) = mask & (segments >= 0), np.zeros((3, *SHAPE))
    for tokens in sequences_of(segments, mask):
        log_ratios, a = (NEW - OLD)[tokens], ADVANTAGES[tokens]
        ratio = np.exp(log_ratios.mean())
        ppo = np.minimum(ratio * a, ratio.clip(0.8, 1.2) * a)
        losses[tokens] = -np.where(a < 0, np.maximum(ppo, 2 * a), ppo)
        gradient[tokens] = np.where(losses[tokens] == -ratio * a, -ratio * a, 0)
        weights[tokens] = min(np.exp(log_ratios.sum()), 2)
    options = {"mask": mask, "level": "sequence", "segment_ids": segments, "padding_id": -1}
    value, pull = jax.vjp(lambda x: rl.clipped_policy_loss(x, OLD, ADVANTAGES, dual_clip=2, **options), NEW)
    close([value, *pull(jnp.ones(SHAPE))], [losses, gradient])
    close(rl.importance_weights(NEW, OLD, **options), weights)


@pytest.mark.parametrize(
    ("level", "mode", "divisor", "expected"),
    [
        ("token", "token_mean", None, (0.57698476, 0.19077735)),
        ("token", "sequence_sum", None, (2.5002675, 0.82670182)),
        ("token", "sequence_sum", 18, (0.41671127, 0.13778363)),
        ("sequence", "sequence_mean", None, (0.90953231, 0.57591045)),
    ],
)
def test_a_whole_loss_in_token_loss_gives_tunix_numbers(level, mode, divisor, expected):
    """The loss and its gradient's norm are those of `grpo_loss_fn` in Tunix 0.1.7 on the same log-probs."""
    new, old, ref, sampler = np.random.default_rng(0).normal(-2, 0.7, (4, 4, 6)).astype(np.float32)
    advantages, mask = np.float32([1, -1, 0.5, -2]), np.arange(6) < np.array([[6], [3], [0], [4]])

    def loss_fn(stats, old, ref, sampler, advantages, mask, weights):
        policy = rl.clipped_policy_loss(stats, old, advantages, mask=mask, clip_high=0.28, dual_clip=1.5, level=level)
        return weights * (policy * rl.importance_weights(old, sampler) + 0.04 * rl.approx_kl(stats, ref))

    def loss(new):
        logits, weights = jnp.stack([new, jnp.log(-jnp.expm1(new))], -1), rl.loss_weights(mask, mode, divisor=divisor)
        return jlogp.token_loss(loss_fn, logits, mask - 1, old, ref, sampler, advantages, mask, weights)[0]

    value, gradient = jax.jit(jax.value_and_grad(loss))(new)
    close((value, np.linalg.norm(gradient)), expected)


def test_token_importance_weights():
    ratios = np.exp(NEW - OLD)
    close(rl.importance_weights(NEW, OLD, min_weight=0.5), ratios.clip(0.5, 2))
    close(rl.importance_weights(NEW, OLD, min_weight=0.5, outside="drop"), ratios * (ratios == ratios.clip(0.5, 2)))
    assert jax.grad(rl.importance_weights, (0, 1))(-1.0, -1.2) == (0, 0)
    assert np.isnan(rl.importance_weights(-1.0, np.nan, outside="drop"))


def test_packed_sequences_on_explicit_axes():
    def run(x, ids):
        losses = rl.clipped_policy_loss(x, x / 2, x, mask=ids, level="sequence", segment_ids=ids)
        return rl.reduce_loss(losses, ids, "sequence_mean", segment_ids=ids)

    run, arguments = jax.jit(jax.value_and_grad(run)), (NEW[:2], np.array([[1, 1, 2, 2, 2, 0], [0, 1, 1, 1, 1, 2]]))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "time"))):
        sharded = run(*jax.device_put(arguments, jax.P("data", "time")))
    jax.tree.map(close, sharded, run(*arguments))


def test_bad_traced_values_give_a_nan_loss_and_gradient():
    def losses(x, ids, bad):
        return jnp.stack([
            rl.reduce_loss(x, segment_ids=ids),
            rl.reduce_loss(x, x == x, segment_ids=abs(ids)),  # The mask is live on segment 0.
            rl.reduce_loss(x, divisor=bad),
            (x * rl.loss_weights(ids > 0, segment_ids=ids)).sum(),
            (x * rl.importance_weights(x, x, max_weight=bad)).sum(),
            rl.clipped_policy_loss(x, x, x, mask=ids > 0, segment_ids=ids, level="sequence").sum(),
            rl.clipped_policy_loss(x, x, x, dual_clip=bad).sum(),
            rl.approx_kl(x, -x, max_log_ratio=bad).sum(),
        ])  # fmt: skip

    values, gradients = jax.jit(lambda *x: (losses(*x), jax.jacfwd(losses)(*x)))(
        np.ones(6), np.array([0, 0, 0, 1, 1, -1]), -1.0
    )
    assert np.isnan(values).all() and np.isnan(gradients).any(1).all()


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
        (lambda x: rl.reduce_loss(x, x, "mean"), "mode must be one of"),
        (lambda x: rl.reduce_loss(x, divisor=0), "divisor must be positive"),
        (lambda x: rl.reduce_loss(x, divisor=np.ones(2)), r"divisor has shape \(2,\)"),
        (lambda x: rl.reduce_loss(x, segment_ids=[[0, 1, -1]] * 2), "pass padding_id=-1"),
        (lambda x: rl.reduce_loss(x, x, segment_ids=[[0, 1, 1]] * 2), "mask is live on a token whose segment id"),
        (lambda x: rl.reduce_loss(x, segment_ids=[1, 1, 1]), r"segment_ids has shape \(3,\)"),
        (lambda x: rl.clipped_policy_loss(x, x, x, level="sequence"), "needs mask="),
        (lambda x: rl.clipped_policy_loss(x, x, x, dual_clip=0.2), "dual_clip must be between 1"),
        (lambda x: rl.approx_kl(x, x, max_log_ratio=np.nan), "max_log_ratio"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3)))
