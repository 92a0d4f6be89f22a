"""Detection, split-K and the tuner, on the GPU that is present."""

import pytest
import torch

import opt_fuse
from layer_kernels import matmul, optimized
from opt_fuse.kernels import w8a8
from opt_fuse.targets.detection import present_gpu
from opt_fuse.targets.store import FOLDER_VARIABLE


def test_the_detected_gpu_is_torchs(card):
    assert present_gpu().cores == card.properties.multi_processor_count


def test_a_split_gives_the_same_bits_every_time(card):
    a, b = (
        torch.randn(rows, card.size(8192, 1024), device=card.device).half() for rows in (16, 128)
    )
    split = optimized(opt_fuse.capture(matmul, a, b), tile="16x32x64:num_stages=2:split_k=8")
    first = split.run(a, b, executor=card.executor)
    torch.testing.assert_close(first, (a.double() @ b.double().T).half(), rtol=2e-3, atol=2e-2)
    for _ in range(card.size(20, 1)):
        assert torch.equal(split.run(a, b, executor=card.executor), first)


def test_no_candidate_of_the_tuner_is_wrong(card, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    size = card.size(1024, 64)
    x = torch.randn(16, size, device=card.device).bfloat16()
    tensors = x, *w8a8.quantize_weights(torch.randn(size, size, device=card.device))
    program = opt_fuse.capture(w8a8.linear, *tensors)
    timer = (lambda candidate: candidate.launch_count) if card.is_rehearsal else None
    tuned = opt_fuse.tune(program, *tensors, tiles=2, timer=timer)
    assert [each for each in tuned.rejected if "result 0" in each] == []
    assert torch.equal(tuned.program.run(*tensors, executor=card.executor), w8a8.linear(*tensors))
    assert str(program.optimize()) == str(tuned.program)


def test_calibration_measures_the_card(card, tmp_path, monkeypatch):
    if card.is_rehearsal:
        pytest.skip("the stand-in's clock gives every launch the same time")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    measured = opt_fuse.calibrate()
    assert 0.1 < measured.launch_microseconds < 20
    assert measured.terabytes_per_second > 0.3 * card.gpu.terabytes_per_second
