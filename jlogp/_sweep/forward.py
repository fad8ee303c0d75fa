"""The forward sweep: each row's picks and moments and, for a frozen head, their derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import vary_like
from jlogp._sweep import moments, picks
from jlogp._sweep.batch import Batch, Grads
from jlogp._sweep.bfloat16 import move
from jlogp._sweep.moments import Moments, Statistic
from jlogp._sweep.plan import CHEAP_COPY, Plan, Platform, on_platform, tiles
from jlogp._sweep.walk import walk

Names = tuple[tuple[str, ...], ...]  # For each source, the arrays that are differentiated.


class Summary(NamedTuple):
    moments: tuple[Moments, ...]  # For each source. The first leaves out the picked columns.
    picked: Any  # [N, K] final logits; 0 for a negative id
    ids: Array | None  # [N, K] what `Job.choose` chose


@dataclasses.dataclass(frozen=True)
class Job:
    """The static half of a request."""

    statistic: Statistic
    # Replaces the batch's ids, given whole rows of logits and `Batch.given`.
    choose: Callable[[Array, Any], Array] | None = None
    implementation: str | None = None
    # The one pick and the total are read only through their ratio, so one derivative can serve both.
    relative: bool = False


class Partial(NamedTuple):
    """The derivative of one of a row's sums by one of that row's inputs."""

    source: int
    name: str
    of: int
    field: str


Jacobian = dict[Partial, Array]


def partials(statistic: Statistic, names: Names) -> list[Partial]:
    """The derivatives worth accumulating in the forward sweep: `E_p[W]` and its like, at one matmul each."""
    found = []
    for i, wanted in enumerate(names):
        sums = [(i, "total")]
        if statistic.score_is_loss:
            sums += [(j, "weighted") for j, slopes in enumerate(statistic.slopes) if slopes and (j == i or slopes[i])]
        found += [Partial(i, name, j, field) for name in wanted for j, field in sums]
    return found


def forward(job: Job, batch: Batch, wanted: Sequence[Partial] = ()) -> tuple[Summary, Jacobian]:
    def start(rows: int) -> tuple[Summary, Jacobian]:
        shapes = {p: batch.sources[p.source].rows[p.name].shape[1:] for p in wanted}
        jacobian = {p: jnp.zeros((rows, *shape), batch.dtype) for p, shape in shapes.items()}
        return empty_summary(job, batch, rows), jacobian

    def step(plan: Plan, tile: Batch, state: tuple[Summary, Jacobian]) -> tuple[tuple[Summary, Jacobian], Grads]:
        raws = [source.raw() for source in tile.sources]
        summary, logits = absorb(job, tile, raws, state[0], one_read=plan.one_read)
        jacobian = _rescale(job.statistic, state[1], state[0].moments, summary.moments)
        for partial in wanted:
            jacobian[partial] += _derivative(job, tile, raws, logits, summary.moments, partial)
        return (summary, jacobian), no_grads

    tokens = len(batch.live)
    no_grads: Grads = tuple({} for _ in batch.sources)
    summary, jacobian = on_platform(
        lambda plan: vary_like(
            walk(functools.partial(step, plan), batch, plan, start, start(tokens), no_grads)[0], batch
        ),
        functools.partial(_plan, job, batch),
    )
    if batch.sources[0].is_array and batch.ids is not None and job.choose is None:
        # The loop's picks are then dead code, and with one reader fewer a block is gathered and masked in one pass.
        summary = summary._replace(picked=_array_picks(batch, batch.ids))
    return summary, jacobian


def _plan(job: Job, batch: Batch, platform: Platform) -> Plan:
    tokens, count = len(batch.live), 0 if batch.ids is None else batch.ids.shape[1]
    one_read = platform.one_read and len(batch.sources) == 1
    if one_read and job.choose is None and count <= 1 and batch.sources[0].is_array:
        plan = Plan(tokens, batch.size)  # One fused reduction, with nothing in between and no loop.
    else:
        plan = tiles(platform, batch.sources, tokens, whole_rows=job.choose is not None or count > 256, head_grad=False)
    return plan._replace(one_read=one_read)


def _array_picks(batch: Batch, ids: Array) -> Array:
    source = batch.sources[0]
    raw = move(lambda ids, z: jnp.take_along_axis(z, ids, axis=1, mode="clip"), ids, source.rows["logits"])
    return jnp.where(
        batch.live[:, None] & (ids >= 0), dataclasses.replace(source, columns={}).finish(raw.astype(batch.dtype)), 0
    )


def empty_summary(job: Job, batch: Batch, rows: int) -> Summary:
    picked = None if batch.ids is None else jnp.zeros((rows, batch.ids.shape[1]), batch.dtype)
    ids = None if job.choose is None or picked is None else jnp.zeros(picked.shape, jnp.int32)
    return Summary(moments.empty(job.statistic, rows, batch.dtype), picked, ids)


def absorb(
    job: Job, tile: Batch, raws: Sequence[Array], summary: Summary, *, one_read: bool = False
) -> tuple[Summary, list[Array]]:
    """Merge a tile into the summary. Also returns its final logits, with the picks banned."""
    logits = [source.finish(raw) for source, raw in zip(tile.sources, raws, strict=True)]
    chosen = None if job.choose is None else job.choose(logits[0].astype(tile.dtype), tile.given)
    ids, picked = tile.ids if chosen is None else chosen, summary.picked
    if ids is not None and picked is not None:
        picked = picks.take(logits[0], ids, picked)
        in_place = chosen is not None or not tile.sources[0].is_array
        # One pick is faster to select away, unless a CPU then needs a second tile that is too large for its cache.
        in_place &= ids.shape[1] > 1 or (not one_read and logits[0].size >= CHEAP_COPY // 2)
        logits[0] = picks.ban(logits[0], ids, picked if in_place else None)
    anywhere = functools.partial(moments.absorb, job.statistic, summary.moments, logits, tile.given)
    # The largest groups whose peaks XLA computes inside the reduction, rather than store.
    group = 8 if tile.sources[0].rows.get("logits", logits[0]).itemsize == 2 else 2
    on_gpu = functools.partial(moments.absorb_in_one_read, job.statistic, summary.moments[0], logits[0], group)
    merged = lax.platform_dependent(cuda=on_gpu, default=anywhere) if one_read else anywhere()
    return Summary(merged, picked, chosen), logits


def _rescale(statistic: Statistic, jacobian: Jacobian, old: Sequence[Moments], new: Sequence[Moments]) -> Jacobian:
    rescaled = {}
    for partial in jacobian:
        sums = [[jacobian.get(partial._replace(of=j, field=f)) for f in Moments._fields[1:]] for j in range(len(old))]
        moved = moments.rescale(
            statistic, [Moments(m.peak, *pair) for m, pair in zip(old, sums, strict=True)], [m.peak for m in new]
        )
        rescaled[partial] = getattr(moved[partial.of], partial.field)
    return rescaled


def _derivative(
    job: Job,
    tile: Batch,
    raws: Sequence[Array],
    logits: Sequence[Array],
    current: Sequence[Moments],
    partial: Partial,
) -> Array:
    seeds = [Moments(m.peak, None, None) for m in current]
    seeds[partial.of] = seeds[partial.of]._replace(**{partial.field: jnp.ones_like(current[0].peak)})
    dz = moments.cotangent(job.statistic, partial.source, logits, seeds, tile.given)
    if tile.sources[0].head_fn is not None and tile.ids is not None:
        # A pick's own derivative would cost a head function another matmul. The job is `relative` and the row whole.
        dz = picks.add(dz, tile.ids, -current[0].total[:, None])
    everyone = jnp.ones(len(dz), bool)  # Rows do not mix here, and the walk drops those that are not live.
    return tile.sources[partial.source].pull_back(raws[partial.source], dz, everyone, (partial.name,))[partial.name]
