"""Compile a traced program once, however often it is traced and whichever arrays it captures."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

MOST_PROGRAMS = 128
# Decoding takes no derivatives, and these rules are new objects in every trace.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}


class Trace:
    """One trace of `fn(*args)`. Two are equal if they take the same steps on their captured arrays and arguments."""

    def __init__(self, fn: Callable[..., Any], *args: Any):
        # JAX remembers the trace of a function object, so this one is new each time.
        traced, results = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
        evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
        self.captured = list(traced.consts)
        self.jaxpr = jax.make_jaxpr(evaluate)(self.captured, *jax.tree.leaves(args)).jaxpr
        self.results = jax.tree.structure(results)

    def compiled(self) -> Callable[..., Any]:
        """A jitted function of the captured arrays and then the arguments' leaves, which keeps none of them alive.

        As constants of the program, the weights of a 135M model would make compilation several times slower.
        """
        return _compile(_Steps(self.jaxpr, self.results))

    def held_by_inner_jits(self) -> list[Any]:
        """The arrays that a `jax.jit` inside the function captured, at whatever time JAX first traced it."""
        return list(_inner_constants(self.jaxpr, set()))


class _Steps:
    def __init__(self, jaxpr: Any, results: Any):
        self.jaxpr, self.results = jaxpr, results
        self.key = results, _steps(jaxpr, {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Steps) and self.key == other.key

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _compile(steps: _Steps) -> Callable[..., Any]:
    def constrained(*inputs: Any) -> Any:
        return jax.tree.unflatten(steps.results, jax.core.eval_jaxpr(steps.jaxpr, [], *inputs))

    return jax.jit(constrained)


def _steps(jaxpr: Any, known: dict[int, Hashable]) -> Hashable:
    """A jaxpr by value, with those nested in it. `known` has the nested ones that were met before."""

    def parameter(x: Any) -> Hashable:
        if type(x) in (tuple, list):
            return tuple(map(parameter, x))
        if not hasattr(x, "eqns"):
            return x
        if id(x) not in known:
            known[id(x)] = tuple(map(_value, getattr(x, "consts", ()))), _steps(getattr(x, "jaxpr", x), known)
        return known[id(x)]

    def operand(atom: Any) -> Hashable:
        return (atom.aval, _value(atom.val)) if isinstance(atom, Literal) else places[atom]

    places = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    steps: list[Hashable] = [tuple(var.aval for var in places)]
    for eqn in jaxpr.eqns:
        parameters = {name: parameter(x) for name, x in eqn.params.items() if name not in _DERIVATIVE_RULES}
        steps.append((eqn.primitive, eqn.ctx, *parameters.items(), *map(operand, eqn.invars)))
        for var in eqn.outvars:
            places[var] = len(places)
    return tuple(steps), tuple(map(operand, jaxpr.outvars))


def _value(x: Any) -> Hashable:
    # The jaxpr keeps a JAX array alive for as long as this is compared, so its id stands for it.
    return id(x) if isinstance(x, jax.Array | jax.Ref) else np.asarray(x).tobytes()


def _inner_constants(jaxpr: Any, seen: set[int]) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        for x in eqn.params.values():
            yield from getattr(x, "consts", ())
        for inner in jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from _inner_constants(inner, seen)
