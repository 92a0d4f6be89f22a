"""Reads the public matmul timings that the cost model is fitted to and scored on."""

from __future__ import annotations

import csv
import gzip
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opt_fuse.targets.cost.constants import Constants
from opt_fuse.targets.cost.model import estimate
from opt_fuse.targets.cost.prediction import roofline_microseconds
from opt_fuse.targets.cost.problems import Matmul, Operand, plain_matmul
from opt_fuse.targets.gpus import Gpu, gpu_named
from opt_fuse.targets.tiles import Array, Tile, Tiles

TILE_COLUMNS = ("block_m", "block_n", "block_k", "num_warps", "num_stages")
RIVALS = 1.5
"""Only tiles predicted within this factor of the best count towards the error of a gain.

The model's error decides only close cases, and is larger there than over all tiles.
"""
H100_TERABYTES_PER_SECOND = 2.4
"""No H100 timing moves more, so they very likely come from the variant with that bandwidth."""


def measured_card(target: str) -> Gpu:
    """The card on which every tile was timed, where it differs from the table's."""
    gpu = gpu_named(target)
    return replace(gpu, terabytes_per_second=H100_TERABYTES_PER_SECOND) if target == "h100" else gpu


def read_rows(folder: Path, name: str) -> list[dict[str, str]]:
    path = folder / f"{name}.csv.gz"
    if not path.is_file():
        raise SystemExit(f"{path} is missing: docs/cost-model.md says what the folder holds")
    with gzip.open(path, "rt") as file:
        return list(csv.DictReader(file))


def is_held_out(m: int, n: int, k: int) -> bool:
    """A quarter of the shapes, the same on every GPU and in every type, which no fit sees."""
    return zlib.crc32(f"{m} {n} {k}".encode()) % 4 == 0


@dataclass(frozen=True)
class Measured:
    """One problem, with the time of every tile that was tried."""

    target: str
    lhs: str
    rhs: str
    layout: str
    shape: tuple[int, int, int]
    times: dict[Tile, float]

    @property
    def problem(self) -> Matmul:
        return plain_matmul(*self.shape, self.lhs, self.rhs, self.layout)

    @property
    def operands(self) -> str:
        if self.lhs != self.rhs:
            return "mixed"
        return "16-bit" if self.lhs.endswith("16") else "32-bit"


def read_measured(folder: Path) -> list[Measured]:
    times: dict[tuple[str, ...], dict[Tile, float]] = defaultdict(dict)
    tiles: dict[tuple[str, ...], Tile] = {}
    for row in read_rows(folder, "matmul_config_times"):
        fields = tuple(row[column] for column in TILE_COLUMNS)
        if fields not in tiles:
            tiles[fields] = Tile.from_dict({name: int(row[name]) for name in TILE_COLUMNS})
        key = tuple(row[column] for column in ("target", "lhs", "rhs", "layout", "m", "n", "k"))
        times[key][tiles[fields]] = float(row["time_us"])
    return [
        Measured(target, lhs, rhs, layout, (int(m), int(n), int(k)), by_tile)
        for (target, lhs, rhs, layout, m, n, k), by_tile in times.items()
    ]


def gain_error(measured: list[Measured], constants: Constants) -> float:
    """The median by which predicted gains miss measured ones, as a share of the time in doubt.

    Each gain is that of exchanging a tile for the one that is predicted to be fastest.
    """
    errors = []
    for one in measured:
        gpu, problem = measured_card(one.target), one.problem
        predicted = estimate(problem, Tiles.of(list(one.times)), gpu, constants).microseconds
        missed = predicted - np.array(list(one.times.values()))
        roofline = roofline_microseconds(problem, problem.bytes, gpu, constants)
        excess = predicted - constants.launch_microseconds - roofline
        rivals = (predicted > predicted.min()) & (predicted < RIVALS * predicted.min())
        errors.append((abs(missed - missed[predicted.argmin()]) / excess)[rivals])
    return float(np.median(np.concatenate(errors)))


@dataclass(frozen=True)
class Batch:
    """Problems of one kind as a single `Matmul` whose sizes are arrays, a row for each tile."""

    problem: Matmul
    tiles: Tiles


def stack(problems: list[Matmul], tiles: list[list[Tile]]) -> Batch:
    counts = [len(own) for own in tiles]

    def column(values: list[float]) -> Array:
        return np.repeat(np.array(values, dtype=np.float64), counts)

    def side(operands: list[Operand]) -> Operand:
        along_k = column([operand.along_k for operand in operands]) > 0
        vector_bytes = column([operand.vector_bytes for operand in operands])
        return replace(operands[0], along_k=along_k, vector_bytes=vector_bytes)

    problem = replace(
        problems[0],
        m=column([problem.m for problem in problems]),
        n=column([problem.n for problem in problems]),
        k=column([problem.k for problem in problems]),
        lhs=side([problem.lhs for problem in problems]),
        rhs=side([problem.rhs for problem in problems]),
    )
    return Batch(problem, Tiles.of([tile for own in tiles for tile in own]))


def w8a8_problem(shape: tuple[int, int, int], type_name: str, group: int, gpu: Gpu) -> Matmul:
    """An 8-bit product with a scale for each `group` of K, or for each row where that is 0."""
    element = "int8" if type_name.startswith("int8") else gpu.arch.fp8_formats[0]
    problem = plain_matmul(*shape, element, element, "NT")
    return replace(problem, k_group=group, group_instructions=2 if group else 0)


@dataclass(frozen=True)
class BestTime:
    """A problem's time in a vendor's tuned library."""

    shape: tuple[int, int, int]
    problem: Matmul
    microseconds: float


_LIBRARY_DEVICES = {
    "mi300x": "gfx942:304",
    "mi355x": "gfx950:256",
    "h100": "sm_90",
    "b200": "sm_100_B200",
}


def best_times(folder: Path, target: str) -> list[BestTime]:
    """AMD's block-scaled fp8 products, or NVIDIA's bfloat16 ones."""
    gpu, found = gpu_named(target), []
    for row in read_rows(folder, "amd_w8a8_times") + read_rows(folder, "nvidia_matmul_times"):
        shape = int(row["M"]), int(row["N"]), int(row["K"])
        if row["device"] != _LIBRARY_DEVICES[target] or float(row["time_us"]) <= 0:
            continue
        if row.get("kind") == "blockscale":
            problem = w8a8_problem(shape, row["dtype"], 128, gpu)
        elif row["dtype"] == "bf16xbf16->bf16":
            plain = plain_matmul(*shape, "bfloat16", "bfloat16", "NN")
            problem = replace(plain, batch=int(row["batch"]))
        else:
            continue
        found.append(BestTime(shape, problem, float(row["time_us"])))
    return found
