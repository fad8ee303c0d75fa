"""A Hopper matmul whose product never leaves the registers: an epilogue turns each tile into what is kept.

One block stays on each multiprocessor and works through the tiles. In it, one warpgroup feeds a ring of shared-memory
stages by TMA, and two multiply 64 rows each with `wgmma`. The ring refills while they run the epilogue.
"""

import dataclasses
import functools
import threading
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
_CLUSTERS, _BLOCKS, _GROUPS = "jlogp_clusters", "jlogp_blocks", "jlogp_groups"

# Folded over a tile, `SPAN` columns at a time so that it needs few registers beside the accumulator:
# (the last part's results or None, product, its first column, row vectors, column vectors) -> (results, bf16 or None)
Epilogue = Callable[[Any, Array, Array, Any, Any], tuple[Any, Array | None]]


@dataclasses.dataclass(frozen=True)
class Tiling:
    columns: int = 256  # The widest `wgmma`: its accumulator takes 128 registers a thread.
    stages: int = 4  # 48 KiB each at that width.
    cluster: int = 2  # Blocks, one above the other, that share each load of the matrix.
    band: int = 8  # Tiles side by side before the next rows, so that the blocks running together share L2.
    blocks: int | None = None  # By default, one for each multiprocessor.
    interpret: bool = False  # Run in Pallas' interpreter, with race detection, on any platform.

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
    """The epilogue's results, each `[tiles, N]`, and its bf16 parts as one `[N, V]`.

    `approx_math` uses the hardware's own functions: its `exp` is as good as f32, but its `tanh` has 11 bits.
    """
    tokens, size = len(operands.hidden), operands.matrix.shape[vocab_axis]
    assert (
        not tokens % tiling.rows
        and not tiling.columns % (2 * SPAN)
        and not any(n % SPAN for n in operands.matrix.shape)
    )
    tiles = pl.cdiv(size, tiling.columns)
    vectors, emitted = _result_types(epilogue, operands)
    results = (
        jax.tree.map(lambda x: jax.ShapeDtypeStruct((tiles, tokens), x.dtype), vectors),
        emitted and jax.ShapeDtypeStruct((tokens, size), emitted.dtype),
    )
    count = operands.count.astype(jnp.int32).reshape(1)
    inputs, input_tree = jax.tree.flatten(operands._replace(count=count))
    outputs, output_tree = jax.tree.flatten(results)

    def jlogp_head(*refs: Any, scratch: _Scratch) -> None:
        ins = jax.tree.unflatten(input_tree, refs[: len(inputs)])
        outs = jax.tree.unflatten(output_tree, refs[len(inputs) :])
        _Kernel(epilogue, tiling, vocab_axis, ins, outs[0], outs[1], scratch).run()

    # A host that only compiles has no GPU to ask.
    blocks = tiling.blocks or getattr(jax.local_devices()[0], "core_count", H100_MULTIPROCESSORS)
    call = plgpu.kernel(
        jlogp_head,
        out_type=outputs,
        scratch_types={"scratch": _scratch(tiling, vocab_axis, emitted is not None)},
        grid=(min(blocks // tiling.cluster, tiles * tokens // tiling.rows),),
        grid_names=(_CLUSTERS,),
        cluster=(tiling.cluster,),
        cluster_names=(_BLOCKS,),
        num_threads=GROUPS + 1,
        thread_name=_GROUPS,
        compiler_params=plgpu.CompilerParams(approx_math=approx_math),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if tiling.interpret else None,  # type: ignore[attr-defined]
    )
    return jax.tree.unflatten(output_tree, _from_the_host(call, outputs, inputs) if tiling.interpret else call(*inputs))


_INTERPRETER = threading.Lock()


def _from_the_host(call: Callable[..., Any], outputs: list, inputs: list) -> Any:
    """The interpreter has effects, which a sweep may not have, and it runs one kernel at a time."""
    jitted = jax.jit(call)

    def run(*arrays: Array) -> Any:
        with _INTERPRETER:
            return jax.device_get(jitted(*arrays))

    return jax.pure_callback(run, outputs, *inputs)


def _result_types(epilogue: Epilogue, operands: Operands) -> tuple[Any, Any]:
    def vectors(tree: Any, length: int) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((length,), x.dtype), tree)

    product, first = jax.ShapeDtypeStruct((GROUP_ROWS, SPAN), jnp.float32), jnp.int32(0)
    rows, columns = vectors(operands.rows, GROUP_ROWS), vectors(operands.columns, SPAN)
    return jax.eval_shape(epilogue, None, product, first, rows, columns)


class _Scratch(NamedTuple):
    hidden: Any  # The ring's stages.
    matrix: Any
    loaded: Any  # A barrier for each stage.
    free: Any
    staging: Any  # Two slots for each warpgroup's bf16 parts, on their way out.


def _scratch(tiling: Tiling, vocab_axis: int, emits: bool) -> _Scratch:
    def buffers(*shape: int) -> Any:
        swizzled = plgpu.TilingTransform((8, SPAN)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
        return plgpu.SMEM(shape, jnp.bfloat16, transforms=swizzled)

    # A load of the matrix lands in every block of the cluster, so all of them must be done with its stage.
    barrier = (
        functools.partial(plgpu.ClusterBarrier, collective_axes=(_BLOCKS,)) if tiling.cluster > 1 else plgpu.Barrier
    )
    return _Scratch(
        buffers(tiling.stages, GROUPS * GROUP_ROWS, SPAN),
        buffers(tiling.stages, *_oriented(SPAN, tiling.columns, vocab_axis)),
        plgpu.Barrier(num_arrivals=2, num_barriers=tiling.stages),
        barrier(num_arrivals=GROUPS, num_barriers=tiling.stages),
        buffers(GROUPS, 2, GROUP_ROWS, SPAN) if emits else None,
    )


def _oriented(depth: Any, columns: Any, vocab_axis: int) -> tuple[Any, Any]:
    return (depth, columns) if vocab_axis else (columns, depth)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The kernel's body, over references. A step is one `SPAN` of a tile's depth; they are counted across tiles."""

    epilogue: Epilogue
    tiling: Tiling
    vocab_axis: int
    operands: Operands
    vectors: Any
    emitted: Any
    scratch: _Scratch

    def run(self) -> None:
        lax.cond(lax.axis_index(_GROUPS) < GROUPS, self._compute, self._feed)

    @property
    def _depth(self) -> int:
        return self.operands.hidden.shape[1] // SPAN

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, jnp.int32(self.tiling.stages))

    def _each_tile(self, visit: Callable[[Array, Array, Array], None]) -> Array:
        """`visit(row, column, first step)` for this block's tiles. Returns the number of steps."""
        height = pl.cdiv(self.operands.count[0], jnp.int32(self.tiling.rows))
        width = pl.cdiv(self.operands.matrix.shape[self.vocab_axis], self.tiling.columns)
        cluster, clusters = lax.axis_index(_CLUSTERS), jnp.int32(lax.axis_size(_CLUSTERS))
        mine = lax.div(height * width - cluster + clusters - 1, clusters)

        @pl.loop(0, mine)
        def _(i: Array) -> None:
            row, column = plgpu.planar_snake(cluster + i * clusters, (height, width), 1, min(self.tiling.band, width))
            visit(row * self.tiling.cluster + lax.axis_index(_BLOCKS), column, i * self._depth)

        return mine * self._depth

    def _feed(self) -> None:
        # A multiprocessor has 512 registers for one thread of each warpgroup: 24 here, and 240 for each of the others.
        plgpu.set_max_registers(24, action="decrease")
        ring, shared_by = self.scratch, _BLOCKS if self.tiling.cluster > 1 else None

        def load_tile(row: Array, column: Array, first_step: Array) -> None:
            rows = pl.ds(row * (GROUPS * GROUP_ROWS), GROUPS * GROUP_ROWS)
            columns = pl.ds(column * self.tiling.columns, self.tiling.columns)

            @pl.loop(0, self._depth)
            def _(k: Array) -> None:
                stage, depth = self._stage(first_step + k), pl.ds(k * SPAN, SPAN)
                pl.when(first_step + k >= self.tiling.stages)(lambda: plgpu.barrier_wait(ring.free.at[stage]))
                hidden = self.operands.hidden.at[rows, depth]
                matrix = self.operands.matrix.at[_oriented(depth, columns, self.vocab_axis)]
                plgpu.copy_gmem_to_smem(hidden, ring.hidden.at[stage], ring.loaded.at[stage])
                plgpu.copy_gmem_to_smem(matrix, ring.matrix.at[stage], ring.loaded.at[stage], collective_axes=shared_by)

        steps = self._each_tile(load_tile)
        # A block must outlive the last arrivals at its barriers, some of which come from another block.
        last = pl.loop(jnp.maximum(steps - self.tiling.stages, 0), steps)
        last(lambda step: plgpu.barrier_wait(ring.free.at[self._stage(step)]))

    def _compute(self) -> None:
        plgpu.set_max_registers(240, action="increase")
        self._each_tile(self._compute_tile)
        if self.emitted is not None:
            plgpu.wait_smem_to_gmem(0)

    def _product(self, first_step: Array, accumulator: Any) -> Array:
        ring = self.scratch

        @pl.loop(0, self._depth)
        def _(k: Array) -> None:
            stage = self._stage(first_step + k)
            hidden = ring.hidden.at[stage, pl.ds(lax.axis_index(_GROUPS) * GROUP_ROWS, GROUP_ROWS)]
            matrix = ring.matrix.at[stage]
            plgpu.barrier_wait(ring.loaded.at[stage])
            plgpu.wgmma(accumulator, hidden, matrix if self.vocab_axis else matrix.transpose((1, 0)))
            plgpu.wgmma_wait(0)  # Meanwhile the other warpgroup keeps the tensor cores busy.
            plgpu.barrier_arrive(ring.free.at[stage])

        return accumulator[...]

    def _compute_tile(self, row: Array, column: Array, first_step: Array) -> None:
        group, width = lax.axis_index(_GROUPS), self.tiling.columns
        my_rows, vectors = pl.ds((row * GROUPS + group) * GROUP_ROWS, GROUP_ROWS), None
        rows = _load(self.operands.rows, my_rows, 0)
        tile = pl.run_scoped(functools.partial(self._product, first_step), plgpu.ACC((GROUP_ROWS, width), jnp.float32))
        for i, start in enumerate(range(0, width, SPAN)):
            first = column * width + start
            columns = _load(self.operands.columns, pl.ds(first, SPAN), 1)
            vectors, part = self.epilogue(vectors, tile[:, start : start + SPAN], first, rows, columns)
            if part is not None:
                slot = self.scratch.staging.at[group, i % 2]
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                slot[...] = part
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(slot, self.emitted.at[my_rows, pl.ds(first, SPAN)])
        for ref, x in zip(jax.tree.leaves(self.vectors), jax.tree.leaves(vectors), strict=True):
            ref[column, my_rows] = x


def _load(refs: Any, part: Any, axis: int) -> Any:
    """Vectors, laid out to broadcast along `axis` of an accumulator."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    return jax.tree.map(lambda ref: plgpu.load(ref.at[part], layout=layout, optimized=False), refs)  # type: ignore[call-arg]
