"""The recipes for Tunix and SkyRL, taken from the migration page and compared with what they replace."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from flax import nnx
from tunix.rl import common

import jlogp
from examples import tunix_grpo

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text("utf-8")
QUICK = {"xla_backend_optimization_level": 0}


def assert_close(actual, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, equal_nan=False), actual, wanted)


def run_section(title, fence, **names):
    """Runs the section's blocks that have this fence, and returns what they define."""
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    for block in re.findall(rf"^```{fence}\n(.*?)^```$", section, re.MULTILINE | re.DOTALL):
        exec(block, names)
    return names


@pytest.mark.parametrize(("family", "tied"), [("qwen3", False), ("llama3", False), ("gemma", True)])
def test_the_recipes_for_tunix(family, tied, monkeypatch):
    original = common.compute_per_token_logps
    monkeypatch.setattr(common, "compute_per_token_logps", original)  # So that the page's swap is undone afterwards.
    page, model = run_section("Tunix", "py"), models.with_qwix_lora(models.build(family, tied=tied), models.HEAD)
    assert common.compute_per_token_logps is page["per_token_logps"]
    prompts, completions = jnp.array([[0, 5, 6], [7, 8, 9]]), jnp.array([[11, 2, 0], [95, 12, 13]])
    tokens, positions, attention_mask, _ = common.process_ids(prompts, completions, 0, 2)
    mask = (tokens != 0) & (jnp.arange(6) >= 3)

    def run(model):
        arguments = *nnx.split(model), prompts, completions, 0, 2
        options = {"return_entropy": True, "temperature": 0.7}
        own_loss = page["completion_logprobs"](model, tokens, positions, attention_mask, mask)[:, 2:]
        ours = page["per_token_logps"](*arguments, **options), own_loss
        return ours, (original(*arguments, **options), original(*arguments) * mask[:, 3:])

    assert_close(*jax.jit(run, compiler_options=QUICK)(model))


def test_the_pages_swap_is_the_examples_and_refuses_packed_rows():
    assert inspect.getsource(tunix_grpo.per_token_logps) in PAGE
    tokens = models.inputs()[0]
    with pytest.raises(NotImplementedError, match="segment_ids"):
        tunix_grpo.per_token_logps(None, None, tokens, tokens, 0, 2, segment_ids=tokens)


def test_tunix_wraps_a_label_of_minus_one_round():
    logits, labels = jnp.array([[0.0, 1.0, 3.0]] * 2), jnp.array([-1, 2])
    wrapped, last = common.selective_log_softmax(logits, labels)
    assert_close((wrapped, jlogp.token_logprobs(logits, labels)), (last, jnp.array([0, last])))


class StackedHead(nnx.Module):
    """A head like SkyRL's, with its attributes' names: three adapters, applied to tokens that are sorted by adapter."""

    def __init__(self, width, vocab_size):
        rng = np.random.default_rng(0)
        shapes = (width, vocab_size), (3, width, 2), (3, 2, vocab_size)
        self.kernel, self.lora_A, self.lora_B = (nnx.Param(jnp.float32(rng.normal(size=x) / 2)) for x in shapes)
        self.lora_scaling = nnx.Variable(jnp.array([0.5, 1.0, 2.0]))

    def __call__(self, hidden, adapter_indices):
        ids, rows = adapter_indices.repeat(hidden.shape[1]), jax.lax.collapse(hidden, 0, 2)
        order, counts = jnp.argsort(ids), jnp.bincount(ids, length=3)
        update = jax.lax.ragged_dot(jax.lax.ragged_dot(rows[order], self.lora_A[...], counts), self.lora_B[...], counts)
        logits = rows @ self.kernel[...] + update[jnp.argsort(order)] * self.lora_scaling[...][ids, None]
        return logits.reshape(*hidden.shape[:2], -1)


def test_the_recipe_for_skyrl():
    recipe, rng = run_section("SkyRL", "python", jlogp=jlogp)["compute_logprobs"], np.random.default_rng(1)
    head, hidden = StackedHead(8, 50), jnp.float32(rng.normal(size=(4, 5, 8)))
    targets, ids = rng.integers(50, size=(4, 5)), jnp.array([2, 0, 2, 1])

    def step(logprobs):
        def total(head, hidden):
            return jnp.sin(values := logprobs(head, hidden, targets, ids)).sum(), values

        return jax.jit(jax.grad(total, (0, 1), has_aux=True), compiler_options=QUICK)(head, hidden)

    assert_close(step(recipe), step(lambda head, x, targets, ids: common.selective_log_softmax(head(x, ids), targets)))
    with pytest.raises(ValueError, match="cannot be computed a few columns at a time"):
        jlogp.defer(head)(hidden, ids)
