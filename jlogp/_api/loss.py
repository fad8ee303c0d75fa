"""A per-token loss of the statistics, with its gradient formed while each block's logits are at hand."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Call, Options, checked_call, live_tokens
from jlogp._api.logprobs import label_stats, stats_of
from jlogp._base.axes import automatic, mesh_of
from jlogp._base.closures import Closure, close
from jlogp._base.graph import Scope
from jlogp._base.shapes import as_array, check_per_token, check_shape, is_float, where_rows
from jlogp._base.steps import Steps, peel
from jlogp._logits.lazy import Logits
from jlogp._logits.tokens import spread_tokens
from jlogp._mesh.shard import replicated
from jlogp._mesh.split import manual_axes
from jlogp._sweep.batch import Tokens
from jlogp._sweep.moments import ENTROPY, Moments
from jlogp._sweep.normalise import TokenStats
from jlogp._sweep.spec import Summary
from jlogp._sweep.sweeper import Sweeper


def token_loss(
    loss_fn: Callable[..., Array],
    logits: Logits | ArrayLike,
    labels: ArrayLike,
    *per_token: Any,
    **options: Unpack[Options],
) -> tuple[Array, TokenStats]:
    """The sum of `loss_fn(stats, *per_token)` over live tokens, and the statistics.

    The result and its gradients are those of `token_stats` followed by the sum, but if `loss_fn` treats each
    token alone, a trained head costs three matmuls, not four.

    Args:
        loss_fn: From `TokenStats` and `per_token` to a loss of the labels' shape. It may close over parameters.
        logits: `[..., V]`, an array or `LazyLogits`.
        labels: `[...]`. A negative one is ignored.
        *per_token: Scalars, or arrays with a value for each sequence or token. `loss_fn` gets them spread over the
            tokens. An ignored token's may be NaN.
        **options: `mask`, `temperature`, `vocab_size`, `vocab_axis` and `implementation`.
    """
    call = checked_call(options, logits=logits).with_labels(labels)
    extras = jax.tree.map(as_array, per_token, is_leaf=lambda x: isinstance(x, list))
    for path, x in jax.tree.leaves_with_path(extras):
        check_per_token(f"per_token{jax.tree_util.keystr(path)}", x, call.shape, trailing=True)
    call.check_values()
    like = _stats.eval_shape(call)
    live, extras = _spread(call, extras, jax.typeof(like.logprobs).sharding.spec)

    def losses(stats: TokenStats) -> Array:
        result = jnp.asarray(loss_fn(stats, *extras))
        check_shape("loss_fn's result", result, call.shape, "one loss for each token, not yet summed")
        return result.astype(like.logprobs.dtype)

    return _total(call, close(losses, like)[0], live)


_stats = jax.jit(lambda call: call.run(label_stats))


@functools.partial(jax.jit, static_argnums=2)
def _spread(call: Call, extras: Any, spec: jax.P) -> tuple[Array, Any]:
    """Which tokens are live, and the extras with a value for each token."""

    def spread(live: Array, extras: Any) -> tuple[Array, Any]:
        live, extras = spread_tokens((live, extras), call.shape)
        # An ignored token's value stays, as a divisor must, unless it is not finite.
        keep = lambda x: jnp.where(where_rows(live, jnp.ones_like(x, bool), jnp.isfinite(x)), x, 0)  # noqa: E731
        return live, jax.tree.map(lambda x: keep(x) if is_float(x) else x, extras)

    arrays = replicated((live_tokens(call.tokens).live, extras), manual_axes(call.heads, call.spec.vocab_axes))
    return automatic(spread, mesh_of(call), spec, *arrays)


@jax.jit
def _total(call: Call, losses: Closure, live: Array) -> tuple[Array, TokenStats]:
    scope, mesh = Scope(losses.program.jaxpr), mesh_of(call)
    (steps, sources), fields = peel(*scope.outputs), scope.inputs[-len(TokenStats._fields) :]
    spec = scope.jaxpr.invars[-1].aval.sharding.spec
    others = [value for value in sources if value not in fields]

    def read(stats: Any, values: list) -> list[Array]:
        found = scope.run([*losses.captured, *stats], values)[1]
        return automatic(lambda found: [jnp.broadcast_to(x, call.shape) for x in found], mesh, spec, found)

    if scope.jaxpr.effects or any(value.ancestors().intersection(fields) for value in others):
        # The loss mixes tokens, or it logs or communicates, so it needs all the statistics first.
        stats = _stats(call)
        return automatic(functools.partial(_live_losses, steps), mesh, spec, live, read(stats, sources)).sum(), stats
    places = tuple(
        TokenStats._fields[fields.index(value)] if value in fields else others.index(value) for value in sources
    )
    operands = read(jax.tree.map(jnp.zeros_like, jax.eval_shape(_stats, call)), others)
    by_token, stats = call.with_tokens(extras=operands).run(_losses_and_stats, _TokenLoss(steps, places))
    return by_token.sum(), stats


@dataclasses.dataclass(frozen=True)
class _TokenLoss:
    """A loss that treats each token alone. Each input is a field of the statistics, or one of the tokens' extras."""

    steps: Steps
    inputs: tuple[str | int, ...]

    def __call__(self, stats: TokenStats, tokens: Tokens) -> Array:
        inputs = [getattr(stats, key) if isinstance(key, str) else tokens.extras[key] for key in self.inputs]
        return _live_losses(self.steps, tokens.live, inputs)

    def cotangents(self, summary: Summary, tokens: Tokens) -> Summary:
        (rest,) = summary.moments

        def total(total: Array, weighted: Array | None, picked: Array) -> Array:
            return self(stats_of(Summary((rest._replace(total=total, weighted=weighted),), picked)), tokens).sum()

        weighted = rest.weighted if "entropy" in self.inputs else None
        *d_sums, d_picked = jax.grad(total, (0, 1, 2))(rest.total, weighted, summary.picked)
        return Summary((Moments(None, *d_sums),), d_picked)


def _losses_and_stats(sweeper: Sweeper, loss: _TokenLoss) -> tuple[Array, TokenStats]:
    summary, proxy = sweeper.summarize_for(loss.cotangents, ENTROPY)
    stats = stats_of(summary)
    return loss(lax.stop_gradient(stats), sweeper.tokens) + proxy, stats


def _live_losses(steps: Steps, live: Array, inputs: Sequence[Array]) -> Array:
    """0 for an ignored token. Its loss may be NaN, and so may its derivatives, which are cut off at every input."""
    (losses,) = steps([where_rows(live, x, lax.stop_gradient(x)) if is_float(x) else x for x in inputs])
    return jnp.where(live, losses, 0)
