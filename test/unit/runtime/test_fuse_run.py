"""fuse-run and the GPU benchmark: on the evaluator, and over the stand-in with its own clock."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import opt_fuse
from launch_kernels import chain, integers, scale
from opt_fuse import Program
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.passes.registry import build_pass
from opt_fuse.runtime.checking.seeded import seeded_arrays
from opt_fuse.tools.fuse_run import main
from stand_in import StandIn
from user_kernels import quantizers

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture
def file(tmp_path):
    def function(x, y):
        scale(chain(x, y[1:]), out=x)
        return scale(y[::2])

    path = tmp_path / "program.mlir"
    path.write_text(str(opt_fuse.capture(function, integers(40).half(), integers(42).half()[1:])))
    return str(path)


def test_check_names_every_output(file, capsys):
    assert main([file, "--check", "--fusion=always", "--executor=evaluator"]) == 0
    output = capsys.readouterr().out
    assert "result 0 is exact" in output and "argument 0 is " in output
    assert "matches the original on the CPU evaluator" in output


def test_check_takes_a_raised_file(file, capsys):
    raised = opt_fuse.load(file)
    run_pipeline(raised.module, [build_pass("raise-kernels")])
    Path(file).write_text(str(raised))
    assert "fuse.group" in str(raised)
    assert main([file, "--check", "--fusion=always", "--executor=evaluator"]) == 0
    with pytest.raises(opt_fuse.InvalidProgram, match="run emit-kernels first"):
        raised.run(*seeded_arrays(raised.parameters))


def test_check_sees_a_wrong_write_in_place(file, capsys, monkeypatch):
    def miscompile(program, *args, **options):
        return opt_fuse.parse(str(program).replace("arith.subf", "arith.addf"))

    monkeypatch.setattr(Program, "optimize", miscompile)
    assert main([file, "--check", "--executor=evaluator"]) == 1
    assert "MISMATCH on the CPU evaluator: argument 0: 40 of 40" in capsys.readouterr().out


@pytest.mark.parametrize("target", ["h100", "a100"])
def test_check_runs_compiled_code_on_the_emulator(file, capsys, target):
    assert main([file, "--check", "--executor=emulator", f"--target={target}"]) == 0
    assert "matches the original on the CPU emulator" in capsys.readouterr().out


def test_check_sees_a_fault_that_only_a_nan_shows(tmp_path, capsys, monkeypatch):
    def miscompile(program, *args, **options):
        return opt_fuse.parse(str(program).replace("arith.maxnumf", "arith.maximumf"))

    program = opt_fuse.capture(lambda x: quantizers.whole_row(x)[1], torch.empty(8, 64))
    (tmp_path / "p.mlir").write_text(str(program))
    monkeypatch.setattr(Program, "optimize", miscompile)
    assert main([str(tmp_path / "p.mlir"), "--check", "--executor=evaluator"]) == 1
    assert "got nan (on NaN and infinities)" in capsys.readouterr().out


def test_integers_that_may_be_indices_stay_in_range(tmp_path):
    program = opt_fuse.capture(lambda x, i: scale(x[i]), integers(8), integers(5).long())
    (tmp_path / "p.mlir").write_text(str(program))
    assert main([str(tmp_path / "p.mlir"), "--check"]) == 0


def test_a_stablehlo_file_is_checked_against_its_unfused_form(tmp_path, capsys):
    (tmp_path / "p.mlir").write_text("""
        func.func @main(%x: tensor<8xi32>) -> tensor<8xi32> {
          %0 = stablehlo.multiply %x, %x : tensor<8xi32>
          %1 = stablehlo.add %0, %x : tensor<8xi32>
          return %1 : tensor<8xi32>
        }""")
    assert main([str(tmp_path / "p.mlir"), "--check"]) == 0
    assert "result 0 is exact" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("module {", "bad.mlir:1:"),
        ("tt.func public @k() { tt.return }", "no host function"),
    ],
)
def test_a_bad_file_is_one_line(tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "bad.mlir").write_text(text)
    assert main([str(tmp_path / "bad.mlir"), "--check"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "error:" in line


@without_gpu
def test_with_no_gpu_there_are_no_times(file, tmp_path, capsys, root):
    times, plot = tmp_path / "t.json", tmp_path / "t.svg"
    assert main([file, "--bench", f"--json={times}", f"--plot={plot}"]) == 0
    assert json.loads(times.read_text()) == {"version": 1, "gpu": None, "rows": []}
    assert runpy.run_path(str(root / "benchmarks" / "w8a8_on_gpu.py"))["main"]([]) == 0
    assert capsys.readouterr().out.count("There is no GPU here") == 2 and not plot.exists()


def test_bench_reads_the_devices_clock(file, tmp_path):
    times = tmp_path / "t.json"
    with StandIn("mi300x", evaluate="record", cost=lambda launch: 0.002):
        assert main([file, "--bench", "--executor=triton", f"--json={times}"]) == 0
    original, fused = json.loads(times.read_text())["rows"]
    assert [original["eager_us"], original["graph_us"]] == pytest.approx([8, 8])
    assert fused["graph_us"] < 7


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gpu_benchmark_checks_values_then_times(root, tmp_path, everything):
    pytest.importorskip("matplotlib")
    benchmark = runpy.run_path(str(root / "benchmarks" / "w8a8_on_gpu.py"))
    tuner, names = benchmark["by_hand_kernel"], list(benchmark["contenders"]())
    tuner.configs = tuner.configs[1:2]
    names = names if everything else names[:-1]
    times, plot = tmp_path / "t.json", tmp_path / "t.svg"
    sizes = ["--m", "3", *["40"] * everything, "--n=128", "--k=256", "--only", *names]
    with StandIn("h100", cost=lambda launch: 0.001) as gpu:
        timed = benchmark["measure"]

        def measure(site, call):  # The values are checked by now.
            gpu.evaluate = "record"
            result = timed(site, call, calls=2)
            gpu.evaluate = True
            return result

        benchmark["main"].__globals__["measure"] = measure
        assert benchmark["main"]([*sizes, f"--json={times}", f"--plot={plot}"]) == 0
    rows = json.loads(times.read_text())["rows"]
    assert [round(row["graph_us"]) for row in rows[:6]] == [3, 1, 1, 1, 2, 0]
    assert not any("note" in row for row in rows) and "by hand, 2 launches" in plot.read_text()
