"""The decoding loop: read each forced run as one block, and choose only where the trie branches."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jlogp._base.scopes import scoped
from jlogp._base.shapes import as_array, check_per_token, check_shape, first_offender, result_dtype
from jlogp._logits.layout import VocabLayout
from jlogp._logits.lazy import Logits
from jlogp.constrained.choice import Chooser
from jlogp.constrained.model import (
    Head,
    StepFn,
    call,
    call_overhead,
    check_inputs,
    count_tokens,
    replicated,
    vary_by_row,
)
from jlogp.constrained.trie import TokenTrie
from jlogp.constrained.weights import jit_with_current_weights

# Each block width compiles its own copy of the model. A width is worth that only if a call at the next wider one would
# cost at least this many times as much.
WORTH_COMPILING = 1.25


class Generation(NamedTuple):
    """The result of `generate`. `L` is the trie's `max_length`.

    Attributes:
        tokens: The tokens of each row's option, `[B, L]`, padded with the first end token.
        lengths: The number of tokens in each row's option, `[B]`, without the end token.
        option: The index of each row's option among those that the trie was built from, `[B]`. Of duplicates, it is the
            first.
        logprobs: The log-prob of each token, and of ending, among the choices that the trie allowed, `[B, L]`. It is 0
            where there was no choice.
        model_calls: How many times `step_fn` ran, a scalar.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jlogp.constrained import TokenTrie, generate
        >>> logits, trie = jnp.array([[0.0, 1.0, 2.0]]), TokenTrie.from_sequences([[1], [2, 1]], eos_id=0)
        >>> def step(state, tokens, valid):
        ...     return logits, state
        >>> result = generate(jax.random.key(0), step, (), logits, trie, temperature=0, width=1)
        >>> result.tokens[0, : result.lengths[0]].tolist(), int(result.model_calls)
        ([2, 1], 0)
    """

    tokens: Array
    lengths: Array
    option: Array
    logprobs: Array
    model_calls: Array


class _Progress(NamedTuple):
    state: Any
    node: Array  # [B]: where each row's choices have led
    read: Array  # [B]: how many tokens of the path to it the model has read
    logprobs: Array
    model_calls: Array


@scoped
def generate(
    key: Array,
    step_fn: StepFn,
    state: Any,
    logits: Logits,
    trie: TokenTrie,
    *,
    temperature: ArrayLike = 1.0,
    width: int | Sequence[int] = 16,
    vocab_size: int | VocabLayout | None = None,
    vocab_axis: Hashable = None,
) -> Generation:
    """Generates one of the trie's options for each row, token by token, in one jitted loop.

    The model is called only where the options branch. Tokens that are forced on the way there are given to it as one
    block. Because it commits to each token in turn, even a greedy run can miss the likeliest option, which
    `score_options` finds.

    Args:
        key: A PRNG key. Inside `shard_map` or `pmap`, the devices that share the vocabulary need the same one.
        step_fn: The model, as a function `step_fn(state, tokens, valid)` that returns `(logits, state)`. `tokens` and
            the booleans `valid` are `[B, W]`, with each row's valid tokens at the front. It must read those, and return
            the logits `[B, V]` that follow the last of them. A row with no valid token has finished. It may be any
            callable, and runs with the weights that it has at the time of this call.
        state: The model's state after the prompt, such as a KV cache. It is any pytree whose shapes stay fixed.
        logits: The logits `[B, V]` that follow the prompt, as an array or a `LazyLogits`.
        trie: The options.
        temperature: A scalar, or one for each row. A row with 0 is greedy, and reports its log-probs at temperature 1.
        width: The largest block width `W`. `step_fn` is compiled for it and for a few narrower ones, and each call uses
            the narrowest that is enough. Pass a sequence to name the widths yourself, such as `trie.run_lengths()`.
        vocab_size: The number of real tokens if the head has padding columns, or its `VocabLayout`.
        vocab_axis: The mesh axis that splits the vocabulary, as `jlogp.Options` explains.

    Returns:
        A `Generation`. Every row holds one of the options.

    Raises:
        ValueError: If a token id or a temperature is out of range, a shape is wrong, or `step_fn` is found to compute
            with weights that have been replaced. Under `jit`, a bad id or temperature gives NaN log-probs.
        TypeError: If `step_fn` does not return logits and a state of the structure that it was given.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jlogp.constrained import TokenTrie, generate
        >>> logits, trie = jnp.array([[0.0, 1.0, 2.0]]), TokenTrie.from_sequences([[1], [2, 1]], eos_id=0)
        >>> def step(state, tokens, valid):
        ...     return logits, state
        >>> generate(jax.random.key(0), step, (), logits, trie, temperature=0, width=1).option.tolist()
        [1]
    """
    head = Head(vocab_size, vocab_axis)
    check_inputs(logits, trie, head)
    temperature = _checked_temperature(temperature, batch=logits.shape[0])
    widths = _widths(width, call_overhead(logits.shape[0]))
    return _generate((widths, head), step_fn, state, key, logits, trie, temperature)


def _checked_temperature(temperature: ArrayLike, batch: int) -> Array:
    array = as_array(temperature)
    check_per_token("temperature", array, (batch,))
    if (bad := first_offender(lambda t: ~((t >= 0) & (t < np.inf)), array)) is not None:
        raise ValueError(f"temperature must be positive and finite, or 0 for greedy, but holds {bad}")
    return array


def _widths(width: int | Sequence[int], overhead: float) -> tuple[int, ...]:
    given = [operator.index(each) for each in np.atleast_1d(width)]
    if not given or min(given) < 1:
        raise ValueError(f"width must be at least 1, but is {width}")
    return tuple(sorted(set(given if np.ndim(width) else _ladder(given[0], overhead))))


def _ladder(widest: int, overhead: float) -> list[int]:
    """Returns the widths to compile: 1, `widest`, and those of 2, 4, 8, 12, 16, 24, ... that are worth it."""
    powers = [2**power for power in range(widest.bit_length())]
    kept = [widest]
    for width in sorted(powers + [3 * power for power in powers[2:]], reverse=True):
        if (overhead + 1) * WORTH_COMPILING <= overhead + width <= (overhead + kept[-1]) / WORTH_COMPILING:
            kept.append(width)
    return [*kept, 1]


@jit_with_current_weights
def _generate(
    static: tuple[tuple[int, ...], Head],
    step_fn: StepFn,
    state: Any,
    key: Array,
    logits: Logits,
    trie: TokenTrie,
    temperature: Array,
) -> Generation:
    widths, head = static
    batch, dtype = logits.shape[0], result_dtype(logits)
    temperature = jnp.broadcast_to(replicated(jnp.asarray(temperature, dtype)), (batch,))
    chooser = Chooser.make(trie, key, temperature, head)

    def unread(progress: _Progress) -> Array:
        """Counts the tokens to read before each row's next choice. It is 0 if the rest of the option is forced."""
        node = progress.node
        return jnp.where(trie.nodes.num_children[node] > 0, trie.nodes.depth[node] - progress.read, 0)

    def advance(width: int, progress: _Progress) -> _Progress:
        counts = jnp.minimum(unread(progress), width)
        tokens, valid = trie.spell(progress.node, progress.read, counts, width)
        next_logits, state = call(step_fn, progress.state, tokens, valid, logits, head)
        check_shape("step_fn's first result", next_logits, (batch, None), "[B, V], after each row's last valid token")
        progress = progress._replace(state=state, read=progress.read + counts, model_calls=progress.model_calls + 1)
        return _choose(chooser, next_logits, progress)

    def fits(narrower: int, width: int, progress: _Progress) -> Array:
        longest = jnp.minimum(unread(progress).max(initial=0), widths[-1])
        return (narrower < longest) & (longest <= width)

    def advance_at_each_width(progress: _Progress) -> _Progress:
        # Each width has a loop of its own, because the branches of a `lax.switch` may copy the state.
        for narrower, width in zip((0, *widths), widths, strict=False):
            progress = lax.while_loop(
                functools.partial(fits, narrower, width), functools.partial(advance, width), progress
            )
        return progress

    root = jnp.zeros(batch, jnp.int32)
    start = (root, root, jnp.zeros((batch, trie.max_length), dtype), jnp.int32(0))
    progress = _choose(chooser, logits, _Progress(state, *vary_by_row(start, (key, state, logits, temperature), head)))
    progress = lax.while_loop(lambda progress: unread(progress).any(), advance_at_each_width, progress)

    lengths = trie.nodes.depth[progress.node] - 1
    tokens, _ = trie.spell(progress.node, root, lengths, trie.max_length)
    sound = (trie.largest_token < count_tokens(logits, head)) & (temperature >= 0) & jnp.isfinite(temperature)
    logprobs = jnp.where(sound[:, None], progress.logprobs, jnp.nan)
    return Generation(tokens, lengths, trie.nodes.option[progress.node], logprobs, progress.model_calls)


def _choose(chooser: Chooser, logits: Logits, progress: _Progress) -> _Progress:
    """Moves every row that has read up to its choice on to a child."""
    nodes = chooser.trie.nodes
    wanted = (nodes.num_children[progress.node] > 0) & (progress.read == nodes.depth[progress.node])
    node, logprob = chooser.choose(logits, progress.node, wanted)
    here = wanted[:, None] & (jnp.arange(chooser.trie.max_length)[None] == progress.read[:, None])
    return progress._replace(node=node, logprobs=jnp.where(here, logprob[:, None], progress.logprobs))
