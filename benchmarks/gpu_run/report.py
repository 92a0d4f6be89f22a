"""The files of a run. The JSON is replaced, in one step, after every result."""

from __future__ import annotations

import datetime
import json
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opt_fuse.support.files import replace_file

FORMAT_VERSION = 1
FAILURES = ("wrong", "failed", "crashed", "hung")
UNFINISHED = ("not run", "running", "out of time")
REHEARSAL = (
    "This is a REHEARSAL. No GPU took part: a stand-in driver ran small cases on the emulator."
    " Its times mean nothing, and the emulator was compared with itself."
)
_MOST_ARRAY_BYTES = 15 << 20


class Report:
    def __init__(
        self, folder: Path, rehearsed: str | None, budget: float, stages: Sequence[str]
    ) -> None:
        self.path, self._log = folder / "on_gpu.json", folder / "log.txt"
        self._arrays = folder / "arrays.zip"
        self._start, self._is_closed = time.monotonic(), False
        self.is_interrupted = True
        self._heading = {
            "version": FORMAT_VERSION,
            "rehearsal": REHEARSAL if rehearsed else None,
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "budget_seconds": budget,
        }
        self._stages: dict[str, dict[str, dict[str, Any]]] = {"machine": {}}
        self._chosen = stages
        self._log.write_text("")
        self._arrays.unlink(missing_ok=True)
        self._save()

    @property
    def has_no_gpu(self) -> bool:
        return self._machine.get("status") == "skipped"

    @property
    def _machine(self) -> dict[str, Any]:
        return next(iter(self._stages["machine"].values()), {})

    def expect(self, stage: str, names: Sequence[str]) -> None:
        rows = self._stages.setdefault(stage, {})
        for name in names:
            rows.setdefault(name, {"name": name, "status": "not run"})
        self._save()

    def record(self, stage: str, name: str, fields: dict[str, Any]) -> None:
        if "arrays" in fields:
            fields["arrays"] = self._keep(Path(fields["arrays"]))
        self._stages.setdefault(stage, {})[name] = {"name": name, **fields}
        self._save()
        if fields["status"] in FAILURES:
            print(f"{stage}: {name}: {fields['status']}", flush=True)

    def log(self, title: str, text: str) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(f"===== {title}, until {time.monotonic() - self._start:.0f} s\n{text}\n")

    def close(self) -> None:
        self._is_closed = True
        self._save()

    def exit_status(self) -> int:
        statuses = {row["status"] for rows in self._stages.values() for row in rows.values()}
        if statuses.intersection(FAILURES):
            return 1
        is_cut_short = statuses.intersection(UNFINISHED) or self._not_started()
        return 3 if is_cut_short or self.is_interrupted else 0

    def document(self) -> dict[str, Any]:
        return self._heading | {
            "seconds": round(time.monotonic() - self._start, 1),
            "exit_status": self.exit_status() if self._is_closed else None,
            "card": self._machine.get("card"),
            "not_started": self._not_started(),
            "stages": {stage: list(rows.values()) for stage, rows in self._stages.items()},
        }

    def _not_started(self) -> list[str]:
        return [] if self.has_no_gpu else [x for x in self._chosen if x not in self._stages]

    def _keep(self, file: Path) -> str | None:
        """Add a worker's file to the archive if there is room, and give its name there."""
        used = self._arrays.stat().st_size if self._arrays.exists() else 0
        if used + file.stat().st_size > _MOST_ARRAY_BYTES:
            return None
        with zipfile.ZipFile(self._arrays, "a") as archive:
            archive.write(file, file.name)
        return file.name

    def _save(self) -> None:
        replace_file(self.path, json.dumps(self.document(), indent=1) + "\n")
