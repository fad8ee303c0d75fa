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

from jlogp._base.axes import Axes, as_spec, automatic, axes_size, free_axes, is_unchecked, mesh_of, varying_axes
from jlogp._base.shapes import Shape
from jlogp._logits.head_fn import Function
from jlogp._logits.heads import Head, Role, innermost, map_parts, parts
from jlogp._logits.layout import VocabLayout
from jlogp._logits.tokens import explicit_layout, spread_tokens
from jlogp._logits.traced import Traced
from jlogp._mesh.shard import Shard
from jlogp._sweep.batch import Tokens
from jlogp._sweep.spec import Spec


def run_on_mesh(spec: Spec, heads: tuple[Head, ...], tokens: Tokens) -> Any:
    """Runs a call on global arrays, or on one device's arrays inside the caller's `shard_map` or `pmap`."""
    mesh, manual = mesh_of((heads, tokens)), manual_axes(heads, spec.vocab_axes)
    free = free_axes(mesh)
    spec = spec.replace(mapped_axes=tuple(axis for axis in mesh.explicit_axes if axis not in free))
    if not free:
        return automatic(functools.partial(Shard.run, _split_over(manual, spec, mesh)), mesh, P(), heads, tokens)
    heads, tokens = jax.tree.map(_without_reduced_axes, (heads, tokens))
    named = tuple(axis for axis in spec.vocab_axes if axis in free)
    found = [] if spec.vocab_axes else [axes for head in heads if (axes := explicit_layout(head)[1])]
    vocab = found[0] if found else named
    vocab += () if manual else _borrowed_axes(spec, mesh, heads, vocab)
    token_axes, _ = explicit_layout(heads[0], vocab)
    # If the `shard_map` over the vocabulary is our own, any `grad` is outside it, which is what "jax" is for.
    spec = _split_over(manual or vocab, spec, mesh).replace(vocab_grad=spec.vocab_grad if manual else "jax")
    split = functools.partial(_shard_map, spec, free, vocab, token_axes)
    if not math.prod(heads[0].shape[:-1]):
        split = functools.partial(Shard.run, spec.replace(vocab_axes=manual))
    whole = functools.partial(automatic, split, mesh, as_spec(*token_axes))
    return (_nestable(whole, mesh) if mesh.explicit_axes else whole)(heads, tokens)


def total_columns(heads: tuple[Head, ...], vocab_axes: Axes) -> int:
    """Returns the number of columns on all shards together."""
    return heads[0].columns * (axes_size(mesh_of(heads), manual_axes(heads, vocab_axes)) if vocab_axes else 1)


def manual_axes(heads: tuple[Head, ...], axes: Axes) -> Axes:
    """Returns those of `axes` over which the caller's `shard_map` or `pmap` has already split the vocabulary."""
    mesh = mesh_of(heads) if axes else None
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
    if is_unchecked(manual):
        return manual
    # An array that shard_map has replicated is the whole vocabulary, not a shard of it.
    columns = [x for x, role in parts(heads) if role.vocab is not None]
    columns += [base.closure for base in map(innermost, heads) if isinstance(base, Function)]
    return tuple(axis for axis in manual if axis in varying_axes(columns))


def _borrowed_axes(spec: Spec, mesh: AbstractMesh, heads: tuple[Head, ...], vocab: Axes) -> Axes:
    """Returns the FSDP axes that should split the vocabulary in this call, or () if they should split the tokens.

    These are the Auto axes that split the heads along the hidden dimension. If they split the tokens, each device must
    gather its columns of the head, and sum their gradient in float32. If they split the vocabulary, it must gather the
    tokens instead. A token takes about four times the memory of a column, so that is cheaper when tokens are few.
    """
    first, *others = (base.depth_axes if isinstance(base, Traced) else () for base in map(innermost, heads))
    axes = tuple(a for a in first if a in mesh.auto_axes and a not in vocab and all(a in own for own in others))
    *shape, columns = heads[0].shape
    is_cheaper = 4 * math.prod(shape) * axes_size(mesh, vocab) <= columns
    can_split = columns % axes_size(mesh, vocab + axes) == 0 and not isinstance(spec.vocab_size, VocabLayout)
    return axes if is_cheaper and can_split else ()


def _split_over(axes: Axes, spec: Spec, mesh: AbstractMesh) -> Spec:
    layout, shards = spec.vocab_size, axes_size(mesh, axes)
    if isinstance(layout, VocabLayout) and shards not in (1, layout.num_shards):
        raise ValueError(
            f"the VocabLayout is for {layout.num_shards} shards, but the vocabulary is split over {axes} into {shards}"
        )
    return spec.replace(vocab_axes=axes)


def _without_reduced_axes(x: Array) -> Array:
    """Drops the `reduced` axes from an input's type. It is replicated over them, and only its gradient differs."""
    sharding = jax.typeof(x).sharding
    return (
        jax.reshard(x, sharding.update(spec=sharding.spec.update(reduced=frozenset()))) if sharding.spec.reduced else x
    )


def _shard_map(
    spec: Spec, free: Axes, vocab: Axes, token_axes: list[Axes], heads: tuple[Head, ...], tokens: Tokens
) -> Any:
    """Pads tokens and columns until they divide evenly, runs a `Shard` on each device, and drops the padding."""
    mesh, shape = jax.sharding.get_abstract_mesh(), heads[0].shape[:-1]
    arguments = spread_tokens((heads, tokens), shape)
    token_axes = _share_tokens(mesh, shape, token_axes, [axis for axis in free if axis not in vocab])

    def dimensions(x: Array, role: Role) -> list[Axes]:
        axes = [*token_axes] if role.tokens else []
        axes += [()] * (x.ndim - len(axes))
        if role.vocab is not None:
            axes[role.vocab] = vocab
        return axes

    def pad(x: Array, role: Role) -> Array:
        """Added tokens are not live, and added columns are past `spec.vocab_size`, so neither affects a result."""
        widths = [(0, -n % axes_size(mesh, axes)) for n, axes in zip(x.shape, dimensions(x, role), strict=True)]
        return jnp.pad(x, widths) if any(after for _, after in widths) else x

    results = jax.shard_map(
        _nestable(functools.partial(Shard.run, spec), mesh),
        in_specs=map_parts(lambda *part: as_spec(*dimensions(*part)), arguments),
        out_specs=as_spec(*token_axes),
        axis_names=set(free),
        check_vma=not is_unchecked(mesh.manual_axes),
    )(*map_parts(pad, arguments))
    return jax.tree.map(lambda x: x[tuple(map(slice, shape))], results)


def _nestable(fn: Callable[..., Any], mesh: AbstractMesh) -> Callable[..., Any]:
    """Rematerialises `fn` inside a checked `shard_map`, where JAX cannot lower the residuals of a nested one."""
    return jax.checkpoint(fn) if mesh.manual_axes and not is_unchecked(mesh.manual_axes) else fn


def _share_tokens(mesh: AbstractMesh, shape: Shape, token_axes: list[Axes], spare: list) -> list[Axes]:
    """Assigns each `spare` mesh axis to the first token dimension that it divides evenly, or else to the longest."""
    token_axes = list(token_axes)
    for axis in spare:
        if not any(axis in axes for axes in token_axes) and shape:
            left = [n / axes_size(mesh, axes) for n, axes in zip(shape, token_axes, strict=True)]
            best = next((i for i, n in enumerate(left) if n % mesh.shape[axis] == 0), left.index(max(left)))
            token_axes[best] += (axis,)
    return token_axes
