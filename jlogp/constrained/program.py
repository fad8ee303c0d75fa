"""Compile a traced program once, however often it is traced and whichever arrays it captures."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jlogp._base.closures import structure

MOST_PROGRAMS = 128


class Trace:
    """One trace of `fn(*args)`, as a jaxpr that takes the arrays which `fn` captured as its first arguments."""

    def __init__(self, fn: Callable[..., Any], *args: Any):
        # JAX remembers the trace of a function object, so this one is new each time.
        traced, results = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
        evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
        self.captured = list(traced.consts)
        self.jaxpr = jax.make_jaxpr(evaluate)(self.captured, *jax.tree.leaves(args)).jaxpr
        self.results = jax.tree.structure(results)
        self.may_be_differentiated = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((self.captured, args)))

    def compiled(self) -> Callable[..., Any]:
        """Returns a jitted function of the captured arrays and the arguments' leaves. Equal traces share one.

        It keeps none of the arrays alive. If they were constants of the program instead, the weights of even a 135M
        model would make compilation several times slower.
        """
        return _compile(_Steps(self.jaxpr, self.results, self.may_be_differentiated))

    def held_by_inner_jits(self) -> list[Any]:
        """Returns the arrays that a `jax.jit` inside the function captured when JAX first traced it."""
        return list(_inner_constants(self.jaxpr, set()))


class _Steps:
    """A cache key that is equal for jaxprs that compute the same."""

    def __init__(self, jaxpr: Any, results: Any, with_rules: bool):
        self.jaxpr, self.results = jaxpr, results
        self.key = results, with_rules, structure(jaxpr, with_rules)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Steps) and self.key == other.key

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _compile(steps: _Steps) -> Callable[..., Any]:
    def constrained(*inputs: Any) -> Any:
        return jax.tree.unflatten(steps.results, jax.core.eval_jaxpr(steps.jaxpr, [], *inputs))

    return jax.jit(constrained)


def _inner_constants(jaxpr: Any, seen: set[int]) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        for x in eqn.params.values():
            yield from getattr(x, "consts", ())
        for inner in jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from _inner_constants(inner, seen)
