"""Reads the kernel-trace, HIP-API and counter CSVs of `rocprofv3`.

Columns are found by name, because their order, number and case differ between ROCm releases.
"""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opt_fuse.support.errors import SourceLine
from opt_fuse.tools.fuse_report.dispatches import Dispatch, HostCall, MalformedTrace, Profile

_TIMES = ("Start_Timestamp", "End_Timestamp")
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50


@dataclass(frozen=True)
class _Row:
    cells: dict[str, str]
    where: SourceLine

    def get(self, column: str) -> str:
        return self.cells.get(_key(column), "")

    def text(self, column: str) -> str:
        if not (cell := self.get(column)):
            raise MalformedTrace(f"{column} is empty", self.where)
        return cell

    def integer(self, column: str) -> int:
        # A spreadsheet that saves 1.6E+15 has thrown the duration away, and 5.000 may mean 5000.
        if not (digits := re.fullmatch(r"([0-9]{1,20})(\.0)?", cell := self.text(column))):
            raise MalformedTrace(
                f"{column} must be a whole number with all its digits and no separators, "
                f"not {cell!r}",
                self.where,
            )
        return int(digits[1])

    def number(self, column: str) -> float:
        try:
            value = float(cell := self.text(column))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            message = f"{column} must be a number such as 1234.5, not {cell!r}"
            raise MalformedTrace(message, self.where)
        return value

    def interval(self) -> tuple[int, float]:
        """Its start, and its length in seconds."""
        start, end = map(self.integer, _TIMES)
        if end < start:
            raise MalformedTrace(f"it ends at {end}, before it starts at {start}", self.where)
        return start, (end - start) / 1e9

    def programs(self) -> int | None:
        """rocprofv3 counts a grid in threads."""
        suffixes = [each for each in ("", "_X", "_Y", "_Z") if self.get(f"Grid_Size{each}")]
        if not suffixes or not all(self.get(f"Workgroup_Size{each}") for each in suffixes):
            return None
        programs = 1
        for each in suffixes[:1] if suffixes[0] == "" else suffixes:
            if not (threads := self.integer(f"Workgroup_Size{each}")):
                raise MalformedTrace(f"Workgroup_Size{each} is 0", self.where)
            programs *= -(-self.integer(f"Grid_Size{each}") // threads)
        return programs

    def correlation(self) -> str | None:
        return str(self.integer("Correlation_Id")) if self.get("Correlation_Id") else None

    def kernel(self) -> str:
        return re.sub(r"( \[clone \.kd\]| ?\(\.kd\)|\.kd)$", "", self.text("Kernel_Name"))


def _read_kernels(rows: Iterator[_Row], profile: Profile) -> None:
    for row in rows:
        dispatch = Dispatch(row.kernel(), *row.interval(), row.programs(), "GPU", row.correlation())
        profile.dispatches.append(dispatch)


def _read_host_calls(rows: Iterator[_Row], profile: Profile) -> None:
    for row in rows:
        call = HostCall(row.text("Function"), row.interval()[1], row.correlation())
        profile.host_calls.append(call)


def _read_counters(rows: Iterator[_Row], profile: Profile) -> None:
    """There is a row for each counter of a dispatch, and in old releases for each instance."""
    dispatches: dict[tuple[object, ...], Dispatch] = {}
    for row in rows:
        identity = row.get("Dispatch_Id") or row.get("Correlation_Id") or row.where.line
        start, seconds = row.interval() if any(map(row.get, _TIMES)) else (row.where.line, None)
        dispatch = dispatches.setdefault(
            (row.get("Process_Id"), identity, row.kernel()),
            Dispatch(row.kernel(), start, seconds, row.programs(), "GPU, counting"),
        )
        name = row.text("Counter_Name")
        dispatch.counters[name] = dispatch.counters.get(name, 0) + row.number("Counter_Value")
    profile.dispatches += dispatches.values()


_Reader = Callable[[Iterator[_Row], Profile], None]
_FORMATS: tuple[tuple[str, str, tuple[str, ...], _Reader], ...] = (
    ("counter", "Counter_Name", ("Kernel_Name", "Counter_Value"), _read_counters),
    ("counter", "Counter_Value", ("Counter_Name",), _read_counters),
    ("kernel-trace", "Kernel_Name", _TIMES, _read_kernels),
    ("HIP-API", "Function", _TIMES, _read_host_calls),
)
"""Each kind of file, the column that marks it, the others that it needs, and its reader."""


def read_rocprof(text: str, file: str) -> Profile:
    delimiter, line, names = _find_header(text, file)
    kind, _, needed, read = next(each for each in _FORMATS if _key(each[1]) in names)
    where = SourceLine(file, line)
    if missing := [column for column in needed if _key(column) not in names]:
        raise MalformedTrace(f"a {kind} CSV needs a column {missing[0]}", where)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise MalformedTrace(f"the header names the column {twice[0]} twice", where)
    profile = Profile(file, backend="hip")
    read(_rows(text, file, delimiter, line, names), profile)
    return profile


def _key(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip()).lower()


def _find_header(text: str, file: str) -> tuple[str, int, list[str]]:
    marks = {_key(each[1]) for each in _FORMATS}
    for number, line in enumerate(text.split("\n", _LINES_BEFORE_HEADER)[:-1], 1):
        for delimiter in _DELIMITERS:
            names = [_key(cell.strip().strip("\"'")) for cell in line.split(delimiter)]
            if len(names) > 1 and marks & set(names):
                return delimiter, number, names
    raise MalformedTrace(
        "this is not a JSON trace, nor a kernel-trace, HIP-API or counter CSV of rocprofv3: "
        "no header names a column Kernel_Name, Function or Counter_Name",
        SourceLine(file, 1),
    )


def _rows(text: str, file: str, delimiter: str, header: int, names: list[str]) -> Iterator[_Row]:
    body = io.StringIO(text.split("\n", header)[header])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    width = max(position for position, name in enumerate(names, 1) if name)
    while True:
        where = SourceLine(file, header + reader.line_num + 1)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise MalformedTrace(f"the row cannot be split into fields: {error}", where) from None
        # The files of several processes are often joined, each with its header.
        if not any(cells) or (_key(cells[0]) == names[0] and list(map(_key, cells)) == names):
            continue
        if any("\n" in cell for cell in cells):
            raise MalformedTrace("a quote opens here and is not closed", where)
        if len(cells) < width or any(cells[len(names) :]):
            message = f"the row has {len(cells)} fields, but the header has {len(names)}"
            raise MalformedTrace(message, where)
        yield _Row(dict(zip(names, cells, strict=False)), where)
