"""The parts of `benchmarks/on_gpu.py` that a rehearsal in which all goes well does not reach."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "benchmarks"))

from gpu_run.agreement import agreement  # noqa: E402
from gpu_run.report import Report  # noqa: E402
from gpu_run.summary import summary  # noqa: E402
from gpu_run.supervisor import Job, Supervisor  # noqa: E402

# These take the place of torch and of the card, whose context an item can spoil.
PRELUDE = """
import contextlib, os, pathlib, signal, sys, time, types
card = sys.modules["card"] = sys.modules["torch"] = types.ModuleType("card")
card.open_card, card.is_process_sound = contextlib.nullcontext, lambda: True
here = pathlib.Path(__file__).parent

def fine(_):
    assert card.is_process_sound()
    return {}

def spoil(_):
    card.is_process_sound = lambda: False
    raise RuntimeError("an illegal memory access")

def crash(_):
    os.kill(os.getpid(), signal.SIGSEGV)

def hang(_):
    time.sleep(600)
"""


@pytest.fixture
def stage(tmp_path):
    """Gives a supervisor, a job that runs this body, and a reader of the rows on the disk."""

    def make(body, item_seconds=60):
        (tmp_path / "trial").mkdir()
        (tmp_path / "trial" / "tests.py").write_text(f"{PRELUDE}\ndef run(worker):\n    {body}\n")
        paths = os.pathsep.join(map(str, [tmp_path, ROOT / "src", ROOT / "benchmarks"]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        report = Report(tmp_path, None, 60, ["tests"])
        report.is_interrupted = False

        def rows():
            return {x["name"]: x for x in json.loads(report.path.read_text())["stages"]["tests"]}

        return (
            Supervisor(report, tmp_path, environment, 2, "trial"),
            Job("tests", item_seconds),
            rows,
        )

    return make


def statuses(rows):
    return [row["status"] for row in rows.values()]


def test_a_fault_costs_one_item(stage):
    items = "dict(a=fine, b=crash, c=fine, d=spoil, e=fine, f=hang, g=fine)"
    supervisor, job, rows = stage(f"worker.run_items({items})", item_seconds=5)
    supervisor.run([job], time.monotonic() + 120)
    assert statuses(rows()) == ["passed", "crashed", "passed", "failed", "passed", "hung", "passed"]
    assert "in crash" in rows()["b"]["details"] and "in hang" in rows()["f"]["details"]
    assert "FAILED d: RuntimeError: an illegal" in summary(supervisor.report.document())
    assert supervisor.report.exit_status() == 1


def test_a_job_that_is_cut_short_resumes(stage, tmp_path):
    wait = "lambda _: fine(_) if (here / 'go').exists() else hang(_)"
    once = "lambda _: (here / 'once').touch(exist_ok=False) or {}"
    supervisor, job, rows = stage(f"worker.run_items(dict(a={once}, b={wait}, c=fine))")
    supervisor.run([job], time.monotonic() + 5)
    assert statuses(rows()) == ["passed", "out of time", "not run"]
    assert supervisor.report.exit_status() == 3
    (tmp_path / "trial" / "go").touch()
    supervisor.run([job], time.monotonic() + 120)
    assert statuses(rows()) == ["passed"] * 3 and supervisor.report.exit_status() == 0


def test_a_stage_that_cannot_start_is_tried_once(stage):
    supervisor, job, rows = stage("import no_such_module")
    supervisor.run([job], time.monotonic() + 120)
    (row,) = rows().values()
    assert row["status"] == "crashed" and "no_such_module" in row["details"] and job.is_over


def test_each_tests_outcome_is_recorded_once(stage, tmp_path):
    supervisor, _, rows = stage("from gpu_run.stages import tests; tests.run(worker, here)")
    (tmp_path / "trial" / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "trial" / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_fails(): assert 1 == 2\n"
        "def test_dies(): os._exit(7)\n"
        "def test_skips(): pytest.skip('for a reason')\n"
        "def test_passes(): pass\n"
    )
    supervisor.run([Job("tests", 60, shard=(i, 2)) for i in range(2)], time.monotonic() + 120)
    assert {name: (row["status"], row.get("note")) for name, row in rows().items()} == {
        "test_broken.py": ("failed", "ModuleNotFoundError: No module named 'no_such_module'"),
        "test_some.py::test_fails": ("failed", "assert 1 == 2"),
        "test_some.py::test_dies": ("crashed", "its process ended with status 7"),
        "test_some.py::test_skips": ("skipped", "for a reason"),
        "test_some.py::test_passes": ("passed", None),
    }


def floats(*codes):
    return np.array(codes, np.uint16).view(np.float16)


@pytest.mark.parametrize(
    ("on_card", "corners", "counts"),
    [
        (0x3C00, [0x3C00], (0, 0, 0, 0)),
        (0x3C01, [0x3C00], (1, 1, 1, 0)),
        (0xBC01, [0xBC00, 0xBC02, 0xBBFE], (1, 0, 1, 0)),
        (0xBC03, [0xBC00, 0xBC02, 0xBBFE], (1, 1, 3, 0)),
        (0x8000, [0x0000], (1, 1, 1, 0)),
        (0x7E00, [0x7FFF], (0, 0, 0, 1)),
        (0x7E00, [0x7C00], (1, 1, 0, 0)),
        (0x7C00, [0x7FFF, 0x3C00], (1, 1, 0, 0)),
    ],
)
def test_a_card_against_the_corners(on_card, corners, counts):
    for is_exact, status in ((True, "wrong"), (False, "outside")):
        fields = agreement(floats(on_card), [floats(each) for each in corners], is_exact)
        keys = ("different", "outside", "most_ulps", "other_nan_bits")
        assert tuple(fields[key] for key in keys) == counts
        assert fields.get("status") == (status if counts[1] else None)
        json.dumps(fields, allow_nan=False)


def test_a_wrong_integer_is_shown_with_its_input():
    fields = agreement(np.int8([5, -1]), [np.int8([5, 1])], True, [floats(0, 0x3C00)])
    assert fields["most_ulps"] == 2 and fields["examples"] == [
        {"index": 1, "inputs": ["1.0 (0x3c00)"], "card": "-1 (0xff)", "emulator": ["1 (0x01)"]}
    ]
