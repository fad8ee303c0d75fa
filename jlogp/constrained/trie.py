"""A set of token sequences as a compressed trie of flat arrays, built with NumPy a level at a time."""

import array
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MAX_TOKENS = 2**30  # This counts all options with their end tokens, and keeps a padded index within int32.
# Building takes one pass for each token of the longest option, and each row of a result has room for that option.
MAX_OPTION_TOKENS = 2**16 - 1
MAX_TOKEN_ID = 2**31 - 2

Encode = Callable[[str], Sequence[int]]
EndIds = int | Sequence[int]


class Nodes(NamedTuple):
    """A node is a run of tokens that ends at a choice or, in a leaf, with the end token. Node 0 is the root."""

    option: Array  # The first option that passes through the node; its tokens spell the path to it.
    depth: Array  # The number of tokens on the path up to the node's end.
    first_child: Array  # A node's children are consecutive, in the order of their first tokens.
    num_children: Array  # It is 0 or at least 2.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TokenTrie:
    """The options that a model may answer with, as a prefix tree of their tokens.

    Build one with `from_strings`, `from_prompt` or `from_sequences`, and pass it to `generate` or `score_options`. It
    is a pytree of int32 arrays that are padded to powers of two, so tries with the same `padded_size` and the same
    number of end tokens share one compilation of `generate`.

    Attributes:
        num_options: The number of options, duplicates included, as a scalar array.
        max_length: The room for the longest option and its end token. Leave this many places free in a KV cache.

    Examples:
        >>> from jlogp.constrained import TokenTrie
        >>> trie = TokenTrie.from_sequences([[5, 6, 7], [5, 6, 8]], eos_id=0)
        >>> int(trie.num_options), trie.max_length, trie.run_lengths()
        (2, 32, (2,))
    """

    tokens: Array  # Every option and its end token, one after another.
    starts: Array  # [options]: where each option begins in `tokens`.
    leaves: Array  # [options]: the node in which each option ends. Duplicates share one.
    nodes: Nodes
    num_options: Array
    eos_id: Array  # The first end token stands for all of them in `tokens`.
    other_ends: Array  # These are the other end tokens.
    largest_token: Array
    max_length: int = dataclasses.field(metadata={"static": True})

    @property
    def padded_size(self) -> tuple[int, int, int]:
        """The room that the arrays have: for options, for all their tokens, and for the tokens of one option."""
        return len(self.starts), len(self.tokens), self.max_length

    def run_lengths(self) -> tuple[int, ...]:
        """Lists the lengths of the forced runs between choices. Pass them to `generate` as `width` for an exact fit."""
        begins = self.node_begins()
        _, depth, _, num_children = (field[: len(begins)] for field in jax.device_get(self.nodes))
        runs = (depth - begins)[(num_children > 0) & (depth > 0)]
        return tuple(np.unique(runs).tolist()) or (1,)

    def node_begins(self) -> np.ndarray:
        """Returns the depth at which each real node begins."""
        _, depth, first_child, num_children = jax.device_get(self.nodes)
        parents = np.argsort(first_child)  # Every node but the root is a child, in this order.
        return np.concatenate([[0], np.repeat(depth[parents], num_children[parents])])

    def index(self, node: Array, depth: Array) -> Array:
        """Returns the position in `tokens` of token number `depth` of the path to `node`."""
        return self.starts[self.nodes.option[node]] + depth

    def spell(self, node: Array, start: Array, counts: Array, width: int) -> tuple[Array, Array]:
        """Reads `counts [B]` tokens of the paths to `node [B]`, beginning at `start [B]`.

        Returns them as `[B, width]`, padded with the end token, and booleans that mark the real ones.
        """
        offsets = jnp.arange(width, dtype=jnp.int32)[None]
        valid = offsets < counts[:, None]
        return jnp.where(valid, self.tokens[self.index(node, start)[:, None] + offsets], self.eos_id), valid

    def with_other_ends(self, tokens: Array) -> Array:
        """Appends `other_ends` to each row of `tokens [N, K]` that holds the first end token, and -1s to the others."""
        others = jnp.where((tokens == self.eos_id).any(1, keepdims=True), self.other_ends[None], -1)
        return jnp.concatenate([tokens, others], axis=1)

    @classmethod
    def from_sequences(cls, sequences: Iterable[Sequence[int]], *, eos_id: EndIds) -> "TokenTrie":
        """Builds a trie from options that are already tokenised.

        Args:
            sequences: The options' token ids, without an end token. They may be empty, repeat, or begin one another.
            eos_id: The end token, or a list of tokens of which any ends an option.

        Returns:
            The trie.

        Raises:
            ValueError: If there is no option or no end token, an id is negative, or an option holds an end token.
            TypeError: If an id is not an integer.

        Examples:
            >>> from jlogp.constrained import TokenTrie
            >>> int(TokenTrie.from_sequences([[5], [5, 6]], eos_id=[0, 2]).num_options)
            2
        """
        end_ids = _checked_end_ids(eos_id)
        tokens, lengths = _flatten(sequences, end_ids)
        starts = np.cumsum(lengths) - lengths
        room = padded(len(lengths), least=64)
        nodes, leaves = _build_nodes(tokens, starts, lengths, capacity=2 * room)
        trie = {
            "tokens": _pad(tokens, padded(len(tokens), least=1024)),
            "starts": _pad(starts, room),
            "leaves": _pad(leaves, room),
            "nodes": Nodes(*nodes),
            "num_options": np.int32(len(lengths)),
            "eos_id": np.int32(end_ids[0]),
            "other_ends": np.array(end_ids[1:], np.int32),
            "largest_token": np.int32(max(tokens.max(), *end_ids)),
        }
        with jax.ensure_compile_time_eval():  # A trie that is built inside a jitted function is then still a constant.
            return cls(**jax.device_put(trie), max_length=padded(int(lengths.max()), least=32))

    @classmethod
    def from_strings(cls, options: Iterable[str], encode: Encode, *, eos_id: EndIds, prefix: str = "") -> "TokenTrie":
        """Builds a trie from strings. Each option is the part of `encode(prefix + option)` after `encode(prefix)`.

        Args:
            options: The strings.
            encode: From a string to a list of token ids, with no special token appended.
            eos_id: The end token, or a list of tokens of which any ends an option.
            prefix: The text that the model has read before an option.

        Returns:
            The trie.

        Raises:
            ValueError: Where `from_sequences` does, or if a token spans the boundary, as `" yes"` does after the prefix
                `"Answer: "`. A model that has read the whole prefix could no longer write that token. `from_prompt`
                handles such a prefix.
            TypeError: If an option is not a string, or `encode` returns anything but a flat list of ids.

        Examples:
            >>> from jlogp.constrained import TokenTrie
            >>> trie = TokenTrie.from_strings(["yes", "no"], lambda text: list(text.encode()), eos_id=0)
            >>> trie.tokens[:4].tolist()
            [121, 101, 115, 0]
        """
        options = _strings(options)
        context = _encoded(encode, prefix)
        splits = [_split(context, _encoded(encode, prefix + option)) for option in options]
        for option, (kept, _) in zip(options, splits, strict=True):
            if kept < len(context):
                raise ValueError(
                    f"The end of the prefix, {prefix[-20:]!r}, is tokenised differently when {option!r} follows it. "
                    "Move the characters that merge (often a space) from the prefix to the options, or use "
                    "TokenTrie.from_prompt, which does so. Check too that encode appends no special token."
                )
        return cls.from_sequences([rest for _, rest in splits], eos_id=eos_id)

    @classmethod
    def from_prompt(
        cls, prompt: str, options: Iterable[str], encode: Encode, *, eos_id: EndIds
    ) -> tuple[list[int], "TokenTrie"]:
        """Tokenises a prompt, and builds a trie of what follows those tokens in each `encode(prompt + option)`.

        If a token spans the end of the prompt, as `" yes"` does after `"Answer: "`, the prompt's tokens stop before it
        and the trie holds the rest.

        Args:
            prompt: The text before an option.
            options: The strings.
            encode: From a string to a list of token ids, with no special token appended.
            eos_id: The end token, or a list of tokens of which any ends an option.

        Returns:
            The tokens to give the model, and the trie.

        Raises:
            ValueError: Where `from_sequences` does.
            TypeError: Where `from_strings` does.

        Examples:
            >>> from jlogp.constrained import TokenTrie
            >>> tokens, trie = TokenTrie.from_prompt("A:", ["yes", "no"], lambda text: list(text.encode()), eos_id=0)
            >>> tokens
            [65, 58]
        """
        context = _encoded(encode, prompt)
        splits = [_split(context, _encoded(encode, prompt + option)) for option in _strings(options)]
        shared = min((kept for kept, _ in splits), default=0)
        sequences = [context[shared:kept] + rest for kept, rest in splits]
        return context[:shared], cls.from_sequences(sequences, eos_id=eos_id)


def padded(size: int, least: int = 1) -> int:
    """Rounds `size` up to a power of two, and to at least `least`."""
    return max(least, 1 << (size - 1).bit_length())


def _pad(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values.astype(np.int32, copy=False), (0, size - len(values)))


def _strings(options: Iterable[str]) -> list[str]:
    if isinstance(options, str):
        raise TypeError(f"options must be a list of strings, but is the one string {options!r}.")
    strings = list(options)
    for index, option in enumerate(strings):
        if not isinstance(option, str):
            raise TypeError(f"Option {index} is {option!r}, not a string; for token ids, use from_sequences.")
    return strings


def _encoded(encode: Encode, text: str) -> list[int]:
    ids = encode(text)
    try:
        # A tokenizer's own call returns a mapping, whose keys would make every option the same.
        return array.array("q", ids.tolist() if hasattr(ids, "tolist") else iter(ids)).tolist()
    except TypeError:
        raise TypeError(f"encode must return a flat list of token ids, but returns {ids!r:.80}.") from None


def _split(context: list[int], whole: list[int]) -> tuple[int, list[int]]:
    """Returns the length of the common prefix of `context` and `whole`, and the rest of `whole`."""
    kept = len(context)
    while whole[:kept] != context[:kept]:
        kept -= 1
    return kept, whole[kept:]


def _flatten(sequences: Iterable[Sequence[int]], end_ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns all options in one array, each followed by the end token, and their lengths including that token."""
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in sequences]
    try:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        _check_size(lengths)
        # Unlike NumPy, array.array refuses floats and strings instead of converting them.
        tokens = np.frombuffer(array.array("q", itertools.chain.from_iterable(rows)), np.int64)
    except TypeError as error:
        raise TypeError(
            f"Each option must be a sequence of integer token ids; for text, use from_strings. {error}"
        ) from None
    except OverflowError:
        raise ValueError(f"An option has a token id outside 0 to {MAX_TOKEN_ID}.") from None

    ends = np.cumsum(lengths)
    for bad, fault in [
        ((tokens < 0) | (tokens > MAX_TOKEN_ID), f"but token ids run from 0 to {MAX_TOKEN_ID}"),
        (np.isin(tokens, end_ids), "which is the end token or one of them. Give options without it: the trie adds it"),
    ]:
        if bad.any():
            at = bad.argmax()
            raise ValueError(f"Option {np.searchsorted(ends, at, 'right')} has token {tokens[at]}, {fault}.")
    return np.insert(tokens.astype(np.int32), ends, end_ids[0]), lengths + 1


def _checked_end_ids(eos_id: EndIds) -> list[int]:
    """Returns the end tokens without repeats, which would count twice in the probability of ending."""
    ids = np.atleast_1d(eos_id)
    if not ids.size:
        raise ValueError("eos_id is empty: an option needs at least one end token.")
    if ids.ndim > 1 or ids.dtype.kind not in "iu":
        raise TypeError(f"eos_id must be an integer or a list of integers, but is {eos_id!r}.")
    if ids.min() < 0 or ids.max() > MAX_TOKEN_ID:
        raise ValueError(f"eos_id is {eos_id}, but token ids run from 0 to {MAX_TOKEN_ID}.")
    return list(dict.fromkeys(ids.tolist()))


def _check_size(lengths: np.ndarray) -> None:
    if not len(lengths):
        raise ValueError("There are no options: a trie needs at least one.")
    if lengths.max() > MAX_OPTION_TOKENS:
        raise ValueError(f"Option {lengths.argmax()} has {lengths.max():,} tokens; the limit is {MAX_OPTION_TOKENS:,}.")
    if (total := lengths.sum() + len(lengths)) > MAX_TOKENS:
        raise ValueError(f"The options have {total:,} tokens with their end tokens; the limit is {MAX_TOKENS:,}.")


def _build_nodes(
    tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Builds the tree. Returns the fields of `Nodes` as the rows of one array, and each option's leaf.

    Each level groups the open options by (node, next token). A node with several groups ends there, and they become its
    children. An option is closed once it is alone in its group or has ended.
    """
    nodes = np.zeros((4, capacity), np.int32)
    option, depth, first_child, num_children = nodes
    node_of = np.zeros(len(starts), np.int64)
    open_options, num_nodes, level = np.arange(len(starts)), 1, 0
    while len(open_options):
        keys = node_of[open_options] << 32 | tokens[starts[open_options] + level]
        keys, first, group, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        group_node = keys >> 32
        parents, first_group, fan_out = np.unique(group_node, return_index=True, return_counts=True)
        splits = fan_out > 1
        is_child = np.repeat(splits, fan_out)
        group_node[is_child] = num_nodes + np.arange(is_child.sum())
        num_nodes += int(is_child.sum())

        option[group_node] = open_options[first]
        depth[parents[splits]] = level
        first_child[parents[splits]] = group_node[first_group[splits]]
        num_children[parents[splits]] = fan_out[splits]
        node_of[open_options] = group_node[group]
        level += 1
        open_options = open_options[(sizes[group] > 1) & (lengths[open_options] > level)]
    depth[node_of] = lengths
    return nodes, node_of
