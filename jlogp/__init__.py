"""Exact per-token log-probabilities that never hold the logits."""

from jlogp.adapters import LoRAWeights
from jlogp.divergences import js_divergence, kl_divergence
from jlogp.layout import VocabLayout
from jlogp.logits import LazyLogits, lazy_logits
from jlogp.logprobs import LogProbFunction, gather_logprobs, token_logprobs, token_stats
from jlogp.loss import token_loss
from jlogp.normalise import TokenStats
from jlogp.packing import next_token_labels, reset_position_ids, sum_per_segment
from jlogp.sampling import Sample, sample_tokens
from jlogp.top import top_logprobs

__all__ = [
    "LazyLogits",
    "LoRAWeights",
    "LogProbFunction",
    "Sample",
    "TokenStats",
    "VocabLayout",
    "gather_logprobs",
    "js_divergence",
    "kl_divergence",
    "lazy_logits",
    "next_token_labels",
    "reset_position_ids",
    "sample_tokens",
    "sum_per_segment",
    "token_logprobs",
    "token_loss",
    "token_stats",
    "top_logprobs",
]
