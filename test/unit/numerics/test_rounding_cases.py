"""Rounding mistakes that have shipped in public kernels, through capture, optimize and run."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opt_fuse

pytestmark = pytest.mark.parametrize("target", ["h100", "mi300x"])


@triton.jit
def apply(x, y, out, count, RULE: tl.constexpr):
    lanes = tl.arange(0, 16)
    a, b = tl.load(x + lanes, lanes < count), tl.load(y)
    if RULE == "copy":
        result = a
    elif RULE == "add":
        result = a + b
    elif RULE == "divide":
        result = a / b
    elif RULE == "divide by scale":
        result = a / (b / (127.0 if out.dtype.element_ty == tl.float32 else 448.0))
    elif RULE == "multiply by inverse":
        result = a * ((127.0 if out.dtype.element_ty == tl.float32 else 448.0) / b)
    elif RULE == "even":
        result = tl.clamp(libdevice.nearbyint(a.to(tl.float32)), -128, 127)
    elif RULE == "away":
        result = tl.clamp(libdevice.round(a), -128, 127)
    tl.store(out + lanes, result.to(out.dtype.element_ty), lanes < count)


def run_steps(target, x, y, *steps):
    """Each step is a launch: a rule and its result type. All policies must agree."""

    def chain(x, y):
        for rule, dtype in steps:
            source, x = x, torch.empty(len(x), dtype=dtype)
            apply[(1,)](source, y, x, len(x), rule)
        return x

    original = opt_fuse.capture(chain, x, y, target=target)
    fused = opt_fuse.parse(str(original.optimize(fusion="always")))
    assert fused.launch_count == 1
    results = [program.run(x, y) for program in (original, original.optimize("never"), fused)]
    for result in results:
        torch.testing.assert_close(
            result.double(), results[0].double(), rtol=0, atol=0, equal_nan=True
        )
    return results[-1]


def values(dtype, *numbers):
    return torch.tensor(numbers, dtype=dtype)


def from_bits(dtype, *bits):
    return torch.tensor(bits, dtype=torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


BF16, F16, F32, I8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
UNUSED = torch.zeros(1)


def fp8(target):
    return torch.float8_e4m3fn if target == "h100" else torch.float8_e4m3fnuz


def test_a_third_in_bf16(target):
    result = run_steps(
        target, values(BF16, 1, -2), values(BF16, 3), ("divide", BF16), ("copy", F32)
    )
    assert result.tolist() == [0.333984375, -0.66796875]


@pytest.mark.parametrize(("dtype", "number"), [(BF16, 257), (F16, 2049)])
def test_a_store_and_reload_keeps_its_rounding(target, dtype, number):
    x, y = values(F32, number, number + 2), values(F32, 1 - number)
    assert run_steps(target, x, y, ("copy", dtype), ("add", F32)).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("rule", "codes"), [("even", [2, -2, 2, 0]), ("away", [3, -3, 2, 0]), ("copy", [2, -2, 1, 0])]
)
def test_each_kernel_keeps_its_own_rule(target, rule, codes):
    x = values(F32, 2.5, -2.5, 1.75, 0.49999997)
    assert run_steps(target, x, UNUSED, ("copy", F32), (rule, I8)).tolist() == codes


@pytest.mark.parametrize(("rule", "code"), [("divide by scale", 320), ("multiply by inverse", 352)])
def test_dividing_and_multiplying_differ_in_fp8(target, rule, code):
    x, steps = values(F32, 39, 0), [(rule, torch.float8_e4m3fn), ("copy", F32)]
    assert (
        run_steps("mi350x" if target != "h100" else target, x, values(F32, 52), *steps)[0] == code
    )


@pytest.mark.parametrize(("rule", "code"), [("divide by scale", 63), ("multiply by inverse", 64)])
def test_dividing_and_multiplying_differ_in_int8(target, rule, code):
    assert (
        run_steps(target, values(F32, 9, 0), values(F32, 18), (rule, F32), ("even", I8))[0] == code
    )


def test_a_subnormal_divisor(target):
    x, y = from_bits(BF16, 3, 0), from_bits(BF16, 1)
    assert run_steps(target, x, y, ("divide", BF16), ("even", I8)).tolist() == [3, 0]


def test_no_reciprocal_is_exact_in_f16(target):
    result = run_steps(
        target, from_bits(F16, 0x11F, 0), values(F16, 82), ("divide", F16), ("copy", F16)
    )
    assert result.view(torch.int16)[0] == 4


def test_a_quotient_of_128_saturates(target):
    x = values(BF16, 3, -3)
    assert run_steps(target, x, x[:1] / 127.5, ("divide", BF16), ("even", I8)).tolist() == [
        127,
        -128,
    ]


def test_an_integer_becomes_bf16_as_its_target_rounds_it(target):
    x = values(torch.int32, 16_842_753, 16_842_752)
    result = run_steps(target, x, UNUSED, ("copy", BF16), ("copy", F32))
    assert result.tolist() == [16_908_288 if target == "h100" else 16_777_216, 16_777_216]


def test_f32_becomes_fp8_in_one_rounding_and_saturates(target):
    x, largest = values(F32, 1.0625001, 500, -torch.inf), 448 if target == "h100" else 240
    result = run_steps(target, x, UNUSED, ("copy", fp8(target)), ("copy", F32))
    assert result.tolist() == [1.125, largest, -largest]


def test_the_two_kinds_of_fp8(target):
    x = from_bits(fp8(target), 0x7E, 0x80)
    result = run_steps(target, x, UNUSED, ("copy", F16), ("copy", F32))
    assert str(result.tolist()) == ("[448.0, -0.0]" if target == "h100" else "[224.0, nan]")
