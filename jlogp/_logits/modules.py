"""Flax NNX modules in a traced call. They refuse to change under a trace that began after they were made."""

import functools
import inspect
import sys
import types
from typing import Any

import jax


class ModuleCall:
    """`fn(*args, **kwargs)` on copies of the modules in it, such as `fn` itself. `commit` hands their changes back."""

    def __init__(self, fn: Any, *args: Any, **kwargs: Any):
        self._nnx: Any = sys.modules.get("flax.nnx")  # If nobody has imported it, there is no module.
        while isinstance(fn, functools.partial):
            args, kwargs, fn = (*fn.args, *args), fn.keywords | kwargs, fn.func
        self._method = fn.__func__ if inspect.ismethod(fn) else None
        self._call = fn.__self__ if inspect.ismethod(fn) else fn, args, kwargs
        self._modules = list(filter(self._is_module, jax.tree.leaves(self._call, self._is_module)))

    def __call__(self, *more: Any) -> tuple[Any, Any]:
        """The result, with `more` after the other arguments, and the variables that the call has set."""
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
        """The mesh axes that a module's variable names for each axis of `array`. Empty if it is in no variable."""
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
