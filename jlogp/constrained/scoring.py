"""The model's exact log-prob of every option, reading each common prefix once."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jlogp.constrained.model import StepFn, VocabSize, as_pytree, call, check_inputs, materialize, replicated
from jlogp.constrained.schedule import Schedule, plan
from jlogp.constrained.trie import TokenTrie, padded
from jlogp.logits import Logits
from jlogp.logprobs import gather_logprobs
from jlogp.sweep.varying import vary_like

ROWS_PER_CALL = 32  # lanes times batch, unless told otherwise
MOST_GATHERED = 64  # past this many children, a node's few rows of logits are smaller than their gathered columns


class _Sizes(NamedTuple):
    slots: int
    root_children: int  # the most tokens that can follow the prompt
    children: int  # the most that can follow any other token


def score_options(
    step_fn: StepFn,
    state: Any,
    logits: Logits,
    trie: TokenTrie,
    *,
    lanes: int | None = None,
    vocab_size: VocabSize = None,
) -> Array:
    """`[B, options]`: the log-prob, over the whole vocabulary, that the model writes each option and then ends.

    `step_fn`, `state`, `logits` and `vocab_size` are as for `generate`. `step_fn` reads one token a call, under
    `jax.vmap` over `lanes` branches of the trie that each hold a copy of the state: by default, 32 rows in all.
    The walk is planned on the host, so a jitted caller must close over `trie` rather than take it as an argument.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trie)):
        raise TypeError("score_options plans its walk from the trie's values: close over the trie, do not trace it")
    check_inputs(logits, trie, vocab_size)
    lanes = max(1, ROWS_PER_CALL // max(1, logits.shape[0])) if lanes is None else operator.index(lanes)
    if lanes < 1:
        raise ValueError(f"lanes must be at least 1, but is {lanes}")

    num_options = int(trie.num_options)
    schedule, slots = plan(trie, min(lanes, padded(num_options)))
    depth, counts = np.asarray(trie.nodes.depth), np.asarray(trie.nodes.num_children)
    widest = (padded(int(counts.max(where=where, initial=1)), least=4) for where in (depth == 0, depth > 0))
    sizes = _Sizes(padded(slots), *widest)
    return _score(as_pytree(step_fn), state, logits, trie, schedule, sizes, vocab_size)[:, :num_options]


@functools.partial(jax.jit, static_argnames=("sizes", "vocab_size"))
def _score(
    step_fn: StepFn,
    state: Any,
    logits: Logits,
    trie: TokenTrie,
    schedule: Schedule,
    sizes: _Sizes,
    vocab_size: VocabSize,
) -> Array:
    """`totals[i]` is the log-prob `[B]` of a path up to and including `trie.tokens[i]`."""
    batch, lanes = logits.shape[0], schedule.node.shape[1]
    changing, step_changing = _without_constants(functools.partial(call, step_fn, like=logits), state, batch)

    def following(logits: Logits, node: Array, depth: Array, size: int) -> tuple[Array, Array]:
        """The places `[size]` of the tokens that may follow the first `depth` of a path, and their log-probs."""
        places = _next_places(trie, node, depth, size)
        ids = jnp.broadcast_to(trie.tokens.at[places].get(mode="fill", fill_value=-1), (batch, size))
        logits, columns = materialize(logits, vocab_size) if size > MOST_GATHERED else (logits, vocab_size)
        return places, replicated(gather_logprobs(logits, ids, vocab_size=columns)).T

    def read(state: list[Array], node: Array, depth: Array) -> tuple[list[Array], Array, Array]:
        token = jnp.where(node >= 0, trie.tokens[trie.index(node, depth)], trie.eos_id)
        next_logits, state = step_changing(state, jnp.full((batch, 1), token), jnp.full((batch, 1), node >= 0))
        return state, *following(next_logits, node, depth + 1, sizes.children)

    def run(index: Array, carry: tuple[list[Array], list[Array], Array]) -> tuple[list[Array], list[Array], Array]:
        states, slots, totals = carry
        load, node, depth, save = (field[index] for field in schedule)
        states = _copy(slots, load, states, jnp.arange(lanes))
        states, places, logprobs = jax.vmap(read)(states, node, depth)
        totals = totals.at[places].set(totals[trie.index(node, depth)][:, None] + logprobs, mode="drop")
        return states, _copy(states, jnp.arange(lanes), slots, save), totals

    places, logprobs = following(logits, jnp.int32(0), jnp.int32(0), sizes.root_children)
    totals = jnp.zeros((len(trie.tokens), batch), logprobs.dtype).at[places].set(logprobs, mode="drop")
    states, slots = ([jnp.broadcast_to(x, (n, *jnp.shape(x))) for x in changing] for n in (lanes, sizes.slots))
    _, _, totals = lax.fori_loop(
        0, (schedule.node >= 0).any(axis=1).sum(), run, (states, slots, vary_like(totals, state))
    )
    return totals[trie.index(trie.leaves, trie.nodes.depth[trie.leaves] - 1)].T


def _next_places(trie: TokenTrie, node: Array, depth: Array, size: int) -> Array:
    """Where `trie.tokens` has each possible token number `depth` on the way through `node`; else past its end."""
    offsets = jnp.arange(size, dtype=jnp.int32)
    at_choice = depth == trie.nodes.depth[node]
    present = (node >= 0) & (offsets < jnp.where(at_choice, trie.nodes.num_children[node], 1))
    nodes = jnp.where(at_choice, trie.nodes.first_child[node] + offsets, node)
    return jnp.where(present, trie.index(nodes, depth), len(trie.tokens))


def _copy(source: list[Array], rows: Array, target: list[Array], target_rows: Array) -> list[Array]:
    """`target[target_rows] = source[rows]` where neither is -1, in place: a scatter would move every lane's state."""
    wanted = (rows >= 0) & (target_rows >= 0)
    (order,) = jnp.nonzero(wanted, size=len(wanted))

    def move(i: Array, target: list[Array]) -> list[Array]:
        row, target_row = rows[order[i]], target_rows[order[i]]
        return [lax.dynamic_update_index_in_dim(t, s[row], target_row, 0) for s, t in zip(source, target, strict=True)]

    return lax.fori_loop(0, wanted.sum(), move, target)


def _without_constants(step_fn: StepFn, state: Any, batch: int) -> tuple[list[Array], Callable]:
    """The leaves of `state` that change, and `step_fn` on those alone: lanes then share any weights in the state."""
    leaves, structure = jax.tree.flatten(state)
    # Traced for its outputs' identities alone; the compiler drops it.
    _, after = step_fn(state, jnp.zeros((batch, 1), jnp.int32), jnp.ones((batch, 1), bool))
    changed = [i for i, new in enumerate(structure.flatten_up_to(after)) if new is not leaves[i]]

    def step(changing: list[Array], tokens: Array, valid: Array) -> tuple[Logits, list[Array]]:
        merged = dict(enumerate(leaves)) | dict(zip(changed, changing, strict=True))
        logits, after = step_fn(structure.unflatten(merged.values()), tokens, valid)
        new_leaves = structure.flatten_up_to(after)
        return logits, [new_leaves[i] for i in changed]

    return [leaves[i] for i in changed], step
