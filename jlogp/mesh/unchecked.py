"""Right gradients inside `pmap` and `shard_map(check_vma=False)`, where JAX does not know what is replicated.

Our results are the same on all `n` devices of the vocabulary axis. A `grad` taken outside `shard_map` hands each
device `1 / n` of their cotangent, and afterwards sums the gradients of replicated inputs. A `grad` taken inside does
neither, and is wrong by a factor of `n`, so the markers here do both for it.
"""

import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp.axes import Axes
from jlogp.sweep.varying import varying_axes


def is_unchecked(axes: Axes) -> bool:
    return bool(axes) and not varying_axes(lax.axis_index(axes))


def replicated_result(x: Array, axes: Axes) -> Array:
    return _if_grad_is_inside(lambda ct: ct / lax.axis_size(axes), x, axes)


def replicated_input(x: Array, axes: Axes) -> Array:
    return _if_grad_is_inside(lambda ct: lax.psum(ct, axes), x, axes)


def captured_input(x: Array, axes: Axes) -> Array:
    def refuse(ct: Array) -> Array:
        raise ValueError(
            f"cannot tell which of the arrays that head_fn closes over are split over vocab_axis {axes}, so their "
            "gradients would be wrong here; pass kernel= or embedding=, or use jax.shard_map with check_vma=True"
        )

    return _if_grad_is_inside(refuse, x, axes)


def _if_grad_is_inside(fix: Callable[[Array], Array], x: Array, axes: Axes) -> Array:
    return _marker(fix, axes, x) if is_unchecked(axes) and jnp.issubdtype(x.dtype, jnp.floating) else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _marker(fix: Callable[[Array], Array], axes: Axes, x: Array) -> Array:
    return x


_marker.defvjp(lambda fix, axes, x: (x, None), lambda fix, axes, _, ct: (ct if _grad_is_outside(axes) else fix(ct),))


def _grad_is_outside(axes: Axes) -> bool:
    """Whether JAX is now transposing the `shard_map` that binds `axes`.

    No value or type tells the two cases apart, so this looks for that rule among the callers. The tests hold it to
    every supported version of JAX.
    """
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_name.startswith("_shard_map_transpose"):
            bound = frame.f_locals.get("newly_manual_axes", ())
            if any(axis in bound for axis in axes):
                return True
    return False
