"""Exact per-token log-probabilities for JAX that never hold the `[tokens, V]` logits.

Call your model through `defer`, or give its hidden states and head to `lazy_logits`. Either way you get a `LazyLogits`,
which these functions take in place of an array of logits:

- `token_logprobs`, `token_stats`, `token_entropy`, `gather_logprobs` and `top_logprobs` score tokens.
- `token_loss` sums a loss of those scores, with a cheaper gradient.
- `kl_divergence` and `js_divergence` compare two models.
- `sample_tokens` draws tokens.

They share the keyword arguments that `Options` explains. `next_token_labels`, `reset_position_ids`,
`segment_ids_from_positions` and `sum_per_segment` handle padded and packed rows. The subpackages `jlogp.rl`,
`jlogp.lora`, `jlogp.constrained` and `jlogp.training`, and the module `jlogp.reference`, are imported separately.

In shapes, `V` is the size of the vocabulary, `D` the hidden size and `T` the length of a row. `...` stands for the
token axes, which are usually `[batch, T]`.

Examples:
    >>> import jax.numpy as jnp, jlogp
    >>> table, tokens = jnp.ones((1000, 8)), jnp.array([[4, 7, 2]])
    >>> logits = jlogp.defer(lambda tokens: table[tokens] @ table.T)(tokens)
    >>> print(jlogp.token_logprobs(logits[:, :-1], tokens[:, 1:]).round(2))
    [[-6.91 -6.91]]
"""

from jlogp._api.call import Options
from jlogp._api.defer import defer
from jlogp._api.divergences import js_divergence, kl_divergence
from jlogp._api.logprobs import LogProbFunction, gather_logprobs, token_entropy, token_logprobs, token_stats
from jlogp._api.loss import token_loss
from jlogp._api.packing import next_token_labels, reset_position_ids, segment_ids_from_positions, sum_per_segment
from jlogp._api.sampling import Sample, sample_tokens
from jlogp._api.top import top_logprobs
from jlogp._logits.adapters import LoRAWeights
from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import LazyLogits, lazy_logits
from jlogp._sweep.normalise import TokenStats

__version__ = "0.2.0"

__all__ = [
    "LazyLogits",
    "LoRAWeights",
    "LogProbFunction",
    "Options",
    "Sample",
    "TokenStats",
    "VocabLayout",
    "defer",
    "gather_logprobs",
    "js_divergence",
    "kl_divergence",
    "lazy_logits",
    "next_token_labels",
    "reset_position_ids",
    "sample_tokens",
    "segment_ids_from_positions",
    "sum_per_segment",
    "token_entropy",
    "token_logprobs",
    "token_loss",
    "token_stats",
    "top_logprobs",
]
