import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from lora_helpers import assert_close, call, embed, f64, linear, normal, numpy_init, trained

import jlogp
from jlogp.lora import LoRADense, LoRAEmbed, LoRAHead, apply_lora, load_peft, merge_lora, save_peft, with_adapters

pytestmark = pytest.mark.quick_compile

LAYOUT = jlogp.VocabLayout(250, 3, num_shards=2)
TOKENS = np.array([[0, 249, 250, 252], [128, 127, 251, 5]])
IDS = np.array([[0, 1, -1, 1], [1, 1, 0, 0]])
ADAPTERS = nnx.DiffState(0, nnx.LoRAParam)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("fsdp", "tp"), (kind, kind))


def sent_sizes(compiled):
    sent = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\S*\(", compiled.as_text())
    return [math.prod(map(int, shape.split(","))) for line in sent for shape in re.findall(r"\[([\d,]+)\]", line)]


class Model(nnx.Module):
    """Sharded as in Tunix: the table by `(tp, fsdp)`, and tied to the head."""

    def __init__(self, kind=None):
        def sharded(*spec):
            return {"out_sharding": spec} if kind else {}

        self.axis, self.rows = "tp" if kind == AxisType.Auto else None, P("fsdp") if kind == AxisType.Explicit else None
        table = embed(LAYOUT.padded_size, 8, embedding_metadata=sharded("tp", "fsdp"))
        self.embed = LoRAEmbed(table, [2, 3], vocab_size=LAYOUT, vocab_axis=self.axis)
        options = {"kernel_init": numpy_init, "use_bias": False, "rngs": nnx.Rngs(0)}
        self.up = nnx.LinearGeneral(8, (2, 3), kernel_metadata=sharded("fsdp", "tp", None), **options)
        self.down = nnx.Einsum(
            "btnh,nhd->btd", (2, 3, 8), kernel_init=numpy_init, kernel_metadata=sharded("tp"), rngs=nnx.Rngs(1)
        )
        self.lm_head = LoRAHead(self.embed, [2, 3])
        apply_lora(self, rank=[2, 3])

    def __call__(self, tokens):
        hidden = self.down(self.up(self.embed(tokens)), out_sharding=self.rows)
        return jlogp.token_logprobs(self.lm_head(hidden), tokens, vocab_axis=self.axis)


@nnx.jit
def value_and_grad(model, tokens, ids):
    return nnx.value_and_grad(lambda m: with_adapters(m, ids)(tokens).sum(), argnums=ADAPTERS)(model)


@pytest.fixture(scope="module")
def on_one_device():
    model = trained(Model())
    return jax.tree.leaves(value_and_grad(model, TOKENS, IDS)), call(with_adapters(model, 1), TOKENS)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_model_trains_loads_and_merges_as_on_one_device(kind, on_one_device, tmp_path):
    with jax.set_mesh(make_mesh(kind)):
        model, (tokens, ids) = trained(Model(kind)), jax.device_put((TOKENS, IDS), P("fsdp"))
        assert_close(jax.tree.leaves(value_and_grad(model, tokens, ids)), on_one_device[0], 1e-4)
        save_peft(model, tmp_path, slot=1)
        load_peft(model, tmp_path, slot=0)
        for factor, spec in [
            (model.embed.lora_a, (None, "tp", None)),
            (model.embed.lora_b, (None, None, "fsdp")),
            (model.up.lora_b, (None, None, "tp", None)),
            (model.down.lora_a, (None, "tp", None, None)),
            (model.lm_head.lora_b, (None, None, "tp")),
        ]:
            assert factor.out_sharding == spec and factor[...].sharding.spec == P(*spec)
        merge_lora(model, slot=0)
        assert model.lm_head.kernel[...].sharding.spec == P("fsdp", "tp")
        assert_close(call(model, tokens), on_one_device[1], 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_no_device_gathers_the_table(kind):
    with jax.set_mesh(make_mesh(kind)):
        base = embed(4096, 8, param_dtype=jnp.bfloat16, embedding_metadata={"out_sharding": ("tp", "fsdp")})
        layer = LoRAEmbed(base, 2, vocab_axis="tp" if kind == AxisType.Auto else None)
        sizes = sent_sizes(call.lower(layer, jax.device_put(TOKENS, P("fsdp"))).compile())
    assert sizes and max(sizes) <= TOKENS.size * 8


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("grad_inside", [True, False])
def test_embed_inside_the_users_shard_map(check_vma, grad_inside):
    how = None if check_vma else "whole" if grad_inside else "jax"
    layer = trained(LoRAEmbed(embed(LAYOUT.padded_size, 4), 2, vocab_size=LAYOUT, vocab_axis="tp", vocab_grad=how))
    graphdef, params, rest = nnx.split(layer, nnx.Param, ...)
    specs = jax.tree.map(lambda x: P("tp") if len(x) == LAYOUT.padded_size else P(), params)
    weights = normal(1, *TOKENS.shape, 4)

    def loss(params):
        return (nnx.merge(graphdef, params, rest)(TOKENS) * weights).sum()

    options = {"mesh": jax.make_mesh((2,), ("tp",), (AxisType.Auto,)), "in_specs": (specs,), "check_vma": check_vma}
    if grad_inside:
        run = jax.shard_map(jax.value_and_grad(loss), out_specs=(P(), specs), **options)
    else:
        run = jax.value_and_grad(jax.shard_map(loss, out_specs=P(), **options))
    value, grads = jax.jit(run)(params)
    (table, a, b), rows = f64(layer.base.embedding, layer.lora_a, layer.lora_b), LAYOUT.sharded_to_full[TOKENS]
    assert_close(value, ((table + a @ b)[rows] * weights).sum())
    assert_close(np.asarray(grads["lora_a"][...])[rows], weights @ b.T)
    assert_close(grads["lora_b"][...], np.einsum("btr,btd->rd", a[rows], weights))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_tokens_with_ids_of_their_own_stay_on_their_device(kind):
    x, ids = normal(1, 2, 64, 8), np.arange(128).reshape(2, 64) % 5 - 1
    ids[1, 32:] = 2  # Only the last run overflows its block.
    with jax.set_mesh(make_mesh(kind)):
        layer = trained(LoRADense(linear(8, 6, kernel_metadata={"out_sharding": (None, "tp")}), 2, num_adapters=4))
        inputs, chosen = jax.device_put((x, ids), P("fsdp"))
        compiled = call.lower(layer, inputs, adapter_ids=chosen).compile()
        y = compiled(layer, inputs, adapter_ids=chosen)
    assert y.sharding.spec == P("fsdp", None, "tp") and max(sent_sizes(compiled), default=1) == 1
    kernel, bias, a, b = f64(layer.base.kernel, layer.bias, layer.lora_a, layer.lora_b)
    assert_close(y, x @ kernel + bias + np.einsum("bt,btd,btdr,btrf->btf", ids >= 0, x, a[ids], b[ids]))


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_shards_of_a_layer_drop_the_same_inputs_inside_shard_map(check_vma):
    """The two halves of `b` differ by a factor of 3, so their outputs do too if they use the same mask."""
    layer = trained(LoRADense(linear(8, 4, use_bias=False), 2, dropout=0.5))
    layer.base.kernel[...], layer.lora_b[:, 2:] = jnp.zeros((8, 4)), 3 * layer.lora_b[:, :2]
    specs = jax.tree.map(lambda x: P(None, "tp") if x.shape[-1] == 4 else P(), layer)
    options = {"in_specs": (specs, P("fsdp")), "out_specs": P("fsdp", "tp"), "check_vma": check_vma}
    y = np.asarray(jax.jit(jax.shard_map(call, mesh=make_mesh(AxisType.Auto), **options))(layer, normal(1, 6, 8)))
    assert_close(y[:, 2:], 3 * y[:, :2])


def test_regrouping_traces_where_only_some_axes_are_manual():
    layer = LoRADense(linear(8, 6), 2, num_adapters=4)
    grad = jax.grad(lambda x, ids: layer(x, adapter_ids=ids).sum())
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        run = jax.shard_map(grad, in_specs=P("fsdp"), out_specs=P("fsdp"), axis_names={"fsdp"})
        assert jax.eval_shape(run, normal(1, 2, 128, 8), np.zeros((2, 128), np.int32)).shape == (2, 128, 8)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_adapters_made_under_jit_take_logical_names(kind):
    metadata = {"out_sharding": ("in", "out"), "sharding_rules": (("in", "fsdp"), ("out", "tp"))}
    with jax.set_mesh(make_mesh(kind)):
        layer = jax.jit(lambda: LoRADense(nnx.Linear(8, 6, kernel_metadata=metadata, rngs=nnx.Rngs(0)), 2))()
    assert layer.lora_b.out_sharding == (None, "out")
    assert layer.lora_a[...].sharding.shard_shape((8, 2)) == (4, 2)
    assert layer.lora_b[...].sharding.shard_shape((2, 6)) == (2, 3)


def test_a_weight_placed_without_annotations_or_a_mesh_context():
    base, mesh = embed(256, 8), make_mesh(AxisType.Auto)
    expected = np.asarray(base.embedding[...])[TOKENS]
    base.embedding.set_value(jax.device_put(base.embedding[...], jax.NamedSharding(mesh, P("tp"))))
    layer = LoRAEmbed(base, 2, vocab_axis="tp")
    assert layer.lora_a[...].sharding.spec == P("tp", None)
    np.testing.assert_array_equal(call(layer, TOKENS), expected)
    np.testing.assert_array_equal(layer(TOKENS), expected)
