"""Matrices of more than 2³¹ elements: optimized on meta tensors, then run at their last rows."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from differential import refusals, to_numpy
from opt_fuse.dialects_ext.bindings import ir, walk
from opt_fuse.dialects_ext.builder import constant
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.runtime.evaluator import Memory, Pointer, PreparedKernel
from user_kernels import matmuls, oracles, quantizers
from user_kernels.oracles import codes, normal

ROWS, WIDTH = 74_900, 28_672
LAST_ROW = 2_147_504_128


@triton.jit
def double_rows(X, Y, K, WIDE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    i = row * K + tl.program_id(1) * 4096 + tl.arange(0, 4096)
    tl.store(Y + i, tl.load(X + i) * 2)


def doubled(x, wide=True):
    y = torch.empty_like(x)
    double_rows[(len(x), x.shape[1] // 4096)](x, y, x.shape[1], wide)
    return y


def run_last_program(program, memories):
    """Evaluate one program of the only launch. Pages that it does not touch are never made."""
    host = program.host
    (launch,) = host.launches
    kernel = kernels_of(program.module)[launch.kernel_name]
    with program.module.context, ir.Location.unknown():
        for op in [op for op in walk(kernel) if op.name == "tt.get_program_id"]:
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(constant(launch.grid[0] - 1, op.result.type))
        roots = [host.view(value).storage for value in host.arguments + host.results]
        pointers = {
            storage: Pointer(Memory(array.reshape(-1).view(np.uint8), written=True), 0)
            for storage, array in zip(roots, memories, strict=True)
        }
        views = [host.view(value) for value in launch.operands]
        arguments = [
            pointers[view.storage] if view else host.scalar(value)
            for view, value in zip(views, launch.operands, strict=True)
        ]
        PreparedKernel(kernel).launch((1, 1, 1), arguments, check_races=False)


def optimize(function, *arguments, target="h100"):
    meta = [torch.empty_like(argument, device="meta") for argument in arguments]
    return opt_fuse.capture(function, *meta, target=target).optimize("always")


def large_input():
    row = normal(1, WIDTH)
    x = np.zeros(ROWS * WIDTH, ml_dtypes.bfloat16)
    x[LAST_ROW:] = to_numpy(row)
    return torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device="meta"), x, row


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_row_74899_is_read_at_its_own_offset(target):
    meta, x, row = large_input()
    program = optimize(lambda x: quantizers.whole_row(doubled(x))[1], meta, target=target)
    # A buffer load takes a 32-bit offset, so only the small output may promise that it fits.
    assert str(program).count("tt.pointer_range") == (target == "mi300x")
    scales = np.zeros(ROWS, np.float32)
    run_last_program(program, [x, scales])
    assert scales[-1] == oracles.quantized(2 * row)[1].item()


def test_a_dot_reads_its_last_row_there_too():
    meta, x, row = large_input()
    w = codes(16, WIDTH)
    program = optimize(lambda x, w: matmuls.backwards(quantizers.whole_row(x)[0], w.t()), meta, w)
    product = np.zeros((ROWS, 16), np.int32)
    run_last_program(program, [x, w.numpy(), product])
    expected = oracles.product(oracles.quantized(row)[0], w.t())
    assert product[-1].tolist() == expected[0].tolist()


def test_row_74899_is_written_at_its_own_offset():
    meta, x, row = large_input()
    program = optimize(lambda x: quantizers.whole_row(doubled(x))[0], meta)
    q = np.zeros(ROWS * WIDTH, np.int8)
    run_last_program(program, [x, q])
    assert q[LAST_ROW:].tolist() == oracles.quantized(2 * row)[0][0].tolist()


def test_an_offset_that_wraps_in_the_original_is_not_repaired():
    meta = large_input()[0]
    program = optimize(lambda x: quantizers.whole_row(doubled(x, wide=False)), meta)
    assert program.launch_count == 2
    (remark,) = refusals(program)
    assert remark.where.file == __file__


@triton.jit
def copy_obscurely(X, Y):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + i, tl.load(X + (i | (i >> 3)) + (i & (i >> 3)) - (i >> 3)))


@pytest.mark.parametrize(("rows", "launches"), [(4, 1), (1 << 17, 2)])
def test_a_launch_past_the_analysis_limit_stays_as_it_was(rows, launches):
    def copied(x):
        y = torch.empty_like(x)
        copy_obscurely[(x.numel() // 1024,)](x, y)
        return doubled(y)

    program = optimize(copied, torch.empty(rows, 4096, device="meta"))
    assert program.launch_count == launches
    assert [remark.name for remark in refusals(program)] == ["analysis-limit"] * (launches - 1)
