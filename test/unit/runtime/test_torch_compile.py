"""`torch.compile(fullgraph=True)` around a fused function."""

import functools
import threading

import pytest
import torch
import triton

import opt_fuse
from launch_kernels import chain, integers, scale, scale_kernel, subtract

fused_chain = opt_fuse.fuse(chain, fusion="always", strict=True)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    fused_chain.cache_clear()


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request):
    return functools.partial(torch.compile, fullgraph=True, backend=request.param)


def test_more_sizes_than_dynamo_would_recompile_for(compiled):
    function = compiled(lambda x, y: fused_chain(x + 1, y=y, factor=len(x)) + 3)
    for n in range(2, 12):
        x, y = integers(n), integers(n, seed=1)
        assert torch.equal(function(x, y), (x + 1) * n - y + 3)
    assert fused_chain.cache_info() == (10, 10, 0)


def test_the_fused_function_itself():
    x, y = integers(8).float(), integers(8, seed=1).float()
    function = torch.compile(fused_chain, fullgraph=True, backend="eager")
    for factor in (0.5, 1.5, 2.5):
        assert torch.equal(function(x, y, factor), x * factor - y)


def test_in_place_writes_are_ordered_with_the_graph(compiled):
    @opt_fuse.fuse(strict=True)
    def step(x, out):
        return {"out": scale(x, out=out), "more": [subtract(out, x), None]}

    def outer(x, out):
        before = out + 0
        result = step(x, out)
        return before, result["out"] + 1, result["more"][0], result["more"][1]

    x, out = integers(8), integers(8, seed=1)
    before, after, more, none = compiled(outer)(x, out)
    assert torch.equal(before, integers(8, seed=1)) and torch.equal(out, x * 2)
    assert torch.equal(after, x * 2 + 1) and torch.equal(more, x) and none is None


def test_the_state_of_modules_and_closures(compiled):
    bias = integers(8, seed=2)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", integers(8, seed=1))

        @opt_fuse.fuse(strict=True)
        def accumulate(self, x):
            subtract(self.total, chain(x, bias), out=self.total)

        def forward(self, x):
            self.total += 1
            bias.add_(2)
            self.accumulate(x)
            return self.total * 1

    module, x = Layer(), integers(8)
    function = compiled(module)
    for _ in range(2):
        expected, next_bias = module.total + 1 - (x * 2 - bias - 2), bias + 2
        assert torch.equal(function(x), expected) and torch.equal(module.total, expected)
        assert torch.equal(bias, next_bias)
        module.total = integers(8, seed=3)


def test_a_result_that_is_a_view(compiled):
    function = opt_fuse.fuse(lambda x: (scale(x).view(2, 4), scale(x)[2:]), strict=True)
    x = integers(8)
    results = compiled(lambda x: [each + 1 for each in function(x)])(x)
    for result, expected in zip(results, (x.view(2, 4) * 2, x[2:] * 2), strict=True):
        assert torch.equal(result, expected + 1)


def test_objects_and_settings_that_the_graph_makes(compiled):
    class Settings:
        def __init__(self, factor):
            self.factor = factor

    settings, x = Settings(2), integers(8)
    by_setting = opt_fuse.fuse(lambda x, settings: scale(x, settings.factor), strict=True)

    def assigns(x):
        settings.factor = 5
        return by_setting(x + 0, settings) + by_setting(x, Settings(3))

    assert torch.equal(compiled(assigns)(x), x * 8) and settings.factor == 5


def test_a_graph_break_inside_calls_the_decorated_function_itself():
    lock = threading.Lock()

    @opt_fuse.fuse(fusion="always", strict=True, pure=True)
    def locked(x, y):
        half = scale(x)
        with lock:
            return subtract(half, y)

    by_value = opt_fuse.fuse(lambda x: scale(x, x[0].item()))
    x = integers(8)
    function = torch.compile(lambda x: by_value(locked(x + 0, x)) + 1, backend="eager")
    with pytest.warns(opt_fuse.FallbackWarning, match="item"):
        assert torch.equal(function(x), x * x[0] + 1)
    assert locked.cache_info() == (1, 1, 0)


def test_only_what_a_region_writes_is_declared_written():
    graphs = []

    def backend(module, inputs):
        graphs.append(module.graph)
        return module.forward

    step = opt_fuse.fuse(lambda x, y, out: subtract(scale(x), y, out=out), fusion="always")
    x, y, out = integers(8), integers(8, seed=1), integers(8, seed=2)
    torch.compile(lambda *given: step(*given) + 1, backend=backend, fullgraph=True)(x, y, out)
    (call,) = (node for node in graphs[0].nodes if "opt_fuse" in str(node.target))
    pairs = zip(call.args, call.target._schema.arguments, strict=True)
    assert [node.name for node, it in pairs if it.is_write] == ["l_given_2_"]
    assert torch.equal(out, x * 2 - y)


def test_an_autotuner_on_a_dynamic_size(compiled):
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 16)], ["n"])(scale_kernel)

    @opt_fuse.fuse(strict=True)
    def double(x):
        y, n = torch.empty_like(x), x.shape[0]
        tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, 2, n, 1)
        return y

    function = compiled(lambda x: double(x) + 1)
    for n in (9, 20, 33):
        assert torch.equal(function(integers(n)), integers(n) * 2 + 1)


def test_a_write_through_one_argument_is_seen_through_another(compiled):
    step = opt_fuse.fuse(lambda slot, cache: (scale(slot, 3, out=slot), scale(cache, 1))[1])
    cache = torch.arange(8.0)
    result = compiled(lambda cache: step(cache[2:4], cache))(cache)
    assert result.tolist() == cache.tolist() == [0, 1, 6, 9, 4, 5, 6, 7]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return scale(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


@pytest.mark.parametrize("name", ["aot_eager", "ours"])
def test_a_launch_inside_an_autograd_function(name):
    from opt_fuse.runtime.torch.backend import backend

    fused, x = opt_fuse.fuse(lambda x: Double.apply(x * 3)), torch.ones(8, requires_grad=True)
    result = torch.compile(lambda x: fused(x), backend=backend if name == "ours" else name)(x)
    result.sum().backward()
    assert result.tolist() == x.grad.tolist() == [6] * 8


def test_the_environment_variable_turns_it_off(compiled, monkeypatch):
    monkeypatch.setenv("OPT_FUSE_DISABLE", "1")
    x = integers(8)
    assert torch.equal(compiled(lambda x: fused_chain(x, x) + 1)(x), x + 1)
    assert fused_chain.cache_info().traces == 0
