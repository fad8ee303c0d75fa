import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jlogp
from jlogp._backends.xla import Xla, plan
from tests.oracle import Problem, assert_matches, expected, plain_stats, value_and_grads
from tests.tiles import tiny


def clipped(stats, old, advantage, bonus):
    ratio = jnp.exp(stats.logprobs - old)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)


def regularised(stats, old, advantage, bonus):
    return clipped(stats, old, advantage, bonus) - bonus * stats.entropy + 0.01 * stats.logsumexp**2


def across_tokens(stats, old, advantage, bonus):
    return -advantage * jnp.exp(stats.logprobs.mean(-1, keepdims=True)) + bonus * old


def check_loss(problem, loss, wrt=None, with_stats=False, place=lambda params: params, **options):
    mask, labels = problem.mask, problem.labels
    extras = {"advantage": np.float32([1.5, -1]), "bonus": np.float32(0.3)}
    old = problem.rng(9).normal(-4, 1, problem.tokens).astype(np.float32)

    def ours(p):
        loss_fn = lambda *args: loss(*args, p["bonus"])
        arguments = problem.logits(p), labels, p["old"], p["advantage"]
        total, stats = jlogp.token_loss(loss_fn, *arguments, **problem.options(p) | options)
        return (total, stats) if with_stats else total

    def plain(p):
        stats = jax.tree.map(lambda x: x * mask, plain_stats(problem.full(p), labels))
        total = (loss(stats, p["old"] * mask, p["advantage"][:, None], p["bonus"]) * mask).sum()
        return (total, stats) if with_stats else total

    params = place(problem.params()) | extras | {"old": np.where(mask, old, np.nan)}
    wanted = expected(plain, problem.params(False) | extras | {"old": old}, mask, wrt)
    assert_matches(jax.jit(lambda p: value_and_grads(ours, p, wrt))(params), wanted, params)


class NoSecondSweep(Xla):
    def backward(self, spec, batch, zeros, kept):
        raise AssertionError("the gradient should come from the forward pass")


@pytest.mark.parametrize(
    ("problem", "loss", "wrt"),
    [
        (
            Problem("kernel", bias=True, softcap=4.0, temperature=1, masked=True, vocab_size=30, lora=2),
            regularised,
            None,
        ),
        (Problem("embedding", dtype="bfloat16", masked=True), clipped, None),
        (Problem("embedding", masked=True), clipped, ["hidden"]),
    ],
)
@pytest.mark.quick_compile
def test_gradient_comes_from_the_forward_pass(problem, loss, wrt):
    check_loss(problem, loss, wrt, implementation=NoSecondSweep(tiny().budget, is_fixed=True))


@pytest.mark.parametrize("head", ["array", "head_fn", "kernel"])
@pytest.mark.quick_compile
def test_every_kind_of_logits(head):
    check_loss(Problem(head, masked=True), regularised)


@pytest.mark.quick_compile
def test_a_loss_that_mixes_tokens_is_still_exact():
    check_loss(Problem(masked=True).tiled(), across_tokens)


@pytest.mark.parametrize("platform", [plan.CPU, plan.GPU])
@pytest.mark.quick_compile
def test_a_sequence_level_loss_that_spans_blocks(platform):

    def gspo(stats, old, advantage, bonus):
        return advantage * jnp.exp((stats.logprobs - old).mean(-1, keepdims=True)) + 0 * old

    check_loss(Problem(tokens=(2, 12)).tiled(platform=platform), gspo)


def test_a_divisor_for_each_sequence_leaves_closed_over_gradients_finite():
    def total(w):
        return jlogp.token_loss(lambda s, n: w * s.logprobs / n, np.zeros((2, 2, 4)), [[0, -1], [1, 2]], [1.0, 2.0])[0]

    np.testing.assert_allclose(jax.grad(total)(1.0), -2 * np.log(4), rtol=1e-6)


@pytest.mark.parametrize("inner", [lambda x: x, lambda x: x - x.mean(-1, keepdims=True)], ids=["alone", "mixed"])
def test_an_ignored_tokens_loss_may_be_nan(inner):
    z, labels = np.float32([[0, 1, 2], [3, 1, 1]]), np.array([0, -1])

    def total(t):
        return jlogp.token_loss(lambda s: jax.nn.softplus(t * inner(s.logprobs) / s.entropy), z, labels)[0]

    stats = plain_stats(z[0], labels[0])
    ratio = inner(jnp.array([stats.logprobs, 0]))[0] / stats.entropy
    np.testing.assert_allclose(jax.grad(total)(0.5), jax.nn.sigmoid(0.5 * ratio) * ratio, rtol=1e-5)


def test_an_ignored_tokens_argument_counts_where_a_live_token_reads_it():
    total = lambda t: jlogp.token_loss(lambda s, t: -s.logprobs * t.mean(), np.zeros((2, 4)), [-100, 1], t)[0]
    np.testing.assert_allclose(jax.grad(total)(2.0), np.log(4), rtol=1e-6)


def test_a_loss_that_logs_sees_the_statistics_once():
    seen = []
    log = lambda stats: jax.debug.callback(seen.append, stats.entropy.mean()) or stats.logprobs
    jax.block_until_ready(jax.grad(lambda z: jlogp.token_loss(log, z, [0, 1])[0])(np.zeros((2, 4))))
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [np.log(4)], rtol=1e-6)


@pytest.mark.quick_compile
def test_the_statistics_are_differentiable_too():
    check_loss(Problem(masked=True), clipped, with_stats=True)


def test_on_policy_ratio_is_exactly_one():
    problem = Problem("embedding", (600,), 32, 9001, "bfloat16", masked=True)
    params = problem.params()
    old = jlogp.token_logprobs(problem.logits(params), problem.labels, mask=problem.mask)

    def loss(p):
        return jlogp.token_loss(
            lambda s, old: jnp.exp(s.logprobs - old), problem.logits(p), problem.labels, old, mask=problem.mask
        )

    np.testing.assert_array_equal(jax.jit(jax.grad(loss, has_aux=True))(params)[1].logprobs, old)


def test_a_reduced_loss_is_refused():
    with pytest.raises(ValueError, match=r"loss_fn's result has shape \(\).*\(3,\).*not yet summed"):
        jlogp.token_loss(lambda stats: -stats.logprobs.mean(), jnp.zeros((3, 5)), [0, 1, 2])


def test_a_misshapen_per_token_array_is_refused():
    with pytest.raises(ValueError, match=r"per_token\[0\] has shape \(3,\)"):
        jlogp.token_loss(lambda stats, w: w * stats.logprobs, jnp.zeros((2, 3, 5)), np.zeros((2, 3), int), np.ones(3))
