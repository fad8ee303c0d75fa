"""jlogp's adapters in Tunix's models: under its GRPO learner, over qwix's quantised weights, and on its mesh."""

import adapters
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from tunix.rl import utils as rl_utils

import jlogp
from examples import tunix_grpo
from jlogp import lora

ARGUMENTS = models.inputs()


def assert_close(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-4), actual, expected)


@jax.jit
def logits_and_gradients(model):
    graphdef, factors, rest = nnx.split(model, nnx.LoRAParam, ...)

    def loss(factors):
        logits = nnx.merge(graphdef, factors, rest)(*ARGUMENTS)[0]
        return jax.nn.log_softmax(logits)[..., 0].mean(), logits

    gradients, logits = jax.grad(loss, has_aux=True)(factors)
    return logits, jax.tree.leaves(gradients)


@pytest.mark.parametrize(("family", "tied"), models.KINDS)
def test_an_adapted_actor_shares_its_backbone_with_the_reference(family, tied):
    reference = models.build(family, tied=tied)
    assert rl_utils.is_sharing_backbone(reference, adapters.adapt_everything(nnx.clone(reference), dropout=0.1))


def test_so_does_one_loaded_from_a_file_that_names_a_dropout_rate():
    reference = adapters.base("gemma_kv")
    lora.load_peft(actor := nnx.clone(reference), adapters.FIXTURES / "gemma_kv/peft", rename=lora.TUNIX_NAMES)
    actor.train()
    assert rl_utils.is_sharing_backbone(reference, actor)


@pytest.mark.parametrize(("family", "tied", "dropout"), [("qwen3", True, 0.0), ("llama3", False, 0.1)])
def test_the_grpo_learner_trains_the_adapters_and_nothing_else(family, tied, dropout):
    """With `top_k`, Tunix's sampler passes the logits to `lax.top_k`, which takes only an array."""
    mesh = models.make_mesh(1, 1)
    reference = models.build(family, tied=tied, mesh=mesh)
    before = jax.tree.map(np.array, jax.tree.leaves(reference))
    actor = adapters.adapt_everything(nnx.clone(reference), dropout=dropout, lazy_head=False)
    actor, rewards = tunix_grpo.run_grpo(actor, reference, mesh, optax.adam(0.03), steps=14, top_k=50)
    assert rewards[-1] > rewards[0] + 0.15
    assert all(np.asarray(factor).any() for factor in jax.tree.leaves(nnx.state(actor, nnx.LoRAParam)))
    frozen = jax.tree.leaves(nnx.state(actor, nnx.Not(nnx.LoRAParam)))
    jax.tree.map(np.testing.assert_array_equal, frozen, before)


def dequantised(quantised, model):
    """A copy of the plain `model` with the values that the quantised one's weights stand for."""
    plain = nnx.clone(model)
    for (_, theirs), (_, ours) in zip(nnx.iter_modules(quantised), nnx.iter_modules(plain), strict=True):
        for name, box in vars(theirs).items():
            if hasattr(box, "how"):
                getattr(ours, name).set_value(qwix.dequantize(box.value.array))
    return plain


@pytest.mark.parametrize(
    ("family", "tied", "qtype"),
    [("llama3", False, "int8"), ("llama3", False, "nf4"), ("gemma", True, "int8"), ("qwen3", True, "nf4")],
)
def test_qlora_is_lora_on_the_dequantised_weights(family, tied, qtype):
    model = models.build(family, tied=tied)
    quantised = models.quantised(model, qtype)
    plain, stored = dequantised(quantised, model), jax.tree.leaves(quantised)
    assert lora.find_lora_targets(quantised) == lora.find_lora_targets(jax.tree.map(lambda x: x, model))
    for each in (quantised, plain):
        adapters.trained(adapters.adapt_everything(each))
    kept = jax.tree.leaves(nnx.state(quantised, nnx.Not(nnx.LoRAParam)))
    assert sorted(map(id, kept)) == sorted(map(id, stored))
    assert_close(logits_and_gradients(quantised), logits_and_gradients(plain))
    with pytest.raises(TypeError, match="quantised to"):
        lora.merge_lora(quantised)


@pytest.mark.parametrize("adapt_first", [False, True])
def test_qwix_leaves_the_adapters_own_products_alone(adapt_first):
    """The rule matches every module, and rounds activations too. What the adapter adds must still be exact."""

    class Model(nnx.Module):
        def __init__(self):
            self.up = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.up(x)

    model, x = Model(), np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    provider = qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int4", act_qtype="int4")])
    base = qwix.quantize_model(model, provider, x)
    model = model if adapt_first else nnx.clone(base)
    lora.apply_lora(model, rank=8, num_adapters=2)
    model = lora.with_adapters(adapters.trained(model), [1, 0])
    model = qwix.quantize_model(model, provider, x) if adapt_first else model
    a, b = (np.asarray(factor[...], np.float64)[[1, 0]] for factor in (model.up.lora_a, model.up.lora_b))
    assert_close(model(x) - base(x), x @ a @ b)


def test_experts_are_reported():
    model = models.build("qwen3", num_experts=2, num_experts_per_tok=1)
    with pytest.warns(UserWarning, match=r"mlp\.down_proj, layers\.0\.mlp\.gate_proj, layers\.0\.mlp\.up_proj"):
        lora.apply_lora(model, rank=2)


def test_on_tunixs_mesh_with_a_quantised_base():
    one, many = (models.quantised(models.build("gemma", mesh=mesh)) for mesh in (None, models.make_mesh()))
    for model in (one, many):
        adapters.trained(adapters.adapt_everything(model))
    assert many.layers[0].mlp.up_proj.lora_b.out_sharding == jax.P(None, "tp")
    assert many.embedder.lora_a[...].sharding.spec == jax.P("tp", None)
    assert_close(logits_and_gradients(many), logits_and_gradients(one))


def test_a_scaled_embedding_in_bfloat16_makes_no_second_table():
    model = models.build("gemma", vocab_size=50_000, width=64, dtype=jnp.bfloat16)
    encode, tokens = jax.jit(lambda embedder, tokens: embedder.encode(tokens)), ARGUMENTS[0]
    before = encode.lower(model.embedder, tokens).compile()
    rows = before(model.embedder, tokens)
    lora.apply_lora(model, "embedder", rank=2)
    after = encode.lower(model.embedder, tokens).compile()
    np.testing.assert_array_equal(after(model.embedder, tokens), rows, strict=True)
    assert after.memory_analysis().temp_size_in_bytes < before.memory_analysis().temp_size_in_bytes + 50_000


@pytest.mark.parametrize(
    ("family", "tied", "ids"), [("gemma", True, None), ("llama3", False, 0), ("qwen3", True, [2, 0])], ids=str
)
def test_defer_fuses_an_adapted_head(family, tied, ids):
    model, tokens = models.build(family, tied=tied), ARGUMENTS[0]
    model = models.quantised(model) if family == "llama3" else model
    lora.apply_lora(model, "lm_head", rank=2, num_adapters=3 if np.ndim(ids) else None)
    adapters.trained(model)

    def summed(model, is_deferred):
        model = model if ids is None else lora.with_adapters(model, ids)
        if is_deferred:
            return jlogp.token_logprobs(jlogp.defer(model)(*ARGUMENTS)[0], tokens).sum()
        return jnp.take_along_axis(jax.nn.log_softmax(model(*ARGUMENTS)[0]), tokens[..., None], -1).sum()

    run = nnx.jit(nnx.value_and_grad(summed, argnums=nnx.DiffState(0, nnx.LoRAParam)), static_argnums=1)
    assert_close(jax.tree.leaves(run(model, True)), jax.tree.leaves(run(model, False)))
