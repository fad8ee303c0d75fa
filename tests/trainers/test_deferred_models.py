"""`defer` on other people's models, against each model's own logits."""

import functools

import adapters
import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from tunix.rl import common

import jlogp
from examples import tunix_grpo
from jlogp._logits.heads import parts
from tests.oracle import plain_stats
from tests.tiles import tiny

MIB = 2**20
CHANGES = {
    "plain": lambda model: model,
    "qwix lora": functools.partial(models.with_qwix_lora, modules=f".*down_proj|{models.HEAD}"),
    "int8": models.quantised,
    "nf4": functools.partial(models.quantised, qtype="nf4"),
    "qwix lora on nf4": functools.partial(models.with_qwix_lora, modules="lm_head", qtype="nf4"),
    "jlogp lora": adapters.adapt_everything,
}
# Tunix can quantise no head but untied Llama3's. In the other two quantised cases, only the layers are.
CASES = [(*kind, change) for kind in models.KINDS for change in ("plain", "qwix lora")]
CASES += [("llama3", False, change) for change in ("int8", "nf4", "qwix lora on nf4")]
CASES += [
    ("qwen3", True, "nf4"),
    ("gemma", True, "int8"),
    ("qwen3", False, "jlogp lora"),
    ("gemma", True, "jlogp lora"),
]


@pytest.fixture(autouse=True, scope="module")
def compile_quickly():
    """Unoptimised machine code compiles faster, and needs as much scratch memory."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def assert_same_step(model, logits_of, tokens):
    """Compares the statistics of each next token, and their gradients in every floating-point weight."""
    weights, rest = eqx.partition(model, eqx.is_inexact_array)

    def step(score, wrap):
        def total(weights):
            stats = score(logits_of(wrap(eqx.combine(weights, rest)))[:, :-1], tokens[:, 1:])
            return sum((i + 1) * jnp.sin(x).mean() for i, x in enumerate(stats)), stats

        return jax.jit(jax.grad(total, has_aux=True))(weights)

    ours = step(functools.partial(jlogp.token_stats, implementation=tiny(4, 40)), jlogp.defer)
    # qwix finds a tied head's adapter only while `jit` traces the model. Eagerly or under `grad`, it leaves it out.
    assert_close(ours, step(plain_stats, lambda model: functools.partial(jax.jit(type(model).__call__), model)))


def assert_close(actual, wanted):
    for (path, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=2e-5, equal_nan=False, err_msg=str(path))


@pytest.mark.parametrize(("family", "tied", "change"), CASES)
def test_values_and_gradients(family, tied, change):
    model, arguments = CHANGES[change](models.build(family, tied=tied)), models.inputs()
    model = adapters.trained(model) if change == "jlogp lora" else model
    assert_same_step(model, lambda model: model(*arguments)[0], arguments[0])


def large(family, tied, change, **options):
    """Shapes alone, of a model with a vocabulary of 32,768 and a width of 256."""
    model = models.build(family, tied=tied, vocab_size=2**15, width=256, abstract=True, **options)
    return jax.eval_shape(CHANGES[change], model)


def assert_head_is_not_copied(model, *arguments, is_adapted=False):
    """One part of the lazy logits is as large as the head, and it is the very array that the model stores."""

    def check(model):
        logits, _ = jlogp.defer(model)(*arguments)
        (matrix,) = [x for x, _ in parts(logits.head) if x.size >= 2**15 * 256 // 2]
        assert any(matrix is weight for weight in jax.tree.leaves(model))
        assert any(x.shape == (2, 2**15) for x, _ in parts(logits.head)) == is_adapted  # The adapter's second factor.

    jax.eval_shape(check, model)


@pytest.mark.parametrize(("family", "tied", "change"), CASES)
def test_neither_the_logits_nor_a_copy_of_the_head_is_held(family, tied, change):
    model, arguments = large(family, tied, change), models.inputs(32, 64)
    assert_head_is_not_copied(model, *arguments, is_adapted="lora" in change)
    graphdef, trained, rest = nnx.split(model, nnx.Any(nnx.LoRAParam, nnx.PathContains("final_norm")), ...)

    def total(trained, rest, *arguments):
        logits, _ = jlogp.defer(nnx.merge(graphdef, trained, rest))(*arguments)
        return jlogp.token_logprobs(logits[:, :-1], arguments[0][:, 1:]).sum()

    compiled = jax.jit(jax.grad(total)).lower(trained, rest, *arguments).compile()
    # The logits would take 256 MiB, and an f32 copy of the head 32. Training an adapter takes more tiles.
    assert compiled.memory_analysis().temp_size_in_bytes < (96 if "lora" in change else 32) * MIB


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_that_is_stored_in_f32_and_used_in_bf16_is_not_copied(tied):
    model = large("qwen3", tied, "plain", dtype=jnp.bfloat16)
    assert_head_is_not_copied(jax.tree.map(lambda x: x.update(dtype=jnp.float32), model), *models.inputs())


@pytest.mark.parametrize(("family", "tied"), [("qwen3", False), ("gemma", True)])
def test_a_bf16_model_keeps_its_rounding(family, tied):
    model, arguments = models.build(family, tied=tied, dtype=jnp.bfloat16), models.inputs()
    hidden = jax.jit(lambda model: model(*arguments, skip_lm_head=True)[0])(model)
    ours = jlogp.token_stats(jlogp.defer(model.compute_final_logits)(hidden), arguments[0])
    # The model's own head runs eagerly, since a compiler may skip a rounding that the next operation widens again.
    assert_close(ours, jax.jit(plain_stats)(model.compute_final_logits(hidden), arguments[0]))


class EquinoxModel(eqx.Module):
    """Written for one token, and mapped over the sequence and the batch."""

    embedding: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, vocab_size, width):
        keys = jax.random.split(jax.random.key(0))
        self.embedding, self.norm = eqx.nn.Embedding(vocab_size, width, key=keys[0]), eqx.nn.LayerNorm(width)
        self.head = eqx.nn.Linear(width, vocab_size, key=keys[1])

    def __call__(self, tokens):
        return jax.vmap(jax.vmap(lambda token: self.head(self.norm(self.embedding(token)))))(tokens), None


def test_an_equinox_model():
    tokens = models.inputs()[0]
    assert_same_step(EquinoxModel(96, 32), lambda model: model(tokens)[0], tokens)
    assert_head_is_not_copied(eqx.filter_eval_shape(EquinoxModel, 2**15, 256), tokens)


@pytest.mark.parametrize(("tied", "change", "length"), [(True, "plain", 6), (False, "qwix lora", 12)])
def test_on_the_mesh(tied, change, length):
    """With 10 tokens both axes split the vocabulary, and with 22 only `tp` does."""
    mesh, arguments = models.make_mesh(), models.inputs(length=length)
    model = CHANGES[change](models.build("qwen3", tied=tied, mesh=mesh))
    with jax.set_mesh(mesh):
        assert_same_step(model, lambda model: model(*arguments)[0], arguments[0])


@pytest.mark.parametrize(("family", "tied", "change"), CASES)
def test_the_vocabularys_mesh_axis_is_read_from_the_model(family, tied, change):
    with jax.set_mesh(models.make_mesh()):
        logits, _ = jax.eval_shape(lambda model: jlogp.defer(model)(*models.inputs()), large(family, tied, change))
    assert logits.vocab_axes == ("tp",)


@pytest.mark.parametrize(("is_trained", "most"), [(False, 523), (True, 846)])
def test_a_steps_scratch_on_the_mesh_is_below_tunixs(is_trained, most):
    mesh = models.make_mesh()
    model = models.build("qwen3", vocab_size=151_936, width=1024, dtype=jnp.bfloat16, mesh=mesh, abstract=True)
    graphdef, table, body = nnx.split(model, nnx.PathContains("embedder"), ...)
    tokens = [jax.ShapeDtypeStruct((8, n), jnp.int32, sharding=NamedSharding(mesh, P("fsdp"))) for n in (1, 1023)]

    def scratch(logps):
        def total(body, table, *tokens):  # A chunk of one position is the size at which Tunix needs least.
            return logps(graphdef, nnx.merge_state(body, table), *tokens, 0, 2, stop_gradient=False, chunk_size=1).sum()

        with jax.set_mesh(mesh):
            step = jax.jit(jax.value_and_grad(total, (0, 1) if is_trained else 0)).lower(body, table, *tokens)
        return step.compile().memory_analysis().temp_size_in_bytes / MIB

    ours, theirs = scratch(tunix_grpo.per_token_logps), scratch(common.compute_per_token_logps)
    assert ours < min(most, theirs)


def test_the_grpo_example_matches_the_unswapped_run(monkeypatch):
    wanted, rewards = tunix_grpo.train(steps=4)
    monkeypatch.setattr(common, "compute_per_token_logps", tunix_grpo.per_token_logps)
    monkeypatch.setattr(common, "selective_log_softmax", None)  # So nothing can fall back on Tunix's formula.
    actual, our_rewards = tunix_grpo.train(steps=4)
    assert our_rewards == rewards and rewards[-1] > rewards[0]
    assert_close(actual, wanted)
