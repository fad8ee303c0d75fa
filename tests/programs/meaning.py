"""The right result of a program: plain formulas on full logits, run eagerly on one device.

Only derivatives are left to JAX. Batches, scans and data shards are Python loops, and `jit`, `remat` and the split of
the vocabulary change nothing. So every operation has one of a few shapes, and is compiled once in a process.
"""

import jax
import jax.numpy as jnp
from jax import lax

from tests.programs import inputs
from tests.programs.functions import by_formula
from tests.programs.syntax import (
    FORWARD_MODES,
    Call,
    Cond,
    Derivative,
    Jit,
    Logged,
    PerDevice,
    Remat,
    Scan,
    Sum,
    Vmap,
)


def meaning(program):
    """The result and the logs of each step."""
    return [_run(step, {name: jnp.asarray(inputs.VALUES[name]) for name in step.inputs}) for step in program.steps]


def _run(node, x):
    match node:
        case Call():
            x = x | {name: lax.stop_gradient(x[name]) for name in node.stopped if name in x}
            x = x | {name: jnp.asarray(inputs.constant(name)) for name in node.constants}
            return by_formula(node.task, {name: x[node.source(name)] for name in node.task.inputs}), {}
        case Sum():
            (first, first_logs), (second, second_logs) = _run(node.first, x), _run(node.second, x)
            return first + second, {"first": first_logs, "second": second_logs}
        case Cond():
            value, logs = _run(node.first if bool(x["flag"]) != node.negated else node.second, x)
            return value, {"branch": sum(jax.tree.leaves(logs), jnp.zeros(()))}
        case Logged():
            value, logs = _run(node.body, x)
            return jnp.zeros(()), {"logged": value, "body": logs}
        case Jit() | Remat() | PerDevice(mapped=()):
            return _run(node.body, x)
        case Derivative():
            return _derivative(node, x)
        case Vmap():
            return _loop(node, x, inputs.EXAMPLE_WEIGHTS)
        case Scan():
            return _loop(node, x, inputs.STEP_WEIGHTS)
        case PerDevice():
            return _loop(node, x, (1.0, 1.0))


def _loop(node, x, weights):
    results = [
        _run(node.body, x | {name: inputs.example(name, x[name], index) for name in node.mapped})
        for index in range(len(weights))
    ]
    return jax.tree.map(lambda *ys: sum(weight * y for weight, y in zip(weights, ys, strict=True)), *results)


def _derivative(node, x):
    fn = jax.value_and_grad(lambda perturbed: _run(node.body, x | perturbed), has_aux=True)
    (value, logs), grads = fn({name: x[name] for name in node.wrt})
    slopes = {name: (grad * inputs.DIRECTIONS[name]).sum() for name, grad in grads.items()}
    if node.mode == "grad":
        return sum(slopes.values()), {"grad": slopes, "body": logs}
    if node.mode in FORWARD_MODES:
        return value + sum(slopes.values()), {"value": value, "body": logs}
    return value + sum(slopes.values()), {"value": value, "grad": slopes, "body": logs}
