"""Runs `test/gpu`, with each test as an item."""

from __future__ import annotations

from pathlib import Path

import pytest

from gpu_run.worker import Fields, Worker

FOLDER = Path(__file__).resolve().parents[3] / "test" / "gpu"
_QUOTED_CHARACTERS = 12000


def run(worker: Worker, folder: Path = FOLDER) -> None:
    options = ["-q", "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", "-p", "no:faulthandler"]
    pytest.main([str(folder), f"--basetemp={worker.folder / 'tests'}", *options], [_Plugin(worker)])


class _Plugin:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._fields: Fields = {}
        self._files_left_out: dict[str, Fields] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._files_left_out[report.nodeid.rpartition("/")[2]] = _outcome(report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tests = {_name(item.nodeid): item for item in items}
        names = [*self._files_left_out, *tests]
        # The JAX tests share a handler that takes long to build, so few workers get them.
        groups = [i % 2 if "jax" in name else name for i, name in enumerate(names)]
        chosen = self._worker.choose(names, groups)
        for name in (name for name in chosen if name in self._files_left_out):
            self._worker.finish(name, self._files_left_out[name])
        items[:] = [tests[name] for name in chosen if name in tests]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._fields = {}
        self._worker.begin(_name(nodeid))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self._fields.get("status") != "failed":
            self._fields = _outcome(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._worker.finish(_name(nodeid), self._fields)


def _name(nodeid: str) -> str:
    file, colons, test = nodeid.partition("::")
    return Path(file).name + colons + test


def _outcome(report: pytest.TestReport | pytest.CollectReport) -> Fields:
    if report.skipped:
        reason = getattr(report, "wasxfail", None)
        reason = report.longrepr[2].removeprefix("Skipped: ") if reason is None else reason
        return {"status": "skipped", "note": reason}
    text = report.longreprtext
    errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
    output = report.capstdout + report.capstderr
    return {
        "status": "failed",
        "note": (errors or [text])[0][:300],
        "details": text[-_QUOTED_CHARACTERS:],
        "output": output[-_QUOTED_CHARACTERS:],
    }
