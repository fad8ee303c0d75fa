"""Trace a call that involves Flax NNX modules, which refuse to change inside a trace that they were not made in."""

import functools
import inspect
import sys
import types
from typing import Any

import jax


class ModuleCall:
    """Calls `fn(*args, **kwargs)` with a copy of each NNX module in it, which may be `fn` itself.

    The copies can change freely inside a trace. `commit` then writes their changes back to the originals.
    """

    def __init__(self, fn: Any, *args: Any, **kwargs: Any):
        self._nnx: Any = sys.modules.get("flax.nnx")  # If it has not been imported, no module can exist.
        while isinstance(fn, functools.partial):
            args, kwargs, fn = (*fn.args, *args), fn.keywords | kwargs, fn.func
        self._method = fn.__func__ if inspect.ismethod(fn) else None
        self._call = fn.__self__ if inspect.ismethod(fn) else fn, args, kwargs
        self._modules = list(filter(self._is_module, jax.tree.leaves(self._call, self._is_module)))

    def __call__(self, *more: Any) -> tuple[Any, Any]:
        """Makes the call, with `more` after the other arguments. Returns its result and the variables that it set."""
        if not self._modules:
            return self._apply(self._call, more), None
        nnx = self._nnx
        copies = nnx.merge(*nnx.split(self._modules), copy=True)
        before, each = {id(x): x for x in jax.tree.leaves(copies)}, iter(copies)
        call = jax.tree.map(lambda x: next(each) if self._is_module(x) else x, self._call, is_leaf=self._is_module)
        result = self._apply(call, more)
        return result, nnx.state(copies, lambda _, x: any(id(leaf) not in before for leaf in jax.tree.leaves(x)))

    def commit(self, changes: Any) -> None:
        if jax.tree.leaves(changes):
            self._nnx.update(self._modules, changes)

    def annotation(self, array: Any) -> tuple:
        """Returns the mesh axes that the variable holding `array` names for its dimensions, or () if none holds it."""
        if self._modules:
            for _, variable in self._nnx.to_flat_state(self._nnx.state(self._modules, self._nnx.Variable)):
                if any(leaf is array for leaf in jax.tree.leaves(variable)):
                    spec = jax.tree.leaves(self._nnx.get_partition_spec(variable))
                    return tuple(spec[0]) if len(spec) == 1 else ()
        return ()

    def _is_module(self, x: Any) -> bool:
        return self._nnx is not None and isinstance(x, self._nnx.Module | self._nnx.Rngs)

    def _apply(self, call: Any, more: tuple) -> Any:
        owner, args, kwargs = call
        return (types.MethodType(self._method, owner) if self._method else owner)(*args, *more, **kwargs)
