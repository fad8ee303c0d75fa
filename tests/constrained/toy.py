"""A toy model whose logits depend on its whole history, in JAX and again in float64 NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from scipy.special import log_softmax

import jlogp

EOS = 0
STATES = 101

option_lists = st.lists(st.lists(st.integers(1, 3), max_size=9), min_size=1, max_size=12)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Toy:
    """The state is a hash of every token read, so one that is lost, repeated or out of order changes the logits."""

    hidden: jax.Array  # [STATES, D]
    head: jax.Array  # [V, D]
    lazy: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def make(cls, vocabulary=12, lazy=False, seed=0):
        rng = np.random.default_rng(seed)
        return cls(*(jnp.asarray(rng.normal(size=(n, 4)) * 0.7, jnp.float32) for n in (STATES, vocabulary)), lazy)

    def logits(self, state):
        hidden = self.hidden[state]
        return jlogp.lazy_logits(hidden, embedding=self.head) if self.lazy else hidden @ self.head.T

    def step(self, state, tokens, valid):
        for place in range(tokens.shape[1]):
            state = jnp.where(valid[:, place], (state * 7 + tokens[:, place] + 1) % STATES, state)
        return self.logits(state), state

    def extend(self, state, tokens, valid):
        states = [state := self.step(state, tokens[:, [i]], valid[:, [i]])[1] for i in range(tokens.shape[1])]
        return self.logits(jnp.stack(states, axis=1)), state

    def start(self, batch):
        """`step_fn`, `state` and `logits`, for a different prompt in each row."""
        state = jnp.arange(batch, dtype=jnp.int32) % STATES
        return self.step, state, self.logits(state)

    def exact_logits(self, state, tokens):
        for token in tokens:
            state = (state * 7 + token + 1) % STATES
        return np.asarray(self.head, np.float64) @ np.asarray(self.hidden, np.float64)[state]

    def exact_score(self, state, option):
        tokens = [*option, EOS]
        return sum(log_softmax(self.exact_logits(state, tokens[:i]))[token] for i, token in enumerate(tokens))

    def exact_choice(self, state, options, prefix, temperature=1.0):
        """The log-prob of each token that may follow `prefix`, among those."""
        allowed = sorted({[*option, EOS][len(prefix)] for option in options if option[: len(prefix)] == prefix})
        return dict(zip(allowed, log_softmax(self.exact_logits(state, prefix)[allowed] / temperature), strict=True))

    def exact_logprobs(self, state, options, option, temperature=1.0):
        return [self.exact_choice(state, options, option[:i], temperature)[t] for i, t in enumerate([*option, EOS])]

    def exact_greedy(self, state, options):
        tokens = []
        while EOS not in tokens:
            choice = self.exact_choice(state, options, tokens)
            tokens.append(max(choice, key=choice.get))
        return tokens[:-1]
