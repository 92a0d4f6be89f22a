"""What the back end could do across a former store and load, judged by running compiled code."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opt_fuse
from compiled import compiled_mismatches
from opt_fuse.dialects_ext.numerics.library_calls import FENCES
from opt_fuse.passes.emission import shields
from opt_fuse.targets.gpus import gpu_named

BF16, F16, F32, I32 = torch.bfloat16, torch.float16, torch.float32, torch.int32
ABOVE_A_TIE = 2**24 + 2**16 + 1
"""f32 rounds this to a tie of bf16, which then goes down. In one step it goes up."""


@triton.jit
def _convert(x, y):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i).to(y.dtype.element_ty))


@triton.jit
def _pass_on(x, same, y, zero, HOW: tl.constexpr):
    i = tl.arange(0, 64)
    value = tl.load(x + i)
    if HOW == "maximum with itself":
        value = tl.maximum(value, tl.load(same + i))
    elif HOW == "two negations":
        value = -(-value)  # noqa: B002
    elif HOW == "maximum of copies":
        value = tl.max(tl.load(x + i[None, :] + tl.zeros((2, 1), tl.int32)), 0)
    elif HOW == "branch not taken" and zero:
        value += 1.0
    elif HOW == "by way of f64":
        value = value.to(tl.float64)
    tl.store(y + i, value.to(tl.bfloat16))


def _through_f32(how, target="h100"):
    def chain(x):
        middle, result = torch.empty(64), torch.empty(64, dtype=BF16)
        _convert[(1,)](x, middle)
        _pass_on[(1,)](middle, middle, result, 0, how)
        return result

    x = torch.tensor([ABOVE_A_TIE, -ABOVE_A_TIE, 3, 2**31 - 1], dtype=I32).repeat(16)
    return opt_fuse.capture(chain, x, target=target), x


@pytest.mark.parametrize(
    "how",
    [
        "at once",
        "maximum with itself",
        "two negations",
        "maximum of copies",
        "branch not taken",
        "by way of f64",
    ],
)
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_a_stored_f32_is_rounded_again(how, target):
    original, x = _through_f32(how, target)
    fused = original.optimize("always", inline_asm=False)
    assert fused.launch_count == 1 and fused.guarantees[0].exact
    assert "inline_asm" not in str(fused)
    assert torch.equal(fused.run(x, executor="emulator"), x.float().bfloat16())


@triton.jit
def _square_first(x, y):
    tl.store(y, tl.load(x) * tl.load(x))


@triton.jit
def _add_first(x, first, y):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i) + tl.load(first))


@pytest.mark.parametrize("dtype", [F16, BF16, F32, torch.float64])
@pytest.mark.parametrize(("emitted_for", "target"), [("h100", "mi300x"), ("mi300x", "h100")])
def test_a_stored_product_that_all_lanes_share_is_rounded_on_the_other_vendor(
    emitted_for, target, dtype
):
    def chain(x):
        square, result = x.new_empty(1), torch.empty_like(x)
        _square_first[(1,)](x, square)
        _add_first[(1,)](x, square, result)
        return result

    x = -torch.linspace(1.1, 1.3, 64, dtype=dtype)
    fused = opt_fuse.capture(chain, x, target=emitted_for).optimize("always")
    assert (FENCES[gpu_named(emitted_for).arch.backend] in str(fused)) == (dtype.itemsize > 2)
    moved = fused.optimize("never", target)
    assert torch.equal(moved.run(x, executor="emulator"), x + x[0] * x[0])


def test_without_the_fence_it_is_rounded_once(monkeypatch):
    monkeypatch.setattr(shields, "shielded_operands", lambda node: node.operands)
    original, x = _through_f32("maximum with itself")
    assert original.optimize("always").run(x, executor="emulator")[0] == 2**24 + 2**17


def test_a_value_that_was_rounded_to_be_stored_needs_no_fence():
    def chain(x):
        middle, result = torch.empty(64, dtype=BF16), torch.empty(64, dtype=F16)
        _convert[(1,)](x, middle)
        _convert[(1,)](middle, result)
        return result

    fused = opt_fuse.capture(chain, torch.ones(64), target="h100").optimize("always")
    assert fused.launch_count == 1 and "fence" not in str(fused)


@triton.jit
def _round_after_broadcast(x, y):
    i = tl.arange(0, 32)
    pairs = tl.broadcast_to(tl.load(x + i).to(tl.float32)[:, None], (32, 2))
    tl.store(y + 2 * i[:, None] + tl.arange(0, 2)[None, :], pairs.to(tl.bfloat16))


def _then_copied(launch, dtype, *tensors, target="h100", count=64):
    """A program of one launch into `dtype`, and a copy of its result to merge it with."""

    def chain(*tensors):
        middle, result = torch.empty(2, count, dtype=dtype)[0], torch.empty(count, dtype=dtype)
        launch(*tensors, middle)
        _copy[(count // 64,)](middle, result)
        return result

    original = opt_fuse.capture(chain, *tensors, target=target)
    fused = original.optimize("always")
    assert fused.launch_count == 1
    return original, fused


@triton.jit
def _copy(x, y):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i))


def test_two_roundings_that_their_own_kernel_may_fold_are_not_called_exact():
    x = torch.full((32,), ABOVE_A_TIE, dtype=I32)
    original, fused = _then_copied(_round_after_broadcast[(1,)], BF16, x)
    assert "in one step or in two" in str(fused.guarantees[0])
    for program in (original, fused):
        assert program.run(x, executor="emulator")[0].item() in (2**24, 2**24 + 2**17)


@triton.jit
def _call(x, y, NAME: tl.constexpr):
    i = tl.arange(0, 64)
    value = tl.load(x + i)
    if NAME == "exp":
        value = tl.exp(value)
    elif NAME == "exp2":
        value = tl.exp2(value)
    elif NAME == "round of a product":
        value = libdevice.round(value * 1.1)
    elif NAME == "round":
        value = libdevice.round(value)
    elif NAME == "fdim of a product":
        value = libdevice.fdim(value * 1.1, value)
    elif NAME == "sum with a fast quotient":
        value += libdevice.fast_dividef(1.1, value)
    tl.store(y + i, value)


@pytest.mark.parametrize(
    ("name", "dtype", "exact_on"),
    [
        ("exp", F32, {"h100"}),
        ("exp2", F32, {"h100", "mi300x"}),
        ("exp2", torch.float64, set()),
        ("round of a product", F32, {"h100"}),
        ("round", F32, {"h100", "mi300x"}),
        ("fdim of a product", F32, set()),
        ("sum with a fast quotient", F32, set()),
    ],
)
def test_a_function_is_exact_only_where_contraction_cannot_change_it(name, dtype, exact_on):
    x = torch.ones(64, dtype=dtype)
    original, fused = _then_copied(lambda x, y: _call[(1,)](x, y, name), dtype, x)
    assert fused.guarantees[0].exact == ("h100" in exact_on)
    for program in (original, opt_fuse.parse(str(fused))):
        assert program.optimize("always", "mi300x").guarantees[0].exact == ("mi300x" in exact_on)


def test_exp_is_exact_on_amd_where_its_kernel_did_not_contract():
    def launch(x, y):
        _call[(1,)](x, y, "exp", enable_fp_fusion=False)

    assert _then_copied(launch, F32, torch.ones(64), target="mi300x")[1].guarantees[0].exact


@triton.jit
def _dot_from(a, start, y, DEPTH: tl.constexpr, FROM_ZERO: tl.constexpr):
    i, k = tl.arange(0, 16), tl.arange(0, 512)
    at = i[:, None] * 16 + i[None, :]
    total = tl.zeros((16, 16), tl.int32) if FROM_ZERO else tl.load(start + at)
    for step in range(0, DEPTH, 512):
        rows = tl.load(a + i[:, None] * DEPTH + step + k[None, :])
        total = tl.dot(rows, tl.trans(rows), total, out_dtype=tl.int32)
    tl.store(y + at, total + tl.load(start + at) if FROM_ZERO else total)


def _int8_dot(depth, from_zero):
    tensors = torch.full((16, depth), -128, dtype=torch.int8), torch.full((256,), 2**31 - 9).int()

    def launch(a, start, y):
        _dot_from[(1,)](a, start, y, depth, from_zero)

    return *_then_copied(launch, I32, *tensors, count=256), tensors


def test_an_add_after_an_int8_dot_wraps_and_is_exact():
    _, fused, tensors = _int8_dot(1024, from_zero=True)
    assert fused.guarantees[0].exact
    assert fused.run(*tensors, executor="emulator")[0] == 1024 * 2**14 - 9 - 2**31


def test_an_int8_dot_that_may_saturate_is_not_called_exact():
    original, fused, tensors = _int8_dot(1024, from_zero=False)
    for executor in ("emulator", "evaluator"):
        assert original.run(*tensors, executor=executor)[0] == 2**31 - 1
    for program in (fused, _int8_dot(2**17, from_zero=True)[1]):
        assert "may saturate" in str(program.guarantees[0])


def test_a_dot_that_may_saturate_loosens_only_what_it_reaches():
    def chain(a, x):
        start, y = torch.empty(256, dtype=I32), torch.empty(256, dtype=I32)
        _count_from[(1,)](x, start)
        _dot_from[(1,)](a, start, y, 512, False)
        return start, y

    original = opt_fuse.capture(
        chain, torch.ones(16, 512, dtype=torch.int8), torch.ones(1, dtype=I32)
    )
    fused = original.optimize("always")
    assert (fused.launch_count, [each.exact for each in fused.guarantees]) == (1, [True, False])


@triton.jit
def _count_from(x, y):
    tl.store(y + tl.arange(0, 256), tl.load(x) + tl.arange(0, 256))


def test_an_emitted_dot_that_is_long_enough_to_overflow_wraps():
    _, fused, tensors = _int8_dot(2**17, from_zero=True)
    assert fused.run(*tensors)[0] == -9


@triton.jit
def _to_half(x, y, codes, HOW: tl.constexpr, WITH_FP8: tl.constexpr):
    i = tl.arange(0, 64)
    value = tl.load(x + i)
    if WITH_FP8:
        tl.store(codes + i, value.to(codes.dtype.element_ty))
    if HOW == "product":
        value = (value / 16).to(tl.float16) * 16
    elif HOW == "integer":
        value = tl.where(tl.abs(value) < 1e9, value, 0.0).to(tl.int32)
    tl.store(y + i, value.to(tl.float16))


@triton.jit
def _widen(x, y, codes, WITH_FP8: tl.constexpr):
    i = tl.arange(0, 64)
    value = tl.load(x + i).to(tl.float32)
    if WITH_FP8:
        tl.store(codes + i, value.to(codes.dtype.element_ty))
    tl.store(y + i, value)


@pytest.mark.parametrize("how", ["rounding", "product", "integer"])
@pytest.mark.parametrize("fp8_in", ["first, unused", "first", "second"])
def test_f16_overflows_on_amd_as_it_did_in_its_own_kernel(how, fp8_in):
    def chain(x):
        half, result = torch.empty(64, dtype=F16), torch.empty(64)
        codes = torch.empty(64, dtype=torch.float8_e4m3fnuz)
        _to_half[(1,)](x, half, codes, how, fp8_in != "second")
        _widen[(1,)](half, result, codes, fp8_in == "second")
        return (result,) if "unused" in fp8_in else (result, codes)

    x = torch.tensor([65519, 65520, -120000, 3, 0, math.inf, -math.inf, math.nan]).repeat(8)
    large = math.inf if fp8_in == "second" else 65504
    special = [0, 0, 0] if how == "integer" else [math.inf, -math.inf, math.nan]
    expected = torch.tensor([65504, large, -large, 3, 0, *special], dtype=F32).repeat(8)
    original = opt_fuse.capture(chain, x, target="mi300x")
    fused = original.optimize("always")
    moved = opt_fuse.parse(str(original.optimize("always", "h100"))).optimize("never", "mi300x")
    for program in (original, fused, moved):
        assert program is original or (program.launch_count == 1 and program.guarantees[0].exact)
        for executor in ("evaluator", "emulator"):
            result = program.run(x, executor=executor)[0]
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def _always_three(x, same, y, zero, HOW: tl.constexpr):
    i = tl.arange(0, 64)
    value = tl.load(x + i)
    if HOW == "times zero":
        value = value * zero + 3
    elif HOW == "less itself":
        value = value - tl.load(same + i) + 3
    else:
        value = tl.minimum(tl.maximum(value, zero + 3), zero + 3)
    tl.store(y + i, value)


@triton.jit
def _divide(x, divisor, y, IN_A_LOOP: tl.constexpr):
    i = tl.arange(0, 64)
    value = tl.load(x + i) / tl.load(divisor + i)
    if IN_A_LOOP:
        for k in range(3, 5):
            value /= k
    tl.store(y + i, value)


def _divided_by_three(how, in_a_loop):
    def chain(x, numbers):
        three, result = torch.empty_like(numbers), torch.empty_like(x)
        _always_three[(1,)](numbers, numbers, three, 0, how)
        _divide[(1,)](x, three, result, in_a_loop)
        return result

    arguments = torch.linspace(1, 2, 64), torch.arange(64, dtype=I32)
    original = opt_fuse.capture(chain, *arguments, target="h100")
    fused = original.optimize("always")
    assert fused.launch_count == 1
    assert not compiled_mismatches(original, fused, arguments)
    return fused


@pytest.mark.parametrize("how", ["times zero", "less itself", "clamped"])
def test_a_stored_divisor_does_not_fold_to_a_constant(how):
    assert _divided_by_three(how, in_a_loop=False).guarantees[0].exact


def test_a_division_by_the_counter_of_a_loop_that_may_be_unrolled_is_bounded():
    assert "unrolled" in str(_divided_by_three("times zero", in_a_loop=True).guarantees[0])
