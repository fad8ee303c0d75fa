"""Rewrite a large array without a second copy of it."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Cut = Callable[[Array], Array]

CHEAP_COPY = 2**22  # An array of at most this many elements is not worth updating in place.


def rewrite_rows(fn: Callable[[Array, Cut], Array], x: Array, count: int) -> Array:
    """Replace `x` by `count` new rows. `fn(x, cut)` computes some of them, namely those that `cut` slices out.

    XLA copies an array that changes between two loops, so a large one is rewritten in place, from the last rows back.
    """
    pieces = 1 if x.size <= CHEAP_COPY else max(n for n in range(1, 33) if count % n == 0)

    def whole(x: Array) -> Array:
        return fn(x, lambda a: a)

    def piece(x: Array, first: Array) -> tuple[Array, None]:
        rows = fn(x, lambda a: lax.dynamic_slice_in_dim(a, first, count // pieces))
        return lax.dynamic_update_slice_in_dim(x, rows, first, 0), None

    def in_pieces(x: Array) -> Array:
        return lax.scan(piece, x, jnp.arange(0, count, count // pieces), reverse=True)[0][:count]

    if pieces == 1 or len(x) < count:
        return whole(x)
    # On an accelerator the loop's launches take longer than the copy, so there the array must be larger still.
    return in_pieces(x) if x.size > 16 * CHEAP_COPY else lax.platform_dependent(x, cpu=in_pieces, default=whole)
