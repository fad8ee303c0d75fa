"""The contract, for the Hopper kernel in Pallas' interpreter. There unwritten memory is NaN, and races are found."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jlogp
from tests.api.test_loss import check_loss, clipped, regularised
from tests.oracle import Problem, assert_matches, check_stats, expected, plain_stats, value_and_grads

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the kernel needs jax 0.11.2", allow_module_level=True)

from jlogp._backends.hopper import epilogues
from jlogp._backends.hopper import kernel as hopper
from jlogp._backends.hopper.sweeps import Hopper

# With small tiles, blocks and windows, and so few multiprocessors that each takes several tiles.
TILING = hopper.Tiling(columns=128, cluster=1, blocks=2, interpret=True)
BUDGET = Hopper().budget._replace(rows=(128, 128), gradient_rows=None, gradient_window=128 * 64)
KERNEL = {"implementation": Hopper(BUDGET, True, tiling=TILING)}
EVERYTHING = {"bias": True, "softcap": 4.0, "temperature": 2, "masked": True, "vocab_size": 190}
Bf16Problem = functools.partial(Problem, width=64, columns=201, dtype="bfloat16")


@pytest.fixture(autouse=True)
def no_races(capfd):
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out  # jax 0.11 prints a race, and 0.12 raises.


class NoBackwardSweep(Hopper):
    def backward(self, spec, batch, zeros, kept):
        if kept is not None:
            return super().backward(spec, batch, zeros, kept)
        raise AssertionError("the gradient should come from the forward pass")


FORWARD_ONLY = {"implementation": NoBackwardSweep(BUDGET, True, tiling=TILING)}


def test_every_option():
    check_stats(Bf16Problem("embedding", **EVERYTHING), **KERNEL)


def test_the_default_tiling_with_more_steps_than_stages():
    backend = Hopper(tiling=hopper.Tiling(blocks=2, interpret=True))
    check_stats(Bf16Problem("kernel", tokens=(3, 91), width=320, columns=320), implementation=backend)


def test_a_frozen_head_needs_no_backward_sweep():
    check_stats(Bf16Problem("kernel", tokens=(2, 150), **EVERYTHING), "logprobs", wrt=["hidden"], **FORWARD_ONLY)


def test_a_confident_label_and_an_offset_cost_no_second_launch(monkeypatch):
    launches, summarize = [], epilogues.summarize

    def counted(*args, **kwargs):
        written = summarize(*args, **kwargs)
        count, picked = lambda picked: launches.append(None) or picked, written.summary.picked
        return written._replace(summary=written.summary._replace(picked=jax.pure_callback(count, picked, picked)))

    def total(hidden):
        logits = jlogp.lazy_logits(hidden, kernel=params["matrix"], bias=60.0 * (np.arange(64) == 3) - 300)
        return jlogp.token_logprobs(logits, np.full(4, 3), **KERNEL).sum()

    monkeypatch.setattr(epilogues, "summarize", counted)
    params = Bf16Problem(tokens=(4,), columns=64).params()
    jax.block_until_ready(jax.jit(jax.value_and_grad(total))(params["hidden"]))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("head", "wrt", "scratch"),
    [("kernel", [], 2**30), ("embedding", [], 0), ("embedding", ["bias"], 0)],
    ids=["from kept exponentials", "from blocks of exponentials", "from blocks of products"],
)
def test_token_loss_needs_no_backward_sweep(head, wrt, scratch):
    backend = NoBackwardSweep(BUDGET._replace(scratch=scratch), True, tiling=TILING)
    check_loss(Bf16Problem(head, (2, 150), **EVERYTHING), clipped, ["hidden", "matrix", *wrt], implementation=backend)


def test_a_backward_sweep_through_the_matmul_alone():
    check_stats(Bf16Problem("kernel", (150,), **EVERYTHING), wrt=["hidden", "matrix"], **KERNEL)


def test_kept_exponentials_serve_any_weights_of_the_label_and_the_rest():
    """The first sum is the label's logit, which gives the other columns no weight. The ignored row holds NaN."""
    problem = Bf16Problem("embedding", tokens=(6,), columns=4160)  # Wide enough that a matmul's depth is split.
    params, weights = problem.params(), np.float32([[1, 1, 0, -2, 1e-6, 0], [1, 0, 1, 3, 1e-6, 0]])

    def total(stats):
        return jnp.where(weights.any(0), weights[0] * stats.logprobs + weights[1] * stats.logsumexp, 0)

    def ours(p):
        options = {"mask": weights.any(0), "scratch_bytes": 2**24, "implementation": backend}
        return total(jlogp.token_stats(problem.logits(p), problem.labels, **options)).sum()

    backend = NoBackwardSweep(BUDGET, True, tiling=TILING)
    grads = jax.jit(jax.grad(ours))(params | {"hidden": jnp.asarray(params["hidden"]).at[5].set(np.nan)})
    wide = jax.tree.map(np.float32, params)
    wanted = jax.grad(lambda p: total(plain_stats(problem.full(p), problem.labels)).sum())(wide)
    for name, x in wanted.items():
        rows = np.abs(x).max(axis=1, keepdims=True) if name == "hidden" else np.abs(x).max()
        assert np.all(np.abs(np.float32(grads[name]) - x) <= 2**-6 * rows), name


def test_a_deferred_head_keeps_its_roundings():
    problem = Bf16Problem("embedding", tokens=(5,), columns=128)
    # Products that add up exactly, so that each rounding falls the same way in the kernel and in the model.
    params = {name: (np.round(np.float32(x) * 16) / 16).astype(x.dtype) for name, x in problem.params().items()}
    model = lambda p: 4 * jnp.tanh((p["hidden"] @ p["matrix"].T).astype(jnp.float32) / 4)
    ours = lambda p: jlogp.token_logprobs(jlogp.defer(model)(p), problem.labels, scratch_bytes=2**24, **FORWARD_ONLY)
    wanted = value_and_grads(lambda p: plain_stats(model(p), problem.labels).logprobs, params)
    assert_matches(jax.jit(lambda p: value_and_grads(ours, p))(params), jax.tree.map(np.float64, wanted), params)


def test_token_loss_of_the_entropy():
    check_loss(Bf16Problem("kernel", columns=64, masked=True), regularised, **KERNEL)


@pytest.mark.parametrize(
    ("wrt", "scratch"), [(["hidden"], None), (["hidden", "matrix"], None), (["hidden", "matrix"], 2**24)]
)
def test_hard_rows(wrt, scratch):
    """One program, and a bias for each kind of row that breaks such kernels."""
    problem = Bf16Problem("embedding", tokens=(5,), columns=256, masked=True)
    params, labels, mask, columns = problem.params(), np.full(5, 200), problem.mask, np.arange(256)

    def ours(bias, labels, mask, p):
        logits = jlogp.lazy_logits(p["hidden"], embedding=p["matrix"], bias=bias)
        return jlogp.token_logprobs(logits, labels, mask=mask, scratch_bytes=scratch, **KERNEL)

    run = jax.jit(lambda *args: value_and_grads(functools.partial(ours, *args), params, wrt))
    biases = {
        "confident": 22 * (columns == 200),
        "a tile of -inf": np.where(columns < 128, -np.inf, 0),
        "only the label": np.where(columns == 200, 0, -np.inf),
        "peak far above the first columns": 120 * (columns >= 128),
        "peak far below the label, which the first columns miss": np.where(columns < 64, -np.inf, -100),
    }
    for bias in biases.values():
        plain = lambda p, bias=bias: plain_stats(problem.full(p) + bias, labels).logprobs
        actual, wanted = run(np.float32(bias), labels, mask), expected(plain, problem.params(False), mask, wrt)
        assert_matches(actual, wanted, params)
        np.testing.assert_allclose(actual[0], wanted[0], rtol=3e-5)
        for name, grad in wanted[1].items():
            np.testing.assert_allclose(np.float32(actual[1][name]), grad, atol=0.02 * np.abs(grad).max())

    zeros = np.zeros(256, np.float32)
    np.testing.assert_allclose(run(zeros + 1e10, labels, mask)[0], -np.log(256) * mask, rtol=1e-6)
    np.testing.assert_array_equal(np.isnan(run(zeros, labels + 56, mask)[0]), mask)
    np.testing.assert_array_equal(np.isnan(run(zeros, labels, mask | True)[0]), ~mask)
    assert not any(np.any(np.float32(x)) for x in jax.tree.leaves(run(zeros, labels, mask & False)))


def test_a_tiny_temperature_leaves_the_gradient_finite():
    logits = lambda w: jlogp.lazy_logits(jnp.ones((2, 64), jnp.bfloat16), embedding=w)
    total = lambda w: jlogp.token_loss(lambda s: s.logprobs, logits(w), [0, 0], temperature=1e-25, **KERNEL)[0]
    gradient = jax.jit(jax.grad(total))(jnp.zeros((64, 64), jnp.bfloat16))
    np.testing.assert_allclose(np.float32(gradient[:, 0]), 2e25 * ((np.arange(64) == 0) - 1 / 64), rtol=2**-6)


def test_one_row_of_a_second_array_of_logits_is_not_taken_for_a_bias():
    problem = Bf16Problem("kernel", tokens=(2,), columns=64)
    params, mesh = problem.params(), jax.make_mesh((2,), ("dp",))
    hidden, offsets = jax.device_put((params["hidden"], np.ones((2, 64), np.float32)), jax.NamedSharding(mesh, P("dp")))
    model = lambda h, offsets: jnp.dot(h, params["matrix"], preferred_element_type=jnp.float32) + offsets
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="another array of their size"):
        jlogp.token_logprobs(jlogp.defer(model)(hidden, offsets), problem.labels, **KERNEL)


def test_bits_depend_on_neither_the_gradient_nor_the_mask(monkeypatch):
    def exp(x):
        """The interpreter compiles for the CPU, where a fused `exp` and sum change bits with their company."""
        return (
            jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
            if x.shape == (hopper.GROUP_ROWS, hopper.SPAN)
            else lax.exp(x)
        )

    monkeypatch.setattr(jnp, "exp", exp)
    problem = Bf16Problem("embedding", tokens=(140,), columns=384, masked=True)
    # Products that add up exactly, since the interpreter's matmul rounds by a row's position.
    params = {name: (np.round(np.float32(x) * 16) / 16).astype(x.dtype) for name, x in problem.params(False).items()}

    def logprobs(mask, p):
        return jlogp.token_logprobs(problem.logits(p), problem.labels, mask=mask, **KERNEL)

    with_grad = value_and_grads(functools.partial(logprobs, problem.mask), params, ["hidden"])[0]
    np.testing.assert_array_equal(with_grad, logprobs(None, params) * problem.mask)


def test_blocks_past_the_live_rows_are_skipped():
    ones, add_up = jnp.ones((384, 64), jnp.bfloat16), lambda _, part: (part.product.sum(axis=1), None)
    sums, _ = hopper.multiply(add_up, hopper.Operands(ones, ones[:128], 129, 64), hopper.Layout(0, 0), TILING)
    np.testing.assert_array_equal(sums[0], np.repeat([64 * 64, 64 * 64, np.nan], 128))


def test_a_sharded_vocabulary():
    problem = Bf16Problem("kernel", columns=128, masked=True, vocab_size=100)
    params, mesh = problem.params(), jax.make_mesh((2,), ("tp",), axis_types=(jax.sharding.AxisType.Auto,))

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=({"hidden": P(), "matrix": P(None, "tp")},), out_specs=P())
    def stats(p):
        return jlogp.token_stats(problem.logits(p), problem.labels, **problem.options(p) | KERNEL, vocab_axis="tp")

    wanted = expected(lambda p: plain_stats(problem.full(p), problem.labels), problem.params(False), problem.mask)
    assert_matches(jax.jit(lambda p: value_and_grads(stats, p))(params), wanted, params)


def test_vmap():
    problem = Bf16Problem("embedding", columns=64, masked=True)
    params = problem.params()

    def logprobs(p):
        def one(hidden, labels, mask):
            return jlogp.token_logprobs(problem.logits(p | {"hidden": hidden}), labels, mask=mask, **KERNEL)

        return jax.vmap(one)(p["hidden"], problem.labels, problem.mask)

    plain = lambda p: plain_stats(problem.full(p), problem.labels).logprobs
    wanted = expected(plain, problem.params(False), problem.mask, ["hidden"])
    assert_matches(jax.jit(lambda p: value_and_grads(logprobs, p, ["hidden"]))(params), wanted, params)
