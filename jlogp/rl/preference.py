"""Losses on pairs of a chosen and a rejected response."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp.rl._arguments import jitted, live_only, setting


@jitted
def dpo_loss(
    chosen: ArrayLike,
    rejected: ArrayLike,
    ref_chosen: ArrayLike,
    ref_rejected: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    beta: float | jax.Array = 0.1,
) -> jax.Array:
    """Computes the DPO loss of each pair: `-log sigmoid(beta * ((chosen - ref_chosen) - (rejected - ref_rejected)))`.

    Args:
        chosen: The policy's log-probs, summed over the tokens of each chosen response, `[...]`.
        rejected: The policy's log-probs, summed over the tokens of each rejected response, `[...]`.
        ref_chosen: The reference model's summed log-probs of the chosen responses, `[...]`.
        ref_rejected: The reference model's summed log-probs of the rejected responses, `[...]`.
        mask: `[...]`, non-zero on live pairs.
        beta: The strength of the pull towards the reference, 0 or more.

    Returns:
        The losses `[...]`.

    Raises:
        ValueError: If the shapes differ, or a concrete `beta` is negative.

    Examples:
        >>> from jlogp import rl
        >>> round(float(rl.dpo_loss(-3.0, -5.0, -3.0, -5.0)), 4)
        0.6931
    """
    live, chosen, rejected, ref_chosen, ref_rejected = live_only(
        mask, chosen=chosen, rejected=rejected, ref_chosen=ref_chosen, ref_rejected=ref_rejected
    )
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    return jnp.where(live, -jax.nn.log_sigmoid(setting("beta", beta, margin) * margin), 0)
