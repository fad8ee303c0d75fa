"""Where a token's row is in a table that may be padded, laid out for shards, and split over a mesh axis."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jlogp.axes import Axes, as_axes, automatic, explicit_axes, mesh_of
from jlogp.layout import VocabLayout, token_count
from jlogp.mesh.unchecked import replicated_result
from jlogp.shapes import first_offender


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    size: int | VocabLayout | None = None  # None: every row is a token
    axis: str | tuple[str, ...] | None = None

    def rows_of_tokens(self, rows: int) -> np.ndarray:
        """The row of each token id, in a table of this many rows."""
        count = token_count(self.size, rows)
        return self.size.sharded_to_full[:count] if isinstance(self.size, VocabLayout) else np.arange(count)

    def lookup(self, table: Array, tokens: Array, adapter_ids: Array | None = None, out_sharding: Any = None) -> Array:
        """Rows `[..., F]` of `table [V, F]`, or of a stack `[n, V, F]`.

        As in `nnx.Embed`, a negative id counts from the end. One out of range raises, or gives NaN if it is traced.
        """
        mesh, axes = mesh_of((table, tokens)), as_axes(self.axis) or explicit_axes(table, -2)
        if not set(axes) <= set(mesh.axis_names):
            raise ValueError(f"vocab_axis is {self.axis!r}, but the mesh has the axes {dict(mesh.shape)}.")
        shards, is_shard = math.prod(mesh.shape[axis] for axis in axes), bool(set(axes) & set(mesh.manual_axes))
        rows = table.shape[-2] * (shards if is_shard else 1)
        if rows % shards:
            raise ValueError(f"The table's {rows} rows do not divide among the {shards} devices of {axes}.")
        index = self._index(tokens, rows)
        if is_shard:
            return _nan_outside(index, _take_from_shards(axes, table, index, adapter_ids))
        spec = getattr(out_sharding, "spec", out_sharding)
        return _lookup(
            table, index, adapter_ids, mesh, axes, P(*jax.typeof(index).sharding.spec) if spec is None else spec
        )

    def _index(self, tokens: Array, rows: int) -> Array:
        """Each token's row, or -1."""
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"Token ids must be integers, but have dtype {tokens.dtype}.")
        row_of = self.rows_of_tokens(rows)
        size = len(row_of)
        if (bad := first_offender(lambda x: (x < -size) | (x >= size), tokens)) is not None:
            raise ValueError(f"Token id {bad} is outside the vocabulary of {size} tokens.")
        tokens = jnp.asarray(tokens)
        if not jnp.issubdtype(tokens.dtype, jnp.signedinteger):
            tokens = jnp.minimum(tokens.astype(jnp.uint32), jnp.uint32(size))
        tokens = tokens.astype(jnp.int32)
        index = tokens % size
        if row_of[-1] != size - 1:
            index = automatic(lambda i: jnp.asarray(row_of)[i], mesh_of(index), jax.typeof(index).sharding.spec, index)
        return jnp.where((tokens >= -size) & (tokens < size), index, -1)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _lookup(table: Array, index: Array, adapter_ids: Array | None, mesh: AbstractMesh, axes: Axes, spec: P) -> Array:
    def rows(table: Array, index: Array, adapter_ids: Array | None) -> Array:
        take: Callable[..., Array] = _take
        if axes:
            specs = P(*[None] * (table.ndim - 2), axes), P(), P()
            take = jax.shard_map(
                functools.partial(_take_from_shards, axes), in_specs=specs, out_specs=P(), axis_names=set(axes)
            )
        return _nan_outside(index, take(table, index, adapter_ids))

    return automatic(rows, mesh, spec, table, index, adapter_ids)


def _nan_outside(index: Array, rows: Array) -> Array:
    return jnp.where(index[..., None] >= 0, rows, jnp.nan)


def _take(table: Array, index: Array, adapter_ids: Array | None) -> Array:
    rows = table.at[index] if adapter_ids is None else table.at[adapter_ids, index]
    return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _take_from_shards(axes: Axes, shard: Array, index: Array, adapter_ids: Array | None) -> Array:
    """Each device gives the rows that it holds, and zeros for the rest."""
    rows = _take(shard, index - lax.axis_index(axes) * shard.shape[-2], adapter_ids)
    # XLA's CPU compiler aborts on a bf16 psum where only some axes are manual.
    total = lax.psum(rows.astype(jnp.promote_types(rows.dtype, jnp.float32)), axes)
    return replicated_result(total, axes).astype(shard.dtype)
