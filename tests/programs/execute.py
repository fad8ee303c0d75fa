"""Run a program under JAX's real transforms, with jlogp or with plain formulas standing in for it."""

import contextlib
import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.programs import inputs
from tests.programs.functions import by_formula, by_jlogp
from tests.programs.syntax import (
    REVERSE_MODES,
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

# Nearly all of a program's time goes to compiling it.
COMPILER_OPTIONS = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False  # The older emitters take less than half the time.


@dataclass(frozen=True)
class Place:
    """What surrounds a node."""

    stand_in: bool
    mesh: str | None
    per_device: str | None = None
    splits_data: bool = False
    splits_vocab: bool = False
    derivative: str | None = None  # This is the mode of the nearest derivative.
    derivative_inside: bool = False  # That derivative is taken inside the `pmap` or `shard_map`.

    @property
    def options(self):
        if not self.splits_vocab:
            return {"vocab_axis": "model"} if self.mesh == "auto_with_vocab_axis" else {}
        if self.per_device == "shard_map" or self.derivative is None:
            return {"vocab_axis": "model"}
        return {"vocab_axis": "model", "vocab_grad": "whole" if self.derivative_inside else "jax"}

    def is_shard(self, name):
        return self.splits_vocab and inputs.vocab_dimension(name) is not None

    def local(self, name, whole):
        """This device's part of an array that is shaped like the named input."""
        if not self.is_shard(name):
            return whole
        size = inputs.COLUMNS // 2
        return lax.dynamic_slice_in_dim(whole, lax.axis_index("model") * size, size, inputs.vocab_dimension(name))

    def is_shared_by_data_shards(self, x):
        return self.per_device == "shard_map" and self.splits_data and "data" not in jax.typeof(x).mat.varying

    def vary(self, x):
        """Give all results one type, as the branches of a `cond` and the carry of a `scan` need."""
        return lax.pcast(x, "data", to="varying") if self.is_shared_by_data_shards(x) else x


def execute(program, stand_in=False):
    """The result and the logs of each step."""
    mesh = program.mesh and _mesh(("data", "model"), program.mesh == "explicit")
    place, results = Place(stand_in, program.mesh), []
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        for step in program.steps:
            x = {
                name: jax.device_put(inputs.VALUES[name], mesh and NamedSharding(mesh, inputs.SPECS[name]))
                for name in step.inputs
            }
            if isinstance(step, Jit):
                fn = jax.jit(functools.partial(_run, step.body, place), compiler_options=COMPILER_OPTIONS)
            else:
                fn = functools.partial(_run, step, place)
            results.append(jax.device_get(fn(x)))
    return results


def _mesh(axes, explicit=False):
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(axes)
    return jax.sharding.Mesh(np.reshape(jax.devices()[: 2 ** len(axes)], (2,) * len(axes)), axes, axis_types=types)


def _run(node, place, x):
    match node:
        case Call():
            return _call(node, place, x), {}
        case Sum():
            (first, first_logs), (second, second_logs) = _run(node.first, place, x), _run(node.second, place, x)
            return first + second, {"first": first_logs, "second": second_logs}
        case Cond():
            branches = (functools.partial(_branch, child, place) for child in (node.first, node.second))
            return lax.cond(x["flag"] != node.negated, *branches, x)
        case Logged():
            value, logs = _run(node.body, place, x)
            return place.vary(jnp.zeros(())), {"logged": value, "body": logs}
        case Jit():
            return jax.jit(lambda x: _run(node.body, place, x))(x)
        case Remat():
            policy = getattr(jax.checkpoint_policies, node.policy)
            return jax.checkpoint(lambda x: _run(node.body, place, x), policy=policy)(x)
        case Derivative():
            return _derivative(node, place, x)
        case Vmap():
            axes = {name: min(node.axis, jnp.ndim(x[name])) for name in node.mapped}
            batch = {name: _stack(name, x[name], 3, place, axis) for name, axis in axes.items()}
            results = jax.vmap(lambda mapped: _run(node.body, place, x | mapped), in_axes=(axes,))(batch)
            return jax.tree.map(lambda y: (y * inputs.EXAMPLE_WEIGHTS).sum(), results)
        case Scan():
            return _scan(node, place, x)
        case PerDevice():
            return _per_device(node, place, x)


def _call(call, place, x):
    def read(name):
        if name in call.constants:
            return place.local(name, inputs.constant(name))
        return lax.stop_gradient(x[name]) if name in call.stopped else x[name]

    # jlogp must not be told more about the place than a user would tell it, or calls could not share a function.
    fn = _users_function(call.task, call.shared, place if place.stand_in else None, **place.options)
    return place.vary(fn({name: read(call.source(name)) for name in call.task.inputs}))


@functools.cache
def _users_function(task, shared, stand_in_place, **options):
    def fn(x):
        if stand_in_place is None:
            return by_jlogp(task, x, **options)
        return by_formula(task, {name: _whole(name, value, stand_in_place) for name, value in x.items()})

    return {None: fn, "jit": jax.jit(fn), "remat": jax.checkpoint(fn)}[shared]


def _whole(name, x, place):
    """Gather an input for the formulas that stand in for jlogp, with the gradient that `vocab_grad` promises."""
    if place.mesh == "explicit":
        return jax.sharding.reshard(x, P())
    if not place.is_shard(name):
        return x
    index = lax.axis_index("model")
    padded = jnp.concatenate([x * (index == 0), x * (index == 1)], inputs.vocab_dimension(name))
    if place.options.get("vocab_grad") == "whole" and place.derivative in REVERSE_MODES:
        return padded + lax.stop_gradient(lax.psum(padded, "model") - padded)
    return lax.psum(padded, "model")


def _branch(node, place, x):
    value, logs = _run(node, place, x)
    return value, {"branch": place.vary(sum(jax.tree.leaves(logs), jnp.zeros(())))}


def _stack(name, x, count, place, axis=0):
    return jnp.stack([inputs.example(name, x, index, place.local) for index in range(count)], axis)


def _derivative(node, place, x):
    inner = replace(place, derivative=node.mode, derivative_inside=place.per_device is not None)
    fn = lambda perturbed: _run(node.body, inner, x | perturbed)
    primals = {name: x[name] for name in node.wrt}
    directions = {name: jnp.zeros_like(x[name]) + place.local(name, inputs.DIRECTIONS[name]) for name in node.wrt}
    if node.mode not in REVERSE_MODES:
        value, slope, logs = _forward(node.mode, fn, primals, directions)
        return place.vary(value + slope), {"value": value, "body": logs}

    value, grads, logs = _reverse(node.mode, fn, primals)
    slopes = {}
    for name, grad in grads.items():
        assert (grad.shape, grad.dtype) == (x[name].shape, x[name].dtype), name
        slope = (grad * directions[name]).sum()
        slope = lax.psum(slope, "model") if place.is_shard(name) else slope
        # JAX has summed this gradient over the data shards already, and their results will be summed again.
        slopes[name] = place.vary(slope / 2 if place.is_shared_by_data_shards(x[name]) else slope)
    if node.mode == "grad":
        return sum(slopes.values()), {"grad": slopes, "body": logs}
    return value + sum(slopes.values()), {"value": value, "grad": slopes, "body": logs}


def _twice(linear, argument):
    """Apply a linear function under `vmap`, as `jacfwd` and `jacrev` do."""
    results = jax.vmap(linear)(jax.tree.map(lambda x: jnp.stack([x, 3 * x]), argument))
    return jax.tree.map(lambda y: (y[1] - y[0]) / 2, results)


def _forward(mode, fn, primals, tangents):
    if mode == "jvp":
        return jax.jvp(fn, (primals,), (tangents,), has_aux=True)
    if mode == "jacfwd":
        value, logs = fn(primals)
        return value, _twice(lambda t: jax.jvp(fn, (primals,), (t,), has_aux=True)[1], tangents), logs
    value, push, logs = jax.linearize(fn, primals, has_aux=True)
    return value, push(tangents), logs


def _reverse(mode, fn, primals):
    if mode == "grad":
        return None, *jax.grad(fn, has_aux=True)(primals)
    if mode == "value_and_grad":
        (value, logs), grads = jax.value_and_grad(fn, has_aux=True)(primals)
        return value, grads, logs
    if mode == "linear_transpose":
        value, push, logs = jax.linearize(fn, primals, has_aux=True)
        pull = jax.linear_transpose(push, primals)
    else:
        value, pull, logs = jax.vjp(fn, primals, has_aux=True)
    one = jnp.ones_like(value)
    (grads,) = _twice(pull, one) if mode == "jacrev" else pull(one)
    return value, grads, logs


def _scan(node, place, x):
    def step(total, scanned):
        weight, mapped = scanned
        value, logs = _run(node.body, place, x | mapped)
        return total + weight * value, logs

    steps = {name: _stack(name, x[name], 2, place) for name in node.mapped}
    total, logs = lax.scan(step, place.vary(jnp.zeros(())), (inputs.STEP_WEIGHTS, steps))
    return total, jax.tree.map(lambda y: (y * inputs.STEP_WEIGHTS).sum(), logs)


def _per_device(node, place, x):
    x = {name: x[name] for name in node.inputs}
    x |= {name: _stack(name, x[name], 2, place) for name in node.mapped}
    inner = replace(place, per_device=node.kind, splits_data=bool(node.mapped), splits_vocab=node.splits_vocab)
    return (_pmap if node.kind == "pmap" else _shard_map)(node, inner, x)


def _pmap(node, place, x):
    shards = {
        name: jnp.stack(jnp.split(x[name], 2, inputs.vocab_dimension(name))) for name in x if place.is_shard(name)
    }
    axes = {name: 0 if name in shards or name in node.mapped else None for name in x}
    axis = "model" if node.splits_vocab else "data"
    # `pmap` needs a mapped argument, and there is no other if the whole head is a constant.
    results = jax.pmap(lambda x, _: _run(node.body, place, x), axis, in_axes=(axes, 0))(x | shards, np.zeros(2))
    return jax.tree.map(jnp.mean if node.splits_vocab else jnp.sum, results)


def _shard_map(node, place, x):
    def spec(name):
        vocab = (None,) * inputs.vocab_dimension(name) + ("model",) if place.is_shard(name) else ()
        return P("data", *vocab) if name in node.mapped else P(*vocab)

    def body(x):
        results = _run(node.body, place, x | {name: x[name][0] for name in node.mapped})
        return jax.tree.map(lambda y: y[None], results)

    fn = jax.shard_map(
        body,
        mesh=_mesh(("data",) * place.splits_data + ("model",) * place.splits_vocab),
        in_specs=({name: spec(name) for name in x},),
        out_specs=P("data") if node.mapped else P(),
        check_vma=node.kind == "shard_map",
    )
    return jax.tree.map(jnp.sum, fn(x))
