"""A Python function as a pytree: the arrays that it closes over are the leaves, so `jit` and `grad` can reach them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal


class Program:
    """A traced function. Two that do the same steps are equal, so a new lambda does not cause a new compilation."""

    def __init__(self, jaxpr: Any, results: Any):
        self._jaxpr = jaxpr
        self._results: Any = jax.tree.structure(results)

    def __call__(self, captured: Sequence[Array], *args: Any) -> Any:
        inputs, count = [*captured, *jax.tree.leaves(args)], len(self._jaxpr.constvars)
        return jax.tree.unflatten(self._results, jax.core.eval_jaxpr(self._jaxpr, inputs[:count], *inputs[count:]))

    @property
    def has_effects(self) -> bool:
        """Whether it prints, calls back, or communicates over a named axis."""
        return bool(self._jaxpr.effects)

    def reads(self, index: int) -> bool:
        """Whether the leaf of its arguments at `index`, counted from the end, is used."""
        var = self._jaxpr.invars[index]
        return any(var is atom for eqn in self._jaxpr.eqns for atom in eqn.invars)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program) or self._results != other._results:
            return False
        return self._jaxpr is other._jaxpr or self._steps == other._steps

    def __hash__(self) -> int:
        return hash((self._results, len(self._jaxpr.eqns)))

    @functools.cached_property
    def _steps(self) -> Hashable:
        return _structure(self._jaxpr)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    captured: list[Array]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        return self.program(self.captured, *args)


def close(fn: Callable[..., Any], *args: Any) -> tuple[Closure, Any]:
    """Trace `fn` for arguments of these types. Also returns the types of its results.

    Unlike `jax.closure_convert`, this traces anew each time and lifts out concrete arrays too: a module's parameters
    may have changed since the last call, and a head must not become a constant of the program.
    """
    traced, results = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    # Again, with those arrays as arguments, so that a cached program does not keep old parameters alive.
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    lifted = jax.make_jaxpr(evaluate)(traced.consts, *jax.tree.leaves(args))
    return Closure(list(traced.consts), Program(lifted.jaxpr, results)), results


def jit_with_captured_arguments(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` for `fn(static, *args)`, except that the arrays which it closes over are not compiled in.

    As constants, the weights of a 135M model make compilation several times slower. Unlike `close`, and like `jit`,
    it traces once: to trace a whole model takes longer than to run it.
    """

    def run(static: Hashable, *args: Any) -> Any:
        traced, results = jax.make_jaxpr(fn, static_argnums=0, return_shape=True)(static, *args)
        return call_jitted(Closure(list(traced.consts), Program(traced.jaxpr, results)), *jax.tree.leaves(args))

    return run


call_jitted = jax.jit(Closure.__call__)


def _structure(jaxpr: Any) -> Hashable:
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Hashable:
        return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else numbers[atom]

    steps = [tuple(var.aval for var in numbers)]
    for eqn in jaxpr.eqns:
        steps.append((eqn.primitive, tuple(sorted(eqn.params.items())), tuple(map(name, eqn.invars))))
        numbers |= {var: (len(steps), i) for i, var in enumerate(eqn.outvars)}
    return tuple(steps), tuple(map(name, jaxpr.outvars))
