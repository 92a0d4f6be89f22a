"""The rest of Triton's language, compiled by stock Triton, against torch."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opt_fuse
from opt_fuse.runtime.emulator import CORNERS, Trap

N = tl.constexpr(256)


@pytest.fixture(params=["h100"])
def gpu(request):
    with opt_fuse.evaluate_launches(request.param, executor="emulator") as evaluation:
        yield evaluation


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


@triton.jit
def functions(x, out):
    i = tl.arange(0, N)
    v = tl.load(x + i)
    tl.store(out + i, libdevice.sin(v))
    tl.store(out + N + i, libdevice.pow(tl.abs(v), tl.full([N], 0.75, v.dtype)))
    tl.store(out + 2 * N + i, libdevice.erf(v))
    tl.store(out + 3 * N + i, libdevice.log(tl.abs(v)))
    tl.store(out + 4 * N + i, libdevice.tanh(v))
    tl.store(out + 5 * N + i, libdevice.exp(v))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_library_functions_with_their_slow_paths(gpu, dtype):
    x = normal(256, dtype=dtype) * torch.logspace(-3, 25, 256, dtype=dtype).flip(0).sqrt()
    x[:5] = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 1e30])
    wide, out = x.double(), torch.empty(6, 256, dtype=dtype)
    expected = wide.sin(), wide.abs() ** 0.75, wide.erf(), wide.abs().log(), wide.tanh(), wide.exp()
    limits = torch.finfo(dtype)
    for gpu.stream.settings in CORNERS:
        functions[(1,)](x, out)
        torch.testing.assert_close(
            out,
            torch.stack(expected).to(dtype),
            rtol=6 * limits.eps,
            atol=limits.tiny,
            equal_nan=True,
        )


@triton.jit(noinline=True)
def collatz_steps(n):
    steps = 0
    while n > 1:
        n = tl.where(n % 2 == 0, n // 2, 3 * n + 1)
        steps += 1
    return steps


@triton.jit
def across_lanes(x, out):
    i = tl.arange(0, N)
    v = tl.load(x + tl.program_id(0) * N + i)
    out += tl.program_id(0) * 6 * N + i
    tl.store(out, tl.cumsum(v))
    tl.store(out + N, tl.sort(v))
    tl.store(out + 2 * N, tl.histogram(v, N))
    tl.store(out + 3 * N, tl.gather(v, v, 0))
    tl.store(out + 4 * N, tl.argmax(v, 0))
    tl.store(out + 5 * N, collatz_steps(tl.program_id(0) + 5))


def test_scans_sorts_calls_and_programs_that_diverge(gpu):
    x = torch.randint(256, (3, 256), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    out = torch.empty(3, 6, 256, dtype=torch.int32)
    across_lanes[(3,)](x, out)
    for v, got, steps in zip(x.long(), out, (5, 8, 16), strict=True):
        rows = v.cumsum(0), v.sort().values, v.bincount(minlength=256), v[v]
        assert torch.equal(got[:4], torch.stack(rows))
        assert got[4:].tolist() == [[v.argmax()] * 256, [steps] * 256]


@triton.jit
def accumulate(x, totals, halves, largest, guarded, lock):
    i = tl.arange(0, N)
    v = tl.load(x + tl.program_id(0) * N + i)
    tl.atomic_add(totals + i, v)
    tl.atomic_add(halves + i, v.to(tl.float16))
    tl.atomic_max(largest + i % 8, v)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(guarded + i, tl.load(guarded + i) + v)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_atomics_and_a_lock(gpu):
    x = (normal(5, 256) * 8).round()
    totals, guarded = torch.zeros(2, 256)
    halves, largest = torch.zeros(256, dtype=torch.float16), torch.full((8,), -100.0)
    accumulate[(5,)](x, totals, halves, largest, guarded, torch.zeros(1, dtype=torch.int32))
    for each in (totals, halves.float(), guarded):
        assert torch.equal(each, x.sum(0))
    assert torch.equal(largest, x.view(-1, 8).amax(0))


@triton.jit
def padded_and_added(x, out):
    source = tl.make_tensor_descriptor(x, [10, 24], [24, 1], [16, 32], padding_option="nan")
    target = tl.make_tensor_descriptor(out, [16, 32], [32, 1], [16, 32])
    target.atomic_add([0, 0], source.load([-2, 4]))


def test_a_descriptor_pads_and_reduces():
    x, out = normal(10, 24), torch.ones(16, 32)
    with opt_fuse.evaluate_launches("h100", executor="emulator"):
        padded_and_added[(1,)](x, out)
    expected = torch.nn.functional.pad(x[:, 4:] + 1, (0, 12, 2, 4), value=torch.nan)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit(debug=True)
def asserting(x):
    tl.device_assert(tl.load(x + tl.arange(0, N)) > 0, "not positive")


def test_a_failed_assertion():
    with opt_fuse.evaluate_launches("h100", executor="emulator"):
        asserting[(1,)](torch.ones(256))
        with pytest.raises(Trap):
            asserting[(1,)](torch.arange(256.0))


@triton.jit
def short_fp8_sums(a, c):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(a + at)
    tl.store(c + at, tl.dot(tile, tile.T, max_num_imprecise_acc=32))


def test_triton_leaves_the_wait_for_a_partial_sum_to_ptxas():
    a, c = normal(64, 64).round(), torch.empty(64, 64)
    with opt_fuse.evaluate_launches("h100", executor="emulator"):
        short_fp8_sums[(1,)](a.to(torch.float8_e4m3fn), c)
    assert torch.equal(c, a @ a.T)
