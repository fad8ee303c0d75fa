"""Tile sizes, from the platform and the shapes alone: never from the mask, so a token's bits do not depend on it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from jax import lax

from jlogp.sweep.source import Source

T = TypeVar("T")


class Plan(NamedTuple):
    rows: int
    columns: int
    columns_outer: bool = False


class Platform(NamedTuple):
    """Budgets, in logits unless they say otherwise."""

    rows: tuple[int, int]  # Least and most rows in a tile. More reuse the head better; fewer follow a mask closer.
    tile: int  # A tile that comes from a matmul.
    window: int  # Elements of the head, and of its f32 gradient, in one window.
    array_block: int  # A block of array logits.
    wide_block: int  # A block of whole rows that come from a matmul.
    gathered: int  # Elements of the head gathered for one block of rows.
    stash: int  # A block of whole rows, kept from the forward pass for its gradient.
    columns_outer: bool


# A tile and its window stay in cache, and the window is copied once for all rows.
CPU = Platform((128, 512), 2**19, 2**22, 5 * 2**18, 10 * 2**20, 2**20, 7 * 2**24, columns_outer=True)
# Few large matmuls. A loop of run-time length costs a GPU a round trip a step, so the one over rows is outermost.
ACCELERATOR = Platform((512, 2048), 2**25, 2**26, 2**26, 2**26, 2**25, 7 * 2**24, columns_outer=False)

LANES = 128


def on_platform(run: Callable[[Plan], T], choose: Callable[[Platform], Plan]) -> T:
    """Run with the plan of the platform that the program is lowered for."""
    cpu, accelerator = choose(CPU), choose(ACCELERATOR)
    if cpu == accelerator:
        return run(cpu)
    return lax.platform_dependent(cpu=lambda: run(cpu), default=lambda: run(accelerator))


def tiles(platform: Platform, sources: Sequence[Source], tokens: int, *, whole_rows: bool, head_grad: bool) -> Plan:
    size = sources[0].size
    if all("logits" in source.rows for source in sources):
        return Plan(_block(platform.array_block // size, tokens, least=2), size)
    if whole_rows or any(source.head_fn for source in sources):
        # A head's gradient is added to an f32 copy of it once a block, which larger blocks repay.
        budget = platform.wide_block * (8 if head_grad else 2 if whole_rows else 1)
        return Plan(_block(budget // size, tokens, least=8), size)
    least, most = platform.rows
    rows = _block(min(tokens // 4, most), tokens, least=least)
    width = max(source.rows["hidden"].shape[1] for source in sources if "hidden" in source.rows)
    columns = platform.tile // rows
    if head_grad or rows < tokens or columns * 8 < size:
        columns = min(columns, platform.window // max(width, 1))
    else:
        columns = size  # One small tile, and no copy of the head.
    if columns >= size:
        return Plan(rows, size)
    # Windows of equal width leave the least overlap.
    steps = -(-size // max(columns // LANES * LANES, LANES))
    return Plan(rows, min(-(-size // (steps * LANES)) * LANES, size), platform.columns_outer and rows < tokens)


def stashed_tiles(platform: Platform, sources: Sequence[Source], tokens: int) -> Plan:
    """The forward pass's windows, so that the sums have its bits, and as many rows as may be kept."""
    columns = tiles(platform, sources, tokens, whole_rows=False, head_grad=False).columns
    return Plan(_block(min(platform.stash // sources[0].size, platform.rows[1]), tokens, least=8), columns)


def gathers(platform: Platform, source: Source, tokens: int, count: int) -> Plan:
    """For `count` columns of the head gathered for each row."""
    return Plan(_block(platform.gathered // max(count * source.rows["hidden"].shape[1], 1), tokens, least=1), count)


def is_few(count: int, source: Source) -> bool:
    """Whether gathering `count` columns for each row beats a matmul over all of them, whose operands are reused."""
    return source.has_matrix and count <= max(source.size // 64, 64)


def _block(rows: int, tokens: int, least: int) -> int:
    return min(1 << (max(rows, least).bit_length() - 1), tokens)
