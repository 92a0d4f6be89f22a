"""What the first release offered still works, and the files that it wrote still open."""

import functools
import importlib
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import triton

import opt_fuse
from opt_fuse._moved import MOVED
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.targets.store import FOLDER_VARIABLE
from opt_fuse.tools import opt_fuse as driver
from opt_fuse.tools.fuse_report import cli as fuse_report
from released_cases import layer_inputs, parameters_of

FOLDER = Path(__file__).resolve().parents[2] / "released" / "1"


def expected_bits():
    x, w, w_scale = layer_inputs()

    def rounded(values):
        return values.astype(x.dtype).astype(np.float32)

    scale = rounded(abs(rounded(x)).max(axis=1, keepdims=True) / 127)
    codes = np.rint(rounded(rounded(x) / scale)).clip(-127, 127).astype(np.int32)
    product = (codes @ w.astype(np.int32).T).astype(np.float32)
    return (product * scale * w_scale).astype(x.dtype).view(np.uint16)


def what_breaks(line):
    """How a line of interface.txt no longer holds, if it does not."""
    module, name, *released = line.split()
    try:
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        return f"{line}: {error}"
    if released == ["-"]:
        return None
    now = parameters_of(value)
    kept = all(new in (old, old + "=") for old, new in zip(released, now, strict=False))
    if not kept or len(now) < len(released) or not all("=" in new for new in now[len(released) :]):
        return f"{line}: it now takes {now}"
    return None


def test_every_name_imports_and_takes_the_arguments_that_it_took():
    pytest.importorskip("jax")
    lines = (FOLDER / "interface.txt").read_text().splitlines()
    assert len(lines) > 300
    assert not list(filter(None, map(what_breaks, lines)))


@pytest.mark.parametrize(
    "line",
    [
        "opt_fuse.gone x",
        "opt_fuse gone",
        "opt_fuse load",
        "opt_fuse load file",
        "opt_fuse load path=",
    ],
)
def test_a_broken_interface_would_be_noticed(line):
    assert what_breaks(line)


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_old_path_gives_the_module_itself(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)


def test_old_paths_work_in_every_form_of_import():
    script = """
import opt_fuse.passes.analysis.raising.launch, opt_fuse.runtime.compare
from opt_fuse.dialects_ext import errors
from opt_fuse.runtime.check import to_numpy
from opt_fuse.passes.analysis.raising import walk
from opt_fuse.passes.raising import launch
assert errors.OptFuseError is opt_fuse.OptFuseError and opt_fuse.runtime.compare.compare
assert opt_fuse.passes.analysis.raising.launch is launch and walk.__package__ == launch.__package__
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert pickle.loads(b"copt_fuse.dialects_ext.errors\nOptFuseError\n.") is opt_fuse.OptFuseError


@pytest.mark.parametrize("name", ["captured", "raised", "fused", "fused-mi300x"])
def test_a_program_file_runs_optimizes_and_compiles(name):
    program = opt_fuse.load(FOLDER / f"{name}.mlir")
    assert get_attribute(program.module.operation, "fuse.format") == 1
    fused = opt_fuse.parse(str(program.optimize("always")))
    assert fused.launch_count == 1 and all(each.exact for each in fused.guarantees)
    as_it_is = program.optimize("never") if name == "raised" else program
    for each, executor in (as_it_is, "auto"), (fused, "auto"), (fused, "emulator"):
        result = each.run(*layer_inputs(), executor=executor)
        np.testing.assert_array_equal(result.view(np.uint16), expected_bits())


def test_a_fused_file_is_still_priced_as_a_matmul(capsys):
    assert fuse_report.main([str(FOLDER / "fused.mlir"), "--json"]) == 0
    now = json.loads(capsys.readouterr().out)["targets"][0]["before"]["kernels"]
    then = json.loads((FOLDER / "report.json").read_text())["targets"][0]["after"]["kernels"]
    assert [each["operations"] for each in now] == [each["operations"] for each in then]


def test_a_tuning_store_still_decides(monkeypatch, tmp_path):
    (stored,) = FOLDER.glob("tuning/v1/h100/triton-*")
    shutil.copytree(stored, tmp_path / "v1" / "h100" / f"triton-{triton.__version__}")
    program = opt_fuse.load(FOLDER / "captured.mlir")
    assert program.optimize().launch_count == 1
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    tuned = program.optimize()
    assert tuned.launch_count == 2
    assert any("the tuned tile 4x16x256" in each.message for each in tuned.remarks)


def test_a_gpu_description_still_loads(monkeypatch):
    monkeypatch.setenv("OPT_FUSE_GPUS", str(FOLDER / "gpus.toml"))
    assert (gpu_named("mycard").cores, gpu_named("mycard").arch.name) == (78, "sm_90")


def fields_of(value, path=""):
    """The path to every field of a JSON document, whatever its place in a list."""
    if isinstance(value, dict):
        return {path}.union(*(fields_of(each, f"{path}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        return {path}.union(*(fields_of(each, f"{path}[]") for each in value))
    return {path}


def test_remarks_and_reports_keep_their_fields(tmp_path, capsys):
    captured, remarks = str(FOLDER / "captured.mlir"), tmp_path / "remarks.json"
    command = [sys.executable, "-m", driver.__name__, captured, f"--remarks-output-file={remarks}"]
    subprocess.run(command, check=True, capture_output=True)
    assert fuse_report.main([captured, "--json"]) == 0
    for name, text in ("remarks", remarks.read_text()), ("report", capsys.readouterr().out):
        now, then = json.loads(text), json.loads((FOLDER / f"{name}.json").read_text())
        assert now["version"] == then["version"]
        assert fields_of(then) <= fields_of(now)
