"""The backward sweep: make each tile again, turn it into its gradient, and pull that back to the inputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jlogp._base.axes import vary_like
from jlogp._sweep import moments, picks
from jlogp._sweep.batch import Batch, Grads
from jlogp._sweep.forward import Job, Summary
from jlogp._sweep.plan import Plan, Platform, on_platform, tiles
from jlogp._sweep.walk import walk


def backward(job: Job, batch: Batch, zeros: Grads) -> Grads:
    """Gradients shaped and typed as `zeros`. `batch.cotangents` is a Summary of them, but with the true peaks."""

    def gradients(tile: Batch) -> Grads:
        return pull_back(job, tile, [source.raw() for source in tile.sources], zeros)

    return on_platform(functools.partial(walk_back, gradients, batch, zeros), functools.partial(_plan, batch, zeros))


def walk_back(gradients: Callable[[Batch], Grads], batch: Batch, zeros: Grads, plan: Plan) -> Grads:
    """The sum of every tile's `gradients`."""
    row_zeros, column_zeros = split(batch, zeros)

    def start(rows: int) -> Grads:
        return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), batch.dtype), row_zeros)

    def step(tile: Batch, sums: Grads) -> tuple[Grads, Grads]:
        rows, columns = split(tile, gradients(tile))
        return jax.tree.map(jnp.add, sums, rows), columns

    rows, columns = walk(step, batch, plan, start, row_zeros, column_zeros)
    return join(jax.tree.map(vary_like, (rows, columns), (row_zeros, column_zeros)))


def _plan(batch: Batch, zeros: Grads, platform: Platform) -> Plan:
    names, tokens = {name for group in zeros for name in group}, len(batch.live)
    one_pick = batch.ids is None or batch.ids.shape[1] == 1
    if names == {"logits"} and one_pick and all(source.is_array for source in batch.sources):
        return Plan(tokens, batch.size)  # Elementwise: one read and one write, with nothing in between.
    head_grad = any(split(batch, zeros)[1])
    return tiles(platform, batch.sources, tokens, whole_rows="logits" in names, head_grad=head_grad, backward=True)


def pull_back(job: Job, tile: Batch, raws: Sequence[Array], like: Grads) -> Grads:
    """One tile's part of the gradients that `like` names."""
    parts = zip(tile.sources, raws, cotangents(job, tile, raws), like, strict=True)
    return tuple(source.pull_back(raw, dz, tile.live, tuple(names)) for source, raw, dz, names in parts)


def cotangents(job: Job, tile: Batch, raws: Sequence[Array]) -> list[Array]:
    """The gradient of each source's final logits."""
    logits = [source.finish(raw) for source, raw in zip(tile.sources, raws, strict=True)]
    if tile.ids is not None:
        logits[0] = picks.ban(logits[0], tile.ids)
    dzs = [moments.cotangent(job.statistic, i, logits, tile.cotangents.moments, tile.given) for i in range(len(raws))]
    if tile.ids is not None and tile.cotangents.picked is not None:
        dzs[0] = picks.add(dzs[0], tile.ids, tile.cotangents.picked)
    return dzs


def with_cotangents(batch: Batch, summary: Summary, cotangents: Summary) -> Batch:
    """The batch for the backward pass, where a row with no cotangent is not live."""
    live = jnp.zeros_like(batch.live)
    for ct in jax.tree.leaves(([ct[1:] for ct in cotangents.moments], cotangents.picked)):
        live |= (ct != 0).any(axis=range(1, ct.ndim))
    sums = tuple(ct._replace(peak=true.peak) for ct, true in zip(cotangents.moments, summary.moments, strict=True))
    ids = batch.ids if summary.ids is None else summary.ids
    return dataclasses.replace(
        batch, live=batch.live & live, ids=ids, cotangents=Summary(sums, cotangents.picked, None)
    )


def split(batch: Batch, grads: Grads) -> tuple[Grads, Grads]:
    """Gradients of row arrays, and of column arrays."""
    pairs = list(zip(batch.sources, grads, strict=True))
    return (
        tuple({name: x for name, x in group.items() if name in source.rows} for source, group in pairs),
        tuple({name: x for name, x in group.items() if name not in source.rows} for source, group in pairs),
    )


def join(parts: tuple[Grads, Grads]) -> Grads:
    return tuple(rows | columns for rows, columns in zip(*parts, strict=True))
