import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from lora_helpers import assert_close, normal

from jlogp.lora.linen import LoRADense, LoRAEmbed, LoRAHead

X, TOKENS, IDS = normal(1, 2, 3, 4), np.array([[0, 5, 2], [3, 3, 1]]), np.array([1, -1])
KEY = jax.random.key(0)


def noisy_parameters(module, *inputs):
    shapes = jax.eval_shape(module.init, KEY, *inputs)["params"]
    return jax.tree.map(lambda x: normal(x.shape, *x.shape), shapes)


@pytest.mark.parametrize(
    ("base", "equation"),
    [
        (nn.Dense(6), "td,dr,rf->tf"),
        (nn.DenseGeneral((2, 5), axis=(-2, -1)), "td,tdr,rnh->nh"),
        (nn.Einsum((2, 4, 5), "btd,ndh->bnth"), "td,dr,rnh->nth"),
    ],
)
def test_dense(base, equation):
    layer = LoRADense(base, (2, 2), alpha=(1, 6))
    params = noisy_parameters(layer, X)
    expected = np.array(jax.jit(base.apply)({"params": params["base"]}, X))
    expected[0] += 3 * np.einsum(equation, X[0], params["lora_a"][1], params["lora_b"][1])
    assert_close(jax.jit(layer.apply)({"params": params}, X, adapter_ids=IDS), expected, 1e-4)


def test_a_new_layer_is_its_base_and_is_partitioned_like_it():
    base = nn.Dense(6, kernel_init=nn.with_logical_partitioning(nn.initializers.normal(), ("in", "out")))
    y, variables = jax.jit(LoRADense(base, 2, dropout=0.5).init_with_output)(KEY, X)
    params, specs = nn.unbox(variables)["params"], nn.get_partition_spec(variables)["params"]
    assert (specs["lora_a"], specs["lora_b"]) == (P("in", None), P(None, "out")) and params["lora_a"].all()
    assert_close(y, X @ params["base"]["kernel"])


def test_dropout_stops_when_deterministic():
    layer = LoRADense(nn.Dense(6), 2, dropout=0.5)
    params = noisy_parameters(layer, X)
    exact = X @ (params["base"]["kernel"] + params["lora_a"] @ params["lora_b"]) + params["base"]["bias"]
    apply = jax.jit(layer.apply, static_argnames="deterministic")
    assert_close(apply({"params": params}, X, deterministic=True), exact)
    assert not np.allclose(apply({"params": params}, X, rngs={"dropout": KEY}), exact, atol=0.1)


@pytest.mark.parametrize("vocab_size", [None, 6])
def test_embed_with_a_tied_head(vocab_size):
    """A head over the `LoRAEmbed` leaves out its padding too."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(8, 4, name="table")
            embed = LoRAEmbed(table, 2, vocab_size=vocab_size, name="embed")
            return LoRAHead(embed if vocab_size else table, 3, name="head")(embed(tokens)).materialize()

    params = noisy_parameters(Model(), TOKENS)
    table, first, last = params["table"]["embedding"], params["embed"], params["head"]
    expected = (table + first["lora_a"] @ first["lora_b"])[TOKENS] @ (table.T + last["lora_a"] @ last["lora_b"])
    assert_close(jax.jit(Model().apply)({"params": params}, TOKENS), expected[..., :vocab_size], 1e-4)


def test_a_head_follows_its_bases_own_product():
    head = LoRAHead(nn.Dense(6, dot_general=lambda x, w, *args, **_: jax.lax.dot_general(x, w.round(), *args)), 2)
    params = noisy_parameters(head, X)
    z = X @ (params["base"]["kernel"].round() + params["lora_a"] @ params["lora_b"]) + params["base"]["bias"]
    assert_close(jax.jit(head.apply)({"params": params}, X).materialize(), z)


def test_dense_head():
    head = LoRAHead(nn.Dense(6), 2, softcap=3.0)
    params = noisy_parameters(head, X)
    z = X @ (params["base"]["kernel"] + params["lora_a"] @ params["lora_b"]) + params["base"]["bias"]
    assert_close(jax.jit(head.apply)({"params": params}, X).materialize(), 3 * np.tanh(z / 3))
    with pytest.raises(TypeError, match="not LayerNorm"):
        LoRAHead(nn.LayerNorm(), 2).init(KEY, X)
