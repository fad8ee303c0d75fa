"""Lazy logits from any model."""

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
    """A function that gives the result of `fn`, but with `LazyLogits` in place of its logits.

    Each call traces `fn`, runs it as far as the head's matmul, and keeps the rest as a formula for one tile. The
    values are those of the model's own logits, with its casts and roundings. Gradients reach the arguments and all
    that `fn` closes over.

    Args:
        fn: A model or any other function. Its logits `[..., V]` are its result, or the first leaf of its result.

    Returns:
        A function with the same arguments. Calling it raises `ValueError`, with the name of the operation in the way,
        if the logits cannot be computed a few columns at a time.

    Example:
        >>> import jax.numpy as jnp, jlogp
        >>> table = jnp.ones((1000, 8))
        >>> model = lambda tokens: (jnp.tanh(table[tokens]) @ table.T, "cache")
        >>> tokens = jnp.array([[4, 7, 2]])
        >>> logits, cache = jlogp.defer(model)(tokens)
        >>> jlogp.token_logprobs(logits[:, :-1], tokens[:, 1:]).shape
        (1, 2)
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
    """Ends the trace of a function that needs no deferring, such as a model with a `LoRAHead`."""


def _unless_lazy(result: Any) -> Any:
    if isinstance(next(iter(jax.tree.leaves(result, lambda x: isinstance(x, LazyLogits))), None), LazyLogits):
        raise _AlreadyLazyError
    return result


def _shown_axes(cutter: Cutter, call: ModuleCall) -> tuple[Axes, Axes]:
    """The mesh axes that split the vocabulary, and those that split the other dimensions of the largest weight.

    A sharding constraint, a weight's placement or its annotation may show them.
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
