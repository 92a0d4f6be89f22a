"""A tile: how one launch divides a matrix product among its programs."""

from __future__ import annotations

import re
from dataclasses import MISSING, dataclass, fields
from typing import Any

from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.gpus import Gpu


class ImpossibleTile(OptFuseError, ValueError):
    """A tile that no kernel can have, or that does not suit its problem or its GPU."""


@dataclass(frozen=True, order=True)
class Tile:
    """Block sizes and compile options. A group with no dot has `block_k = 1` unless it reduces."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    group_m: int = 8
    """How many rows of tiles run side by side, so that they share the right operand in L2."""
    split_k: int = 1
    """How many partial sums a first launch makes, for a second to add in order."""
    waves_per_eu: int = 0
    """AMD: the occupancy to which registers are limited, or 0 for no limit."""
    matrix_instr_nonkdim: int = 0
    """AMD: the rows and columns of the matrix instruction, or 0 for Triton's choice."""
    kpack: int = 1
    """AMD: how many matrix instructions one read of shared memory feeds."""
    descriptor_loads: bool = False
    warp_specialize: bool = False

    def __post_init__(self) -> None:
        for name, valid in _VALID.items():
            value = getattr(self, name)
            if not hasattr(value, "__index__") or value not in valid:
                raise ImpossibleTile(
                    f"{name} = {value!r} is impossible; it must be {_spell(valid)}"
                )
            object.__setattr__(self, name, type(valid[0])(value))

    def compile_options(self, gpu: Gpu) -> dict[str, int]:
        """Triton's options for this tile: warps, stages, and those of the rest that are set."""
        changed = self.as_dict()
        names = ("num_warps", "num_stages", *gpu.arch.tile_options)
        return {name: changed[name] for name in names if name in changed}

    def as_dict(self) -> dict[str, Any]:
        """The fields that differ from their defaults. `Tile.from_dict` is the inverse."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @staticmethod
    def from_dict(values: dict[str, Any]) -> Tile:
        required = [field.name for field in fields(Tile) if field.default is MISSING]
        if not set(required) <= set(values) <= set(_VALID):
            optional = [name for name in _VALID if name not in required]
            raise ImpossibleTile(
                f"a tile has {', '.join(required)}, and may have {', '.join(optional)}; "
                f"this one has {', '.join(values) or 'nothing'}"
            )
        return Tile(**values)

    @staticmethod
    def parse(text: str) -> Tile:
        """Read a tile such as `64x64x128:split_k=2`, by default with 4 warps and 3 stages."""
        blocks, *settings = text.split(":")
        sizes = re.fullmatch(r"(\d+)x(\d+)x(\d+)", blocks)
        if not sizes or not all(re.fullmatch(r"\w+=\d+", each) for each in settings):
            raise ImpossibleTile(
                f"cannot read the tile {text!r}; write it as 64x64x128:num_warps=8"
            )
        values = dict(zip(_VALID, map(int, [*sizes.groups(), 4, 3]), strict=False))
        pairs = (each.split("=") for each in settings)
        return Tile.from_dict(values | {name: int(value) for name, value in pairs})

    def __str__(self) -> str:
        rest = "".join(f", {name}={value}" for name, value in list(self.as_dict().items())[5:])
        warps, stages = (
            f"{count} {noun}{'s' * (count != 1)}"
            for count, noun in ((self.num_warps, "warp"), (self.num_stages, "stage"))
        )
        return f"{self.block_m}x{self.block_n}x{self.block_k}, {warps}, {stages}{rest}"


_BLOCKS = tuple(2**power for power in range(21))
_VALID: dict[str, tuple[int, ...] | range] = {
    "block_m": _BLOCKS,
    "block_n": _BLOCKS,
    "block_k": _BLOCKS,
    "num_warps": _BLOCKS[:6],
    "num_stages": range(33),
    "group_m": range(1, 1025),
    "split_k": range(1, 1025),
    "waves_per_eu": range(17),
    "matrix_instr_nonkdim": (0, 16, 32),
    "kpack": (1, 2),
    "descriptor_loads": (False, True),
    "warp_specialize": (False, True),
}


def _spell(valid: tuple[int, ...] | range) -> str:
    if isinstance(valid, range):
        return f"from {valid[0]} to {valid[-1]}"
    if len(valid) > 8:
        return f"a power of two from {valid[0]} to {valid[-1]}"
    return "one of " + ", ".join(map(str, valid))
