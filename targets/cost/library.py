"""The time of a matmul that a vendor's library does, such as cuBLAS or hipBLASLt."""

from __future__ import annotations

import math
from dataclasses import replace

from opt_fuse.targets.architectures import ARCHITECTURES
from opt_fuse.targets.cost.constants import constants_for, fitted
from opt_fuse.targets.cost.model import dram_microseconds
from opt_fuse.targets.cost.prediction import Prediction
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu


def at_its_best(problem: Matmul) -> Matmul:
    """A library has a kernel for each layout, and splits K without a launch to zero counters."""
    lhs, rhs = (replace(side, along_k=True) for side in (problem.lhs, problem.rhs))
    return replace(problem, lhs=lhs, rhs=rhs, zeroed_counters=True)


def streaming_floor(problem: Matmul, gpu: Gpu) -> float:
    """The microseconds that a launch and DRAM take, whoever wrote the kernel."""
    fit = constants_for(gpu)
    return fit.launch_microseconds + float(dram_microseconds(problem.bytes, gpu, fit))


def in_library(problem: Matmul, emitted: Prediction, gpu: Gpu) -> Prediction:
    """Given the best emitted kernel. With few rows both wait for the weights, and are as fast.

    With more, the library is faster by its measured lead. Its loop is none that the model knows,
    so all of its time above the floor is in doubt, the matrix units' roofline too.
    """
    if problem.is_hedged:
        return emitted
    floor = min(streaming_floor(problem, gpu), emitted.least)
    lead = (gpu.arch.library_lead or 0) * (emitted.microseconds - floor)
    return Prediction(max(emitted.microseconds - lead, emitted.least), floor)


def least_error(new: Prediction, before: Prediction, gpu: Gpu) -> float:
    """Of a gain that gives up a library's matmul.

    Where its lead is not known, both whole times are in doubt, and the lead may be that of sm_90.
    A hedged time allows for that already.
    """
    if gpu.arch.library_lead is not None or new.risk:
        return 0
    share: float = fitted()[gpu.arch.family]["error"]
    lead = (ARCHITECTURES["sm_90"].library_lead or 0) * new.excess
    return share * math.hypot(new.microseconds, before.microseconds) + lead
