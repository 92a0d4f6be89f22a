"""The ways to store a tile of a product: through pointers, or through a tensor descriptor."""

from __future__ import annotations

from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Knob, Stores
from opt_fuse.targets.tiles import Array, Tile, Tiles


class PointerStores(Stores):
    pass


class DescriptorStores(Stores):
    """The copy engine drains a tile from shared memory while the program goes on."""

    descriptor_stores = Knob(False)
    through_descriptors = True

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.descriptor_stores

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.arch.descriptors
