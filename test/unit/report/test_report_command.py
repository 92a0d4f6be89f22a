import json
import re

import pytest
import torch

import opt_fuse
from opt_fuse import kernels
from opt_fuse.tools import fuse_run
from opt_fuse.tools.fuse_report import main
from opt_fuse.tools.fuse_report.terminal import render_terminal
from report_programs import HOSTILE


@pytest.fixture
def report(capsys, program_file):
    def report(*arguments, file=program_file):
        assert main([str(file), "--json", "--fusion=always", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def rows(stage):
    return {kernel["name"]: kernel for kernel in stage["kernels"]}


def test_the_figures_of_a_matmul_are_those_of_its_shapes_and_its_binary(report, program_file):
    (target,) = report()["targets"]
    matmul, binary = (
        rows(target["before"])["matmul_kernel"],
        opt_fuse.load(program_file).compile()[1],
    )
    assert (matmul["launches"], matmul["grid"]) == (2, [8, 1, 1])
    assert matmul["tile"].startswith("16x32x256") and "report_programs.py:" in matmul["source"]
    assert matmul["bytes"] == 256 + 256 * 256 + 256 * 4
    assert matmul["operations"] == 2 * 256 * 256
    assert matmul["intensity"] == pytest.approx(matmul["operations"] / matmul["bytes"])
    assert (matmul["registers"], matmul["spill_bytes"]) == (binary.registers, 0)
    assert matmul["shared_bytes"] == binary.shared_bytes and 0 < matmul["occupancy"] <= 1
    assert (matmul["predicted_time"]["kind"], matmul["measured_time"]) == ("predicted", None)
    code = target["code"][matmul["code"]]
    assert "tt.dot" in code["ir"] and "v_mfma" in code["assembly"]


def test_totals_graph_and_missed_fusions(report):
    (target,) = report()["targets"]
    before, after = target["before"], target["after"]
    assert (before["launches"], after["launches"]) == (6, 2)
    assert after["bytes"] < before["bytes"] == 2 * sum(row["bytes"] for row in before["kernels"])
    sources = [[edge["step"] for edge in step["reads"]] for step in before["steps"]]
    assert sources == [[], [0], [1, 0], [2], [3], [4, 3], [5]]
    assert before["steps"][-1]["name"] == "aten.flip.default"
    assert "dot-feeds-dot" in [note["reason"] for note in target["missed"]]


def test_every_time_has_the_unit_and_a_label(report, kernel_trace):
    def times(value):
        if isinstance(value, dict) and "unit" in value:
            yield value
        elif isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from times(each)

    micro, milli = (report("--trace", kernel_trace, f"--time-unit={unit}") for unit in ("us", "ms"))
    assert {(each["unit"], each["kind"]) for each in times(milli)} == {
        ("ms", "predicted"),
        ("ms", "measured"),
    }
    for small, large in zip(times(micro), times(milli), strict=True):
        assert small["value"] == pytest.approx(1000 * large["value"])
    remarks = json.dumps(report("--fusion=auto", "--time-unit=ms")["targets"][0]["remarks"])
    assert re.search(r"predicted 0\.\d+ ms", remarks) and " us" not in remarks
    before = micro["targets"][0]["before"]
    measured = rows(before)["matmul_kernel"]["measured_time"]
    assert (measured["value"], measured["samples"]) == (pytest.approx(4), 3)
    assert before["measured_time"] is None, "the other kernels were not measured"


def test_several_gpus_are_compared_and_a_profile_stays_with_its_vendor(report, kernel_trace):
    targets = report("--target=h100,gfx942", "--target", "mi300x", "--trace", kernel_trace)[
        "targets"
    ]
    matmuls = [rows(target["before"])["matmul_kernel"] for target in targets]
    assert [target["name"] for target in targets] == ["h100", "mi300x"]
    assert [bool(row["measured_time"]) for row in matmuls] == [False, True]
    assert "mma" in targets[0]["code"][matmuls[0]["code"]]["assembly"]


def test_a_trace_of_fuse_run_is_read_back_and_never_passes_for_a_gpus(
    report, program_file, tmp_path, capsys
):
    trace = tmp_path / "trace.json"
    options = ["--check", "--fusion=always", "--executor=evaluator", f"--trace={trace}"]
    assert fuse_run.main([str(program_file), *options]) == 0
    capsys.readouterr()
    events = json.loads(trace.read_text())["traceEvents"]
    assert {event.get("cat") for event in events} >= {"pass", "launch"}
    (target,) = report("--trace", trace)["targets"]
    for stage in (target["before"], target["after"]):
        assert (stage["measured_time"]["on"], stage["measured_time"]["kind"]) == (
            "CPU evaluator",
            "measured",
        )


def test_a_file_of_kernels_alone_has_resources_and_no_times(report, program_file, tmp_path):
    text = program_file.read_text()
    (path := tmp_path / "kernels.ttir").write_text(text[: text.index("  func.func")] + "}")
    alone = report(file=path)["targets"][0]["before"]["kernels"]
    assert len(alone) == 3
    assert all(each["registers"] and each["predicted_time"] is None for each in alone)


def test_a_target_that_cannot_run_a_kernel_says_why_and_has_no_total(report, tmp_path):
    x = torch.empty(2, 64, device="meta")
    program = opt_fuse.capture(kernels.quantize_fp8_rowwise, x, target="mi300x")
    (path := tmp_path / "fp8.mlir").write_text(str(program))
    before = report("--target=a100", file=path)["targets"][0]["before"]
    assert "a100" in before["kernels"][0]["problem"] and before["predicted_time"] is None


def test_the_table_labels_its_times_and_fits_a_narrow_terminal(hostile_report):
    wide = render_terminal(hostile_report)
    header = next(line for line in wide.split("\n") if line.startswith("kernel"))
    assert header.split() == [
        *("kernel", "launches", "source", "tile", "grid", "registers", "spills", "shared"),
        *("occupancy", "bytes", "operations", "intensity", "bound", "predicted", "measured"),
    ]
    assert re.search(r"^matmul_kernel .* 4\.00 us$", wide, re.MULTILINE)
    assert "\x1b" not in wide and HOSTILE.replace("\x1b", "\\x1b") in wide
    assert "dot-feeds-dot" in wide
    rules = [line for line in render_terminal(hostile_report, 80).split("\n") if line[:3] == "---"]
    assert len(rules) > 5 and max(map(len, rules)) <= 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mlir"], "cannot read absent.mlir: No such file"),
        (["bad.txt"], r"bad.txt:1:\d+: error: "),
        (["FILE", "--target=h100,h1000"], "unknown target 'h1000'; the GPUs are"),
        (["FILE", "--trace=bad.txt"], "bad.txt:3:0: error: End_Timestamp must be"),
        (["FILE", "--html=absent/report.html"], "cannot write absent/report.html"),
        (["bad.txt", "--html=./bad.txt"], "would overwrite the input"),
        (["FILE", "--tui"], "--tui needs"),
    ],
)
def test_errors_name_their_cause(arguments, message, program_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.txt").write_text("Kernel_Name,Start_Timestamp,End_Timestamp\na,1,2\na,3,x\n")
    assert main([each.replace("FILE", str(program_file)) for each in arguments]) == 1
    output = capsys.readouterr()
    assert re.search(message, output.err) and not output.out
    assert [path.name for path in tmp_path.iterdir()] == ["bad.txt"]
