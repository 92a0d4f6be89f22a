"""The cost model's named constants. `benchmarks/fit_cost_model.py` fits them to measurements."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opt_fuse.targets.gpus import Gpu

FITTED_FILE = Path(__file__).with_name("fitted.json")
FITTED_VERSION = 1


@dataclass(frozen=True)
class Constants:
    """One family of architectures. The defaults are the priors, where a fit starts."""

    launch_microseconds: float = 2.0
    """Assumed: timings of single kernels cannot tell a launch from the timer's own overhead."""
    dram_efficiency: float = 0.85
    dram_run_bytes: float = 8.0
    """DRAM moves this much more than each contiguous run that a tile reads."""
    l2_share: float = 0.5
    """The part of L2 that keeps an operand between waves."""
    l2_bytes_per_clock: float = 40.0
    """For one core."""
    l2_run_bytes: float = 16.0
    padded_rows: float = 0.1
    """What a row of a tile beyond the matrix costs to load, against a real one."""
    latency_clocks: float = 700.0
    dram_latency_microseconds: float = 0.0
    """Assumed, where no timings of tiles have put the wait for DRAM into `latency_clocks`."""
    l2_latency_clocks: float = 300.0
    combining_clocks: float = 250.0
    """Assumed: to finish a reduction, by five shuffles and a round trip through shared memory."""
    load_drain: float = 1.0
    """How much of a K tile's transfer time adds to its latency."""
    stage_exponent: float = 1.0
    """Latency falls as this power of the stages that load ahead."""
    unpipelined_factor: float = 1.0
    fill_factor: float = 0.3
    """Latencies for each stage, to fill the pipeline."""
    barrier_clocks: float = 60.0
    warp_matrix_efficiency: float = 0.8
    group_matrix_efficiency: float = 0.8
    scalar_dot_efficiency: float = 0.8
    shared_factor: float = 1.0
    shared_stall: float = 0.5
    """How much of its time in shared memory a lone program cannot overlap."""
    issue_clocks: float = 1.0
    """For each instruction of a lane. It is 2 for NVIDIA's shifts, masks and conversions."""
    stall_factor: float = 1.5
    """Clocks for each instruction, when a scheduler has one warp."""
    loop_instructions: float = 20.0
    setup_instructions: float = 150.0
    load_instructions: float = 4.0
    store_instructions: float = 2.0
    widening: float = 1.0
    """Scales the instructions that widen an operand to the dot's type."""
    word_instructions: float = 2.0
    """Counted: for each element, to turn packed words into numbers."""
    emulation_instructions: float = 1.0
    """Counted: for each element that a warp reads, to convert fp8 that it cannot multiply."""
    restaging: float = 1.0
    """Scales the traffic of writing a widened operand back to shared memory."""
    restaging_clocks: float = 400.0
    """The barriers and waits that go with that."""
    transposing: float = 3.0
    """Instructions for each element of an operand that the matrix unit cannot read crosswise."""
    scalar_dot_reads: float = 4.0
    """How much more of shared memory a dot reads without matrix instructions."""
    prologue_scale: float = 1.0
    """Compiled instructions for each that the table of scalar ops counts."""
    prologue_stall: float = 2.0
    """Assumed: clocks for each instruction of a prologue, when a scheduler has one warp."""
    prologue_exposure: float = 0.0
    """Assumed: the share of a prologue in the K loop during which no weights are requested."""
    spill_exponent: float = 1.0
    unit_overlap: float = 3.0
    """The sharpness of `smooth_max` among a core's units, within a trip, and against DRAM."""
    trip_overlap: float = 3.0
    memory_overlap: float = 3.0

    def at_worst(self) -> Constants:
        """Memory answers half as fast, instructions issue at half rate, and no prologue hides."""
        return replace(
            self,
            issue_clocks=2 * self.issue_clocks,
            prologue_exposure=1.0,
            latency_clocks=2 * self.latency_clocks,
            dram_latency_microseconds=2 * self.dram_latency_microseconds,
        )


@functools.cache
def fitted() -> dict[str, Any]:
    """By family: the constants, the correction's coefficients, and the error of a gain."""
    document = json.loads(FITTED_FILE.read_text())
    if document["version"] != FITTED_VERSION:
        raise RuntimeError(f"{FITTED_FILE} has version {document['version']}: fit it again")
    families: dict[str, Any] = document["families"]
    return families


@functools.cache
def constants_for(gpu: Gpu) -> Constants:
    constants = Constants(**fitted()[gpu.arch.family]["constants"])
    if (measured := gpu.calibration) is None:
        return constants
    return replace(
        constants,
        launch_microseconds=measured.launch_microseconds,
        dram_efficiency=measured.terabytes_per_second / gpu.terabytes_per_second,
    )
