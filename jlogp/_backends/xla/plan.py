"""Tile sizes, from the platform and the shapes alone: never from the mask, so a token's bits do not depend on it."""

from typing import NamedTuple

from jlogp._logits.heads import Given, innermost, parts
from jlogp._sweep.batch import Batch, Inputs

MATMUL_ROWS = 64  # An accelerator's matmul takes as long as if its rows were rounded up to a multiple of this.
GROUP_WIDTHS = range(12_288, 255, -1)  # The f32 terms of such a group stay in a CPU's innermost caches.
BLOCK_COST = 96  # A block's launches and its reading of the head take about as long as this many more rows.


class Plan(NamedTuple):
    rows: int
    columns: int
    # Whether the live rows are copied to the front once, so that tiles are slices and not gathers.
    compacts_once: bool = False


class Budget(NamedTuple):
    """The tile sizes that suit a platform. They count logits, unless a field says otherwise."""

    scratch: int  # The scratch memory, in bytes, that these sizes are chosen for.
    rows: tuple[int, int]  # The least and most rows in a tile. More rows reuse the head, and fewer follow a mask.
    tile: int  # A tile that comes from a matmul.
    window: int  # The elements of the head in one window, which is a range of its columns.
    gradient_window: int  # The same where the window's gradient is summed too.
    array_block: int  # A block of array logits.
    wide_block: int  # A block of whole rows that come from a matmul.
    kept_block: int  # A block of whole rows that `token_loss` keeps until it has made their gradient.
    gathered: int  # Elements of the head gathered for one block of rows.
    gradient_rows: tuple[int, int] | None = None  # Replaces `rows` where a window's gradient is summed.
    function_block: int = 2**24  # A block of a head function's logits. It is chosen before the platform is known.
    few_rows: int = 0  # A call with at most this many tokens may run as one tile, with no loop.
    one_read: bool = False  # Whether a tile's peak and sums come from one reduction, to save a read from memory.
    lanes: int = 128  # A window's width is a multiple of this.
    is_cached: bool = False  # Whether tiles are meant to stay in a cache, and not to be as large as memory allows.

    def within(self, scratch_bytes: int | None) -> "Budget":
        """For the caller's limit on scratch memory. Tiles shrink to fit it, and would gain little by growing."""
        if scratch_bytes is None or scratch_bytes >= self.scratch:
            return self
        sizes = "scratch tile window gradient_window array_block wide_block kept_block gathered function_block"
        return self._replace(**{name: getattr(self, name) * scratch_bytes // self.scratch for name in sizes.split()})


# A tile and its window stay in cache, and the window is copied once for all rows.
CPU = Budget(
    scratch=2**27,
    rows=(128, 512),
    tile=2**19,
    window=2**22,
    gradient_window=2**20,
    array_block=5 * 2**18,
    wide_block=20 * 2**20,
    kept_block=7 * 2**24,
    gathered=2**20,
    few_rows=256,
    is_cached=True,
)
# Few large matmuls, since a loop of run-time length costs a GPU a round trip to the host at every step.
GPU = Budget(
    scratch=2**30,
    rows=(512, 2048),
    tile=5 * 2**25,
    window=2**27,
    gradient_window=2**26,
    array_block=2**26,
    wide_block=2**27,
    kept_block=2**28,
    gathered=2**25,
    gradient_rows=(1024, 4096),
    one_read=True,
)
TPU = GPU._replace(one_read=False)


def for_platform(platform: str) -> Budget:
    return {"cpu": CPU, "cuda": GPU, "gpu": GPU}.get(platform, TPU)


def tiles(budget: Budget, batch: Batch, *, whole_rows: bool = False, head_grad: bool = False, copies: int = 1) -> Plan:
    """With `head_grad`, the gradient of a window of the head is summed over the blocks of rows."""
    tokens, size, depth = batch.rows, batch.columns, _depth(batch)
    if all(isinstance(innermost(head), Given) for head in batch.heads):
        return Plan(equal_blocks(_block(budget.array_block // size, least=2), tokens), size)
    if whole_rows:
        # A head's gradient is added to an f32 copy of it once a block, which larger blocks repay.
        most = budget.wide_block * (4 if head_grad else 1) // (size * copies)
        return Plan(_rows_within(budget, tokens, most, least=8), size)
    if is_one_tile(budget, batch, head_grad=head_grad):
        return Plan(tokens, size)
    least, most = (budget.gradient_rows or budget.rows) if head_grad else budget.rows
    is_copied = head_grad or any(head.derives_matrix for head in batch.heads)
    if budget.is_cached:
        tile, rows = budget.tile, equal_blocks(_block(min(tokens // 4, most), least=least), tokens)
    else:
        # In bytes a logit takes 4 as a product and 2 as a bf16 gradient, which is what `budget.tile` allows for.
        tile = budget.tile * 6 // (len(batch.heads) * (4 + _operand_bytes(batch)))
        if not is_copied and tile // size >= min(least, tokens):
            return Plan(_cheapest_rows(tokens, least, min(tile // size, most)), size)
        tile, rows = tile // 2, _cheapest_rows(tokens, least, most)  # The other half is for the window.
    columns = min(tile // rows, (budget.gradient_window if head_grad else budget.window) // max(depth, 1))
    if columns >= size or (rows * size <= tile and not is_copied):
        return Plan(rows, size)
    # Windows of equal width leave the least overlap.
    columns = min(_even(size, max(columns // budget.lanes, 1) * budget.lanes, budget.lanes), size)
    return Plan(rows, columns, compacts_once=not budget.is_cached)


def is_one_tile(budget: Budget, batch: Batch, *, head_grad: bool) -> bool:
    """In one tile the head is not copied, and XLA shares the logits among all the sweeps of a call."""
    is_narrow = any(x.itemsize < 4 and not role.tokens and role.vocab for x, role in parts(batch.heads))
    is_few = batch.rows <= max(budget.rows[0], budget.few_rows) and batch.rows * batch.columns <= budget.tile * (
        8 if budget.few_rows else 1
    )
    is_copied = (head_grad and is_narrow) or any(head.derives_matrix for head in batch.heads)
    return is_few and not (is_copied and _depth(batch) * batch.columns > budget.window)


def derived_window(budget: Budget, tile: Batch) -> int:
    """How many columns of a matrix may be cast or dequantised at a time."""
    is_derived = any(head.derives_matrix for head in tile.heads)
    return min(max(budget.window // _depth(tile), 1), tile.columns) if is_derived else tile.columns


def group_width(budget: Budget, columns: int) -> int | None:
    """The width of the equal groups in which a CPU sums a wide row. None if it is narrow or no width divides it."""
    if not budget.is_cached or columns <= 2 * GROUP_WIDTHS[0]:
        return None
    return next((width for width in GROUP_WIDTHS if columns % width == 0), None)


def fused_tiles(budget: Budget, batch: Batch) -> Plan:
    """As many rows as may be kept. The windows are the plain forward pass's, so that the sums get the same bits."""
    most = min(budget.kept_block // batch.columns, budget.rows[1])
    if not budget.is_cached and batch.rows <= most:  # One block needs no f32 sums, which cost more than a mask saves.
        return Plan(batch.rows, tiles(budget, batch).columns)
    return Plan(_rows_within(budget, batch.rows, most, least=min(budget.rows[1], 8)), tiles(budget, batch).columns)


def summed_bytes(wanted: Inputs) -> int:
    """The size of the gradients that are summed over the blocks of rows."""
    return sum(x.size * x.dtype.itemsize for x, role in parts(wanted) if not role.tokens)


def most_slots(tokens: int) -> int:
    """No plan's blocks have more rows than this in all."""
    return tokens + tokens // 8 + min(tokens, MATMUL_ROWS)


def gathered_rows(budget: Budget, batch: Batch) -> int:
    """Rows in a block for which each row's picked columns of the head are gathered."""
    depth = _depth(batch)
    return min(_block(budget.gathered // (batch.ids.shape[1] * depth), least=1), batch.rows) if depth else batch.rows


def equal_blocks(rows: int, tokens: int) -> int:
    """At most `rows`, and such that the last block is not mostly empty."""
    return min(_even(tokens, rows, max(rows // 16, 1)), tokens)


def _rows_within(budget: Budget, tokens: int, most: int, least: int) -> int:
    if budget.is_cached or most < MATMUL_ROWS:
        return equal_blocks(_block(most, least=least), tokens)
    return _cheapest_rows(tokens, min(budget.rows[0], most), most)


def _cheapest_rows(tokens: int, least: int, most: int) -> int:
    """The rows of a block on an accelerator, with which the least is multiplied if all tokens are live or half are."""
    if tokens <= least or least < MATMUL_ROWS:
        return equal_blocks(_block(most, least=least), tokens)

    def cost(rows: int) -> tuple[bool, int]:
        blocks, half = -(-tokens // rows), -(-tokens // (2 * rows))
        return blocks * rows > most_slots(tokens), (blocks + half) * (rows + BLOCK_COST)

    # Blocks below `least` can win for a token count that no larger block fits well.
    return min(min(range(MATMUL_ROWS, max(most, least) + 1, MATMUL_ROWS), key=cost), tokens)


def _operand_bytes(batch: Batch) -> int:
    return max((pair.right.itemsize for head in batch.heads for pair in head.factors()), default=2)


def _depth(batch: Batch) -> int:
    """How many numbers the head holds for each column; 0 for array logits."""
    columns = ((x, role) for x, role in parts(batch.heads) if role.vocab is not None and not role.tokens)
    contracted = (pair.left.shape[1] for head in batch.heads for pair in head.factors())
    return max((*contracted, *(x.size // batch.columns for x, _ in columns)), default=0)


def _even(total: int, most: int, multiple: int) -> int:
    """The least `multiple` that covers `total` in as few steps as `most` does."""
    steps = -(-total // most)
    return -(-total // (steps * multiple)) * multiple


def _block(rows: int, least: int) -> int:
    return 1 << (max(rows, least).bit_length() - 1)
