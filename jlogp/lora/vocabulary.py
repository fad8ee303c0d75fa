"""Where a token's row is in a table that may be padded, laid out for shards, and split over a mesh axis."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jlogp._base.axes import Axes, as_axes, automatic, explicit_axes, mesh_of
from jlogp._base.shapes import first_offender
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._mesh.gradients import check_vocab_grad, replicated_result
from jlogp.lora.sharding import sharded_like


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """An embedding's options `vocab_size`, `vocab_axis` and `vocab_grad`."""

    size: int | VocabLayout | None = None  # If None, every row is a token.
    axis: str | tuple[str, ...] | None = None
    grad: str | None = None

    def __post_init__(self) -> None:
        check_vocab_grad(self.grad)

    def rows_of_tokens(self, rows: int) -> np.ndarray:
        """The row of each token id, in a table of this many rows."""
        count = token_count(self.size, rows)
        return self.size.sharded_to_full[:count] if isinstance(self.size, VocabLayout) else np.arange(count)

    def lookup(self, table: Array, tokens: Array, adapter_ids: Array | None = None, out_sharding: Any = None) -> Array:
        """Rows `[..., F]` of `table [V, F]`, or of a stack `[n, V, F]` with zeros for an adapter that is not in it.

        As in `nnx.Embed`, a negative token counts from the end. One out of range raises, or gives NaN if it is traced.
        """
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"Token ids must be integers, but have dtype {tokens.dtype}.")
        mesh, axes = mesh_of((table, tokens)), as_axes(self.axis) or explicit_axes(table, -2)
        if not set(axes) <= set(mesh.axis_names):
            raise ValueError(f"vocab_axis is {self.axis!r}, but the mesh has the axes {dict(mesh.shape)}.")
        shards, is_shard = math.prod(mesh.shape[axis] for axis in axes), bool(set(axes) & set(mesh.manual_axes))
        rows = table.shape[-2] * (shards if is_shard else 1)
        if rows % shards:
            raise ValueError(f"The table's {rows} rows do not divide among the {shards} devices of {axes}.")
        size = token_count(self.size, rows)
        if (bad := first_offender(lambda x: (x < -size) | (x >= size), tokens)) is not None:
            raise ValueError(f"Token id {bad} is outside the vocabulary of {size} tokens.")
        if is_shard:
            index = self.index(tokens, rows)
            return _nan_outside(index, _take_from_shards(axes, self.grad, table, index, adapter_ids))
        return _lookup(self, axes, getattr(out_sharding, "spec", out_sharding), table, tokens, adapter_ids)

    def index(self, tokens: Array, rows: int) -> Array:
        """Each token's row in the table, or -1 if the token is outside the vocabulary."""
        size, tokens = token_count(self.size, rows), jnp.asarray(tokens)
        if tokens.itemsize >= 4:  # Saturate, so that an id outside the vocabulary stays outside as an int32.
            tokens = jnp.clip(tokens, 0 if tokens.dtype.kind == "u" else -size - 1, size)
        tokens = tokens.astype(jnp.int32)
        index = jnp.where(tokens < 0, tokens + size, tokens)
        if isinstance(self.size, VocabLayout):
            index = sharded_like(index, lambda i: jnp.asarray(self.rows_of_tokens(rows))[i])(index)
        return jnp.where((tokens >= -size) & (tokens < size), index, -1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _lookup(
    vocabulary: Vocabulary, axes: Axes, spec: P | None, table: Array, tokens: Array, ids: Array | None
) -> Array:
    def rows(table: Array, index: Array, ids: Array | None) -> Array:
        if not axes:
            return _nan_outside(index, _take(table, index, ids))
        specs = P(*[None] * (table.ndim - 2), axes), P(), P()
        take = functools.partial(_take_from_shards, axes, "jax")
        take = jax.shard_map(take, in_specs=specs, out_specs=P(), axis_names=set(axes))
        return _nan_outside(index, take(table, index, ids))

    index = vocabulary.index(tokens, table.shape[-2])
    spec = P(*jax.typeof(index).sharding.spec) if spec is None else spec
    return automatic(rows, mesh_of((table, tokens)), spec, table, index, ids)


def _nan_outside(index: Array, rows: Array) -> Array:
    return jnp.where(index[..., None] >= 0, rows, jnp.nan)


def _take(table: Array, index: Array, adapter_ids: Array | None) -> Array:
    rows = table.at[index] if adapter_ids is None else table.at[adapter_ids, index]
    return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _take_from_shards(
    axes: Axes, vocab_grad: str | None, shard: Array, index: Array, adapter_ids: Array | None
) -> Array:
    """Each device gives the rows that it holds, and zeros for the rest."""
    rows = _take(shard, index - lax.axis_index(axes) * shard.shape[-2], adapter_ids)
    # XLA's CPU compiler aborts on a bf16 psum where only some axes are manual.
    total = lax.psum(rows.astype(jnp.promote_types(rows.dtype, jnp.float32)), axes)
    return replicated_result(total, axes, vocab_grad).astype(shard.dtype)
