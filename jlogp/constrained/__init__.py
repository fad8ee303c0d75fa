"""Make a model answer with one of a known set of strings, calling it only where there is a choice.

Put the strings in a `TokenTrie`. Then `generate` draws one of them token by token, and `score_options` computes the
log-prob of each. Both reach the model through a step function that you provide; `generate` describes it.
"""

from jlogp.constrained.generation import Generation, generate
from jlogp.constrained.scoring import score_options
from jlogp.constrained.trie import TokenTrie

__all__ = ["Generation", "TokenTrie", "generate", "score_options"]
