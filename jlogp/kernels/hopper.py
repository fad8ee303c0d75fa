"""A Hopper matmul whose product never leaves the registers: an epilogue turns each tile into what is kept.

One block stays on each multiprocessor and works through the tiles. In it, one warpgroup feeds a ring of shared-memory
stages by TMA, and two multiply 64 rows each with `wgmma`. The ring refills while they run the epilogue.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

GROUPS = 2  # Warpgroups that multiply.
GROUP_ROWS = 64  # The height of one `wgmma`.
SPAN = 64  # bf16 elements in the 128-byte swizzle. Every axis that TMA reads or writes is a multiple of it.
H100_MULTIPROCESSORS = 132

# (product [rows, columns], its first column, row vectors, column vectors) -> (row vectors, a bf16 tile or None)
Epilogue = Callable[[Array, Array, Any, Any], tuple[Any, Array | None]]


@dataclasses.dataclass(frozen=True)
class Tiling:
    columns: int = 256  # The widest `wgmma`: its accumulator takes 128 registers a thread.
    stages: int = 4  # 48 KiB each at that width.
    cluster: int = 2  # Blocks, one above the other, that share each load of the matrix.
    band: int = 8  # Tiles side by side before the next rows, so that the blocks running together share L2.

    @property
    def rows(self) -> int:
        return self.cluster * GROUPS * GROUP_ROWS


class Operands(NamedTuple):
    hidden: Any  # [N, D]
    matrix: Any  # [V, D] or [D, V]
    rows: Any  # A pytree of [N].
    columns: Any  # A pytree of [V], filled up to whole tiles.
    count: Any  # How many rows, from the first, are wanted. The results of blocks past them are left unwritten.


def multiply(
    epilogue: Epilogue, operands: Operands, vocab_axis: int, tiling: Tiling, *, approx_math: bool
) -> tuple[Any, Array | None]:
    """The epilogue's row vectors, `[tiles, N]`, and its tiles as one `[N, V]`. Columns past V are zeros to it.

    `approx_math` uses the hardware's own functions: its `exp` is as good as f32, but its `tanh` has 11 bits.
    """
    tokens, size = len(operands.hidden), operands.matrix.shape[vocab_axis]
    assert not tokens % tiling.rows and not any(n % SPAN for n in operands.matrix.shape)
    tiles = pl.cdiv(size, tiling.columns)
    vectors, emitted = _result_types(epilogue, operands, tiling)
    results = (
        jax.tree.map(lambda x: jax.ShapeDtypeStruct((tiles, tokens), x.dtype), vectors),
        emitted and jax.ShapeDtypeStruct((tokens, size), emitted.dtype),
    )
    inputs, input_tree = jax.tree.flatten(operands._replace(count=operands.count.astype(jnp.int32).reshape(1)))
    outputs, output_tree = jax.tree.flatten(results)

    def jlogp_head(*refs: Any) -> None:
        ins, outs = input_tree.unflatten(refs[: len(inputs)]), output_tree.unflatten(refs[len(inputs) :])
        _Kernel(epilogue, tiling, vocab_axis, ins, *outs).run()

    # A host that only compiles has no GPU to ask.
    blocks = getattr(jax.local_devices()[0], "core_count", H100_MULTIPROCESSORS)
    call = plgpu.kernel(
        jlogp_head,
        out_type=outputs,
        grid=(min(blocks // tiling.cluster, tiles * tokens // tiling.rows),),
        grid_names=("jlogp_clusters",),
        cluster=(tiling.cluster,),
        cluster_names=("jlogp_blocks",),
        num_threads=GROUPS + 1,
        thread_name="jlogp_groups",
        compiler_params=plgpu.CompilerParams(approx_math=approx_math),
    )
    return output_tree.unflatten(call(*inputs))


def _result_types(epilogue: Epilogue, operands: Operands, tiling: Tiling) -> tuple[Any, Any]:
    def vectors(tree: Any, length: int) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((length,), x.dtype), tree)

    product, first = jax.ShapeDtypeStruct((GROUP_ROWS, tiling.columns), jnp.float32), jnp.int32(0)
    rows, columns = vectors(operands.rows, GROUP_ROWS), vectors(operands.columns, tiling.columns)
    return jax.eval_shape(epilogue, product, first, rows, columns)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The kernel's body, over references to device memory."""

    epilogue: Epilogue
    tiling: Tiling
    vocab_axis: int
    operands: Operands
    vectors: Any
    emitted: Any

    def run(self) -> None:
        hidden, matrix, _, _, count = self.operands
        ring = self._pipeline(0, 0, None).get_allocations(hidden, matrix)
        staging = None
        if self.emitted is not None:
            staging = plgpu.SMEM((GROUPS, 2, GROUP_ROWS, SPAN), self.emitted.dtype, transforms=_swizzled())

        @functools.partial(pl.run_scoped, ring=ring, staging=staging, collective_axes="jlogp_groups")
        def _(ring: Any, staging: Any) -> None:
            height = pl.cdiv(count[0], jnp.int32(self.tiling.rows))
            width = pl.cdiv(matrix.shape[self.vocab_axis], self.tiling.columns)

            @pl.loop(lax.axis_index("jlogp_clusters"), height * width, step=lax.axis_size("jlogp_clusters"))
            def _(index: Array) -> None:
                row, column = plgpu.planar_snake(index, (height, width), 1, min(self.tiling.band, width))
                row = row * self.tiling.cluster + lax.axis_index("jlogp_blocks")
                compute = functools.partial(self._compute, row, column, staging)
                self._pipeline(row, column, compute)(hidden, matrix, allocations=ring)

            if staging is not None:
                plgpu.wait_smem_to_gmem(0)

    def _pipeline(self, row: Any, column: Any, compute: Any) -> Any:
        """Over the depth of one tile."""

        def step(_: Any, hidden: Any, matrix: Any, accumulator: Any) -> Any:
            mine = hidden.at[pl.ds(lax.axis_index("jlogp_groups") * GROUP_ROWS, GROUP_ROWS)]
            plgpu.wgmma(accumulator, mine, matrix if self.vocab_axis else matrix.transpose((1, 0)))
            plgpu.wgmma_wait(0)  # The stage is released next. The other warpgroup keeps the tensor cores busy.
            return accumulator

        order = 1 if self.vocab_axis else -1
        hidden = plgpu.BlockSpec((GROUPS * GROUP_ROWS, SPAN), lambda k: (row, k), transforms=_swizzled())
        matrix = plgpu.BlockSpec(
            (SPAN, self.tiling.columns)[::order],
            lambda k: (k, column)[::order],
            transforms=_swizzled(),
            collective_axes=("jlogp_blocks",) if self.tiling.cluster > 1 else (),
        )
        return plgpu.emit_pipeline_warp_specialized(
            step,
            grid=(self.operands.hidden.shape[1] // SPAN,),
            in_specs=[hidden, matrix],
            max_concurrent_steps=self.tiling.stages,
            num_compute_wgs=GROUPS,
            memory_registers=40,
            wg_axis="jlogp_groups",
            compute_context=compute,
        )

    def _compute(self, row: Array, column: Array, staging: Any, accumulate: Callable[[Any], Any]) -> None:
        """One warpgroup's part of one tile."""
        group, width = lax.axis_index("jlogp_groups"), self.tiling.columns
        my_rows, first = pl.ds((row * GROUPS + group) * GROUP_ROWS, GROUP_ROWS), column * width
        rows = _load(self.operands.rows, my_rows, 0)

        def product(accumulator: Any) -> Array:
            accumulate(accumulator)
            return accumulator[...]

        raw = pl.run_scoped(product, plgpu.ACC((GROUP_ROWS, width), jnp.float32))
        vectors, tile = self.epilogue(raw, first, rows, _load(self.operands.columns, pl.ds(first, width), 1))
        if tile is not None:
            for i in range(width // SPAN):
                slot = staging.at[group, i % 2]
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                slot[...] = tile[:, i * SPAN : (i + 1) * SPAN]
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(slot, self.emitted.at[my_rows, pl.ds(first + i * SPAN, SPAN)])
        for ref, x in zip(jax.tree.leaves(self.vectors), jax.tree.leaves(vectors), strict=True):
            ref[column, my_rows] = x


def _load(refs: Any, part: Any, axis: int) -> Any:
    """Vectors, laid out to broadcast along `axis` of an accumulator."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    return jax.tree.map(lambda ref: plgpu.load(ref.at[part], layout=layout, optimized=False), refs)


def _swizzled() -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, SPAN)), plgpu.SwizzleTransform(128)
