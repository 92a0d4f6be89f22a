"""Stock Triton's own launches give torch's results. This checks the emulators, not the passes."""

import pytest
import torch

from opt_fuse.runtime.emulator import CORNERS
from opt_fuse.targets.gpus import gpu_named
from stand_in import StandIn
from stock_kernels import matmul, operands, product

TYPES = ["int8", "float16", "bfloat16", "fp8"]
STYLES = ["pointers", "host descriptors", "device descriptors"]
slow = pytest.mark.slow


def dtype_for(name, target):
    if name == "fp8":
        name = (gpu_named(target).arch.fp8_formats or ["float8_e5m2"])[0]
    return getattr(torch, name)


def check(target, a, b, style="pointers", total=None):
    with StandIn(target, evaluate="emulator") as gpu:
        gpu.emulator.settings = CORNERS[1]
        assert torch.equal(matmul(a, b, style, total).double(), product(a, b))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(
    ("target", "style"),
    [
        *(("h100", style) for style in STYLES),
        ("l40s", "pointers"),
        *(("mi300x", style) for style in STYLES),
        pytest.param("a100", "pointers", marks=slow),
        pytest.param("a100", "host descriptors", marks=slow),
    ],
)
def test_a_matmul(target, style, name):
    check(target, *operands(dtype_for(name, target)), style)


@pytest.mark.parametrize("target", ["h100", "a100", "mi300x"])
def test_an_operand_that_the_matrix_units_transpose(target):
    a, b = operands(torch.bfloat16)
    check(target, a, b.contiguous())


@pytest.mark.parametrize("target", ["h100", pytest.param("a100", marks=slow)])
@pytest.mark.parametrize(
    ("dtype", "total"),
    [(torch.float32, None), (torch.float16, torch.float16), (torch.float64, torch.float64)],
)
def test_other_operands_and_accumulators(target, dtype, total):
    check(target, *operands(dtype, k=112), total=total)


def test_f32_operands_on_amd():
    check("mi300x", *operands(torch.float32, k=112))


def test_warps_that_specialize():
    check("h100", *operands(torch.float16, m=200), "specialized warps")
