"""View a jaxpr as a graph: walk back from a result, through nested calls, and evaluate any value on the way."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jlogp._base.shapes import is_float

# These calls only group equations, so inlining their bodies does not change what is computed.
PLAIN_CALLS = frozenset({"jit", "closed_call", "remat2"})


def bind(eqn: JaxprEqn, *args: Any) -> list:
    """Runs one equation. It keeps its named scopes and source lines, so a profile still shows the model's layers."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def linearised(eqn: JaxprEqn) -> Any:
    """Traces an equation's JVP. The jaxpr takes the equation's inputs, then the tangents of the floating-point ones."""
    types = [atom.aval for atom in eqn.invars]
    floats = [i for i, aval in enumerate(types) if is_float(aval)]

    def jvp(args: list, tangents: list) -> Any:
        def call(*some: Any) -> list:
            return bind(eqn, *(dict(enumerate(args)) | dict(zip(floats, some, strict=True))).values())

        return jax.jvp(call, [args[i] for i in floats], tangents)

    with eqn.ctx.manager:
        return jax.make_jaxpr(jvp)(types, [types[i] for i in floats])


class Scope:
    """One call of a jaxpr: the whole function, or the body of the equation `call` in the scope `parent`.

    A walk through the graph enters the bodies of the primitives that `calls` names, and treats others as opaque.
    """

    def __init__(
        self, jaxpr: Any, parent: "Scope | None" = None, call: JaxprEqn | None = None, calls: frozenset = PLAIN_CALLS
    ):
        self.jaxpr, self.consts = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
        self.parent, self.call, self.calls = parent, call, calls
        self._bodies: dict[int, Scope] = {}

    @functools.cached_property
    def producers(self) -> dict[Any, JaxprEqn]:
        return {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}

    @property
    def inputs(self) -> list["Value"]:
        return [self.value(var) for var in self.jaxpr.invars]

    @property
    def outputs(self) -> list["Value"]:
        return [self.value(atom) for atom in self.jaxpr.outvars]

    def value(self, atom: Any) -> "Value":
        """Returns the `Value` of a variable or literal. A body's parameter resolves to the argument of its caller."""
        if self.parent and self.call and not isinstance(atom, Literal) and atom in self.jaxpr.invars:
            return self.parent.value(self.call.invars[self.jaxpr.invars.index(atom)])
        return Value(self, id(atom), atom)

    def body(self, eqn: JaxprEqn) -> "Scope":
        jaxpr = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
        return self._bodies.setdefault(id(eqn), Scope(jaxpr, self, eqn, self.calls))

    def run(
        self, args: Sequence[Any], wanted: Sequence["Value"] = (), literal: Callable[[Any], Any] = lambda x: x.val
    ) -> tuple[list, list]:
        """Runs every equation. Returns the outputs and the `wanted` values, which may lie inside nested calls."""
        env = dict(zip([*self.jaxpr.constvars, *self.jaxpr.invars], [*self.consts, *args], strict=True))
        found: dict[Value, Any] = {}

        def read(atom: Any) -> Any:
            return literal(atom) if isinstance(atom, Literal) else env[atom]

        for eqn in self.jaxpr.eqns:
            body, inputs = self._bodies.get(id(eqn)), list(map(read, eqn.invars))
            if body and (inside := [value for value in wanted if value.scope.is_within(body)]):
                run: Any = functools.partial(body.run, wanted=inside)
                if eqn.primitive.name == "remat2":
                    run = jax.checkpoint(run, policy=eqn.params["policy"], prevent_cse=bool(eqn.params["prevent_cse"]))
                results, values = run(inputs)
                found |= zip(inside, values, strict=True)
            else:
                results = bind(eqn, *inputs)
            env |= zip(eqn.outvars, results, strict=True)
        return list(map(read, self.jaxpr.outvars)), [found[v] if v in found else read(v.atom) for v in wanted]

    @property
    def is_jitted(self) -> bool:
        """Whether this scope is inside a `jit` of the user's. Those of `jax.numpy` have only a few equations."""
        if self.parent is None or self.call is None:
            return False
        return (self.call.primitive.name == "jit" and len(self.jaxpr.eqns) > 3) or self.parent.is_jitted

    def is_within(self, other: "Scope") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


@dataclasses.dataclass(frozen=True)
class Value:
    """A variable or a literal of one scope."""

    scope: Scope
    identity: int
    atom: Any = dataclasses.field(compare=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.atom.aval.shape

    @property
    def dtype(self) -> Any:
        return self.atom.aval.dtype

    @property
    def eqn(self) -> JaxprEqn | None:
        """The equation that computes this value, or None for an input or a constant."""
        return None if isinstance(self.atom, Literal) else self.scope.producers.get(self.atom)

    @property
    def constant(self) -> Any:
        """This value's array if it is a literal or the function closed over it, and otherwise None."""
        if isinstance(self.atom, Literal):
            return np.asarray(self.atom.val, self.dtype)
        return dict(zip(self.scope.jaxpr.constvars, self.scope.consts, strict=True)).get(self.atom)

    @property
    def operands(self) -> list["Value"]:
        return [self.scope.value(atom) for atom in self.eqn.invars] if self.eqn else []

    def inlined(self) -> "Value":
        """Follows the result of a call into the call's body, to the equation that really computes it."""
        if (eqn := self.eqn) is None or eqn.primitive.name not in self.scope.calls:
            return self
        return self.scope.body(eqn).outputs[eqn.outvars.index(self.atom)].inlined()

    def ancestors(self) -> set["Value"]:
        """Returns this value and every value that it is computed from."""
        seen, stack = set(), [self]
        while stack:
            if (value := stack.pop().inlined()) not in seen:
                seen.add(value)
                stack += value.operands
        return seen
