"""What Triton and LLVM compile for gfx942 gives torch's results, and planted faults are caught."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opt_fuse
from amdgcn_code import launch
from opt_fuse.runtime.emulator import (
    CORNERS,
    Deadlock,
    MissingWait,
    Race,
    StrayAccess,
    Trap,
    UnknownInstruction,
)

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def any_bits(dtype, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = count * dtype.itemsize
    return torch.randint(256, (size,), generator=generator, dtype=torch.uint8).view(dtype)


def assert_same(actual, expected):
    """Equal bits, but for which NaN it is."""
    bits = BITS[actual.itemsize]
    differs = (actual.view(bits) != expected.view(bits)) & ~(actual.isnan() & expected.isnan())
    assert not differs.any(), f"{differs.sum()} differ, first at {differs.nonzero()[0]}"


@triton.jit
def divide(x, y, quotient, rest):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    a, b = tl.load(x + at), tl.load(y + at)
    if a.dtype.is_int():
        tl.store(quotient + at, a // b)
        tl.store(rest + at, a % b)
    else:
        tl.store(quotient + at, a / b)
        tl.store(rest + at, tl.sqrt(a) if a.dtype == tl.float64 else tl.sqrt_rn(a.to(tl.float32)))


@pytest.mark.parametrize("settings", CORNERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_division_and_square_roots_round_correctly(dtype, settings):
    limits = torch.finfo(dtype)
    sizes = [0, 1, 3, 2 - limits.eps, limits.max, limits.max / 3, limits.tiny, limits.tiny / 3]
    sizes += [limits.tiny * limits.eps, limits.tiny / limits.eps, torch.inf, torch.nan]
    special = torch.tensor(sizes + [-size for size in sizes], dtype=dtype)
    x, y = any_bits(dtype, 8192), any_bits(dtype, 8192, seed=1)
    x[:576], y[:576] = torch.cartesian_prod(special, special).T
    quotient, root = torch.empty_like(x), torch.empty_like(x)
    launch(divide, (32,), x, y, quotient, root, settings=settings)
    assert_same(quotient, x / y)
    if dtype == torch.float32 and triton.__version__.startswith("3.6"):
        is_large = ~(x.abs() < 2.0**-96)  # That release's `sqrt_rn` does not scale the others up.
        x, root = x[is_large], root[is_large]
    with np.errstate(invalid="ignore"):
        assert_same(root, torch.from_numpy(np.sqrt(x.numpy())))


@pytest.mark.parametrize("settings", CORNERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_division_of_integers(dtype, settings):
    x, y = any_bits(dtype, 2048), any_bits(dtype, 2048, seed=1)
    y >>= torch.arange(2048) % (8 * dtype.itemsize)
    y[(y == 0) | (y == -1)] = 1
    quotient, rest = torch.empty_like(x), torch.empty_like(x)
    launch(divide, (8,), x, y, quotient, rest, settings=settings)
    assert torch.equal(quotient, x.div(y, rounding_mode="trunc"))
    assert torch.equal(rest, x.fmod(y))


@triton.jit
def many_operations(x, y, z):
    at = tl.arange(0, 1024)
    a, b = tl.load(x + at), tl.load(y + at)
    results = (a + b, a - b, a * b, tl.abs(a), tl.minimum(a, b), tl.maximum(tl.minimum(a, 9), 2))
    results += (tl.where(a <= b, a, 3), (a != b).to(a.dtype), a.to(tl.float32), a.to(tl.float16))
    if a.dtype.is_int():
        results += (a >> (b & 7), a << (b & 7), a // 7, a % 10, a * b + a, ~a & b)
    else:
        whole = tl.clamp(a.to(tl.float32), -100, 100)
        results += (whole.to(tl.int8), whole.to(tl.int16), whole.to(tl.int64), a.to(tl.bfloat16))
    for index in tl.static_range(len(results)):
        result = results[index]
        tl.store(z + 1024 * index + at, result if index > 7 else result.to(a.dtype))


@pytest.mark.parametrize(
    "name",
    ["int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"],
)
def test_the_arithmetic_of_every_type(name):
    dtype = getattr(torch, name)
    a, b = any_bits(dtype, 1024), any_bits(dtype, 1024, seed=1)
    if dtype.is_floating_point:
        a, b = (any_bits(torch.int16, 1024, seed).div(321).to(dtype) for seed in (0, 1))
    expected = [a + b, a - b, a * b, abs(a), a.minimum(b), a.clamp(2, 9), a.where(a <= b, 3)]
    expected += [a != b, a.float(), a.half()]
    if dtype.is_floating_point:
        expected += [a.clamp(-100, 100).long()] * 3 + [a.bfloat16()]
    else:
        expected += [a >> (b & 7), a << (b & 7), a.div(7, rounding_mode="trunc"), a.fmod(10)]
        expected += [a * b + a, ~a & b]
    actual = torch.empty(len(expected), 1024, dtype=torch.float64)
    launch(many_operations, (1,), a, b, actual, options={"num_warps": 8})
    for index, each in enumerate(expected):
        assert torch.equal(actual[index], each.double()), index


FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf")},
    **{name: getattr(torch, name) for name in ("rsqrt", "floor", "tanh", "log1p", "atan")},
}


@triton.jit
def apply_functions(x, y):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    a = tl.load(x + at)
    results = (tl.exp(a), tl.exp2(a), tl.log(a), tl.log2(a), tl.sin(a), tl.cos(a), tl.erf(a))
    results += (tl.rsqrt(a), tl.floor(a), libdevice.tanh(a), libdevice.log1p(a), libdevice.atan(a))
    for index in tl.static_range(12):
        tl.store(y + 1024 * index + at, results[index])


@pytest.mark.parametrize("settings", CORNERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_of_every_size_of_number(dtype, settings):
    x = any_bits(dtype, 1024)
    x[:512] = torch.linspace(-20, 20, 512)
    x[:5] = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan])
    x[(x != 0) & (abs(x) < torch.finfo(dtype).tiny)] = 1
    y = torch.empty(12, 1024, dtype=dtype)
    # Contraction breaks the exact sums with which the library reduces a large angle in f64.
    options = {"enable_fp_fusion": dtype != torch.float64}
    launch(apply_functions, (4,), x, y, settings=settings, options=options)
    limits = torch.finfo(dtype)
    for (name, function), actual in zip(FUNCTIONS.items(), y, strict=True):
        # Triton's exp in f32 rounds the product of its argument and log2(e).
        units = 64 if (name, dtype) == ("exp", torch.float32) else 4
        tolerance = {"rtol": units * limits.eps, "atol": limits.tiny, "equal_nan": True}
        expected = function(x.double()).to(dtype)
        torch.testing.assert_close(actual, expected, **tolerance, msg=lambda text, n=name: n + text)


@triton.jit(noinline=True)
def store_doubled(pointer, value):
    tl.store(pointer, 2 * value)


@triton.jit
def table_and_call(x, y):
    at = tl.arange(0, 64)
    tl.store(y + at, libdevice.j0(tl.load(x + at)))
    store_doubled(y + 64 + tl.program_id(1), tl.num_programs(1) + tl.program_id(1))


def test_a_table_of_constants_and_a_call():
    x, y = torch.linspace(0, 12, 64), torch.zeros(67)
    assembly = launch(table_and_call, (1, 3), x, y)
    assert "__ocmltbl" in assembly and "s_swappc" in assembly
    expected = torch.special.bessel_j0(x.double()).float()
    torch.testing.assert_close(y, torch.cat([expected, torch.tensor([6, 8, 10])]))


@triton.jit
def sort_scan_and_count(x, ordered, sums, counts):
    at = tl.arange(0, 512)
    values = tl.load(x + at)
    tl.store(ordered + at, tl.sort(values))
    tl.store(sums + at, tl.cumsum(values, 0))
    tl.store(counts + tl.arange(0, 64), tl.histogram(values & 63, 64))


@pytest.mark.slow
def test_sorting_scanning_and_counting():
    x = any_bits(torch.int32, 512)
    ordered, sums, counts = torch.empty_like(x), torch.empty_like(x), x.new_empty(64)
    launch(sort_scan_and_count, (1,), x, ordered, sums, counts)
    assert torch.equal(ordered, x.sort().values)
    assert torch.equal(sums, x.cumsum(0).int())
    assert torch.equal(counts, (x & 63).bincount().int())


@triton.jit
def multiply(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    left, right = tl.load(a + m * K + k[None, :]), tl.load(b + k[:, None] * N + n)
    tl.store(c + m * N + n, tl.dot(left, right, input_precision=PRECISION))


@pytest.mark.parametrize(
    ("dtype", "m", "n", "precision", "options", "instruction"),
    [
        (torch.float16, 4, 64, None, {}, "v_mfma_f32_4x4x4_16b_f16"),
        (torch.bfloat16, 64, 4, None, {}, "v_mfma_f32_4x4x4_16b_bf16"),
        (torch.float32, 32, 32, "tf32", {}, "_xf32"),
        (torch.float64, 16, 16, None, {}, "v_mfma_f64"),
        (torch.float8_e5m2fnuz, 16, 16, None, {}, "_bf8_bf8"),
        (torch.int8, 2, 8, None, {}, "v_dot4"),
        (torch.float16, 2, 8, None, {}, "v_dot2"),
        (torch.float16, 128, 128, None, {"num_warps": 2, "waves_per_eu": 8}, "scratch_load"),
    ],
)
def test_a_product_by_a_rarer_instruction(dtype, m, n, precision, options, instruction):
    a, b = (any_bits(torch.int8, 64 * size, size).div(32).round() for size in (m, n))
    a, b = a.view(m, 64), b.view(64, n)
    total = {torch.int8: torch.int32, torch.float64: dtype}.get(dtype, torch.float32)
    c, sizes = torch.empty(m, n, dtype=total), {"M": m, "N": n, "K": 64, "PRECISION": precision}
    assert instruction in launch(
        multiply, (1,), a.to(dtype), b.to(dtype), c, options=options, **sizes
    )
    assert torch.equal(c.float(), a @ b)


@triton.jit
def add_under_a_lock(x, locked, atomic, lock):
    at = tl.arange(0, 256)
    values = tl.load(x + 256 * tl.program_id(0) + at)
    tl.atomic_add(atomic + at, values)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(locked + at, tl.load(locked + at) + values)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_programs_add_atomically_and_under_a_lock(dtype):
    x = (any_bits(torch.int8, 9 * 256) >> 4).to(dtype).view(9, 256)
    locked, atomic, lock = x.new_zeros(256), x.new_zeros(256), torch.zeros(1, dtype=torch.int32)
    launch(add_under_a_lock, (9,), x, locked, atomic, lock)
    assert torch.equal(locked, x.sum(0)) and torch.equal(atomic, locked)
    with pytest.raises(Deadlock):
        launch(add_under_a_lock, (9,), x, locked, atomic, lock + 1)


@triton.jit
def checked(x):
    tl.device_assert(tl.load(x) > 0, "not positive")


def test_a_failed_assertion_stops_the_kernel():
    launch(checked, (1,), torch.ones(1), options={"debug": True})
    with pytest.raises(Trap):
        launch(checked, (1,), torch.zeros(1), options={"debug": True})


@triton.jit
def subtract_the_largest(x, y, n):
    at = tl.arange(0, 1024)
    values = tl.load(x + at, at < n, -1e30)
    tl.store(y + at, values - tl.max(values), at < n)


def run_edited(pattern=None, replacement="", n=1000):
    x, y = torch.arange(1000.0).roll(162), torch.zeros(1000)
    edit = pattern and (lambda text: re.sub(pattern, replacement, text))
    launch(subtract_the_largest, (1,), x, y, n, edit=edit)
    return torch.equal(y, x - 999)


def test_a_changed_instruction_changes_the_result():
    assert run_edited()
    assert not run_edited("v_max3?_f32", lambda found: found[0].replace("max", "min"))
    assert not run_edited("row_bcast:15", "row_newbcast:0")


# Triton's cache may hold the same kernel as it was compiled in another checkout.
THIS_FILE = Path(__file__).name


@pytest.mark.parametrize(
    ("fault", "error", "source"),
    [
        ({"pattern": "s_barrier"}, Race, "standard.py"),
        ({"pattern": r"s_waitcnt vmcnt\(\d+\)"}, MissingWait, THIS_FILE),
        ({"pattern": r"s_waitcnt lgkmcnt\(0\)"}, MissingWait, ".py"),
        ({"n": 1001}, StrayAccess, THIS_FILE),
        ({"pattern": "buffer_store", "replacement": "image_store"}, UnknownInstruction, THIS_FILE),
    ],
)
def test_a_planted_fault_is_reported_with_its_line(fault, error, source):
    with pytest.raises(error, match="subtract_the_largest, at '") as raised:
        run_edited(**fault)
    assert raised.value.where.file.endswith(source) and raised.value.where.line


@pytest.mark.parametrize("fusion", [pytest.param("never", marks=pytest.mark.slow), "always"])
def test_the_example_layer(fusion):
    path = Path(__file__).parents[3] / "examples/w8a8_decode.mlir"
    program = opt_fuse.load(path).optimize(fusion, "mi300x")
    x = torch.randn(1, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights, scales = any_bits(torch.int8, 4096 * 4096).view(4096, 4096), torch.rand(4096) / 64
    scale = (x.float().abs().amax() / 127).bfloat16()
    codes = torch.round(x / scale).clamp(-127, 127).int()
    total = np.einsum("nk,k->n", weights.numpy(), codes[0].numpy())
    expected = (torch.from_numpy(total).float() * scale.float() * scales).bfloat16()
    assert torch.equal(program.run(x, weights, scales, executor="emulator")[0], expected)
