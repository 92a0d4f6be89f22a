"""What Dynamo cannot trace is recorded on each call, and what must keep its order does."""

import copy
import ctypes
import functools
import io
import itertools
import logging
import pickle
import queue
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import opt_fuse
from launch_kernels import chain, integers, layer, scale, scale_kernel, subtract
from opt_fuse import CaptureError, FallbackWarning, HostTimeWarning
from opt_fuse.kernels import w8a8
from opt_fuse.runtime.torch import lazy
from stand_in import StandIn

fuse = functools.partial(opt_fuse.fuse, fusion="always", strict=True)
pytestmark = pytest.mark.filterwarnings("ignore::opt_fuse.HostTimeWarning")
X, Y = integers(40), integers(40, seed=1)
LIBRARY = torch.library.Library("recorded_test", "FRAGMENT")


@pytest.fixture
def h100():
    with StandIn("h100") as stand_in:
        yield stand_in


def test_a_lock_and_a_logger_cost_one_warning_and_no_fusion(h100, caplog):
    lock, settings = threading.Lock(), {"factor": 2}

    @fuse(executor="triton", verify=False)
    def function(x, y):
        with lock:
            logging.getLogger("layers").warning("scaling by %d", settings["factor"])
            return chain(x, y, settings["factor"])

    with warnings.catch_warnings(record=True, action="always") as caught:
        for settings["factor"] in (2, 2, 3, 2):
            assert torch.equal(function(X, Y), X * settings["factor"] - Y)
    assert [(each.category, each.filename) for each in caught] == [(HostTimeWarning, __file__)]
    assert "pure=True" in str(caught[0].message) and len(h100.launches) == 4
    assert function.cache_info() == (2, 2, 0)
    assert [each.getMessage()[-1] for each in caplog.records if each.name == "layers"] == [*"2232"]


def test_code_that_can_tell_it_is_compiled_runs_as_it_does_in_eager():
    calls = []

    @fuse
    def function(x):
        doubled, tripled = scale(x), scale(x, 3)
        if torch.compiler.is_compiling():
            return tripled, doubled
        calls.append(1)
        return doubled, tripled

    assert all(torch.equal(function(X)[0], X * 2) for _ in range(3)) and len(calls) == 3


def test_state_behind_a_cache_is_made_once():
    total = functools.cache(lambda: torch.zeros(40, dtype=torch.int32))
    function = fuse(lambda x: subtract(total(), scale(x), out=total()))
    assert all(torch.equal(function(X), X * -2 * count) for count in (1, 2, 3))


def test_the_program_of_a_call_leaves_a_cached_table_filled():
    table = functools.cache(lambda: torch.arange(40, dtype=torch.int32) * 3)
    function = fuse(lambda x: chain(x, table()))
    assert function.program(X).launch_count == 1
    assert torch.equal(function(X), X * 2 - torch.arange(40) * 3)


def test_an_operator_runs_under_the_autocast_and_the_settings_that_it_was_called_under():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            product = x @ x
        torch.set_default_dtype(torch.float64)
        try:
            ones = torch.ones(4, 4) / 3
        finally:
            torch.set_default_dtype(torch.float32)
        return product + 0, ones, scale(x.view(-1))

    x, fused = X[:16].float().view(4, 4) / 7, fuse(function)
    for _ in range(2):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            product, ones, _ = fused(x)
        assert torch.equal(product, x @ x) and ones[0, 0].item() == 1 / 3


READS = {
    "a literal": lambda y: torch.tensor([y[0], y[1]]),
    "pickle": lambda y: pickle.loads(pickle.dumps(y))[:2],
    "deepcopy": lambda y: copy.deepcopy(y)[:2],
    "save": lambda y: (torch.save(y, file := io.BytesIO()), file.seek(0), torch.load(file))[2][:2],
    "tensor_split": lambda y: y.tensor_split((y[:1] * 0 + 2).long())[0],
    "DLPack": lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)).clone()[:2],
}


@pytest.mark.parametrize("name", READS)
def test_a_read_that_is_no_operator_sees_contents(name):
    function = opt_fuse.fuse(lambda x: READS[name](chain(x, x, 4)))
    with pytest.warns(FallbackWarning):
        assert all(torch.equal(function(x), x[:2] * 3) for x in (X, Y, X + 1))


def test_questions_that_read_no_values_are_no_obstacle():
    def function(x, bias):
        assert None not in (x, bias) and x.type() == "torch.IntTensor" and x.dim_order() == (0,)
        return chain(x, bias, torch.ops.aten.sym_size(x, 0))

    assert torch.equal(fuse(function, pure=True)(X, Y), X * 40 - Y)


def test_a_worker_that_is_already_running_sees_contents():
    requests, answers = queue.Queue(), queue.Queue()
    work = threading.Thread(target=lambda: [answers.put(requests.get().tolist()) for _ in "ab"])
    work.start()
    function = fuse(lambda x: (requests.put(chain(x, x, 4)), answers.get())[1])
    assert [function(x) for x in (X, Y)] == [(x * 3).tolist() for x in (X, Y)]


def test_torchs_fast_path_for_attention_keeps_its_bits():
    torch.manual_seed(0)
    attention, x = (
        torch.nn.MultiheadAttention(16, 2, batch_first=True).eval(),
        torch.randn(1, 5, 16),
    )
    function = fuse(lambda x: scale(attention(x, x, x, need_weights=False)[0].reshape(-1)))
    with torch.no_grad():
        expected = attention(x, x, x, need_weights=False)[0].reshape(-1) * 2
        assert all(torch.equal(function(x), expected) for _ in range(2))


@pytest.mark.parametrize("pure", [False, True])
def test_a_users_dispatch_mode_sees_each_operator_of_a_warm_call(pure):
    function, x = fuse(lambda x: scale((x @ x).view(-1)), pure=pure), torch.eye(4)
    function(x)
    with FlopCounterMode(display=False) as counter:
        assert torch.equal(function(x), x.view(-1) * 2)
    assert counter.get_total_flops() == 2 * 4**3


def test_a_global_hook_that_comes_later():
    identity = torch.nn.Identity()
    function = fuse(lambda x: scale(identity(x)))
    function(X)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, given, y: y + 1):
        assert torch.equal(function(X), X * 2 + 2)


def test_a_write_in_place_is_known_to_autograd():
    function, weight = fuse(lambda x: scale(x.add_(1))), torch.ones(40, requires_grad=True)
    for _ in range(2):
        x = X.float()
        loss = (weight * x).sum()
        function(x)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_make_fx_is_refused_rather_than_given_no_launches():
    function = fuse(scale)
    with pytest.raises(CaptureError, match="cannot hold its launches"):
        make_fx(lambda x: function(x), tracing_mode="fake")(X)


def test_state_that_advances():
    class Counter(torch.nn.Module):
        position = 1

        def forward(self, x):
            self.position += 1
            return scale(x, self.position)

    counter = Counter()
    function = fuse(counter)
    assert [function(X)[0] // X[0] for _ in range(6)] == [2, 3, 4, 5, 6, 7]
    assert counter.position == 7


@pytest.mark.parametrize("pure", [False, True])
def test_tensors_that_are_kept_or_returned_in_objects(pure):
    history = []

    @fuse(pure=pure)
    def function(x):
        history.append(scale(x))
        return types.SimpleNamespace(y=subtract(history[-1], x))

    inputs = [integers(8, seed=seed) for seed in range(4)]
    assert all(torch.equal(function(x).y, x) for x in inputs)
    assert torch.equal(torch.stack(history), torch.stack(inputs) * 2)


def test_a_table_keyed_by_identity():
    table = {id(X): X + 1, id(Y): Y + 2}
    function = fuse(lambda x: chain(x, table[id(x)]))
    assert all(torch.equal(function(x), x - n) for x, n in [(X, 1), (Y, 2)] * 2)


def test_forty_layers_that_name_their_index_share_binaries(h100):
    class Layer(torch.nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index = index

        @fuse(executor="triton", verify=False)
        def forward(self, x, cache):
            subtract(scale(x), x, out=cache[self.index])

    layers, cache = [Layer(index) for index in range(40)], torch.zeros(40, 40, dtype=torch.int32)
    for token in range(2):
        for each in layers:
            each(X + token + each.index, cache)
    assert torch.equal(cache, X + 1 + torch.arange(40)[:, None])
    assert Layer.forward.cache_info() == (40, 40, 0) and len(h100.loads) == 1


def test_a_position_in_a_cache_that_only_torch_uses_stops_tracing():
    class Layer(torch.nn.Module):
        position = 0

        @fuse
        def forward(self, x, cache):
            cache[self.position] = chain(x, x, 3)
            self.position += 1

    module, cache = Layer(), torch.zeros(12, 40, dtype=torch.int32)
    for token in range(12):
        module(X + token, cache)
    assert torch.equal(cache, (X + torch.arange(12)[:, None]) * 2)
    assert Layer.forward.cache_info().traces <= 4


def test_the_program_of_a_call_changes_nothing_of_the_users():
    cache = type("Cache", (), {})()
    cache.keys, cache.length = X, 1

    @fuse
    def step(x, y):
        cache.keys, cache.length = torch.cat([cache.keys, chain(x, y)]), cache.length + 1
        return {"total": cache.keys.sum()}

    program = step.program(Y, X + 0)
    assert cache.keys is X and cache.length == 1 and program.launch_count == 1
    assert program.run(Y, X + 0) == {"total": (Y * 2).sum()}


@triton.jit(do_not_specialize=["seed"])
def shift_kernel(x_ptr, y_ptr, seed):
    i = tl.arange(0, 32)
    tl.store(y_ptr + i, (tl.load(x_ptr + i) + seed).to(tl.int32))


def shifted(x, seed):
    y = torch.empty_like(x)
    shift_kernel[(1,)](x, y, seed + 1)
    return scale(y)


def locked(x, seed):
    with threading.Lock():
        return shifted(x, seed)


@pytest.mark.parametrize("route", ["graph", "pure", "recorded", "backend"])
def test_a_seed_needs_no_new_trace_and_no_new_binary(h100, route):
    from opt_fuse.runtime.torch.backend import Backend

    options = {"fusion": "always", "executor": "triton", "verify": False}
    if route == "backend":
        counter = Backend()
        function = torch.compile(lambda *it: shifted(*it), backend=counter, options=options)
    else:
        body = locked if route == "recorded" else shifted
        counter = function = fuse(body, pure=route == "pure", **options)
    for seed in (100, 7, 15, -3, 2**20, 5, 6, 7):
        assert torch.equal(function(X[:32], seed), (X[:32] + seed + 1) * 2)
    assert counter.cache_info().traces == len(h100.loads) == 1 and len(h100.launches) == 8
    assert torch.equal(function(X[:32], 2**32 + 1), (X[:32] + 2) * 2)


@triton.jit(do_not_specialize=["n"])
def bounded_kernel(x_ptr, y_ptr, n):
    i = tl.arange(0, 64)
    tl.store(y_ptr + i, tl.load(x_ptr + i, mask=i < n), mask=i < n)


def test_an_integer_that_a_pass_relied_on_may_still_change():
    @fuse
    def function(x, n):
        y = torch.zeros_like(x)
        bounded_kernel[(1,)](x, y, n)
        return scale(y)

    for n in (40, 40, 7, 9, 40, 11):
        assert torch.equal(function(X, n), X * 2 * (torch.arange(40) < n))
    assert function.cache_info().traces <= 2


# Ordered steps.

ELSEWHERE = torch.zeros(40, dtype=torch.int32)
LIBRARY.define("swap(Tensor x) -> ()")
LIBRARY.impl("swap", lambda x: (ELSEWHERE.copy_(x), x.add_(1), None)[2], "CPU")


def around_an_undeclared_write(x):
    before = scale(x)
    torch.ops.recorded_test.swap(x)
    return subtract(before, x)


def around_batch_norm(x):
    mean = x.float()
    before = scale(mean)
    ones = torch.ones(2, 40)
    torch.nn.functional.batch_norm(ones, mean, mean + 0, training=True, momentum=1.0)
    return subtract(before, mean)


@pytest.mark.parametrize("way", ["decorator", "capture"])
def test_an_operator_that_writes_what_it_does_not_declare(way):
    def call(function, x):
        if way == "decorator":
            return fused[function](x)
        return opt_fuse.parse(str(opt_fuse.capture(function, x).optimize("always"))).run(x)

    fused = {each: fuse(each) for each in (around_an_undeclared_write, around_batch_norm)}
    for x in (X, Y):
        assert torch.equal(call(around_an_undeclared_write, x.clone()), x - 1)
        assert torch.equal(ELSEWHERE, x)
        assert torch.equal(call(around_batch_norm, x), x * 2.0 - 1)


def test_nothing_fuses_across_an_ordered_step_and_a_remark_says_so():
    def function(x, y):
        doubled = scale(x)
        torch.ops.recorded_test.swap(y)
        return scale(doubled)

    program = opt_fuse.capture(function, X, Y).optimize("always")
    assert program.launch_count == 2 and "ordered-step" in str([*map(str, program.remarks)])


def test_a_custom_operator_that_launches_nothing_is_called_each_time():
    state = {"offset": 0}

    @torch.library.custom_op("recorded_test::attend", mutates_args=())
    def attend(x: torch.Tensor) -> torch.Tensor:
        state["offset"] += 1
        return x + state["offset"] + x[0].item() * 0

    attend.register_fake(torch.empty_like)
    function = fuse(lambda x, y: chain(attend(chain(x, y)), y))
    for offset in range(1, 5):
        assert torch.equal(function(X, Y), (X * 2 - Y + offset) * 2 - Y)
    assert function.cache_info().fallbacks == 0 and function.cache_info().traces <= 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_operator_with_a_kernel_of_its_own_is_not_decomposed(mode):
    name = f"norm_{mode.__name__}"
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, lambda x: x + 1, "CompositeImplicitAutograd")
    LIBRARY.impl(name, lambda x: x + 2, "CPU")
    function = fuse(lambda x: scale(getattr(torch.ops.recorded_test, name)(x)))
    with mode():
        assert all(torch.equal(function(X), X * 2 + 4) for _ in range(3))


def test_results_that_a_device_does_not_give(h100):
    def attention(q, k, v, bias, gives_logsumexp, *args, **kwargs):
        seed = torch.empty(3, dtype=torch.long)
        return q + k, None, None, None, q.shape[2], k.shape[2], seed, None, None

    def function(q):
        out = torch.ops.aten._scaled_dot_product_cudnn_attention(q, q, q, None, False, 0.0)[0]
        return scale(scale(out.view(-1)))

    q, fused = X[:32].float().view(1, 1, 4, 8), fuse(function, executor="triton")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", attention, "CPU")
        assert all(torch.equal(fused(q), X[:32] * 8.0) for _ in range(2))


@pytest.mark.parametrize("executor", ["evaluator", "triton"])
def test_complex_tensors(h100, executor):
    def rotate(x, turns):
        turned = torch.view_as_complex(scale(x).view(-1, 2)) * turns * 1j
        return scale(torch.view_as_real(turned).view(-1)), turned

    x, turns = X.float(), torch.view_as_complex(Y.float().view(-1, 2))
    turned = torch.view_as_complex(x.view(-1, 2) * 2) * turns * 1j
    program = opt_fuse.parse(str(opt_fuse.capture(rotate, x, turns)))
    fused = fuse(rotate, executor=executor)
    for call in (fused, fused, functools.partial(program.run, executor=executor)):
        doubled, result = call(x, turns)
        assert torch.equal(result, turned)
        assert torch.equal(doubled, torch.view_as_real(turned).view(-1) * 2)


def test_each_launch_stays_on_its_stream(h100):
    @fuse(executor="triton", verify=False)
    def function(x, y):
        first = chain(x, y)
        with h100.using(stream=7):
            second = chain(first, y)
        return chain(second, y)

    for _ in range(2):
        del h100.launches[:]
        assert torch.equal(function(X, Y), X * 8 - Y * 7)
        assert [each.stream for each in h100.launches] == [0, 7, 0]


def test_an_event_comes_after_the_launches_before_it(h100):
    seen, stream = [], torch.Stream("cpu")

    def function(x, y):
        first = chain(x, y)
        stream.query()
        seen.append(len(h100.launches))
        return chain(first, y)

    fused = fuse(function, executor="triton", verify=False)
    assert all(torch.equal(fused(X, Y), X * 4 - Y * 3) for _ in range(2)) and seen == [1, 3]
    with pytest.raises(CaptureError, match="a program runs on one stream"):
        opt_fuse.capture(function, X, Y)


def test_another_thread_sees_contents():
    with ThreadPoolExecutor(1) as pool:
        function = fuse(lambda x: pool.submit(torch.Tensor.tolist, chain(x, x, 4)).result())
        assert all(function(x) == (x * 3).tolist() for x in (X, Y))


def test_a_compiled_callee_runs_compiled():
    def backend(module, inputs):
        return lambda x: (x + 100,)

    callee = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)
    function = fuse(lambda x, y: chain(callee(chain(x, y)), y))
    assert all(torch.equal(function(X, Y), X * 4 - Y * 3 + 200) for _ in range(2))
    program = opt_fuse.capture(function.__wrapped__, X, Y)
    assert torch.equal(program.run(X, Y), X * 4 - Y * 3 + 2)


def test_a_grid_from_a_warm_up():
    def function(x):
        y = torch.empty_like(x)
        built = scale_kernel.warmup(x, y, 2, 40, 1, BLOCK=32, grid=(1,))
        built._init_handles()
        assert built.metadata.num_warps == 4 and built.n_spills == 0
        built[(min(2, 65536 // built.n_regs), 1, 1)](x, y, 2, 40, 1)
        return y

    assert torch.equal(fuse(function)(X), X * 2)
    assert torch.equal(opt_fuse.capture(function, X).run(X), X * 2)


def test_a_wrapper_subclass():
    @torch.library.custom_op("recorded_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return scale(x)

    twice.register_fake(torch.empty_like)
    function = fuse(lambda x: twice(twice(x)))
    for first, second in ((X, Y), (Y, X)):
        result = function(TwoTensor(first, second))
        assert torch.equal(result.a, first * 4) and torch.equal(result.b, second * 4)


def test_a_store_into_the_padding_behind_a_view():
    function = fuse(lambda view: (scale_kernel[(2,)](X, view, 2, 40, 1, BLOCK=32), scale(view))[1])
    for _ in range(2):
        backing = torch.zeros(40, dtype=torch.int32)
        assert torch.equal(function(backing[:8]), X[:8] * 4) and torch.equal(backing, X * 2)


def test_dropped_tensors_give_their_memory_back_and_get_it_again(monkeypatch):
    monkeypatch.setattr(lazy, "_SWEEP_BYTES", 0)
    sizes = []

    def function(x):
        for _ in range(4):
            x = scale(x)
        call = opt_fuse.frontends.capture.launches.INTERCEPTION.state
        sizes.extend(each.storage.nbytes() for each in call.allocations.values())
        return x.tolist()

    with pytest.warns(FallbackWarning):
        assert opt_fuse.fuse(function)(X) == (X * 16).tolist()
    assert sizes == [0, 0, 160, 160]


# The check on first use.


def test_the_check_compares_with_the_function_itself(h100):
    calls = []

    def function(x, y):
        calls.append(1)
        doubled = scale(x)
        with torch._C.DisableTorchFunction():  # As a native library would, where no mode sees it.
            ctypes.memset(doubled.data_ptr(), 0, 4)
        return subtract(doubled, y)

    fused, expected = opt_fuse.fuse(function, executor="triton"), X * 2 - Y
    expected[0] = -Y[0]
    with pytest.warns(FallbackWarning, match="does something that was not recorded"):
        assert all(torch.equal(fused(X, Y), expected) for _ in range(3))
    assert len(calls) == 3


def test_one_check_serves_a_bucket(h100):
    linear, (x, w, w_scale) = fuse(w8a8.linear, executor="triton"), layer(15, 32, 64)
    linear(x[:13], w, w_scale)
    del h100.launches[:]
    linear(x, w, w_scale)
    assert len(h100.launches) == 1


# Compiling ahead of time.


def test_precompile(h100, capsys):
    linear, (x, w, w_scale) = fuse(w8a8.linear, executor="triton"), layer(40, 32, 48)
    threads, sizes = set(), (1, 8, 40)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda **_: threads.add(threading.current_thread().name)
        opt_fuse.precompile(lambda m: linear(x[:m], w, w_scale), sizes, jobs=2)
        assert "6/6" in capsys.readouterr().err and any("opt-fuse" in each for each in threads)
        threads.clear()
        loads, before = len(h100.loads), len(h100.launches)
        for m in sizes:
            linear(x[:m], w, w_scale)
    assert not threads and len(h100.loads) == loads and len(h100.launches) == before + 3
    assert linear.cache_info() == (3, 3, 0)


def test_precompile_passes_on_an_error_and_leaves_nothing_postponed():
    function = fuse(chain)
    with pytest.raises(ZeroDivisionError):
        opt_fuse.precompile(lambda n: function(X, Y, 4 // n), [2, 0], progress=False)
    function(X, Y)
    assert function.cache_info().traces == 1


@pytest.mark.parametrize("is_inner", [False, True])
def test_batch_invariance_reaches_the_passes(monkeypatch, is_inner):
    asked, optimize = [], opt_fuse.Program.optimize
    monkeypatch.setattr(
        opt_fuse.Program,
        "optimize",
        lambda self, **given: asked.append(given["batch_invariant"]) or optimize(self, **given),
    )
    inner = fuse(chain, batch_invariant=True)
    function = fuse(lambda x, y: inner(x, y, 11)) if is_inner else inner
    for n, _ in itertools.product((21, 22, 23), range(2)):
        function(X[:n], Y[:n])
    assert asked and all(asked)
