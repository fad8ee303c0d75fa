"""Each row's derivatives by its own inputs, such as `sum(e * W)`. With them a frozen head needs no backward sweep."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._base.shapes import where_rows
from jlogp._logits.heads import is_none, parts
from jlogp._sweep import moments
from jlogp._sweep.batch import Batch, Inputs, has_few_picks
from jlogp._sweep.in_place import Cut, rewrite_rows
from jlogp._sweep.moments import Moments
from jlogp._sweep.spec import Jacobian, Kept, Partial, Spec, Summary
from jlogp._sweep.tile import Products, pull_back


def worth_keeping(spec: Spec, batch: Batch, wanted: Inputs | None) -> Jacobian:
    """The types of the derivatives to accumulate in the forward sweep, at one matmul each. Empty if none would do."""
    if wanted is None or spec.statistic is None or not all(role.is_row for _, role in parts(wanted)):
        return {}
    if batch.ids is not None and not has_few_picks(batch):
        return {}
    if not spec.backend.can_keep_jacobian(spec, batch, wanted):
        return {}
    statistic = spec.statistic
    found: Jacobian = {}
    for i in range(len(batch.heads)):
        others = jax.tree.map(lambda _: None, wanted.heads)
        own = Inputs((*others[:i], wanted.heads[i], *others[i + 1 :]), wanted.temperature)
        sums = [(i, "total")]
        if statistic.score_is_loss:
            sums += [(j, "weighted") for j, slopes in enumerate(statistic.slopes) if slopes and (j == i or slopes[i])]
        found |= {Partial(i, j, field): own for j, field in sums if jax.tree.leaves(own)}
    return found


def covers(saved: Jacobian | Kept, cotangents: Summary) -> bool:
    """Whether it serves every sum that has a cotangent. The entropy's derivative is rarely used, so it is not saved."""
    has_scores = saved.has_logits if isinstance(saved, Kept) else any(key.field == "weighted" for key in saved)
    return has_scores or all(ct.weighted is None for ct in cotangents.moments)


def accumulate(
    spec: Spec,
    tile: Batch,
    products: Products,
    logits: Sequence[Array],
    jacobian: Jacobian,
    old: Sequence[Moments],
    new: Sequence[Moments],
) -> Jacobian:
    """Move a Jacobian from the `old` peaks to the `new` ones, and add a tile. Its picks are banned in `logits`."""

    def rescaled(partial: Partial) -> Inputs:
        # The merge rule is linear in the sums, so it also serves their derivatives.
        def leaf(weighted: Array, total: Array | None) -> Array:
            sums = [Moments(m.peak, None, None) for m in old]
            sums[partial.of] = sums[partial.of]._replace(**{"total": total, partial.field: weighted})
            return getattr(moments.rescale(spec.statistic, sums, [m.peak for m in new])[partial.of], partial.field)

        total = jacobian.get(partial._replace(field="total"), jax.tree.map(lambda _: None, jacobian[partial]))
        return jax.tree.map(lambda x, y: x if x is None else leaf(x, y), jacobian[partial], total, is_leaf=is_none)

    def derivative(partial: Partial) -> Inputs:
        seeds = [Moments(m.peak, None, None) for m in new]
        seeds[partial.of] = seeds[partial.of]._replace(**{partial.field: jnp.ones_like(new[0].peak)})
        dz = moments.cotangent(spec.statistic, partial.through, logits, seeds, tile.tokens.extras)
        dzs = [dz if i == partial.through else None for i in range(len(logits))]
        return pull_back(tile, products, dzs, jacobian[partial], None)

    return {partial: jax.tree.map(jnp.add, rescaled(partial), derivative(partial)) for partial in jacobian}


def contract(batch: Batch, jacobian: Jacobian, zeros: Inputs) -> Inputs:
    """The gradients for the cotangents of the sums in `batch.cotangents`."""
    weights = {partial: getattr(batch.cotangents.moments[partial.of], partial.field) for partial in jacobian}
    used = [partial for partial in jacobian if weights[partial] is not None]

    def total(zero: Array | None, *derivatives: Array | None) -> Array | None:
        terms = [(weights[partial], x) for partial, x in zip(used, derivatives, strict=True) if x is not None]
        if zero is None or not terms:
            return zero

        def rows(first: Array, cut: Cut) -> Array:
            scaled = [moments.scale_rows(cut(weight), cut(x if i else first)) for i, (weight, x) in enumerate(terms)]
            return where_rows(cut(batch.live), sum(scaled[1:], scaled[0]), 0)

        return rewrite_rows(rows, terms[0][1], batch.rows).astype(zero.dtype)

    return jax.tree.map(total, zeros, *(jacobian[partial] for partial in used), is_leaf=is_none)
