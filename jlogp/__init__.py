"""Exact per-token log-probabilities that never hold the logits."""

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
