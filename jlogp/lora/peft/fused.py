"""The adapter of a fused layer, such as Gemma's `kv_einsum`, as one adapter for each of PEFT's separate layers.

The layer's `b` is `[r, parts, ...]`, and its parts share `a`. In PEFT each part has an `a` of its own. The parts' ranks
are therefore laid side by side, and each part's `b` is zero outside its own ranks.
"""

from collections.abc import Sequence

import numpy as np

from jlogp.lora.factors import Adapter, with_rank

FUSED = {"kv_einsum": ("k_proj", "v_proj"), "qkv_einsum": ("q_proj", "k_proj", "v_proj")}


def parts_of(name: str) -> list[str]:
    """The names of the PEFT layers that a fused layer holds along its first output axis. Other layers have none."""
    parent, dot, last = name.rpartition(".")
    return [parent + dot + part for part in FUSED.get(last, ())]


def join(parts: Sequence[Adapter | None]) -> Adapter:
    """One adapter that computes what these do. A part that is None gets no update."""
    given = {index: part for index, part in enumerate(parts) if part is not None}
    first = next(iter(given.values()))
    shares_a = all(np.array_equal(part.a, first.a) for part in given.values())
    if shares_a and all(np.array_equal(part.settings, first.settings) for part in given.values()):
        b = np.stack([np.zeros_like(first.b) if part is None else part.b for part in parts], axis=1)
        return first._replace(b=b)
    # The fused layer has one scale, so each part's `b` makes up the difference from its own.
    scale, blocks = max((part.scale for part in given.values()), key=abs) or 1.0, []
    for index, part in given.items():
        block = np.zeros((len(part.b), len(parts), *part.b.shape[1:]), np.promote_types(part.b.dtype, np.float32))
        block[:, index] = part.b.astype(block.dtype) * (part.scale / scale)
        blocks.append(block)
    a, b = np.concatenate([part.a for part in given.values()], axis=-1), np.concatenate(blocks)
    return Adapter(a, b, np.array([len(b), scale * len(b), False], np.float32))


def split(adapter: Adapter) -> list[Adapter]:
    """Each part's adapter, without the ranks that only other parts use."""
    parts = []
    for b in np.moveaxis(adapter.b, 1, 0):
        used = np.flatnonzero((b != 0).reshape(len(b), -1).any(axis=1))
        parts.append(with_rank(adapter._replace(b=b), used if len(used) else np.arange(len(b))))
    return parts
