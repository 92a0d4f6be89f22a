"""Passes from outside, their typed options, and what happens when one fails."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from opt_fuse import Tile
from opt_fuse.passes.framework import Pass, Policy
from opt_fuse.passes.registry import InvalidPipeline, build_pass, parse_pipeline, pass_text

COMMAND = [sys.executable, "-m", "opt_fuse.tools.opt_fuse"]
PLUGIN = """
from __future__ import annotations
import os
from dataclasses import dataclass
from opt_fuse.dialects_ext.builder import attribute
from opt_fuse.passes.framework import HostPass

@dataclass(frozen=True)
class Misbehave(HostPass):
    '''Fail in the way that is asked for.'''

    name = "{name}"
    how: str = "not at all"

    def run(self, host, report):
        launch = host.launches[0].op
        report.note(launch, "hello", "from outside")
        if self.how == "raise":
            raise KeyError("lost")
        if self.how == "crash":
            os.abort()
        if self.how == "corrupt":
            launch.attributes["num_warps"] = attribute(3)
"""


@dataclass(frozen=True)
class EveryKindOfOption(Pass):
    name = "every-kind-of-option"
    flag: bool = False
    max_count: int | None = None
    ratio: float = 1.0
    label: str = "plain"
    policy: Policy = Policy.AUTO
    side: Literal["lhs", "rhs"] = "lhs"
    sizes: tuple[int, ...] = ()
    tile: Tile | None = None


def test_options_are_parsed_by_the_types_of_their_fields_and_print_back():
    step = build_pass(
        "every-kind-of-option",
        'flag max-count=3 ratio=0.5 label="a, (b)" policy=never side=rhs sizes={1,2} '
        "tile=16,32,64,4,3",
    )
    tile = Tile(16, 32, 64, 4, 3)
    assert step == EveryKindOfOption(True, 3, 0.5, "a, (b)", Policy.NEVER, "rhs", (1, 2), tile)
    pipeline = f"builtin.module({pass_text(step)}, {pass_text(EveryKindOfOption())})"
    assert parse_pipeline(pipeline) == [step, EveryKindOfOption()]


@pytest.mark.parametrize("option", ["flag=2", "max-count=x", "side=up", "sizes=1,b", "tile=16"])
def test_a_value_of_the_wrong_type_is_refused(option):
    with pytest.raises(InvalidPipeline, match=f"the option '{option.partition('=')[0]}' of"):
        build_pass("every-kind-of-option", option)


@pytest.fixture
def plugin(tmp_path, request):
    """A plugin file and the name of its pass, which no other test in this process uses."""
    name = re.sub(r"\W|_", "-", request.node.name).strip("-")
    (path := tmp_path / "plugin.py").write_text(PLUGIN.format(name=name))
    return f"--load-pass-plugin={path}", name


def test_a_plugin_is_listed_and_mixes_with_other_passes(opt_fuse, small, plugin):
    load, name = plugin
    listing = opt_fuse(load, "--list-passes").out
    assert f"--{name}\n    Fail in the way that is asked for.\n      how=<str>" in listing
    assert "--fuse-prologue\n" in listing and "--cse\n" in listing
    outcome = opt_fuse(small, f"--pass-pipeline=cse,{name},raise-kernels", load)
    assert f"{small}:18:5: remark: from outside [{name}:hello]" in outcome.err
    assert '"fuse.group"' in outcome.out


def test_an_entry_point_adds_its_passes(small, tmp_path):
    (tmp_path / "extra_passes.py").write_text(PLUGIN.format(name="installed"))
    (record := tmp_path / "extra-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[opt_fuse.passes]\nextra = extra_passes\n")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    done = subprocess.run([*COMMAND, small, "--installed"], env=environment, capture_output=True)
    assert done.returncode == 0 and b"from outside [installed:hello]" in done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef (", "plugin.py:2:0: error: cannot load the plugin: SyntaxError"),
        ("\n\nimport absent", "plugin.py:3:0: error: cannot load the plugin: ModuleNotFound"),
        ("x = 1", "defines no subclass of Pass"),
        (PLUGIN.format(name="fuse-epilogue"), "define a pass 'fuse-epilogue'"),
    ],
)
def test_a_bad_plugin_is_explained(opt_fuse, small, source, message):
    Path("plugin.py").write_text(source)
    outcome = opt_fuse(small, "--load-pass-plugin", "plugin.py")
    assert outcome.status == 2 and message in outcome.err
    assert opt_fuse("--list-passes").status == 0


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "failed: KeyError: 'lost' (raised at "),
        ("crash", "crashed (SIGABRT)"),
        ("corrupt", "left invalid IR: num_warps must be a power of two"),
    ],
)
def test_a_failing_pass_writes_a_reproducer_that_replays(small, plugin, tmp_path, how, message):
    def run(*words):
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        return subprocess.run([*COMMAND, *words], env=environment, capture_output=True, text=True)

    load, name = plugin
    (output := tmp_path / "out.mlir").write_text("as it was")
    failed = run(
        small, load, "--target=l40s", "--cse", f"--{name}=how={how}", "--sccp", "-o", output
    )
    assert failed.returncode == 1 and output.read_text() == "as it was"
    assert f"error: the pass '{name}' {message}" in failed.stderr
    assert "Traceback" not in failed.stderr

    _, *words = shlex.split(failed.stderr.partition("to see it again, run: ")[2])
    stored = Path(words[-1]).read_text()
    assert f'"builtin.module(cse,{name}{{how={how}}})"' in stored and '"l40s"' in stored
    replayed = run(*words)
    assert replayed.returncode == 1 and f"the pass '{name}' {message}" in replayed.stderr


def test_without_verify_each_invalid_ir_is_still_caught_at_the_end(opt_fuse, small, plugin):
    load, name = plugin
    flags = ["--verify-each=false", "--mlir-pass-pipeline-crash-reproducer=again.mlir"]
    outcome = opt_fuse(small, load, f"--{name}=how=corrupt", *flags)
    assert outcome.status == 1 and "the pipeline left invalid IR" in outcome.err
    assert f"the pass '{name}' left" in opt_fuse(load, "--run-reproducer", "again.mlir").err
