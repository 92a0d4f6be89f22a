"""The evaluator and Triton's interpreter run the same kernels on the same arrays."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import triton
import triton.language as tl

from lone_kernels import evaluate_kernel
from opt_fuse.dialects_ext.text.shim import triton_version
from opt_fuse.runtime.evaluator import launch

RANDOM = np.random.default_rng(0)


def integers(*shape, low=-9, high=10, dtype=np.int32):
    """Small whole numbers, whose sums are exact in any order and any float type."""
    return RANDOM.integers(low, high, shape).astype(dtype)


@triton.jit
def swizzled_matmul(a, b, c, m, n, k):
    program = tl.program_id(0)
    in_group = 2 * tl.cdiv(n, 16)
    first = program // in_group * 2
    height = min(tl.cdiv(m, 16) - first, 2)
    rows = (first + program % in_group % height) * 16 + tl.arange(0, 16)
    columns = program % in_group // height * 16 + tl.arange(0, 16)
    depth = tl.arange(0, 32)
    left = a + (rows % m)[:, None] * k + depth[None, :]
    right = b + (columns % n)[:, None] * k + depth[None, :]
    total = tl.zeros((16, 16), c.dtype.element_ty)
    for start in range(0, k, 32):
        inside = depth[None, :] < k - start
        total += tl.dot(tl.load(left, inside, other=0), tl.trans(tl.load(right, inside, other=0)))
        left += 32
        right += 32
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(c + rows[:, None] * n + columns[None, :], total, inside)


@triton.jit
def batched_dot(a, b, c):
    lanes = tl.arange(0, 512).reshape(2, 16, 16) + tl.program_id(0) * 512
    tl.store(c + lanes, tl.dot(tl.load(a + lanes), tl.load(b + lanes % 512)))


@triton.jit
def ragged_rows(x, lengths, out):
    row = tl.program_id(0)
    length = tl.load(lengths + row)
    if length == 0:
        return
    total = tl.zeros((4,), tl.int32)
    for start in range(row % 2, length, 4):
        lanes = start + tl.arange(0, 4)
        values = tl.load(x + row * 32 + lanes, lanes < length, other=1)
        if start % 3 == 0:
            total += values
        else:
            total -= 2 * values
            tl.store(x + row * 32 + start, start)
    if length > 25:
        tl.store(out + row, -1)
        return
    tl.store(out + row, tl.sum(total))


@triton.jit
def collatz(x, out):
    value, steps = tl.load(x + tl.program_id(0)), 0
    while value != 1:
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        steps += 1
    tl.store(out + tl.program_id(0), steps)


@triton.jit(noinline=True)
def stored_if_positive(place, value):
    if value > 0:
        tl.store(place, value)
        return value * 2
    return value - 1


@triton.jit
def calls(x, out):
    program = tl.program_id(0) + 3 * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    result = stored_if_positive(out + program, tl.load(x + program))
    tl.debug_barrier()
    tl.store(x + program, result)


@triton.jit
def affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def reductions_and_scans(x, out):
    lanes = tl.arange(0, 8)
    tile = lanes[:, None] * 8 + lanes[None, :]
    values = tl.load(x + tl.program_id(0) * 64 + tile)
    out += tl.program_id(0) * 256
    tl.store(out + lanes, tl.argmax(values, 1))
    tl.store(out + 8 + lanes, tl.min(values, 0) + tl.sum(values) + tl.sum(tile * 0 + 1, 1))
    tl.store(out + 64 + tile, tl.cumsum(values, 0, reverse=True))
    _, shifts = tl.associative_scan((tile % 3 - 1, values), 1, affine)
    tl.store(out + 128 + tile, shifts)
    tl.store(out + 192 + tile, tl.sort(values, 1))


@triton.jit
def moved_lanes(x, out):
    lanes = tl.arange(0, 32)
    values = tl.load(x + tl.program_id(0) * 32 + lanes)
    out += tl.program_id(0) * 256
    even, odd = tl.split(values.reshape(16, 2))
    tl.store(out + lanes, tl.join(odd, even + tl.arange(0, 16)).reshape(32))
    tl.store(out + 32 + lanes, values.reshape(2, 4, 4).permute(2, 0, 1).reshape(32))
    tl.store(out + 64 + lanes, tl.gather(values, (lanes * 7) % 32, 0) + tl.gather(lanes, values, 0))
    tl.store(out + 96 + lanes, tl.histogram(values, 32, mask=lanes % 3 != 0))
    tl.store(out + 128 + tl.arange(0, 64), tl.interleave(lanes, values))


@triton.jit
def atomics(x, totals, floats):
    lanes = tl.arange(0, 16)
    values = tl.load(x + tl.program_id(0) * 16 + lanes)
    tl.atomic_add(totals + lanes % 4, values, lanes != 5)
    tl.atomic_max(totals + 4 + lanes % 2, values)
    tl.atomic_xor(totals + 6 + lanes % 2, values)
    tl.atomic_add(totals + 8, 1)
    tl.atomic_add(floats + lanes % 2, values.to(tl.float32))
    tl.atomic_min(floats + 2 + lanes % 2, values.to(tl.float32))


@triton.jit
def last_program_adds_up(x, partial, counter, out):
    program = tl.program_id(0)
    tl.store(partial + program, tl.sum(tl.load(x + program * 4 + tl.arange(0, 4))))
    if tl.atomic_add(counter, 1) == 7:
        tl.store(out, tl.sum(tl.load(partial + tl.arange(0, 8))))


@triton.jit
def chosen_pointers(a, b, out):
    program, lanes = tl.program_id(0), tl.arange(0, 4)
    source = a if program % 2 == 0 else b
    words = tl.load(source.to(tl.pointer_type(tl.int32)) + program * 4 + lanes)
    address = out.to(tl.int64) + program * 16
    tl.store(address.to(tl.pointer_type(tl.int32)) + lanes, words)


@triton.jit
def device_descriptors(x, out, m, n):
    source = tl.make_tensor_descriptor(x, [m, n], [32, 1], [8, 16])
    destination = tl.make_tensor_descriptor(out, [m + 1, n], [32, 1], [8, 16])
    corner = [tl.program_id(0) * 8, tl.program_id(1) * 16]
    destination.store(corner, source.load(corner) + 1)


@triton.jit
def integer_arithmetic(x, y, out):
    lanes = tl.arange(0, 256)
    a, b = tl.load(x + lanes), tl.load(y + lanes)
    tl.store(out + lanes, a // b + a % b * (a ^ b) - tl.abs(a))
    tl.store(out + 256 + lanes, (a >> (b & 7)) | (a << (b & 3)))
    tl.store(out + 512 + lanes, tl.where(a < b, tl.maximum(a, b // 2), tl.minimum(a, b * 3)))


@triton.jit
def random_numbers(out):
    lanes = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + lanes, tl.randint(1234, lanes))


@triton.jit
def float_arithmetic(x, y, out):
    lanes = tl.arange(0, 256)
    a, b = tl.load(x + lanes), tl.load(y + lanes)
    tl.store(out + lanes, (a * b - a) / b)
    tl.store(out + 256 + lanes, tl.where(a > b, tl.abs(a), tl.floor(b.to(tl.float32))))
    tl.store(out + 512 + lanes, (a * 9).to(tl.int32) + tl.clamp(a, -0.5, 0.25) + a % b)


def matmul_case(dtype, result):
    a, b = integers(37, 70, dtype=dtype), integers(101, 70, dtype=dtype)
    return swizzled_matmul, (21,), [a, b, np.zeros((37, 101), result), 37, 101, 70]


def integer_case(dtype):
    x, y = RANDOM.integers(0, 256, (2, 256 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    return integer_arithmetic, (1,), [x // 2, y | 1, np.zeros(768, dtype)]


def float_case(dtype):
    x, y = RANDOM.normal(size=(2, 256)).astype(dtype)
    return float_arithmetic, (1,), [x, y, np.zeros(768, dtype)]


def zeros(size, dtype=np.int32):
    return np.zeros(size, dtype)


CASES = [
    matmul_case(np.int8, np.int32),
    matmul_case(np.float16, np.float32),
    matmul_case(np.float32, np.float32),
    (batched_dot, (3,), [*integers(2, 1536, dtype=np.float16), zeros(1536, np.float32)]),
    (ragged_rows, (40,), [integers(40, 32), np.arange(40, dtype=np.int32) % 33, zeros(40)]),
    (collatz, (20,), [integers(20, low=1, high=26), zeros(20)]),
    (calls, (3, 2, 2), [integers(12), zeros(12)]),
    (reductions_and_scans, (3,), [integers(192), zeros(768)]),
    (moved_lanes, (3,), [integers(96, low=0, high=32), zeros(768)]),
    (atomics, (9,), [integers(144), zeros(9), zeros(4, np.float32)]),
    (last_program_adds_up, (8,), [integers(32), zeros(8), zeros(1), zeros(1)]),
    (chosen_pointers, (6,), [*integers(2, 48, dtype=np.int16), zeros(96, np.int8)]),
    (device_descriptors, (2, 2), [integers(16, 32), zeros(512), 11, 20]),
    (random_numbers, (2,), [zeros(128)]),
    *map(integer_case, (np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64)),
    *map(float_case, (np.float16, np.float32, np.float64)),
]


def interpret_every_case():
    import torch

    for kernel, grid, arguments in CASES:
        kernel[grid](*[torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in arguments])
    return [arguments for _, _, arguments in CASES]


@pytest.fixture(scope="module")
def interpreted():
    """Triton chooses between compiling and interpreting on import, so this takes a process."""
    if triton_version() < (3, 7) and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6 cannot run loops with NumPy 2.4")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return pickle.loads(subprocess.check_output([sys.executable, __file__], env=environment))


@pytest.mark.parametrize("case", range(len(CASES)), ids=[case[0].__name__ for case in CASES])
@pytest.mark.parametrize("lanes_per_batch", [launch.LANES_PER_BATCH, 100])
def test_same_as_the_interpreter(case, lanes_per_batch, interpreted, monkeypatch):
    monkeypatch.setattr(launch, "LANES_PER_BATCH", lanes_per_batch)
    kernel, grid, before = CASES[case]
    after = copy.deepcopy(before)
    evaluate_kernel(kernel, grid, *after)
    assert not all(map(np.array_equal, before, after))
    for actual, expected in zip(after, interpreted[case], strict=True):
        np.testing.assert_array_equal(actual, expected)


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(interpret_every_case()))
