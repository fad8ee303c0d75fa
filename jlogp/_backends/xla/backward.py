"""The backward sweep: make each tile again, turn it into its gradient, and pull that back to the inputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jlogp._backends.xla.plan import Budget, Plan, tiles
from jlogp._backends.xla.walk import split, walk
from jlogp._logits.heads import Given, combine, parts
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.spec import Spec, Summary
from jlogp._sweep.tile import gradients, multiply, push_forward


def backward(budget: Budget, spec: Spec, batch: Batch, zeros: Inputs) -> Inputs:
    roles, are_arrays = [role for _, role in parts(zeros)], all(isinstance(head, Given) for head in batch.heads)
    if are_arrays and zeros.temperature is None and (batch.ids is None or batch.ids.shape[1] == 1):
        plan = Plan(batch.rows, batch.columns)  # Elementwise: one read and one write, with nothing in between.
    else:
        whole_rows = any(role.tokens and role.vocab for role in roles)
        plan = _plan(budget, spec, batch, whole_rows=whole_rows, head_grad=not all(role.tokens for role in roles))
    return walk_back(lambda tile: gradients(spec, tile, multiply(tile), zeros), batch, zeros, plan)


def _plan(budget: Budget, spec: Spec, batch: Batch, *, whole_rows: bool, head_grad: bool) -> Plan:
    # The forward sweep's matmuls give the same logits again, and so the same side of the cutoff.
    if spec.chooser and batch.bans.cutoff:
        return tiles(budget, batch, whole_rows=True, copies=spec.chooser.copies)
    return tiles(budget, batch, whole_rows=whole_rows, head_grad=head_grad)


def walk_back(tile_gradients: Callable[[Batch], Inputs], batch: Batch, zeros: Inputs, plan: Plan) -> Inputs:
    """The sum of every tile's gradients."""
    return combine(*walk(lambda tile, sums: add_to_rows(sums, tile_gradients(tile)), batch, plan, *split(zeros)))


def add_to_rows(sums: Inputs, grads: Inputs) -> tuple[Inputs, Inputs]:
    """`sums` plus the gradients of the rows' own arrays, and the gradients of the arrays that all rows share."""
    own, shared = split(grads)
    return jax.tree.map(jnp.add, sums, own), shared


def tangent(budget: Budget, spec: Spec, batch: Batch) -> Summary:
    def step(tile: Batch, sums: Summary) -> tuple[Summary, None]:
        return jax.tree.map(jnp.add, sums, push_forward(spec, tile)), None

    return walk(
        step,
        batch,
        _plan(budget, spec, batch, whole_rows=False, head_grad=True),
        jax.tree.map(jnp.zeros_like, batch.cotangents),
    )[0]
