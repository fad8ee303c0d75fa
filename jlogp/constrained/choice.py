"""Draw one child of each row's trie node, at a cost that follows the number of children."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._api.logprobs import take_logits
from jlogp._logits.head_fn import Function
from jlogp._logits.heads import innermost
from jlogp._logits.lazy import LazyLogits, Logits
from jlogp.constrained.model import Head, materialize, replicated, vary_by_row
from jlogp.constrained.trie import TokenTrie

FEW = 16  # This many children are scored at a time from their own columns of the head.
MANY = 2048  # This many children are scored at a time from whole rows of logits.
# Past this share of the vocabulary, one matmul over the whole head is faster than gathering columns for each row.
WHOLE_HEAD_SHARE = 1 / 32
# For a trie with at most this many nodes, all noise is drawn before the loop, because a random number generator inside
# the loop of each block width is slow to compile.
NOISE_AHEAD = 1024


class _Leader(NamedTuple):
    """The child with the highest logit plus Gumbel noise among those seen so far. The last leader is the sample.

    Attributes:
        child: Its node `[B]`, or -1 before any child has been seen.
        logit: Its logit `[B]`. If the child ends the option, this is the logit of the likeliest end token.
        noise: Its Gumbel noise `[B]`.
        extra: For a child that ends the option, the log of the factor `[B]` by which the other end tokens raise its
            probability. For other children it is 0.
        log_odds_against: The log of the other children's total probability over its own, `[B]`, at the temperature.
    """

    child: Array
    logit: Array
    noise: Array
    extra: Array
    log_odds_against: Array


class Chooser(NamedTuple):
    """What stays the same for every choice of one generation."""

    trie: TokenTrie
    keys: Array  # [B]
    temperature: Array  # [B], in the dtype of the log-probs. 0 is greedy.
    head: Head
    noise: Array | None = None  # [B, nodes]

    @classmethod
    def make(cls, trie: TokenTrie, key: Array, temperature: Array, head: Head) -> "Chooser":
        batch, nodes = len(temperature), len(trie.nodes.depth)
        chooser = cls(trie, jax.random.split(key, batch), temperature, head)
        every_node = lax.broadcasted_iota(jnp.int32, (batch, nodes), 1)
        return chooser._replace(noise=chooser._noise(every_node)) if nodes <= NOISE_AHEAD else chooser

    def choose(self, logits: Logits, node: Array, wanted: Array) -> tuple[Array, Array]:
        """Draws a child of `node` for each `wanted` row, and returns it with its log-prob. Other rows keep `node`."""
        counts = jnp.where(wanted, self.trie.nodes.num_children[node], 0)
        # A `head_fn` computes all columns anyway, so it runs once here and not once for each group of children.
        if isinstance(logits, LazyLogits) and isinstance(innermost(logits.head), Function):
            array, head = materialize(logits, self.head)
            return self._replace(head=head).choose(array, node, wanted)
        few = functools.partial(self._race, logits, self.head, node, counts, FEW)
        limit = max(FEW * FEW, int(logits.shape[-1] * WHOLE_HEAD_SHARE))
        if min(len(self.trie.starts), logits.shape[-1]) <= limit:
            leader = few()
        else:
            leader = lax.cond(
                counts.max(initial=0) > limit,
                lambda: self._race(*materialize(logits, self.head), node, counts, MANY),
                few,
            )
        # p = 1 / (1 + odds against), which keeps its relative accuracy when the choice is all but certain.
        logprob = jnp.where(leader.logit == -jnp.inf, -jnp.inf, -jax.nn.softplus(leader.log_odds_against))
        return jnp.where(wanted, leader.child, node), logprob

    def _race(self, logits: Logits, head: Head, node: Array, counts: Array, size: int) -> _Leader:
        """Goes through the children of `node`, `size` at a time, and returns the winner of the Gumbel-max trick."""
        trie, dtype = self.trie, self.temperature.dtype
        first, depth = trie.nodes.first_child[node][:, None], trie.nodes.depth[node][:, None]

        def enter(chunk: Array, leader: _Leader) -> _Leader:
            offsets = chunk * size + jnp.arange(size, dtype=jnp.int32)[None]
            present = offsets < counts[:, None]
            children = jnp.where(present, first + offsets, 0)
            tokens = jnp.where(present, trie.tokens[trie.index(children, depth)], -1)
            scores = replicated(take_logits(logits, trie.with_other_ends(tokens), **head._asdict())).astype(dtype)
            scores, extra = self._merge_ends(tokens == trie.eos_id, scores[:, :size], scores[:, size:])
            return self._overtake(leader, jnp.where(present, children, -1), scores, self._noise(children), extra)

        nothing = jnp.full_like(self.temperature, -jnp.inf)
        start = _Leader(jnp.full_like(node, -1), nothing, nothing, jnp.zeros_like(nothing), nothing)
        start = vary_by_row(start, (logits, node, self.keys), head)
        return lax.fori_loop(0, -(-counts.max(initial=0) // size), enter, start)

    def _merge_ends(self, is_end: Array, scores: Array, others: Array) -> tuple[Array, Array]:
        """Returns each child's `logit` and `extra`, counting the logits `others [B, E]` of the other end tokens."""
        if not others.shape[1]:
            return scores, jnp.zeros_like(scores)
        ends = jnp.concatenate([scores.max(1, keepdims=True, where=is_end, initial=-jnp.inf), others], axis=1)
        best = ends.max(1, keepdims=True)
        extra = jax.nn.logsumexp(self._gap(ends, best), axis=1, keepdims=True)
        return jnp.where(is_end, best, scores), jnp.where(is_end, extra, 0)

    def _gap(self, logit: Array, reference: Array) -> Array:
        # Subtracting before dividing stays accurate with large logits or a tiny temperature. Equal infinities tie.
        scale = jnp.where(self.temperature > 0, self.temperature, 1)[:, None]
        return jnp.where(logit == reference, 0, (logit - reference) / scale)

    def _noise(self, children: Array) -> Array:
        """Gumbel noise keyed by row and child, so that a sample does not depend on how the work was divided."""
        if self.noise is not None:
            return jnp.take_along_axis(self.noise, children, axis=1, mode="clip")

        def gumbel(key: Array, child: Array) -> Array:
            return jax.random.gumbel(jax.random.fold_in(key, child), dtype=self.temperature.dtype)

        noise = jax.vmap(jax.vmap(gumbel, (None, 0)))(self.keys, children)
        return jnp.where(self.temperature[:, None] > 0, noise, 0)

    def _overtake(self, leader: _Leader, *entrants: Array) -> _Leader:
        """Updates the leader with more children. `entrants` are the first four fields of `_Leader`, each `[B, K]`."""
        child, logit, noise, extra = (
            jnp.concatenate([old[:, None], new], axis=1) for old, new in zip(leader, entrants, strict=False)
        )
        present = child >= 0
        highest = jnp.max(logit, axis=1, keepdims=True, where=present, initial=-jnp.inf)
        # A greedy row ends only if one end token is the likeliest on its own, as when decoding a token at a time.
        standing = self._gap(logit, highest) + noise + jnp.where(self.temperature[:, None] > 0, extra, 0)
        winner = jnp.argmax(jnp.where(present, standing, -jnp.inf), axis=1, keepdims=True)
        won = [jnp.take_along_axis(field, winner, axis=1) for field in (child, logit, noise, extra)]
        gaps = jnp.where(present, self._gap(logit, won[1]) + (extra - won[3]), -jnp.inf)
        losers = jnp.where(jnp.arange(child.shape[1])[None] == winner, -jnp.inf, gaps)
        against = jnp.concatenate([losers, leader.log_odds_against[:, None] + gaps[:, :1]], axis=1)
        return _Leader(won[0][:, 0], won[1][:, 0], won[2][:, 0], won[3][:, 0], jax.nn.logsumexp(against, axis=1))
