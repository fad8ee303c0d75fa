"""How a tile of logits is made, and how a gradient goes back through it."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jlogp._sweep.bfloat16 import move, round_to

Arrays = dict[str, Array]

# The axis of each column array that runs over the vocabulary. What a head function captures has none.
VOCAB_AXIS = {"embedding": 0, "kernel": 1, "up": 1, "bias": 0, "valid": 0}
CAPTURED = "captured"  # How their names begin.
ONE_ROW = 2**17  # A CPU widens all of a bf16 matrix to multiply one row by it. Past this size we give it two.
# Each matrix, and the row array that it multiplies.
FACTOR = {"embedding": "hidden", "kernel": "hidden", "up": "low_rank"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """What `[N, size]` logits are made from. Cut down to some rows and columns, it is a tile.

    `rows` have a leading token axis: "logits" or "hidden", and perhaps "low_rank" and "temperature".
    `columns` are shared by all tokens: the names in `VOCAB_AXIS`, and whatever `head_fn` captured.
    `targets` stand in for those arrays under autodiff. Only their dtypes are read, so one may be an f32 copy, which
    is never made, where the gradient has more terms to add before it is rounded.
    """

    rows: Arrays
    columns: Arrays
    size: int = dataclasses.field(metadata={"static": True})
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    targets: Arrays = dataclasses.field(default_factory=dict)
    softcap: float | None = dataclasses.field(default=None, metadata={"static": True})
    head_fn: Callable[[Arrays, Array], Array] | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def arrays(self) -> Arrays:
        return self.rows | self.columns

    @property
    def has_matrix(self) -> bool:
        """Whether a few columns can be computed without the others."""
        return "hidden" in self.rows and self.head_fn is None

    @property
    def is_array(self) -> bool:
        """Whether the raw logits are simply given."""
        return "logits" in self.rows and self.columns.keys() <= {"valid"}

    def map(self, fn: Callable[[str, Array], Array]) -> Self:
        rows, columns = ({name: fn(name, x) for name, x in group.items()} for group in (self.rows, self.columns))
        return dataclasses.replace(self, rows=rows, columns=columns)

    def with_rows(self, rows: Arrays) -> Self:
        return dataclasses.replace(self, rows=rows)

    def window(self, start: Array | int, size: int, skip: Array | int = 0) -> Self:
        """Columns `start` to `start + size`, of which the first `skip` count as padding."""
        axes = VOCAB_AXIS | {"logits": 1}

        def cut(name: str, x: Array) -> Array:
            return move(lambda i, x: lax.dynamic_slice_in_dim(x, i, size, axes[name]), start, x) if name in axes else x

        tile = self.map(cut) if size < self.size else self
        columns = zero_padding(tile.columns)
        if self.size % size:
            columns["valid"] = columns.get("valid", True) & (jnp.arange(size) >= skip)
        return dataclasses.replace(tile, columns=columns, size=size)

    def raw(self) -> Array:
        """`hidden @ W + bias + lora`. Given bf16 logits that need no arithmetic stay so: half the bytes to move."""
        as_given = self.is_array and self.softcap is None and "temperature" not in self.rows
        if as_given and self.rows["logits"].dtype == jnp.bfloat16:
            return self.rows["logits"]
        terms = [self.rows["logits"].astype(self.dtype)] if "logits" in self.rows else []
        terms += [
            self._dot(self.rows[FACTOR[name]], self.columns[name], -1, 1 - VOCAB_AXIS[name])
            for name in FACTOR
            if name in self.columns
        ]
        if self.head_fn is not None:
            terms.append(self.head_fn(self.columns, self.rows["hidden"]).astype(self.dtype))
        if "bias" in self.columns:
            terms.append(lax.broadcast_to_rank(self.columns["bias"].astype(self.dtype), terms[0].ndim))
        return sum(terms[1:], terms[0])

    def finish(self, raw: Array) -> Array:
        """Soft-cap, divide by the temperature, and ban the padding."""
        z = raw if self.softcap is None else self.softcap * jnp.tanh(raw * (1 / self.softcap))
        if "temperature" in self.rows:
            z = z * (1 / self.rows["temperature"])[:, None]
        return jnp.where(self.columns["valid"][None], z, -jnp.inf) if "valid" in self.columns else z

    def pull_back(self, raw: Array, dz: Array, used: Array, names: tuple[str, ...]) -> Arrays:
        """The gradients of the arrays in `names`, given that of `finish(raw)`. Only `used` rows take part."""
        others = tuple(name for name in names if name != "temperature")
        grads = self.pull_back_raw(self.pull_back_finish(raw, dz, used), used, others) if others else {}
        if "temperature" in names:
            moment = jnp.where(dz == 0, 0, dz * self.finish(raw)).sum(axis=1)
            grads["temperature"] = -moment * (1 / self.rows["temperature"])
        return grads

    def pull_back_finish(self, raw: Array, dz: Array, used: Array) -> Array:
        """The gradient of `raw`: exactly 0 for padding and for rows that are not `used`, whatever they hold."""
        if "temperature" in self.rows:
            dz = dz * (1 / self.rows["temperature"])[:, None]
        return self.pull_back_softcap(raw, dz, used)

    def pull_back_softcap(self, raw: Array, dz: Array, used: Array | None = None) -> Array:
        """As `pull_back_finish`, but for the temperature, which is one factor for a whole row."""
        if self.softcap is not None:
            capped = jnp.tanh(raw * (1 / self.softcap))
            dz = dz * (1 - capped) * (1 + capped)
        dz = dz if used is None else jnp.where(used[:, None], dz, 0)
        return jnp.where(self.columns["valid"][None], dz, 0) if "valid" in self.columns else dz

    def pull_back_raw(self, dz: Array, used: Array, names: tuple[str, ...]) -> Arrays:
        """The gradients of the arrays in `names`, given that of `raw()`."""
        grads = {"logits": dz, "bias": dz.sum(axis=0, dtype=self.dtype)}
        for name in filter(self.columns.__contains__, FACTOR):
            x, matrix = self.rows[FACTOR[name]], self.columns[name]
            # bf16 has the range for small probabilities and a fast matmul; f16 lacks the range.
            narrow = round_to(dz, x.dtype) if x.dtype == matrix.dtype == jnp.bfloat16 else dz
            grads[FACTOR[name]] = self._dot(narrow, matrix, 1, VOCAB_AXIS[name])
            x = jnp.where(used[:, None], x, 0)
            grads[name] = self._dot(x, narrow, 0, 0) if VOCAB_AXIS[name] else self._dot(narrow, x, 0, 0)
        if self.head_fn is not None:
            grads |= self._pull_back_head_fn(self.head_fn, dz, used, names)
        return {name: grads[name] for name in names}

    def _pull_back_head_fn(
        self, head_fn: Callable[[Arrays, Array], Array], dz: Array, used: Array, names: tuple[str, ...]
    ) -> Arrays:
        # Unused rows may hold NaN. Ones replace it, since zeros are a singular point of a norm.
        hidden = jnp.where(used[:, None], self.rows["hidden"], 1)
        captured = {name: self.columns[name] for name in names if name in self.columns and name not in VOCAB_AXIS}
        _, vjp = jax.vjp(lambda some, x: head_fn(self.columns | some, x).astype(self.dtype), captured, hidden)
        grads, d_hidden = vjp(dz)
        return {name: grad.astype(self.dtype) for name, grad in (grads | {"hidden": d_hidden}).items()}

    def _dot(self, a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
        if a.dtype != b.dtype:
            a, b = a.astype(self.dtype), b.astype(self.dtype)
        if a.shape[:-1] == (1,) and a_axis and b.dtype == jnp.bfloat16 and b.size > ONE_ROW:
            return self._dot(jnp.pad(a, ((0, 1), (0, 0))), b, a_axis, b_axis)[:1]
        return lax.dot_general(a, b, (((a_axis % a.ndim,), (b_axis,)), ((), ())), preferred_element_type=self.dtype)


def zero_padding(columns: Arrays) -> Arrays:
    """Zero the matrices' padding columns: a NaN there would reach the hidden states' gradient as `0 * NaN`."""
    if "valid" not in columns:
        return dict(columns)
    return columns | {
        name: jnp.where(jnp.expand_dims(columns["valid"], 1 - VOCAB_AXIS[name]), columns[name], 0)
        for name in FACTOR
        if name in columns
    }
