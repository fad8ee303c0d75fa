"""The small formulas of RL and preference training: advantages, policy losses, KL estimates and reductions.

All of them are jitted already, and follow the same rules:

- `mask` is non-zero on the entries that count, which are called live. It is not a weight. A masked entry gives exactly
  0 and no gradient, even if it holds NaN.
- Results are float32, or float64 if an input is.
- A numeric setting, such as `beta` or `clip_low`, is a scalar or has one value for each row, and may be traced. A value
  that is out of range raises `ValueError`. Under `jit`, where it cannot be checked, it gives NaN.
"""

from jlogp.rl.advantages import group_advantages
from jlogp.rl.entropy import high_entropy_mask
from jlogp.rl.policy import approx_kl, clipped_policy_loss, importance_weights
from jlogp.rl.preference import dpo_loss
from jlogp.rl.reductions import loss_weights, masked_mean, reduce_loss

__all__ = [
    "approx_kl",
    "clipped_policy_loss",
    "dpo_loss",
    "group_advantages",
    "high_entropy_mask",
    "importance_weights",
    "loss_weights",
    "masked_mean",
    "reduce_loss",
]
