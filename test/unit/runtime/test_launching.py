"""The real launch path: Triton's own launcher, over stand-in CUDA and HIP libraries."""

import concurrent.futures
import ctypes
import functools
import gc
import sys

import pytest
import torch
import triton
from opt_fuse.runtime.torch.decorator.first_use import MismatchError
from triton.tools.tensor_descriptor import TensorDescriptor

import opt_fuse
from launch_kernels import (
    chain,
    descriptor_kernel,
    device_descriptor_kernel,
    integers,
    layer,
    linear_oracle,
    scale,
    scale_kernel,
    subtract,
)
from opt_fuse import FallbackWarning, Program
from opt_fuse.kernels import w8a8
from opt_fuse.tools import fuse_run
from stand_in import StandIn

fuse = functools.partial(opt_fuse.fuse, executor="triton", fusion="always", strict=True)
X, Y = integers(40), integers(40, seed=1)


@pytest.fixture(params=["h100", "mi300x"])
def gpu(request):
    with StandIn(request.param) as stand_in:
        yield stand_in


@pytest.fixture
def h100():
    with StandIn("h100") as stand_in:
        yield stand_in


def test_the_stand_in_catches_a_wrong_launch(h100):
    out = torch.zeros_like(X)
    kernel = scale_kernel[(2,)](X, out, 2, 40, 1, BLOCK=32)
    assert torch.equal(out, X * 2)
    kernel[2, 1, 1](X, out, 40, 2, 1, 32)
    assert out[:3].tolist() == [X[0] * 40, X[1] * 40, X[2] * 2]
    with pytest.raises(RuntimeError, match="stand-in driver refused"), h100.using(device=1):
        kernel[2, 1, 1](X, out, 2, 40, 1, 32)
    assert "device, threads and shared bytes" in str(h100.errors.pop())


def test_the_w8a8_chain_is_one_launch(gpu):
    x, w, w_scale = layer(3, 32, 64)
    expected = linear_oracle(x, w, w_scale)
    assert torch.equal(w8a8.linear(x, w, w_scale), expected) and len(gpu.launches) == 3
    linear = fuse(w8a8.linear, verify=False)
    results = [linear(x, w, w_scale), linear(-x, w, w_scale)]
    assert torch.equal(results[0], expected) and torch.equal(results[1], -expected)
    assert len(gpu.launches) == 5 and not gpu.synchronizations
    linear(layer(4, 32, 64)[0][:3], w, w_scale)
    assert len(gpu.loads) == 4


def test_a_new_m_reuses_the_binary(h100):
    linear = fuse(w8a8.linear, verify=False)
    x, w, w_scale = layer(15, 32, 64)
    for m in (11, 13, 15):
        assert torch.equal(linear(x[:m], w, w_scale), linear_oracle(x[:m], w, w_scale))
    assert len(h100.loads) == 1 and linear.cache_info().traces == 3


def test_views_literals_fills_and_torch_operators(gpu):
    def function(x, y):
        padded = torch.full((41,), 7, dtype=x.dtype)
        scale(x.flip(0), out=padded[1:])
        largest, _ = padded[1:].view(8, 5).t().max(1)
        y[:5] += subtract(largest, torch.tensor([1, 2, 3, 4, 5], dtype=x.dtype))
        return padded.view(torch.int16)[1::2], y[1:], (x.view(8, 5).t() + 1)

    with opt_fuse.evaluate_launches():
        expected = function(X, Y.clone())
    program = opt_fuse.capture(function, X, Y, target=gpu.gpu.name).optimize("always")
    for _ in range(2):
        y = Y.clone()
        for result, wanted in zip(program.run(X, y, executor="triton"), expected, strict=True):
            assert torch.equal(result, wanted) and result.stride() == wanted.stride()
        assert torch.equal(y[1:], expected[1])


def test_descriptors_and_scratch_memory(gpu):
    def function(x):
        from_host, on_device = x.new_empty(8, 16), x.new_empty(8, 16)
        descriptor_kernel[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), from_host)
        device_descriptor_kernel[(1,)](x, on_device)
        return from_host, on_device

    x = integers(12, 16)
    expected = torch.cat([x[8:], torch.zeros(4, 16, dtype=x.dtype)]) + 1
    results = opt_fuse.capture(function, x, target=gpu.gpu.name).run(x, executor="triton")
    assert all(torch.equal(each, expected) for each in results)


def test_the_current_stream_and_device(gpu):
    function = fuse(chain, verify=False)
    places = [(0, 0), (0, 7), (1, 9), (0, 8), (1, 0)]
    for device, stream in places:
        with gpu.using(device, stream):
            assert torch.equal(function(X, Y), X * 2 - Y)
    assert [(each.device, each.stream) for each in gpu.launches] == places
    assert len(gpu.loads) == 2


def test_a_profilers_hooks_see_the_launch(h100):
    function, seen = fuse(chain, verify=False), []
    function(X, Y)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.launch_enter_hook = lambda launch: seen.append(launch.get()["name"])
        assert torch.equal(function(X, Y), X * 2 - Y)
    assert seen == [h100.launches[-1].name]


def test_graph_capture(gpu):
    function, x = fuse(chain), X.clone()
    with gpu.graph(gpu.CUDAGraph()) as cold:
        function(x, Y)
    assert len(cold) == 2 and function.cache_info().signatures == 0
    function(x, Y)
    loads = len(gpu.loads)
    with gpu.graph(gpu.CUDAGraph()) as warm:
        result = function(x, Y)
    assert len(warm) == 1 and len(gpu.loads) == loads
    x += 1
    warm.replay()
    assert torch.equal(result, x * 2 - Y)


def test_the_first_use_check_does_not_double_effects(gpu):
    def function(x, total):
        subtract(total, scale(x), out=total)
        x += 1

    x, total, fused = X.float(), Y.float(), fuse(function, fusion="auto")
    state = torch.get_rng_state()
    fused(x, total)
    assert len(gpu.launches) > 7 and torch.equal(state, torch.get_rng_state())
    assert torch.equal(x, X + 1.0) and torch.equal(total, Y - X * 2.0)


def test_a_mismatch_on_random_values_keeps_the_original(h100, monkeypatch, tmp_path, capsys):
    def miscompile(program, *args, **kwargs):
        return opt_fuse.parse(str(program).replace("arith.subf", "arith.addf"))

    monkeypatch.setenv("OPT_FUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Program, "optimize", miscompile)
    zeros, function = torch.zeros(40), fuse(chain, strict=False)
    with pytest.warns(FallbackWarning, match="on random values the fused kernels differ") as caught:
        assert not function(zeros, zeros.clone()).any()
    assert torch.equal(function(X.float(), Y.float()), X * 2.0 - Y)
    (reproducer,) = (tmp_path / "reproducers").iterdir()
    assert str(reproducer) in str(caught[0].message)
    assert fuse_run.main([str(reproducer), "--check", "--executor=triton"]) == 1
    assert "MISMATCH" in capsys.readouterr().out
    with pytest.raises(MismatchError, match="on its arguments"):
        fuse(chain)(X.float(), Y.float())


@pytest.mark.parametrize(
    ("fusion", "fused_cost", "launches"), [("auto", 1.5, 1), ("auto", 3.0, 2), ("always", 3.0, 1)]
)
def test_auto_keeps_the_faster(h100, fusion, fused_cost, launches):
    h100.cost = lambda launch: 1.0 if launch.name.endswith("_kernel") else fused_cost
    function = fuse(chain, fusion=fusion)
    function(X, Y)
    del h100.launches[:]
    assert torch.equal(function(Y, X), Y * 2 - X)
    assert len(h100.launches) == function.program(X, Y).launch_count == launches


def test_an_autotuner_really_tunes_on_a_gpu(h100):
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    tuned = triton.autotune(configs, key=["n"])(scale_kernel)

    @fuse(fusion="never")
    def function(x):
        x += 1
        tuned[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, x, 2, 40, 1)

    h100.cost = lambda launch: 30.0 * launch.grid[0]
    x = X.clone()
    function(x)
    function(x)
    assert torch.equal(x, X * 4 + 6) and h100.launches[-1].grid == (1, 1, 1)
    assert function.cache_info() == (1, 1, 0)


def test_a_kernel_compiled_before_the_capture(h100):
    compiled = scale_kernel[(2,)](X, X.clone(), 2, 40, 1, BLOCK=32)
    x = X.clone()
    opt_fuse.capture(lambda x: compiled[2, 1, 1](x, x, 3, 40, 1, 32), x).run(x)
    assert torch.equal(x, X * 3) and len(h100.launches) == 1


@pytest.mark.parametrize("executor", ["triton", "evaluator"])
def test_eight_threads(h100, executor):
    function = fuse(chain, executor=executor)

    def work(thread):
        with h100.using(stream=thread):
            for step in range(6):
                x, y = (
                    integers(33 + (thread + step) % 3, seed=thread),
                    Y[: 33 + (thread + step) % 3],
                )
                assert torch.equal(function(x, y), x * 2 - y)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert function.cache_info() == (3, 3, 0)


class _HeapCounts(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "free",
            "fast",
            "maps",
            "mapped",
            "unused",
            "fast_bytes",
            "in_use",
            "free_bytes",
            "top",
        ]
    ]


def heap_bytes():
    """What malloc has handed out. Resident size also moves when the kernel joins pages."""
    counts = ctypes.CFUNCTYPE(_HeapCounts)(("mallinfo2", ctypes.CDLL(None)))()
    return counts.in_use + counts.mapped


def test_100000_warm_calls_do_not_grow_memory(h100):
    x, w, w_scale = layer(3, 32, 64)
    linear = fuse(w8a8.linear, verify=False)
    linear(x, w, w_scale)
    h100.set_evaluating(False)
    gc.collect()
    bytes_before, blocks_before = heap_bytes(), sys.getallocatedblocks()
    for _ in range(100_000):
        linear(x, w, w_scale)
    assert h100.launch_count == 100_001
    assert sys.getallocatedblocks() - blocks_before < 100
    assert heap_bytes() - bytes_before < 1_000_000
    held = torch.empty(2_000_000, dtype=torch.int8)
    assert heap_bytes() - bytes_before > len(held) // 2  # The count does see a tensor.


def test_with_no_driver_the_error_says_so():
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(opt_fuse.OptFuseError, match="there is no GPU"):
        opt_fuse.capture(chain, X, Y).run(X, Y, executor="triton")
