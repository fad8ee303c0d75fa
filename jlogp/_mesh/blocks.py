"""Run a `head_fn` that cannot be cut into columns: as written, on blocks of rows, under ordinary autodiff.

On a mesh, only the compiler knows how the function's weights are sharded, so this loop is outside our `shard_map`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import as_spec, automatic, axes_size, free_axes, mesh_of
from jlogp._base.shapes import is_float
from jlogp._logits.head_fn import Function
from jlogp._logits.heads import Given, Head, Role, combine, innermost, map_parts, only, with_innermost
from jlogp._logits.tokens import explicit_layout, flatten_tokens
from jlogp._mesh import gradients
from jlogp._mesh.split import manual_axes
from jlogp._sweep.batch import Tokens
from jlogp._sweep.spec import Spec

Run = Callable[[Spec, tuple[Head, ...], Tokens], Any]


def map_blocks(run: Run, spec: Spec, heads: tuple[Head, ...], tokens: Tokens) -> Any:
    """Calls `run` on one block of tokens at a time, with each head function replaced by its logits for that block."""
    mesh, (*shape, columns) = mesh_of((heads, tokens)), heads[0].shape
    token_axes, _ = explicit_layout(heads[0])
    row_axes, devices, count = sum(token_axes, ()), axes_size(mesh, free_axes(mesh)), math.prod(shape)
    blocks = max(math.ceil(count / (devices * spec.backend.function_rows(columns))), 1)
    rows = math.ceil(count / (blocks * devices))

    def cut(x: Array, role: Role) -> Array:
        """Splits rows into blocks, each with some rows from every device. Rows added as padding are not live."""
        x = jnp.pad(x, [(0, devices * blocks * rows - count)] + [(0, 0)] * (x.ndim - 1))
        return lax.collapse(x.reshape(devices, blocks, rows, *x.shape[1:]).swapaxes(0, 1), 1, 3)

    def join(x: Array) -> Array:
        x = lax.collapse(x.reshape(blocks, devices, rows, *x.shape[2:]).swapaxes(0, 1), 0, 3)
        return x[:count].reshape((*shape, *x.shape[1:]))

    # The weights are cast to float32 outside the loop, so that their gradients are summed over blocks before rounding.
    wide = map_parts(lambda x, role: x.astype(heads[0].dtype) if is_float(x) and x.itemsize < 4 else x, heads)

    def block(own: tuple[tuple[Head, ...], Tokens]) -> Any:
        shared = map_parts(lambda x, role, like: x.astype(like.dtype), wide, heads)
        return run(spec, tuple(_applied(spec, head, own[1].live) for head in combine(own[0], shared)), own[1])

    def block_if_live(own: tuple[tuple[Head, ...], Tokens]) -> Any:
        if not mesh.empty:  # Devices must agree on which blocks run, since a block may hold collectives.
            return block(own)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, own))
        return lax.cond(own[1].live.any(), block, lambda own: zeros, own)

    per_token = only(lambda role: role.tokens, (heads, tokens))
    stacked = automatic(
        lambda some: map_parts(cut, flatten_tokens(some, tuple(shape))), mesh, as_spec((), row_axes), per_token
    )
    with jax.sharding.use_abstract_mesh(mesh):
        results = lax.map(jax.checkpoint(block_if_live, prevent_cse=False), stacked)
    return automatic(lambda results: jax.tree.map(join, results), mesh, as_spec(*token_axes), results)


def _applied(spec: Spec, head: Head, live: Array) -> Head:
    """Replaces the head's `Function`, if it has one, by the array of logits that it computes."""
    if not isinstance(function := innermost(head), Function):
        return head
    axes, closure = manual_axes((head,), spec.vocab_axes), function.closure
    hidden = gradients.replicated_input(function.without_ignored_rows(live).hidden, axes, spec.vocab_grad)
    closure = jax.tree.map(lambda x: gradients.of_unknown_kind(x, axes, spec.vocab_grad), closure)
    return with_innermost(head, Given(function.replace(hidden=hidden, closure=closure).logits(head.dtype)))
