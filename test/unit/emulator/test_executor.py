"""`executor="emulator"` from each way in, and what it shows that the evaluator cannot."""

import dataclasses
import warnings
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import opt_fuse
from compiled import compiled_mismatches, editing_assembly
from differential import to_numpy
from opt_fuse.kernels import w8a8
from opt_fuse.runtime.emulator import CORNERS, Settings, StrayLoad, UnknownInstruction
from opt_fuse.targets import arithmetic
from opt_fuse.tools import fuse_run
from stock_kernels import matmul, operands, product, with_descriptors

vendors = pytest.mark.parametrize("target", ["h100", "mi300x"])


@pytest.fixture(scope="module")
def layer():
    """Inputs of the w8a8 layer, and its result by torch."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 512, generator=generator).bfloat16()
    w, w_scale = w8a8.quantize_weights(torch.randn(64, 512, generator=generator))
    scale = (x.abs().amax(1, keepdim=True).float() / 127).bfloat16()
    codes = (x / scale).round().clamp(-127, 127).int()
    return (x, w, w_scale), ((codes @ w.int().T).float() * scale.float() * w_scale).bfloat16()


def programs(inputs, target):
    original = opt_fuse.capture(w8a8.linear, *inputs, target=target)
    return original, original.optimize("always")


@vendors
def test_the_chain_gives_torch_s_bits_under_every_setting(layer, target):
    inputs, expected = layer
    for program in programs(inputs, target):
        for settings in CORNERS:
            assert torch.equal(
                program.run(*inputs, executor="emulator", settings=settings), expected
            )
    arrays = program.run(*map(to_numpy, inputs), executor="emulator")
    assert arrays.tobytes() == to_numpy(expected).tobytes()


@vendors
def test_the_decorator_runs_compiled_code(layer, target):
    (inputs, expected), ran = layer, []
    fused = opt_fuse.fuse(
        w8a8.linear, target=target, fusion="always", executor="emulator", strict=True
    )
    with editing_assembly(lambda text: ran.append(text) or text):
        for _ in range(2):
            assert torch.equal(fused(*inputs), expected)
    (compiled,) = fused.program(*inputs).compile()
    assert set(ran) == {compiled.asm[compiled.gpu.arch.assembly]}


@vendors
def test_fuse_run_checks_compiled_code(layer, target, tmp_path, capsys):
    (path := tmp_path / "layer.mlir").write_text(str(programs(layer[0], "h100")[0]))
    command = [str(path), "--check", "--executor=emulator", "--fusion=always", f"--target={target}"]
    assert fuse_run.main(command) == 0
    assert "3 settings" in capsys.readouterr().out

    def swap_operands(text):
        if "fused_" not in text:
            return text
        return text.replace("n1, n0, upper", "n0, n1, upper").replace("v_max_f32", "v_min_f32")

    with editing_assembly(swap_operands):
        assert fuse_run.main(command) == 1
    assert "MISMATCH on the CPU emulator" in capsys.readouterr().out


def test_a_function_that_falls_back_runs_compiled_code_too():
    def reads_a_value(a, b):
        return matmul(a, b).sum().item()

    fused, (a, b), ran = opt_fuse.fuse(reads_a_value, executor="emulator"), operands(torch.int8), []
    with editing_assembly(lambda text: ran.append(text) or text), warnings.catch_warnings():
        warnings.simplefilter("ignore", opt_fuse.FallbackWarning)
        for _ in range(2):
            ran.clear()
            assert fused(a, b) == product(a, b).sum()
            assert ran


@pytest.mark.parametrize("target", ["h100", "a100", "mi300x"])
def test_host_descriptors_reach_a_gpu_with_or_without_the_hardware(target):
    def multiply(a, b):
        c = torch.empty(100, 80)
        descriptors = (TensorDescriptor.from_tensor(each, [64, 64]) for each in (a, b.T, c))
        with_descriptors[2, 2](*descriptors, a.shape[1], 64, False, num_stages=2)
        return c

    a, b = operands(torch.float16)
    program = opt_fuse.capture(multiply, a, b, target="h100").retargeted(target)
    assert torch.equal(program.run(a, b, executor="emulator").double(), product(a, b))


@triton.jit
def careless(x, y, n):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i) + 1, mask=i < n)


@vendors
def test_only_an_author_s_kernel_may_load_out_of_bounds(target):
    def twice(x):
        y, z = torch.empty_like(x), torch.empty_like(x)
        careless[(1,)](x, y, len(x))
        careless[(1,)](y, z, len(x))
        return z

    x, lenient = torch.arange(100.0), Settings(stray_loads=True)
    original = opt_fuse.capture(twice, x, target=target)
    with pytest.raises(StrayLoad, match=r"test_executor\.py:\d+.*stray_loads"):
        original.run(x, executor="emulator")
    assert torch.equal(original.run(x, executor="emulator", settings=lenient), x + 2)
    assert torch.equal(original.optimize("always").run(x, executor="emulator"), x + 2)
    as_if_emitted = opt_fuse.parse(str(original).replace("grid =", 'fuse.fusion = "auto", grid ='))
    with pytest.raises(StrayLoad):
        as_if_emitted.run(x, executor="emulator", settings=lenient)


@triton.jit
def scale_by_energy(x, y, n):
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 16)[None, :]
    energy = tl.zeros([4], tl.float32)
    for start in range(0, n, 16):
        block = tl.load(x + rows * n + start + columns)
        energy += tl.sum(block * block, 1)
    for start in range(0, n, 16):
        at = rows * n + start + columns
        tl.store(y + at, tl.load(x + at) * energy[:, None])


@vendors
@pytest.mark.parametrize("settings", CORNERS, ids=str)
def test_lanes_may_disagree_on_a_contracted_sum(target, settings):
    """Each lane fuses its own product into the sum, and all store theirs to one shared address."""

    def scaled(x):
        y = torch.empty_like(x)
        scale_by_energy[(1,)](x, y, x.shape[1])
        return y

    x = torch.randn(4, 288, generator=torch.Generator().manual_seed(0))
    program = opt_fuse.capture(scaled, x, target=target)
    result = program.run(x, executor="emulator", settings=settings)
    torch.testing.assert_close(result, x * (x * x).sum(1, keepdim=True), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("target", "named"), [("b200", "tcgen05"), ("mi350x", "gfx950")])
def test_what_is_not_emulated_is_named(target, named):
    a, b = operands(torch.float16)
    with pytest.raises(UnknownInstruction, match=named):
        opt_fuse.capture(matmul, a, b, target=target).run(a, b, executor="emulator")


def test_settings_need_the_emulator(layer):
    inputs, _ = layer
    with pytest.raises(ValueError, match="emulator"):
        programs(inputs, "h100")[0].run(*inputs, settings=Settings())
    with pytest.raises(ValueError, match="approximation"):
        Settings(approximation=2)
    with pytest.raises(ValueError, match="contract"):
        Settings(contract="no")
    with pytest.raises(TypeError, match="Settings, not tuple"):
        programs(inputs, "h100")[0].run(*inputs, executor="emulator", settings=CORNERS)


@pytest.mark.parametrize(
    ("right", "swapped"),
    [("n1, n0, upper", "n0, n1, upper"), ("$1, 0f00000000", "0f00000000, $1")],
)
def test_swapped_operands_in_our_assembly_are_caught(layer, right, swapped):
    def swap(assembly):
        return dataclasses.replace(assembly, text=assembly.text.replace(right, swapped))

    row = arithmetic._NVIDIA
    faulty = dataclasses.replace(
        row,
        round_to_bf16=swap(row.round_to_bf16),
        round_to_bytes={limits: swap(each) for limits, each in row.round_to_bytes.items()},
    )
    with mock.patch.dict(arithmetic._ROWS, cuda=faulty):
        original, fused = programs(layer[0], "h100")
    assert swapped in str(fused)
    assert compiled_mismatches(original, fused, layer[0], CORNERS[:1])
