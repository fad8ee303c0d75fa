"""Get lazy logits from any model, without changing the model."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jlogp._base.axes import Axes, as_axes
from jlogp._logits.cutting import Cutter
from jlogp._logits.heads import innermost, with_innermost
from jlogp._logits.lazy import LazyLogits
from jlogp._logits.modules import ModuleCall
from jlogp._logits.tracing import cut_head


def defer(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model so that it returns `LazyLogits` in place of its logits.

    Each call traces `fn` and runs it up to the matmul of its output head. That matmul and whatever follows it, such as
    a bias or a soft-cap, are kept as a formula that jlogp's functions evaluate one tile at a time. The values are those
    of the model's own logits, with its casts and roundings. Gradients reach the arguments and everything that `fn`
    closes over. Since tracing takes time, call the result inside your `jax.jit`.

    Args:
        fn: An NNX or Equinox module, a Linen module's `apply`, or any other function. Its logits `[..., V]` must be its
            result or the first pytree leaf of its result. If they come later, as in a dict whose keys sort otherwise,
            wrap it in a function that returns them first.

    Returns:
        A function with the arguments of `fn`. It returns what `fn` does, except that the logits are a `LazyLogits`.

    Raises:
        ValueError: From the returned function, if the logits cannot be computed a few columns at a time, as when the
            model ends in `log_softmax`. The message names the operation that is in the way.
        TypeError: From the returned function, if the first leaf of the result is not a floating-point array.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> table, tokens = jnp.ones((1000, 8)), jnp.array([[4, 7, 2]])
        >>> def model(tokens):
        ...     return table[tokens] @ table.T, "cache"
        >>> logits, cache = jlogp.defer(model)(tokens)
        >>> logits.shape, cache
        ((1, 3, 1000), 'cache')
        >>> print(jlogp.token_logprobs(logits[:, :-1], tokens[:, 1:]).round(2))
        [[-6.91 -6.91]]
    """

    @functools.wraps(fn, updated=())
    def deferred(*args: Any, **kwargs: Any) -> Any:
        call = ModuleCall(fn, *args, **kwargs)
        try:
            head, with_logits, cutter = cut_head(lambda: _unless_lazy(call()))
        except _AlreadyLazyError:
            return fn(*args, **kwargs)
        vocab_axes, depth_axes = _shown_axes(cutter, call)
        head = with_innermost(head, innermost(head).replace(depth_axes=depth_axes))
        result, changes = with_logits(LazyLogits(head, vocab_axes=vocab_axes))
        call.commit(changes)
        return result

    return deferred


class _AlreadyLazyError(Exception):
    """Stops the trace of a function that returns `LazyLogits` by itself, such as a model with a `LoRAHead`."""


def _unless_lazy(result: Any) -> Any:
    if isinstance(next(iter(jax.tree.leaves(result, lambda x: isinstance(x, LazyLogits))), None), LazyLogits):
        raise _AlreadyLazyError
    return result


def _shown_axes(cutter: Cutter, call: ModuleCall) -> tuple[Axes, Axes]:
    """Returns the mesh axes that split the vocabulary, and those that split the largest weight's other dimensions.

    Auto axes are not part of an array's type, so they are read from a sharding constraint in the model, from the
    sharding of a concrete weight, or from the annotation of an NNX variable.
    """
    vocab, depth = list(cutter.constraints), []
    for value, view in sorted(cutter.leaves, key=lambda leaf: -math.prod(leaf[0].shape)):
        role, array = view.role(value.shape), value.constant
        if role.vocab is not None and role.rank == len(value.shape) and array is not None:
            placement = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
            spec = (*getattr(placement, "spec", ()),) or call.annotation(array)
            axes = [as_axes(names) for names in (*spec, *[None] * role.rank)[: role.rank]]
            vocab.append(axes.pop(role.vocab))
            depth.append(sum(axes, ()))
    return next(filter(None, vocab), ()), next(iter(depth), ())
