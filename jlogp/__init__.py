"""Exact per-token log-probabilities that never hold the logits."""

from jlogp.adapters import LoRAWeights
from jlogp.layout import VocabLayout
from jlogp.logits import LazyLogits, lazy_logits
from jlogp.logprobs import LogProbFunction, gather_logprobs, token_logprobs, token_stats
from jlogp.normalise import TokenStats
from jlogp.packing import next_token_labels, reset_position_ids, sum_per_segment

__all__ = [
    "LazyLogits",
    "LoRAWeights",
    "LogProbFunction",
    "TokenStats",
    "VocabLayout",
    "gather_logprobs",
    "lazy_logits",
    "next_token_labels",
    "reset_position_ids",
    "sum_per_segment",
    "token_logprobs",
    "token_stats",
]
