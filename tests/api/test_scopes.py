"""A profile can tell which public function, or which layer of a deferred model, an operation belongs to."""

import inspect
import re

import jax
import jax.numpy as jnp

import jlogp
from jlogp import constrained, reference, rl

# `defer` computes only the model's own layers, which keep their own names.
FUNCTIONS = {
    f"{package.__name__}.{name}"
    for package in (jlogp, constrained, reference, rl)
    for name in package.__all__
    if inspect.isfunction(getattr(package, name)) and name != "defer"
}


def operation_names(fn, *args):
    return set(re.findall(r'loc\("(jit\(\w+\)/.*?)"', jax.jit(fn).lower(*args).as_text(debug_info=True)))


def test_every_public_function_names_its_operations():
    trie = constrained.TokenTrie.from_sequences([[1], [2]], eos_id=0)

    def program(key, z, ids):
        x, row, step = z[..., 0], ids[:, 0], lambda state, tokens, valid: (state, state)
        stack = jlogp.LoRAWeights(jnp.ones((3, 4, 1)), jnp.ones((3, 1, 4)), adapter_ids=row)
        return (
            jlogp.lazy_logits(z, kernel=jnp.eye(4), lora=stack).materialize(),
            [f(z, ids) for f in (jlogp.token_logprobs, jlogp.token_stats)],
            [f(z, ids) for f in (reference.naive_logprobs, reference.categorical_logprobs)],
            [f(z, z) for f in (jlogp.kl_divergence, jlogp.js_divergence)],
            [f(ids) for f in (jlogp.next_token_labels, jlogp.reset_position_ids, jlogp.segment_ids_from_positions)],
            [f(x) for f in (jlogp.token_entropy, rl.group_advantages, rl.high_entropy_mask)],
            [f(x) for f in (rl.loss_weights, rl.masked_mean, rl.reduce_loss)],
            [f(x, x) for f in (rl.approx_kl, rl.importance_weights)],
            (rl.clipped_policy_loss(x, x, x), rl.dpo_loss(x, x, x, x), jlogp.sum_per_segment(x, ids, 2)),
            (jlogp.gather_logprobs(x, ids), jlogp.top_logprobs(z, 1), jlogp.sample_tokens(key, z)),
            jlogp.token_loss(lambda stats: stats.logprobs, z, ids),
            constrained.generate(key, step, x, x, trie, width=1),
            constrained.score_options(step, x, x, trie),
        )

    names = operation_names(program, jax.random.key(0), jnp.zeros((2, 3, 4)), jnp.ones((2, 3), int))
    assert {name.split("/")[1] for name in names} >= FUNCTIONS | {"jlogp.LazyLogits.materialize"}


def test_a_deferred_model_keeps_its_own_scopes_and_a_gradient_keeps_ours():
    def model(table):
        with jax.named_scope("block_7"):
            hidden = jnp.sin(table[:2])
        return hidden @ table.T

    def loss(table):
        with jax.named_scope("policy"):
            logits = jlogp.defer(model)(table)
        return jlogp.token_logprobs(logits, jnp.arange(2)).sum()

    assert "jit(loss)/policy/block_7/sin" in operation_names(loss, jnp.ones((5, 4)))
    backward = operation_names(jax.grad(loss), jnp.ones((5, 4)))
    assert any("transpose(jvp(jlogp.token_logprobs))" in name for name in backward)
