import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lora_helpers import assert_close, f64, normal

from jlogp.lora.update import Stack, low_rank_update

COUNT, RANK, INPUTS, OUTPUTS = 8, 3, 5, 7
STACK = Stack(normal(0, COUNT, INPUTS, RANK), normal(1, COUNT, RANK, OUTPUTS), normal(2, COUNT))
SHAPES = {  # tokens and ids: one for each way of running
    "one id": ((2, 4), ()),
    "long sequences": ((5, 4), (5,)),
    "unit axis": ((5, 4), (5, 1)),
    "few tokens": ((2, 1), (2,)),
    "one block each": ((7,), (7,)),
    "short sequences": ((20, 2), (20,)),
    "packed": ((3, 19), (3, 19)),
}


@jax.jit
def value_and_grads(x, stack, ids, cotangent):
    update, pull_back = jax.vjp(lambda x, a, b: low_rank_update(x, Stack(a, b, stack.scale), ids), x, stack.a, stack.b)
    return update, *pull_back(cotangent)


def each_adapter_alone(x, stack, ids, cotangent):
    x, a, b, scale, cotangent = f64(x, *stack, cotangent)
    ids = np.broadcast_to(ids.reshape(ids.shape + (1,) * (x.ndim - 1 - ids.ndim)), x.shape[:-1])
    update, dx, da, db = map(np.zeros_like, (cotangent, x, a, b))
    for i in range(len(a)):
        rows, g = x[ids == i], scale[i] * cotangent[ids == i]
        update[ids == i], dx[ids == i] = scale[i] * rows @ a[i] @ b[i], g @ b[i].T @ a[i].T
        da[i], db[i] = rows.T @ g @ b[i].T, (rows @ a[i]).T @ g
    return update, dx, da, db


@pytest.mark.parametrize("case", SHAPES)
@settings(max_examples=25)
@given(choices=st.lists(st.integers(-1, COUNT - 1), min_size=1, max_size=12), seed=st.integers(0, 999))
def test_mixed_batch_equals_each_adapter_alone(case, choices, seed):
    """Few choices make the batch lopsided, so that blocks overflow."""
    tokens, shape = SHAPES[case]
    ids = np.asarray(np.random.default_rng(seed).choice(choices, shape), np.int32)
    arguments = normal(seed, *tokens, INPUTS), STACK, ids, normal(seed + 1, *tokens, OUTPUTS)
    actual = value_and_grads(*arguments)
    assert_close(actual, each_adapter_alone(*arguments), 1e-4)
    unused = np.setdiff1d(np.arange(COUNT), ids)
    assert not np.asarray(actual[2])[unused].any() and not np.asarray(actual[3])[unused].any()


@pytest.mark.parametrize("case", ["long sequences", "packed"])
def test_a_diverged_adapter_or_token_harms_no_other(case):
    tokens, shape = SHAPES[case]
    ids = np.resize(np.array([0, 1, -1, 1, 1], np.int32), shape)
    x, cotangent = normal(3, *tokens, INPUTS), normal(4, *tokens, OUTPUTS)
    clean = value_and_grads(x, STACK, ids, cotangent)
    a, b = STACK.a.copy(), STACK.b.copy()
    a[0] = b[0] = x[ids == 0] = np.nan
    update, dx, da, db = map(np.asarray, value_and_grads(x, STACK._replace(a=a, b=b), ids, cotangent))
    assert np.isnan(update[ids == 0]).all()
    assert_close([update[ids != 0], dx[ids != 0]], [clean[0][ids != 0], clean[1][ids != 0]])
    assert_close([da[1:], db[1:]], [clean[2][1:], clean[3][1:]])


@pytest.mark.parametrize("case", ["long sequences", "packed"])
def test_a_traced_id_past_the_stack_gives_nan(case):
    tokens, shape = SHAPES[case]
    ids = np.resize(np.array([0, COUNT, -7], np.int32), shape)
    update = np.asarray(value_and_grads(normal(3, *tokens, INPUTS), STACK, ids, normal(4, *tokens, OUTPUTS))[0])
    assert np.isnan(update[ids == COUNT]).all() and np.isfinite(update[ids == 0]).all() and not update[ids < 0].any()


def test_a_single_diverged_adapter_harms_no_token_without_it():
    stack, ids = Stack(*(np.full_like(x[:1], np.nan) for x in STACK)), np.array([0, -1], np.int32)
    update, dx, _, _ = map(np.asarray, value_and_grads(normal(3, 2, INPUTS), stack, ids, normal(4, 2, OUTPUTS)))
    assert np.isnan(update[0]).all() and not update[1].any() and not dx[1].any()


def test_no_tokens():
    assert low_rank_update(np.zeros((0, 3, INPUTS), np.float32), STACK, np.zeros(0, np.int32)).shape == (0, 3, OUTPUTS)


def test_bfloat16_tokens_with_float32_adapters():
    x, ids = normal(3, 40, INPUTS, dtype=jnp.bfloat16), np.arange(40, dtype=np.int32) % 3
    cotangent = normal(4, 40, OUTPUTS, dtype=jnp.bfloat16)
    actual = value_and_grads(x, STACK, ids, cotangent)
    assert [array.dtype for array in actual] == [jnp.bfloat16, jnp.bfloat16, jnp.float32, jnp.float32]
    for ours, exact in zip(f64(*actual), each_adapter_alone(x, STACK, ids, cotangent), strict=True):
        assert np.linalg.norm(ours - exact) < 1e-2 * np.linalg.norm(exact)
