"""The flags of `opt-fuse`, its exit statuses, and what it leaves on disk."""

import json
import os
import re
import subprocess
import sys

import pytest

from mutated_files import seed_files
from opt_fuse import load, parse
from opt_fuse.passes.pipeline import DEFAULT_PIPELINE
from opt_fuse.runtime.checking.seeded import seeded_arrays

COMMAND = [sys.executable, "-m", "opt_fuse.tools.opt_fuse"]


def test_the_example_is_the_same_across_hash_seeds_and_a_fixed_point(opt_fuse, example):
    runs = [
        subprocess.run(
            [*COMMAND, example], env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True
        )
        for seed in ("0", "1", "42")
    ]
    assert len({(run.returncode, run.stdout, run.stderr) for run in runs}) == 1
    output = runs[0].stdout
    assert output.count(b'"fuse.launch"') == output.count(b"tt.func") == 1
    assert opt_fuse(stdin=output).out.encode() == output


@pytest.mark.slow
def test_every_lit_input_is_the_same_across_hash_seeds():
    pieces = b"\n// -----\n".join(seed_files())
    first, second = (
        subprocess.run(
            [*COMMAND, "--split-input-file", "--fusion=always"],
            input=pieces,
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
        )
        for seed in ("1", "2")
    )
    assert first.stdout.count(b"fuse.tile") > 10
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)


def test_a_pipeline_gives_the_same_result_one_pass_at_a_time(opt_fuse, example):
    whole = opt_fuse(example, "--dump-pass-pipeline")
    text = example.read_text()
    for step in re.match(r"builtin.module\((.*)\)", whole.err)[1].split(","):
        text = opt_fuse(f"--pass-pipeline={step}", stdin=text.encode()).out
    assert text == whole.out


def test_mlirs_passes_between_ours_keep_the_fusion_and_the_bits(opt_fuse, example):
    tidy = "canonicalize,cse,sccp,inline,loop-invariant-code-motion,symbol-dce"
    pipeline = f",{tidy},".join(DEFAULT_PIPELINE)
    original = load(example)
    fused = parse(opt_fuse(example, f"--pass-pipeline={tidy},{pipeline},{tidy}").out)
    inputs = seeded_arrays(original.parameters)
    assert fused.launch_count == 1
    assert fused.run(*inputs).tobytes() == original.run(*inputs).tobytes()


def imported_by(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *words],
        capture_output=True,
        text=True,
        check=True,
    )
    return set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))


def test_the_command_imports_only_what_it_needs(example):
    assert not imported_by("--help") & {"numpy", "jaxlib"}
    assert imported_by(example) & {"jaxlib", "jax", "torch", "triton"} == {"jaxlib"}


def test_flags_take_one_dash_or_two_and_a_value_either_way(opt_fuse, example):
    two = opt_fuse("--target=mi300x", "--fusion=never", "--cse", example)
    one = opt_fuse("-target", "mi300x", "-fusion", "never", "-cse", "-verify-each=0", example)
    assert 'fuse.target = "mi300x"' in two.out and one == two


def test_fusion_is_the_default_of_each_named_pass_and_an_option_overrides_it(opt_fuse, example):
    def groups(*flags):
        return opt_fuse(example, "--raise-kernels=fusion=always", *flags).out.count('"fuse.group"')

    assert groups("--fuse-epilogue", "--fusion=always") == 2
    assert groups("--fuse-epilogue", "--fusion=never") == 3
    assert groups("--fuse-epilogue=fusion=always", "--fusion=never") == 2


def test_fold_qdq_runs_only_when_it_is_allowed(opt_fuse, small):
    assert "fold-qdq" not in opt_fuse(small, "--dump-pass-pipeline").err
    assert ",fold-qdq" in opt_fuse(small, "--dump-pass-pipeline", "--allow-fold-qdq").err


def test_no_inline_asm_reaches_the_passes(opt_fuse, example):
    assert "inline_asm" in opt_fuse(example).out
    assert "inline_asm" not in opt_fuse(example, "--no-inline-asm").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--fuse-epilog"], "unknown pass 'fuse-epilog'; did you mean 'fuse-epilogue'?"),
        (["--fuse-epilogue=fusion=often"], "takes auto|always|never, not 'often'"),
        (["--fuse-epilogue=fuson=auto"], "has no option 'fuson'; its options are: fusion"),
        (["--canonicalize=speed=1"], "invalid options for 'canonicalize': no such option speed"),
        (["--pass-pipeline=builtin.module(cse"], "unbalanced brackets"),
        (["--pass-pipeline=scf.for(cse)"], "cannot nest passes under 'scf.for'"),
        (["--pass-pipeline=cse", "--cse"], "give only one of"),
        (["--target=h1000"], "the GPUs are a100"),
        (["--fusion=often"], "invalid choice"),
        (["--emit=ptx", "--target=mi300x"], "mi300x has no ptx; use --emit=amdgcn"),
        (["--remarks-filter=("], "invalid regular expression"),
        (["--load-pass-plugin=absent.py"], "no such file"),
        (["--run-reproducer"], "is not a reproducer"),
        (["--mlir-print-ir-after=cse"], "'cse', which is not in the pipeline"),
        (["-o"], "expected one argument"),
    ],
)
def test_a_mistake_on_the_command_line_exits_with_2(opt_fuse, small, words, message):
    outcome = opt_fuse(small, *words)
    assert (outcome.status, outcome.out) == (2, "")
    assert "error: " in outcome.err and message in outcome.err


def test_files_that_cannot_be_read_or_written_exit_with_1(opt_fuse, small):
    for words, message in [
        (["absent.mlir"], "cannot read absent.mlir: No such file"),
        (["."], "cannot read .: Is a directory"),
        ([small, "-o", "absent/out.mlir"], "cannot write absent/out.mlir: No such file"),
    ]:
        outcome = opt_fuse(*words)
        assert outcome.status == 1 and message in outcome.err


def test_the_output_file_is_replaced_only_on_success(opt_fuse, example, tmp_path):
    (path := tmp_path / "program.mlir").write_text(example.read_text())
    path.chmod(0o640)
    (tmp_path / "link.mlir").symlink_to(path)
    assert opt_fuse(path, "-o", "link.mlir").status == 0
    fused = path.read_text()
    assert fused == opt_fuse(example).out and path.stat().st_mode & 0o777 == 0o640

    path.write_text(half_bad := f"{fused}// -----\nnonsense")
    assert opt_fuse(path, "--split-input-file", "-o", path).status == 1
    assert path.read_text() == half_bad
    assert sorted(os.listdir()) == ["link.mlir", "program.mlir"]


@pytest.mark.parametrize(
    ("target", "stage", "evidence"),
    [
        ("h100", "ttir", r"tt\.func public @fused"),
        ("h100", "ttgir", "#ttg.blocked"),
        ("h100", "llir", "nvptx64|ptx_kernel"),
        ("h100", "ptx", "dp4a"),
        ("mi300x", "amdgcn", r"\.amdgcn_target .*gfx942"),
    ],
)
def test_emit_prints_each_stage_of_the_one_fused_kernel(opt_fuse, example, target, stage, evidence):
    outcome = opt_fuse(example, f"--target={target}", f"--emit={stage}")
    assert re.search(evidence, outcome.out) and " -----\n" not in outcome.out


def test_emit_refuses_a_program_that_is_still_raised(opt_fuse, example):
    outcome = opt_fuse(example, "--raise-kernels", "--emit=ptx")
    assert outcome.status == 1 and "end with --emit-kernels" in outcome.err


def test_dumps_name_their_pass_and_read_back(opt_fuse, example):
    def banners(*flags):
        outcome = opt_fuse(example, "--raise-kernels", "--legalize-round-even", *flags)
        return re.findall(r"IR Dump (\w+) \w+ \(([\w-]+)\)", outcome.err), outcome

    assert banners("--mlir-print-ir-before-all", "--mlir-print-ir-after=raise-kernels")[0] == [
        ("Before", "raise-kernels"),
        ("After", "raise-kernels"),
        ("Before", "legalize-round-even"),
    ]
    assert banners("--mlir-print-ir-after-change")[0][0] == ("After", "raise-kernels")
    found, outcome = banners("--mlir-print-ir-after-all", "--remarks=none")
    again = opt_fuse("--split-input-file", "--pass-pipeline=", stdin=outcome.err.encode())
    assert len(found) == 2 and again.out.endswith(outcome.out)


def test_timing_and_statistics_name_each_pass(opt_fuse, example):
    report = opt_fuse(example, "--mlir-timing", "--mlir-pass-statistics").err
    assert re.search(r"\d\.\d{4} \( *\d+\.\d%\)  fuse-prologue\n", report)
    assert re.search(r"\nfuse-epilogue\n  \(S\) 1 \w+", report)


def test_remarks_point_at_python_and_can_be_filtered_and_written_as_json(opt_fuse, example):
    everything = opt_fuse(example).err.splitlines()
    assert everything and all(re.match(r"\S+\.py:\d+:\d+: remark: ", line) for line in everything)
    assert opt_fuse(example, "--remarks=none").err == ""
    assert opt_fuse(example, "--remarks=missed", "--remarks-filter=epilogue").err == ""
    kept = opt_fuse(example, "--remarks-filter=^fuse-epilogue:").err.splitlines()
    assert kept and kept == [line for line in everything if "[fuse-epilogue:" in line]

    assert opt_fuse(example, "--remarks-output-file=remarks.json").err == ""
    with open("remarks.json") as file:
        document = json.load(file)
    assert document == json.loads(opt_fuse(example, "--remark-format=json").err)
    assert document["version"] == 1 and len(document["remarks"]) == len(everything)
    for row, line in zip(document["remarks"], everything, strict=True):
        assert line.startswith("{file}:{line}:{column}: remark: ".format(**row["location"]))
        assert row["message"] in line and line.endswith(f"[{row['pass']}:{row['name']}]")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("what // expected-error {{custom op 'what'}}", None),
        ("// expected-error @+1 {{what}}\nwhat", None),
        ("what\n// expected-error-re @above {{op '{{w.*t}}' is}}", None),
        ("what // expected-error {{w.*t}}", "unexpected error: custom op 'what'"),
        ("what\n// expected-error {{what}}", ':2:4: error: expected error "what" was not produced'),
        ("module {} // expected-remark {{hello}}", 'expected remark "hello" was not produced'),
        ("tt.func @a() { tt.return }\ntt.func @b() { tt.return }", "unexpected remark: nothing"),
    ],
)
def test_verify_diagnostics(opt_fuse, text, complaint):
    outcome = opt_fuse("--verify-diagnostics", stdin=text.encode())
    assert outcome.status == (complaint is not None)
    assert complaint in outcome.err if complaint else outcome.err == ""


def test_a_bad_piece_does_not_stop_the_others(opt_fuse):
    text = b"// RUN: x\n// -----\nmodule @a {}\n// -----\nwhat\n// -----\nmodule @b {}\n"
    outcome = opt_fuse("--split-input-file", stdin=text)
    assert outcome.status == 1 and outcome.err.startswith("<stdin>:5:1: error: ")
    assert re.findall(r"@\w|// -----", outcome.out) == ["@a", "// -----", "// -----", "@b"]


def test_text_from_the_file_cannot_drive_the_terminal(opt_fuse):
    outcome = opt_fuse(stdin=b'func.func @main() {\n"a.\\1B[2J"() : () -> ()\nreturn }')
    assert outcome.status == 1 and "[2J" in outcome.err and "\x1b" not in outcome.err


def test_a_closed_pipe_ends_the_command_quietly(example):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COMMAND, example, "--remarks=none"], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_version_names_the_packages_that_matter(opt_fuse):
    import jaxlib

    assert f"\njaxlib {jaxlib.__version__}\ntriton 3." in opt_fuse("-version").out
