"""Capture records what ordinary launch code does, and a program then does the same."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from scipy.spatial import distance
from torch.nn.functional import scaled_dot_product_attention as attention
from triton.tools.tensor_descriptor import TensorDescriptor

import opt_fuse
from launch_kernels import (
    chain,
    descriptor_kernel,
    integers,
    scale,
    scale_kernel,
    subtract,
)
from opt_fuse import CaptureError


def through_text(function, *args, **kwargs):
    return opt_fuse.parse(str(opt_fuse.capture(function, *args, **kwargs)))


def test_it_runs_nothing_and_changes_no_argument():
    def in_place(x):
        x.add_(1)
        x[:3].zero_()
        scale(x, out=x)

    x = integers(40)
    program = opt_fuse.capture(in_place, x)
    assert torch.equal(x, integers(40))
    assert program.run(x) is None
    assert x.tolist() == [0, 0, 0, *((integers(40)[3:] + 1) * 2).tolist()]


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_meta_tensors_give_the_same_program(target):
    def function(x, y):
        three = torch.tensor([3] * 38 + [0], dtype=torch.int32, device=y.device)
        three[-1] = 3
        return chain(x[1:], y[1:] + three)

    real = [integers(40), integers(40, seed=1)]
    programs = [
        opt_fuse.capture(function, *tensors, target=target)
        for tensors in (real, [each.to("meta") for each in real])
    ]
    assert [each.launch_count for each in programs] == [2, 2]
    for program in programs:
        assert torch.equal(program.run(*real), real[0][1:] * 2 - real[1][1:] - 3)


def test_a_launch_is_located_at_the_line_that_makes_it():
    def function(x):
        scale_kernel[(1,)](x, x, 2, 8, 1, BLOCK=32)

    line = function.__code__.co_firstlineno + 1
    assert f'loc("{__file__}":{line}:0)' in str(opt_fuse.capture(function, integers(8)))


VIEWS = {
    "slice": lambda t: t[3:17:2, 5],
    "transpose": lambda t: t.t()[4],
    "broadcast": lambda t: t[2, 3:4].expand(9),
    "narrower type": lambda t: t.view(torch.int8)[1, 3:],
    "wider type": lambda t: t[1:].view(torch.int64)[2],
    "wider type after an odd offset": lambda t: t.view(-1)[1:][1:9].view(torch.int64),
    "unsigned": lambda t: t.view(torch.uint8)[0],
    "reshape that copies": lambda t: t.t().reshape(-1),
    "as_strided": lambda t: t.as_strided((5,), (7,), 11),
    "split": lambda t: t.view(-1).chunk(3)[1],
    "detach": lambda t: t.data[0].detach(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_of_arguments_and_of_buffers(name):
    view, x = VIEWS[name], integers(20, 12)

    def function(x):
        return scale(view(x), 3), scale(view(x + 1), 3), view(x * 2)

    results = through_text(function, x).run(x)
    for result, expected in zip(results, (view(x) * 3, view(x + 1) * 3, view(x * 2)), strict=True):
        assert torch.equal(result, expected)


OPERATORS = {
    "flip": lambda t: t.flip(0),
    "cat": lambda t: torch.cat([t, t.new_ones(3), torch.full((2,), 7, dtype=t.dtype)]),
    "two results": lambda t: sum(t.view(4, 10).max(1)),
    "a list of results": lambda t: torch._foreach_add([t, t], 2)[1],
    "index": lambda t: t[torch.arange(9, device=t.device) * 3],
    "cast": lambda t: t.float().clamp(min=float("-inf"), max=7.5).to(torch.bfloat16),
    "out": lambda t: torch.neg(t, out=t.new_empty(0)),
    "keywords": lambda t: torch.div(t, 7, rounding_mode="floor"),
    "inexact fill": lambda t: torch.full((4,), 0.1, dtype=torch.float16) + t[:4],
    "masked write": lambda t: t.clone().masked_fill_(t < 0, 5),
    "pad": lambda t: torch.nn.functional.pad(t, (1, 2)),
    "matmul": lambda t: (t.float().view(2, 4, 5) @ t.float().view(5, 8)).view(-1),
    "literals": lambda t: t.clone().index_put_((torch.tensor([1, 3]),), t.new_tensor(9))[[3, 1, 0]],
    "attention": lambda t: attention(*[t.float().view(1, 1, 5, 8)] * 3).view(-1),
    "no result": lambda t: (torch._assert_async(t.abs().sum() > 0), t)[1],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATORS)
def test_torch_operators_between_launches(name, mode):
    x = integers(40)
    with mode():
        program = through_text(lambda x: scale(OPERATORS[name](scale(x))), x)
        assert torch.equal(program.run(x), OPERATORS[name](x * 2) * 2)


def test_results_keep_their_nesting():
    pair = collections.namedtuple("pair", "first second")

    def function(x):
        y = scale(x)
        return {"one": (y,), 2: [y, None, 1.5, y.dtype], "pair": pair(x, x.shape[0])}

    x = integers(8)
    result = through_text(function, x).run(x)
    assert torch.equal(result["one"][0], x * 2) and type(result["one"]) is tuple
    assert result[2][0] is result["one"][0] and result[2][1:] == [None, 1.5, torch.int32]
    assert result["pair"][0] is x and result["pair"][1] == 8


def test_tensors_in_keywords_lists_and_dataclasses():
    @dataclasses.dataclass
    class Weights:
        bias: torch.Tensor

    def function(xs, factor, *, weights):
        return subtract(chain(*xs, factor), weights.bias)

    a, b, c = (integers(8, seed=seed) for seed in range(3))
    program = through_text(function, [a, b], 5, weights=Weights(c))
    assert torch.equal(program.run(c, b, a), c * 5 - b - a)


def test_a_closure_is_read_when_the_program_runs():
    x, y = integers(8), integers(8, seed=1)
    program = opt_fuse.capture(lambda x: chain(x, y), x).optimize("always")
    y += 1
    assert torch.equal(program.run(x), x * 2 - y)
    parsed = opt_fuse.parse(str(program))
    assert torch.equal(parsed.run(x, *program.captured), x * 2 - y)
    with pytest.raises(opt_fuse.ArgumentError, match="1 tensors of its own"):
        parsed.run(x)


def test_aliased_arguments_see_each_other():
    def function(first, second):
        scale(first, out=first)
        return scale(second)

    base = integers(12)
    program = through_text(function, base[:8], base[4:]).optimize("always")
    expected = base[4:] * torch.tensor([4] * 4 + [2] * 4)
    assert torch.equal(program.run(base[:8], base[4:]), expected)


def tuned_kernel():
    def clear(arguments):
        arguments["total_ptr"].zero_()

    configs = [triton.Config({"BLOCK": size}, pre_hook=clear) for size in (8, 4, 2, 16, 32)]
    prune = {"early_config_prune": lambda configs, named, **_: configs[1:]}

    @triton.autotune(configs, key=["n"], prune_configs_by=prune)
    @triton.heuristics({"EVEN": lambda arguments: arguments["n"] % arguments["BLOCK"] == 0})
    @triton.jit
    def total_kernel(x_ptr, total_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.static_assert(BLOCK > 4)
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + i) if EVEN else tl.load(x_ptr + i, mask=i < n, other=0)
        tl.atomic_add(total_ptr, tl.sum(x))

    def total(x, out):
        total_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))

    return total_kernel, total


@pytest.mark.parametrize(("cached", "programs"), [(None, 3), (0, 5)])
def test_an_autotuner_gives_its_choice_or_its_first_survivor(cached, programs):
    kernel, total = tuned_kernel()
    if cached is not None:
        kernel.cache[40, "torch.int32", "torch.int32"] = kernel.configs[cached]
    x, out = integers(40), torch.tensor([1000], dtype=torch.int32)
    program = opt_fuse.capture(total, x, out)
    assert program.host.launches[0].grid == (programs, 1, 1)
    assert len(kernel.cache) == (cached is not None) and out.item() == 1000
    program.run(x, out)
    assert out.item() == x.sum()


@torch.library.custom_op("capture_test::for_cuda", mutates_args=(), device_types="cuda")
def for_cuda(xs: list[torch.Tensor]) -> torch.Tensor:
    assert xs[0].is_cuda
    return chain(*xs)


@torch.library.triton_op("capture_test::wrapped", mutates_args=())
def wrapped(xs: list[torch.Tensor]) -> torch.Tensor:
    out = torch.empty_like(xs[0])
    torch.library.wrap_triton(scale_kernel)[(1,)](xs[0], out, 2, 8, 1, BLOCK=32)
    return subtract(out, xs[1])


LIBRARY = torch.library.Library("capture_test", "FRAGMENT")
LIBRARY.define("by_library(Tensor[] xs) -> Tensor")
LIBRARY.impl("by_library", lambda xs: chain(*xs), "CUDA")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["for_cuda", "wrapped", "by_library"])
def test_kernels_inside_custom_operators(name, device):
    operator, xs = getattr(torch.ops.capture_test, name), [integers(8), integers(8, seed=1)]
    program = opt_fuse.capture(operator, [each.to(device) for each in xs])
    assert program.launch_count == 2
    assert torch.equal(program.run(*xs), xs[0] * 2 - xs[1])
    with opt_fuse.evaluate_launches():
        assert torch.equal(operator(xs), xs[0] * 2 - xs[1])


@pytest.mark.parametrize("target", ["h100", "a100", "mi300x"])
def test_a_host_tensor_descriptor(target):
    def function(x):
        y = x.new_empty(8, 16)
        descriptor_kernel[(1,)](TensorDescriptor.from_tensor(x[:, 16:], [8, 16]), y)
        return y

    x = integers(12, 32)
    expected = torch.cat([x[8:, 16:], torch.zeros(4, 16, dtype=x.dtype)]) + 1
    assert torch.equal(through_text(function, x, target=target).run(x), expected)


def test_every_kind_of_kernel_argument():
    @triton.jit(noinline=True)
    def negate(value):
        return -value

    @triton.jit
    def kernel(pointers, out_ptr, absent, flag, big, huge, real, empty_ptr):
        total = tl.load(pointers[0]) + tl.load(pointers[1][0]) * pointers[1][1]
        tl.store(out_ptr, tl.where(flag, negate(total), 0).to(tl.int64) + big + huge.to(tl.int64))
        tl.store(out_ptr + 1, (real * 4).to(tl.int64))

    def function(x):
        out = torch.empty(2, dtype=torch.int64, device="cuda")
        nested = (triton.reinterpret(x.view(torch.float32), tl.int32), (x[1:], 3))
        kernel[(1,)](nested, out, None, True, 2**40, 2**64 - 2, 0.75, x[:0])
        return out

    x = integers(4)
    assert through_text(function, x).run(x).tolist() == [2**40 - 2 - int(x[0] + x[1] * 3), 3]


def test_the_cpu_answers_as_the_target_would():
    def function(x):
        with torch.cuda.device(x.device):
            cores = torch.cuda.get_device_properties(0).multi_processor_count
        assert x.is_cuda and triton.runtime.driver.active.get_current_target().arch == "gfx942"
        return scale(x.cuda(), cores)

    x = integers(8)
    assert torch.equal(opt_fuse.capture(function, x, target="mi300x").run(x), x * 304)


def test_other_threads_and_later_code_see_triton_as_it_is():
    run, available, seen = triton.JITFunction.run, torch.cuda.is_available(), []

    def function(x):
        other = threading.Thread(target=lambda: seen.append(torch.cuda.is_available()))
        other.start()
        other.join()
        return scale(x)

    opt_fuse.capture(function, integers(8))
    assert seen == [available] and triton.JITFunction.run is run


def test_a_kernel_handle_that_a_library_keeps():
    def function(x):
        handle = scale_kernel[(1,)](x, x, 2, 8, 1, BLOCK=32)
        handle[1, 1, 1](x, x, 3, 8, 1)

    x = integers(8)
    opt_fuse.capture(function, x).run(x)
    assert torch.equal(x, integers(8) * 6)


def test_tests_of_alignment_and_aliasing_are_allowed():
    def function(x, y):
        return scale(x, 2 if x.data_ptr() % 16 == 0 and x.data_ptr() != y.data_ptr() else 3)

    x, y = integers(9), integers(9)
    assert torch.equal(opt_fuse.capture(function, x, y).run(x, y), x * 2)
    assert torch.equal(opt_fuse.capture(function, x, x).run(x, x), x * 3)
    assert torch.equal(opt_fuse.capture(function, x[1:], y).run(x[1:], y), x[1:] * 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[1:], "launched no Triton kernel"),
        (lambda x: scale(x, x.max().item()), r"test_capture.py:\d+:0: .*\.item\(\)"),
        (lambda x: scale(x) if x[0] > 0 else x, "in a condition"),
        (lambda x: scale(x, x.tolist()[0]), "tolist"),
        (lambda x: scale(x, int(np.asarray(x)[0])), "__array__"),
        (lambda x: scale(x[x > 0]), "not known without running"),
        (lambda x: scale(x, x.data_ptr()), "data_ptr"),
        (lambda x: scale(x, x.data_ptr() % 256), "data_ptr"),
        (lambda x: scale(x, len({x.data_ptr(): 1})), "data_ptr"),
        (lambda x: scale(torch.randn(8)), "random numbers"),
        (lambda x: scale(x.as_strided((4,), (1,), 0)), "outside an argument"),
        (lambda x: scale(x.unsqueeze_(0)[0]), "changes the layout"),
        (lambda x: scale(x, distance.cdist([[0]], [[2]])[0, 0]), r"a C\+\+ extension"),
        (lambda x: setattr(x, "data", scale(x)), r"\.data"),
        (lambda x: (scale(x), object()), "returns a value of type object"),
        (lambda x: scale(x.to_sparse().values()), "not known without|not a plain"),
    ],
)
def test_what_cannot_be_replayed_is_an_error(function, message):
    x = integers(12)[4:]
    with pytest.raises(CaptureError, match=message):
        opt_fuse.capture(function, x)
    assert x.shape == (8,)


def test_an_error_that_the_function_swallows_is_still_one():
    def function(x):
        try:
            factor = x[0].item()
        except Exception:
            factor = 2
        return scale(x, factor)

    with pytest.raises(CaptureError, match="item"):
        opt_fuse.capture(function, integers(8))


def test_keeping_a_tensor_that_was_never_computed_warns():
    kept = []
    with pytest.warns(UserWarning, match="keeps the tensor made here"):
        opt_fuse.capture(lambda x: kept.append(scale(x)), integers(8))
