"""Check, cast and mask the arguments of the functions of `jlogp.rl`. The rules go by each argument's name."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jlogp._api.packing import checked_padding_id, checked_segments, is_padding, misnumbered_rows, sequence_totals
from jlogp._base.scopes import scoped
from jlogp._base.shapes import as_array, check_per_token, check_shape, first_offender, per_token, result_dtype
from jlogp._sweep.normalise import TokenStats

P = ParamSpec("P")

_STATIC = {"axis", "estimator", "group_size", "normalize", "level", "mode", "outside", "padding_id"}
_CHOICES = {
    "estimator": ("k1", "k2", "k3"),
    "level": ("token", "sequence"),
    "mode": ("token_mean", "sequence_mean", "sequence_sum"),
    "outside": ("clip", "drop"),
}
_RANGES = {
    **dict.fromkeys(["fraction", "clip_low", "min_weight"], (0, 1)),
    **dict.fromkeys(["clip_high", "beta", "eps", "max_log_ratio"], (0, math.inf)),
    **dict.fromkeys(["dual_clip", "max_weight"], (1, math.inf)),
}
_STATISTICS = {"logprobs": "logprobs", "old_logprobs": "logprobs", "ref_logprobs": "logprobs", "entropy": "entropy"}


def jitted(fn: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    """Jits `fn`, but first checks its arguments outside the `jit`, where their values can still be read."""
    signature = inspect.signature(fn)
    compiled = jax.jit(fn, static_argnames=_STATIC & signature.parameters.keys())

    @scoped
    @functools.wraps(fn)
    def checked(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        given = {name: _argument(name, x) for name, x in signature.bind(*args, **kwargs).arguments.items()}
        if given.get("segment_ids") is not None:
            given["segment_ids"] = _segments(given["segment_ids"], given.get("padding_id", 0), given.get("mask"))
        return compiled(**given)

    return checked


def _argument(name: str, x: Any) -> Any:
    """Checks the argument `name`, and converts it to an array unless it is static or None."""
    if name in _CHOICES and x not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {list(_CHOICES[name])}, not {x!r}")
    if name == "padding_id":
        return checked_padding_id(x)
    if name in _STATIC or x is None:
        return x
    if isinstance(x, TokenStats):
        if name not in _STATISTICS:
            raise TypeError(f"{name} must be an array, but is a TokenStats: pass one of its fields")
        return getattr(x, _STATISTICS[name])
    if (name in _RANGES or name == "divisor") and (bad := first_offender(lambda x: ~_in_range(name, x), x)) is not None:
        allowed = "between {} and {}".format(*_RANGES[name]) if name in _RANGES else "positive and finite"
        raise ValueError(f"{name} must be {allowed}, but is {bad}")
    return as_array(x)


def _in_range(name: str, x: Any) -> Any:
    if name == "divisor":
        return (x > 0) & (x < math.inf)
    least, most = _RANGES[name]
    return (x >= least) & (x <= most)


def _segments(segment_ids: Any, padding_id: int, mask: Any) -> jax.Array:
    ids = checked_segments(segment_ids, padding_id)
    if mask is None:
        return ids
    check_shape("segment_ids", ids, (None,) * mask.ndim, f"mask has shape {mask.shape}")
    check_per_token("mask", mask, ids.shape)
    if first_offender(lambda ids, mask: is_padding(ids, padding_id) & (mask != 0), ids, mask) is not None:
        raise ValueError(
            f"mask is live on a token whose segment id is the padding id, {padding_id}. "
            "If sequences are numbered from 0, pass padding_id=-1; otherwise make the mask 0 on padding."
        )
    return ids


def setting(name: str, value: ArrayLike | None, like: jax.Array) -> jax.Array:
    """Shapes `value` to broadcast against `like`, with NaN where it is out of range. A limit of None is infinite."""
    if value is None and name not in ("dual_clip", "max_log_ratio", "max_weight"):
        raise TypeError(f"{name} must be a number, but is None")
    value = jnp.asarray(math.inf if value is None else value, like.dtype)
    check_per_token(name, value, like.shape)
    return jax.lax.expand_dims(jnp.where(_in_range(name, value), value, jnp.nan), range(value.ndim, like.ndim))


def live_only(mask: ArrayLike | None, **named: Any) -> tuple[jax.Array, ...]:
    """Returns the mask as booleans, then each named array in float32 or float64 with 0 in its masked places."""
    arrays = {name: jnp.asarray(x) for name, x in named.items()}
    (first, shape), dtype = next((name, x.shape) for name, x in arrays.items()), result_dtype(arrays)
    for name, x in arrays.items():
        check_shape(name, x, shape, f"that of {first}")
    live = jnp.asarray(True) if mask is None else jnp.asarray(mask).astype(bool)
    if mask is not None:
        check_shape("mask", live, (None,) * len(shape), f"{first} has shape {shape}")
        check_per_token("mask", live, shape)
    live = per_token(live, shape)
    return live, *(jnp.where(live, x.astype(dtype), 0) for x in arrays.values())


class Sequences(NamedTuple):
    """Which tokens `[..., T]` are live, and which of them form a sequence: a row, or one segment of a row."""

    live: jax.Array
    segment_ids: jax.Array | None
    unsound: jax.Array  # This marks the rows whose segment ids would have raised an error had they not been traced.

    @classmethod
    def of(cls, live: jax.Array, segment_ids: Any, padding_id: int, *, has_mask: bool) -> "Sequences":
        if not live.ndim:
            raise ValueError("The tokens must have a time axis, but are a scalar")
        if segment_ids is None:
            return cls(live, None, jnp.asarray(False))
        check_shape("segment_ids", segment_ids, live.shape, "that of the tokens")
        padding, unsound = is_padding(segment_ids, padding_id), misnumbered_rows(segment_ids, padding_id)
        if has_mask:
            unsound |= (live & padding).any(-1, keepdims=True)
        return cls(live & ~padding, segment_ids, unsound)

    def total(self, values: jax.Array) -> jax.Array:
        """Returns, for each token, the sum of `values` over the live tokens of its sequence."""
        return sequence_totals(jnp.where(self.live, values, 0), self.segment_ids)

    def lengths(self, dtype: Any) -> jax.Array:
        """Returns, for each token, the number of live tokens in its sequence, but at least 1."""
        return jnp.maximum(self.total(self.live.astype(jnp.int32)), 1).astype(dtype)


def nan_where(bad: jax.Array, x: jax.Array) -> jax.Array:
    """Makes both the value and the gradient of `x` NaN where `bad` is true."""
    return x * jnp.where(bad, jnp.nan, 1).astype(x.dtype)
