"""A tile: how one launch divides a matrix product among its programs."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields
from operator import attrgetter
from typing import Any

import numpy as np

from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Knob, Strategy, strategies

Array = Any
"""A NumPy array with an entry for each tile, or a number that holds for all of them."""

_BLOCKS = tuple(2**power for power in range(21))


class ImpossibleTile(OptFuseError, ValueError):
    """A tile that no kernel can have, or that does not suit its problem or its GPU."""


def _knob(default: Any, valid: Sequence[int] = (False, True)) -> Any:
    return field(default=default, metadata={"knob": Knob(default, valid)})


@dataclass(frozen=True, order=True)
class Tile:
    """Block sizes and compile options. A group with no dot has `block_k = 1` unless it reduces."""

    block_m: int = _knob(MISSING, _BLOCKS)
    block_n: int = _knob(MISSING, _BLOCKS)
    block_k: int = _knob(MISSING, _BLOCKS)
    num_warps: int = _knob(MISSING, _BLOCKS[:6])
    num_stages: int = _knob(MISSING, range(33))
    group_m: int = _knob(8, range(1, 1025))
    """How many rows of tiles run side by side, so that they share the right operand in L2."""
    split_k: int = _knob(1, range(1, 1025))
    """How many programs share a sum over K. Their partial sums are added in order."""
    waves_per_eu: int = _knob(0, range(17))
    """AMD: the occupancy to which registers are limited, or 0 for no limit."""
    matrix_instr_nonkdim: int = _knob(0, (0, 16, 32))
    """AMD: the rows and columns of the matrix instruction, or 0 for Triton's choice."""
    kpack: int = _knob(1, (1, 2))
    """AMD: how many matrix instructions one read of shared memory feeds."""
    descriptor_loads: bool = _knob(False)
    warp_specialize: bool = _knob(False)
    extra: tuple[tuple[str, int], ...] = ()
    """The knobs that strategies declare, where they are set. They read as attributes too."""

    def __post_init__(self) -> None:
        for name, knob in _FIELDS.items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), knob))
        known = _declared_knobs() if self.extra else {}
        if unknown := [name for name, _ in self.extra if name not in known]:
            raise ImpossibleTile(f"no strategy has the knob {unknown[0]}")
        values = {name: _checked(name, value, known[name]) for name, value in self.extra}
        extra = sorted(pair for pair in values.items() if pair[1] != known[pair[0]].default)
        object.__setattr__(self, "extra", tuple(extra))

    def __getattr__(self, name: str) -> Any:
        return dict(self.extra).get(name, _default(name))

    def compile_options(self, gpu: Gpu) -> dict[str, int]:
        """Triton's options for this tile: warps, stages, and those of the rest that are set."""
        changed = self.as_dict()
        names = ("num_warps", "num_stages", *gpu.arch.tile_options)
        return {name: changed[name] for name in names if name in changed}

    def as_dict(self) -> dict[str, Any]:
        """The knobs that differ from their defaults. `Tile.from_dict` is the inverse."""
        values = zip(_FIELDS, _VALUES(self), strict=True)
        changed = {name: value for name, value in values if value != _FIELDS[name].default}
        return changed | dict(self.extra)

    def with_knobs(self, **knobs: int) -> Tile:
        """As `dataclasses.replace`, but also for the knobs that strategies declare."""
        return Tile.from_dict(self.as_dict() | knobs)

    @staticmethod
    def from_dict(values: dict[str, Any]) -> Tile:
        values = dict(values)
        values |= dict(values.pop("extra", ()))  # As `dataclasses.asdict` gives them.
        known = _FIELDS | _declared_knobs()
        if not set(_REQUIRED) <= set(values) <= set(known):
            optional = [name for name in known if name not in _REQUIRED]
            raise ImpossibleTile(
                f"a tile has {', '.join(_REQUIRED)}, and may have {', '.join(optional)}; "
                f"this one has {', '.join(values) or 'nothing'}"
            )
        return _tile(tuple(values), tuple(values.values()))

    @staticmethod
    def parse(text: str) -> Tile:
        """Read a tile such as `64x64x128:split_k=2`, by default with 4 warps and 3 stages.

        It also reads a tile as remarks print it.
        """
        spelled = re.sub(r"(\d+) (warp|stage)s?\b", r"num_\2s=\1", text).replace("=True", "=1")
        blocks, *settings = re.split(":|, ", spelled)
        sizes = re.fullmatch(r"(\d+)x(\d+)x(\d+)", blocks)
        if not sizes or not all(re.fullmatch(r"\w+=\d+", each) for each in settings):
            raise ImpossibleTile(
                f"cannot read the tile {text!r}; write it as 64x64x128:num_warps=8"
            )
        values = dict(zip(_FIELDS, map(int, [*sizes.groups(), 4, 3]), strict=False))
        pairs = (each.split("=") for each in settings)
        return Tile.from_dict(values | {name: int(value) for name, value in pairs})

    def __str__(self) -> str:
        rest = "".join(f", {name}={value}" for name, value in list(self.as_dict().items())[5:])
        warps, stages = (
            f"{count} {noun}{'s' * (count != 1)}"
            for count, noun in ((self.num_warps, "warp"), (self.num_stages, "stage"))
        )
        return f"{self.block_m}x{self.block_n}x{self.block_k}, {warps}, {stages}{rest}"


_FIELDS: dict[str, Knob] = {f.name: f.metadata["knob"] for f in fields(Tile) if f.metadata}
_REQUIRED = [name for name, knob in _FIELDS.items() if knob.default is MISSING]
_VALUES = attrgetter(*_FIELDS)


class Tiles:
    """Many tiles: an array for each knob that is given. Any other knob reads as its default."""

    def __init__(self, **columns: Array) -> None:
        vars(self).update(columns)

    def __getattr__(self, name: str) -> Array:
        return _default(name)

    @staticmethod
    def of(tiles: Sequence[Tile]) -> Tiles:
        rows = np.array([_VALUES(tile) for tile in tiles], dtype=np.float64)
        columns = dict(zip(_FIELDS, rows.reshape(len(tiles), len(_FIELDS)).T, strict=True))
        for name in {name for tile in tiles for name, _ in tile.extra}:
            columns[name] = np.array([getattr(tile, name) for tile in tiles], dtype=np.float64)
        return Tiles(**columns)

    @staticmethod
    def product(**choices: Sequence[int]) -> Tiles:
        """Every combination of these values."""
        grids = (np.ravel(each) for each in np.meshgrid(*choices.values(), indexing="ij"))
        return Tiles(**{n: grid.astype(np.float64) for n, grid in zip(choices, grids, strict=True)})

    def where(self, selection: Array) -> Tiles:
        """Those that a mask or a list of positions selects."""
        return Tiles(**{name: column[selection] for name, column in vars(self).items()})

    def also(self, selection: Array, **knobs: int) -> Tiles:
        """These tiles, and then again those that a mask selects, with some knobs changed."""
        again = self.where(selection)
        changed = {name: np.full_like(again.block_m, value) for name, value in knobs.items()}
        return self + Tiles(**vars(again) | changed)

    def __add__(self, other: Tiles) -> Tiles:
        def column(name: str) -> Array:
            parts = [np.broadcast_to(getattr(t, name), t.block_m.shape) for t in (self, other)]
            return np.concatenate(parts, dtype=np.float64)

        return Tiles(**{name: column(name) for name in vars(self) | vars(other)})

    def __iter__(self) -> Iterator[Tile]:
        rows = zip(*(column.astype(int).tolist() for column in vars(self).values()), strict=True)
        return map(functools.partial(_cached_tile, tuple(vars(self))), rows)


def _tile(names: tuple[str, ...], values: tuple[int, ...]) -> Tile:
    knobs: dict[str, Any] = dict(zip(names, values, strict=True))
    extra = tuple((name, knobs.pop(name)) for name in names if name not in _FIELDS)
    return Tile(**knobs, extra=extra)


_cached_tile = functools.lru_cache(maxsize=8192)(_tile)


def _declared_knobs() -> dict[str, Knob]:
    return _knobs_of(strategies())


@functools.lru_cache(maxsize=1)
def _knobs_of(known: tuple[Strategy, ...]) -> dict[str, Knob]:
    members = (pair for each in known for pair in vars(type(each)).items())
    return {name: member for name, member in members if isinstance(member, Knob)}


def _default(name: str) -> Any:
    knob = _FIELDS.get(name) or _declared_knobs().get(name)
    if knob is None or knob.default is MISSING:
        raise AttributeError(f"a tile has no knob {name!r}")
    return knob.default


def _checked(name: str, value: Any, knob: Knob) -> int:
    if not hasattr(value, "__index__") or value not in knob.valid:
        raise ImpossibleTile(f"{name} = {value!r} is impossible; it must be {_spell(knob.valid)}")
    return type(knob.valid[0])(value)


def _spell(valid: Sequence[int]) -> str:
    if isinstance(valid, range):
        return f"from {valid[0]} to {valid[-1]}"
    if valid == _BLOCKS:
        return f"a power of two from {valid[0]} to {valid[-1]}"
    return "one of " + ", ".join(map(str, valid))
