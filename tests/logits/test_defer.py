"""`defer` on the kinds of head that models have, against each function's own logits and plain autodiff."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jlogp
from jlogp._logits.heads import parts
from tests.oracle import plain_stats
from tests.tiles import tiny

pytestmark = pytest.mark.quick_compile

B, T, D, V = 2, 5, 8, 24
RNG = np.random.default_rng(0)
SHAPES = {
    "x": (B, T, D),
    "table": (V, D),
    "kernel": (D, V),
    "bias": (V,),
    "a": (D, 2),
    "b": (2, V),
    "gain": (D,),
    "s": (),
}
PARAMS = {name: jnp.asarray(RNG.normal(size=shape) * 0.7, jnp.float32) for name, shape in SHAPES.items()}
CODES = RNG.integers(-8, 8, size=(V, D)).astype(np.int8)
PACKED, CODEBOOK = RNG.integers(256, size=(V, D // 2)).astype(np.uint8), np.float32(RNG.normal(size=16))
ALLOWED = RNG.random((B, T, V)) < 0.8
ALLOWED[..., :3] = True


@jax.custom_jvp
def halved_slope(x):
    return jnp.tanh(x)


halved_slope.defjvp(lambda primals, tangents: (halved_slope(*primals), tangents[0] / 2))


@jax.custom_jvp
def odd_matmul(x, w):
    return jnp.tanh(x.astype(w.dtype) @ w.T)


odd_matmul.defjvp(lambda p, t: (odd_matmul(*p), 2 * t[0] @ p[1].T + 3 * p[0] @ t[1].T))


def nibbles(p):
    codes = jnp.stack([jnp.asarray(PACKED) >> 4, jnp.asarray(PACKED) & 15], -1).reshape(V, D)
    return (jnp.asarray(CODEBOOK)[codes].reshape(V, 2, 4) * p["b"].T[..., None]).reshape(V, D)


def normed(p):
    return p["x"] * lax.rsqrt((p["x"] ** 2).mean(-1, keepdims=True)) * p["gain"]


HEADS = {
    "tied": lambda p: normed(p) @ p["table"].T,
    "einsum": lambda p: jnp.einsum("btd,dv->btv", p["x"], p["kernel"]) + p["bias"],
    "two contracted axes": lambda p: jnp.einsum(
        "btij,jvi->btv", p["x"].reshape(B, T, 2, 4), p["table"].reshape(4, V, 2)
    ),
    "mapped matvec": lambda p: jax.vmap(jax.vmap(lambda x: p["table"] @ x + p["bias"]))(p["x"]),
    "flattened": lambda p: (p["x"].reshape(-1, D) @ p["kernel"]).reshape(B, T, V),
    "time first": lambda p: (p["table"] @ p["x"].transpose(1, 2, 0)).transpose(2, 0, 1),
    "last token": lambda p: (p["x"] @ p["kernel"])[:, -1],
    "shifted": lambda p: (p["x"] @ p["kernel"])[:, None, 1:],
    "one token": lambda p: p["table"] @ p["x"][0, 0] * p["s"] + p["bias"],
    "any order": lambda p: (
        (3 * jnp.tanh((p["x"] @ p["kernel"] + p["bias"]) / 3) * p["s"] - p["bias"]) * p["x"][..., :1]
    ),
    "padding dropped": lambda p: (p["x"] @ p["kernel"])[..., :19] + p["bias"][:19],
    "padding rows dropped": lambda p: p["x"] @ p["table"][:19].T,
    "padding banned": lambda p: jnp.where(jnp.arange(V) < 19, p["x"] @ p["kernel"], -jnp.inf),
    "a mask for each token": lambda p: jnp.where(ALLOWED, p["x"] @ p["kernel"], -1e9),
    "low rank": lambda p: p["x"] @ p["a"] @ p["b"] * 1.5 + p["x"] @ p["kernel"],
    "merged low rank": lambda p: p["x"] @ (p["kernel"] * p["gain"][:, None] + p["a"] @ p["b"]),
    "int8 before": lambda p: p["x"] @ (jnp.asarray(CODES) * p["bias"][:, None] / 4).T,
    "int8 after": lambda p: (p["x"] @ jnp.asarray(CODES).T) * p["bias"] / 4,
    "nf4": lambda p: p["x"] @ nibbles(p).T,
    "flat codes": lambda p: p["x"] @ jax.vmap(lambda i: p["gain"][i])(jnp.asarray(CODES).ravel() & 7).reshape(D, V),
    "flat blocks": lambda p: p["x"] @ (jnp.asarray(CODES).reshape(-1, 4) * p["b"].reshape(-1, 1) / 4).reshape(V, D).T,
    "square blocks": lambda p: p["x"] @ (p["table"] * p["a"][:6].repeat(4, 0).repeat(4, 1)).T,
    "jit and remat": lambda p: jax.jit(jax.checkpoint(lambda p: jnp.sin(normed(p)) @ p["kernel"] * 2))(p),
    "rules": lambda p: halved_slope(jax.nn.relu(p["x"] @ halved_slope(p["kernel"]))),
    "a rule round the matmul": lambda p: odd_matmul(p["x"], p["table"]) + p["bias"],
    "clamped slice": lambda p: lax.dynamic_slice_in_dim(
        p["x"] @ p["kernel"], jnp.array(-2), 2, 1, allow_negative_indices=False
    ),
    "rounded in its bits": lambda p: (
        p["x"] @ (p["kernel"] + lax.stop_gradient((p["kernel"].view(jnp.int32) & -256).view(jnp.float32) - p["kernel"]))
    ),
    "stopped head": lambda p: p["x"] @ lax.stop_gradient(p["kernel"]) + p["bias"],
}


def stats_and_gradients(score, model):
    def total(p):
        logits = model(p)
        stats = score(logits, jnp.arange(np.prod(logits.shape[:-1], dtype=int)).reshape(logits.shape[:-1]) % 3)
        return sum((i + 1) * jnp.sin(x).sum() for i, x in enumerate(stats)), stats

    return jax.jit(jax.grad(total, has_aux=True), compiler_options={"xla_backend_optimization_level": 0})


def assert_same(actual, wanted, atol=2e-5):
    for (path, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=atol, equal_nan=False, err_msg=str(path))


@pytest.mark.parametrize("name", HEADS)
def test_values_and_gradients(name):
    ours = functools.partial(jlogp.token_stats, implementation=tiny(4, 7))
    assert_same(
        stats_and_gradients(ours, jlogp.defer(HEADS[name]))(PARAMS),
        stats_and_gradients(plain_stats, HEADS[name])(PARAMS),
    )


@pytest.mark.parametrize(
    "name", ["int8 before", "nf4", "flat codes", "flat blocks", "square blocks", "merged low rank"]
)
def test_no_dequantised_head_is_held(name):
    head = jax.eval_shape(jlogp.defer(HEADS[name]), PARAMS).head
    floats = [x for x, role in parts(head) if x.size >= V * D and not role.tokens and x.dtype == jnp.float32]
    assert len(floats) == (name in ("square blocks", "merged low rank"))  # Those two store an f32 matrix.


@pytest.mark.parametrize("name", ["nf4", "any order", "padding dropped", "a rule round the matmul"])
def test_a_frozen_head_in_both_modes_and_gathered_columns(name):
    labels, support = np.ones((B, T), int), np.broadcast_to([1, 4, 9], (B, T, 3))

    def ours(x):
        logits = jlogp.defer(HEADS[name])(PARAMS | {"x": x})
        return jlogp.token_logprobs(logits, labels, implementation=tiny()) + jlogp.token_logprobs(
            logits, labels, support=support
        )

    def plain(x):
        z = HEADS[name](PARAMS | {"x": x})
        return jax.nn.log_softmax(z)[..., 1] + jax.nn.log_softmax(z[..., support[0, 0]])[..., 0]

    both = lambda fn: jax.jit(lambda x: (jax.jvp(fn, (x,), (x,)), jax.grad(lambda x: fn(x).sum())(x)))(PARAMS["x"])
    assert_same(both(ours), both(plain))


def fake_quantised(p):
    low, high = p["kernel"].min(0), p["kernel"].max(0)
    return p["x"] @ ((p["kernel"] - low) / (high - low))


def distances(p):
    return -jnp.sqrt((p["x"] ** 2).sum(-1, keepdims=True) + (p["kernel"] ** 2).sum(0) - 2 * (p["x"] @ p["kernel"]))


@pytest.mark.parametrize(("model", "wrt"), [(fake_quantised, "x"), (distances, "kernel")])
def test_formulas_that_are_singular_at_ones_meet_padding_and_ignored_rows(model, wrt):
    labels = np.where(np.arange(B * T).reshape(B, T) % 4, 1, -100)
    support = np.broadcast_to([1, -1, 9], (B, T, 3))

    def ours(p):
        score = functools.partial(jlogp.token_logprobs, jlogp.defer(model)(p), labels, vocab_size=19)
        return score(implementation=tiny()) + score(support=support)

    def plain(p):
        z = model(p)
        return (jax.nn.log_softmax(z[..., :19])[..., 1] + jax.nn.log_softmax(z[..., [1, 9]])[..., 0]) * (labels > 0)

    grad = lambda fn: jax.jit(jax.grad(lambda x: fn(PARAMS | {wrt: x}).sum()))(PARAMS[wrt])
    assert_same(grad(ours), grad(plain))


def test_token_loss_with_a_trained_term_for_each_token():
    model, labels = lambda extra: PARAMS["x"] @ PARAMS["kernel"] + extra, np.ones((B, T), int)
    ours = lambda z: jlogp.token_loss(lambda s: s.logprobs, jlogp.defer(model)(z), labels, implementation=tiny())[0]
    plain = lambda z: plain_stats(model(z), labels).logprobs.sum()
    assert_same(*(jax.jit(jax.grad(fn))(jnp.float32(ALLOWED)) for fn in (ours, plain)))


def test_logits_that_are_lazy_already_pass_through():
    logits, one = jlogp.defer(lambda p: (jlogp.lazy_logits(p["x"], kernel=p["kernel"], vocab_size=19), 1))(PARAMS)
    assert (logits.vocab_size, one) == (19, 1)


def test_whole_refuses_weights_that_mix_shards_with_replicated_arrays():
    def total(a, kernel, b):
        model = lambda: PARAMS["x"] @ ((kernel + a @ b) / jnp.linalg.norm(kernel + a @ b, axis=0))
        return jlogp.token_logprobs(
            jlogp.defer(model)(), np.ones((B, T), int), vocab_axis="tp", vocab_grad="whole"
        ).sum()

    with pytest.raises(ValueError, match="which arrays are shards"):
        jax.pmap(jax.grad(total), "tp", in_axes=(None, 0, 0))(PARAMS["a"], np.ones((2, D, 3)), np.ones((2, 2, 3)))


def test_the_models_own_roundings_are_kept():
    p = jax.tree.map(lambda x: 3 * x, PARAMS)

    def model(p):
        z = p["x"].astype(jnp.bfloat16) @ p["kernel"].astype(jnp.bfloat16)
        return (30 * jnp.tanh(z / 30) + p["bias"].astype(jnp.bfloat16)).astype(jnp.float32)

    logits, labels = jlogp.defer(model)(p), np.zeros((B, T), int)
    np.testing.assert_array_equal(logits.materialize(), model(p))
    assert_same(jlogp.token_stats(logits, labels), plain_stats(model(p), labels))


def test_a_bf16_biass_gradient_is_rounded_once():
    kernel, bias = PARAMS["kernel"].astype(jnp.bfloat16), PARAMS["bias"].astype(jnp.bfloat16)

    def grads(rows):
        model = jlogp.defer(lambda kernel, bias: jnp.tile(kernel[:, 0], (rows, 1)) @ lax.stop_gradient(kernel) + bias)
        total = lambda bias: jlogp.token_logprobs(model(kernel, bias), np.ones(rows, int), implementation=tiny()).sum()
        return np.float32(jax.jit(jax.grad(total))(bias))

    np.testing.assert_allclose(grads(1024), 1024 * grads(1), rtol=2**-7)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda p: jax.nn.log_softmax(p["x"] @ p["kernel"]), "reduce_(max|sum)"),
        (lambda p: jax.nn.log_softmax(p["x"][0, 0] @ p["kernel"]), "reduce_(max|sum)"),
        (lambda p: jnp.cumsum(p["x"] @ p["kernel"], -1), "cumsum"),
        (lambda p: jnp.sort(p["x"] @ p["kernel"]) + p["x"] @ p["table"].T, "sort"),
        (lambda p: (p["x"] @ p["kernel"])[..., 1:], "slice"),
        (lambda p: jnp.einsum("btd,bdv->btv", p["x"], p["kernel"].reshape(2, D, -1)), "dot_general"),
        (lambda p: p["x"] @ p["kernel"] + lax.map(lambda x: x @ p["a"] @ p["b"], p["x"]), "whole from scan"),
        (
            lambda p: p["x"][0] @ p["kernel"] + lax.ragged_dot(p["x"][0], p["kernel"][None], jnp.array([T]))[::-1],
            "rev is applied",
        ),
        (lambda p: p["x"], "an input"),
        (lambda p: {"logits": p["x"] @ p["kernel"], "hidden": p["x"]}, "\n.*the result's first leaf"),
    ],
)
def test_what_cannot_be_cut_is_named(model, cause):
    with pytest.raises(ValueError, match=f"cannot be computed a few columns at a time.*{cause}"):
        jlogp.defer(model)(PARAMS)


def test_the_rest_of_the_result_is_kept():
    logits, rest = jlogp.defer(lambda p, name: (p["x"] @ p["kernel"], {"name": name, "x": 2 * p["x"]}))(
        PARAMS, name="a"
    )
    assert isinstance(logits, jlogp.LazyLogits) and rest["name"] == "a"
    np.testing.assert_array_equal(rest["x"], 2 * PARAMS["x"])
    with pytest.raises(TypeError, match=r"floating-point logits.*int32"):
        jlogp.defer(lambda: jnp.arange(3))()


def nnx_model(**head):
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self):
            self.calls = nnx.BatchStat(jnp.array(0))
            self.dropout, self.head = nnx.Dropout(0.5, rngs=nnx.Rngs(1)), nnx.Linear(D, V, rngs=nnx.Rngs(0), **head)

        def __call__(self, x):
            self.calls[...] += 1
            return self.head(self.dropout(x))

    return Model()


@pytest.mark.parametrize("how", ["defer", "head_fn"])
def test_an_nnx_module_keeps_its_state_and_draws_a_mask_for_each_token(how):
    ours, theirs, x = nnx_model(), nnx_model(), jnp.ones((B, T, D))
    for _ in range(2):
        logits = jlogp.defer(ours)(x) if how == "defer" else jlogp.lazy_logits(x, head_fn=ours)
        assert_same(logits.materialize(), theirs(x))
    assert ours.calls[...] == 2


def test_a_linen_module():
    linen = pytest.importorskip("flax.linen")
    model = linen.Sequential([linen.LayerNorm(), linen.Dense(V)])
    variables = model.init(jax.random.key(0), PARAMS["x"])
    grad = lambda score, apply: stats_and_gradients(score, lambda v: apply(v, PARAMS["x"]))(variables)
    assert_same(grad(jlogp.token_stats, jlogp.defer(model.apply)), grad(plain_stats, model.apply))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_eager_calls_compile_once_and_keep_no_array(wrap, compilations):
    model = wrap(lambda w, cap: cap * jnp.tanh(jax.nn.relu(PARAMS["x"]) @ w / cap))

    def check(cap):
        w = jnp.asarray(np.float32(RNG.normal(size=(D, V))))
        actual = jlogp.token_logprobs(jlogp.defer(model)(w, cap), np.zeros((B, T), int))
        z = cap * np.tanh(np.maximum(np.asarray(PARAMS["x"]), 0) @ np.asarray(w) / cap)
        np.testing.assert_allclose(actual, z[..., 0] - np.log(np.exp(z).sum(-1)), atol=1e-5)
        return weakref.ref(w)

    check(2.0)
    compilations.clear()
    kernel = check(3.0)
    gc.collect()
    assert (compilations, kernel()) == ([], None)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("name", ["tied", "flattened", "low rank", "int8 after"])
def test_on_a_mesh(name, kind):
    specs = {name: P() for name in PARAMS} | {
        "x": P("dp"),
        "table": P("tp"),
        "kernel": P(None, "tp"),
        "b": P(None, "tp"),
    }
    wanted = stats_and_gradients(plain_stats, HEADS[name])(PARAMS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("dp", "tp"), (kind,) * 2)):
        assert_same(
            stats_and_gradients(jlogp.token_stats, jlogp.defer(HEADS[name]))(jax.device_put(PARAMS, specs)), wanted
        )


def test_the_vocabularys_mesh_axis_is_read_from_the_model():
    def shown(model, *args):
        return jax.eval_shape(jlogp.defer(model), *args).vocab_axes

    with jax.set_mesh(jax.make_mesh((2, 2), ("dp", "tp"), (AxisType.Auto,) * 2)):
        assert shown(lambda p: lax.with_sharding_constraint(p["x"] @ p["kernel"], P("dp", None, "tp")), PARAMS) == (
            "tp",
        )
        assert shown(lambda p: p["x"] @ lax.with_sharding_constraint(p["table"], P("tp")).T, PARAMS) == ("tp",)
        assert jlogp.defer(jnp.matmul)(PARAMS["x"], jax.device_put(PARAMS["kernel"], P(None, "tp"))).vocab_axes == (
            "tp",
        )
        assert shown(HEADS["tied"], PARAMS) == ()
        model = nnx_model(kernel_metadata={"out_sharding": ("dp", "tp")})
        assert shown(type(model).__call__, model, PARAMS["x"]) == ("tp",)


@pytest.mark.parametrize(
    ("rows", "options", "columns"),
    [(2, {}, V // 4), (4, {}, V // 2), (2, {"vocab_size": jlogp.VocabLayout(V, num_shards=2, padded_size=V)}, V // 2)],
    ids=["few tokens", "many tokens", "a layout"],
)
def test_few_tokens_are_gathered_rather_than_a_head_that_fsdp_splits(rows, options, columns):
    call = lambda inputs: inputs[0](inputs[1])
    with jax.set_mesh(jax.make_mesh((2, 2), ("dp", "tp"), (AxisType.Auto,) * 2)):
        inputs = nnx_model(kernel_metadata={"out_sharding": ("dp", "tp")}).head, PARAMS["x"][0, :rows]
        ours = stats_and_gradients(functools.partial(jlogp.token_stats, **options), jlogp.defer(call))
        assert f"f32[{D},{columns}]" in str(ours.trace(inputs).jaxpr)
        assert_same(ours(inputs), stats_and_gradients(plain_stats, call)(inputs))


@pytest.mark.parametrize("stored", ["bfloat16", "float32", "int8"])
def test_scratch_memory_of_a_frozen_head(stored):
    def total(x, table, scale, labels):
        model = lambda x: x @ (table.astype(x.dtype) * scale if stored == "int8" else table.astype(x.dtype)).T
        return jlogp.token_logprobs(jlogp.defer(model)(x), labels).sum()

    types = ((4096, 1024), "bfloat16"), ((151_936, 1024), stored), ((151_936, 1), "bfloat16"), ((4096,), "int32")
    compiled = jax.jit(jax.grad(total)).lower(*(jax.ShapeDtypeStruct(*x) for x in types)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26 + 4 * 4096 * 1024
