"""A Hopper matmul whose product stays in registers, where an epilogue turns each tile into what is kept.

One thread block stays on each multiprocessor and works through the tiles. In it, one warpgroup fills a ring of
shared-memory stages by TMA, and two others multiply 64 rows each with `wgmma`. The ring refills while they run the
epilogue. Unlike a library's matmul, this one reads its height and depth at run time, so ignored tokens cost nothing.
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


class Part(NamedTuple):
    """`GROUP_ROWS` by `SPAN` elements of the product. So few at a time need few registers beside the accumulator."""

    product: Any
    first_column: Array
    rows: Any  # The matching pieces of `Operands.rows` and `Operands.columns`.
    columns: Any
    flag: Any  # The tile's entry of `Operands.flags`.


# It is folded over a tile's parts: (the vectors so far or None, a part) -> (the vectors, a matrix to write or None).
Epilogue = Callable[[Any, Part], tuple[Any, Array | None]]


@dataclasses.dataclass(frozen=True)
class Tiling:
    columns: int = 256  # The widest `wgmma`: its accumulator takes 128 registers a thread.
    stages: int = 4  # 48 KiB each at that width.
    cluster: int = 2  # Blocks, one above the other, that share each load of `right`.
    band: int = 8  # Tiles side by side before the next rows, so that the blocks running together share L2.
    blocks: int | None = None  # By default, one for each multiprocessor.
    interpret: bool = False  # Run in Pallas' interpreter, with race detection, on any platform.

    @property
    def rows(self) -> int:
        return self.cluster * GROUPS * GROUP_ROWS

    @property
    def clusters(self) -> int:
        # A host that only compiles has no GPU to ask.
        return (self.blocks or getattr(jax.local_devices()[0], "core_count", H100_MULTIPROCESSORS)) // self.cluster


class Operands(NamedTuple):
    left: Any  # [M, K], or [K, M] if the layout says so.
    right: Any  # [N, K] or [K, N].
    height: Any  # How many rows of the product are wanted. Tiles past them are left unwritten.
    depth: Any  # How much of K to sum over, at least 1. It is rounded up to a multiple of `SPAN`.
    rows: Any = ()  # A pytree of [M].
    columns: Any = ()  # A pytree of [N], filled up to whole tiles.
    flags: Any = None  # [tiles along N, M / GROUP_ROWS] int32, for the epilogue to branch on.


class Layout(NamedTuple):
    left_axis: int  # The axis of `left` that gives the product's rows.
    right_axis: int  # The axis of `right` that gives the product's columns.
    splits: int = 1  # K is cut into this many equal runs, so that a small product still fills the GPU.


def multiply(epilogue: Epilogue, operands: Operands, layout: Layout, tiling: Tiling) -> tuple[Any, Array | None]:
    """The epilogue's vectors, each `[tiles along N, M]`, and its matrices put together as `[splits * M, N]`."""
    height, width = operands.left.shape[layout.left_axis], operands.right.shape[layout.right_axis]
    assert not any(n % SPAN for n in (*operands.left.shape, *operands.right.shape))
    assert not height % tiling.rows or (layout.splits == 1 and not jax.tree.leaves(operands.rows))
    tiles = pl.cdiv(width, tiling.columns)
    vectors, emitted = _result_types(epilogue, operands)
    results = (
        jax.tree.map(lambda x: jax.ShapeDtypeStruct((tiles, height), x.dtype), vectors),
        emitted and jax.ShapeDtypeStruct((layout.splits * height, width), emitted.dtype),
    )
    sizes = {name: jnp.full(1, getattr(operands, name), jnp.int32) for name in ("height", "depth")}
    inputs, input_tree = jax.tree.flatten(operands._replace(**sizes))
    outputs, output_tree = jax.tree.flatten(results)

    def jlogp_head(*refs: Any, scratch: _Scratch) -> None:
        ins = jax.tree.unflatten(input_tree, refs[: len(inputs)])
        outs = jax.tree.unflatten(output_tree, refs[len(inputs) :])
        _Kernel(epilogue, tiling, layout, ins, outs[0], outs[1], scratch).run()

    call = plgpu.kernel(
        jlogp_head,
        out_type=outputs,
        scratch_types={"scratch": _scratch(tiling, layout, emitted is not None and emitted.dtype == jnp.bfloat16)},
        grid=(min(tiling.clusters, layout.splits * tiles * pl.cdiv(height, tiling.rows)),),
        grid_names=(_CLUSTERS,),
        cluster=(tiling.cluster,),
        cluster_names=(_BLOCKS,),
        num_threads=GROUPS + 1,
        thread_name=_GROUPS,
        compiler_params=plgpu.CompilerParams(approx_math=True),  # The hardware's `exp` is as good as f32.
        interpret=plgpu.InterpretGPUParams(detect_races=True) if tiling.interpret else None,  # type: ignore[attr-defined]
    )
    return jax.tree.unflatten(output_tree, _from_the_host(call, outputs, inputs) if tiling.interpret else call(*inputs))


def exact_tanh(x: Array) -> Array:
    """For a part of the product. The hardware's own `tanh`, which the kernel would otherwise get, has 11 bits."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, plgpu.Layout.WGMMA)
    return plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)(lambda _, x: x.tanh(approx=False))(x)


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
    return jax.eval_shape(epilogue, None, Part(product, first, rows, columns, True))


class _Scratch(NamedTuple):
    left: Any  # The ring's stages.
    right: Any
    loaded: Any  # A barrier for each stage.
    free: Any
    staging: Any  # Two slots for each warpgroup's bf16 parts, on their way out.


def _scratch(tiling: Tiling, layout: Layout, emits_bf16: bool) -> _Scratch:
    def buffers(*shape: int) -> Any:
        swizzled = plgpu.TilingTransform((8, SPAN)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
        return plgpu.SMEM(shape, jnp.bfloat16, transforms=swizzled)

    # A load of `right` lands in every block of the cluster, so all of them must be done with its stage.
    barrier = (
        functools.partial(plgpu.ClusterBarrier, collective_axes=(_BLOCKS,)) if tiling.cluster > 1 else plgpu.Barrier
    )
    return _Scratch(
        buffers(tiling.stages, *_oriented(SPAN, GROUPS * GROUP_ROWS, layout.left_axis)),
        buffers(tiling.stages, *_oriented(SPAN, tiling.columns, layout.right_axis)),
        plgpu.Barrier(num_arrivals=2, num_barriers=tiling.stages),
        barrier(num_arrivals=GROUPS, num_barriers=tiling.stages),
        buffers(GROUPS, 2, GROUP_ROWS, SPAN) if emits_bf16 else None,
    )


def _oriented(depth: Any, own: Any, own_axis: int) -> tuple[Any, Any]:
    return (depth, own) if own_axis else (own, depth)


class _Tile(NamedTuple):
    row: Array  # In blocks of `GROUPS * GROUP_ROWS`.
    column: Array
    split: Array
    start: Array  # Its steps are `start` to `start + steps` of the depth.
    steps: Array
    before: Array  # How many steps this thread block has taken for earlier tiles.


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The kernel's body, over references. A step multiplies one `SPAN` of a tile's depth, and uses one stage."""

    epilogue: Epilogue
    tiling: Tiling
    layout: Layout
    operands: Operands
    vectors: Any
    emitted: Any
    scratch: _Scratch

    def run(self) -> None:
        lax.cond(lax.axis_index(_GROUPS) < GROUPS, self._compute, self._feed)

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, jnp.int32(self.tiling.stages))

    def _each_tile(self, visit: Callable[[_Tile], None]) -> Array:
        """Visit this thread block's tiles, and return the number of their steps."""
        height = pl.cdiv(self.operands.height[0], jnp.int32(self.tiling.rows))
        width = pl.cdiv(self.operands.right.shape[self.layout.right_axis], self.tiling.columns)
        depth, splits = pl.cdiv(self.operands.depth[0], jnp.int32(SPAN)), jnp.int32(self.layout.splits)
        cluster, clusters = lax.axis_index(_CLUSTERS), jnp.int32(lax.axis_size(_CLUSTERS))

        def tile(i: Array, before: Array) -> Array:
            number = cluster + i * clusters
            split, place = lax.div(number, height * width), lax.rem(number, height * width)
            row, column = plgpu.planar_snake(place, (height, width), 1, min(self.tiling.band, width))
            start, stop = lax.div(split * depth, splits), lax.div((split + 1) * depth, splits)
            visit(
                _Tile(row * self.tiling.cluster + lax.axis_index(_BLOCKS), column, split, start, stop - start, before)
            )
            return before + stop - start

        mine = lax.div(splits * height * width - cluster + clusters - 1, clusters)
        return lax.fori_loop(jnp.int32(0), mine, tile, jnp.int32(0))

    def _feed(self) -> None:
        # A multiprocessor has 512 registers for one thread of each warpgroup: 40 here, and 232 for each of the others.
        plgpu.set_max_registers(40, action="decrease")
        ring, shared_by = self.scratch, _BLOCKS if self.tiling.cluster > 1 else None

        def load_tile(tile: _Tile) -> None:
            rows = pl.ds(tile.row * (GROUPS * GROUP_ROWS), GROUPS * GROUP_ROWS)
            columns = pl.ds(tile.column * self.tiling.columns, self.tiling.columns)

            @pl.loop(0, tile.steps)
            def _(k: Array) -> None:
                stage, depth = self._stage(tile.before + k), pl.ds((tile.start + k) * SPAN, SPAN)
                pl.when(tile.before + k >= self.tiling.stages)(lambda: plgpu.barrier_wait(ring.free.at[stage]))
                left = self.operands.left.at[_oriented(depth, rows, self.layout.left_axis)]
                right = self.operands.right.at[_oriented(depth, columns, self.layout.right_axis)]
                plgpu.copy_gmem_to_smem(left, ring.left.at[stage], ring.loaded.at[stage])
                plgpu.copy_gmem_to_smem(right, ring.right.at[stage], ring.loaded.at[stage], collective_axes=shared_by)

        steps = self._each_tile(load_tile)
        # A block must outlive the last arrivals at its barriers, some of which come from another block.
        last = pl.loop(jnp.maximum(steps - self.tiling.stages, 0), steps)
        last(lambda step: plgpu.barrier_wait(ring.free.at[self._stage(step)]))

    def _compute(self) -> None:
        plgpu.set_max_registers(232, action="increase")
        self._each_tile(self._compute_tile)
        if self.scratch.staging is not None:
            plgpu.wait_smem_to_gmem(0)

    def _product(self, tile: _Tile, accumulator: Any) -> Array:
        ring, left_axis, right_axis = self.scratch, self.layout.left_axis, self.layout.right_axis
        my_rows = _oriented(slice(None), pl.ds(lax.axis_index(_GROUPS) * GROUP_ROWS, GROUP_ROWS), left_axis)

        def release(k: Array) -> None:
            plgpu.barrier_arrive(ring.free.at[self._stage(tile.before + k)])

        @pl.loop(0, tile.steps)
        def _(k: Array) -> None:
            stage = self._stage(tile.before + k)
            left, right = ring.left.at[stage, *my_rows], ring.right.at[stage]
            plgpu.barrier_wait(ring.loaded.at[stage])
            plgpu.wgmma(
                accumulator,
                left.transpose((1, 0)) if left_axis else left,
                right if right_axis else right.transpose((1, 0)),
            )
            plgpu.wgmma_wait(1)  # This step stays in flight, and the one before it has read its stage.
            pl.when(k > 0)(lambda: release(k - 1))

        product = accumulator[...]
        release(tile.steps - 1)
        return product

    def _compute_tile(self, tile: _Tile) -> None:
        group, width = tile.row * GROUPS + lax.axis_index(_GROUPS), self.tiling.columns
        my_rows, vectors = pl.ds(group * GROUP_ROWS, GROUP_ROWS), None
        rows = _load(self.operands.rows, my_rows, 0)
        flag = None if self.operands.flags is None else self.operands.flags[tile.column, group] != 0
        product = pl.run_scoped(functools.partial(self._product, tile), plgpu.ACC((GROUP_ROWS, width), jnp.float32))
        for i, start in enumerate(range(0, width, SPAN)):
            first = tile.column * width + start
            columns = _load(self.operands.columns, pl.ds(first, SPAN), 1)
            vectors, part = self.epilogue(vectors, Part(product[:, start : start + SPAN], first, rows, columns, flag))
            if part is not None:
                self._write(part, tile.split, group * GROUP_ROWS, first, i % 2)
        for ref, x in zip(jax.tree.leaves(self.vectors), jax.tree.leaves(vectors), strict=True):
            ref[tile.column, my_rows] = x

    def _write(self, part: Array, split: Array, row: Array, column: Array, slot: int) -> None:
        height, width = self.emitted.shape[0] // self.layout.splits, self.emitted.shape[1]
        place = pl.ds(split * height + row, GROUP_ROWS), pl.ds(column, SPAN)
        if self.scratch.staging is None:  # Shared memory has no room for f32 parts, so they go straight out.

            @pl.when((row < height) & (column < width))
            def _store() -> None:
                self.emitted[place] = part

            return
        staged = self.scratch.staging.at[lax.axis_index(_GROUPS), slot]
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        staged[...] = part
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, self.emitted.at[place])  # TMA drops what lies outside the array.


def _load(refs: Any, part: Any, axis: int) -> Any:
    """Vectors, laid out to broadcast along `axis` of an accumulator."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    return jax.tree.map(lambda ref: plgpu.load(ref.at[part], layout=layout, optimized=False), refs)  # type: ignore[call-arg]
