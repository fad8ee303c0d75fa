"""The contract, for the TPU kernel in Pallas' interpreter. There unwritten memory, and any past an array, is NaN."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import jlogp
from jlogp._backends.tpu.sweeps import MosaicTpu
from tests.api.test_loss import check_loss, regularised
from tests.oracle import Problem, assert_matches, check, check_stats, expected, plain_stats, value_and_grads

ONE_AT_A_TIME = threading.Lock()
GRIDS = []  # The grid of each launch so far.


def interpreted(kernel, *, out_shape, grid_spec, **options):
    """A `pallas_call` that runs from the host, since the interpreter has effects and a sweep may have none."""

    # Mosaic keeps a cast to bf16 and back, so XLA must too.
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def call(blocks, *operands):
        spec = pltpu.PrefetchScalarGridSpec(1, (blocks, tiles), grid_spec.in_specs, grid_spec.out_specs)
        interpret = pltpu.InterpretParams(uninitialized_memory="nan")
        return pl.pallas_call(kernel, out_shape, grid_spec=spec, interpret=interpret, **options)(*operands)

    def run(blocks, *operands):
        with ONE_AT_A_TIME:
            GRIDS.append((int(blocks), tiles))
            return jax.device_get(call(blocks, *operands))

    blocks, tiles = grid_spec.grid
    return lambda *operands: jax.pure_callback(run, out_shape, blocks, *operands)


class Interpreted(MosaicTpu):
    def on(self, platform):
        return self


class NoBackwardSweep(Interpreted):
    def backward(self, spec, batch, zeros):
        raise AssertionError("the gradient should come from the forward pass")


# With so little VMEM, a tile is 128 columns by a few dozen rows.
KERNEL = {"implementation": Interpreted(vmem_bytes=2**20, pallas_call=interpreted)}
FORWARD_ONLY = {"implementation": NoBackwardSweep(vmem_bytes=2**20, pallas_call=interpreted)}
REAL_TILES = {"implementation": NoBackwardSweep(vmem_bytes=2**27, pallas_call=interpreted)}
EVERYTHING = {"bias": True, "softcap": 4.0, "temperature": 2, "masked": True, "vocab_size": 250}
Bf16Problem = functools.partial(Problem, width=40, columns=301, dtype="bfloat16")


def test_every_option():
    check_stats(Bf16Problem("embedding", **EVERYTHING), **KERNEL)


def test_a_frozen_head_needs_no_backward_sweep_and_ignored_blocks_are_skipped():
    problem = Bf16Problem("kernel", tokens=(2, 45), **EVERYTHING)
    check_stats(problem, "logprobs", wrt=["hidden"], **FORWARD_ONLY)
    assert problem.mask.sum() in range(33, 65) and GRIDS[-1] == (2, 3)  # Of three blocks of 32 rows.


def test_wide_tiles_with_unequal_strips():
    problem = Bf16Problem("embedding", tokens=(259,), columns=1030)
    check_stats(problem, "logsumexp", wrt=["hidden"], **REAL_TILES)
    assert GRIDS[-1] == (1, 2)


def test_entropy_without_labels_and_fewer_columns_than_lanes():
    problem = Bf16Problem("kernel", tokens=(), columns=5)
    check(problem, jlogp.token_entropy, lambda z: plain_stats(z, problem.labels).entropy, ["hidden"], **KERNEL)


def test_token_loss_keeps_its_fused_sweep():
    check_loss(Bf16Problem("kernel", columns=64, masked=True), regularised, **FORWARD_ONLY)


def test_hard_rows():
    """One program, and a bias for each kind of row that breaks such kernels."""
    problem = Bf16Problem("embedding", tokens=(5,), columns=256, masked=True)
    params, labels, mask, columns = problem.params(), np.full(5, 200), problem.mask, np.arange(256)

    @jax.jit
    def run(bias, labels, mask):
        def stats(p):
            logits = jlogp.lazy_logits(p["hidden"], embedding=p["matrix"], bias=bias)
            logprobs, entropy, _ = jlogp.token_stats(logits, labels, mask=mask, **FORWARD_ONLY)
            return logprobs, jax.lax.stop_gradient(entropy)

        return value_and_grads(stats, params, ["hidden"])

    def plain(p):
        logprobs, entropy, _ = plain_stats(problem.full(p), labels)
        return logprobs, jax.lax.stop_gradient(entropy)

    biases = {
        "confident": 22 * (columns == 200),
        "a tile of -inf": np.where(columns < 128, -np.inf, 0),
        "only the label": np.where(columns == 200, 0, -np.inf),
        "a peak far above the first tile": 120 * (columns >= 128),
        "one lane far above the others": 120 * (columns % 128 == 7),
    }
    for name, bias in biases.items():
        actual = run(np.float32(bias), labels, mask)
        wanted = expected(plain, problem.params(False) | {"bias": bias}, mask, ["hidden"])
        assert_matches(actual, wanted, params)
        np.testing.assert_allclose(actual[0][0], wanted[0][0], rtol=3e-5, err_msg=name)
        gradient = wanted[1]["hidden"]
        np.testing.assert_allclose(np.float32(actual[1]["hidden"]), gradient, atol=0.02 * np.abs(gradient).max())

    zeros = np.zeros(256, np.float32)
    logprobs = lambda *args: run(*args)[0][0]
    np.testing.assert_allclose(logprobs(zeros + 1e10, labels, mask), -np.log(256) * mask, rtol=1e-6)
    np.testing.assert_array_equal(np.isnan(logprobs(zeros, labels + 56, mask)), mask)
    np.testing.assert_array_equal(np.isnan(logprobs(zeros, labels, mask | True)), ~mask)
    for bad in (np.nan, np.inf):
        np.testing.assert_array_equal(np.isnan(logprobs(np.where(columns == 3, bad, zeros), labels, mask)), mask)
    assert not any(np.any(np.float32(x)) for x in jax.tree.leaves(run(zeros, labels, mask & False)))


def exact(params):
    """With products that add up exactly, in any order."""
    return {name: (np.round(np.float32(x) * 16) / 16).astype(x.dtype) for name, x in params.items()}


def test_a_deferred_head_keeps_the_model_s_roundings():
    problem = Bf16Problem("embedding", bias=True, masked=True)
    params, labels = exact(problem.params()), problem.labels

    def model(p):
        return jnp.tanh((p["hidden"] @ p["matrix"].T + p["bias"]).astype(jnp.float32) / 4) * 4

    def plain(p):
        rounded = lambda z: z + jax.lax.stop_gradient(jax.lax.reduce_precision(z, 8, 7) - z)
        return plain_stats(jnp.tanh(rounded(rounded(p["hidden"] @ p["matrix"].T) + p["bias"]) / 4) * 4, labels).logprobs

    ours = lambda p: jlogp.token_logprobs(jlogp.defer(model)(p), labels, mask=problem.mask, **FORWARD_ONLY)
    wanted = expected(plain, exact(problem.params(False)), problem.mask, ["hidden"])
    assert_matches(jax.jit(lambda p: value_and_grads(ours, p, ["hidden"]))(params), wanted, params)


def test_bits_depend_on_neither_the_gradient_nor_the_mask():
    problem = Bf16Problem("embedding", tokens=(40,), columns=256, masked=True)
    params = exact(problem.params(False))

    def logprobs(mask, p):
        return jlogp.token_logprobs(problem.logits(p), problem.labels, mask=mask, **KERNEL)

    with_grad = jax.jit(lambda p: value_and_grads(functools.partial(logprobs, problem.mask), p, ["hidden"]))(params)[0]
    np.testing.assert_array_equal(with_grad, logprobs(None, params) * problem.mask)


def test_a_sharded_vocabulary_under_vmap():
    problem = Bf16Problem(
        "kernel", columns=256, masked=True, vocab_size=jlogp.VocabLayout(100, 9, num_shards=2, padded_size=256)
    )
    params, mesh = problem.params(), jax.make_mesh((2,), ("tp",), axis_types=(jax.sharding.AxisType.Auto,))
    options = FORWARD_ONLY | {"vocab_size": problem.vocab_size, "vocab_axis": "tp"}

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=({"hidden": P(), "matrix": P(None, "tp")},), out_specs=P())
    def logprobs(p):
        def one(hidden, labels, mask):
            return jlogp.token_logprobs(problem.logits(p | {"hidden": hidden}), labels, mask=mask, **options)

        return jax.vmap(one)(p["hidden"], problem.labels, problem.mask)

    plain = lambda p: plain_stats(problem.full(p), problem.labels).logprobs
    wanted = expected(plain, problem.params(False), problem.mask, ["hidden"])
    assert_matches(jax.jit(lambda p: value_and_grads(logprobs, p, ["hidden"]))(params), wanted, params)
