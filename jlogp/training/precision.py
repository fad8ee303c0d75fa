"""Steps that compute in 16 bits while the weights stay in f32."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jlogp._base.optional import import_flax

if TYPE_CHECKING:
    from flax.training.dynamic_scale import DynamicScale


class Step(NamedTuple):
    """What a `mixed_precision` step returns."""

    loss: jax.Array  # f32, unscaled
    grads: Any  # f32, unscaled
    finite: jax.Array  # False if the loss or a gradient holds inf or NaN: skip this update
    scale: DynamicScale | None  # for the next step; None unless the dtype is f16
    aux: Any  # None unless `has_aux`


def initial_loss_scale(scale: float = 128.0) -> DynamicScale:
    """The loss scale that an f16 step starts from, typed as it will come back, so that it can be a loop's carry."""
    return _scale_class()().replace(scale=jnp.float32(scale), fin_steps=jnp.int32(0))


def mixed_precision(
    loss_fn: Callable[..., Any], dtype: DTypeLike = jnp.bfloat16, *, has_aux: bool = False
) -> Callable[..., Step]:
    """Turn `loss_fn(params, *args)` into `step(params, *args, scale=None) -> Step`, which computes in `dtype`.

    `loss_fn` gets `params` cast to `dtype`, and its other arguments as they are: old log-probs and advantages must
    not be rounded. In f16, pass each step's `scale` to the next. It halves after an overflow and doubles after a long
    run without one.
    """
    dtype = jnp.dtype(dtype)
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype}")

    def step(params: Any, *args: Any, scale: DynamicScale | None = None, **kwargs: Any) -> Step:
        def f32_loss(params: Any) -> tuple[jax.Array, Any]:
            output = loss_fn(jax.tree.map_with_path(lambda path, x: _cast(path, x, dtype), params), *args, **kwargs)
            loss, aux = output if has_aux else (output, None)
            return jnp.asarray(loss, jnp.float32), aux  # scaled in f16, a loss of 512 would overflow

        if scale is not None and not isinstance(scale, _scale_class()):
            raise TypeError(f"scale must be the last step's scale or initial_loss_scale(number), but is {scale!r}")
        if dtype == jnp.float16:
            scaled = (scale or initial_loss_scale()).value_and_grad(f32_loss, has_aux=True)
            scale, _, (loss, aux), grads = scaled(params)
        else:
            (loss, aux), grads = jax.value_and_grad(f32_loss, has_aux=True)(params)
        finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((loss, grads))]).all()
        return Step(loss, grads, finite, scale, aux)

    return step


def _scale_class() -> type[DynamicScale]:
    return import_flax("flax.training.dynamic_scale", needed_by="The loss scale of a float16 step").DynamicScale


def _cast(path: tuple, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    if weight.dtype not in (jnp.float32, jnp.float64):
        name = f"params{jax.tree_util.keystr(path)}"
        raise TypeError(f"{name} is {weight.dtype}, which would round small updates away: keep the weights in float32")
    return weight.astype(dtype)
