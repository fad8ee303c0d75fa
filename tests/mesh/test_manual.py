"""Inside the caller's shard_map or pmap, where the arrays are one device's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jlogp
from tests.oracle import Problem, assert_matches, expected, plain_stats, value_and_grads

pytestmark = pytest.mark.quick_compile

SPECS = {
    "hidden": P("dp"),
    "matrix": P(None, "tp"),
    "bias": P("tp"),
    "b": P(None, "tp"),
    "logits": P("dp", None, "tp"),
    "temperature": P("dp"),
}


def mesh(dp=2, tp=4, kind="Auto"):
    return jax.make_mesh((dp, tp), ("dp", "tp"), axis_types=(getattr(AxisType, kind),) * 2)


def problem_with(head):
    return Problem(head, (2, 9), 8, 40, bias=True, temperature=1, masked=True, vocab_size=29, lora=0)


def local_stats(problem, params, labels, mask, vocab_grad=None):
    return jlogp.token_stats(
        problem.logits(params),
        labels,
        **problem.options(params) | {"mask": mask},
        vocab_axis="tp",
        vocab_grad=vocab_grad,
    )


def wanted(problem, wrt=None):
    return expected(lambda p: plain_stats(problem.full(p), problem.labels), problem.params(False), problem.mask, wrt)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("head", "wrt"), [("kernel", None), ("kernel", ["hidden"]), ("array", None), ("head_fn", None)]
)
def test_grad_outside_shard_map(head, wrt, check_vma):
    problem = problem_with(head).tiled(columns=4)
    params = problem.params()
    specs = {name: SPECS.get(name, P()) for name in params}, P("dp"), P("dp")
    run = jax.shard_map(
        lambda *args: local_stats(problem, *args, None if check_vma else "jax"),
        mesh=mesh(),
        in_specs=specs,
        out_specs=P("dp"),
        check_vma=check_vma,
    )
    actual = jax.jit(lambda p: value_and_grads(lambda p: run(p, problem.labels, problem.mask), p, wrt))(params)
    assert_matches(actual, wanted(problem, wrt), params)


@pytest.mark.parametrize(
    ("head", "wrap", "check_vma"),
    [
        ("kernel", lambda f: f, False),
        ("kernel", jax.jit, False),
        ("array", jax.checkpoint, False),
        ("kernel", jax.jit, True),
        ("array", jax.checkpoint, True),
    ],
)
def test_grad_inside_shard_map(head, wrap, check_vma):
    problem = problem_with(head)
    params = problem.params()
    specs = {name: SPECS.get(name, P()) for name in params}
    specs = {name: P(*(axis if axis == "tp" else None for axis in spec)) for name, spec in specs.items()}
    stats = wrap(lambda p: local_stats(problem, p, problem.labels, problem.mask, "whole"))
    run = jax.shard_map(
        lambda p: value_and_grads(stats, p),
        mesh=mesh(1),
        in_specs=(specs,),
        out_specs=(P(), specs),
        check_vma=check_vma,
    )
    assert_matches(jax.jit(run)(params), wanted(problem), params)


@pytest.mark.parametrize(("check_vma", "kind"), [(True, "Auto"), (False, "Auto"), (True, "Explicit")])
@pytest.mark.parametrize("inside", [True, False])
def test_shard_map_over_the_vocabulary_axis_alone(inside, check_vma, kind):
    """The other axis is still free, so jlogp splits the tokens over it."""
    problem = Problem("kernel", (2, 9), 8, 40)
    specs, stats = (
        {"hidden": P(), "matrix": P(None, "tp")},
        lambda p: local_stats(problem, p, problem.labels, None, "whole" if inside else "jax"),
    )
    over_tp = lambda fn, out: jax.shard_map(
        fn, in_specs=(specs,), out_specs=out, axis_names={"tp"}, check_vma=check_vma
    )
    with jax.set_mesh(mesh(kind=kind)):
        run = (
            over_tp(lambda p: value_and_grads(stats, p), (P(), specs))
            if inside
            else lambda p: value_and_grads(over_tp(stats, P()), p)
        )
        actual = jax.jit(run)(jax.device_put(problem.params(), specs))
    assert_matches(actual, wanted(problem), problem.params())


def test_vocabulary_parallel_pmap():
    grad = jax.pmap(jax.grad(lambda z: jlogp.token_logprobs(z, 0, vocab_axis="tp", vocab_grad="whole")), "tp")
    np.testing.assert_allclose(np.ravel(grad(np.zeros((2, 2)))), [0.75, -0.25, -0.25, -0.25], rtol=1e-6)
    outside = jax.grad(
        lambda z: jax.pmap(lambda z: jlogp.token_logprobs(z, 0, vocab_axis="tp", vocab_grad="jax"), "tp")(z).mean()
    )
    np.testing.assert_allclose(np.ravel(outside(np.zeros((2, 2)))), [0.75, -0.25, -0.25, -0.25], rtol=1e-6)


def test_vocabulary_parallel_pmap_with_a_head():
    problem = Problem("embedding", columns=40)
    params = problem.params()
    step = lambda h, w: value_and_grads(
        lambda p: local_stats(problem, p, problem.labels, None, "whole"), {"hidden": h, "matrix": w}
    )
    stats, grads = jax.device_get(
        jax.pmap(step, "tp", in_axes=(None, 0))(params["hidden"], params["matrix"].reshape(4, 10, 8))
    )
    grads = {"hidden": grads["hidden"][3], "matrix": grads["matrix"].reshape(40, 8)}
    assert_matches((jax.tree.map(lambda x: x[3], stats), grads), wanted(problem), params)


def lazy_total(hidden, kernel, **options):
    logits = jlogp.lazy_logits(hidden, kernel=kernel)
    return jlogp.token_logprobs(logits, np.arange(4), vocab_axis="tp", **options).sum()


def hand_written_total(hidden, kernel):
    z = hidden @ kernel
    mine = np.arange(4)[:, None] == jax.lax.axis_index("tp") * 2 + jnp.arange(2)
    return (jax.lax.psum((z * mine).sum(1), "tp") - jnp.log(jax.lax.psum(jnp.exp(z).sum(1), "tp"))).sum()


HIDDEN, KERNEL = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
SHARDS = KERNEL.reshape(4, 2, 2).swapaxes(0, 1)


def test_without_vocab_grad_a_gradient_raises_and_explains_both():
    with pytest.raises(ValueError, match=r"'tp'.*vocab_grad=\"whole\".*vocab_grad=\"jax\""):
        jax.pmap(jax.grad(lazy_total), "tp", in_axes=(None, 0))(HIDDEN, SHARDS)
    with pytest.raises(ValueError, match=r"vocab_grad must be None or one of \('whole', 'jax'\)"):
        lazy_total(HIDDEN, KERNEL, vocab_grad="inside")


@pytest.mark.parametrize("layer", [jnp.tanh, lambda x: x + jax.lax.ppermute(x, "tp", [(0, 1), (1, 0)])])
def test_jax_gives_what_a_hand_written_formula_gets(layer):
    def grads(total):
        return jax.pmap(jax.grad(lambda x, w: total(layer(x), w), (0, 1)), "tp", in_axes=(None, 0))(HIDDEN, SHARDS)

    for actual, wanted in zip(
        grads(lambda *x: lazy_total(*x, vocab_grad="jax")), grads(hand_written_total), strict=True
    ):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda x, w: jax.lax.map(lambda x: f(x, w), x[None])[0]]
)
def test_whole_through_a_backward_pass_that_jax_caches(wrap):
    total = wrap(lambda *args: lazy_total(*args, vocab_grad="whole"))
    wanted = jax.grad(lambda x: plain_stats(x @ KERNEL, np.arange(4)).logprobs.sum())(HIDDEN)
    np.testing.assert_allclose(
        jax.pmap(jax.grad(total), "tp", in_axes=(None, 0))(HIDDEN, SHARDS), [wanted] * 2, atol=1e-5
    )


def test_whole_names_the_fix_for_a_head_fn_that_cannot_be_cut():
    def loss(w):
        logits = jlogp.lazy_logits(jnp.ones(3), head_fn=lambda x: jnp.cumsum(x @ w, axis=1))
        return jlogp.token_logprobs(logits, 0, vocab_axis="tp", vocab_grad="whole")

    with pytest.raises(ValueError, match="check_vma=True"):
        jax.pmap(jax.grad(loss), "tp")(np.zeros((2, 3, 2)))


def test_gathered_hidden_states_under_checked_types():
    def total(x, kernel):
        return lazy_total(jnp.tanh(jax.lax.all_gather(x, "tp", tiled=True)), kernel)

    step = jax.shard_map(jax.grad(total), mesh=mesh(1, 2), in_specs=(P("tp"), P(None, "tp")), out_specs=P("tp"))
    plain = jax.grad(lambda x: plain_stats(jnp.tanh(x) @ KERNEL, np.arange(4)).logprobs.sum())
    np.testing.assert_allclose(jax.jit(step)(HIDDEN, KERNEL), plain(HIDDEN), atol=1e-5)


@pytest.mark.parametrize("mapper", ["pmap", "shard_map"])
@pytest.mark.parametrize("head", ["kernel", "head_fn"])
def test_data_parallel_with_uneven_work(mapper, head):
    """One device has no live token, and the loops' lengths differ."""
    problem = Problem(head, (4, 12)).tiled()
    params, mask = problem.params(), np.arange(12) < np.array([[0], [3], [12], [7]])

    def total(matrix, hidden, labels, mask):
        return jlogp.token_loss(
            lambda s: s.logprobs,
            problem.logits({"hidden": hidden, "matrix": matrix}),
            labels,
            mask=mask,
            implementation=problem.implementation,
        )[0]

    arguments = params["matrix"], np.where(mask[..., None], params["hidden"], np.nan), problem.labels, mask
    if mapper == "pmap":
        actual = np.sum(jax.device_get(jax.pmap(jax.grad(total), in_axes=(None, 0, 0, 0))(*arguments)), 0)
    else:
        actual = jax.jit(
            jax.shard_map(jax.grad(total), mesh=mesh(4, 1), in_specs=(P(), *[P("dp")] * 3), out_specs=P())
        )(*arguments)
    plain = jax.grad(lambda w: (plain_stats(params["hidden"] @ w, problem.labels).logprobs * mask).sum())
    np.testing.assert_allclose(actual, plain(params["matrix"]), atol=1e-5)


@pytest.mark.parametrize("after", [lambda z: z, lambda z: jnp.cumsum(z, 1)], ids=["cut", "blocks"])
def test_a_head_fn_where_only_the_mask_varies(after):
    masks, head = np.array([[1, 0, 1, 0], [1, 1, 0, 0]], bool), lambda x: after(x / 3 @ KERNEL)

    def total(x, mask):
        logits = jlogp.lazy_logits(x, head_fn=head)
        return jlogp.token_logprobs(logits, np.arange(4), mask=mask[0]).sum()[None]

    run = jax.shard_map(total, mesh=mesh(2, 1), in_specs=(P(), P("dp")), out_specs=P("dp"))
    plain = jax.grad(lambda x: (plain_stats(head(x), np.arange(4)).logprobs * masks.sum(0)).sum())
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: run(x, masks).sum()))(HIDDEN), plain(HIDDEN), atol=1e-5)


def test_replicated_logits_are_not_shards():
    run = jax.shard_map(lambda z: jlogp.token_logprobs(z, 0, vocab_axis="tp"), mesh=mesh(), in_specs=P(), out_specs=P())
    np.testing.assert_allclose(jax.jit(run)(np.zeros(4)), -np.log(4), rtol=1e-6)


def test_vmap_around_a_mesh():
    z = np.random.default_rng(0).normal(size=(3, 4, 8)).astype(np.float32)
    labels = np.arange(12).reshape(3, 4) % 8
    sharded = jax.device_put(z, jax.NamedSharding(mesh(), P(None, "dp", "tp")))
    actual = jax.vmap(jax.grad(lambda z, y: jlogp.token_logprobs(z, y, vocab_axis="tp").sum()))(sharded, labels)
    np.testing.assert_allclose(actual, jax.nn.one_hot(labels, 8) - jax.nn.softmax(z), atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 4), (8,)])
def test_vmap_over_a_sharded_axis(shape):
    """Each sequence's own gradient of the head."""
    problem, names = Problem("kernel", (8, 6), 8, 40), ("dp", "tp")[: len(shape)]
    params, grid = problem.params(), jax.make_mesh(shape, names)
    specs = P(None, *names[1:]), P("dp"), P("dp")
    arguments = params["matrix"], params["hidden"], problem.labels
    placed = jax.device_put(arguments, tuple(jax.NamedSharding(grid, spec) for spec in specs))
    each = lambda fn: jax.jit(jax.vmap(jax.grad(lambda *args: fn(*args).sum()), (None, 0, 0)))
    with jax.set_mesh(grid):
        actual = each(lambda w, x, y: jlogp.token_logprobs(jlogp.lazy_logits(x, kernel=w), y))(*placed)
    np.testing.assert_allclose(actual, each(lambda w, x, y: plain_stats(x @ w, y).logprobs)(*arguments), atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 4), (8,)])
def test_grad_of_vmap_over_a_sharded_axis_shares_the_work(shape):
    problem, names = Problem("kernel", (8, 6), 8, 400), ("dp", "tp")[: len(shape)]
    params, grid = problem.params(), jax.make_mesh(shape, names)
    arguments = params["matrix"], params["hidden"], problem.labels
    placed = jax.device_put(
        arguments, tuple(jax.NamedSharding(grid, x) for x in (P(None, *names[1:]), P("dp"), P("dp")))
    )
    grad = lambda fn: jax.jit(jax.grad(lambda *args: jax.vmap(fn, (None, 0, 0))(*args).sum(), (0, 1)))
    ours = grad(lambda w, x, y: jlogp.token_logprobs(jlogp.lazy_logits(x, kernel=w), y))
    with jax.set_mesh(grid):
        compiled = ours.lower(*placed).compile()
        actual = compiled(*placed)
    for x, y in zip(actual, grad(lambda w, x, y: plain_stats(x @ w, y).logprobs)(*arguments), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)
    assert compiled.cost_analysis()["flops"] < ours.lower(*arguments).compile().cost_analysis()["flops"] / 6


def test_gathered_labels_do_not_multiply_the_gradient():
    z, labels = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32), np.array([1, 7, -1, 4])

    def total(z, labels):
        labels = jax.lax.all_gather(labels, "tp", tiled=True)
        fused = jlogp.token_loss(lambda stats: stats.logprobs, z, labels, vocab_axis="tp")[0]
        return fused + jlogp.token_logprobs(z, labels, vocab_axis="tp").sum()

    run = jax.shard_map(jax.grad(total), mesh=mesh(1), in_specs=(P(None, "tp"), P("tp")), out_specs=P(None, "tp"))
    wanted = 2 * (jax.nn.one_hot(labels, 8) - jax.nn.softmax(z)) * (labels >= 0)[:, None]
    np.testing.assert_allclose(jax.jit(run)(z, labels), wanted, atol=1e-6)


def test_gradient_of_beta_inside_pmap():
    p, q = np.float32([[0, 1], [3, 2]]), np.float32([[2, 1], [0, 0]])
    js = lambda beta, p, q, **options: jlogp.js_divergence(p, q, beta=beta, **options)
    actual = jax.pmap(lambda p, q: jax.grad(js)(0.3, p, q, vocab_axis="tp", vocab_grad="whole"), "tp")(p, q)
    np.testing.assert_allclose(actual, jax.grad(js)(0.3, p.ravel(), q.ravel()), rtol=1e-5)
