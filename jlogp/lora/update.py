"""`scale * x @ a @ b`, where each sequence or token may choose its adapter from a stack.

Tokens that share an adapter form a block, and each block costs two thin products. No token meets another adapter's
weights, so the work does not grow with the stack, and an adapter that has diverged harms only its own tokens.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import mesh_of
from jlogp._base.shapes import check_per_token, per_token
from jlogp._logits.adapters import LoRAWeights, checked_lora

T = TypeVar("T")

FEWEST_ROWS = 8  # A smaller block would be no faster, because reading the weights is then the whole cost.


class Stack(NamedTuple):
    a: Array | None  # [n, D, r]. It is None for an embedding, whose input is already a row of `a`.
    b: Array  # [n, r, F]
    scale: Array  # [n]


def low_rank_update(x: Array, stack: Stack, ids: Array, precision: lax.PrecisionLike = None) -> Array:
    """The update `[..., F]` for `x [..., D]`. It is zero where the id is negative, and NaN where it is too high."""
    count, rank, features = stack.b.shape
    check_per_token("adapter_ids", ids, x.shape[:-1])
    while ids.shape[-1:] == (1,):
        ids = ids[..., 0]
    ids, shape = per_token(ids, x.shape[: ids.ndim]), (*x.shape[:-1], features)
    if x.size == 0:
        return jnp.zeros(shape, x.dtype)
    tokens_per_id = math.prod(x.shape[ids.ndim : -1])
    # The common cases zero the weights of a negative id. Zeroing the result would copy its cotangent.
    if ids.ndim == 0:
        return product(x, _choose(stack, ids), precision)
    if count > 1 and (tokens_per_id >= rank or 4 * ids.size <= count):  # Copying the weights for each id is cheap.
        blocks = x.reshape(ids.size, tokens_per_id, -1)
        return _products(blocks, _choose(stack, ids.ravel()), precision).reshape(shape)
    x, ids = x.reshape(-1, x.shape[-1]), jnp.repeat(ids.ravel(), tokens_per_id)
    if count == 1:  # Masking `x` too keeps a NaN in the weights out of the other tokens' gradients.
        on, adapter = (ids == 0)[:, None], jax.tree.map(lambda array: array[0], stack)
        update = jnp.where(on, product(jnp.where(on, x, 0), adapter, precision), 0)
    else:
        update = _regrouped(x, stack, ids, precision)
    return (update + jnp.where(ids < count, 0, jnp.nan).astype(x.dtype)[:, None]).reshape(shape)


def side_by_side(x: Array, stack: Stack, ids: Array, precision: lax.PrecisionLike) -> tuple[Array, Array]:
    """The update of a head whose tokens use different adapters, and the tokens `[..., 1]` whose result must be NaN.

    The adapters are laid side by side in one matrix that all tokens share, so `defer` can compute its columns a tile at
    a time. Every token then meets every adapter, so an adapter or a token that is not finite is set to zero first.
    """
    assert stack.a is not None
    used = checked_lora(LoRAWeights(stack.a, stack.b, stack.scale, ids), x.shape[:-1], x.shape[-1], stack.b.shape[-1])
    stack = Stack(used.a, used.b, used.scale)  # With fewer ids than adapters, this holds only the chosen ones.
    ids, count = per_token(used.ids, x.shape[:-1])[..., None], len(stack.b)
    is_finite = jnp.all(jnp.stack([jnp.isfinite(w).reshape(count, -1).all(1) for w in jax.tree.leaves(stack)]), axis=0)
    a, b, scale = jax.tree.map(lambda w: jnp.where(lax.expand_dims(is_finite, range(1, w.ndim)), w, 0), stack)
    is_chosen = ids == lax.broadcast_to_rank(jnp.arange(count), ids.ndim)  # [..., n]
    is_bad = (ids >= count) | ~take(is_finite, ids, True) | ~jnp.isfinite(x).all(axis=-1, keepdims=True)
    low = jnp.einsum("...d,ndr->...nr", jnp.where(is_bad, 0, x), a.astype(x.dtype), precision=precision)
    low = jnp.where(is_chosen[..., None], low * lax.broadcast_to_rank(scale[:, None], low.ndim), 0).astype(x.dtype)
    up = b.reshape(-1, b.shape[-1]).astype(x.dtype)
    update = jnp.matmul(low.reshape(*x.shape[:-1], len(up)), up, precision=precision)
    return update, is_bad


def take(arrays: T, index: Array, fill: int = 0) -> T:
    """Takes rows of each array. An index out of range gives `fill`."""
    return jax.tree.map(lambda x: x.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False), arrays)


def _choose(stack: Stack, ids: Array) -> Stack:
    """The adapter of each id: zeros for a negative one, and a NaN scale for one past the stack."""
    chosen = take(stack, ids)
    return chosen._replace(scale=jnp.where(ids < len(stack.b), chosen.scale, jnp.nan))


def product(x: Array, adapter: Stack, precision: lax.PrecisionLike) -> Array:
    """One adapter on `x [..., D]`. If their dtypes differ, the smaller operand is the one that is converted."""
    few_tokens = math.prod(x.shape[:-1]) < len(adapter.b)
    dtype = jnp.promote_types(x.dtype, adapter.b.dtype) if few_tokens else x.dtype
    wide, low = jnp.promote_types(dtype, jnp.float32), x
    if adapter.a is not None:
        low = jnp.matmul(x.astype(dtype), adapter.a.astype(dtype), precision=precision)
    low = (low.astype(wide) * adapter.scale.astype(wide)).astype(dtype)
    return jnp.matmul(low, adapter.b.astype(dtype), precision=precision).astype(x.dtype)


def _products(blocks: Array, stack: Stack, precision: lax.PrecisionLike) -> Array:
    """Applies adapter `i` to `blocks[i]`."""
    return jax.vmap(functools.partial(product, precision=precision))(blocks, stack)


def _regrouped(x: Array, stack: Stack, ids: Array, precision: lax.PrecisionLike) -> Array:
    """Sorts the tokens `x [T, D]` into a block for each adapter, so that the stack is read once and not copied.

    A block has a few more rows than an even share of the tokens. Only if one overflows do further blocks run, each with
    a copy of its adapter.
    """
    count, runs = len(stack.b), _runs(x, len(stack.b))
    x, ids = x.reshape(*runs, -1, x.shape[-1]), ids.reshape(*runs, -1)
    length, share = ids.shape[-1], ids.shape[-1] / count
    size = min(length, max(FEWEST_ROWS, math.ceil(share + 3 * math.sqrt(share))))
    chosen = jax.nn.one_hot(ids, count, dtype=jnp.int32)
    # Each token's place among the tokens of its adapter, or -1 if it has no adapter.
    place = jnp.sum(jnp.cumsum(chosen, axis=-2) * chosen, axis=-1) - 1

    def fitting(stack: Stack, x: Array, ids: Array, place: Array, totals: Array) -> Array:
        return _in_blocks(x, stack, jnp.where((place >= 0) & (place < size), ids * size + place, -1), size, precision)

    def overflowing(stack: Stack, x: Array, ids: Array, place: Array, totals: Array) -> Array:
        blocks = jnp.maximum(totals - 1, 0) // size  # The number of further blocks that each adapter needs.
        ends = jnp.cumsum(blocks)
        owners = jnp.sum(ends[None] <= jnp.arange((length - 1) // size)[:, None], axis=1)
        row = jnp.where(place >= size, take(ends - blocks, ids) * size + place - size, -1)
        return fitting(stack, x, ids, place, totals) + _in_blocks(x, take(stack, owners), row, size, precision)

    def each_run(fn: Callable[..., Array]) -> Callable[..., Array]:
        return jax.vmap(fn, (None, 0, 0, 0, 0)) if runs else fn

    operands = stack, x, ids, place, chosen.sum(axis=-2)
    if size == length:
        update = each_run(fitting)(*operands)
    else:  # Without the checkpoints, each branch would fill the other's residuals with zeros.
        branches = (jax.checkpoint(each_run(branch)) for branch in (overflowing, fitting))
        update = lax.cond(place.max() >= size, *branches, *operands)
    return update.reshape(ids.size, -1)


def _runs(x: Array, count: int) -> tuple[int, ...]:
    """On a mesh, the tokens are split into runs that are sorted separately, so that none leaves its device."""
    mesh = mesh_of(x)
    runs = math.gcd(len(x), math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes))
    return (runs,) if runs > 1 and len(x) > FEWEST_ROWS * count else ()  # Few tokens are cheaper to send than to pad.


def _in_blocks(x: Array, stack: Stack, row: Array, size: int, precision: lax.PrecisionLike) -> Array:
    """Puts token `t` in row `row[t]` of the blocks, applies each block's adapter, and gives zeros for row -1."""
    tokens = jnp.full(len(stack.b) * size, -1)
    tokens = tokens.at[row].set(jnp.arange(len(x)), mode="drop", wrap_negative_indices=False)
    update = _products(take(x, tokens.reshape(-1, size)), stack, precision)
    return take(update.reshape(len(tokens), -1), row)
