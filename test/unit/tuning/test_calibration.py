import json
import re

import pytest
import torch

import opt_fuse
from layer_kernels import capture_w8a8
from opt_fuse import OptFuseError
from opt_fuse.runtime.disk_cache import cache_key
from opt_fuse.runtime.tuning import calibration
from opt_fuse.targets.gpus import GPUS, Calibration
from opt_fuse.targets.store import FOLDER_VARIABLE, Store
from opt_fuse.tools import fuse_run
from opt_fuse.tools.fuse_report import cli as fuse_report
from stand_in import StandIn

H100 = GPUS["h100"]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    return Store(H100)


def card(target, launch_microseconds, terabytes_per_second):
    def milliseconds(launched):
        moved = launched.grid[0] * 4096 * 4 if launched.name == "read_all" else 0
        return (launch_microseconds + moved / terabytes_per_second / 1e6) / 1000

    return StandIn(target, "record", cost=milliseconds)


def predicted(program):
    (message,) = (each.message for each in program.optimize().remarks if each.name == "tile")
    return float(re.search(r"predicted ([0-9.]+) us", message)[1])


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_the_cards_figures_are_recovered_and_stored(target):
    with card(target, 1.3, 2.0):
        measured = opt_fuse.calibrate(mebibytes=4)
    assert measured.launch_microseconds == pytest.approx(1.3)
    assert measured.terabytes_per_second == pytest.approx(2.0)
    assert Store(GPUS[target]).calibrated_gpu().calibration == measured
    assert Store(GPUS["a100"]).calibrated_gpu() is GPUS["a100"]


def test_the_read_touches_every_word():
    words = torch.arange(3 * 4096, dtype=torch.int32)
    out = words.new_zeros(3)
    with opt_fuse.evaluate_launches("h100"):
        calibration.read_all[(3,)](words, out, 4096)
    assert out.tolist() == [4095, 8191, 12287]


def test_a_dear_launch_makes_auto_merge_more(store):
    program = capture_w8a8(16, 4096, 4096, "h100")
    key = cache_key(program)
    assert program.optimize().launch_count == 2
    store.put_calibration(Calibration(20, 3.0))
    assert program.optimize().launch_count == 1
    assert cache_key(program) != key
    assert program.optimize(target="h200").launch_count == 2


def test_remarks_and_the_report_follow_the_bandwidth(store, tmp_path, capsys):
    program = capture_w8a8(1, 4096, 4096, "h100")
    store.put_calibration(Calibration(2, 0.5))
    streaming = 4096 * 4096 / 0.5e6
    assert streaming < predicted(program) < 1.3 * streaming
    (path := tmp_path / "layer.mlir").write_text(str(program))
    assert fuse_report.main([str(path), "--json", "--time-unit=us"]) == 0
    time = json.loads(capsys.readouterr().out)["targets"][0]["after"]["predicted_time"]
    assert time["value"] == pytest.approx(predicted(program), abs=0.06)


@pytest.mark.parametrize(("launch", "bandwidth"), [(1.3, 9.0), (0, 2.0)])
def test_an_impossible_measurement_is_not_stored(store, launch, bandwidth):
    with card("h100", launch, bandwidth), pytest.raises(OptFuseError, match="nothing is stored"):
        opt_fuse.calibrate(mebibytes=4)
    assert not store.calibration_path.exists()


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[1]",
        '{"version": 1}',
        '{"version": 2, "launch_microseconds": 1, "terabytes_per_second": 1}',
        '{"version": 1, "launch_microseconds": 1, "terabytes_per_second": 0}',
        '{"version": 1, "launch_microseconds": NaN, "terabytes_per_second": 1}',
    ],
)
def test_a_damaged_calibration_is_ignored_with_a_warning(store, text):
    store.create()
    store.calibration_path.write_text(text)
    with pytest.warns(UserWarning, match="ignoring the calibration"):
        assert store.calibrated_gpu() is H100


def test_fuse_run_calibrates(store, root, capsys, monkeypatch):
    monkeypatch.setattr(calibration.calibrate, "__defaults__", (4,))
    with card("h100", 1.3, 2.0):
        file = str(root / "examples/w8a8_decode.mlir")
        assert fuse_run.main([file, "--calibrate", "--executor=triton"]) == 0
    assert "calibrated h100: 1.30 us a launch, 2.00 TB/s" in capsys.readouterr().err
    assert store.calibration_path.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_calibration_needs_a_gpu_and_a_size(root, capsys):
    with pytest.raises(OptFuseError, match="on a GPU, and there is none"):
        opt_fuse.calibrate()
    with pytest.raises(ValueError, match="mebibytes must be a positive"):
        opt_fuse.calibrate(0)
    assert fuse_run.main([str(root / "examples/w8a8_decode.mlir"), "--calibrate"]) == 1
    assert "--calibrate times kernels on a GPU" in capsys.readouterr().err
