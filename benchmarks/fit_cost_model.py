"""Fits the cost model's constants, correction and error, and writes targets/cost/fitted.json.

    python benchmarks/fit_cost_model.py DATA_FOLDER

It never sees the shapes that `score_cost_model.py` scores.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares, minimize

from instruction_counts import counted_constants
from matmul_timings import (
    Measured,
    best_times,
    gain_error,
    is_held_out,
    measured_card,
    read_measured,
    stack,
)
from opt_fuse import Tile
from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr.group import groups_of
from opt_fuse.passes.planning.counting import instructions_of
from opt_fuse.targets.cost import correction
from opt_fuse.targets.cost.constants import FITTED_FILE, FITTED_VERSION, Constants
from opt_fuse.targets.cost.model import DRAM_LATENCY_MICROSECONDS, estimate
from opt_fuse.targets.cost.search_space import search_space
from opt_fuse.targets.gpus import Gpu, gpu_named
from opt_fuse.targets.tiles import Array
from w8a8_programs import capture_layer, with_tile

UNMEASURED = (
    "launch_microseconds",
    "l2_latency_clocks",
    "combining_clocks",
    "prologue_scale",
    "prologue_stall",
    "dram_latency_microseconds",
    "issue_clocks",
    "prologue_exposure",
    "word_instructions",
    "emulation_instructions",
)
AMD_CONSTANTS = (
    "dram_efficiency",
    "l2_bytes_per_clock",
    "latency_clocks",
    "warp_matrix_efficiency",
)
"""AMD's timings give only each problem's best time, which supports no more than these."""
PRIOR_WEIGHT = 0.5
RANKING_WEIGHT = 0.6
"""The part of a problem's mean error that is forgiven, since it does not change the order."""
TEMPERATURE = 0.04
RIDGE = 0.1
FEWEST_TO_CORRECT = 200


def bounds(name: str, prior: float) -> tuple[float, float]:
    """Constants stay physical, so that they carry over to types and GPUs that were not measured."""
    if name.endswith("efficiency"):
        return 0.45, 1.0
    if name in ("l2_share", "padded_rows"):
        return prior / 4, 1.0
    if name.endswith("overlap"):
        return 1.5, 8.0
    return prior / 4, prior * 4


def solve(errors: Any, names: list[str], start: Constants) -> Constants:
    """Minimize `errors(constants, timer_overhead)` over the named constants."""
    priors = [getattr(start, name) for name in names]
    limits = np.log([*map(bounds, names, priors), (0.01, 8.0)]).T
    origin = np.log([*priors, 2.0])

    def constants(point: Array) -> Constants:
        values = (float(f"{value:.3g}") for value in np.exp(point))
        return replace(start, **dict(zip(names, values, strict=False)))

    def residuals(point: Array) -> Array:
        exact = replace(start, **dict(zip(names, np.exp(point), strict=False)))
        return np.concatenate([errors(exact, np.exp(point[-1])), PRIOR_WEIGHT * (point - origin)])

    fit = least_squares(residuals, origin, bounds=limits, loss="soft_l1", f_scale=0.1, max_nfev=25)
    return constants(fit.x)


class Sample:
    """Measured problems of one GPU as flat arrays, with a row for each tile of each."""

    def __init__(self, measured: list[Measured], gpu: Gpu) -> None:
        by_kind: dict[tuple[str, str], list[Measured]] = defaultdict(list)
        for one in measured:
            by_kind[one.problem.kind, one.operands].append(one)
        ordered = [one for alike in by_kind.values() for one in alike]
        self.gpu = gpu
        self.batches = [
            stack([one.problem for one in alike], [list(one.times) for one in alike])
            for alike in by_kind.values()
        ]
        self.counts = np.array([len(one.times) for one in ordered])
        self.starts = np.cumsum(self.counts) - self.counts
        self.log_times = np.log([time for one in ordered for time in one.times.values()])
        self.regret = self.log_times - self.each_problem(np.minimum, self.log_times)

    def each_problem(self, combine: np.ufunc, values: Array) -> Array:
        return np.repeat(combine.reduceat(values, self.starts), self.counts)

    def errors(self, constants: Constants, timer_overhead: float) -> Array:
        """Errors in the logarithm of time, where the tiles near the best count most."""
        times = [
            estimate(batch.problem, batch.tiles, self.gpu, constants).microseconds
            for batch in self.batches
        ]
        error = np.log(np.concatenate(times) + timer_overhead) - self.log_times
        weight = np.exp(-self.regret)
        mean = self.each_problem(np.add, error * weight**2) / self.each_problem(np.add, weight**2)
        return weight * (error - RANKING_WEIGHT * mean)


def fit_correction(sample: Sample, constants: Constants) -> list[float]:
    """Minimize the expected regret of a pick that is drawn by a softmax of predicted time."""
    predictions = [estimate(b.problem, b.tiles, sample.gpu, constants) for b in sample.batches]
    base = np.log(np.concatenate([predicted.microseconds for predicted in predictions]))
    rows = np.concatenate(
        [
            correction.features(batch.problem, batch.tiles, predicted)
            for batch, predicted in zip(sample.batches, predictions, strict=True)
        ]
    )

    def loss(weights: Array) -> tuple[float, Array]:
        squashed = np.tanh(rows @ weights / correction.LIMIT)
        score = (base + correction.LIMIT * squashed) / TEMPERATURE
        chance = np.exp(sample.each_problem(np.minimum, score) - score)
        chance /= sample.each_problem(np.add, chance)
        expected = sample.each_problem(np.add, chance * sample.regret)
        slope = chance * (expected - sample.regret) * (1 - squashed**2) / TEMPERATURE
        penalty = RIDGE * np.sqrt(len(sample.counts))
        return (
            chance @ sample.regret + penalty * weights @ weights,
            slope @ rows + 2 * penalty * weights,
        )

    fit = minimize(
        loss, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 80}
    )
    return [round(float(weight), 4) for weight in fit.x]


def fit_nvidia(measured: list[Measured], gpu: Gpu) -> dict[str, Any]:
    seen = [one for one in measured if one.target == gpu.name and not is_held_out(*one.shape)]
    names = [name for name in asdict(Constants()) if name not in UNMEASURED]
    constants = solve(Sample(seen, gpu).errors, names, Constants())
    classes: dict[str | None, list[Measured]] = defaultdict(list)
    for one in seen:
        classes[correction.measured_class(one.problem)].append(one)
    weights = {
        name: fit_correction(Sample(members, gpu), constants)
        for name, members in sorted(classes.items())
        if len(members) >= FEWEST_TO_CORRECT
    }
    error = round(gain_error(seen, constants), 2)
    return {"constants": asdict(constants), "correction": weights, "error": error}


def fit_amd(folder: Path, gpu: Gpu, start: Constants) -> dict[str, Any]:
    """Match the predicted best time of each problem to its measured best."""
    seen = [best for best in best_times(folder, gpu.name) if not is_held_out(*best.shape)]
    spaces = [list(search_space(best.problem, gpu)) for best in seen]
    batch = stack([best.problem for best in seen], spaces)
    starts = np.cumsum([0, *map(len, spaces)])[:-1]
    measured = np.log([best.microseconds for best in seen])

    def errors(constants: Constants, timer_overhead: float) -> Array:
        times = estimate(batch.problem, batch.tiles, gpu, constants).microseconds
        return np.log(np.minimum.reduceat(times, starts) + timer_overhead) - measured

    return {"constants": asdict(solve(errors, list(AMD_CONSTANTS), start)), "correction": {}}


def calibrate_prologue(gpu: Gpu) -> float:
    """No timing has a fused prologue, so this compares compiled loops with the table of ops."""
    program, tile = capture_layer(4096, 4096, 4096, gpu.name), Tile(64, 64, 128, 4, 2)
    fused, plain = (
        with_tile(program, tile, how).compile()[-1].listing for how in ("always", "auto")
    )
    in_loops = [sum(map(len, listing.loops)) for listing in (fused, plain)]
    elements = tile.block_m * tile.block_k / (tile.num_warps * gpu.arch.warp_size)
    compiled = (in_loops[0] - in_loops[1]) / elements
    raised = with_tile(program, tile, "always", without=["emit-kernels"])
    with raised.module.context:
        (group,) = groups_of(raised.host)
    counted = instructions_of(expr.nodes([group.computation.dots[0].lhs])) / 4096**2
    print(f"{gpu.name}: {compiled:.1f} instructions an element compiled, {counted:.1f} counted")
    return round(compiled / counted, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of timings")
    parser.add_argument("-o", "--output", type=Path, default=FITTED_FILE)
    arguments = parser.parse_args()
    measured = read_measured(arguments.folder)
    families = {
        gpu.arch.family: fit_nvidia(measured, gpu) for gpu in map(measured_card, ("a100", "h100"))
    }
    # AMD's timings compare no two tiles, so it takes the larger of the errors that were measured.
    borrowed = {"error": max(entry["error"] for entry in families.values())}
    # Those kernels are not Triton's, and load further ahead, so they fit too short a latency.
    start = Constants(dram_latency_microseconds=DRAM_LATENCY_MICROSECONDS)
    families["gfx942"] = fit_amd(arguments.folder, gpu_named("mi300x"), start) | borrowed
    for family, entry in families.items():
        entry["constants"]["prologue_scale"] = calibrate_prologue(gpu_named(family))
        entry["constants"] |= counted_constants(gpu_named(family), Constants(**entry["constants"]))
    document = {"version": FITTED_VERSION, "families": families}
    arguments.output.write_text(json.dumps(document, indent=1) + "\n")
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
