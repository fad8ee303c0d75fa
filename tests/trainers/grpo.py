"""A few steps of Tunix's own GRPO learner, offline, on a model from `models.py`."""

import models
import numpy as np
import optax
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout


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


def share_of_even_tokens(prompts, completions, **_):
    return [float(np.mean([token % 2 == 0 for token in Tokenizer().encode(text)] or [0])) for text in completions]


def make_learner(actor, reference, *, steps=3, mesh=None, learning_rate=0.03, **algorithm):
    """Tunix trains the actor's `LoRAParam`s if it has any, and else all of it. `algorithm` goes to `GRPOConfig`.

    Build both models on `mesh`, which defaults to `models.make_mesh(1, 1)`. Tunix trains a copy of any other actor.
    """
    roles = rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh or models.make_mesh(1, 1)),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(learning_rate), max_steps=steps, eval_every_n_steps=steps + 1
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=8, max_prompt_length=4, kv_cache_size=16, temperature=0.9
        ),
    )
    engine = rl_cluster.RLEngine(actor=actor, reference=reference, tokenizer=Tokenizer(), cluster_config=config)
    algorithm = grpo_learner.GRPOConfig(**{"num_generations": 8} | algorithm)
    return grpo_learner.GRPOLearner(engine, algorithm, share_of_even_tokens)


def train(learner):
    """Runs every step. Returns the trained actor, and the mean reward of each step's completions."""
    engine, rewards = learner.rl_engine, []

    def record(**arguments):
        rewards.append(np.mean(arguments["rewards"]))
        return {}

    learner.metric_fns = [record]
    steps = engine.cluster_config.training_config.max_steps
    learner.train([{"prompts": np.array(["5 6 7", "8 9"])} for _ in range(steps)])
    return engine.actor_trainer.model, rewards
