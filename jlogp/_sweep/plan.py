"""Tile sizes, from the platform and the shapes alone: never from the mask, so a token's bits do not depend on it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from jax import lax

from jlogp._sweep.source import Source

P = TypeVar("P")
T = TypeVar("T")


class Plan(NamedTuple):
    rows: int
    columns: int
    lengths: int = 0  # If not 0, the loop over blocks is compiled at this many fixed lengths, and one is chosen.
    stack: int = 1  # How many blocks such a loop may join into one tile.
    one_read: bool = False  # Whether tiles are too large for a cache, so that to read one twice takes twice as long.


class Platform(NamedTuple):
    """Budgets, in logits unless they say otherwise."""

    rows: tuple[int, int]  # Least and most rows in a tile. More reuse the head better; fewer follow a mask closer.
    tile: int  # A tile that comes from a matmul.
    window: int  # Elements of the head, and of its f32 gradient, in one window.
    array_block: int  # A block of array logits.
    wide_block: int  # A block of whole rows that come from a matmul.
    gathered: int  # Elements of the head gathered for one block of rows.
    stash: int | None  # A block of whole rows, kept from the forward pass for its gradient; None if that does not pay.
    lengths: int = 0
    stack: int = 1
    one_read: bool = False
    grad_window: int | None = None  # Replaces `window` where the f32 sum of its gradient must stay in cache too.
    few_rows: int = 0  # So many may be one tile, though that is more than the least of `rows`.


# A tile and its window stay in cache, and the window is copied once for all rows.
CPU = Platform(
    rows=(128, 512),
    tile=2**19,
    window=2**22,
    array_block=5 * 2**18,
    wide_block=10 * 2**20,
    gathered=2**20,
    stash=7 * 2**24,
    grad_window=2**20,
    few_rows=256,
)
# Few large matmuls. A loop of run-time length costs a GPU a round trip to the host a step, hence the fixed lengths.
# A stash would be a few hundred rows, and to add their gradient to an f32 head takes longer than a fourth matmul.
ACCELERATOR = Platform(
    rows=(512, 2048),
    tile=2**25,
    window=2**25,
    array_block=2**26,
    wide_block=2**26,
    gathered=2**25,
    stash=None,
    lengths=4,
    stack=4,
    one_read=True,
)
# With the Hopper kernel, whose tiles in device memory are bf16. A whole block of rows takes 512 MiB at most.
HOPPER = ACCELERATOR._replace(tile=2**26, wide_block=2**28)

LANES = 128
CHEAP_COPY = 2**22  # An array of at most this many elements is not worth updating in place.


def on_platform(run: Callable[[P], T], choose: Callable[[Platform], P]) -> T:
    """Run with the plan of the platform that the program is lowered for."""
    cpu, accelerator = choose(CPU), choose(ACCELERATOR)
    if cpu == accelerator:
        return run(cpu)
    return lax.platform_dependent(cpu=lambda: run(cpu), default=lambda: run(accelerator))


def tiles(
    platform: Platform,
    sources: Sequence[Source],
    tokens: int,
    *,
    whole_rows: bool,
    head_grad: bool,
    backward: bool = False,
) -> Plan:
    size = sources[0].size
    if all("logits" in source.rows for source in sources):
        return Plan(_equal_blocks(platform, _block(platform.array_block // size, tokens, least=2), tokens), size)
    if whole_rows or any(source.head_fn for source in sources):
        # A head's gradient is added to an f32 copy of it once a block, which larger blocks repay.
        budget = platform.wide_block * (8 if head_grad else 2 if whole_rows else 1)
        return Plan(_equal_blocks(platform, _block(budget // size, tokens, least=8), tokens), size)
    if _is_one_tile(platform, sources, tokens, head_grad=head_grad):
        return Plan(tokens, size)
    least, most = platform.rows
    rows = _equal_blocks(platform, _block(min(tokens // 4, most), tokens, least=least), tokens)
    # A forward tile has one shape whatever the mask, since a matmul's bits may depend on its shape.
    stack = min(platform.stack, -(-tokens // rows)) if backward else 1
    window = platform.grad_window if head_grad and platform.grad_window else platform.window
    columns = min(platform.tile // (rows * stack), window // _width(sources))
    lengths = platform.lengths if rows < tokens or head_grad else 0
    if columns >= size:
        return Plan(rows, size, lengths, stack)
    # Windows of equal width leave the least overlap.
    columns = min(_even(size, max(columns // LANES * LANES, LANES), LANES), size)
    return Plan(rows, columns, lengths, stack)


def _is_one_tile(platform: Platform, sources: Sequence[Source], tokens: int, *, head_grad: bool) -> bool:
    """Then the head is not copied, and XLA shares the logits among all the sweeps of a call."""
    size = sources[0].size
    rounded = head_grad and any(x.itemsize == 2 for source in sources for x in source.columns.values())
    few = tokens <= max(platform.rows[0], platform.few_rows) and tokens * size <= 8 * platform.tile
    return few and (not rounded or _width(sources) * size <= platform.window)


def _width(sources: Sequence[Source]) -> int:
    return max(1, *(source.rows["hidden"].shape[1] for source in sources if "hidden" in source.rows))


def stashed_tiles(platform: Platform, sources: Sequence[Source], tokens: int) -> Plan | None:
    """The forward pass's windows, so that the sums have its bits, and as many rows as may be kept."""
    if platform.stash is None or _is_one_tile(platform, sources, tokens, head_grad=True):
        return None
    columns = tiles(platform, sources, tokens, whole_rows=False, head_grad=False).columns
    return Plan(_block(min(platform.stash // sources[0].size, platform.rows[1]), tokens, least=8), columns)


def kernel_rows(size: int, tokens: int, *, emits: bool) -> int:
    """Rows for one launch of the Hopper kernel. It skips ignored ones itself; a matmul of what it `emits` cannot."""
    if not emits:
        return _block(8 * HOPPER.wide_block // size, tokens, least=HOPPER.rows[0])
    least, most = HOPPER.rows
    return _block(min(max(tokens // 4, least), most, HOPPER.wide_block // size), tokens, least=least // 2)


def gathers(platform: Platform, source: Source, tokens: int, count: int) -> Plan:
    """For `count` columns of the head gathered for each row."""
    if source.is_array:
        return Plan(tokens, count)
    return Plan(_block(platform.gathered // max(count * source.rows["hidden"].shape[1], 1), tokens, least=1), count)


def is_few(count: int, source: Source) -> bool:
    """Whether gathering `count` columns for each row beats a matmul over all of them, whose operands are reused."""
    return source.has_matrix and count <= max(source.size // 64, 64)


def in_place_pieces(size: int, rows: int) -> int:
    """In how many equal pieces to rewrite the `rows` of an array of `size` elements."""
    return 1 if size <= CHEAP_COPY else max(n for n in range(1, 33) if rows % n == 0)


def _equal_blocks(platform: Platform, rows: int, tokens: int) -> int:
    """So that the last block is not mostly empty. An accelerator's matmuls prefer the power of two."""
    return rows if platform.lengths else min(_even(tokens, rows, max(rows // 16, 1)), tokens)


def _even(total: int, most: int, multiple: int) -> int:
    """The least `multiple` that covers `total` in as few steps as `most` does."""
    steps = -(-total // most)
    return -(-total // (steps * multiple)) * multiple


def _block(rows: int, tokens: int, least: int) -> int:
    return min(1 << (max(rows, least).bit_length() - 1), tokens)
