"""The scalar ops against torch, and against exact arithmetic on Python's own numbers."""

import bisect
import functools
import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch

from opt_fuse.dialects_ext.numerics.formats import (
    BF16,
    F16,
    F32,
    F64,
    FORMATS,
    I1,
    I8,
    I16,
    I32,
    I64,
)
from opt_fuse.dialects_ext.numerics.scalar_ops import evaluate

RANDOM = np.random.default_rng(0)
FP8 = [FORMATS[name] for name in ("f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ")]


def run(name, operands, source, result=None, **attributes):
    return evaluate(name, attributes, operands, [source] * len(operands), result or source)


def call(symbol, operands, source, result=None):
    return run("tt.extern_elementwise", operands, source, result, symbol=symbol)


def random_bits(format_, count):
    return RANDOM.integers(0, 256, count * format_.bytes, np.uint8).view(format_.numpy)


def to_torch(values, format_):
    return torch.from_numpy(values.view(np.uint8)).view(getattr(torch, format_.torch_name))


def assert_same(actual, expected):
    with np.errstate(invalid="ignore"):
        wanted = expected.double().numpy() if isinstance(expected, torch.Tensor) else expected
        np.testing.assert_array_equal(actual.astype(np.float64), wanted)


@pytest.mark.parametrize("format_", [BF16, F16, F32, F64], ids=str)
@pytest.mark.parametrize(
    ("name", "oracle"),
    {
        **{f"arith.{name}f": getattr(torch, name) for name in ("add", "sub", "mul", "div")},
        "arith.maximumf": torch.maximum,
        "arith.minimumf": torch.minimum,
        "arith.maxnumf": lambda x, y: torch.where(y.isnan() | (x > y), x, y),
        "arith.minnumf": lambda x, y: torch.where(y.isnan() | (x < y), x, y),
        "math.roundeven": torch.round,
        "math.floor": torch.floor,
        "math.ceil": torch.ceil,
        "math.absf": torch.abs,
    }.items(),
)
def test_float_arithmetic_matches_torch(name, oracle, format_):
    operands = [random_bits(format_, 1 << 16) for _ in range(1 if name.startswith("math") else 2)]
    assert_same(run(name, operands, format_), oracle(*[to_torch(x, format_) for x in operands]))


@pytest.mark.parametrize("format_", FP8, ids=str)
def test_every_fp8_byte_reads_as_in_torch(format_):
    values = np.arange(256, dtype=np.uint8).view(format_.numpy)
    assert_same(run("tt.fp_to_fp", [values], format_, F32), to_torch(values, format_))


@functools.cache
def finite_values(format_):
    """The non-negative values in order, as torch reads them. A value's index is its bits."""
    bits = np.arange(1 << (format_.bits - 1), dtype=f"u{format_.bytes}")
    return [x for x in to_torch(bits, format_).double().tolist() if math.isfinite(x)]


def nearest(number, format_, towards_zero=False):
    values = finite_values(format_)
    below = bisect.bisect_right(values, abs(number)) - 1
    if below + 1 < len(values) and not towards_zero:
        excess = 2 * Fraction(abs(number)) - Fraction(values[below]) - Fraction(values[below + 1])
        below += excess > 0 or (excess == 0 and below % 2 == 1)
    return math.copysign(values[below], number)


@pytest.mark.parametrize("source", [F32, F64], ids=str)
@pytest.mark.parametrize("result", [BF16, F16, *FP8], ids=str)
def test_narrowing_rounds_once_at_and_beside_ties(source, result):
    values = np.array(finite_values(result))
    ties = RANDOM.permutation((values[1:] + values[:-1]) / 2)[:300].astype(source.numpy)
    inputs = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    if result.bits == 8:
        inputs = np.append(inputs, np.array([1e9, -np.inf], source.numpy))
    for rounding in (0, 1):
        expected = [nearest(x, result, towards_zero=not rounding) for x in inputs.tolist()]
        assert_same(run("tt.fp_to_fp", [inputs], source, result, rounding=rounding), expected)


@pytest.mark.parametrize("source", [I32, I64], ids=str)
def test_integers_round_once_to_bf16(source):
    numbers = [(tie << place) + by for tie in (257, -259) for place in range(source.bits - 10)
               for by in (-1, 0, 1)]  # fmt: skip
    expected = [nearest(number, BF16) for number in numbers]
    assert_same(run("arith.sitofp", [np.array(numbers)], source, BF16), expected)


@pytest.mark.parametrize("result", [I8, I16, I32, I64], ids=str)
def test_floats_become_integers_by_truncating_and_saturating(result):
    half = 2 ** (result.bits - 1)
    x = np.array([-1.9, 1.9, half, -half, 2.0 * half, np.inf, -np.inf, np.nan])
    expected = [-1, 1, half - 1, -half, half - 1, half - 1, -half, 0]
    assert run("arith.fptosi", [x], F32, result).tolist() == expected
    assert run("arith.fptoui", [x], F32, result).tolist() == [0, 1, -half, 0, -1, -1, 0, 0]


def test_a_fused_multiply_add_rounds_once():
    # The product is a tie in f32, and the addend is too small to survive a sum in f64.
    tie = [np.array([1 + 2.0**-12])] * 2
    assert run("math.fma", [*tie, np.array([2.0**-100])], F32) == 1 + 2.0**-11 + 2.0**-23
    assert run("math.fma", [*tie, np.array([-(2.0**-100)])], F32) == 1 + 2.0**-11
    near_one = [np.array([1 + 2.0**-40])] * 2
    assert run("math.fma", [*near_one, np.array([-1 - 2.0**-39])], F64) == 2.0**-80


def truncated(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize("format_", [I8, I32, I64], ids=str)
def test_integer_ops_match_python(format_):
    size = 1 << format_.bits
    left, right = random_bits(format_, 200), random_bits(format_, 200) >> format_.bits // 2
    left[0], right[right == 0] = -size // 2, -1
    on_signed = {
        **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "minsi": min},
        "divsi": truncated,
        "remsi": lambda a, b: a - b * truncated(a, b),
        "floordivsi": operator.floordiv,
        "ceildivsi": lambda a, b: math.ceil(Fraction(a, b)),
    }
    on_unsigned = {"divui": operator.floordiv, "remui": operator.mod, "maxui": max}
    oracles = {f"arith.{name}": f for name, f in (on_signed | on_unsigned).items()}
    oracles["tt.mulhiui"] = lambda a, b: a * b // size
    for name, oracle in oracles.items():
        pairs = zip(left.tolist(), right.tolist(), strict=True)
        pairs = [(a % size, b % size) if name.endswith("ui") else (a, b) for a, b in pairs]
        actual = run(name, [left, right], format_).tolist()
        assert [x % size for x in actual] == [oracle(*pair) % size for pair in pairs], name


def test_a_true_bit_is_minus_one_when_signed():
    true = [np.array([True])]
    assert run("arith.extsi", true, I1, I32) == -1
    assert run("arith.extui", true, I1, I32) == 1
    assert run("arith.uitofp", true, I1, F32) == 1
    assert not run("arith.addi", true * 2, I1)


def test_every_float_comparison():
    names = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split()  # noqa: SIM905
    for predicate, name in enumerate(names):
        for a, b in itertools.product([1.0, 2.0, math.nan], repeat=2):
            unordered = math.isnan(a + b)
            fixed = {"false": False, "true": True, "ord": not unordered, "uno": unordered}
            if name not in fixed:
                fixed[name] = name[0] == "u" if unordered else getattr(operator, name[1:])(a, b)
            assert run("arith.cmpf", [a, b], BF16, I1, predicate=predicate) == fixed[name]


@pytest.mark.parametrize(
    "name", ["exp", "exp2", "log", "log1p", "tanh", "erf", "erfinv", "rsqrt", "asin", "lgamma"]
)
def test_both_libraries_match_torch(name):
    x = RANDOM.uniform(-1, 1, 500).astype(np.float32)
    expected = getattr(torch, name)(torch.from_numpy(x).double()).float()
    for symbol in (f"__nv_{name}f", f"__ocml_{name}_f32"):
        assert_same(call(symbol, [x], F32), expected)


@pytest.mark.parametrize(
    ("symbol", "operands", "source", "result", "expected"),
    [
        ("__nv_roundf", [-2.5], F32, F32, -3),
        ("__triton_hip_rint", [2.5], F32, F32, 2),
        ("__nv_llrintf", [3.5], F32, I64, 4),
        ("__nv_round", [0.5], F64, F64, 1),
        ("__nv_float2int_rd", [-0.5], F32, I32, -1),
        ("__nv_uint2float_rz", [-1], I32, F32, 2**32 - 256),
        ("__nv_fadd_ru", [1, 2.0**-100], F32, F32, 1 + 2.0**-23),
        ("__nv_fmul_rd", [-(2.0**-100), 2.0**-100], F32, F32, -(2.0**-149)),
        ("__nv_fdiv_rz", [1, 3], F32, F32, 0xAAAAAA / 2**25),
        ("__nv_float_as_int", [1], F32, I32, 0x3F800000),
        ("__nv_isnanf", [math.nan], F32, I32, 1),
        ("__nv_finitef", [math.inf], F32, I32, 0),
        ("__nv_ilogbf", [0.3], F32, I32, -2),
        ("__nv_popc", [-2], I32, I32, 31),
        ("__nv_clz", [5], I32, I32, 29),
        ("__nv_ffs", [12], I32, I32, 3),
        ("__nv_brev", [2], I32, I32, 2**30),
        ("__nv_mulhi", [-(2**30), 8], I32, I32, -2),
        ("__nv_byte_perm", [0x33221100, 0x77665544, 0x1740], I32, I32, 0x11774400),
    ],
)
def test_library_functions_with_known_values(symbol, operands, source, result, expected):
    assert call(symbol, operands, source, result).item() == expected
