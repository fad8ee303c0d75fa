"""The arrays that a sweep reads, and how they are cut down to a tile."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._base.bfloat16 import move
from jlogp._logits.heads import STATIC, Head, Role, map_parts, parts
from jlogp._sweep.in_place import CHEAP_COPY

T = TypeVar("T")


class Tokens(NamedTuple):
    """A call's per-token arrays. Each begins with the tokens' shape, or with part of it until it is spread."""

    live: Any = None  # Whether the token counts.
    temperature: Any = None  # It divides the logits. None stands for 1.
    labels: Any = None
    ids: Any = None  # [..., K] tokens to pick, negative for none. In a sweep they are columns of this device.
    extras: Any = None  # Any pytree that the function needs besides.
    allowed: Any = None  # An `Allowed`.
    noise: Any = None  # Random numbers. Unlike the rest, they may differ between the devices that share a token.


class Inputs(NamedTuple):
    """What a sweep can be differentiated in. Gradients and tangents have this structure, with None for a zero."""

    heads: tuple[Any, ...]
    temperature: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padding:
    """Which columns hold a token."""

    is_token: Any
    # No device has padding before this column. None once the heads' padding has been cleared.
    start: int | None = dataclasses.field(default=None, metadata=STATIC)

    def roles(self) -> "Padding":
        return Padding(Role(False, 1, -1), self.start)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """One device's heads and tokens, with a single token axis. Cut down to some rows and columns, it is a tile."""

    heads: tuple[Head, ...]
    tokens: Tokens
    padding: Padding | None
    dtype: Any = dataclasses.field(metadata=STATIC)  # Of all sums.
    cotangents: Any = None  # A `Summary` of them, but with the true peaks.
    tangents: Inputs | None = None
    bans: Any = None

    @property
    def live(self) -> Array:
        return self.tokens.live

    @property
    def ids(self) -> Any:
        return self.tokens.ids

    @property
    def rows(self) -> int:
        return len(self.live)

    @property
    def columns(self) -> int:
        return self.heads[0].columns

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.heads, self.tokens.temperature)

    def replace(self, **changes: Any) -> "Batch":
        return dataclasses.replace(self, **changes)

    def with_tokens(self, **changes: Any) -> "Batch":
        return self.replace(tokens=self.tokens._replace(**changes))

    def with_cutoff(self, cutoff: Any) -> "Batch":
        return self if cutoff is None else self.replace(bans=dataclasses.replace(self.bans, cutoff=cutoff))

    def take_rows(self, index: Array) -> "Batch":
        """The rows at `index`. One past the end gives a row that is not live."""
        rows = map_parts(lambda x, role: move(gather_rows, index, x) if role.tokens else x, self)
        return rows.with_tokens(live=rows.live & (index < self.rows))

    def window(self, step: Array | int, width: int) -> tuple["Batch", Array | int]:
        """Window number `step`, and its first column.

        The last window overlaps the one before it, so that nothing is padded. Its repeated columns count as padding.
        """
        start = jnp.minimum(step * width, self.columns - width) if self.columns % width else step * width
        is_whole = width == self.columns
        tile = (self if is_whole else slice_columns(self, start, width)).without_padding(in_place=is_whole)
        tile = tile.replace(bans=tile.bans.narrowed()) if tile.bans and not is_whole else tile
        if self.columns % width:
            is_new = jnp.arange(width) >= step * width - start
            tile = tile.replace(padding=Padding(is_new if tile.padding is None else is_new & tile.padding.is_token))
        ids = None if self.ids is None else jnp.where(self.ids >= step * width, self.ids - start, -1)
        return tile.with_tokens(ids=ids), start

    def without_padding(self, *, in_place: bool = False) -> "Batch":
        """With harmless padding columns in the heads: a NaN there would reach other gradients as `0 * NaN`.

        With `in_place`, a large matrix that a matmul reads as it stands is not copied. Its padding then stays, and
        `padding.start` tells a gradient's matmul where to look for it.
        """
        if (padding := self.padding) is None:
            return self
        in_place &= padding.start is not None and self.tangents is None
        in_place &= not any(head.derives_matrix for head in self.heads)
        pairs = [pair for head in self.heads for pair in head.factors()] if in_place else []
        sizes = {pair.right.size for pair in pairs if pair.right.size > CHEAP_COPY}

        def clear(x: Array, role: Role) -> Array:
            stays = role.tokens or role.vocab is None or x.size in sizes
            return x if stays else self.filled(x, padding.is_token, role.vocab)  # type: ignore[arg-type]

        heads, tangents = map_parts(clear, self.heads), map_parts(clear, self.tangents)
        return self.replace(heads=heads, tangents=tangents, padding=padding if sizes else Padding(padding.is_token))

    def filled(self, x: Array, keep: Array, axis: int) -> Array:
        """`x` with values at which the heads' formulas are finite, in the places along `axis` that are not kept.

        Ones do for a plain head. Any other formula is known to work only on a row or column that is kept.
        """
        filler = jnp.ones((), x.dtype)
        if not all(head.is_plain for head in self.heads):
            first = move(lambda i, x: lax.dynamic_slice_in_dim(x, i, 1, axis % x.ndim), jnp.argmax(keep), x)
            filler = jnp.where(keep.any(), first, filler)
        return jnp.where(lax.broadcast_in_dim(keep, x.shape, (axis % x.ndim,)), x, filler)


def slice_columns(tree: T, start: Array | int, width: int) -> T:
    def cut(x: Array, role: Role) -> Array:
        if (axis := role.vocab) is None:
            return x
        return move(lambda i, x: lax.dynamic_slice_in_dim(x, i, width, axis % x.ndim), start, x)

    return map_parts(cut, tree)


def gather_rows(index: Array, x: Array) -> Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def has_few_picks(batch: Batch) -> bool:
    """Whether gathering each row's picked columns beats a matmul over all of them, whose operands are reused."""
    holds_logits = any(role.tokens and role.vocab is not None for _, role in parts(batch.heads[0]))
    return not holds_logits and batch.ids.shape[1] <= max(batch.columns // 64, 64)
