"""Sum a per-token loss, and form its gradient while each block of logits is still in memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._api.call import Call, Options, checked_call, live_tokens
from jlogp._api.keywords import lists_options, with_defaults
from jlogp._api.logprobs import label_stats, stats_of
from jlogp._base.axes import automatic, mesh_of
from jlogp._base.closures import Closure, close
from jlogp._base.graph import Scope
from jlogp._base.scopes import scoped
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


@lists_options
@scoped
def token_loss(
    loss_fn: Callable[..., Array],
    logits: Logits | ArrayLike,
    labels: ArrayLike,
    *per_token: Any,
    **options: Unpack[Options],
) -> tuple[Array, TokenStats]:
    """Sums a per-token loss over the tokens that are not ignored.

    The value and its gradients are always those of `token_stats`, then `loss_fn`, then a sum. The gain is in speed. If
    each token's loss is an elementwise function of that token's own statistics, and only the total is differentiated,
    the gradient is formed during the forward pass. Training the head then takes three matmuls of its size in place of
    four, and holds the head's gradient in float32 meanwhile. A `scratch_bytes` with no room for that makes it four.

    Args:
        loss_fn: A function `loss_fn(stats, *per_token)` that returns one loss for each token, `[...]`, not yet summed.
            `stats` is the `TokenStats` of the whole batch, with zeros for ignored tokens. Gradients reach any
            parameters that it closes over.
        logits: `[..., V]`, an array or a `LazyLogits`.
        labels: Token ids `[...]`, aligned with the logits as for `token_logprobs`. A negative label is ignored.
        *per_token: Further arguments of `loss_fn`, such as advantages. Each is a scalar, or has one value for each
            sequence or token, and is broadcast to `[...]` first. At an ignored token, NaN and infinities become 0.
        **options: `mask`, `temperature` and the other keywords that `jlogp.Options` explains.

    Returns:
        The total, a scalar, and the `TokenStats`. For a mean, divide the total by the number of tokens that count.

    Raises:
        ValueError: If `loss_fn` does not return one loss for each token, a shape does not fit, a label is past the
            vocabulary, or an option is out of range. Under `jit`, a bad value gives NaN.
        TypeError: If the logits are not floats, the labels are not integers, or a keyword is unknown.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> def weighted_cross_entropy(stats, weights):
        ...     return -weights * stats.logprobs
        >>> total, stats = jlogp.token_loss(weighted_cross_entropy, jnp.zeros((2, 4)), [1, 3], [1.0, 0.5])
        >>> print(total.round(2))
        2.08
    """
    call = checked_call(with_defaults(**options), logits=logits).with_labels(labels)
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
    """Returns which tokens are live, and the `extras` broadcast to one value for each token."""

    def spread(live: Array, extras: Any) -> tuple[Array, Any]:
        live, extras = spread_tokens((live, extras), call.shape)
        # An ignored token keeps a finite value, because zeroing it would break a loss that divides by it.
        keep = lambda x: jnp.where(where_rows(live, jnp.ones_like(x, bool), jnp.isfinite(x)), x, 0)  # noqa: E731
        return live, jax.tree.map(lambda x: keep(x) if is_float(x) else x, extras)

    arrays = replicated((live_tokens(call.tokens).live, extras), manual_axes(call.heads, call.spec.vocab_axes))
    return automatic(spread, mesh_of(call), spec, *arrays)


@jax.jit
def _total(call: Call, losses: Closure, live: Array) -> tuple[Array, TokenStats]:
    """Sums the losses. If `losses` treats each token alone, it runs inside the sweep, and otherwise after it."""
    scope, mesh = Scope(losses.program.jaxpr), mesh_of(call)
    (steps, sources), fields = peel(*scope.outputs), scope.inputs[-len(TokenStats._fields) :]
    spec = scope.jaxpr.invars[-1].aval.sharding.spec
    others = [value for value in sources if value not in fields]

    def read(stats: Any, values: list) -> list[Array]:
        found = scope.run([*losses.captured, *stats], values)[1]
        return automatic(lambda found: [jnp.broadcast_to(x, call.shape) for x in found], mesh, spec, found)

    if scope.jaxpr.effects or any(value.ancestors().intersection(fields) for value in others):
        # The loss mixes tokens, or has an effect such as printing or a collective, so it cannot run block by block.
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
    """A loss that treats each token alone, as steps that can run on any block of tokens.

    Attributes:
        steps: The elementwise operations of the loss.
        inputs: For each input of the steps, the name of a field of `TokenStats` or an index into `Tokens.extras`.
    """

    steps: Steps
    inputs: tuple[str | int, ...]

    def __call__(self, stats: TokenStats, tokens: Tokens) -> Array:
        inputs = [getattr(stats, key) if isinstance(key, str) else tokens.extras[key] for key in self.inputs]
        return _live_losses(self.steps, tokens.live, inputs)

    def cotangents(self, summary: Summary, tokens: Tokens) -> Summary:
        """Differentiates the block's total loss with respect to the sums and the label logits in `summary`."""
        (rest,) = summary.moments

        def total(total: Array, weighted: Array | None, picked: Array) -> Array:
            return self(stats_of(Summary((rest._replace(total=total, weighted=weighted),), picked)), tokens).sum()

        weighted = rest.weighted if "entropy" in self.inputs else None
        *d_sums, d_picked = jax.grad(total, (0, 1, 2))(rest.total, weighted, summary.picked)
        return Summary((Moments(None, *d_sums),), d_picked)


def _losses_and_stats(sweeper: Sweeper, loss: _TokenLoss) -> tuple[Array, TokenStats]:
    """The losses get their values from the statistics, and their gradient from `proxy`, whose value is zero."""
    summary, proxy = sweeper.summarize_for(loss.cotangents, ENTROPY)
    stats = stats_of(summary)
    return loss(lax.stop_gradient(stats), sweeper.tokens) + proxy, stats


def _live_losses(steps: Steps, live: Array, inputs: Sequence[Array]) -> Array:
    """Evaluates the loss, with 0 for ignored tokens. Their derivatives may be NaN, so each input blocks them."""
    (losses,) = steps([where_rows(live, x, lax.stop_gradient(x)) if is_float(x) else x for x in inputs])
    return jnp.where(live, losses, 0)
