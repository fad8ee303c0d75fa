"""The sweeps as differentiable functions. What is perturbed, and what has a cotangent, decides what runs."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jlogp._base.axes import vary_like
from jlogp._sweep import fused, sparse
from jlogp._sweep.backward import backward, split, with_cotangents
from jlogp._sweep.batch import Batch, Grads
from jlogp._sweep.forward import Jacobian, Job, Summary, empty_summary, forward, partials
from jlogp._sweep.moments import Statistic, scale_rows
from jlogp._sweep.plan import is_few
from jlogp._sweep.rows import Cut, rewrite_rows, where_live


def sweep(job: Job, batch: Batch) -> Summary:
    """Summarise each live row. The others get the summary of no columns."""
    if kernel := _kernel(job):
        kernel.check(job, batch)
    if not len(batch.live):
        return vary_like(empty_summary(job, batch, 0), batch)
    summary = _differentiable(Rule(functools.partial(_sweep, job), functools.partial(_sweep_back, job)), batch)
    return summary._replace(moments=tuple(m._replace(peak=lax.stop_gradient(m.peak)) for m in summary.moments))


def take(batch: Batch, implementation: str | None) -> Array:
    """The final logits of the columns `batch.ids`; 0 for a negative id or a row that is not live."""
    assert batch.ids is not None
    job = Job(Statistic(), None, implementation)
    (source,), ids = batch.sources, batch.ids
    if _kernel(job) or not ids.size or not (source.is_array or is_few(ids.shape[1], source)):
        summary = sweep(job, batch)
    else:
        source = sparse.gathered(source, ids) if source.is_array else source
        summary = _differentiable(Rule(_take, _take_back), dataclasses.replace(batch, sources=(source,)))
    assert summary.picked is not None
    return jnp.where(batch.ids >= 0, summary.picked, 0)


def _kernel(job: Job) -> ModuleType | None:
    """The sweeps that replace XLA's. They import Pallas, which is slow, and so wait until they are named."""
    return importlib.import_module("jlogp._sweep.mosaic") if job.implementation == "mosaic_gpu" else None


class Rule(NamedTuple):
    """`zeros` names the arrays that are differentiated, and gives their gradients' types."""

    forward: Callable[[Batch, Grads], tuple[Summary, Any]]  # (batch, zeros) -> (summary, saved)
    backward: Callable[[Batch, Grads, Any], Grads]  # (batch with cotangents, zeros, saved) -> gradients


def _differentiable(rule: Rule, batch: Batch) -> Summary:
    targets = tuple(source.targets for source in batch.sources)
    sources = tuple(dataclasses.replace(source, targets={}) for source in batch.sources)
    names = [tuple(group) for group in targets]
    # The two rules are traced later, perhaps outside the caller's `default_matmul_precision`.
    precision = functools.partial(jax.default_matmul_precision, jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]

    def zeros(batch: Batch, dtypes: Grads) -> Grads:
        return tuple(
            {name: jnp.zeros_like(source.arrays[name], like.dtype) for name, like in group.items()}
            for source, group in zip(batch.sources, dtypes, strict=True)
        )

    @jax.custom_vjp
    def run(targets: Grads, batch: Batch) -> Summary:
        return rule.forward(batch, tuple({} for _ in targets))[0]

    def run_forward(targets: Any, batch: Any) -> tuple[Summary, Any]:
        values, batch = custom_vjp_primal_tree_values((targets, batch))
        dtypes = tuple({k: jnp.zeros(0, x.value.dtype) for k, x in group.items() if x.perturbed} for group in targets)
        with precision():
            summary, saved = rule.forward(batch, zeros(batch, dtypes))
        summary = _first_order(summary, values)
        return summary, (batch, dtypes, summary, saved)

    def run_backward(residuals: Any, cotangents: Summary) -> tuple[Any, None]:
        batch, dtypes, summary, saved = residuals
        cotangents = jax.tree.map(lambda ct: None if isinstance(ct, SymbolicZero) else ct, cotangents)
        cotangents = _first_order(cotangents, None)
        with precision():
            grads = rule.backward(with_cotangents(batch, summary, cotangents), zeros(batch, dtypes), saved)
        return tuple({k: group.get(k) for k in keys} for group, keys in zip(grads, names, strict=True)), None

    run.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return run(targets, lax.stop_gradient(dataclasses.replace(batch, sources=sources)))


@jax.custom_jvp
def _first_order(result: Any, inputs: Any) -> Any:
    """The rules read their inputs as constants, so an outer derivative would silently be zero."""
    return result


@_first_order.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError("jlogp's functions have first derivatives only; jlogp.reference can be differentiated to any order")


def _sweep(job: Job, batch: Batch, zeros: Grads) -> tuple[Summary, Jacobian | fused.Guess]:
    kernel = _kernel(job)
    if batch.predict is not None and batch.sources[0].has_matrix and any(split(batch, zeros)[1]):
        return (kernel.predicting if kernel else fused.forward)(job, batch, zeros)
    names, run = tuple(map(tuple, zeros)), kernel.forward if kernel else forward
    return run(job, batch, partials(job.statistic, names) if _head_is_frozen(job, batch, zeros) else ())


def _head_is_frozen(job: Job, batch: Batch, zeros: Grads) -> bool:
    """Whether every gradient asked for is a row's own, so that the forward sweep can accumulate it."""
    rows, columns = split(batch, zeros)
    heads = [source for source, group in zip(batch.sources, rows, strict=True) if group]
    few_picks = batch.ids is None or is_few(batch.ids.shape[1], batch.sources[0])
    if batch.sources[0].head_fn is not None:
        return job.relative and not any(columns)
    return not any(columns) and few_picks and all(source.has_matrix for source in heads)


def _sweep_back(job: Job, batch: Batch, zeros: Grads, jacobian: Jacobian | fused.Guess) -> Grads:
    exact = functools.partial(kernel.backward if (kernel := _kernel(job)) else backward, job, batch, zeros)
    if isinstance(jacobian, fused.Guess):
        return fused.backward(batch, zeros, jacobian, exact)
    sums = batch.cotangents.moments
    if not jacobian or (not job.statistic.score_is_loss and any(ct.weighted is not None for ct in sums)):
        return exact()
    grads = tuple(dict(group) for group in zeros)
    for i, group in enumerate(grads):
        for name in group:
            terms = [(getattr(sums[p.of], p.field), x) for p, x in jacobian.items() if (p.source, p.name) == (i, name)]
            if terms := [(ct, x) for ct, x in terms if ct is not None]:
                group[name] = _weighted_sum(batch.live, *zip(*terms, strict=True))
    return _take_back(batch, grads, None) if batch.ids is not None and batch.sources[0].has_matrix else grads


def _weighted_sum(live: Array, weights: Sequence[Array], derivatives: Sequence[Array]) -> Array:
    def rows(first: Array, cut: Cut) -> Array:
        terms = [scale_rows(cut(weight), cut(x)) for weight, x in zip(weights, [first, *derivatives[1:]], strict=True)]
        return where_live(cut(live), sum(terms[1:], terms[0]), jnp.zeros((), first.dtype))

    return rewrite_rows(rows, derivatives[0], len(live))


def _take(batch: Batch, zeros: Grads) -> tuple[Summary, None]:
    assert batch.ids is not None
    return Summary((), sparse.forward(batch, batch.ids), None), None


def _take_back(batch: Batch, zeros: Grads, saved: None) -> Grads:
    assert batch.ids is not None
    return zeros if batch.cotangents.picked is None else sparse.backward(batch, batch.ids, zeros)
