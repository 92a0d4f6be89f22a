"""The kernel library against torch, and a trace of real launches."""

import json

import pytest
import torch

import opt_fuse
from library_cases import cases
from library_references import assert_same, random_tensor
from opt_fuse import kernels
from opt_fuse.tools import fuse_report, fuse_run


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("name", [case.name for case in cases(1, 128, 128, "h100")])
def test_a_kernel_equals_its_reference(card, name, rows):
    if not card.gpu.arch.fp8:
        pytest.skip("needs a GPU with fp8")
    shape = card.size((rows, 256, 1024), (min(rows, 37), 128, 256))
    every = cases(*shape, card.gpu.name, card.device, tables=5)
    next(case for case in every if case.name == name).check()


def test_mul_rounds_scalars_as_torch_does_on_a_gpu(real_card):
    x, scalar = random_tensor([3000], torch.bfloat16).cuda(), torch.tensor(1.1)
    for other in (1.1, scalar, scalar.cuda(), torch.tensor([257], device="cuda")):
        assert_same(kernels.mul(x, other), torch.mul(x, other))
        assert_same(kernels.mul(other, x), torch.mul(other, x))


def test_more_than_2_to_the_31_elements(real_card):
    x = torch.ones(2**31 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 5
    assert torch.equal(kernels.mul(x, x), x * x)


def test_a_trace_gives_every_launch_a_time_from_the_gpu(card, example, tmp_path, capsys):
    trace, target = tmp_path / "trace.json", f"--target={card.gpu.name}"
    options = [target, f"--executor={card.executor}", "--check", f"--trace={trace}"]
    assert fuse_run.main([str(example), *options]) == 0
    capsys.readouterr()
    assert fuse_report.main([str(example), target, "--json", f"--trace={trace}"]) == 0
    after = json.loads(capsys.readouterr().out)["targets"][0]["after"]
    assert after["launches"] < opt_fuse.load(example).launch_count
    if card.is_rehearsal:
        pytest.skip("torch's profiler does not see the stand-in's launches")
    assert after["measured_time"]["on"] == "GPU" and after["measured_time"]["value"] > 0
