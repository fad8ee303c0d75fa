"""The sweeps of `implementation="mosaic_gpu"`: the same maths on tiles that a Hopper kernel holds in registers.

Forward, the kernel writes each tile's moments, and XLA merges them. For a gradient it also writes bf16 tiles to a
bounded workspace, which XLA multiplies: exponentials in the forward sweep, cotangents in the backward one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._backends.hopper.kernel import SPAN
from jlogp._base.axes import vary_like
from jlogp._sweep import epilogues, fused, picks, plan
from jlogp._sweep.backward import split, walk_back
from jlogp._sweep.batch import Batch, Grads
from jlogp._sweep.forward import Jacobian, Job, Partial, Summary, empty_summary
from jlogp._sweep.moments import scale_rows
from jlogp._sweep.rows import map_rows
from jlogp._sweep.source import Arrays
from jlogp._sweep.walk import fold_columns

# How far a row's peak may be from the origin of its exponentials. bf16 and f32 both reach about e^88, and the rest
# is room for the sum over the vocabulary at one end, and for small terms at the other.
REACH = 50


def check(job: Job, batch: Batch) -> None:
    """Raise unless the kernel can do all of the job."""
    source = batch.sources[0]
    if jax.__version_info__ < (0, 11, 2):
        cause = f"it needs jax 0.11.2 or later, and this is {jax.__version__}"
    elif len(batch.sources) > 1:
        cause = "it takes one distribution, and a divergence has two"
    elif job.choose is not None or batch.ids is None or batch.ids.shape[1] != 1:
        cause = "it scores one given token for each row, as in token_logprobs, token_stats and token_loss"
    elif not source.has_matrix:
        cause = "it takes lazy_logits with a kernel or an embedding, not an array or a head_fn"
    elif "up" in source.columns:
        cause = "it takes no LoRA weights"
    elif source.dtype != jnp.float32:
        cause = f"it computes in float32, and an input is {source.dtype}"
    elif (dtypes := {source.rows["hidden"].dtype, source.columns[epilogues.matrix_name(source)].dtype}) != {
        jnp.dtype(jnp.bfloat16)
    }:
        cause = f"the hidden states and the head must be bfloat16, but are {' and '.join(sorted(map(str, dtypes)))}"
    elif (width := source.rows["hidden"].shape[1]) % SPAN or not width:
        cause = f"D must be a positive multiple of {SPAN}, but is {width}"
    else:
        return
    raise ValueError(f'implementation="mosaic_gpu" cannot run this call: {cause}. Leave it out to use XLA.')


def forward(job: Job, batch: Batch, wanted: Sequence[Partial] = ()) -> tuple[Summary, Jacobian]:
    """As XLA's, but the only derivative that it accumulates is the hidden states': others take the backward sweep."""
    batch, tokens = _aligned(batch), len(batch.live)
    blank = empty_summary(job, batch, tokens)
    if [partial.name for partial in wanted] != ["hidden"]:
        rows = plan.kernel_rows(batch.size, tokens, emits=False)
        return map_rows(lambda block, _: epilogues.summarize(job, block), batch, rows, blank, None, compact=True)[0], {}

    def block(rows: Batch, carry: None) -> tuple[tuple[Summary, Array], None]:
        summary, exponentials, factor = _exponentials(job, rows, with_pick=False)
        derivative = _pull_back_raw(rows, exponentials, ("hidden",))["hidden"]
        return (summary, scale_rows(factor / _temperature(rows), derivative)), carry

    rows, zeros = plan.kernel_rows(batch.size, tokens, emits=True), jnp.zeros_like(_hidden(batch), batch.dtype)
    summary, derivative = map_rows(block, batch, rows, (blank, zeros), None, compact=True)[0]
    return summary, {wanted[0]: derivative}


def backward(job: Job, batch: Batch, zeros: Grads) -> Grads:
    names = tuple(name for name in zeros[0] if name != "temperature")

    def gradients(tile: Batch) -> Grads:
        d_raw, d_temperature = epilogues.pull_back_finish(job, tile, "temperature" in zeros[0])
        grads = tile.sources[0].pull_back_raw(d_raw, tile.live, names)
        return (grads if d_temperature is None else grads | {"temperature": d_temperature},)

    tiles = plan.tiles(plan.HOPPER, batch.sources, len(batch.live), whole_rows=False, head_grad=True, backward=True)
    return walk_back(gradients, batch, zeros, tiles)


def predicting(job: Job, batch: Batch, zeros: Grads) -> tuple[Summary, Jacobian | fused.Guess]:
    """`fused.forward` from the exponentials. The entropy's gradient and the temperature's need the logits too."""
    (likely,) = jax.eval_shape(batch.predict, empty_summary(job, batch, len(batch.live))).moments
    if likely.weighted is not None or "temperature" in zeros[0]:
        return forward(job, batch)

    def run(batch: Batch, predictor: fused.Predictor, blank: Any, sums: Grads) -> Any:
        def block(rows: Batch, sums: Grads) -> tuple[Any, Grads]:
            summary, exponentials, factor = _exponentials(job, rows, with_pick=True)
            rows = predictor(rows, summary)
            assert rows.ids is not None
            d_total, d_picked = rows.cotangents.moments[0].total * factor, rows.cotangents.picked
            weights = jnp.where(picks.hits(exponentials, rows.ids), d_picked, d_total[:, None])
            d_raw = jnp.where(rows.live[:, None], scale_rows(1 / _temperature(rows), weights) * exponentials, 0)
            row_grads, column_grads = split(rows, (_pull_back_raw(rows, d_raw.astype(jnp.bfloat16), tuple(zeros[0])),))
            used = fused.effects(summary, rows.cotangents)
            return (summary, row_grads, used), jax.tree.map(_add_front, sums, column_grads)

        rows = plan.kernel_rows(batch.size, len(batch.live), emits=True)
        return *map_rows(block, _aligned(batch), rows, blank, sums, compact=True), vary_like(jnp.array(True), batch)

    return fused.guess(job, batch, zeros, run)


def _exponentials(job: Job, rows: Batch, *, with_pick: bool) -> tuple[Summary, Array, Array]:
    """The summary, `epilogues.summarize`'s exponentials, and the factor that moves each row of them to its peak.

    A matmul needs one origin for a whole row before the peak is known. bf16 is as precise at any magnitude, so a rough
    one serves, taken from the first columns. Only if a peak is out of its reach does the kernel run again.
    """

    def attempt(state: tuple) -> tuple:
        origin = state[1]
        summary, exponentials = epilogues.summarize(job, rows, origin, with_pick=with_pick)
        peak, total, _ = summary.moments[0]
        far = rows.live & (total > 0) & (jnp.abs(peak - origin) > REACH)
        return far.any(), jnp.where(far, peak, origin), summary, exponentials

    assert rows.ids is not None
    sample, tokens = rows.sources[0].window(0, SPAN), len(rows.live)
    guess = picks.ban(sample.finish(sample.raw()), rows.ids).max(axis=1)  # As the peak, it leaves out the pick.
    origin = jnp.where(jnp.isfinite(guess), guess, 0) + REACH / 2
    first = jnp.array(True), origin, empty_summary(job, rows, tokens), lax.empty((tokens, rows.size), jnp.bfloat16)
    _, origin, summary, exponentials = lax.while_loop(lambda state: state[0], attempt, vary_like(first, rows))
    peak, total, _ = summary.moments[0]
    return summary, exponentials, jnp.where(total == 0, 0, jnp.exp(origin - peak))


def _pull_back_raw(rows: Batch, d_raw: Array, names: tuple[str, ...]) -> Arrays:
    """With the head in place. Only if its padding may have spoilt the result is it cleared, a window at a time."""
    (source,) = rows.sources
    grads = source.pull_back_raw(d_raw, rows.live, names)
    if "hidden" not in names or "valid" not in source.columns:
        return grads

    def add(window: Batch, start: Array | int, total: Array) -> Array:
        (part,) = window.sources
        d_part = jnp.where(part.columns["valid"][None], lax.dynamic_slice_in_dim(d_raw, start, part.size, 1), 0)
        return total + part.pull_back_raw(d_part, rows.live, ("hidden",))["hidden"]

    width = max(plan.HOPPER.window // _hidden(rows).shape[1], 1)
    finite = jnp.all(jnp.isfinite(grads["hidden"]) | ~rows.live[:, None])
    again = lambda x: fold_columns(add, rows, width, jnp.zeros_like(x))  # noqa: E731
    return grads | {"hidden": lax.cond(finite, lambda x: x, again, grads["hidden"])}


def _aligned(batch: Batch) -> Batch:
    """Once, outside the loop over blocks."""
    return dataclasses.replace(batch, sources=(epilogues.aligned(batch.sources[0]),))


def _add_front(total: Array, x: Array) -> Array:
    """Without the columns that `_aligned` added."""
    return total + lax.slice(x, (0,) * x.ndim, total.shape)


def _hidden(batch: Batch) -> Array:
    return batch.sources[0].rows["hidden"]


def _temperature(batch: Batch) -> Array:
    return batch.sources[0].rows.get("temperature", jnp.ones(len(batch.live), batch.dtype))
