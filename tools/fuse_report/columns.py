"""A report's figures as text, for the terminal, the page and the TUI alike."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opt_fuse.tools.fuse_report.model import Kernel, Note, Report, Stage, Target, Time

ABSENT = "-"
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line of a user's text, with nothing in it that moves a cursor or reorders letters."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plain_lines(text: str) -> str:
    return "\n".join(plain(line.expandtabs(4)) for line in text.split("\n"))


def number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"


def scaled(value: float, unit: str = "") -> str:
    """With an SI prefix."""
    power = min(int(math.log10(value * 1.0005) // 3), 6) if value >= 1 else 0
    digits = f"{value:.3g}" if power == 0 else f"{value / 1000**power:#.3g}".rstrip(".")
    return f"{digits} {' kMGTPE'[power].strip()}{unit}".strip()


def power_of_ten(value: float) -> str:
    return re.sub(r"\.0+\b", "", scaled(value))


def shortened(text: str, letters: int) -> str:
    """Without its middle: the names of fused kernels differ most at their ends."""
    if len(text := plain(text)) <= letters:
        return text
    head = letters // 2
    return f"{text[:head]}…{text[head + 1 - letters :]}"


def duration(time: Time) -> str:
    return f"{number(time.value)} {time.unit}"


def labelled(time: Time) -> str:
    return f"{duration(time)} {time.kind}" + (f" ({time.on})" if time.kind == "measured" else "")


@dataclass(frozen=True)
class Column:
    title: str
    field: str
    spell: Callable[[Any], str] = str
    is_text: bool = False
    meaning: str = ""

    def cell(self, row: object) -> str:
        value = getattr(row, self.field)
        return ABSENT if value is None else plain(self.spell(value))


def _bytes(value: float) -> str:
    return scaled(value, "B")


def _grid(grid: Sequence[int]) -> str:
    return "x".join(map(str, grid)).removesuffix("x1").removesuffix("x1")


def _measured(time: Time) -> str:
    return duration(time) if time.on == "GPU" else f"{duration(time)} ({time.on})"


_LAUNCHES = Column("launches", "launches")
_BYTES = Column("bytes", "bytes", _bytes, meaning="the least that it moves to and from memory")
_OPERATIONS = Column(
    "operations", "operations", scaled, meaning="of its dots, or else its instructions"
)
_PREDICTED = Column("predicted", "predicted_time", duration, meaning="time, by the cost model")
_MEASURED = Column("measured", "measured_time", _measured, meaning="time: a profile's median")

NAME = Column("kernel", "name", is_text=True)
LAUNCH_COLUMNS = (
    Column("source", "source", os.path.basename, is_text=True),
    Column("tile", "tile", is_text=True, meaning="M x N x K or the largest block; warps; stages"),
    Column("grid", "grid", _grid),
)
RESOURCE_COLUMNS = (
    Column("registers", "registers", meaning="for each thread"),
    Column("spills", "spill_bytes", _bytes, meaning="for each thread"),
    Column("shared", "shared_bytes", _bytes, meaning="shared memory for each program"),
    Column("occupancy", "occupancy", "{:.0%}".format, meaning="of a core's warps, at most"),
)
WORK_COLUMNS = (
    _BYTES,
    _OPERATIONS,
    Column("intensity", "intensity", number, meaning="operations for each byte"),
    Column("bound", "bound", is_text=True, meaning="what the model expects to limit it"),
    _PREDICTED,
    _MEASURED,
    Column("measured on host", "measured_host_time", duration, meaning="in the launching call"),
    Column("measured bytes", "measured_bytes", _bytes, meaning="FETCH_SIZE + WRITE_SIZE"),
)


def shown(columns: Sequence[Column], rows: Sequence[object]) -> list[Column]:
    """Leave out the measurements that no row has."""
    return [
        column
        for column in columns
        if not column.field.startswith("measured")
        or any(getattr(row, column.field) is not None for row in rows)
    ]


def kernel_columns(kernels: Sequence[Kernel]) -> list[Column]:
    repeats = [_LAUNCHES] if any(kernel.launches > 1 for kernel in kernels) else []
    return shown([NAME, *repeats, *LAUNCH_COLUMNS, *RESOURCE_COLUMNS, *WORK_COLUMNS], kernels)


def summary(report: Report) -> list[list[str]]:
    """A header, and a row for each GPU with its totals before and after."""
    stages = [stage for target in report.targets for stage in target.stages.values()]
    columns = shown([_LAUNCHES, _BYTES, _PREDICTED, _MEASURED], stages)
    rows = [
        [
            f"{target.name} ({target.arch})",
            *(f"{each.cell(target.before)} → {each.cell(target.after)}" for each in columns),
            str(sum(note.count for note in target.missed)),
        ]
        for target in report.targets
    ]
    return [["target", *(column.title for column in columns), "missed fusions"], *rows]


def stage_title(target: Target, when: str, stage: Stage) -> str:
    launches = f"{stage.launches} launch{'es' * (stage.launches != 1)}"
    times = [labelled(time) for time in (stage.predicted_time, stage.measured_time) if time]
    return ", ".join([f"{target.name}, {when} fusion: {launches}", *times])


def note_text(note: Note, spell_source: Callable[[str], str] = os.path.basename) -> str:
    place = f"{spell_source(note.source)}: " if note.source else ""
    times = f" ({note.count} times)" if note.count > 1 else ""
    remedy = f". {note.remedy}" if note.remedy else ""
    return plain(f"{place}{note.message}{times}{remedy} [{note.pass_name}:{note.reason}]")


def host_call_rows(report: Report) -> list[list[str]]:
    rows = [
        [plain(each.function), str(each.calls), duration(each.total_time)]
        for each in report.host_calls
    ]
    return [["runtime call", "calls", "measured in all"], *rows]


def counter_text(kernel: Kernel) -> str:
    return plain(", ".join(f"{name} = {value:,.10g}" for name, value in kernel.counters.items()))
