"""Runs jobs in child processes, so that a crash or a hang costs one item and no more.

A worker appends events to a file, one to a line: the names of its items, the start of each, and
each one's result. When it dies, another takes over the items that are left.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_run.report import Report

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0
_QUOTED_CHARACTERS = 6000


@dataclass
class Job:
    """Some of the items of a stage."""

    stage: str
    item_seconds: float
    """An item that takes longer has hung."""
    only: str = ""
    shard: tuple[int, int] = (0, 1)
    """Which of how many parts."""
    is_reported: bool = True
    """If not, it runs only to fill Triton's cache."""
    finished: set[str] = field(default_factory=set)
    is_over: bool = False


class Supervisor:
    def __init__(
        self,
        report: Report,
        scratch: Path,
        environment: dict[str, str],
        processes: int,
        package: str = "gpu_run.stages",
    ) -> None:
        self.report, self.environment, self.package = report, environment, package
        self._processes = processes
        self._folders = (scratch / str(number) for number in itertools.count())

    def run(self, jobs: Sequence[Job], deadline: float) -> None:
        """Work until the jobs are over, or until the deadline. A later call resumes them."""
        workers: list[_Worker] = []
        try:
            while time.monotonic() < deadline:
                waiting = [
                    job
                    for job in jobs
                    if not job.is_over and not any(job is each.job for each in workers)
                ]
                for job in waiting[: self._processes - len(workers)]:
                    workers.append(_Worker(job, next(self._folders), self))
                if not workers:
                    break
                time.sleep(_POLL_SECONDS)
                workers = [each for each in workers if each.attend()]
        finally:
            _stop(workers)
            for worker in workers:
                worker.read_events()
                worker.close("out of time")


class _Worker:
    def __init__(self, job: Job, folder: Path, supervisor: Supervisor) -> None:
        self.job, self._folder, self._report = job, folder, supervisor.report
        self._planned: list[str] | None = None
        self._item: str | None = None
        self._since, self._finished_before, self._read = time.monotonic(), len(job.finished), 0
        folder.mkdir()
        order = {
            "module": f"{supervisor.package}.{job.stage}",
            "only": job.only,
            "shard": job.shard,
            "finished": sorted(job.finished),
        }
        (folder / "order.json").write_text(json.dumps(order), encoding="utf-8")
        (folder / "events").touch()
        # These two caches hold choices made by timing, which workers that share the card spoil.
        caches = {"OPT_FUSE_CACHE_DIR": "opt-fuse", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpu_run.worker", folder],
                env=supervisor.environment | {key: str(folder / x) for key, x in caches.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def attend(self) -> bool:
        """Pass on what it has done, and say whether it is still at work."""
        status = self.process.poll()
        self.read_events()
        if status is None and time.monotonic() - self._since < self.job.item_seconds:
            return True
        _stop([self])
        job = self.job
        is_through = self._planned is not None and job.finished.issuperset(self._planned)
        is_stuck = self._item is None and len(job.finished) == self._finished_before
        job.is_over = is_through or is_stuck
        if is_stuck and not is_through:
            self._item = f"starting part {job.shard[0] + 1} of {job.shard[1]}"
        if self._item:
            job.finished.add(self._item)
        if status is None:
            self.close("hung", f"no result after {job.item_seconds:.0f} s")
        else:
            self.close("crashed", f"its process ended with status {status}")
        return False

    def read_events(self) -> None:
        with (self._folder / "events").open("rb") as file:
            file.seek(self._read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read += len(whole + newline)
        for event in map(json.loads, whole.splitlines()):
            self._since = time.monotonic()
            if "items" in event:
                self._planned = event["items"]
                if self.job.is_reported:
                    self._report.expect(self.job.stage, event["items"])
                continue
            name = event.pop("name")
            self._item = name if event["status"] == "running" else None
            if self._item is None:
                self.job.finished.add(name)
            self._record(name, event)

    def close(self, status: str, note: str = "") -> None:
        """Keep the log, and give this status to the item that it left unfinished, if any."""
        log = (self._folder / "log").read_text(encoding="utf-8", errors="replace")
        self._report.log(f"{self.job.stage}, part {self.job.shard[0] + 1}", log)
        if self._item:
            fields = {"status": status, "note": note, "details": log[-_QUOTED_CHARACTERS:]}
            self._record(self._item, fields)

    def _record(self, name: str, fields: dict[str, object]) -> None:
        if self.job.is_reported:
            self._report.record(self.job.stage, name, fields)


def _stop(workers: Sequence[_Worker]) -> None:
    """End them and their children. On the first signal a worker prints where it was."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.process.pid, number)
        # A process that is stuck in the GPU's driver may never end, so no wait is endless.
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, deadline - time.monotonic()))
