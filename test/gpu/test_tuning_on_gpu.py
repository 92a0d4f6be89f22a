"""Detection, split-K and the tuner, on the GPU that is present."""

import pytest
import torch

import opt_fuse
from layer_kernels import matmul, optimized
from opt_fuse.kernels import w8a8
from opt_fuse.targets.gpus import present_gpu
from opt_fuse.targets.store import FOLDER_VARIABLE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_the_detected_gpu_is_torchs():
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert present_gpu().cores == properties.multi_processor_count


def test_a_split_gives_the_same_bits_every_time():
    a, b = (torch.randn(rows, 8192, device="cuda").half() for rows in (16, 128))
    split = optimized(opt_fuse.capture(matmul, a, b), tile="16x32x64:num_stages=2:split_k=8")
    first = split.run(a, b)
    torch.testing.assert_close(first, (a.double() @ b.double().T).half(), rtol=2e-3, atol=2e-2)
    assert all(torch.equal(split.run(a, b), first) for _ in range(20))


def test_no_candidate_of_the_tuner_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    x = torch.randn(16, 1024, device="cuda").bfloat16()
    tensors = x, *w8a8.quantize_weights(torch.randn(1024, 1024, device="cuda"))
    program = opt_fuse.capture(w8a8.linear, *tensors)
    tuned = opt_fuse.tune(program, *tensors, tiles=2)
    assert [each for each in tuned.rejected if "result 0" in each] == []
    assert torch.equal(tuned.program.run(*tensors), w8a8.linear(*tensors))
    assert str(program.optimize()) == str(tuned.program)
