"""Compares the model's instructions for a trip of the K loop with compiled code, by schedule.

    python benchmarks/instruction_counts.py

No timing has these schedules, so `fit_cost_model.py` takes their constants from such counts. The
exit status is 1 if the model is off by over a factor of two for a tile that it was not counted on.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from opt_fuse import Tile
from opt_fuse.dialects_ext.expr.group import groups_of
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.passes.planning.workload import describe_bucket
from opt_fuse.passes.raise_kernels import RaiseKernels
from opt_fuse.targets.cost.constants import Constants, constants_for
from opt_fuse.targets.cost.ranking import predict
from opt_fuse.targets.gpus import Gpu, gpu_named
from opt_fuse.targets.tiles import Tiles

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "test" / "support"))
from layer_kernels import optimized
from loop_figures import figures_of
from served_layers import LAYERS

SIZE = 8192
LIMIT = 2
SWAP, WORDS = ":swap_operands=1", ":word_loads=1"
COUNTED_ON = {
    "word_instructions": ("w4a16", 16, "16x128x128:groups_per_trip=2" + WORDS),
    "emulation_instructions": ("block-fp8", 16, "16x64x128"),
    "widening": ("w4a16", 16, "16x64x128"),
}
CHECKED = {
    "plain": ("w8a8", 16, "16x64x256"),
    "plain, packed": ("w4a16", 32, "32x128x64"),
    "plain, scale groups": ("block-fp8", 32, "32x128x128"),
    "swapped": ("block-fp8", 16, "16x64x128" + SWAP),
    "swapped, packed": ("w4a16", 64, "64x64x64" + SWAP),
    "several groups": ("block-fp8", 16, "16x64x128:groups_per_trip=4" + SWAP),
    "words": ("w4a16", 8, "16x64x128:groups_per_trip=4" + WORDS),
    "words, swapped": ("w4a16", 16, "16x64x128:groups_per_trip=2" + SWAP + WORDS),
    "GEMV": ("w8a8", 1, "1x8x8192:gemv=1"),
    "split in one launch": ("block-fp8", 16, "16x64x128:split_k=4:one_launch=1" + SWAP),
    "descriptors": ("row-fp8", 4096, "128x128x128:num_warps=8:descriptor_loads=1"),
}


class Trip:
    """One layer's K loop with one tile."""

    def __init__(self, layer: str, m: int, tile: str, gpu: Gpu) -> None:
        self.gpu, self.tile = gpu, f"{tile}:num_stages={min(gpu.arch.max_stages, 4)}"
        program = LAYERS[layer].capture(m, SIZE, SIZE, gpu.name)
        emitted = optimized(program, "never", tile=self.tile, retile=True)
        figures = figures_of(emitted, SIZE, SIZE, LAYERS[layer].bits, fitted=False)
        knobs = Tile.parse(tile)  # The back end may have unrolled the loop.
        weights = knobs.block_n * knobs.block_k * knobs.groups_per_trip
        self.compiled = figures.ipb * weights * LAYERS[layer].bits / 8
        run_pipeline(program.module, [RaiseKernels()])
        with program.module.context:
            (group,) = [each for each in groups_of(program.host) if each.computation.dots]
        self.problem = describe_bucket(group.computation, gpu)

    def predicted(self, fit: Constants) -> float:
        tiles = Tiles.of([Tile.parse(self.tile)])
        return float(predict(self.problem, tiles, self.gpu, fit).instructions[0])


def counted_constants(gpu: Gpu, fit: Constants) -> dict[str, float]:
    """Each is set so that the model has the compiled count for one tile. It is linear in each."""
    counted = {}
    for name, case in COUNTED_ON.items():
        is_fitted = name == "widening" and gpu.arch.backend == "cuda"
        if not is_fitted and (name != "emulation_instructions" or gpu.arch.imprecise_fp8_terms):
            trip = Trip(*case, gpu)
            at_0, at_1 = (trip.predicted(replace(fit, **{name: value})) for value in (0, 1))
            counted[name] = round(max((trip.compiled - at_0) / (at_1 - at_0), 0.25), 2)
    return counted


def main() -> int:
    gpus, worst = [gpu_named("h100"), gpu_named("mi300x")], 1.0
    print(f"| schedule | {' | '.join(gpu.name for gpu in gpus)} |\n|---|---|---|")
    for name, case in CHECKED.items():
        cells = []
        for gpu in gpus:
            if "descriptor" in case[2] and not gpu.arch.descriptors:
                cells.append("")
                continue
            trip = Trip(*case, gpu)
            ratio = trip.predicted(constants_for(gpu)) / trip.compiled
            worst = max(worst, ratio, 1 / ratio)
            cells.append(f"{ratio:.2f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
