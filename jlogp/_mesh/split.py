"""Split global arrays over the mesh: the vocabulary over its axes, and the tokens over all the others."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jlogp._base.axes import Axes, as_spec, automatic, free_axes, mesh_of, varying_axes
from jlogp._base.shapes import Shape
from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import LazyLogits, Logits, explicit_layout, map_parts, vocabulary_parts
from jlogp._mesh import gradients, unchecked
from jlogp._mesh.chunks import map_chunks
from jlogp._mesh.task import Task, Tokens, run_on_shard, spread


def total_columns(logits: tuple[Logits, ...], vocab_axes: Axes) -> int:
    """The columns on all shards together."""
    if not vocab_axes:
        return logits[0].shape[-1]
    return logits[0].shape[-1] * _size(mesh_of(logits), manual_axes(logits, vocab_axes))


def run(task: Task, logits: tuple[Logits, ...], tokens: Tokens, shared: Any = None) -> Any:
    """Run a task on any mesh or none. `shared` is replicated."""
    mesh, manual = mesh_of((logits, tokens)), manual_axes(logits, task.vocab_axes)
    free = free_axes(mesh)
    if not free:
        _check_layout(task, mesh, manual)
        return automatic(functools.partial(_unsplit, task, manual), mesh, P(), logits, tokens, shared)
    if mesh.auto_axes:
        logits, tokens = jax.tree.map(gradients.sharded_alike, (logits, tokens))
    if any(isinstance(part, LazyLogits) and part.head_fn for part in logits):
        return map_chunks(functools.partial(run, task, shared=shared), logits, tokens, _size(mesh, free))
    named = tuple(axis for axis in task.vocab_axes if axis in free)
    found = [] if task.vocab_axes else [axes for part in logits if (axes := explicit_layout(part)[1])]
    vocab = found[0] if found else named
    token_axes, _ = explicit_layout(logits[0], vocab)
    _check_layout(task, mesh, manual or vocab)
    split = functools.partial(_shard_map, task, manual, free, vocab, token_axes)
    if not math.prod(logits[0].shape[:-1]):
        split = functools.partial(_unsplit, task, manual)
    whole = functools.partial(automatic, split, mesh, as_spec(*token_axes))
    return (_nestable(whole, mesh) if mesh.explicit_axes else whole)(logits, tokens, shared)


def manual_axes(logits: tuple[Logits, ...], axes: Axes) -> Axes:
    """Those of `axes` over which the caller has already split the vocabulary."""
    mesh = mesh_of(logits) if axes else None
    if mesh is None:
        return ()
    if unknown := [axis for axis in axes if axis not in mesh.axis_names]:
        where = "there is no mesh that jlogp can see: shard the arrays, or use jax.set_mesh (not `with mesh:`)"
        raise ValueError(
            f"vocab_axis names {unknown[0]!r}, but "
            + (where if mesh.empty else f"the mesh's axes and sizes are {dict(mesh.shape)}")
        )
    manual = tuple(axis for axis in axes if axis in mesh.manual_axes)
    if manual and manual != axes:
        raise ValueError(f"vocab_axis names {axes}, but shard_map has split only {manual} of {dict(mesh.shape)}")
    if unchecked.is_unchecked(manual):
        return manual
    # An array that shard_map has replicated is the whole vocabulary, not a shard of it.
    heads: list[Any] = [part.head_fn for part in logits if isinstance(part, LazyLogits)]
    heads += [x for part in logits for x, _ in vocabulary_parts(part)]
    return tuple(axis for axis in manual if axis in varying_axes(heads))


def _check_layout(task: Task, mesh: AbstractMesh, axes: Axes) -> None:
    if isinstance(task.vocab_size, VocabLayout) and _size(mesh, axes) not in (1, task.vocab_size.num_shards):
        raise ValueError(
            f"the VocabLayout is for {task.vocab_size.num_shards} shards, but the vocabulary is split over {axes} "
            f"into {_size(mesh, axes)}"
        )


def _size(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _unsplit(task: Task, manual: Axes, logits: tuple[Logits, ...], tokens: Tokens, shared: Any) -> Any:
    return run_on_shard(task, manual, *spread(logits, tokens), shared)


def _shard_map(
    task: Task,
    manual: Axes,
    free: Axes,
    vocab: Axes,
    token_axes: list[Axes],
    logits: tuple[Logits, ...],
    tokens: Tokens,
    shared: Any,
) -> Any:
    mesh, shape = jax.sharding.get_abstract_mesh(), logits[0].shape[:-1]
    logits, tokens = spread(logits, tokens)
    token_axes = _share_tokens(mesh, shape, token_axes, [axis for axis in free if axis not in vocab])

    def dimensions(x: Array, has_tokens: bool, vocab_dimension: int | None) -> list[Axes]:
        axes = [*token_axes] if has_tokens else []
        axes += [()] * (x.ndim - len(axes))
        if vocab_dimension is not None:
            axes[vocab_dimension] = vocab
        return axes

    def pad(x: Array, *kind: Any) -> Array:
        """New tokens are not live, and new columns are past `task.vocab_size`."""
        widths = [(0, -n % _size(mesh, axes)) for n, axes in zip(x.shape, dimensions(x, *kind), strict=True)]
        return jnp.pad(x, widths) if any(after for _, after in widths) else x

    specs = tuple(map_parts(lambda *part: as_spec(*dimensions(*part)), part) for part in logits)
    results = jax.shard_map(
        _nestable(functools.partial(run_on_shard, task, manual or vocab), mesh),
        in_specs=(specs, as_spec(*token_axes), P()),
        out_specs=as_spec(*token_axes),
        axis_names=set(free),
        check_vma=not unchecked.is_unchecked(mesh.manual_axes),
    )(tuple(map_parts(pad, part) for part in logits), jax.tree.map(lambda x: pad(x, True, None), tokens), shared)
    return jax.tree.map(lambda x: x[tuple(map(slice, shape))], results)


def _nestable(fn: Callable[..., Any], mesh: AbstractMesh) -> Callable[..., Any]:
    """JAX cannot lower the residuals of a checked `shard_map` inside another, so there we leave none."""
    return jax.checkpoint(fn) if mesh.manual_axes and not unchecked.is_unchecked(mesh.manual_axes) else fn


def _share_tokens(mesh: AbstractMesh, shape: Shape, token_axes: list[Axes], spare: list) -> list[Axes]:
    """Give each axis that splits nothing yet to the first token dimension that it divides, or else the longest."""
    token_axes = list(token_axes)
    for axis in spare:
        if not any(axis in axes for axes in token_axes) and shape:
            left = [n / _size(mesh, axes) for n, axes in zip(shape, token_axes, strict=True)]
            best = next((i for i, n in enumerate(left) if n % mesh.shape[axis] == 0), left.index(max(left)))
            token_axes[best] += (axis,)
    return token_axes
