"""What neither kernel can run."""

import jax
import jax.numpy as jnp

from jlogp._backends.formula import Formula
from jlogp._logits.heads import parts
from jlogp._sweep.batch import Batch
from jlogp._sweep.spec import Spec


def kernel_obstacle(spec: Spec, batch: Batch, supported: frozenset[str]) -> str | None:
    """Why a kernel whose epilogue has these operations cannot run the sweep. None if nothing is in the way."""
    if len(batch.heads) > 1:
        return "it takes one distribution, and a divergence has two"
    if spec.statistic is None or spec.chooser is not None or (batch.ids is not None and batch.ids.shape[1] != 1):
        return "it scores at most one given token for each row, so it takes no support, top-k or sampling"
    if batch.bans is not None:
        return "it does not take allowed="
    if batch.dtype != jnp.float32:
        return f"it computes in float32, and an input is {batch.dtype}"
    (head,) = batch.heads
    if not (pairs := jax.eval_shape(lambda head: head.factors(), head)):
        return "it takes lazy logits that come from a matmul, not an array or a head_fn that runs on blocks of rows"
    if len(pairs) > 1:
        return f"it takes a head with one matmul and so no LoRA weights, but this has {len(pairs)}"
    if (dtypes := {str(x.dtype) for x in jax.tree.leaves(pairs)}) != {"bfloat16"}:
        return f"the hidden states and the head must be bfloat16, but are {' and '.join(sorted(dtypes))}"
    if not pairs[0].left.shape[1]:
        return "the hidden size is 0"
    if any(role.tokens and role.vocab for _, role in parts(head)):
        return "the head combines its logits with another array of their size"
    return Formula(head).obstacle(supported)
