"""A `jit` for loops around a step function, which runs on the weights that the function has now.

Under `jax.jit`, a function keeps whatever it closed over when it was first traced. Here a trace is reused only while
nothing that the function can read has changed. Otherwise the function is traced again, and the compiled program is
reused if the steps are the same.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jlogp.constrained.model import StepFn
from jlogp.constrained.program import Trace
from jlogp.constrained.snapshot import Snapshot, owner

MOST_ENTRIES = 8  # This many step functions, such as a policy's and a reference's, can take turns without tracing.


class _Entry(NamedTuple):
    """A trace that can be run again. It refers to JAX arrays weakly, so that replaced weights are freed."""

    compiled: Callable[..., Any]
    captured: list[Callable[[], Any]]
    reachable: list[weakref.ref]


@jax.tree_util.register_static
class _Cache:
    """The traces for one set of argument types, by the key of their `Snapshot`."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        self.once_reachable: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@functools.partial(jax.jit, static_argnums=0)
def _cache_for(static: Hashable, *args: Any) -> _Cache:
    """Makes JAX keep one `_Cache` for each set of argument types and each configuration, such as x64 or the mesh."""
    return _Cache()


def jit_with_current_weights(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `fn(static, step_fn, state, *args)`, where `step_fn` is any callable, whose weights may change."""

    def run(static: Hashable, step_fn: StepFn, state: Any, *args: Any) -> Any:
        weights, rest = _flatten(step_fn)
        cache = _cache_for.eval_shape((fn, static), weights, state, *args)
        inputs, hidden = jax.tree.leaves((weights, state, args)), (rest, jax.tree.structure(state))
        entry = cache.entries.get(Snapshot(hidden).key)
        if entry is not None and all(ref() is not None for ref in entry.reachable):
            return entry.compiled(*(get() for get in entry.captured), *inputs)

        def trace(wrap: Callable[[StepFn], StepFn]) -> Trace:
            return Trace(lambda weights, *args: fn(static, wrap(rest.unflatten(weights)), *args), weights, state, *args)

        # A first call may change what the function can read, by filling a cache, so the snapshot comes after it.
        traced, now = trace(lambda step_fn: step_fn), Snapshot(hidden)
        if _may_be_stale(traced, now, cache):
            traced = trace(jax.disable_jit())  # Inner jits and scans then run their Python functions again.
            if replaced := _replaced(traced, now, cache):
                raise ValueError(
                    f"step_fn computes with an array of shape {replaced[0].shape} that has since been replaced. "
                    "JAX remembers what a function closed over when it is given to jax.checkpoint or lax.cond, "
                    "so pass the weights to that function as arguments."
                )
        compiled = traced.compiled()
        _remember(cache, now, compiled, traced.captured)
        return compiled(*traced.captured, *inputs)

    return run


def _flatten(step_fn: StepFn) -> tuple[list[Any], Any]:
    """Splits a pytree, or a method of one, into its weights and the rest. Those weights change without a new trace."""
    if not callable(step_fn):
        raise TypeError(f"step_fn must be callable, but is a {type(step_fn).__name__}")
    exposed = Partial(step_fn.__func__, step_fn.__self__) if inspect.ismethod(step_fn) else step_fn
    kinds = Array | np.ndarray | np.generic | int | float if isinstance(step_fn, Partial) else Array | np.ndarray
    weights, rest = jax.tree.flatten(exposed)
    if all(isinstance(leaf, kinds) for leaf in weights):
        return weights, rest
    return jax.tree.flatten(Partial(lambda *args: step_fn(*args)))


def _is_concrete(x: Any) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer)


def _unreachable(traced: Trace, now: Snapshot) -> list[Any]:
    """Returns the arrays that the trace captured but the snapshot did not find."""
    return [x for x in map(owner, traced.captured) if id(x) not in now.arrays] if now.is_whole else []


def _replaced(traced: Trace, now: Snapshot, cache: _Cache) -> list[Any]:
    """Returns the captured arrays that the function could reach in an earlier call but cannot reach now."""
    return [x for x in _unreachable(traced, now) if id(x) in cache.once_reachable]


def _may_be_stale(traced: Trace, now: Snapshot, cache: _Cache) -> bool:
    """Whether some weights may come from an older trace, which a `jit` or `scan` inside the function remembers."""
    held = traced.held_by_inner_jits()
    if held and (now.arrays or now.has_hidden_state or not now.is_whole):
        return True
    return any(map(_is_concrete, [*held, *_unreachable(traced, now)])) or bool(_replaced(traced, now, cache))


def _remember(cache: _Cache, now: Snapshot, compiled: Callable[..., Any], captured: list[Any]) -> None:
    """Caches the compiled trace, unless it depends on something whose change a later snapshot would miss."""
    cache.once_reachable.update(now.arrays)
    # If the function can reach no NumPy array, then one in the trace is a constant that it computed, such as a rotary
    # table.
    is_explained = all(id(x) in now.arrays or not isinstance(x, Array | jax.Ref) for x in captured)
    if now.is_whole and not now.has_hidden_state and is_explained:
        getters: list[Any] = [weakref.ref(x) if id(x) in now.arrays else lambda x=x: x for x in captured]
        entry = _Entry(compiled, getters, [weakref.ref(x) for x in now.arrays.values()])
        cache.entries = dict([*cache.entries.items(), (now.key, entry)][-MOST_ENTRIES:])
