"""Right gradients inside `pmap` and `shard_map(check_vma=False)`, where JAX does not know what is replicated.

Our results are the same on all `n` devices of the vocabulary axis. A `grad` taken outside `shard_map` hands each
device `1 / n` of their cotangent, and afterwards sums the gradients of replicated inputs. A `grad` taken inside does
neither, and is wrong by a factor of `n`, so the markers here do both for it. No value or type tells the two cases
apart, so they read JAX's backward pass off the call stack, and refuse what they cannot be sure of.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import Axes, varying_axes
from jlogp._mesh.collectives import follows_collective


class Step(NamedTuple):
    """The equation of a linear program that JAX is transposing."""

    jaxpr: Any
    eqn: Any

    @property
    def binds(self) -> frozenset:
        """Its axes, if it is a `shard_map`."""
        return self.eqn.params.get("newly_manual_axes", frozenset())


Fix = Callable[[Array, list[Step]], Array]


def is_unchecked(axes: Axes) -> bool:
    return bool(axes) and not varying_axes(lax.axis_index(axes))


def replicated_result(x: Array, axes: Axes) -> Array:
    return _if_grad_is_inside(lambda ct, _: ct / lax.axis_size(axes), x, axes)


def replicated_input(x: Array, axes: Axes) -> Array:
    def fix(ct: Array, steps: list[Step]) -> Array:
        if any(follows_collective(*step, axes) for step in steps):
            raise _refusal(axes, "an input comes from a collective over that axis, which would sum its gradient again")
        return lax.psum(ct, axes)

    return _if_grad_is_inside(fix, x, axes)


def no_grad_inside(x: Array, axes: Axes, cause: str) -> Array:
    """For an array whose gradient we cannot put right."""

    def refuse(ct: Array, steps: list[Step]) -> Array:
        raise _refusal(axes, cause)

    return _if_grad_is_inside(refuse, x, axes)


def _if_grad_is_inside(fix: Fix, x: Array, axes: Axes) -> Array:
    return _marker(fix, axes, x) if is_unchecked(axes) and jnp.issubdtype(x.dtype, jnp.floating) else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _marker(fix: Fix, axes: Axes, x: Array) -> Array:
    return x


def _marker_backward(fix: Fix, axes: Axes, _: None, ct: Array) -> tuple[Array]:
    steps, outside = _backward_pass(axes)
    if not steps or not all(step.binds for step in steps[1:]):
        # JAX caches the backward passes of those, and would reuse this one wherever the next `grad` is taken.
        raise _refusal(axes, "the call is inside a jit, remat, scan or cond there", "Move it out of that, or use")
    return (ct if outside else fix(ct, steps),)


_marker.defvjp(lambda fix, axes, x: (x, None), _marker_backward)


def _backward_pass(axes: Axes) -> tuple[list[Step], bool]:
    """The steps that lead here, innermost first, and whether the `shard_map` that binds `axes` is the next."""
    steps: list[Step] = []
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name == "backward_pass3":
            step = Step(frame.f_locals["jaxpr"], frame.f_locals["eqn"])
            if step.binds.intersection(axes):
                return steps, True
            steps.append(step)
    return steps, False


def _refusal(axes: Axes, cause: str, fix: str = "Use") -> ValueError:
    return ValueError(
        f"under pmap or check_vma=False, a gradient through vocab_axis {axes} could be off by the axis's size: "
        f"{cause}. {fix} jax.shard_map with check_vma=True."
    )
