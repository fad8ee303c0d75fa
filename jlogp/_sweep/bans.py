"""Tokens that a row may not have: those that a grammar forbids, and those that a sampler's filters cut off."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._logits.heads import STATIC, Role

BITS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Allowed:
    """One bit for each token, lowest bit first, in int32 words: `[..., words]`, or `[words]` for all rows alike."""

    words: Any
    per_token: bool = dataclasses.field(metadata=STATIC)
    skipped: Any = None  # How many words have been left out at the front.

    def roles(self) -> "Allowed":
        return Allowed(Role(self.per_token, 1), self.per_token, Role(False, 0))

    def packed(self) -> "Allowed":
        """The same, whether it was given as words or as booleans."""
        if self.words.dtype != bool:
            return Allowed(self.words.astype(jnp.int32), self.per_token)
        flags = jnp.pad(self.words, [(0, 0)] * (self.words.ndim - 1) + [(0, -self.words.shape[-1] % BITS)])
        flags = flags.reshape(*flags.shape[:-1], flags.shape[-1] // BITS, BITS).astype(jnp.int32)
        shifts = lax.broadcasted_iota(jnp.int32, flags.shape, flags.ndim - 1)
        return Allowed((flags << shifts).sum(-1, dtype=jnp.int32), self.per_token)

    def has(self, ids: Array) -> Array:
        """Whether each of `ids [R, K]`, or `[1, K]` for all rows, is allowed."""
        words = jnp.take_along_axis(jnp.atleast_2d(self.words), ids // BITS, axis=1, mode="fill", fill_value=0)
        return (ids >= 0) & ((words >> (ids % BITS)) & 1 == 1)

    def first(self) -> Array:
        """The lowest token that is allowed; -1 if there is none."""
        place = jnp.argmax(self.words != 0, axis=-1, keepdims=True).astype(jnp.int32)
        word = jnp.take_along_axis(self.words, place, axis=-1)
        return jnp.where(word == 0, -1, place * BITS + BITS - 1 - lax.clz(word & -word))[..., 0]

    def around(self, first: Array, count: int) -> "Allowed":
        """Only the words that hold `count` tokens from `first` on. Those past the end are 0."""
        places = first // BITS + jnp.arange((count + BITS - 2) // BITS + 1, dtype=jnp.int32)
        skipped = 0 if self.skipped is None else self.skipped
        words = jnp.take(self.words, places - skipped, axis=-1, mode="fill", fill_value=0)
        return Allowed(words, self.per_token, first // BITS)

    def run(self, first: Array | int, count: int) -> Array:
        """`has` for `count` tokens from `first` on, by shifts alone. Only so many bits are ever unpacked."""
        words = jnp.atleast_2d(self.around(jnp.asarray(first, jnp.int32), count + BITS).words)
        offset = jnp.asarray(first % BITS, jnp.int32)
        low, high = lax.shift_right_logical(words[:, :-1], offset), (words[:, 1:] << 1) << (BITS - 1 - offset)
        words = lax.optimization_barrier((low | high)[:, : -(-count // BITS)])
        # The product spreads four bits over four bytes. Fused into the sums, any of this would stop them vectorising.
        nibbles = (words[:, :, None] >> jnp.arange(0, BITS, 4, dtype=jnp.int32)[None, None]) & 0xF
        flags = lax.optimization_barrier(lax.bitcast_convert_type((nibbles * 0x204081) & 0x01010101, jnp.uint8))
        return lax.collapse(flags, 1)[:, :count] != 0


class Cutoff(NamedTuple):
    """`[N]` each: a row keeps the tokens with a larger logit than this, and those with the same up to this id."""

    logit: Array
    token: Array
    # How near a logit must be to count as the same. A tile that is made again may differ in its last bits.
    margin: Any = None

    def drops(self, logits: Array, ids: Array) -> Array:
        """Never a NaN, which must show."""
        gap, margin = logits - self.logit[:, None], 0 if self.margin is None else self.margin[:, None]
        return (gap < -margin) | ((gap <= margin) & (ids > self.token[:, None]))

    def with_margin(self, logits: Array) -> "Cutoff":
        """With the margin that is safest, and that changes nothing for these logits: half the gap to the nearest."""
        gaps = jnp.abs(logits - self.logit[:, None])
        return self._replace(margin=jnp.where(gaps > 0, gaps, jnp.inf).min(axis=1) / 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bans:
    """The bans of a batch, with what it takes to find them in a tile."""

    token_ids: Any  # [C] the token in each column.
    is_run: bool = dataclasses.field(metadata=STATIC)  # Whether those ids are consecutive.
    allowed: Allowed | None = None
    cutoff: Any = None

    def roles(self) -> "Bans":
        cutoff = self.cutoff and Cutoff._make([Role(True, 0)] * 3)
        return Bans(Role(False, 1, -1), self.is_run, self.allowed and self.allowed.roles(), cutoff)

    def narrowed(self) -> "Bans":
        """For a window of columns, without the words of the others."""
        if self.allowed is None or not self.is_run:
            return self
        return dataclasses.replace(self, allowed=self.allowed.around(self.token_ids[0], len(self.token_ids) + BITS))

    def apply(self, logits: Array) -> Array:
        ids, allowed = self.token_ids, self.allowed
        if allowed is not None:
            logits = jnp.where(
                allowed.run(ids[0], len(ids)) if self.is_run else allowed.has(ids[None]), logits, -jnp.inf
            )
        if self.cutoff is not None:
            logits = jnp.where(self.cutoff.drops(logits.astype(self.cutoff.logit.dtype), ids[None]), -jnp.inf, logits)
        return logits
