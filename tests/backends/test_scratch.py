"""`scratch_bytes`: the memory that a call stays within, and the tiles that it keeps when there is room."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jlogp
from jlogp._backends.xla import Xla, plan
from jlogp._logits.heads import Matmul
from jlogp._sweep.batch import Batch, Tokens
from tests.oracle import Problem, check_stats
from tests.tiles import tiny

MIB, ROOMY = 2**20, {"scratch_bytes": 2**31}
EVERYTHING = {"bias": True, "softcap": 4.0, "temperature": 2, "masked": True, "vocab_size": 30}


class OnlyKeptTiles(Xla):
    def backward(self, spec, batch, zeros, kept):
        assert kept is not None
        return super().backward(spec, batch, zeros, kept)


@pytest.mark.quick_compile
@pytest.mark.parametrize(
    ("problem", "platform"),
    [
        (Problem("kernel", (2, 9), lora=2, **EVERYTHING), plan.CPU),
        (Problem("embedding", (23,), dtype="bfloat16", masked=True), plan.GPU),
        (Problem("head_fn", (2, 9), **EVERYTHING), plan.TPU),
    ],
)
def test_gradients_from_kept_tiles(problem, platform):
    check_stats(problem, implementation=OnlyKeptTiles(tiny(4, 16, platform).budget, True), **ROOMY)


def test_several_cotangents_share_the_kept_tiles():
    problem = Problem("kernel", (3,), columns=200)  # So many ids a row that a frozen head keeps no Jacobian.
    params, ids = problem.params(), np.abs(problem.ids(70))
    ours = lambda h: jlogp.gather_logprobs(problem.logits(params | {"hidden": h}), ids, **ROOMY).sum(1)
    plain = lambda h: jnp.take_along_axis(jax.nn.log_softmax(h @ params["matrix"]), ids, 1).sum(1)
    np.testing.assert_allclose(*(jax.jit(jax.jacrev(fn))(params["hidden"]) for fn in (ours, plain)), atol=1e-4)


def test_kept_tiles_do_not_change_the_bits():
    problem = Problem("embedding", (300,), 64, 20_000, masked=True)
    params = problem.params()
    logprobs = lambda p, **o: jlogp.token_logprobs(problem.logits(p), problem.labels, mask=problem.mask, **o)
    np.testing.assert_array_equal(jax.vjp(lambda p: logprobs(p, **ROOMY), params)[0], logprobs(params))


@settings(max_examples=300)
@given(st.integers(1, 200_000), st.sampled_from([64, 896, 8192]), st.integers(1, 300_000), st.integers(24, 31))
def test_every_plan_fits_in_the_kept_rows(tokens, width, columns, log_scratch):
    like = lambda *shape: np.broadcast_to(np.zeros((), jnp.bfloat16), shape)
    batch = Batch((Matmul(like(tokens, width), like(columns, width), -2),), Tokens(like(tokens)), None, jnp.float32)
    for budget in plan.CPU, plan.GPU:
        for how in {}, {"head_grad": True}, {"whole_rows": True}:
            rows = plan.tiles(budget.within(2**log_scratch), batch, **how).rows
            assert 0 < rows <= tokens and -(-tokens // rows) * rows <= plan.most_slots(tokens)


def total_of(name, hidden, table, labels, **options):
    logits = jlogp.lazy_logits(hidden, embedding=table)
    if name == "token_loss":
        return jlogp.token_loss(lambda stats: stats.logprobs, logits, labels, **options)[0]
    if name == "top_logprobs":
        return jlogp.top_logprobs(logits, 5, **options)[0].sum()
    return jlogp.token_logprobs(logits, labels, **options).sum()


@pytest.mark.parametrize(
    ("name", "wrt", "mib"),
    [("token_logprobs", (0, 1), 16), ("token_logprobs", (0, 1), 800), ("token_loss", (0, 1), 64),
     ("token_loss", (0, 1), 300), ("top_logprobs", (), 32)],
)  # fmt: skip
def test_a_call_stays_within_it(name, wrt, mib):
    types = ((1024, 256), "bfloat16"), ((131_072, 256), "bfloat16"), ((1024,), "int32")
    total = lambda *args: total_of(name, *args, scratch_bytes=mib * MIB)
    lowered = jax.jit(jax.value_and_grad(total, wrt) if wrt else total).lower(
        *(jax.ShapeDtypeStruct(*x) for x in types)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= mib * MIB + 2 * 4 * 1024 * 256


@pytest.mark.parametrize("size", [1024, -1, "1 GiB", float("nan"), jnp.array(2**30)])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="scratch_bytes must be a Python number of at least 16777216"):
        jlogp.token_logprobs(np.zeros((1, 2)), [0], scratch_bytes=size)


@pytest.mark.parametrize("poisoned", [False, True])
def test_a_padded_head_is_read_in_place(poisoned):
    """Large enough that it is not cleared beforehand, so a NaN in its padding takes the second path."""
    problem = Problem("embedding", (5,), 64, 70_000, vocab_size=69_990)
    check_stats(problem, "logprobs", wrt=["hidden"], place=lambda _: problem.params(poisoned))


def test_a_padded_head_is_not_copied():
    types = ((16, 1024), "float32"), ((131_072, 1024), "float32"), ((16,), "int32")
    gradient = jax.grad(lambda *args: total_of("token_logprobs", *args, vocab_size=131_000))
    compiled = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(*x) for x in types)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 128 * MIB  # The head is 512 MiB.
