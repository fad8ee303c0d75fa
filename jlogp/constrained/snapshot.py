"""Record everything that a Python callable can read, to tell later whether an earlier trace of it is still valid."""

import functools
import gc
import logging
import sys
import types
import weakref
from collections.abc import Hashable
from typing import Any, Literal

import jax
import numpy as np
from jax.tree_util import PyTreeDef

MOST_OBJECTS = 200_000  # Looking through more than this takes about as long as tracing a model.

# The code of these packages holds no model's weights, although their objects may.
_LIBRARIES = sys.stdlib_module_names | {"chex", "flax", "jax", "jaxlib", "jlogp", "ml_dtypes", "numpy"}
_VALUES = (type(None), int, str, bytes, np.dtype, jax.sharding.Mesh, jax.sharding.Sharding, logging.Logger)
_CONTAINERS = (tuple, list, set, frozenset, types.MethodType, types.CellType)
_JITTED = type(jax.jit(abs))
# Python and Flax call these methods without the model's own code naming them.
_IMPLICIT = ("__call__", "__getattr__", "__getitem__", "__iter__", "__init__", "__jax_array__", "setup")


class Snapshot:
    """A record of the objects that `root` can reach through closures, global names, attributes and containers.

    Attributes:
        key: A hashable summary. Two snapshots have equal keys if they found the same code, values and arrays, provided
            that those arrays are still alive.
        arrays: The JAX and NumPy arrays that were found, keyed by `id`. A NumPy view is recorded as its `owner`.
        is_whole: False if the search gave up because there were too many objects.
        has_hidden_state: True if something, such as a NumPy array, could change without changing the key.
    """

    def __init__(self, root: Any):
        self.arrays: dict[int, Any] = {}
        self.has_hidden_state = False
        self._key: list[Hashable] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # It keeps each object alive, so that no other takes its id.
        self._names = dict.fromkeys(_IMPLICIT)  # These are the names that the code seen so far uses.
        self._unnamed: dict[str, list[Any]] = {}  # These members of classes and modules wait for code to name them.
        self._waiting = [root]
        while self._waiting and len(self._key) < MOST_OBJECTS:
            self._key.append(self._visit(self._waiting.pop()))
        self.key, self.is_whole = tuple(self._key), not self._waiting

    def _visit(self, x: Any) -> Hashable:
        """Queues the objects that `x` refers to, and returns what `x` itself adds to the key."""
        kind: Any = type(x)
        role = _role(kind)
        if role == "value":
            return kind, x
        if role == "number":  # Its bits tell 0.0 from -0.0, and make NaN equal to itself.
            return kind, np.asarray(x).tobytes()
        if id(x) in self._seen:
            return self._seen[id(x)][0]
        self._seen[id(x)] = len(self._seen), x
        if role == "opaque":
            self.has_hidden_state = True
            if issubclass(kind, np.ndarray):
                self.arrays[id(owner(x))] = owner(x)
            return None
        if role == "array":
            self.arrays[id(x)] = x
            return kind, id(x)
        if kind is types.FunctionType:
            identity, parts = x.__code__, self._function_parts(x)
        elif issubclass(kind, (type, types.ModuleType)):
            identity, parts = x, self._namespace_parts(x)
        else:
            identity, parts = _describe(x)
        self._waiting += parts
        return kind, identity, len(parts)

    def _function_parts(self, fn: Any) -> list[Any]:
        parts = [fn.__closure__, fn.__defaults__, fn.__kwdefaults__, vars(fn)]
        if not _is_library(fn.__globals__.get("__name__")):
            for name in _names_in(fn.__code__):
                self._names[name] = None
                parts += [fn.__globals__.get(name), *self._unnamed.pop(name, ())]
        return parts

    def _namespace_parts(self, x: Any) -> list[Any]:
        """Lists the members of a class or module that some code names. Following all would lead to every package."""
        if _is_library(x.__module__ if isinstance(x, type) else x.__name__):
            return []
        members, bases = vars(x), x.__bases__ if isinstance(x, type) else ()
        for name in [name for name in members if name not in self._names]:
            self._unnamed.setdefault(name, []).append(members[name])
        return [*bases, *(value for name, value in members.items() if name in self._names)]


def owner(x: Any) -> Any:
    """Returns a JAX array itself, or the NumPy array that `x` is a view of, since a trace may capture only a view."""
    if isinstance(x, jax.Array | jax.Ref):
        return x
    x = np.asarray(x)
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x


@functools.lru_cache(maxsize=1024)
def _role(kind: type) -> Literal["value", "number", "array", "opaque", "object"]:
    if issubclass(kind, _VALUES):
        return "value"
    if issubclass(kind, (float, complex, np.generic)):
        return "number"
    if kind in (bytearray, *weakref.ProxyTypes) or issubclass(kind, jax.core.Tracer):
        return "opaque"
    if issubclass(kind, jax.Array):
        return "array"
    return "opaque" if hasattr(kind, "__array__") and not hasattr(kind, "__jax_array__") else "object"


def _describe(x: Any) -> tuple[Hashable, list[Any]]:
    """Returns what identifies an object apart from the objects that it refers to, and a list of those."""
    kind = type(x)
    if kind in _CONTAINERS:
        return None, gc.get_referents(x)
    if issubclass(kind, dict):  # The garbage collector leaves out keys that are strings.
        return None, [*dict.keys(x), *gc.get_referents(x)]
    if kind is PyTreeDef:
        return None, [x.node_data(), *x.children()]
    if issubclass(kind, weakref.ref):
        return None, [x()]
    if kind is _JITTED:
        return None, [x.__wrapped__]  # Its other parts are its caches.
    if kind.__dictoffset__:
        return None, [object.__getattribute__(x, "__dict__"), *gc.get_referents(x)]
    parts = gc.get_referents(x)
    if hasattr(kind, "__slots__"):
        return None, parts
    return (id(x) if parts else _Itself(x)), parts  # An object written in C may hold more than its parts.


class _Itself:
    """Compares an object by identity."""

    def __init__(self, x: Any):
        self.x = x

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.x is other.x

    def __hash__(self) -> int:
        return id(self.x)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """Lists the globals and attributes that `code` names, and its string constants, which it may pass to `getattr`."""
    strings = (const for const in code.co_consts if isinstance(const, str) and const.isidentifier())
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names_in(const))
    return tuple(dict.fromkeys((*code.co_names, *strings, *inner)))


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES
