"""How long to train a model of a given size."""

import math
import sys
from typing import Any

import jax
import numpy as np

# loss = E + A / params**ALPHA + B / tokens**BETA, as fitted in "Chinchilla Scaling: A replication attempt"
# (Besiroglu et al., arXiv 2404.10102).
A, B, ALPHA, BETA = 482.01, 2085.43, 0.3478, 0.3658


def optimal_n_tokens(n_params: Any, *, tokens_per_step: int) -> tuple[int, int]:
    """Estimates the compute-optimal number of pre-training tokens for a model of a given size.

    It uses the Chinchilla scaling law as refitted by Besiroglu et al. (arXiv 2404.10102).

    Args:
        n_params: The number of parameters, an NNX module, or a pytree of parameters or of their
            `jax.ShapeDtypeStruct`s. A module's tied weights count once.
        tokens_per_step: The number of tokens in one batch.

    Returns:
        The number of tokens, and the number of whole steps that they fill.

    Raises:
        ValueError: If either count is less than 1, or is not finite.

    Examples:
        >>> from jlogp import training
        >>> tokens, steps = training.optimal_n_tokens(135_000_000, tokens_per_step=2**19)
        >>> round(tokens / 135_000_000)
        25
    """
    nnx = sys.modules.get("flax.nnx")  # Flax is optional, and whoever made a module has imported it.
    if nnx and isinstance(n_params, nnx.Module):  # Its leaves would hold a tied table twice, and caches too.
        n_params = nnx.state(n_params, nnx.Param)
    is_count = jax.tree_util.all_leaves([n_params]) and np.ndim(n_params) == 0
    count = float(n_params if is_count else sum(np.size(leaf) for leaf in jax.tree.leaves(n_params)))
    for name, value in [("n_params", count), ("tokens_per_step", tokens_per_step)]:
        if not 1 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 1, not {value}")
    # Compute is proportional to params * tokens, so at the optimum ALPHA * A / params**ALPHA = BETA * B / tokens**BETA.
    tokens = round((BETA * B / (ALPHA * A) * count**ALPHA) ** (1 / BETA))
    return tokens, int(tokens // tokens_per_step)
