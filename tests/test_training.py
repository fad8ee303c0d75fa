import csv
import importlib.util
import itertools
import math
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from jlogp import training

needs_flax = pytest.mark.skipif(not importlib.util.find_spec("flax"), reason="the loss scale of an f16 step is Flax's")


class Items(training.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@settings(max_examples=30)
@given(st.integers(1, 6), st.integers(0, 20), st.integers(0, 99))
def test_batches_have_one_shape_and_never_repeat_an_item_within_an_epoch(batch_size, extra, seed):
    data = Items([{"id": i, "tokens": [i, -i, 0]} for i in range(batch_size + extra)])
    batches = list(data.batches(batch_size, seed=seed))
    ids = [i for batch in batches for i in batch["id"]]
    assert len(set(ids)) == len(ids) == len(data) - len(data) % batch_size
    for batch in batches:
        np.testing.assert_array_equal(batch["tokens"], [[i, -i, 0] for i in batch["id"]])


def test_order_follows_the_seed_and_changes_each_epoch():
    data = Items(range(20))
    first, second = np.reshape(list(data.batches(5, seed=1, epochs=2)), (2, 20)).tolist()
    assert sorted(first) == sorted(second) == list(data) != first != second
    assert np.ravel(list(itertools.islice(data.batches(5, seed=1, epochs=None), 8))).tolist() == first + second
    assert np.ravel(list(data.batches(5, seed=2))).tolist() != first
    assert np.ravel(list(data.batches(5, shuffle=False))).tolist() == list(data)


def test_dataset_errors():
    with pytest.raises(TypeError, match="abstract"):
        training.Dataset()
    with pytest.raises(ValueError, match="dataset's 2 items, not 3"):
        Items([1, 2]).batches(3)
    with pytest.raises(ValueError, match=r"item 1 has shapes \(3,\), but item 0 has \(2,\)"):
        list(Items([[1, 2], [1, 2, 3]]).batches(1))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=needs_flax)])
def test_mixed_precision_casts_only_the_weights(dtype):
    def loss(params, target, *, weight):
        assert (params["w"].dtype, target.dtype) == (dtype, jnp.float32)
        return weight * ((params["w"].astype(jnp.float32) - target) ** 2).sum(), target

    step = jax.jit(training.mixed_precision(loss, dtype, has_aux=True))
    out = step({"w": jnp.array([1.0, 40.0])}, jnp.array([0.5, 1.0]), weight=2)
    assert (out.loss, out.grads["w"].tolist(), out.aux.tolist(), out.finite) == (3042.5, [2, 156], [0.5, 1], True)
    assert out.loss.dtype == out.grads["w"].dtype == jnp.float32
    assert out.scale.scale == 128 if dtype == jnp.float16 else out.scale is None


@needs_flax
def test_loss_scale_saves_a_gradient_that_f16_would_flush():
    out = training.mixed_precision(lambda w: w.astype(jnp.float32) * 2.0**-28, jnp.float16)(jnp.float32(1))
    assert out.grads == 2.0**-28


@needs_flax
def test_overflow_is_reported_and_the_scale_backs_off_until_it_fits():
    step = training.mixed_precision(lambda w: w * 2000, jnp.float16)

    def body(scale, _):
        out = step(jnp.float32(1), scale=scale)
        return out.scale, out

    _, out = jax.lax.scan(body, training.initial_loss_scale(), length=3)
    assert (out.finite.tolist(), out.scale.scale.tolist()) == ([False, False, True], [64, 32, 32])
    assert (out.loss.tolist(), out.grads[-1]) == ([2000] * 3, 2000)


def test_mixed_precision_on_nnx_state_and_a_nan_loss():
    nnx = pytest.importorskip("flax.nnx")
    graph, params = nnx.split(nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    step = training.mixed_precision(lambda params, x, offset: nnx.merge(graph, params)(x).sum() + offset)
    x = jnp.array([1, 2], jnp.bfloat16)
    assert step(params, x, 0).grads["kernel"][...].tolist() == [[1], [2]]
    assert not step(params, x, jnp.nan).finite


@needs_flax
def test_mixed_precision_errors():
    with pytest.raises(ValueError, match="not int8"):
        training.mixed_precision(jnp.sum, jnp.int8)
    with pytest.raises(TypeError, match=r"params\['w'\] is bfloat16"):
        training.mixed_precision(lambda params: params["w"])({"w": jnp.bfloat16(1)})
    with pytest.raises(TypeError, match="initial_loss_scale"):
        training.mixed_precision(jnp.sum, jnp.float16)(jnp.ones(2), scale=1024.0)


def read_log(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_log_waits_for_pending_work_and_sees_its_memory(tmp_path):
    path, start = tmp_path / "run" / "memory.log", time.time()
    training.log_memory_and_time("start", path)
    pending = jax.jit(lambda x: jnp.sin(jnp.arange(2**24) + x))(1.0)
    training.log_memory_and_time('größe, "2"\nlines', str(path))
    assert pending.is_ready()
    first, second = read_log(path)
    assert (first["stage"], second["stage"]) == ("start", 'größe, "2"\nlines')
    assert start <= float(first["time"]) <= float(second["time"]) <= time.time()
    assert pending.nbytes < int(second["process_bytes_in_use"]) <= int(second["process_peak_bytes"])


def test_log_has_two_columns_for_each_accelerator_and_refuses_another_run_s_file(tmp_path, monkeypatch):
    def device(i):
        return SimpleNamespace(platform="tpu", id=i, memory_stats=lambda: {"bytes_in_use": i, "peak_bytes_in_use": 9})

    path = tmp_path / "memory.log"
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: [device(0), device(1)])
        training.log_memory_and_time("step", path)
    with pytest.raises(ValueError, match="another path"):
        training.log_memory_and_time("step", path)
    (row,) = read_log(path)
    assert list(row.items())[2:] == [
        ("tpu0_bytes_in_use", "0"),
        ("tpu0_peak_bytes", "9"),
        ("tpu1_bytes_in_use", "1"),
        ("tpu1_peak_bytes", "9"),
    ]


def test_log_survives_a_spreadsheet(tmp_path):
    path = tmp_path / "memory.log"
    training.log_memory_and_time("=1+1", path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().rstrip())
    training.log_memory_and_time("next", path)
    assert [row["stage"] for row in read_log(path)] == ["'=1+1", "next"]


def test_log_refuses_to_be_traced(tmp_path):
    with pytest.raises(RuntimeError, match="outside jit"):
        jax.jit(lambda: training.log_memory_and_time("step", tmp_path / "memory.log"))()


@pytest.mark.parametrize("n_params", [135_000_000, 70e9])
def test_no_other_split_of_the_compute_has_a_lower_fitted_loss(n_params):
    tokens, steps = training.optimal_n_tokens(n_params, tokens_per_step=2**20)
    best = optimize.minimize_scalar(
        lambda k: 482.01 / (n_params * k) ** 0.3478 + 2085.43 / (tokens / k) ** 0.3658, bounds=(0.5, 2)
    )
    assert best.x == pytest.approx(1, rel=1e-4)
    assert 18 < tokens / n_params < 26
    assert steps == tokens // 2**20


def test_optimal_n_tokens_counts_a_pytree():
    def plan(n_params):
        return training.optimal_n_tokens(n_params, tokens_per_step=8)

    nnx = pytest.importorskip("flax.nnx")
    assert plan(nnx.state(nnx.Linear(9, 10, rngs=nnx.Rngs(0)))) == plan(np.zeros((10, 10))) == plan(jnp.int32(100))
    assert plan({"w": jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)}) == plan(2**40)
    tied = nnx.List([nnx.Embed(10, 10, rngs=nnx.Rngs(0)) for _ in range(2)])
    tied[1].embedding = tied[0].embedding
    assert plan(tied) == plan(100)
    for nothing in (0, {}, math.nan):
        with pytest.raises(ValueError, match="n_params"):
            plan(nothing)
    with pytest.raises(ValueError, match="tokens_per_step"):
        training.optimal_n_tokens(100, tokens_per_step=0)


def test_r_squared():
    x, noise = np.random.default_rng(0).normal(size=(2, 50))
    y = 1e9 + x + noise
    line = stats.linregress(x, y)
    assert training.r_squared(y, line.intercept + line.slope * x) == pytest.approx(line.rvalue**2)
    assert training.r_squared(jnp.array([1, 2, 3]), [3, 2, 1]) == -3
    assert training.r_squared([0.1] * 3, [0.1] * 3) == 1
    assert math.isnan(training.r_squared([0.1] * 3, [0.2] * 3))
    with pytest.raises(ValueError, match=r"predicted has shape \(3, 1\), but must have shape \(3,\)"):
        training.r_squared(np.zeros(3), np.zeros((3, 1)))
    with pytest.raises(ValueError, match="empty"):
        training.r_squared([], [])


def test_shapes_match():
    for a, b in [((2, 3), (2, 3)), ((8, 3), (3,)), ((3,), (8, 3)), ((), ())]:
        assert training.shapes_match(np.zeros(a), jnp.zeros(b)) is True
    for a, b in [((2, 3), (4, 3)), ((3, 1), (3,)), ((5, 8, 3), (3,))]:
        with pytest.raises(ValueError, match="differ") as error:
            training.shapes_match(np.zeros(a), np.zeros(b))
        assert f"{a} and {b}" in str(error.value)
    with pytest.raises(TypeError, match="pytrees"):
        training.shapes_match({"w": np.zeros(2)}, {"w": np.zeros(3)})


def test_smooth():
    assert list(training.smooth([1, 2, 3], 0.5)) == [1, 1.5, 2.25]
    assert list(itertools.islice(training.smooth(itertools.count(4, 4), 0.75), 3)) == [4, 5, 6.75]
    assert list(training.smooth([], 0.5)) == []
    assert list(training.smooth([jnp.bfloat16(1), jnp.bfloat16(2)], 0.999))[-1] == pytest.approx(1.001)
    assert list(training.smooth([1, 2.002], jnp.bfloat16(0.5)))[-1] == pytest.approx(1.501)
    with pytest.raises(ValueError, match="between 0 and 1"):
        training.smooth([1], 1.5)
