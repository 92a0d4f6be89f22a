"""The decorator replays a trace only for calls that would have traced the same."""

import copy
import functools
import gc
import operator
import pickle
import types
import warnings
import weakref

import pytest
import torch
import triton.language as tl

import opt_fuse
from launch_kernels import chain, integers, layer, linear_oracle, scale, scale_kernel, subtract
from opt_fuse.kernels import w8a8

fuse = functools.partial(opt_fuse.fuse, fusion="always", strict=True)
pytestmark = pytest.mark.filterwarnings("error::opt_fuse.HostTimeWarning")
SETTINGS = {"factor": 2}
WEIGHT = integers(8, seed=5)


def test_it_traces_once_and_returns_fresh_results():
    calls = []

    @fuse
    def function(x, y):
        calls.append(len(x))
        return chain(x, y)

    pairs = [(integers(n, seed=seed), integers(n)) for seed in range(3) for n in (8, 40)]
    results = [function(x, y) for x, y in pairs]
    for result, (x, y) in zip(results, pairs, strict=True):
        assert torch.equal(result, x * 2 - y)
    assert function.program(*pairs[0]).launch_count == 1
    assert calls == [8, 40] * 3 and function.__name__ == "function"
    assert function.cache_info() == (2, 2, 0)


def test_changing_m_and_every_layout():
    linear = fuse(w8a8.linear)
    x, w, w_scale = layer(40, 24, 96)
    inputs = [
        *(x[:m, :48].contiguous() for m in (1, 2, 17, 0)),
        x[:2, ::2],
        x[:2, :48],
        x[:2, 1:49],
        x[:1, :48].expand(2, 48),
        x.view(-1)[1:97].view(2, 48),
        x[:2, :48].half(),
    ]
    w = w[:, :48].contiguous()
    for each in inputs * 2:
        assert torch.equal(linear(each, w, w_scale), linear_oracle(each, w, w_scale))
    assert linear.cache_info() == (len(inputs), len(inputs), 0)


@pytest.mark.parametrize("factors", [(2, 3), (2, 2.0), (1, True), (0.0, -0.0), (0.5, float("nan"))])
def test_each_number_has_its_own_trace(factors):
    function, x = fuse(lambda x, factor: (scale(x, factor), factor)), integers(8).float()
    for factor in factors * 2:
        result, returned = function(x, factor=factor)
        assert repr((result.tolist(), returned)) == repr(((x * factor).tolist(), factor))
    assert function.cache_info().traces == 2


def test_keywords_lists_and_dicts():
    @fuse
    def function(xs, *, table, **rest):
        total = chain(xs[0], table["y"], rest.get("factor", 2))
        return {"all": [subtract(total, each) for each in xs[1:]], "count": len(xs)}

    a, b, c = (integers(8, seed=seed) for seed in range(3))
    for _ in range(2):
        assert torch.equal(function([a, b], table={"y": c})["all"][0], a * 2 - c - b)
        assert torch.equal(function([b, a], table={"x": a, "y": c})["all"][0], b * 2 - c - a)
        result = function([a, b, c], factor=5, table={"y": c})
        assert torch.equal(result["all"][1], a * 5 - c - c) and result["count"] == 3


def test_aliasing_that_appears_on_a_later_call():
    @fuse
    def function(x, y, out):
        scale(x, out=out)
        return subtract(out, y)

    x, y = integers(8), integers(8, seed=1)
    assert torch.equal(function(x, y, torch.empty_like(x)), x * 2 - y)
    same = y.clone()
    assert not function(x, same, same).any()
    base = integers(12, seed=2)
    shifted = torch.cat([x[4:] * 2, base[8:]])
    assert torch.equal(function(x, base[4:], base[:8]), x * 2 - shifted)
    assert torch.equal(function(x, y, torch.empty_like(x)), x * 2 - y)
    assert function.cache_info().traces == 3


def test_an_argument_that_is_also_in_the_closure():
    y = integers(8)
    function = fuse(lambda x: chain(x, y))
    for x in (y, integers(8, seed=1), y):
        assert torch.equal(function(x), x * 2 - y)


def test_an_argument_that_is_also_a_global():
    function = fuse(with_global)
    for x in (WEIGHT, integers(8, seed=1), WEIGHT):
        assert torch.equal(function(x), x * 2 - WEIGHT)


class Layer(torch.nn.Module):
    offset = 0

    def __init__(self, seed=0):
        super().__init__()
        self.weight = torch.nn.Parameter(integers(8, seed=seed), requires_grad=False)
        self.register_buffer("bias", None)
        self.config = types.SimpleNamespace(factor=2)

    @property
    def factor(self):
        return self.config.factor + self.offset + int(self.training)

    @fuse
    def forward(self, x):
        y = chain(x, self.weight, self.factor)
        return y if self.bias is None else subtract(y, self.bias)

    def oracle(self, x):
        return x * self.factor - self.weight - (0 if self.bias is None else self.bias)


CHANGES = {
    "in place": (lambda m: m.weight.add_(1), 0),
    "new data": (lambda m: setattr(m.weight, "data", integers(8, seed=7)), 0),
    "new parameter": (lambda m: setattr(m, "weight", Layer(8).weight), 0),
    "load_state_dict": (lambda m: m.load_state_dict(Layer(9).state_dict(), assign=True), 0),
    "misaligned data": (lambda m: setattr(m.weight, "data", integers(9)[1:]), 1),
    "a bias appears": (lambda m: setattr(m, "bias", integers(8, seed=3)), 1),
    "a setting": (lambda m: setattr(m.config, "factor", 7), 1),
    "eval": (lambda m: m.eval(), 1),
    "a class attribute is shadowed": (lambda m: setattr(m, "offset", 4), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_module_that_changes(name):
    change, retraces = CHANGES[name]
    module, x = Layer(), integers(8, seed=4)
    Layer.forward.cache_clear()
    assert torch.equal(module(x), module.oracle(x))
    change(module)
    assert torch.equal(module(x), module.oracle(x))
    assert torch.equal(module.forward.program(x).run(x), module.oracle(x))
    assert Layer.forward.cache_info().traces == 1 + retraces


def test_layers_share_a_trace_and_a_whole_model_can_be_one():
    Layer.forward.cache_clear()
    model, x = torch.nn.Sequential(*(Layer(seed) for seed in range(3))), integers(8)

    def oracle():
        return functools.reduce(lambda y, module: module.oracle(y), model, x)

    assert torch.equal(model(x), oracle()) and Layer.forward.cache_info().traces == 1
    whole = fuse(model)
    for change in (lambda: None, lambda: model.append(Layer(5)), lambda: model[1].eval()):
        change()
        assert torch.equal(whole(x), oracle())
    model[0].register_forward_hook(lambda module, inputs, output: output * 0)
    assert torch.equal(whole(x), whole(x * 2))
    assert whole.program(x).launch_count < 8


def with_global(x):
    return chain(x, WEIGHT, SETTINGS["factor"])


def test_globals_and_closures_that_are_rebound(monkeypatch):
    y, x = integers(8, seed=1), integers(8)
    function = fuse(lambda x: subtract(with_global(x), y))
    assert torch.equal(function(x), x * 2 - WEIGHT - y)
    y = integers(8, seed=2)
    monkeypatch.setitem(globals(), "WEIGHT", integers(8, seed=3))
    assert torch.equal(function(x), x * 2 - WEIGHT - y) and function.cache_info().traces == 1
    monkeypatch.setitem(SETTINGS, "factor", 3)
    assert torch.equal(function(x), x * 3 - WEIGHT - y)
    monkeypatch.setitem(globals(), "with_global", lambda x: scale(x, 5))
    assert torch.equal(function(x), x * 5 - y)


def test_tensors_found_by_computed_names_or_hung_on_tensors():
    holder, x = types.SimpleNamespace(w_0=integers(8, seed=1)), integers(8)
    function = fuse(lambda x, i: chain(x, getattr(holder, f"w_{i}"), x.factor))
    for factor in (2, 2, 3):
        holder.w_0, x.factor = integers(8, seed=factor) + holder.w_0, factor
        assert torch.equal(function(x, 0), x * factor - holder.w_0)
    assert function.cache_info().traces == 2


def test_settings_that_no_code_names_outright():
    class Config:
        def __init__(self):
            self.first, self.factor_1, self.size = 2, 3, 5

        def __len__(self):
            return self.size

    @fuse
    def function(x, config, name, block):
        y = scale(x, operator.attrgetter(name)(config) * len(config))
        scale_kernel[(1,)](y, y, 2, 8, 1, BLOCK=block)
        return y

    x, config = integers(8), Config()
    assert torch.equal(function(x, config, "first", tl.constexpr(8)), x * 20)
    assert torch.equal(function(x, config, "first", tl.constexpr(4))[4:], x[4:] * 10)
    config.first = 3
    assert torch.equal(function(x, config, "first", tl.constexpr(8)), x * 30)
    config.size = 1
    assert torch.equal(function(x, config, "first", tl.constexpr(8)), x * 6)
    computed = fuse(lambda x, i: scale(x, getattr(config, f"factor_{i}")))
    for config.factor_1 in (3, 4):
        assert torch.equal(computed(x, 1), x * config.factor_1)


def test_a_function_as_an_argument():
    function, x = fuse(lambda x, then: then(scale(x))), integers(8)
    for factor in (2, 3, 2):
        assert torch.equal(function(x, lambda y, by=factor: scale(y, by)), x * 2 * factor)
        assert torch.equal(function(x, functools.partial(scale, factor=factor)), x * 2 * factor)
    assert function.cache_info().traces == 2


def test_lazy_initialisation_really_happens():
    class Lazy:
        packed = None

        @fuse
        def __call__(self, x):
            if self.packed is None:
                self.packed = scale(WEIGHT, 3) + 1
            return chain(x, self.packed)

    x = integers(8)
    for lazy in [Lazy(), Lazy(), Lazy()] * 3:
        assert torch.equal(lazy(x), x * 2 - WEIGHT * 3 - 1)
    assert Lazy.__call__.cache_info() == (2, 2, 0)


def test_in_place_effects_happen_once_a_call():
    state = integers(8)

    @fuse
    def function(x):
        state.add_(1)
        return scale(x, out=x)

    x = integers(8)
    assert all(function(x) is x for _ in range(3))
    assert torch.equal(x, integers(8) * 8) and torch.equal(state, integers(8) + 3)


@pytest.mark.parametrize("pure", [False, True])
def test_absolute_storage_offsets_are_guarded(pure):
    base = integers(32)
    function = fuse(lambda x: scale(x, x.storage_offset() + 2), pure=pure)
    for start in (0, 8):
        with warnings.catch_warnings(action="ignore"):  # Some releases of Dynamo cannot trace it.
            assert torch.equal(function(base[start:][:8]), base[start:][:8] * (start + 2))


def test_autocast_and_the_default_type_are_guarded():
    function, x = fuse(lambda x: scale((x @ x)[0] + torch.ones(1)[0])), torch.eye(4)
    assert function(x).dtype == torch.float32
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert [function(x).dtype, function(x).dtype] == [torch.bfloat16] * 2
    assert function(x).tolist() == [4, 2, 2, 2]


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    function, x = fuse(scale, max_signatures=3), integers(8)
    for factor in range(3, 10):
        function(x, 2)
        function(x, factor)
        assert function.cache_info().signatures <= 3
    assert function.cache_info().traces <= 9


def test_the_cache_keeps_no_argument_alive():
    def call():
        module, x, y = Layer(), integers(8), integers(8, seed=1)
        for _ in range(2):
            result = function(module, x, lambda: y)
        return [weakref.ref(each) for each in (module, module.weight, x, y, result)]

    function = fuse(lambda module, x, get: subtract(module(x), get()))
    fuse(scale)(integers(8))  # Importing Dynamo leaves garbage of its own.
    gc.disable()
    try:
        assert [each() for each in call()] == [None] * 5
    finally:
        gc.enable()
    assert function.cache_info().signatures == 1


def test_meta_tensors_give_shapes_and_a_program():
    x, w, w_scale = layer(2, 24, 48, device="meta")
    linear = fuse(w8a8.linear, target="mi300x")
    assert linear(x, w, w_scale).shape == (2, 24)
    program = linear.program(x, w, w_scale)
    assert (program.launch_count, program.target) == (1, "mi300x")


def test_a_model_with_a_fused_function_can_be_copied_and_pickled():
    module, x = Layer(), integers(8)
    module.step = fuse(chain)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin.step(twin(x), x), module.oracle(x) * 2 - x)


def test_a_fused_function_that_the_first_release_pickled():
    pickled = (
        "copt_fuse.runtime.decorator|Fused|p0|(claunch_kernels|chain|p1|ccopy_reg|_reconstructor|"
        "p2|(copt_fuse.runtime.decorator.tracing|Options|p3|c__builtin__|object|p4|Ntp5|Rp6|(dp7|"
        "Vtarget|p8|NsVexecutor|p9|Vauto|p10|sVverify|p11|I01|sVstrict|p12|I00|sVpasses|p13|(dp14"
        "|Vfusion|p15|Valways|p16|sVinline_asm|p17|I01|sVfold_qdq|p18|I01|ssbI256|tp19|Rp20|."
    )
    function, x = pickle.loads(pickled.replace("|", "\n").encode()), integers(8)
    assert (function.options.fusion, function.options.fold_qdq) == ("always", True)
    assert torch.equal(function(x, x + 1), x - 1)


@pytest.mark.parametrize(
    "options", [{"fusion": "yes"}, {"executor": "gpu"}, {"target": "h1000"}, {"max_signatures": 0}]
)
def test_a_wrong_option_is_an_error_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        opt_fuse.fuse(**options)
