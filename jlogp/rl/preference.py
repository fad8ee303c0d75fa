"""Losses on pairs of a chosen and a rejected response."""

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
    """`-log sigmoid(beta * ((chosen - ref_chosen) - (rejected - ref_rejected)))` for each pair.

    Args:
        chosen: `[...]`, the policy's log-probs summed over each chosen response.
        rejected: `[...]`, the same for each rejected response.
        ref_chosen: `[...]`, as `chosen` under the reference.
        ref_rejected: `[...]`, as `rejected` under the reference.
        mask: `[...]`, non-zero on live pairs.
        beta: The strength of the pull towards the reference, 0 or more.

    Returns:
        The losses `[...]`.

    Raises:
        ValueError: If the shapes differ, or a concrete `beta` is negative.

    Example:
        >>> from jlogp import rl
        >>> round(float(rl.dpo_loss(-3.0, -5.0, -3.0, -5.0)), 4)
        0.6931
    """
    live, chosen, rejected, ref_chosen, ref_rejected = live_only(
        mask, chosen=chosen, rejected=rejected, ref_chosen=ref_chosen, ref_rejected=ref_rejected
    )
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    return jnp.where(live, -jax.nn.log_sigmoid(setting("beta", beta, margin) * margin), 0)
