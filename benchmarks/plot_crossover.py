"""Plots the predicted time of the w8a8 layer in one, two and three launches, against M.

python benchmarks/plot_crossover.py docs/crossover.svg
"""

from __future__ import annotations

import argparse

import matplotlib
from matplotlib.figure import Figure

from opt_fuse.dialects_ext.expr.group import groups_of
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.passes.planning.replacing import as_emitted
from opt_fuse.passes.registry import parse_pipeline
from opt_fuse.runtime.program import Program
from opt_fuse.targets.gpus import gpu_named
from w8a8_programs import capture_layer

ROWS = [2**power for power in range(13)]
SIZE = 4096
FORMS = {
    "3 launches: unfused": "raise-kernels",
    "2 launches: scales in the dot": "raise-kernels,fuse-epilogue",
    "1 launch: quantizer too": "raise-kernels,fuse-epilogue,fuse-prologue",
}


def predicted(program: Program, pipeline: str, launches: int) -> float:
    fused = Program(clone_module(program.module))
    run_pipeline(fused.module, parse_pipeline(pipeline, {"fusion": "always"}))
    assert fused.launch_count == launches
    with fused.module.context:
        groups = groups_of(fused.host)
    return sum(
        as_emitted(each.computation, gpu_named(fused.target)).microseconds for each in groups
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(f"PREDICTED by the cost model, not measured: w8a8 layer, N = K = {SIZE}")
    for plot, target in zip(figure.subplots(1, 2, sharey=True), ("h100", "mi300x"), strict=True):
        programs = [capture_layer(m, SIZE, SIZE, target) for m in ROWS]
        times = []
        for launches, (label, pipeline) in zip((3, 2, 1), FORMS.items(), strict=True):
            times.append([predicted(program, pipeline, launches) for program in programs])
            plot.loglog(ROWS, times[-1], marker=".", label=label)
        last = max(m for m, _, two, one in zip(ROWS, *times, strict=True) if one <= two)
        print(f"{target}: one launch is predicted to win up to M = {last}")
        plot.axvline(last * 2**0.5, color="gray", linestyle=":")
        plot.set(title=f"{target}: one launch up to M = {last}", xlabel="M")
        plot.set_xticks(ROWS[::2], map(str, ROWS[::2]))
        plot.set_yticks([10, 20, 50, 100, 200], ["10", "20", "50", "100", "200"])
        plot.minorticks_off()
    figure.axes[0].set_ylabel("predicted microseconds")
    figure.axes[0].legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "crossover"}):
        figure.savefig(parser.parse_args().output, metadata={"Date": None})


if __name__ == "__main__":
    main()
