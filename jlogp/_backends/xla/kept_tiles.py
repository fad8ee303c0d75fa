"""With room for all of the matmul's results, the forward pass keeps them, and a trained head takes three matmuls."""

from jax import Array, lax

from jlogp._backends.xla.backward import add_to_rows
from jlogp._backends.xla.forward import absorb, forward_tiles
from jlogp._backends.xla.plan import Budget, tiles
from jlogp._backends.xla.walk import Place, columns_then_rows, products_of, split
from jlogp._base.shapes import round_up
from jlogp._logits.heads import combine
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.spec import Kept, Spec, Summary
from jlogp._sweep.tile import Products, empty_summary, gradients, multiply


def keep(budget: Budget, spec: Spec, batch: Batch, zeros: Kept) -> tuple[Summary, Kept]:
    def step(tile: Batch, summary: Summary, place: Place, kept: Array) -> tuple[Summary, None, Array]:
        products = products_of(budget, tile)
        kept = lax.dynamic_update_slice(kept, products[0][deepest(tile)], place)
        return absorb(budget, spec, tile, products, summary)[0], None, kept

    plan, blank = forward_tiles(budget, spec, batch), empty_summary(spec, batch, batch.rows)
    kept = lax.empty(zeros.tiles.shape, zeros.tiles.dtype)
    assert round_up(batch.rows, plan.rows) <= len(kept)
    summary, _, kept = columns_then_rows(step, batch, plan, blank, None, kept)
    return summary, Kept(batch.live, kept, has_logits=True)


def backward(budget: Budget, spec: Spec, batch: Batch, zeros: Inputs, kept: Kept) -> Inputs:
    """Its blocks may reach rows that the forward pass did not write. Those are not live, and so add nothing."""
    plan = tiles(budget, batch, head_grad=True)
    assert round_up(batch.rows, plan.rows) <= len(kept.tiles)

    def step(tile: Batch, sums: Inputs, place: Place, _: None) -> tuple[Inputs, Inputs, None]:
        products = with_product(tile, lax.dynamic_slice(kept.tiles, place, (tile.rows, tile.columns)))
        return *add_to_rows(sums, gradients(spec, tile, products, zeros)), None

    return combine(*columns_then_rows(step, batch, plan, *split(zeros), visited=kept.live)[:2])


def deepest(tile: Batch) -> int:
    """The matmul whose product is kept. Any other is a low-rank term, and cheap to make again."""
    depths = [pair.left.shape[1] for pair in tile.heads[0].factors()]
    return depths.index(max(depths))


def with_product(tile: Batch, product: Array) -> Products:
    products = multiply(tile)
    products[0][deepest(tile)] = product
    return products
