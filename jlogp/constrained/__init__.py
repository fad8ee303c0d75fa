"""Make a model answer with one of a known set of strings, calling it only where there is a choice."""

from jlogp.constrained.generation import Generation, generate
from jlogp.constrained.scoring import score_options
from jlogp.constrained.trie import TokenTrie

__all__ = ["Generation", "TokenTrie", "generate", "score_options"]
