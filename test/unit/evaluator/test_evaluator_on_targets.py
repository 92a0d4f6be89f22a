"""Where GPUs differ, the evaluator gives what the target's compiled code gives."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opt_fuse
from opt_fuse import kernels
from opt_fuse.dialects_ext.text.shim import triton_version

EXECUTORS = ("evaluator", "emulator")


@triton.jit
def _convert(x, y, HOW: tl.constexpr):
    i = tl.arange(0, 32)
    value = tl.load(x + i)
    if HOW == "llrint":
        value = libdevice.llrint(value)
    elif HOW == "assembly":
        value = tl.inline_asm_elementwise(
            "cvt.rni.s32.f64 $0, $1;", "=r,d", [value], tl.int32, True, 1
        )
    tl.store(y + i, value.to(y.dtype.element_ty))


def _converted(number, source, result, target, executor, how="cast"):
    def run(x):
        y = torch.empty(32, dtype=result)
        _convert[(1,)](x, y, how)
        return y

    x = torch.full((32,), number, dtype=source)
    return opt_fuse.capture(run, x, target=target).run(x, executor=executor)[0].item()


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("source", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("target", "step"), [("h100", 2**17), ("a100", 0), ("l40s", 0), ("mi300x", 0)]
)
def test_only_hopper_and_later_round_an_integer_to_bf16_once(target, step, source, executor):
    assert _converted(2**24 + 2**16 + 1, source, torch.bfloat16, target, executor) == 2**24 + step


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("source", "result", "how", "expected"),
    [
        (torch.float32, torch.int32, "cast", 0),
        (torch.float32, torch.int64, "cast", -(2**63)),
        (torch.float64, torch.int32, "cast", -(2**31)),
        (torch.float64, torch.uint16, "cast", 2**15),
        (torch.float64, torch.int8, "cast", 0),
        (torch.float32, torch.int64, "llrint", -(2**63)),
        (torch.float64, torch.int32, "assembly", -(2**31)),
    ],
)
def test_nan_becomes_the_integer_that_ptx_defines(source, result, how, expected, executor):
    assert _converted(math.nan, source, result, "h100", executor, how) == expected


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("target", ["h100", "l40s"])
def test_ada_truncates_to_f16_on_the_way_to_fp8(target, executor):
    expected = 1.0 if target == "l40s" and triton_version() < (3, 9) else 1.125
    assert _converted(1.0626, torch.float32, torch.float8_e4m3fn, target, executor) == expected


@triton.jit
def _dot(a, b, total, ROWS: tl.constexpr):
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, 64)
    left, right = tl.load(a + i * 64 + j[None, :]), tl.load(b + j[:, None] + j[None, :] * 64)
    at = total + i * 64 + j[None, :]
    tl.store(at, tl.dot(left, right, tl.load(at), out_dtype=tl.int32))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("target", "rows", "saturates"),
    [("a100", 64, True), ("h100", 16, True), ("h100", 64, False), ("mi300x", 16, False)],
)
def test_an_int8_dot_saturates_after_each_instruction_on_nvidia_but_in_wgmma(
    target, rows, saturates, executor
):
    up_then_down = torch.tensor([1, -1], dtype=torch.int8).repeat_interleave(32).repeat(64, 1)
    tensors = torch.ones(rows, 64, dtype=torch.int8), up_then_down
    total = torch.full((rows, 64), 2**31 - 1, dtype=torch.int32)

    def run(a, b, total):
        _dot[(1,)](a, b, total, rows)

    opt_fuse.capture(run, *tensors, total, target=target).run(*tensors, total, executor=executor)
    assert total.unique().tolist() == [2**31 - 1 - 32 * saturates]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("quantize", [kernels.quantize_fp8_rowwise, kernels.quantize_fp8_blockwise])
def test_the_library_gives_torchs_fp8_codes_on_ada(quantize, dtype):
    numbers = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    numbers = numbers[numbers.isfinite()]
    ties = (numbers[1:] + numbers[:-1]) / 2
    x = torch.zeros(6, 128)
    x[:3, : len(ties)] = torch.stack([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
    x[3:] = -x[:3]
    x[:, -1] = numbers[-1]  # Every scale is 1.
    program = opt_fuse.capture(lambda x: quantize(x, dtype=dtype)[0], x, target="l40s")
    for executor in EXECUTORS:
        assert torch.equal(program.run(x, executor=executor).float(), x.to(dtype).float())


@triton.jit
def _scaled_dot(a, a_scales, b_scales, c):
    i, k, group = tl.arange(0, 32), tl.arange(0, 32), tl.arange(0, 1)
    left, scale = tl.load(a + i[:, None] * 32 + k[None, :]), i[:, None] + group[None, :]
    total = tl.dot_scaled(
        left, tl.load(a_scales + scale), "e4m3", left, tl.load(b_scales + scale), "e4m3"
    )
    tl.store(c + i[:, None] * 32 + i[None, :], total)


@pytest.mark.parametrize(
    ("target", "executor", "expected"),
    [
        ("h100", "emulator", math.inf),
        ("h100", "evaluator", math.inf),
        ("b200", "evaluator", 32 * 448**2),
    ],
)
def test_scales_cancel_only_in_an_mx_instruction(target, executor, expected):
    def run(a, a_scales, b_scales):
        c = torch.empty(32, 32)
        _scaled_dot[(1,)](a, a_scales, b_scales, c)
        return c

    scales = [torch.full((32,), exponent, dtype=torch.uint8) for exponent in (250, 4)]
    inputs = torch.full((32, 32), 448.0).to(torch.float8_e4m3fn), *scales
    program = opt_fuse.capture(run, *inputs, target=target)
    assert program.run(*inputs, executor=executor).unique().tolist() == [expected]
