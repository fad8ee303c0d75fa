"""A per-token loss of the statistics, with its gradient formed while each block's logits are at hand."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Options, Request, request
from jlogp._api.logprobs import label_stats, stats_of
from jlogp._api.normalise import TokenStats
from jlogp._base.axes import automatic, mesh_of
from jlogp._base.closures import Closure, call_jitted, close
from jlogp._base.shapes import as_array, check_per_token, check_shape
from jlogp._logits.lazy import LazyLogits, Logits
from jlogp._mesh import Shard, Tokens, manual_axes, replicated
from jlogp._sweep import Summary
from jlogp._sweep.moments import Entropy
from jlogp._sweep.rows import where_live


def token_loss(
    loss_fn: Callable[..., Array],
    logits: Logits | ArrayLike,
    labels: ArrayLike,
    *per_token: Any,
    **options: Unpack[Options],
) -> tuple[Array, TokenStats]:
    """The sum of `loss_fn(stats, *per_token)` over live tokens, and the statistics.

    The result and its gradients are those of `token_stats` followed by the sum, but a trained head costs three
    matmuls, not four, on a CPU or with `implementation="mosaic_gpu"`.

    Args:
        loss_fn: From `TokenStats` and `per_token` to a loss of the labels' shape. It may close over parameters.
        logits: `[..., V]`, an array or `LazyLogits`.
        labels: `[...]`. A negative one is ignored.
        *per_token: Scalars, or arrays with a value for each sequence or token. `loss_fn` gets them spread over the
            tokens. An ignored token's may be NaN.
        **options: `mask`, `temperature`, `vocab_size`, `vocab_axis` and `implementation`.
    """
    call = request(options, logits=logits).with_labels(labels)
    extras = jax.tree.map(as_array, per_token, is_leaf=lambda x: isinstance(x, list))
    for path, x in jax.tree.leaves_with_path(extras):
        check_per_token(f"per_token{jax.tree_util.keystr(path)}", x, call.shape, trailing=True)
    like = jax.eval_shape(lambda: call.run(label_stats, None, Entropy()))
    live, extras = _spread(
        replicated(Tokens(call.mask, None, call.labels, extras), manual_axes(call.logits, call.vocab_axes)),
        call.shape,
        mesh_of(call.logits),
        jax.typeof(like.logprobs).sharding.spec,
    )

    def total(stats: TokenStats) -> Array:
        losses = jnp.asarray(loss_fn(stats, *extras))
        check_shape("loss_fn's result", losses, call.shape, "one loss for each token, not yet summed")
        return jnp.sum(losses, where=live, dtype=like.logprobs.dtype)

    objective, _ = close(total, like)
    if _can_fuse(call, objective):
        stats = call.run(_predicting_stats, None, call.shape, shared=objective)
    else:
        stats = call.run(label_stats, None, Entropy())
    return call_jitted(objective, stats), stats


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _spread(tokens: Tokens, shape: tuple[int, ...], mesh: Any, spec: Any) -> tuple[Array, Any]:
    def spread(tokens: Tokens) -> tuple[Any, Any]:
        live, _, _, extras = tokens.spread(shape)

        def keep(x: Array) -> Array:
            """An ignored token's value stays, as a divisor must, unless it is not finite. It gets no gradient."""
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            return where_live(live, x, lax.stop_gradient(jnp.where(jnp.isfinite(x), x, 0)))

        return live, jax.tree.map(keep, extras)

    return automatic(spread, mesh, spec, tokens)


def _can_fuse(call: Request, objective: Closure) -> bool:
    """The loss runs inside the loop over blocks, so it needs whole rows on one device, and may not communicate."""
    mesh, (logits,) = mesh_of((call.logits, call.labels, call.mask, call.temperature, objective)), call.logits
    on_one_device = not call.vocab_axes and len(mesh.manual_axes) == len(mesh.axis_names)
    return on_one_device and isinstance(logits, LazyLogits) and not objective.program.has_effects


def _predicting_stats(
    shard: Shard, inputs: tuple[Array, None], objective: Closure, shape: tuple[int, ...]
) -> TokenStats:
    predict = jax.tree_util.Partial(functools.partial(_cotangents, shape), objective, shard.live)
    return label_stats(shard.predicting(predict), inputs, None, Entropy())


def _cotangents(shape: tuple[int, ...], objective: Closure, live: Array, summary: Summary) -> Summary:
    (rest,) = summary.moments
    if not objective.program.reads(TokenStats._fields.index("entropy") - len(TokenStats._fields)):
        rest = rest._replace(weighted=None)

    def total(rest: Any, picked: Array) -> Array:
        stats = stats_of(rest._replace(peak=lax.stop_gradient(rest.peak)), picked)
        return objective(jax.tree.map(lambda x: jnp.where(live, x, 0).reshape(shape), stats))

    d_rest, d_picked = jax.grad(total, argnums=(0, 1))(rest, summary.picked)
    return Summary((d_rest,), d_picked, None)
