"""Every dividend against a few hundred divisors. `make check-division` takes all of them."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from exact_division import EVERY_BF16, FORMS, evaluated_quotients, exact_quotients, wrong_pairs
from lone_kernels import evaluate_module, module_of, public_kernel
from opt_fuse.passes import legalize_bf16_div
from opt_fuse.passes.legalize_bf16_div import LegalizeBf16Div
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.targets.compile import compile_kernel
from opt_fuse.targets.gpus import gpu_named

ZERO_AND_SUBNORMALS = [0, 1, 2, 3, 0x1F, 0x20, 0x21, 0x7F]
AROUND_THE_GUARDS = [0x80, 0x81, 0x7E7F, 0x7E80, 0x7E81, 0x7F00]
LARGEST_INFINITY_AND_NAN = [0x7F7E, 0x7F7F, 0x7F80, 0x7F81, 0x7FC0, 0x7FFF]
WITH_SUBNORMAL_TIES = [0x40C0, 0x4120, 0x4160, 0x7F40]
EDGES = np.array(
    ZERO_AND_SUBNORMALS + AROUND_THE_GUARDS + LARGEST_INFINITY_AND_NAN + WITH_SUBNORMAL_TIES,
    np.uint16,
)
DIVISORS = np.concatenate(
    [
        EDGES,
        EDGES | 0x8000,
        0x4300 + np.arange(128, dtype=np.uint16),  # Every significand.
        np.random.default_rng(0).integers(0, 1 << 16, 128, np.uint16),
    ]
)


@pytest.fixture(scope="module")
def expected():
    return exact_quotients(DIVISORS)


def test_the_integer_oracle_agrees_with_torch(expected):
    dividends, divisors = (torch.from_numpy(x).view(torch.bfloat16) for x in (EVERY_BF16, DIVISORS))
    quotients = (dividends / divisors[:, None]).view(torch.uint16).numpy()
    assert wrong_pairs(DIVISORS, quotients, expected).tolist() == []


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_dividend(form, expected):
    assert wrong_pairs(DIVISORS, evaluated_quotients(DIVISORS, *form), expected).tolist() == []


def test_every_dividend_over_constants(expected):
    for row in [*range(2 * len(EDGES)), *range(2 * len(EDGES), len(DIVISORS), 8)]:
        divisor = DIVISORS[row : row + 1]
        actual = evaluated_quotients(divisor, int(divisor[0]), "h100", 2)
        assert wrong_pairs(divisor, actual, expected[row : row + 1]).tolist() == []


def test_the_check_catches_a_reciprocal_with_no_guard(monkeypatch):
    monkeypatch.setattr(legalize_bf16_div, "_UP", 1)
    actual = evaluated_quotients(EDGES, "shared", "mi250x", 0)
    assert [0x0003, 0x0001] in wrong_pairs(EDGES, actual, exact_quotients(EDGES)).tolist()


def test_the_check_catches_an_approximate_division_that_is_not_corrected():
    actual = evaluated_quotients(EDGES, "per-lane", "mi300x", 2)
    assert len(wrong_pairs(EDGES, actual, exact_quotients(EDGES)))


@triton.jit
def divide_tiles(x, scales, out, HOW: tl.constexpr):
    rows, columns = tl.arange(0, 8), tl.arange(0, 8)
    scale = tl.load(scales + rows)
    for start in range(0, 128, 64):
        places = start + rows[:, None] * 8 + columns[None, :]
        tile = tl.load(x + places)
        if HOW == "rows":
            quotient = tile / scale[:, None]
        if HOW == "columns":
            quotient = tile / tl.broadcast_to(scale[:, None], (8, 8)).T
        if HOW == "groups":
            groups = tl.broadcast_to(scale[:, None], (8, 8)).reshape(64)
            quotient = (tile.reshape(64) / groups).reshape(8, 8)
        tl.store(out + places, quotient.to(tl.bfloat16))


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("how", ["rows", "columns", "groups"])
def test_each_lane_meets_its_own_reciprocal(how, target):
    module = module_of(divide_tiles, ["*bf16"] * 3, target, HOW=how)
    report = run_pipeline(module, [LegalizeBf16Div()], target)
    assert [remark.name for remark in report.remarks] == ["reciprocal"]
    x = torch.linspace(-5, 5, 128).bfloat16().reshape(2, 8, 8)
    scales = torch.tensor([3, 1e-39, -7, 2e38, 0, 0.1, torch.inf, 11]).bfloat16()
    out = torch.zeros_like(x)
    arrays = [t.view(torch.uint16).numpy().view(ml_dtypes.bfloat16) for t in (x, scales, out)]
    evaluate_module(module, [1], *arrays)
    wanted = x / (scales if how == "columns" else scales[:, None])
    torch.testing.assert_close(out, wanted, rtol=0, atol=0)


@triton.jit
def divide_lanes(x, y, out):
    tl.store(out, (tl.load(x) / tl.load(y)).to(tl.bfloat16))


@pytest.mark.parametrize("target", ["a100", "h100", "b200"])
def test_ptxas_keeps_the_two_scalings_that_restore_ties(target):
    module = module_of(divide_lanes, ["*bf16"] * 3, target)
    run_pipeline(module, [LegalizeBf16Div()], target)
    code = compile_kernel(public_kernel(module), gpu_named(target), {}).listing.instructions
    factors = [each.operands.rpartition(" ")[2] for each in code if each.opcode == "FMUL"]
    assert factors[-2:] == ["0.0625", "16"]
