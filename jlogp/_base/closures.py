"""Turn a Python function into a pytree whose leaves are the arrays it closes over, so `jit` and `grad` reach them."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jlogp._base.graph import Scope, linearised
from jlogp._base.shapes import is_float


class Program:
    """A traced function. Programs with the same equations are equal, so a new lambda does not compile again."""

    def __init__(self, jaxpr: Any, results: Any):
        self.jaxpr = jaxpr
        self._results: Any = jax.tree.structure(results)

    def __call__(self, captured: Sequence[Array], *args: Any) -> Any:
        inputs, count = [*captured, *jax.tree.leaves(args)], len(self.jaxpr.constvars)
        return jax.tree.unflatten(self._results, jax.core.eval_jaxpr(self.jaxpr, inputs[:count], *inputs[count:]))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program) or self._results != other._results:
            return False
        return self.jaxpr is other.jaxpr or structure(self.jaxpr) == structure(other.jaxpr)

    def __hash__(self) -> int:
        return hash((self._results, len(self.jaxpr.eqns)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A callable pytree: a static `program`, and the arrays that the original function `captured`."""

    captured: list[Array]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        return self.program(self.captured, *args)


def close(fn: Callable[..., Any], *args: Any) -> tuple[Closure, Any]:
    """Traces `fn` for arguments of these types. Returns it as a `Closure`, and the types of its results.

    Unlike `jax.closure_convert`, this traces again at every call, and also turns concrete arrays and Python floats into
    leaves. A module's parameters or a coefficient can then change between calls without causing a new compilation.
    """
    traced, results = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    atoms = [*(atom for eqn in traced.jaxpr.eqns for atom in eqn.invars), *traced.jaxpr.outvars]
    numbers: dict[int, Any] = {id(atom): atom for atom in atoms if isinstance(atom, Literal) and is_float(atom.aval)}

    def evaluate(consts: list, values: list, args: list) -> list:
        scope, lifted = Scope(traced), dict(zip(numbers, values, strict=True))
        scope.consts = consts
        return scope.run(args, literal=lambda atom: lifted.get(id(atom), atom.val))[0]

    # Trace again with the arrays and floats as arguments, so that a cached program does not keep old parameters alive.
    values: list[Any] = [np.asarray(atom.val, atom.aval.dtype) for atom in numbers.values()]
    lifted = jax.make_jaxpr(evaluate)(list(traced.consts), values, jax.tree.leaves(args))
    return Closure([*traced.consts, *values], Program(lifted.jaxpr, results)), results


call_jitted = jax.jit(Closure.__call__)

_DERIVATIVE_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy")
_STRUCTURES: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def structure(jaxpr: Any, with_rules: bool = True) -> Any:
    """Returns a value that compares equal for jaxprs that compute the same, whichever trace they came from.

    If `with_rules` is set, their custom derivative rules must be the same too.
    """
    if with_rules and jaxpr in _STRUCTURES:
        return _STRUCTURES[jaxpr]
    numbers: dict[Any, Any] = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Hashable:
        return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else numbers[atom]

    steps: list[Any] = [[var.aval for var in numbers]]
    for eqn in jaxpr.eqns:
        steps.append((eqn.primitive, eqn.ctx, _parameters(eqn, with_rules), list(map(name, eqn.invars))))
        numbers |= {var: (len(steps), i) for i, var in enumerate(eqn.outvars)}
    steps.append(list(map(name, jaxpr.outvars)))
    return _STRUCTURES.setdefault(jaxpr, steps) if with_rules else steps


def _parameters(eqn: JaxprEqn, with_rules: bool) -> Any:
    def comparable(x: Any, with_rules: bool) -> Any:
        if type(x) in (tuple, list):
            return [comparable(part, with_rules) for part in x]
        if not hasattr(x, "eqns"):
            return x
        scope = Scope(x)
        return structure(scope.jaxpr, with_rules), [
            _Same(c) if isinstance(c, Array | jax.Ref) else np.asarray(c).tobytes() for c in scope.consts
        ]

    is_custom = eqn.primitive.name == "custom_jvp_call"
    left_out = () if with_rules and not is_custom else _DERIVATIVE_RULES
    parameters = {key: comparable(x, with_rules) for key, x in eqn.params.items() if key not in left_out}
    # A `custom_jvp`'s rule is a new Python function in every trace, so its jaxpr is compared instead. Rules inside that
    # jaxpr are left out, because a rule that calls its own function would recurse for ever.
    return parameters, with_rules and is_custom and comparable(linearised(eqn), False)


@dataclasses.dataclass(eq=False)
class _Same:
    """Compares an array by identity."""

    array: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.array is other.array
