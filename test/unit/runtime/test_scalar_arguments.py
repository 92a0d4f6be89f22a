"""A typed scalar reaches every executor with the bits that Triton's own launcher gives it."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.text.shim import triton_version
from opt_fuse.runtime.evaluator import EvaluationError, Memory, Pointer, evaluate_launch
from opt_fuse.runtime.jax.custom_call import _bits
from stand_in import StandIn


@triton.jit
def _keep(
    reals,
    integers,
    bf16: tl.bfloat16,
    f16: tl.float16,
    f32: tl.float32,
    f64: tl.float64,
    u1: tl.int1,
    i8: tl.int8,
    u8: tl.uint8,
    i16: tl.int16,
    u16: tl.uint16,
    i32: tl.int32,
    u32: tl.uint32,
    i64: tl.int64,
    u64: tl.uint64,
):
    floats = (bf16, f16, f32, f64)
    for i in tl.static_range(4):
        tl.store(reals + i, floats[i].to(tl.float64))
    whole = (u1, i8, u8, i16, u16, i32, u32, i64, u64)
    for i in tl.static_range(9):
        tl.store(integers + i, whole[i].to(tl.int64))


@triton.jit
def _copy(x, y, n: tl.constexpr):
    i = tl.arange(0, 16)
    tl.store(y + i, tl.load(x + i, i < n), i < n)


def _function(scalars):
    def run(x):
        reals, integers = x.new_empty(4), x.new_empty(9, dtype=torch.int64)
        results = torch.empty_like(reals), torch.empty_like(integers)
        _keep[(1,)](reals, integers, *scalars)
        _copy[(1,)](reals, results[0], 4)
        _copy[(1,)](integers, results[1], 9)
        return results

    return run


_X = torch.zeros(1, dtype=torch.float64)
_CASES = [
    (
        [1.1, 1 + 2**-11 + 2**-40, 0.1, 0.1,
         False, 200, 601, -40001, 70001, 2**31 + 1, 2**33 + 5, -7, 2**64 - 1],
        [1.09375, 1 + 2**-10, float(np.float32(0.1)), 0.1],
        [0, -56, 89, 25535, 4465, 1 - 2**31, 5, -7, -1],
    ),
    (
        [-2 + 2**-30, -math.inf, 1e39, 3, True, -129, 255, 3, 65535, -3, 2**32 - 1, 2**63 - 1, 3],
        [-2.0, -math.inf, math.inf, 3.0],
        [1, 127, 255, 3, 65535, -3, 2**32 - 1, 2**63 - 1, 3],
    ),
]  # fmt: skip


def _lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize(("scalars", "reals", "integers"), _CASES)
def test_every_executor_agrees_with_tritons_launcher(target, scalars, reals, integers):
    function, expected = _function(scalars), [reals, integers]
    program = opt_fuse.parse(str(opt_fuse.capture(function, _X, target=target)))
    fused = program.optimize("always")
    assert fused.launch_count == 1
    with StandIn(target):
        if triton_version() >= (3, 7):  # Before, its launcher rejects an i8 or i16 that wraps.
            assert _lists(function(_X)) == expected
        for each in (program, fused):
            assert _lists(each.run(_X, executor="triton")) == expected
    with opt_fuse.evaluate_launches(target):
        assert _lists(function(_X)) == expected
    for each in (program, fused):
        assert _lists(each.run(_X)) == expected
        assert _lists(each.run(_X, executor="emulator")) == expected


@pytest.mark.parametrize(("scalars", "reals", "integers"), _CASES)
def test_an_xla_call_holds_the_same_bits(scalars, reals, integers):
    program = opt_fuse.capture(_function(scalars), _X, target="h100")
    (launch, *_), expected = program.host_plan.launches, reals + integers
    for scalar, wanted in zip(launch.arguments[2:], expected, strict=True):
        element = scalar.format.numpy
        slot = _bits(scalar).to_bytes(8, "little", signed=True)
        assert slot[: element.itemsize] == np.array(wanted).astype(element).tobytes()


def test_the_evaluator_converts_what_it_is_given():
    scalars, *expected = _CASES[0]
    program = opt_fuse.capture(_function(scalars), _X, target="h100")
    results = np.zeros(4), np.zeros(9, np.int64)
    pointers = [Pointer(Memory(each.view(np.uint8))) for each in results]
    with program.module.context:
        kernel = kernels_of(program.module)["_keep"]
        evaluate_launch(kernel, [1], [*pointers, *scalars])
        assert _lists(results) == expected
        with pytest.raises(EvaluationError, match=r"cannot take 0\.5 as argument 14"):
            evaluate_launch(kernel, [1], [*pointers, *scalars[:-1], 0.5])


@pytest.mark.parametrize(
    ("position", "value"), [(1, 1e6), (2, "1.5"), (5, 1.5), (6, -1), (11, 2**63), (12, -1)]
)
def test_what_the_launcher_rejects_is_not_captured(position, value):
    scalars = list(_CASES[1][0])
    scalars[position] = value
    with StandIn("h100"), pytest.raises((TypeError, OverflowError)):
        _function(scalars)(_X)
    with pytest.raises(opt_fuse.CaptureError, match="it passes"):
        opt_fuse.capture(_function(scalars), _X, target="h100")


def test_a_tensor_given_as_a_scalar_is_not_baked_in():
    def run(x):
        return _function([x[0], *_CASES[1][0][1:]])(x)

    with pytest.raises(opt_fuse.CaptureError):
        opt_fuse.capture(run, _X, target="h100")
