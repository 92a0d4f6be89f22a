"""The tiles for which Triton lowers a dot to one and the same matrix instruction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Tile

_FEWEST_COLUMNS = 16
_AMD_KNOBS = {"matrix_instr_nonkdim": 16, "kpack": 1}
"""These choose the instruction, and which products each one adds."""


@dataclass(frozen=True)
class FixedInstruction:
    fewest_rows: int
    fewest_warps: int
    knobs: Mapping[str, int]

    @staticmethod
    def of(gpu: Gpu) -> FixedInstruction:
        """A smaller tile would get `mma` in place of `wgmma`, or no matrix instruction."""
        arch = gpu.arch
        knobs = {name: value for name, value in _AMD_KNOBS.items() if name in arch.tile_options}
        return FixedInstruction(arch.matrix_shapes[16][0], arch.matrix_warps, knobs)

    def suits(self, tile: Tile) -> bool:
        """Warp specialization cuts a tile up, and a plugin may lower a dot in any way."""
        return (
            tile.block_m >= self.fewest_rows
            and tile.block_n >= _FEWEST_COLUMNS
            and self.fewest_warps <= tile.num_warps <= 8
            and all(getattr(tile, name) == value for name, value in self.knobs.items())
            and not (tile.warp_specialize or tile.extra)
        )

    def __str__(self) -> str:
        knobs = "".join(f"{name} = {value}, " for name, value in self.knobs.items())
        return (
            f"{knobs}at least {self.fewest_rows} rows and {_FEWEST_COLUMNS} columns, "
            f"{self.fewest_warps} to 8 warps, and neither warp_specialize nor a plugin's knob"
        )
