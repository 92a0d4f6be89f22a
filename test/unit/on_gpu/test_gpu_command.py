"""`benchmarks/on_gpu.py`, as a user runs it on a machine with no GPU."""

import json
import os
import runpy
import subprocess
import sys
import zipfile

import numpy as np
import pytest

STAGES = ["machine", "tests", "emulator", "w8a8", "hardware", "schedules", "predictions"]


@pytest.fixture
def command(root, tmp_path):
    def run(*options):
        hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        line = [sys.executable, root / "benchmarks" / "on_gpu.py", "--out=out", *options]
        done = subprocess.run(
            line, cwd=tmp_path, env=os.environ | hidden, capture_output=True, text=True
        )
        file = tmp_path / "out" / "on_gpu.json"
        return done, json.loads(file.read_text()) if file.exists() else None

    return run


def statuses(document):
    return {stage: {row["status"] for row in rows} for stage, rows in document["stages"].items()}


def test_with_no_gpu_there_are_no_times(command):
    done, document = command()
    assert done.returncode == 0 and "There is no GPU here" in done.stdout
    assert statuses(document) == {"machine": {"skipped"}} and document["card"] is None


@pytest.mark.parametrize(
    ("option", "message"),
    [("--rehearse=h1000", "unknown target"), ("--only=(", "regular"), ("--jobs=0", "positive")],
)
def test_a_bad_option_is_named(command, option, message):
    done, document = command(option)
    assert done.returncode == 2 and message in done.stderr and document is None


def test_a_budget_too_short_for_anything(command):
    done, document = command("--rehearse=h100", "--seconds=1e-9", "--stages=w8a8")
    assert done.returncode == document["exit_status"] != 0 and "w8a8" not in document["stages"]
    assert "There was no time for: w8a8" in done.stdout


def test_a_short_rehearsal(command, tmp_path):
    only = r"alone\[f32-assembly|^x / y$|^original, M = 1$|Triton launch|^bf16 16 |^w8a8 1 x 28672"
    stages = ["--stages", *STAGES[1:]]  # The stage "layers" takes too long even for one item.
    done, document = command("--rehearse=h100", "--jobs=1", f"--only={only}", *stages)
    assert done.returncode == 0, done.stdout
    assert statuses(document) == {stage: {"passed"} for stage in STAGES}
    assert "times mean nothing" in document["rehearsal"] and document["rehearsal"] in done.stdout
    assert "a stand-in for h100" in done.stdout
    # The stand-in's division errs by the two units that the manual allows.
    (division,) = document["stages"]["emulator"]
    assert (division["most_ulps"], division["outside"]) == (2, 0)
    with zipfile.ZipFile(tmp_path / "out" / "arrays.zip") as archive:
        kept = {key: x.view("f4") for key, x in np.load(archive.open(division["arrays"])).items()}
    np.testing.assert_allclose(kept["card"], kept["input0"] / kept["input1"], rtol=1e-6)
    # The stand-in's clock advances by the same amount at each launch, and the chain has three.
    (chain,), (launch, _) = document["stages"]["w8a8"], document["stages"]["hardware"]
    assert chain["eager_us"] == chain["graph_us"] == chain["cold_us"] == 3 * launch["measured"] > 0


def test_a_contender_must_be_right_on_its_second_call_too(root):
    benchmark = runpy.run_path(str(root / "benchmarks" / "w8a8_on_gpu.py"))
    problem = benchmark["Problem"]("cpu", 3, 128, 256)
    right = benchmark["by_torch"](*problem.operands)
    assert problem.is_solved_by(lambda *_: right, False)
    for wrong in (right * 1.1, right * float("nan")):
        results = iter([right, wrong])
        assert not problem.is_solved_by(lambda *_, results=results: next(results), False)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_the_whole_rehearsal(command, target):
    done, document = command(f"--rehearse={target}")
    assert done.returncode == 0, done.stdout
    assert all("passed" in statuses(document)[stage] for stage in [*STAGES, "layers"])
    if target == "h100":
        assert statuses(document)["emulator"] == {"passed"}
