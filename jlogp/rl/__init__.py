"""The small formulas around a policy's log-probs.

`mask` is non-zero on live entries. It is applied to the inputs, so a masked entry gives exactly 0 and no gradient,
even if it holds NaN. Results are f32, or f64 for f64 inputs. A setting such as `beta` is a scalar, or spread from the
left. Outside its range it raises `ValueError`, or gives NaN if it is traced.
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
