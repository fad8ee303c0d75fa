"""The model's exact log-prob of every option, reading each common prefix once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jlogp._api.logprobs import gather_logprobs
from jlogp._base.scopes import scoped
from jlogp._base.shapes import check_shape
from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import Logits
from jlogp.constrained.model import (
    Head,
    StepFn,
    call,
    call_overhead,
    check_inputs,
    materialize,
    replicated,
    vary_by_row,
)
from jlogp.constrained.schedule import Schedule, cheapest, plan
from jlogp.constrained.trie import TokenTrie, padded
from jlogp.constrained.weights import jit_with_current_weights

MOST_ROWS = 32  # By default, lanes times batch is at most this, because each row holds a copy of its state.
MOST_WIDTH = 16
MOST_GATHERED = 64  # With more children than this, whole rows of logits are smaller than the gathered columns.


class _Sizes(NamedTuple):
    width: int
    slots: int
    root_children: int  # At most this many tokens can follow the prompt.
    children: int  # At most this many can follow any other token.


@scoped
def score_options(
    step_fn: StepFn,
    state: Any,
    logits: Logits,
    trie: TokenTrie,
    *,
    lanes: int | None = None,
    vocab_size: int | VocabLayout | None = None,
    vocab_axis: Hashable = None,
) -> Array:
    """Computes the model's log-prob of writing each option and then ending.

    Every token is normalised over the whole vocabulary, and the scores are not divided by length. A prefix that several
    options share is read only once. The scores cannot be differentiated by `grad`; to train on options, use
    `token_logprobs`.

    Args:
        step_fn: The model, as for `generate`. Every token needs its logits here, so a function that returns `[B, V]` is
            called once for each token. It may instead return the logits `[B, W, V]` after every token of the block,
            which is faster.
        state: The model's state after the prompt, such as a KV cache. It is any pytree whose shapes stay fixed.
        logits: The logits `[B, V]` that follow the prompt, as an array or a `LazyLogits`.
        trie: The options. Its values are needed on the host, so a jitted caller must close over it.
        lanes: How many branches of the trie run at once under `jax.vmap`, each with its own copy of the state. By
            default it is chosen to suit the trie, with at most 32 rows in all.
        vocab_size: The number of real tokens if the head has padding columns, or its `VocabLayout`.
        vocab_axis: The mesh axis that splits the vocabulary, as `jlogp.Options` explains.

    Returns:
        Log-probs `[B, options]`, in the order in which the options were given.

    Raises:
        ValueError: If a token id is past the vocabulary, a shape is wrong, `lanes` is below 1, or `step_fn` is found to
            compute with weights that have been replaced.
        TypeError: If the trie is traced, or `step_fn` does not return logits and a state of the structure that it was
            given.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jlogp.constrained import TokenTrie, score_options
        >>> logits = jnp.log(jnp.array([[0.2, 0.3, 0.5]]))
        >>> trie = TokenTrie.from_sequences([[], [2]], eos_id=[0, 1])
        >>> scores = score_options(lambda state, tokens, valid: (logits, state), (), logits, trie)
        >>> [round(p, 4) for p in jnp.exp(scores[0]).tolist()]
        [0.5, 0.25]
    """
    head = Head(vocab_size, vocab_axis)
    check_inputs(logits, trie, head)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trie)):
        raise TypeError("score_options plans its walk from the trie's values: close over the trie, do not trace it")
    if lanes is not None and operator.index(lanes) < 1:
        raise ValueError(f"lanes must be at least 1, but is {lanes}")

    batch = max(1, logits.shape[0])
    takes_blocks = _logits_rank(head, step_fn, state, logits).ndim == 3
    lanes, width = cheapest(
        trie,
        lanes=[lanes] if lanes else [2**power for power in range(max(1, (MOST_ROWS // batch).bit_length()))],
        widths=range(1, MOST_WIDTH + 1) if takes_blocks else [1],
        overhead=call_overhead(batch),
    )
    schedule, slots = plan(trie, lanes, width)
    depth, counts = np.asarray(trie.nodes.depth), np.asarray(trie.nodes.num_children)
    widest = (padded(int(counts.max(where=where, initial=1)), least=4) for where in (depth == 0, depth > 0))
    scores = _score((_Sizes(width, padded(slots), *widest), head), step_fn, state, logits, trie, schedule)
    return scores[:, : int(trie.num_options)]


@jit_with_current_weights
def _score(
    static: tuple[_Sizes, Head],
    step_fn: StepFn,
    state: Any,
    logits: Logits,
    trie: TokenTrie,
    schedule: Schedule,
) -> Array:
    """Runs the schedule. `totals[i]` collects the log-prob `[B]` of the path up to and including `trie.tokens[i]`."""
    sizes, head = static
    batch, lanes = logits.shape[0], schedule.node.shape[1]
    step = functools.partial(call, step_fn, like=logits, head=head)
    changing, step_changing = _without_constants(step, state, _block(batch, sizes.width))

    def read(state: list[Array], node: Array, start: Array, stop: Array) -> tuple[list[Array], Array, Array]:
        """Runs one step of one lane.

        Returns its new state, the positions `[W, K]` in `trie.tokens` of the tokens that may follow each token of the
        block, and the log-prob of reaching each of those from the block's first token.
        """
        tokens, valid = trie.spell(node[None], start[None], (stop - start)[None], sizes.width)
        next_logits, state = step_changing(state, jnp.repeat(tokens, batch, 0), jnp.repeat(valid, batch, 0))
        expected = (batch, sizes.width, None) if next_logits.ndim == 3 else (batch, None)
        check_shape("step_fn's first result", next_logits, expected, "the logits after the last token or after each")
        depths = start + 1 + jnp.arange(sizes.width, dtype=jnp.int32)
        places = _next_places(trie, node, depths, valid[0], sizes.children)
        logprobs = _logprobs_at(next_logits, trie, places, head)
        along_the_run = jnp.pad(jnp.cumsum(logprobs[:-1, :1], axis=0), [(1, 0), (0, 0), (0, 0)])
        return state, places, along_the_run + logprobs

    def run(index: Array, carry: tuple[list[Array], list[Array], Array]) -> tuple[list[Array], list[Array], Array]:
        states, slots, totals = carry
        load, node, start, stop, save = (field[index] for field in schedule)
        states = _copy(slots, load, states, jnp.arange(lanes))
        states, places, logprobs = jax.vmap(read)(states, node, start, stop)
        totals = totals.at[places].set(totals[trie.index(node, start)][:, None, None] + logprobs, mode="drop")
        return states, _copy(states, jnp.arange(lanes), slots, save), totals

    places = _next_places(trie, jnp.int32(0), jnp.zeros(1, jnp.int32), jnp.ones(1, bool), sizes.root_children)
    logprobs = _logprobs_at(logits, trie, places, head)
    totals = jnp.zeros((len(trie.tokens), batch), logprobs.dtype).at[places].set(logprobs, mode="drop")
    states, slots = ([jnp.broadcast_to(x, (n, *jnp.shape(x))) for x in changing] for n in (lanes, sizes.slots))
    steps = (schedule.node >= 0).any(axis=1).sum()
    _, _, totals = lax.fori_loop(0, steps, run, (states, slots, vary_by_row(totals, state, head)))
    return totals[trie.index(trie.leaves, trie.nodes.depth[trie.leaves] - 1)].T


def _next_places(trie: TokenTrie, node: Array, depths: Array, valid: Array, size: int) -> Array:
    """Finds the tokens that are possible at each of `depths [W]` on the path through `node`.

    Returns their positions `[W, size]` in `trie.tokens`. Unused entries point past its end.
    """
    offsets = jnp.arange(size, dtype=jnp.int32)[None]
    at_choice = depths[:, None] == trie.nodes.depth[node]
    present = valid[:, None] & (offsets < jnp.where(at_choice, trie.nodes.num_children[node], 1))
    nodes = jnp.where(at_choice, trie.nodes.first_child[node] + offsets, node)
    return jnp.where(present, trie.index(nodes, depths[:, None]), len(trie.tokens))


def _logprobs_at(logits: Logits, trie: TokenTrie, places: Array, head: Head) -> Array:
    """Returns the log-probs `[W, K, B]` of the tokens at `places [W, K]`. The logits are `[B, W, V]`, or `[B, V]`."""
    batch, size = logits.shape[0], places.shape[1]
    tokens = trie.tokens.at[places].get(mode="fill", fill_value=-1)
    ids = jnp.tile(trie.with_other_ends(tokens), (batch, 1)).reshape(*logits.shape[:-1], size + len(trie.other_ends))
    if size > MOST_GATHERED:
        logits, head = materialize(logits, head)
    logprobs = replicated(gather_logprobs(logits, ids, **head._asdict())).reshape(batch, len(places), ids.shape[-1])
    logprobs, others = logprobs[..., :size], logprobs[..., size:]
    if len(trie.other_ends):
        ending = jnp.logaddexp(logprobs, jax.nn.logsumexp(others, -1, keepdims=True))
        logprobs = jnp.where(tokens[None] == trie.eos_id, jnp.minimum(ending, 0), logprobs)
    return jnp.moveaxis(logprobs, 0, -1)


def _copy(source: list[Array], rows: Array, target: list[Array], target_rows: Array) -> list[Array]:
    """Sets `target[target_rows] = source[rows]` where neither is -1. A scatter would also move the unchanged rows."""
    wanted = (rows >= 0) & (target_rows >= 0)
    (order,) = jnp.nonzero(wanted, size=len(wanted))

    def move(i: Array, target: list[Array]) -> list[Array]:
        row, target_row = rows[order[i]], target_rows[order[i]]
        return [lax.dynamic_update_index_in_dim(t, s[row], target_row, 0) for s, t in zip(source, target, strict=True)]

    return lax.fori_loop(0, wanted.sum(), move, target)


@jit_with_current_weights
def _logits_rank(head: Head, step_fn: StepFn, state: Any, logits: Logits) -> Array:
    """Returns an empty array with as many axes as `step_fn`'s logits. The model is traced for this, but not run."""
    result = jax.eval_shape(lambda: call(step_fn, state, *_block(logits.shape[0], 1), logits, head)[0])
    return jnp.zeros((0,) * result.ndim)


def _block(batch: int, width: int) -> tuple[Array, Array]:
    return jnp.zeros((batch, width), jnp.int32), jnp.ones((batch, width), bool)


def _without_constants(step: Callable, state: Any, block: tuple[Array, Array]) -> tuple[list[Array], Callable]:
    """Returns the leaves of `state` that `step` changes, and `step` as a function of those. Lanes share the others."""
    leaves, structure = jax.tree.flatten(state)
    changed = [i for i, leaf in enumerate(jax.tree.leaves(step(state, *block)[1])) if leaf is not leaves[i]]

    def step_changing(changing: list[Array], tokens: Array, valid: Array) -> tuple[Logits, list[Array]]:
        merged = dict(enumerate(leaves)) | dict(zip(changed, changing, strict=True))
        logits, after = step(jax.tree.unflatten(structure, merged.values()), tokens, valid)
        new_leaves = jax.tree.leaves(after)
        return logits, [new_leaves[i] for i in changed]

    return [leaves[i] for i in changed], step_changing
