"""Run a call on one device of a mesh, and merge its slice of the vocabulary with those of the other devices."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import Axes, is_unchecked, varying_axes
from jlogp._base.shapes import is_float
from jlogp._logits.heads import Role, parts
from jlogp._mesh import gradients
from jlogp._sweep import moments
from jlogp._sweep.moments import Statistic
from jlogp._sweep.spec import Summary
from jlogp._sweep.sweeper import Sweeper

T = TypeVar("T")


class Shard(Sweeper):
    """A `Sweeper` inside `shard_map` or `pmap`. The vocabulary is split over `spec.vocab_axes`, which may be empty."""

    def results(self) -> Any:
        """Computes the results, after checking that the devices which share the vocabulary have the same tokens."""
        if not (axes := self.spec.vocab_axes):
            return super().results()
        tokens, how = self.tokens, self.spec.vocab_grad
        rows = [x for x, role in parts((self.heads, tokens._replace(noise=None))) if role.is_row]
        differs = sum((_differs(x, axes) for x in rows if _may_vary(x, axes)), jnp.zeros(len(tokens.live), jnp.int32))
        differs = self.sum(differs) > 0 if _may_vary(differs, axes) else differs > 0
        live = self.sum(tokens.live.astype(jnp.int32)) > 0 if _may_vary(tokens.live, axes) else tokens.live
        agreed = replicated(tokens._replace(live=live, temperature=None), axes)
        extras = jax.tree.map(lambda x: gradients.replicated_input(x, axes, how), agreed.extras)
        agreed = agreed._replace(temperature=tokens.temperature, extras=extras)

        def finish(x: Array) -> Array:
            """If devices disagree about a token, their sums belong to different tokens, so its result becomes NaN."""
            factor = lax.expand_dims(jnp.where(differs & live, jnp.nan, 1), range(1, x.ndim))
            return gradients.replicated_result(x * factor, axes, how) if is_float(x) else x

        return jax.tree.map(finish, Sweeper.results(dataclasses.replace(self, tokens=agreed)))

    @property
    def shards(self) -> int:
        return lax.axis_size(self.spec.vocab_axes)

    @property
    def offset(self) -> Array | int:
        return lax.axis_index(self.spec.vocab_axes) * self.columns if self.spec.vocab_axes else 0

    def sum(self, tree: T) -> T:
        return jax.tree.map(lambda x: lax.psum(x, self.spec.vocab_axes), tree) if self.spec.vocab_axes else tree

    def gather(self, x: Array) -> Array:
        if not self.spec.vocab_axes:
            return x
        # This all-gather is written as a sum, so that JAX types its result as replicated.
        mine = jnp.arange(self.shards)[None, :, None] == lax.axis_index(self.spec.vocab_axes)
        return lax.collapse(self.sum(jnp.where(mine, x[:, None], 0)), 1)

    def stand_in(self, x: Array, role: Role, varying: frozenset) -> Array:
        x = x if role.tokens and role.vocab is not None else gradients.summed(x, self.dtype, varying)
        x = super().stand_in(x, role, varying)
        if role.vocab is None:
            return gradients.replicated_input(x, self.spec.vocab_axes, self.spec.vocab_grad)
        return gradients.of_unknown_kind(x, self.spec.vocab_axes, self.spec.vocab_grad) if role.is_mixed else x

    def _rescaled(self, statistic: Statistic, local: Summary) -> Summary:
        if not self.spec.vocab_axes:
            return local
        peaks = lax.pmax([m.peak for m in local.moments], self.spec.vocab_axes)
        return local._replace(moments=moments.rescale(statistic, local.moments, peaks))


def replicated(tree: T, axes: Axes) -> T:
    """Gives every device of `axes` the first one's values, typed as replicated.

    Labels from an `all_gather`, for example, are equal on all devices but typed as varying. The results would inherit
    that type, count as one for each device, and have their cotangents added up. `pmap` has no such types, so there
    floats are left alone and keep their own gradients.
    """

    def first(x: Array) -> Array:
        over = axes if is_unchecked(axes) and not is_float(x) else tuple(a for a in axes if a in varying_axes(x))
        return _first(x, over) if over else x

    return jax.tree.map(first, tree)


def _first(x: Array, axes: Axes) -> Array:
    return lax.psum(jnp.where(lax.axis_index(axes) == 0, x, jnp.zeros_like(x)), axes).astype(x.dtype)


def _may_vary(x: Array, axes: Axes) -> bool:
    return is_unchecked(axes) or bool(varying_axes(x).intersection(axes))


def _differs(x: Array, axes: Axes) -> Array:
    """Returns `[N]`, with 1 where this device's row differs from the first device's. Floats may differ slightly."""
    x = lax.stop_gradient(lax.collapse(x[..., None], 1))
    if not is_float(x):
        return (x != _first(x, axes)).any(axis=1).astype(jnp.int32)
    # Comparing a few fixed projections of each row avoids sending the rows themselves.
    directions = jnp.cos(jnp.outer(jnp.arange(1.0, x.shape[1] + 1), jnp.sqrt(jnp.arange(2.0, 10)))).astype(x.dtype)
    own = jnp.matmul(x, directions, preferred_element_type=jnp.promote_types(x.dtype, jnp.float32))
    return (jnp.abs(own - _first(own, axes)).max(axis=1) > jnp.abs(own).max(axis=1) / 16).astype(jnp.int32)
