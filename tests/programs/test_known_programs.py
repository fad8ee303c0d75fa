"""Whole programs that once went wrong. Each is written once, and run on jlogp and on full logits."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jlogp

pytestmark = pytest.mark.quick_compile

rng = np.random.default_rng(0)
H = rng.normal(size=(4, 5)).astype("f")
W, W0 = rng.normal(size=(2, 12, 5)).astype("f") / 2
A, B = rng.normal(size=(5, 2)).astype("f") / 2, rng.normal(size=(2, 12)).astype("f") / 2
Y = np.int32([3, 11, 0, 7])
Z, TEACHERS = H @ W.T, rng.normal(size=(3, 4, 12)).astype("f")
sg = lax.stop_gradient


def lazy(h, w, **extras):
    return jlogp.lazy_logits(h, embedding=w, **extras)


def logprobs(h, w, labels=Y, **options):
    return jlogp.token_logprobs(lazy(h, w), labels, **options).sum()


def by_head_fn(h, w, **options):
    return jlogp.token_logprobs(jlogp.lazy_logits(h, head_fn=lambda x: x @ w.T), Y, **options).sum()


def label_logprobs(z, labels=Y):
    return jnp.take_along_axis(jax.nn.log_softmax(z), labels[:, None], 1)[:, 0]


def plain_logprobs(h, w):
    return label_logprobs(h @ w.T).sum()


def plain_kl(p, q):
    return (jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))).sum(-1)


def plain_js(p, q):
    mixture = jnp.log((jax.nn.softmax(p) + jax.nn.softmax(q)) / 2)
    return (plain_kl(p, mixture) + plain_kl(q, mixture)) / 2


# Each entry is a scalar function of the hidden states and the head, and the same function on full logits.
FUNCTIONS = {
    "token_logprobs": (logprobs, plain_logprobs),
    "token_loss": (
        lambda h, w: jlogp.token_loss(lambda stats: jnp.exp(stats.logprobs), lazy(h, w), Y)[0],
        lambda h, w: jnp.exp(label_logprobs(h @ w.T)).sum(),
    ),
    "js_divergence": (
        lambda h, w: jlogp.js_divergence(lazy(h, w), TEACHERS[0]).sum(),
        lambda h, w: plain_js(h @ w.T, TEACHERS[0]).sum(),
    ),
    "top_logprobs": (
        lambda h, w: jlogp.top_logprobs(lazy(h, w), 3)[0].sum(),
        lambda h, w: lax.top_k(jax.nn.log_softmax(h @ w.T), 3)[0].sum(),
    ),
    "lora": (
        lambda h, w: jlogp.token_logprobs(lazy(h, w, lora=jlogp.LoRAWeights(A, B)), Y).sum(),
        lambda h, w: label_logprobs(h @ w.T + h @ A @ B).sum(),
    ),
}


def assert_close(actual, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), jax.device_get(actual), wanted)


def grads(f, **options):
    return jax.grad(f, (0, 1), **options)(H, W)


def second_call_is_only_logged(f):
    return grads(lambda h, w: (f(h, w), f(h, W0)), has_aux=True)


def policy_beside_a_frozen_head(f):
    return grads(lambda h, w: f(h, w) + f(h, sg(w)))


def cond_between_trained_and_frozen(f):
    step = jax.jit(lambda flag: grads(lambda h, w: lax.cond(flag, f, lambda h, w: f(h, sg(w)), h, w)))
    return step(True), step(False)


def remat_after_a_frozen_step(f):
    return grads(f), jax.grad(f)(H, W), grads(jax.checkpoint(f))


def users_jit_used_both_ways(f):
    f = jax.jit(f)
    return grads(f), jax.grad(f)(H, W), grads(jax.checkpoint(f)), grads(lambda h, w: f(h, w) + f(h, sg(w)))


def two_threads(f):
    """Both threads finish their forward passes before either starts its backward pass."""
    f, barrier = jax.jit(f), threading.Barrier(2, timeout=120)

    def waiting(h, w):
        try:
            value = f(h, w)
        except BaseException:
            barrier.abort()
            raise
        barrier.wait()
        return value

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda argnums: jax.grad(waiting, argnums)(H, W), [(0, 1), 0]))


@pytest.mark.parametrize(
    "program",
    [
        second_call_is_only_logged,
        policy_beside_a_frozen_head,
        cond_between_trained_and_frozen,
        remat_after_a_frozen_step,
        users_jit_used_both_ways,
        two_threads,
    ],
)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_calls_that_are_perturbed_differently(function, program):
    ours, plain = FUNCTIONS[function]
    assert_close(program(ours), program(plain))


def test_kl_in_both_directions():
    def program(kl):
        return jax.grad(lambda z: (kl(TEACHERS[0], z) + kl(z, TEACHERS[0])).sum())(Z)

    assert_close(program(jlogp.kl_divergence), program(plain_kl))


@pytest.mark.parametrize("student_first", [False, True])
def test_kl_mapped_over_teachers_with_one_student(student_first):
    def program(kl):
        one = lambda teacher, z: kl(z, teacher) if student_first else kl(teacher, z)
        return jax.grad(lambda z: jax.vmap(one, (0, None))(TEACHERS, z).sum())(Z)

    assert_close(program(jlogp.kl_divergence), program(plain_kl))


def psum_formula(h, w):
    """The summed log-probs from one shard of the head, as a user would write them with `psum`."""
    z = h @ w.T
    is_label = Y[:, None] == lax.axis_index("tp") * len(w) + np.arange(len(w))[None]
    return (lax.psum((z * is_label).sum(-1), "tp") - jnp.log(lax.psum(jnp.exp(z).sum(-1), "tp"))).sum()


def two_stages(f):
    """Each device holds a part of the hidden states, which a `psum` adds up, as in a tensor-parallel model."""

    def step(part, w):
        h, pull = jax.vjp(lambda part: lax.psum(part, "tp"), part)
        grad = jax.grad(f)(h, w)
        return grad, pull(grad)[0]

    return jax.device_get(jax.pmap(step, "tp")(np.stack([H / 4, 3 * H / 4]), W.reshape(2, 6, 5)))


def test_a_backward_pass_in_two_stages_follows_the_psum_formula():
    assert_close(two_stages(functools.partial(logprobs, vocab_axis="tp", vocab_grad="jax")), two_stages(psum_formula))


def test_a_backward_pass_in_two_stages_can_ask_for_the_whole_gradient():
    first_stage, _ = two_stages(functools.partial(logprobs, vocab_axis="tp", vocab_grad="whole"))
    assert_close(first_stage, np.stack([jax.grad(plain_logprobs)(H, W)] * 2))


def test_a_backward_pass_in_two_stages_is_not_guessed():
    with pytest.raises((TypeError, ValueError), match="vocab_grad"):
        two_stages(functools.partial(logprobs, vocab_axis="tp"))


def test_only_one_stage_of_a_pipeline_computes_the_loss():
    def step(f):
        loss = lambda h, w: lax.cond(lax.axis_index("stage") == 1, f, lambda h, w: jnp.zeros(()), h, w)
        return jax.pmap(jax.value_and_grad(loss, (0, 1)), "stage")

    args = np.stack([H, 2 * H]), np.stack([W, W0])
    # A collective in the branch would wait for the other device, and XLA would end the whole test process.
    compiled = step(by_head_fn).lower(*args).compile()
    assert not any(name in compiled.as_text() for name in ("all-reduce", "all-gather", "collective-permute"))
    assert_close(compiled(*args), jax.device_get(step(plain_logprobs)(*args)))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("differing", ["labels", "mask", "hidden"])
def test_a_token_that_differs_along_the_vocabulary_axis_is_nan(differing, check_vma):
    tokens = {"labels": np.stack([Y, Y]), "mask": np.ones((2, 4), bool), "hidden": np.stack([H, H])}
    tokens[differing][1, 2] = {"labels": 9, "mask": False, "hidden": H[0]}[differing]

    def body(tokens, w):
        labels, mask, hidden = (tokens[name][0] for name in ("labels", "mask", "hidden"))
        return jlogp.token_logprobs(lazy(hidden, w), labels, mask=mask, vocab_axis="tp")[None]

    mesh = jax.make_mesh((2,), ("tp",), axis_types=(AxisType.Auto,))
    step = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"), check_vma=check_vma))
    wanted = np.where(np.arange(4) == 2, np.nan, label_logprobs(Z))
    assert_close(step(tokens, W), np.stack([wanted, wanted]))


def test_a_head_with_a_reduced_sharding():
    """The head's gradient is then left unreduced, so that a trainer can sum it over devices once for many batches."""

    def plain(h, w):
        return (jax.nn.log_softmax(h @ w.T) * np.eye(12, dtype="f")[Y]).sum()

    mesh = jax.make_mesh((2,), ("dp",))
    with jax.set_mesh(mesh):
        h = jax.device_put(H, NamedSharding(mesh, P("dp", None)))
        w = jax.device_put(W, NamedSharding(mesh, P(None, None, reduced={"dp"})))
        actual, wanted = (jax.jit(jax.value_and_grad(f, (0, 1)))(h, w) for f in (logprobs, plain))
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, wanted)
        actual = jax.jit(lambda x: jax.sharding.reshard(x, P()))(actual)
    assert_close(actual, jax.value_and_grad(plain_logprobs, (0, 1))(H, W))
