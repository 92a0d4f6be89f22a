"""Scores the shipped cost model against public measurements, on shapes that its fit did not see.

    python benchmarks/score_cost_model.py DATA_FOLDER

A score is the best measured time over the time of the pick, as a geometric mean. The exit status
is 1 if a first pick scores under 0.95 with 16-bit or mixed operands.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from matmul_timings import (
    Measured,
    best_times,
    gain_error,
    is_held_out,
    measured_card,
    read_measured,
    read_rows,
    w8a8_problem,
)
from opt_fuse.targets.cost.constants import constants_for, fitted
from opt_fuse.targets.cost.library import streaming_floor
from opt_fuse.targets.cost.model import estimate
from opt_fuse.targets.cost.problems import FEW_ROWS
from opt_fuse.targets.cost.ranking import order, ranked_space
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.targets.tiles import Tiles

LONG_MICROSECONDS = 50
"""In shorter timings the timer's own overhead hides how fast a loop is."""
GOAL = 0.95
TUNED_DEVICES = {
    "NVIDIA_A100-SXM4-80GB": "a100",
    "NVIDIA_L40S": "l40s",
    "NVIDIA_H100_80GB_HBM3": "h100",
    "NVIDIA_H200": "h200",
    "NVIDIA_B200": "b200",
    "AMD_Instinct_MI300X": "mi300x",
    "AMD_Instinct_MI325X": "mi325x",
}


def geometric_mean(values: list[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))


def score_picks(held_out: list[Measured]) -> bool:
    rows: dict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
    for one in held_out:
        gpu, tried = measured_card(one.target), list(one.times)
        ranked = [tried[position] for position in order(one.problem, Tiles.of(tried), gpu)]
        times = np.array([one.times[tile] for tile in ranked])
        predicted = estimate(one.problem, Tiles.of(ranked), gpu).microseconds
        picks = times[0], times[:5].min(), times[predicted.argmin()]
        error = abs(predicted[0] / times[0] - 1)
        rows[one.target, one.operands].append((*(times.min() / picks), error))
    print(
        "| GPU | operands | problems | first pick | best of five | worst decile | uncorrected "
        "| time error |"
    )
    print("|---" * 8 + "|")
    met = True
    for (target, operands), results in sorted(rows.items()):
        first, five, uncorrected, errors = map(list, zip(*results, strict=True))
        worst = sorted(first)[: max(1, len(first) // 10)]
        scores = " | ".join(
            f"{geometric_mean(each):.3f}" for each in (first, five, worst, uncorrected)
        )
        print(f"| {target} | {operands} | {len(first)} | {scores} | {np.median(errors):.0%} |")
        met &= operands == "32-bit" or geometric_mean(first) >= GOAL
    return met


def score_gains(held_out: list[Measured]) -> None:
    print("\n| GPU | error of a gain, as `auto` takes it | on these shapes |")
    print("|---" * 3 + "|")
    for gpu in map(gpu_named, sorted({one.target for one in held_out})):
        error = gain_error([one for one in held_out if one.target == gpu.name], constants_for(gpu))
        print(f"| {gpu.name} | {fitted()[gpu.arch.family]['error']:.0%} | {error:.0%} |")


def score_agreement(folder: Path) -> None:
    """Compare output tiles with the winners of others' tuning runs, which no fit has seen."""
    rows: dict[str, list[tuple[bool, ...]]] = defaultdict(list)
    for row in read_rows(folder, "w8a8_tuned_tiles"):
        if (target := TUNED_DEVICES.get(row["device"])) and row["block_shape"] == "128x128":
            gpu, shape = gpu_named(target), (int(row["M"]), int(row["N"]), int(row["K"]))
            problem = replace(w8a8_problem(shape, row["dtype"], 128, gpu), splittable=False)
            ranked = ranked_space(problem, gpu)
            blocks = list(dict.fromkeys(zip(ranked.block_m, ranked.block_n, strict=True)))
            winner = int(row["BLOCK_M"]), int(row["BLOCK_N"])
            near = bool(np.abs(np.log2(np.divide(blocks[0], winner))).max() <= 1)
            rows[target].append((blocks[0] == winner, near, winner in blocks[:5]))
    print("\n| GPU | winners | same M x N tile | within 2x on each side | among the first five |")
    print("|---" * 5 + "|")
    for target, results in rows.items():
        shares = " | ".join(f"{share:.0%}" for share in np.mean(results, axis=0))
        print(f"| {target} | {len(results)} | {shares} |")


def score_times(folder: Path) -> None:
    """NVIDIA's leads are `Architecture.library_lead`. They count the products that take long."""
    heading = "predicted over a vendor library's time: median | 10% | 90% | its lead | 10% | 90%"
    print(f"\n| GPU | problems | {heading} |")
    print("|---" * 8 + "|")
    for target in ("h100", "b200", "mi300x", "mi355x"):
        gpu, ratios, leads = gpu_named(target), [], []
        for best in best_times(folder, target):
            time = estimate(best.problem, ranked_space(best.problem, gpu), gpu).microseconds[0]
            if is_held_out(*best.shape):
                ratios.append(time / best.microseconds)
            if time > LONG_MICROSECONDS and best.problem.m >= FEW_ROWS:
                above_floor = time - streaming_floor(best.problem, gpu)
                leads.append((time - best.microseconds) / above_floor)
        figures = np.percentile(ratios, [50, 10, 90]), np.percentile(leads, [50, 10, 90])
        spread = " | ".join(f"{figure:.2f}" for figure in np.concatenate(figures))
        print(f"| {target} | {len(ratios)} | {spread} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of timings")
    folder = parser.parse_args().folder
    held_out = [one for one in read_measured(folder) if is_held_out(*one.shape)]
    met = score_picks(held_out)
    score_gains(held_out)
    score_agreement(folder)
    score_times(folder)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
