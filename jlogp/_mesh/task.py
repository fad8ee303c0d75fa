"""Run a task on one device: flatten the tokens, and turn the logits and options into a `Shard`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.axes import Axes, vary, varying_axes
from jlogp._base.shapes import Shape, per_token, to_int32
from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import Logits, map_parts, result_dtype, to_source
from jlogp._mesh import gradients, unchecked
from jlogp._mesh.shard import Shard
from jlogp._sweep import Batch, Source
from jlogp._sweep.rows import where_live
from jlogp._sweep.source import CAPTURED

T = TypeVar("T")


class Tokens(NamedTuple):
    """Arrays that begin with the tokens' shape, or with a part of it until they are spread."""

    mask: Any
    temperature: Array | None
    labels: Array | None
    inputs: Any

    def spread(self, shape: Shape) -> "Tokens":
        """Broadcast, with a boolean mask that also leaves out negative labels."""
        mask, temperature, labels, inputs = jax.tree.map(lambda x: per_token(x, shape), self)
        live = jnp.ones(shape, bool) if mask is None else mask.astype(bool)
        labels = None if labels is None else to_int32(labels)
        return Tokens(live if labels is None else live & (labels >= 0), temperature, labels, inputs)


def spread(logits: tuple[Logits, ...], tokens: Tokens) -> tuple[tuple[Logits, ...], Tokens]:
    """Give every per-token array the tokens' whole shape."""
    shape = logits[0].shape[:-1]
    parts = (map_parts(lambda x, has_tokens, _: per_token(x, shape) if has_tokens else x, part) for part in logits)
    return tuple(parts), tokens.spread(shape)


@dataclasses.dataclass(frozen=True)
class Task:
    """`fn(shard, (labels, inputs), shared, *settings)` maps flat per-token inputs to flat per-token results."""

    fn: Callable[..., Any]
    settings: tuple[Hashable, ...]
    vocab_size: int | VocabLayout
    vocab_axes: Axes
    implementation: str | None


def run_on_shard(task: Task, axes: Axes, logits: tuple[Logits, ...], tokens: Tokens, shared: Any) -> Any:
    """Flatten the tokens, run the task, and give its results their shape back. Ignored tokens get zeros."""
    shape = logits[0].shape[:-1]

    def flatten(x: Array) -> Array:
        return x.reshape(math.prod(shape), *x.shape[len(shape) :])

    logits = tuple(map_parts(lambda x, has_tokens, _: flatten(x) if has_tokens else x, part) for part in logits)
    live, temperature, labels, inputs = jax.tree.map(flatten, tokens)
    live, labels, inputs = replicated((live, labels, inputs), axes)
    inputs = jax.tree.map(lambda x: unchecked.replicated_input(x, axes), inputs)
    dtype = result_dtype([jax.ShapeDtypeStruct((), part.dtype) for part in logits])
    varying = varying_axes((logits, tokens, shared, lax.axis_index(axes) if axes else None))
    summed = functools.partial(gradients.summed, dtype=dtype, varying=varying)
    sources = tuple(to_source(part, dtype, live, summed) for part in logits)
    shard = Shard(Batch(sources, live), axes, task.vocab_size, task.implementation, live)
    rows = {}
    if temperature is not None:
        # As a compile-time constant it would be folded into the soft-cap, and change the last bit.
        rows["temperature"] = lax.optimization_barrier(jnp.where(temperature > 0, temperature.astype(dtype), jnp.nan))
    size = sources[0].size
    padded = shard.token_count < size * (lax.axis_size(axes) if axes else 1)
    columns = {"valid": shard.tokens_of(jnp.arange(size)) >= 0} if padded else {}
    sources = tuple(_prepare(source, rows, columns, varying, axes) for source in sources)
    shard = dataclasses.replace(shard, batch=Batch(sources, vary(live, varying)))

    results = task.fn(shard, (labels, inputs), shared, *task.settings)
    results = where_live(live, results, jax.tree.map(jnp.zeros_like, results))
    return jax.tree.map(lambda x: unchecked.replicated_result(x.reshape((*shape, *x.shape[1:])), axes), results)


def replicated(tree: T, axes: Axes) -> T:
    """Type as replicated what is equal on all shards, such as gathered labels. Else the results would count as one
    for each shard, and their cotangents add up."""

    def first(x: Array) -> Array:
        over = tuple(axis for axis in axes if axis in varying_axes(x))
        return lax.psum(jnp.where(lax.axis_index(over) == 0, x, jnp.zeros_like(x)), over).astype(x.dtype) if over else x

    return jax.tree.map(first, tree)


def _prepare(source: Source, rows: dict, columns: dict, varying: frozenset, axes: Axes) -> Source:
    """Add the options' arrays, and make gradients that are summed over devices add up before they are rounded."""

    def target(name: str, x: Array) -> Array:
        if name.startswith(CAPTURED):  # The head function sums these itself.
            return unchecked.no_grad_inside(x, axes, "nothing shows which of the arrays that head_fn uses are shards")
        x = vary(x, varying) if name == "logits" else gradients.summed(x, source.dtype, varying)
        return unchecked.replicated_input(x, axes) if name != "logits" and name in source.rows else x

    source = dataclasses.replace(source, rows=source.rows | rows, columns=source.columns | columns)
    targets = {name: target(name, x) for name, x in (source.targets | rows).items()}
    source = source.map(lambda name, x: x if name.startswith(CAPTURED) else vary(lax.stop_gradient(x), varying))
    return dataclasses.replace(source, targets=targets)
