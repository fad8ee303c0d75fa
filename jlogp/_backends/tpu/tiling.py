"""The kernel's tile sizes, from a budget of VMEM. Lowering accepts a tile that does not fit, so they are counted here.

A block of hidden states stays in VMEM while the whole head streams past it, so each byte read from HBM serves as many
operations as the block has rows, and twice as many with the Jacobian. A v5e needs 240 to keep its MXUs busy, and a
v6e 560.
"""

from typing import NamedTuple

LANES = 128
SUBLANES = 16  # The rows of bfloat16 in one vector register.
MXU = 256  # The side of a v6e's matrix unit, and twice that of a v5e's.
MOST_ROWS = 1024  # More would be no faster, and would skip ignored tokens more coarsely.
MOST_COLUMNS = 1024


class Tiling(NamedTuple):
    rows: int
    columns: int


class Footprint(NamedTuple):
    """What a tile's use of VMEM depends on, besides its size."""

    depth: int  # The hidden size.
    vectors: int  # How many `[1, V]` arrays the kernel reads.
    with_jacobian: bool

    def bytes(self, tiling: Tiling) -> int:
        """Pallas keeps two buffers for each input and output, and pads their last two axes to whole registers."""
        (rows, columns), depth = tiling, round_up(self.depth, LANES)
        head, hidden, jacobian = 2 * depth * columns, 2 * rows * depth, 4 * rows * depth
        lane_wide, vector, logits = 4 * rows * LANES, 4 * 8 * columns, 4 * rows * columns
        # The lane-wide arrays are the labels, the temperatures, four running results and the Jacobian's origin.
        buffers = head + hidden + 7 * lane_wide + self.vectors * vector
        temporaries = 2 * logits  # The product, and the final logits.
        if self.with_jacobian:
            buffers += jacobian
            # The slopes, the bf16 exponentials, their product with the head, and a head tile with its padding cleared.
            temporaries += logits + logits // 2 + jacobian + head
        return 2 * buffers + temporaries


def choose(budget: int, footprint: Footprint, tokens: int, vocab_size: int) -> Tiling | None:
    """The largest tile that takes at most `budget` bytes, or None if none does."""
    # The head's three tiles get a quarter of the budget. Two are enough without the Jacobian, but the width sets the
    # order of the sums, and a token's bits must not depend on whether it has a gradient.
    columns = _aligned(min(budget // 4 // (3 * 2 * round_up(footprint.depth, LANES)), MOST_COLUMNS), LANES)
    columns = min(max(columns, LANES), round_up(vocab_size, LANES))
    fitting = [n for n in range(SUBLANES, MOST_ROWS + 1, SUBLANES) if footprint.bytes(Tiling(n, columns)) <= budget]
    if not fitting:
        return None
    return Tiling(equal_parts(tokens, _aligned(fitting[-1], SUBLANES)), columns)


def equal_parts(rows: int, most: int) -> int:
    """The least whole number of registers that covers `rows` in as few parts as `most` does."""
    count = -(-rows // most)
    return round_up(-(-rows // count), SUBLANES)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _aligned(size: int, unit: int) -> int:
    """Rounded down to a multiple of the MXU's side or, if it is smaller than that, of `unit`."""
    return size - size % (MXU if size >= MXU else unit)
