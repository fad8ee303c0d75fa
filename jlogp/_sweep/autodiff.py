"""How a sweep is differentiated. What is perturbed decides what the forward pass keeps, anew for every derivative.

The JVP rule runs one of four forward passes:

- If only rows' own inputs are perturbed, as with a frozen head, it also accumulates each row's Jacobian.
- If the back end has room to keep all the tiles, it does, and the backward pass reads them.
- If the loss is known and treats each token alone, it also makes the loss's gradients, one block of rows at a time.
- Otherwise it keeps nothing but the summary.

The summary's tangent is one linear primitive. Lowered as it stands it is forward mode, and its transpose is the
backward pass, which sees which cotangents are zero and makes the tiles again only if what was saved does not serve.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, partial_eval

from jlogp._base.shapes import where_rows
from jlogp._logits.heads import Role, combine, map_parts, parts
from jlogp._sweep import jacobians
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.primitives import Call, bind, sweep_primitive
from jlogp._sweep.spec import Jacobian, Kept, Spec, Summary
from jlogp._sweep.tile import empty_summary, with_cotangents

Saved = Jacobian | Kept  # What the forward pass leaves for the backward one. An empty Jacobian is nothing.


def sweep(spec: Spec, batch: Batch, stand_ins: Inputs | None) -> tuple[Summary, Array]:
    """Summarise each live row. Also returns `[N]` zeros whose sum has the derivative of the total of `spec.loss`.

    Derivatives go to `stand_ins`, which are equal to `batch.inputs` but are never read. So one may be an f32 copy,
    which is never made, if its gradient has more terms to add before it is rounded.
    """
    spec.backend.check(spec, batch)
    summary = jax.eval_shape(lambda: empty_summary(spec, batch, batch.rows))
    return bind(sweep_p, spec, (summary, jax.ShapeDtypeStruct((batch.rows,), batch.dtype)), batch, stand_ins)


def _sweep(spec: Spec, zeros: tuple[Summary, Array], batch: Batch, stand_ins: Inputs | None) -> tuple[Summary, Array]:
    return _forward(spec, (zeros[0], {}), batch)[0], zeros[1]


def _forward(spec: Spec, zeros: tuple[Summary, Saved], batch: Batch) -> tuple[Summary, Saved]:
    if spec.statistic is None:
        return Summary((), spec.backend.gather(spec, batch)), {}
    if isinstance(zeros[1], Kept):
        return spec.backend.keep(spec, batch, zeros[1])
    return spec.backend.forward(spec, batch, zeros[1])


def _fused(spec: Spec, zeros: tuple[Summary, Inputs], batch: Batch) -> tuple[Summary, Inputs]:
    return spec.backend.fused(spec, batch, zeros[1])


def _tangent(spec: Spec, zeros: Summary, batch: Batch, summary: Summary, _: Saved, tangents: Inputs) -> Summary:
    batch = with_cotangents(batch, summary, zeros).with_tokens(live=batch.live)
    return _differentiable(spec.backend.tangent(spec, batch.replace(tangents=tangents)))


def _backward(spec: Spec, zeros: Inputs, batch: Batch, saved: Saved) -> Inputs:
    if isinstance(saved, Kept):
        return spec.backend.backward(spec, batch, zeros, saved)
    if spec.statistic is not None and not saved:
        return spec.backend.backward(spec, batch, zeros, None)
    sums = jacobians.contract(batch, saved, zeros)
    return sums if batch.cotangents.picked is None else spec.backend.gather_back(spec, batch, sums)


sweep_p, forward_p, fused_p = sweep_primitive(_sweep), sweep_primitive(_forward), sweep_primitive(_fused)
tangent_p, backward_p = sweep_primitive(_tangent), sweep_primitive(_backward)


def _sweep_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[list, list]:
    spec, (like, proxy_type), (batch, _) = call.spec, call.like, call.unflatten(primals)
    perturbed = call.unflatten([None if isinstance(t, ad.Zero) else t for t in tangents])[1]
    wanted = map_parts(lambda t, role: jax.ShapeDtypeStruct(t.shape, batch.dtype), perturbed)
    cotangents = spec.loss and jax.eval_shape(spec.loss, *_typed_like(batch.live, (like,)), batch.tokens)
    saved: Saved = {}
    if (to_save := _worth_saving(spec, batch, wanted, cotangents)) is None:
        summary, gradients = bind(fused_p, spec, (like, wanted), batch)
    else:
        (summary, saved), gradients = bind(forward_p, spec, (like, to_save), batch), None
    proxy = jnp.zeros_like(batch.live, proxy_type.dtype)
    t_summary, t_proxy = jax.tree.map(lambda _: None, like), None
    if jax.tree.leaves(wanted):
        t_summary = bind(tangent_p, spec, _differentiable(like), batch, summary, saved, perturbed)
        if gradients is not None:
            t_proxy = _dot_by_row(batch.live, gradients, perturbed)
        elif spec.loss is not None:
            t_proxy = _dot_by_row(batch.live, spec.loss(summary, batch.tokens), t_summary)
    results = summary, proxy
    zeros = jax.tree.map(lambda x: ad.Zero(jax.typeof(x).to_tangent_aval()), results)
    is_leaf = lambda x: isinstance(x, ad.Zero)  # noqa: E731
    return jax.tree.leaves(results), jax.tree.leaves(combine((t_summary, t_proxy), zeros), is_leaf)


def _worth_saving(spec: Spec, batch: Batch, wanted: Inputs, loss: Summary | None) -> Saved | None:
    """The types of what the forward pass should save, or None if it should make the gradients of the known loss."""
    roles = [role for _, role in parts(wanted)]
    jacobian = jacobians.worth_keeping(spec, batch, wanted)
    if not roles or spec.statistic is None or not jax.eval_shape(lambda head: head.factors(), batch.heads[0]):
        return jacobian
    if (jacobian and (loss is None or jacobians.covers(jacobian, loss))) or any(r.tokens and r.vocab for r in roles):
        return jacobian
    can_keep = len(batch.heads) == 1 and spec.chooser is None and not spec.mapped_axes and batch.rows
    if can_keep and (kept := spec.backend.kept(spec, batch, wanted, loss)) is not None:
        return kept
    # To fuse sums the head's gradient over the rows now, so they must all get the same cotangent later.
    can_sum = all(role.is_row for role in roles) or (spec.one_total and spec.backend.can_fuse(wanted))
    return None if loss is not None and can_sum else {}


def _dot_by_row(live: Array, gradients: Any, tangents: Any) -> Array:
    """`[N]`: the dot product of each row's own arrays. That of the shared arrays goes to the first live row."""
    terms = []

    def add(gradient: Array, role: Role, tangent: Array) -> None:
        product = gradient * tangent.astype(gradient.dtype)
        if role.tokens:
            terms.append(product.sum(axis=range(1, product.ndim)))
        else:
            terms.append(jnp.where(jnp.arange(len(live)) == jnp.argmax(live), product.sum(), 0))

    map_parts(add, gradients, tangents)
    return where_rows(live, functools.reduce(jnp.add, terms), 0)


def _tangent_transpose(cotangents: Sequence[Any], *leaves: Any, call: Call) -> list:
    batch, summary, saved, tangents = call.unflatten([x.aval if ad.is_undefined_primal(x) else x for x in leaves])
    given = jax.tree.unflatten(call.results, [None if isinstance(ct, ad.Zero) else ct for ct in cotangents])
    gradients: list = [None] * len(jax.tree.leaves(tangents))
    if jax.tree.leaves(given):
        saved = saved if jacobians.covers(saved, given) else {}
        batch = with_cotangents(batch, summary, given)
        gradients = jax.tree.leaves(bind(backward_p, call.spec, tangents, batch, saved))
    linear = list(map(ad.is_undefined_primal, leaves))
    padded = [None] * (len(leaves) - len(gradients)) + gradients
    return [gradient if is_linear else None for gradient, is_linear in zip(padded, linear, strict=True)]


def _drop_what_is_not_used(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    """When the backward pass turns out to need the tiles again, the forward pass need not save anything."""
    eqn = next(x for x in others if isinstance(x, JaxprEqn))  # Its place differs between versions of JAX.
    call: Call = eqn.params["call"]
    count = len(jax.tree.leaves(call.like[0]))
    if not any(used):
        return [False] * len(eqn.invars), None
    if not any(used[count:]):
        call = Call(call.spec, call.arguments, jax.tree.structure((call.like[0], {})), call.types[:count])
        eqn = eqn.replace(params={"call": call}, outvars=eqn.outvars[:count])
    return [True] * len(eqn.invars), eqn


def _differentiable(summary: Summary) -> Summary:
    """Without the peaks and the choice, which are constants to autodiff."""
    return Summary(tuple(m._replace(peak=None) for m in summary.moments), summary.picked)


def _typed_like(x: Array, tree: Any) -> Any:
    return jax.tree.map(lambda like: jnp.zeros_like(x, like.dtype, shape=like.shape), tree)


ad.primitive_jvps[sweep_p] = _sweep_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
partial_eval.dce_rules[forward_p] = _drop_what_is_not_used
