"""The library under `capture` and `fuse`."""

import runpy

import pytest
import torch

import opt_fuse
from library_cases import cases
from library_references import assert_same, random_tensor
from opt_fuse import kernels
from opt_fuse.kernels import w8a8
from stand_in import StandIn


@pytest.fixture(scope="module")
def mlp(root):
    return runpy.run_path(root / "examples" / "quantized_mlp.py")


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_the_mlp_keeps_at_most_half_its_launches_at_one_row(mlp, target):
    kind = "fp8-rowwise"
    arguments = mlp["mlp_arguments"](kind, 1, 4096, 14336, target, "meta")
    program = opt_fuse.capture(mlp["MLPS"][kind], *arguments, target=target)
    assert program.launch_count == 7
    assert 2 * program.optimize().launch_count <= program.launch_count


@pytest.mark.parametrize(
    ("kind", "target"), [("fp8-rowwise", "h100"), ("fp8-blockwise", "mi300x"), ("int4", "h100")]
)
def test_the_fused_mlp_computes_an_mlp(mlp, kind, target):
    x, norm = (random_tensor(shape, torch.bfloat16) / 7 for shape in ([2, 256], [256]))
    shapes = [384, 256], [384, 256], [256, 384]
    gate, up, down = (random_tensor(s, torch.float32, seed) / 100 for seed, s in enumerate(shapes))
    weights = [mlp["quantize_weight"](each, kind, target) for each in (gate, up, down)]
    fused = opt_fuse.fuse(mlp["MLPS"][kind], target=target, fusion="always", strict=True)
    actual = fused(x, norm, *weights).float()
    assert fused.program(x, norm, *weights).launch_count == 2

    with opt_fuse.evaluate_launches(target):
        unfused = mlp["MLPS"][kind](x, norm, *weights).float()
    normed = torch.rms_norm(x.float(), [256], norm.float())
    exact = (torch.nn.functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
    assert (actual - unfused).norm() < 0.01 * unfused.norm()
    assert (actual - exact).norm() < (0.25 if kind == "int4" else 0.1) * exact.norm()


@pytest.mark.parametrize("shape", [(), (203,), (37, 1), (37, 203)])
def test_mul_fuses_as_a_prologue_and_as_an_epilogue(shape):
    def layer(x, factor, weight, scales):
        return kernels.mul(w8a8.linear(kernels.mul(x, factor), weight, scales), factor)

    x, factor = random_tensor([37, 203], torch.bfloat16), random_tensor(shape, torch.bfloat16, 1)
    weight, scales = w8a8.quantize_weights(random_tensor([203, 203], torch.float32))
    program = opt_fuse.capture(layer, x, factor, weight, scales)
    fused = program.optimize(fusion="always")
    assert (program.launch_count, fused.launch_count) == (5, 1)
    with opt_fuse.evaluate_launches():
        expected = w8a8.linear(x * factor, weight, scales) * factor
    assert_same(fused.run(x, factor, weight, scales), expected)


@pytest.mark.parametrize("target", ["h100", pytest.param("mi300x", marks=pytest.mark.slow)])
def test_every_kernel_works_under_fuse(target):
    for case in cases(3, 128, 256, target, "cpu", tables=3):
        case.check(opt_fuse.fuse(case.call, target=target, strict=True))


def test_tuples_of_tensors_pass_through_tritons_own_launcher():
    with StandIn("mi300x") as gpu:
        for case in cases(3, 128, 256, "mi300x", "cpu", tables=3)[-2:]:
            program = case.capture("mi300x")
            case.check(lambda *arguments: program.run(*arguments, executor="triton"))  # noqa: B023
    assert len(gpu.launches) == 2
