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
    """The result of a step made by `mixed_precision`.

    Attributes:
        loss: The loss, a float32 scalar. The loss scale has been divided out.
        grads: The gradients, with the structure and dtypes of the parameters. The loss scale has been divided out.
        finite: A boolean scalar, false if the loss or a gradient holds an infinity or NaN. Skip the update then, as
            `optax.apply_if_finite` does.
        scale: For float16, the loss scale to pass to the next step. For other dtypes it is passed through unused.
        aux: The second result of `loss_fn` if `has_aux` was set, and otherwise None.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jlogp import training
        >>> step = training.mixed_precision(lambda w: w / 0)(jnp.float32(3))
        >>> bool(step.finite)
        False
    """

    loss: jax.Array
    grads: Any
    finite: jax.Array
    scale: DynamicScale | None
    aux: Any


def initial_loss_scale(scale: float = 128.0) -> DynamicScale:
    """Makes the loss scale for the first float16 step.

    It has the dtypes of the scale that a step returns, so it can be a loop's carry, and a jitted step compiles once.

    Args:
        scale: The factor by which the loss is multiplied at first.

    Returns:
        A Flax `DynamicScale`, to pass to the step as `scale=`.

    Raises:
        ImportError: If Flax is not installed. The message gives the command.

    Examples:
        >>> from jlogp import training
        >>> float(training.initial_loss_scale(1024).scale)
        1024.0
    """
    return _scale_class()().replace(scale=jnp.float32(scale), fin_steps=jnp.int32(0))


def mixed_precision(
    loss_fn: Callable[..., Any], dtype: DTypeLike = jnp.bfloat16, *, has_aux: bool = False
) -> Callable[..., Step]:
    """Makes a value-and-gradient function that computes in 16 bits while the weights stay in float32.

    `loss_fn` gets the parameters cast to `dtype`. Its other arguments are not cast, since values such as old log-probs
    and advantages must not be rounded. float16 also needs loss scaling, so pass each step's `scale` to the next. The
    scale starts at 128, halves after an overflow, and doubles after 2000 steps without one.

    Args:
        loss_fn: A function `loss_fn(params, *args, **kwargs)` that returns a scalar loss.
        dtype: The dtype to compute in: bfloat16, float16 or float32.
        has_aux: Whether `loss_fn` returns a pair of the loss and other data.

    Returns:
        A function `step(params, *args, scale=None, **kwargs)` that returns a `Step`.

    Raises:
        ValueError: If `dtype` is not one of the three.
        TypeError: From the step, if a parameter is not float32 or float64, or `scale` is not a `DynamicScale`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jlogp import training
        >>> step = training.mixed_precision(lambda w: w * w)(jnp.float32(3))
        >>> print(step.loss, step.grads, step.grads.dtype)
        9.0 6.0 float32
    """
    dtype = jnp.dtype(dtype)
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype}")

    def step(params: Any, *args: Any, scale: DynamicScale | None = None, **kwargs: Any) -> Step:
        def f32_loss(params: Any) -> tuple[jax.Array, Any]:
            output = loss_fn(jax.tree.map_with_path(lambda path, x: _cast(path, x, dtype), params), *args, **kwargs)
            loss, aux = output if has_aux else (output, None)
            # If it were scaled by 128 in float16, a loss of 512 would overflow.
            return jnp.asarray(loss, jnp.float32), aux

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
