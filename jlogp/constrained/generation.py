"""The decoding loop: read each forced run as one block, and choose only where the trie branches."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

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

WORTH_COMPILING = 1.25  # A width gets its own copy of the model if the next one would cost this many times as much.


class Generation(NamedTuple):
    """What `generate` returns. `L` is the trie's `max_length`."""

    tokens: Array  # [B, L]: the option's tokens, then the first end token to the end of the row
    lengths: Array  # [B]: the option's tokens, without the end token
    option: Array  # [B]: its index among those given; the first of any duplicates
    logprobs: Array  # [B, L]: of each token among those allowed, and of ending; 0 where there was no choice
    model_calls: Array  # []: calls of `step_fn`


class _Progress(NamedTuple):
    state: Any
    node: Array  # [B]: where each row's choices have led
    read: Array  # [B]: how many tokens of the path to it the model has read
    logprobs: Array
    model_calls: Array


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
    """Chooses one of the trie's options for each row, token by token, in one jitted loop.

    Args:
        key: A random key.
        step_fn: `(state, tokens [B, W], valid [B, W]) -> (logits [B, V], state)`. It reads each row's valid tokens,
            which are at the front, and returns the logits after the last. A row with none has finished. It may be
            any callable, and runs on the weights that it has at the time of this call.
        state: Any pytree, such as a KV cache, after the prompt.
        logits: `[B, V]` after the prompt, an array or `LazyLogits`.
        trie: The options.
        temperature: A scalar or one for each row. 0 is greedy, with log-probs as at temperature 1.
        width: The most tokens in a block. `step_fn` is compiled for it and for a few narrower ones, and a call
            takes the narrowest that holds the rows' runs. A sequence names the widths itself: `trie.run_lengths()`
            fits a template exactly.
        vocab_size: The real size of a padded vocabulary, or its `VocabLayout`.
        vocab_axis: The mesh axis that splits the vocabulary, as for `token_logprobs`.

    Returns:
        A `Generation`. Under an outer `jit`, a traced token id outside the vocabulary or a negative temperature gives
        NaN log-probs.

    Raises:
        ValueError: If a concrete token id or temperature is out of range, a shape is wrong, or `step_fn` is found to
            compute with weights that have been replaced.
        TypeError: If `step_fn` does not return logits and a state of the structure that it was given.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jlogp.constrained import TokenTrie, generate
        >>> logits = jnp.array([[0.0, 1.0, 2.0]])
        >>> trie = TokenTrie.from_sequences([[1], [2, 1]], eos_id=0)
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
    """1, `widest`, and those of 2, 4, 8, 12, 16, 24, ... that differ enough in cost from their neighbours."""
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
        """Tokens before each row's next choice; 0 if it has none ahead, for a forced ending needs no model."""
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
        # A loop for each width and not `lax.switch`, whose branches may copy the state.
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
