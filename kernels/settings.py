"""Launch settings for every kernel of the library.

An architecture's row overrides its vendor's, which overrides the default, one setting at a time.
Within one scope the first row that admits the problem's size applies.

The rows come from compiled code (vector widths, registers, shared memory), not from timings.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from opt_fuse.frontends.torch_internals import constant_to_dynamo
from opt_fuse.targets.gpus import Gpu

DEFAULT, NVIDIA, AMD = "default", "cuda", "hip"
ANY = math.inf
Choices = tuple[tuple[float, tuple[tuple[str, int], ...]], ...]
"""Sizes, in rising order, each with the settings for problems up to it."""


@dataclass(frozen=True)
class Row:
    kernel: str
    scope: str
    """`DEFAULT`, a vendor as Triton names its back end, or an architecture."""
    up_to: float
    """The largest size that the row serves: columns for `mul_2d`, rows for a matmul."""
    settings: Mapping[str, int]


def _row(kernel: str, scope: str, up_to: float = ANY, **settings: int) -> Row:
    return Row(kernel, scope, up_to, settings)


# fmt: off
TABLE: tuple[Row, ...] = (
    # `thread_bytes` counts the narrowest operand, so that every access is 128 bits wide.
    _row("mul", DEFAULT, thread_bytes=16, num_warps=4),
    # Hopper's 3.35 TB/s needs more loads in flight than one a thread gives.
    _row("mul", "sm_90", thread_bytes=32),
    _row("mul_2d", DEFAULT, block_columns=1024, thread_bytes=16, num_warps=4),
    # Narrow rows are seldom vectorized, so a thread takes few. In wide ones it takes several
    # rows, over which it keeps the broadcast operand in registers.
    _row("mul_2d", "sm_90", 8, num_warps=8),
    _row("mul_2d", "sm_90", 512, thread_bytes=32),
    _row("mul_2d", "sm_90", thread_bytes=64),
    _row("mul_2d", AMD, block_columns=2048, thread_bytes=32),
    _row("mul_nd", DEFAULT, block_columns=1024, thread_bytes=16, num_warps=4),
    _row("mul_nd", "sm_90", thread_bytes=64),
    _row("mul_nd", AMD, block_columns=2048, thread_bytes=32),

    # Kernels that reduce along rows. `block` elements to a program, in as many rows as fit.
    _row("rows", DEFAULT, 1024, block=2048, num_warps=4),
    _row("rows", DEFAULT, 4096, block=4096, num_warps=8),
    _row("rows", DEFAULT, block=8192, num_warps=8),
    _row("rows", AMD, 4096, block=4096, num_warps=4),
    _row("groups", DEFAULT, block=4096, num_warps=4),
    _row("square_groups", DEFAULT, num_warps=8),
    _row("int4_groups", DEFAULT, block=4096, num_warps=4),
    _row("int4_groups", AMD, block=8192),
    _row("silu_mul", DEFAULT, block=1024, num_warps=4),
    _row("silu_mul", AMD, block=2048),

    _row("matmul_fp8", DEFAULT, 16, block_m=16, block_n=32, block_k=256, num_warps=4, num_stages=3),
    _row("matmul_fp8", DEFAULT, 256, block_m=64, block_n=64, block_k=128, num_warps=4,
         num_stages=3),
    _row("matmul_fp8", DEFAULT, block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=3),
    _row("matmul_fp8", AMD, 16, block_n=64, num_stages=2, matrix_instr_nonkdim=16),
    _row("matmul_fp8", AMD, num_stages=2, matrix_instr_nonkdim=16),
    _row("matmul_fp8", "gfx942", kpack=2),
    _row("matmul_fp8", "sm_90", num_stages=4),
    _row("matmul_fp8", "sm_100", num_stages=4),

    _row("matmul_int4", DEFAULT, 16, block_m=16, block_n=32, block_k=128, num_warps=4,
         num_stages=3),
    _row("matmul_int4", DEFAULT, block_m=64, block_n=64, block_k=64, num_warps=4, num_stages=3),
    _row("matmul_int4", AMD, 16, block_n=64, num_stages=2),
    _row("matmul_int4", AMD, block_k=128, num_stages=2, matrix_instr_nonkdim=16),

    _row("matmul_mx", DEFAULT, 16, block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=3),
    _row("matmul_mx", DEFAULT, block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=3),
    # With fewer rows, Triton does not use the scaled instruction.
    _row("matmul_mx", "sm_100", block_m=128, block_n=128, num_stages=4),
    _row("matmul_mx", AMD, num_stages=2, matrix_instr_nonkdim=16),

    _row("combine_inputs", DEFAULT, tables=32, thread_elements=8, thread_unaligned=8, num_warps=4),
    _row("combine_inputs", AMD, thread_elements=32),
    _row("coalesce_batches", DEFAULT, tensors=32, thread_units=2, num_warps=4),
)
# fmt: on


def launch_settings(kernel: str, gpu: Gpu, size: int = 0) -> Mapping[str, int]:
    """The settings of one kernel on one GPU, for a problem of this size."""
    choices = settings_by_size(kernel, gpu.arch.backend, gpu.arch.name)
    return next(dict(settings) for limit, settings in choices if size <= limit)


@constant_to_dynamo
def settings_by_size(kernel: str, vendor: str, architecture: str) -> Choices:
    return _choices(kernel, (DEFAULT, vendor, architecture))


@functools.cache
def _choices(kernel: str, scopes: tuple[str, ...]) -> Choices:
    rows = [row for row in TABLE if row.kernel == kernel and row.scope in scopes]
    if not rows:
        known = ", ".join(dict.fromkeys(row.kernel for row in TABLE))
        raise ValueError(f"no launch settings for {kernel!r}; there are settings for {known}")
    choices = []
    for limit in sorted({row.up_to for row in rows}):
        settings: dict[str, int] = {}
        for scope in scopes:
            admitting = (row for row in rows if row.scope == scope and limit <= row.up_to)
            settings |= next((row.settings for row in admitting), {})
        choices.append((limit, tuple(settings.items())))
    return tuple(choices)
