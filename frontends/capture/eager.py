"""What torch's operators compute here and now, beyond what their arguments say."""

from __future__ import annotations

import functools

import torch

from opt_fuse.dialects_ext.eager import Eager
from opt_fuse.dialects_ext.numerics.formats import format_named
from opt_fuse.frontends.torch_internals import no_dispatch_modes, no_function_modes


def matmul_settings() -> tuple[str, str, bool]:
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    return gpu.fp32_precision, cpu.fp32_precision, gpu.allow_fp16_accumulation


def eager_on(device: torch.device) -> Eager:
    """A meta tensor stands for one on the GPU."""
    on_gpu = device.type != "cpu"
    gpu_precision, cpu_precision, accumulates_in_f16 = matmul_settings()
    precision = gpu_precision if on_gpu else cpu_precision
    coarse = {
        "f32": precision not in ("none", "ieee", "tf32"),
        "f16": on_gpu and accumulates_in_f16,
    }
    return Eager(
        "gpu" if on_gpu else "cpu",
        format_named(str(torch.get_default_dtype())).name,
        _saturates_fp8(),
        precision == "tf32",
        tuple(name for name, is_coarse in coarse.items() if is_coarse),
        torch.are_deterministic_algorithms_enabled(),
    )


@functools.cache
def _saturates_fp8() -> bool:
    """Every device casts with the same header."""
    with no_dispatch_modes(), no_function_modes():
        large = torch.full((), 1e4, dtype=torch.float32, device="cpu")
        return not large.to(torch.float8_e4m3fn).float().isnan().item()
