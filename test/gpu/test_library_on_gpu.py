"""The kernel library against torch, and a trace of real launches."""

import json

import pytest
import torch

import opt_fuse
from library_cases import cases
from library_references import assert_same, random_tensor
from opt_fuse import kernels
from opt_fuse.targets.gpus import present_gpu
from opt_fuse.tools import fuse_report, fuse_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("rows", [1, 300])
def test_every_kernel_equals_its_reference(rows):
    if not present_gpu().arch.fp8:
        pytest.skip("needs a GPU with fp8")
    for case in cases(rows, 256, 1024, present_gpu().name, "cuda", tables=5):
        case.check()


def test_mul_rounds_scalars_as_torch_does_on_a_gpu():
    x, scalar = random_tensor([3000], torch.bfloat16).cuda(), torch.tensor(1.1)
    for other in (1.1, scalar, scalar.cuda(), torch.tensor([257], device="cuda")):
        assert_same(kernels.mul(x, other), torch.mul(x, other))
        assert_same(kernels.mul(other, x), torch.mul(other, x))


def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**31 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 5
    assert torch.equal(kernels.mul(x, x), x * x)


def test_a_trace_gives_every_launch_a_time_from_the_gpu(root, tmp_path, capsys):
    file, trace = root / "examples" / "w8a8_decode.mlir", tmp_path / "trace.json"
    target = f"--target={present_gpu().name}"
    assert fuse_run.main([str(file), target, "--check", f"--trace={trace}"]) == 0
    capsys.readouterr()
    assert fuse_report.main([str(file), target, "--json", f"--trace={trace}"]) == 0
    after = json.loads(capsys.readouterr().out)["targets"][0]["after"]
    assert after["measured_time"]["on"] == "GPU" and after["measured_time"]["value"] > 0
    assert after["launches"] < opt_fuse.load(file).launch_count
