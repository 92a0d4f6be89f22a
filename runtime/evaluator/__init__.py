"""Runs Triton IR on the CPU with NumPy, many programs at a time."""

from opt_fuse.runtime.evaluator.errors import (
    AssertionFailed,
    EvaluationError,
    MemoryLimit,
    OutOfBounds,
    PoisonError,
    RaceError,
    SpinLoop,
    Unsupported,
)
from opt_fuse.runtime.evaluator.launch import MEMORY_LIMIT, PreparedKernel, evaluate_launch
from opt_fuse.runtime.evaluator.memory import Argument, Descriptor, Memory, Pointer

__all__ = [
    "MEMORY_LIMIT",
    "Argument",
    "AssertionFailed",
    "Descriptor",
    "EvaluationError",
    "Memory",
    "MemoryLimit",
    "OutOfBounds",
    "Pointer",
    "PoisonError",
    "PreparedKernel",
    "RaceError",
    "SpinLoop",
    "Unsupported",
    "evaluate_launch",
]
