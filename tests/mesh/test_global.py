"""Global arrays: jlogp calls shard_map."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jlogp
from jlogp._backends.xla import plan
from tests import meshes
from tests.api.test_divergences import check_divergence
from tests.api.test_loss import check_loss, regularised
from tests.api.test_sampling import KEY, assert_frequencies, check_top
from tests.meshes import SKYRL, TUNIX
from tests.oracle import Problem, check, check_stats, plain_stats_on
from tests.tiles import tiny

pytestmark = pytest.mark.quick_compile

# With 4 shards the last holds nothing but padding.
PROBLEM = Problem("kernel", (4, 6), 8, 40, bias=True, softcap=4.0, temperature=1, masked=True, vocab_size=29)


@pytest.mark.parametrize("explicit", [True, False], ids=["explicit", "auto"])
@pytest.mark.parametrize(
    ("layout", "head"),
    [
        ("TUNIX", "embedding"),
        ("TUNIX", "array"),
        ("TUNIX_SEQUENCE", "kernel"),
        ("TUNIX_TUPLE", "embedding"),
        ("SKYRL", "kernel"),
        ("TWO_VOCAB_AXES", "kernel"),
        ("ONE_DEVICE", "kernel"),
        ("SKYRL", "head_fn"),
    ],
)
def test_trainers_layouts(layout, head, explicit):
    layout, problem = getattr(meshes, layout), dataclasses.replace(PROBLEM, head=head).tiled(columns=4)
    place = layout.placer(explicit, head)
    _, grads = check_stats(problem, place=place, vocab_axis=None if explicit else layout.kernel[1])
    for name, x in place(problem.params()).items():
        assert grads[name].sharding.is_equivalent_to(x.sharding, x.ndim), (name, grads[name].sharding.spec)


@pytest.mark.parametrize("explicit", [True, False], ids=["explicit", "auto"])
def test_frozen_head_with_adapters_in_a_mesh_context(explicit):
    problem = dataclasses.replace(PROBLEM, lora=2).tiled(columns=4)
    labels, params = problem.labels, TUNIX.placer(explicit, "kernel")(problem.params())

    def total(hidden):
        logits = problem.logits(params | {"hidden": hidden})
        return jlogp.token_logprobs(logits, labels, **problem.options(params), vocab_axis="tp").sum()

    with jax.set_mesh(TUNIX.mesh(explicit)):
        actual = jax.grad(total)(params["hidden"])
    params = problem.params()
    np.testing.assert_allclose(
        actual,
        jax.grad(
            lambda h: jlogp.token_logprobs(
                problem.logits(params | {"hidden": h}), labels, **problem.options(params)
            ).sum()
        )(params["hidden"]),
        atol=1e-5,
        equal_nan=False,
    )


def test_auto_axes_without_vocab_axis():
    check_stats(dataclasses.replace(PROBLEM, lora=2), place=TUNIX.placer(False, "kernel"))


@pytest.mark.parametrize("explicit", [True, False], ids=["explicit", "auto"])
@pytest.mark.parametrize("tokens", [(3, 1), (), (0,)])
def test_sizes_that_do_not_divide(explicit, tokens):
    """Most devices then have no live token."""
    place = lambda params: jax.device_put(params, jax.NamedSharding(TUNIX.mesh(explicit), P()))
    problem = Problem("embedding", tokens, columns=37, bias=True, lora=0)
    with jax.set_mesh(TUNIX.mesh(explicit)):
        check_stats(problem, place=place, vocab_axis="tp")


@pytest.mark.parametrize("head", ["array", "embedding"])
def test_vocab_layout(head):
    layout = jlogp.VocabLayout(26, 5, num_shards=4, padded_size=40)
    check_stats(dataclasses.replace(PROBLEM, head=head, vocab_size=layout), place=TUNIX.placer(True, head))


@pytest.mark.parametrize("explicit", [True, False], ids=["explicit", "auto"])
def test_materialize_in_token_order(explicit):
    problem = Problem(
        "kernel", (4, 6), 8, 40, lora=2, vocab_size=jlogp.VocabLayout(26, 5, num_shards=4, padded_size=40)
    )
    logits = problem.logits(TUNIX.placer(explicit, "kernel")(problem.params()))
    np.testing.assert_allclose(logits.materialize(problem.vocab_size), problem.full(problem.params()), atol=1e-5)
    assert logits.materialize().sharding.spec[-1] == "tp"


def test_support():
    labels, support = PROBLEM.labels, PROBLEM.ids(5)
    ours = lambda z, **options: jlogp.token_stats(z, labels, support=support, **options)
    check(PROBLEM, ours, lambda z: plain_stats_on(support, z, labels), place=TUNIX.placer(True, "kernel"))


def test_gather():
    ids = PROBLEM.ids(5)
    plain = lambda z: jnp.where(ids < 0, 0, jnp.take_along_axis(jax.nn.log_softmax(z), ids, -1))
    check(PROBLEM, lambda z, **o: jlogp.gather_logprobs(z, ids, **o), plain, place=TUNIX.placer(True, "kernel"))


@pytest.mark.parametrize(("vocab_size", "k"), [(29, 12), (None, 40)])
def test_top(vocab_size, k):
    check_top(dataclasses.replace(PROBLEM, vocab_size=vocab_size), k, place=TUNIX.placer(True, "kernel"))


@pytest.mark.parametrize(("name", "wrt"), [("kl", ["hidden", "q_hidden"]), ("js", None)])
def test_divergences(name, wrt):
    check_divergence(name, PROBLEM, "embedding", wrt, place=TUNIX.placer(True, "kernel", "embedding"))


@pytest.mark.parametrize("explicit", [True, False], ids=["explicit", "auto"])
def test_token_loss(explicit):
    check_loss(
        dataclasses.replace(PROBLEM, tokens=(2, 6)),
        regularised,
        place=TUNIX.placer(explicit, "kernel"),
        vocab_axis="tp",
    )


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.999}])
def test_sampling(filters):
    layout, p = jlogp.VocabLayout(4, 2, num_shards=4, padded_size=12), np.array([0.1, 0.3, 0.05, 0.2, 0.15, 0.2])
    z = np.broadcast_to(np.log(p)[layout.token_ids], (2, 5000, 12))
    sample = jlogp.sample_tokens(
        KEY, TUNIX.placer(True, "array")({"logits": z})["logits"], vocab_size=layout, **filters
    )
    assert_frequencies(np.asarray(sample.tokens), p)
    np.testing.assert_allclose(sample.logprobs, np.log(p[np.asarray(sample.tokens)]), atol=1e-6)


def test_replicated_logits_are_not_shards():
    z = jax.device_put(np.zeros(4), jax.NamedSharding(jax.make_mesh((2,), ("tp",)), P()))
    np.testing.assert_allclose(jlogp.token_logprobs(z, 0, vocab_axis="tp"), -np.log(4), rtol=1e-6)


def test_label_meets_another_shards_padding():
    kernel = jax.device_put(np.zeros((1, 6)), jax.NamedSharding(jax.make_mesh((2,), ("tp",)), P(None, "tp")))
    logprobs = jlogp.token_logprobs(
        jlogp.lazy_logits(np.ones((6, 1)), kernel=kernel), np.arange(6), implementation=tiny(columns=2)
    )
    np.testing.assert_allclose(logprobs, -np.log(6), rtol=1e-6)


def test_gradients_from_all_devices_are_rounded_once():
    problem = Problem("kernel", (4, 64), 8, 40, "bfloat16")
    total = lambda p: jlogp.token_logprobs(problem.logits(p), problem.labels).sum()
    sharded, alone = (
        jax.jit(jax.grad(total))(p) for p in (TUNIX.placer(True, "kernel")(problem.params()), problem.params())
    )
    for name in alone:
        assert np.mean(np.asarray(sharded[name]) == np.asarray(alone[name])) > 0.97


def test_errors_name_the_axis_and_sizes():
    z = TUNIX.placer(False, "array")({"logits": np.zeros((2, 1, 8))})["logits"]
    with pytest.raises(ValueError, match=r"'model'.*'fsdp': 2, 'tp': 4"):
        jlogp.token_logprobs(z, [[0], [0]], vocab_axis="model")
    with pytest.raises(ValueError, match=r"'tp'.*no mesh"):
        jlogp.token_logprobs(np.zeros(4), 0, vocab_axis="tp")
    with pytest.raises(ValueError, match=r"for 2 shards.*'tp'.*into 4"):
        jlogp.token_logprobs(
            z, [[0], [0]], vocab_axis="tp", vocab_size=jlogp.VocabLayout(4, 2, num_shards=2, padded_size=8)
        )


def compiled(layout, explicit, tokens, columns, grad, **options):
    def total(hidden, kernel, labels):
        return jlogp.token_stats(jlogp.lazy_logits(hidden, kernel=kernel), labels, **options).entropy.sum()

    def abstract(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(layout.mesh(explicit), spec))

    hidden, kernel = (
        abstract((2, tokens, 16), "float32", layout.hidden),
        abstract((16, columns), "float32", layout.kernel),
    )
    labels = abstract((2, tokens), "int32", P(*layout.hidden[:2]))
    return jax.jit(jax.grad(total, (0, 1)) if grad else total).lower(hidden, kernel, labels).compile()


@pytest.mark.parametrize("grad", [False, True])
def test_only_row_statistics_cross_the_vocabulary_axis(grad):
    layout = meshes.Layout({"tp": 8}, P(None, None, None), P(None, "tp"))

    def sent(tokens, columns):
        text = compiled(layout, False, tokens, columns, grad, vocab_axis="tp").as_text()
        found = re.findall(
            r"= (.*) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(", text
        )
        assert not re.search(r"(all-reduce|all-gather)\(.*op_name=\"[^\"]*while", text)
        return len(found), sum(
            np.prod([int(n) for n in dims.split(",") if n]) for dims in re.findall(r"\[(.*?)\]", "".join(found))
        )

    (few, small), (many, large) = sent(300, 2**17), sent(3000, 2**20)
    assert 0 < few == many <= 4
    assert large == 10 * small <= 6000 * (5 + 16 * grad)


@pytest.mark.parametrize("gradients", [1, 2])
def test_one_f32_copy_of_the_hidden_states_is_kept_and_a_bf16_one_is_gathered(gradients):
    tokens, width, layout = 2**16, 1024, meshes.Layout({"fsdp": 1, "tp": 8}, P("fsdp"), P(None, "tp"))
    hidden, kernel = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(layout.mesh(False), spec))
        for shape, spec in [((tokens, width), layout.hidden), ((width, 2**17), layout.kernel)]
    )
    total = lambda x, w: jlogp.token_logprobs(
        jlogp.lazy_logits(x, kernel=w), np.ones(tokens, int), vocab_axis="tp"
    ).sum()
    traced = jax.jit(jax.grad(total, range(gradients))).trace(hidden, kernel)
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 1.5 * 4 * tokens * width
    for platform in ("cuda", "tpu"):
        assert re.search(r"all_gather.*xbf16>", traced.lower(lowering_platforms=(platform,)).as_text())


def test_devices_share_the_work_without_vocab_axis():
    def flops(layout, **options):
        return compiled(layout, False, 32, 512, False, **options).cost_analysis()["flops"]

    assert max(flops(TUNIX), flops(SKYRL, vocab_axis="tp")) < flops(meshes.ONE_DEVICE) / 7


def test_an_accelerators_loops_with_one_window():
    check_stats(PROBLEM.tiled(columns=512, platform=plan.GPU), place=TUNIX.placer(True, "kernel"))
