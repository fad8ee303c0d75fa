"""Tunix's own GRPO learner, with its log-probs computed by jlogp. It downloads no model.

    pip install ".[trainers]"
    python examples/tunix_grpo.py

A small random Qwen3 learns to prefer even tokens. To use jlogp in a run of your own, take `per_token_logps` and the
first line of `main`.
"""

import functools

import jax
import numpy as np
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common, rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

import jlogp


@functools.partial(jax.jit, static_argnames=["pad_id", "eos_id", "stop_gradient", "return_entropy", "temperature"])
def per_token_logps(
    graphdef, state, prompt_tokens, completion_tokens, pad_id, eos_id, *,
    stop_gradient=True, return_entropy=False, temperature=1.0, token_mask=None, chunk_size=0, **others,
):  # fmt: skip
    """Stands in for Tunix's `compute_per_token_logps`, for rows of text that are not packed."""
    if given := [name for name, value in others.items() if value is not None]:
        raise NotImplementedError(f"per_token_logps does not handle {given}")
    model = nnx.merge(graphdef, state)
    tokens, positions, mask, real = common.process_ids(
        prompt_tokens, completion_tokens, pad_id, eos_id, token_mask=token_mask
    )
    segments = {"segment_ids": real} if common.model_call_contains(model, "segment_ids") else {}
    logits, _ = jlogp.defer(model)(tokens, positions=positions, cache=None, attention_mask=mask, **segments)
    logits = logits[:, -completion_tokens.shape[1] - 1 : -1]
    stats = jlogp.token_stats(logits, completion_tokens, temperature=temperature or 1.0)
    result = (stats.logprobs, stats.entropy) if return_entropy else stats.logprobs
    return jax.lax.stop_gradient(result) if stop_gradient else result


class Tokenizer:
    """A text is its token ids, with spaces between them."""

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return 0

    def bos_id(self):
        return 1

    def eos_id(self):
        return 2


def run_grpo(
    actor: nnx.Module,
    reference: nnx.Module,
    mesh: jax.sharding.Mesh,
    optimizer: optax.GradientTransformation,
    steps: int,
    **sampling,
) -> tuple[nnx.Module, list[float]]:
    """An ordinary Tunix run, which trains the actor's `LoRAParam`s if it has any, and otherwise all of it.

    `sampling` goes to Tunix's `RolloutConfig`. Returns the trained actor, and each step's mean reward.
    """
    roles = rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT
    cluster = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optimizer, max_steps=steps, eval_every_n_steps=steps + 1
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=8, max_prompt_length=4, kv_cache_size=16, temperature=0.9, **sampling
        ),
    )
    rewards = []

    def share_of_even_tokens(prompts, completions, **_):
        shares = [np.mean([token % 2 == 0 for token in Tokenizer().encode(text)] or [0]) for text in completions]
        rewards.append(float(np.mean(shares)))
        return [float(share) for share in shares]

    engine = rl_cluster.RLEngine(actor=actor, reference=reference, tokenizer=Tokenizer(), cluster_config=cluster)
    learner = grpo_learner.GRPOLearner(engine, grpo_learner.GRPOConfig(num_generations=16), share_of_even_tokens)
    learner.train([{"prompts": np.array(["5 6 7", "8 9"])} for _ in range(steps)])
    return engine.actor_trainer.model, rewards


def train(steps: int = 8) -> tuple[nnx.Module, list[float]]:
    """Trains a small random Qwen3."""
    sizes = {"num_layers": 1, "vocab_size": 96, "embed_dim": 32, "hidden_dim": 64, "head_dim": 8}
    config = qwen3.ModelConfig(**sizes, num_heads=4, num_kv_heads=2, rope_theta=10_000, norm_eps=1e-6)
    mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        build = jax.jit(lambda: qwen3.Qwen3(config, rngs=nnx.Rngs(0)))
        actor, reference = build(), build()
    return run_grpo(actor, reference, mesh, optax.sgd(1.0), steps)


def main() -> None:
    common.compute_per_token_logps = per_token_logps
    for step, reward in enumerate(train()[1]):
        print(f"step {step}: reward {reward:.3f}")


if __name__ == "__main__":
    main()
