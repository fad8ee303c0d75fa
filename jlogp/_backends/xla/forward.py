"""The forward sweep: each row's picked logits and moments and, for a frozen head, the moments' derivatives."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jlogp._backends.xla.plan import Budget, Plan, group_width, tiles
from jlogp._backends.xla.walk import products_of, walk
from jlogp._base.bfloat16 import move
from jlogp._logits.heads import Given
from jlogp._sweep import jacobians, moments, picks
from jlogp._sweep.batch import Batch
from jlogp._sweep.in_place import CHEAP_COPY
from jlogp._sweep.spec import Jacobian, Spec, Summary
from jlogp._sweep.tile import Products, empty_summary, final_logits


def forward(budget: Budget, spec: Spec, batch: Batch, zeros: Jacobian) -> tuple[Summary, Jacobian]:
    def step(tile: Batch, state: tuple[Summary, Jacobian]) -> tuple[tuple[Summary, Jacobian], None]:
        (old, jacobian), products = state, products_of(budget, tile)
        new, logits = absorb(budget, spec, tile, products, old)
        return (new, jacobians.accumulate(spec, tile, products, logits, jacobian, old.moments, new.moments)), None

    plan, blank = forward_tiles(budget, spec, batch), empty_summary(spec, batch, batch.rows)
    (summary, jacobian), _ = walk(step, batch, plan, (blank, zeros))
    if isinstance(batch.heads[0], Given) and batch.ids is not None and batch.ids.size and spec.chooser is None:
        # Reading the picked logits from the array makes the loop's own reads dead code. XLA can then gather a block
        # of rows and mask its labels in one pass.
        summary = summary._replace(picked=_array_picks(batch))
    return summary, jacobian


def forward_tiles(budget: Budget, spec: Spec, batch: Batch) -> Plan:
    """They are the same with and without a gradient, so that a log-prob's bits are too."""
    count = 0 if batch.ids is None else batch.ids.shape[1]
    if isinstance(batch.heads[0], Given) and _reads_once(budget, batch) and spec.chooser is None and count <= 1:
        return Plan(batch.rows, batch.columns)  # One fused reduction, with nothing in between and no loop.
    copies = spec.chooser.copies if spec.chooser else 1
    return tiles(budget, batch, whole_rows=spec.chooser is not None or count > 256, copies=copies)


def absorb(
    budget: Budget, spec: Spec, tile: Batch, products: Products, summary: Summary
) -> tuple[Summary, Sequence[Array]]:
    """Merge a tile into the summary. Also returns its final logits, with the picks banned."""
    logits, statistic, extras = final_logits(tile, products), spec.statistic, tile.tokens.extras
    chosen = None if spec.chooser is None else spec.chooser(logits[0].astype(tile.dtype), tile)
    if chosen and chosen.cutoff:
        logits = final_logits(tile.with_cutoff(chosen.cutoff), products)
    ids, picked, head = tile.ids if chosen is None else chosen.columns, summary.picked, tile.heads[0]
    if ids is not None:
        picked = picks.take(logits[0], ids, picked)
        in_place = chosen is not None or not isinstance(head, Given)
        # A select bans one column faster than a scatter does, unless its result is too large for a CPU's cache.
        in_place &= ids.shape[1] > 1 or (not budget.one_read and logits[0].size >= CHEAP_COPY // 2)
        logits[0] = picks.ban(logits[0], ids, picked if in_place else None)
    if (width := group_width(budget, tile.columns)) is not None:
        merged = moments.absorb_in_groups(statistic, summary.moments, logits, extras, width)
        return Summary(merged, picked, chosen), logits
    if not _reads_once(budget, tile):
        return Summary(moments.absorb(statistic, summary.moments, logits, extras), picked, chosen), logits
    # With larger groups than these, XLA would store their peaks instead of computing them inside the reduction.
    group = 8 if isinstance(head, Given) and head.array.itemsize == 2 else 2
    return Summary(moments.absorb_in_one_read(statistic, summary.moments[0], logits[0], group), picked, chosen), logits


def _reads_once(budget: Budget, batch: Batch) -> bool:
    return budget.one_read and len(batch.heads) == 1


def _array_picks(batch: Batch) -> Array:
    array = batch.heads[0].logits(batch.dtype)
    gathered = Given(move(lambda ids, z: jnp.take_along_axis(z, ids, axis=1, mode="clip"), batch.ids, array))
    (picked,) = final_logits(batch.replace(heads=(gathered,), padding=None, bans=None), [[]])
    return jnp.where(batch.live[:, None] & (batch.ids >= 0), picked.astype(batch.dtype), 0)
