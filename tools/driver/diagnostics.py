"""Errors and remarks: as text, as JSON, and checked against `expected-...` comments."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opt_fuse.passes.remarks import Remark
from opt_fuse.support.errors import OptFuseError, SourceLine

JSON_VERSION = 1

_EXCERPT_COLUMNS = 160
_MESSAGE_CHARACTERS = 4000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EXPECTATION = re.compile(
    r"expected-(error|warning|remark|note)(-re)? *(?:@([+-]\d+|above|below|unknown))? *\{\{(.*)\}\}"
)


def printable(text: str) -> str:
    """Text from a file, made harmless to a terminal."""
    return _CONTROL.sub("?", text)


def render_error(error: OptFuseError, text: str, filename: str) -> str:
    """The error, with its line and a caret where it lies in `text`."""
    where = error.where or SourceLine(filename, 1, 1)
    cut = "..." if len(error.message) > _MESSAGE_CHARACTERS else ""
    rendered = f"{where}: error: {error.message[:_MESSAGE_CHARACTERS]}{cut}"
    lines = text.split("\n", where.line)
    if error.where and where.file == filename and 0 < where.line <= len(lines):
        start = max(0, where.column - _EXCERPT_COLUMNS // 2)
        excerpt = lines[where.line - 1][start : start + _EXCERPT_COLUMNS].replace("\t", " ")
        if excerpt.strip() and excerpt.isprintable():
            rendered += f"\n{excerpt}\n{'^'.rjust(where.column - start)}"
    return printable(rendered)


def remarks_as_json(remarks: Sequence[Remark]) -> str:
    rows = [
        {
            "kind": remark.kind,
            "pass": remark.pass_name,
            "name": remark.name,
            "message": remark.message,
            "remedy": remark.remedy or None,
            "location": vars(remark.where) if remark.where else None,
        }
        for remark in remarks
    ]
    return json.dumps({"version": JSON_VERSION, "remarks": rows}, indent=2) + "\n"


@dataclass(frozen=True)
class _Expectation:
    severity: str
    text: str
    pattern: str
    line: int | None
    """None stands for any place outside the file, such as a line of Python."""
    written_at: SourceLine


def unmet_expectations(
    text: str,
    filename: str,
    error: OptFuseError | None,
    remarks: Sequence[Remark],
    only_expected: bool,
) -> Iterator[OptFuseError]:
    """Each diagnostic that `text` did not expect, and each that it expected in vain."""
    seen = [("remark", str(remark).partition("remark: ")[2], remark.where) for remark in remarks]
    if error is not None:
        seen.append(("error", error.message, error.where))
    expectations = list(_expectations(text, filename))
    waiting = list(expectations)
    for severity, message, where in seen:
        line = where.line if where and where.file == filename else None
        matches = [
            expected
            for expected in expectations
            if (expected.severity, expected.line) == (severity, line)
            and re.search(expected.pattern, message)
        ]
        if fresh := [expected for expected in matches if expected in waiting]:
            waiting.remove(fresh[0])
        elif not matches and (severity == "error" or not only_expected):
            yield OptFuseError(f"unexpected {severity}: {message}", where)
    for expected in waiting:
        message = f'expected {expected.severity} "{expected.text}" was not produced'
        yield OptFuseError(message, expected.written_at)


def _expectations(text: str, filename: str) -> Iterator[_Expectation]:
    found = [_EXPECTATION.search(line) for line in text.split("\n")]
    plain = [number for number, match in enumerate(found, 1) if match is None]
    for number, match in enumerate(found, 1):
        if match is None:
            continue
        severity, is_regex, place, wanted = match.groups()
        line: int | None = None
        if place == "above":
            line = max((other for other in plain if other < number), default=0)
        elif place == "below":
            line = min((other for other in plain if other > number), default=0)
        elif place != "unknown":
            line = number + int(place or 0)
        # With -re, the odd parts are those between {{ and }}.
        parts = re.split(r"\{\{(.*?)\}\}", wanted) if is_regex else [wanted]
        pattern = "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts))
        where = SourceLine(filename, number, match.start() + 1)
        try:
            re.compile(pattern)
        except re.error as error:
            raise OptFuseError(f"invalid regular expression: {error}", where) from None
        yield _Expectation(severity, wanted, pattern, line, where)
