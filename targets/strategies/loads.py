"""The ways to load: through a pointer for each lane, or through a tensor descriptor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr import Load
from opt_fuse.targets.cost.problems import VECTOR_BYTES, Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Loader, Loads, Shape
from opt_fuse.targets.tiles import Array, Tile, Tiles


class PointerLoads(Loads):
    def load(self, loader: Loader[Shape], node: Load, shape: Shape) -> ir.Value:
        return loader.through_pointers(node, shape)


class DescriptorLoads(Loads):
    through_descriptors = True

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.descriptor_loads

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.arch.descriptors

    def variations(self, tile: Tile, problem: Matmul, gpu: Gpu) -> Iterator[Tile]:
        # Descriptors need aligned rows, and blocks of at most 256 a side.
        aligned = problem.lhs.vector_bytes == problem.rhs.vector_bytes == VECTOR_BYTES
        if aligned and tile.block_m >= 16 and tile.block_k <= 256 and tile.split_k == 1:
            if not tile.descriptor_loads:
                yield replace(tile, descriptor_loads=True)
            # Triton specializes a kernel with one loop, and adds warps to the four that it gets.
            loops = problem.lhs.sweeps + problem.rhs.sweeps + problem.column_sweeps
            if tile.block_m >= 128 and tile.num_stages > 1 and not loops:
                plain = tile.with_knobs(persistent=0, descriptor_stores=False)
                yield replace(plain, num_warps=4, descriptor_loads=True, warp_specialize=True)

    def load(self, loader: Loader[Shape], node: Load, shape: Shape) -> ir.Value:
        loaded = loader.through_descriptor(node, shape)
        return loader.through_pointers(node, shape) if loaded is None else loaded
