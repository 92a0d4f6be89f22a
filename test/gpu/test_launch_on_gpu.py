"""Capture, fusion and the decorator on a real NVIDIA or AMD GPU."""

import concurrent.futures
import functools
import json
import runpy

import pytest

torch = pytest.importorskip("torch")

from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import opt_fuse  # noqa: E402
from launch_kernels import (  # noqa: E402
    chain,
    descriptor_kernel,
    device_descriptor_kernel,
    integers,
    layer,
    linear_oracle,
    scale,
    subtract,
)
from opt_fuse.kernels import w8a8  # noqa: E402
from opt_fuse.tools import fuse_run  # noqa: E402


@pytest.fixture
def fuse(card):
    return functools.partial(opt_fuse.fuse, fusion="always", strict=True, executor=card.executor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(1, 4096, 4096), (16, 512, 1024), (128, 512, 1024), (37, 101, 203)]
)
def test_the_fused_chain_gives_the_originals_bits(card, shape, dtype):
    shape = card.size(shape, [min(size, 256) for size in shape])
    tensors = layer(*shape, dtype, card.device)
    expected = w8a8.linear(*tensors)
    # The GPU's division is approximate, so a few of its codes are one step from torch's.
    oracle = linear_oracle(*tensors).float()
    assert (expected.cpu() - oracle).abs().max() <= 0.02 * oracle.abs().max()
    program = opt_fuse.parse(str(opt_fuse.capture(w8a8.linear, *tensors).optimize("always")))
    assert program.launch_count == 1
    assert torch.equal(program.run(*tensors, executor=card.executor), expected)


def test_fuse_run_checks_and_times_the_example(card, example, tmp_path, capsys):
    command, times = [str(example), f"--executor={card.executor}"], tmp_path / "times.json"
    assert fuse_run.main([*command, "--check"]) == 0
    with card.only_timing():
        assert fuse_run.main([*command, "--bench", f"--json={times}"]) == 0
    assert "evaluator" not in capsys.readouterr().out
    assert [row["graph_us"] > 0 for row in json.loads(times.read_text())["rows"]] == [True] * 2


@pytest.mark.parametrize("fusion", ["auto", "always"])
def test_the_decorator_checks_each_layout_on_first_use(card, fuse, fusion):
    x, w, w_scale = layer(40, 256, 512, device=card.device)
    w, linear = w[:, :256].contiguous(), fuse(w8a8.linear, fusion=fusion)
    for each in [
        x[:1, :256],
        x[:, :256],
        x[:3, 1:257],
        x[:1, :256].expand(3, 256),
        x[:0, :256],
    ] * 2:
        assert torch.equal(linear(each, w, w_scale), w8a8.linear(each, w, w_scale))


def test_torch_operators_literals_and_writes_in_place(card, fuse):
    def function(x, y):
        padded = torch.zeros(41, dtype=x.dtype, device=x.device)
        scale(x.flip(0), out=padded[1:])
        padded[0] = 3
        y[:3] += subtract(padded[[0, 5, 7]], torch.tensor([1, 2, 3], dtype=x.dtype).to(x.device))
        return padded.view(torch.int16)[1::2]

    x, fused = integers(40).to(card.device), fuse(function)
    y, expected = integers(40, seed=1).to(card.device), integers(40, seed=1).to(card.device)
    for _ in range(2):
        assert torch.equal(fused(x, y), function(x, expected)) and torch.equal(y, expected)


def test_descriptors_and_scratch_memory(card):
    def function(x):
        from_host, on_device = x.new_empty(8, 16), x.new_empty(8, 16)
        descriptor_kernel[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), from_host)
        device_descriptor_kernel[(1,)](x, on_device)
        return from_host, on_device

    x = integers(12, 16).to(card.device)
    expected = torch.cat([x[8:], x.new_zeros(4, 16)]) + 1
    results = opt_fuse.capture(function, x).run(x, executor=card.executor)
    assert [torch.equal(each, expected) for each in results] == [True, True]


def test_the_evaluator_takes_gpu_tensors(card, fuse):
    x, y = integers(40).to(card.device), integers(40, seed=1).to(card.device)
    expected = x * 2 - y
    function = fuse(lambda x, y: subtract(scale(x), y, out=y) + 0, executor="evaluator")
    assert torch.equal(function(x, y), expected) and torch.equal(y, expected)


@pytest.mark.parametrize("is_warm", [False, True])
def test_graph_capture(card, fuse, is_warm):
    x, w, w_scale = layer(2, 256, 512, device=card.device)
    linear = fuse(w8a8.linear)
    (linear if is_warm else w8a8.linear)(x, w, w_scale)
    graph = card.interface.CUDAGraph()
    with card.interface.graph(graph):
        y = linear(x, w, w_scale)
    x.mul_(-3)
    graph.replay()
    assert torch.equal(y, w8a8.linear(x, w, w_scale))
    assert linear.cache_info().signatures == is_warm


def test_eight_threads_on_their_own_streams(card, fuse):
    function = fuse(chain)

    def work(thread):
        with card.interface.stream(card.interface.Stream()):
            x, y = integers(1000, seed=thread).to(card.device), integers(1000).to(card.device)
            expected = x * 2**10 - y * (2**10 - 1)
            for _ in range(10):
                x = function(x, y)
            return torch.equal(x, expected)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_second_gpu(real_card, fuse):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    function = fuse(chain)
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        x, y = integers(40).to(device), integers(40, seed=1).to(device)
        assert torch.equal(function(x, y), x * 2 - y) and torch.cuda.current_device() == 0


def test_torch_compile(card, fuse):
    x, w, w_scale = layer(4, 256, 512, device=card.device)
    linear = fuse(w8a8.linear)
    compiled = torch.compile(lambda x: -linear(-x, w, w_scale), fullgraph=True)
    for m in (2, 3):
        assert torch.equal(compiled(x[:m]), w8a8.linear(x[:m], w, w_scale))


def test_the_backend_around_attention_and_a_norm(card):
    from opt_fuse.runtime.torch.backend import backend

    def block(x, w, w_scale):
        with torch.cuda.device(x.device) if x.is_cuda else torch.no_grad():
            q = w8a8.linear(torch.nn.functional.rms_norm(x, [256]), w, w_scale).view(1, 4, -1, 64)
        attended = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        return w8a8.linear(attended.reshape(-1, 256), w, w_scale)

    x, w, w_scale = layer(8, 256, 256, device=card.device)
    options = {"fusion": "always", "strict": True, "executor": card.executor}
    compiled = torch.compile(block, backend=backend, options=options, fullgraph=True)
    with torch.inference_mode():
        for m in card.size((8, 8, 5, 3), (2, 2)):
            assert torch.equal(compiled(x[:m], w, w_scale), block(x[:m], w, w_scale))


@pytest.mark.filterwarnings("ignore::opt_fuse.HostTimeWarning")
def test_a_side_stream_inside_a_function(real_card, fuse):
    side, done = torch.cuda.Stream(), torch.cuda.Event()

    @fuse
    def function(x, y):
        first = chain(x, y)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            second = chain(first, y)
            done.record()
        done.wait()
        return chain(second, y)

    for seed in range(3):
        x, y = integers(1 << 20, seed=seed).cuda(), integers(1 << 20).cuda()
        assert torch.equal(function(x, y), x * 8 - y * 7)


def test_the_benchmarks_contenders_give_right_values(card, root):
    benchmark = runpy.run_path(str(root / "benchmarks" / "w8a8_on_gpu.py"))
    names = [name for name in benchmark["contenders"]() if "torch" not in name]
    problem = benchmark["Problem"](card.device, 2, *card.size((256, 512), (128, 256)))
    layers = benchmark["contenders"]()
    assert [name for name in names if not problem.is_solved_by(*layers[name])] == []
