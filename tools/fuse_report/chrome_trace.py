"""Reads traces in Chrome's JSON format: those of `fuse-run --trace` and of torch's profiler."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from opt_fuse.runtime.trace import VERSION, VERSION_KEY
from opt_fuse.support.errors import SourceLine
from opt_fuse.tools.fuse_report.dispatches import Dispatch, HostCall, MalformedTrace, Profile

_HOST_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_SEPARATORS = re.compile(r"[\s,:]*")
# torch does not escape the control characters in a name.
_DECODER = json.JSONDecoder(strict=False)


def read_chrome_trace(text: str, file: str) -> Profile:
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cut = " (is the file cut short?)" if not text[error.pos :].strip() else ""
        where = SourceLine(file, error.lineno, error.colno)
        raise MalformedTrace(f"invalid JSON: {error.msg}{cut}", where) from None
    except (RecursionError, ValueError):
        message = "the JSON is nested too deeply, or has a number that is too long"
        raise MalformedTrace(message, SourceLine(file, 1)) from None

    top = document if isinstance(document, dict) else {"traceEvents": document}
    if not isinstance(events := top.get("traceEvents"), list):
        raise MalformedTrace("a trace needs a list called traceEvents", SourceLine(file, 1))
    other = top["otherData"] if isinstance(top.get("otherData"), dict) else {}
    if (version := other.get(VERSION_KEY, VERSION)) != VERSION:
        message = f"the trace has version {version!r}, and this opt-fuse reads version {VERSION}"
        raise MalformedTrace(message, SourceLine(file, 1))

    profile = Profile(file, gpu=_gpu_name(top, other))
    for position, event in enumerate(events):
        try:
            _read_event(event, profile)
        except ValueError as error:
            raise MalformedTrace(str(error), _locate_event(text, position, file)) from None
    return profile


def _gpu_name(top: dict[str, Any], other: dict[str, Any]) -> str | None:
    match top.get("deviceProperties"), other.get("gpu"):
        case ([{"name": str(name)}, *_], _) | (_, str(name)):
            return name or None
    return None


def _read_event(event: Any, profile: Profile) -> None:
    if not isinstance(event, dict):
        raise ValueError(f"an event must be an object, not {_spell(event)}")
    category = str(event.get("cat", "")).lower()
    if category not in ("kernel", "launch", *_HOST_CATEGORIES) or event.get("ph", "X") != "X":
        return
    name, details = event.get("name"), event.get("args", {})
    if not isinstance(name, str) or not isinstance(details, dict):
        raise ValueError(f"a {category} event needs a string for name, and an object for args")
    seconds = _number(event, "dur") / 1e6
    correlation = str(details["correlation"]) if "correlation" in details else None
    if category in _HOST_CATEGORIES:
        profile.host_calls.append(HostCall(name, seconds, correlation))
    elif category == "kernel" or details.get("executor") in ("evaluator", "emulator"):
        dispatch = Dispatch(name, _number(event, "ts"), seconds, _programs(details.get("grid")))
        dispatch.clock = "GPU" if category == "kernel" else "CPU evaluator"
        dispatch.correlation = correlation
        profile.dispatches.append(dispatch)


def _number(event: dict[str, Any], key: str) -> float:
    value = event.get(key)
    least = 0 if key == "dur" else -1e30
    if type(value) not in (int, float) or not least <= event[key] < 1e30:
        found = f"not {_spell(value)}" if key in event else "and has none"
        raise ValueError(f"the event {_spell(event['name'])} needs microseconds for {key}, {found}")
    return float(event[key])


def _programs(grid: Any) -> int | None:
    if grid is None:
        return None
    if not isinstance(grid, list) or any(type(size) is not int for size in grid):
        raise ValueError(f"a grid must be a list of integers, not {_spell(grid)}")
    return int(math.prod(grid))


def _spell(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _locate_event(text: str, position: int, file: str) -> SourceLine:
    """Find an event again in text that is known to be valid, since `json` keeps no positions."""

    def skip(offset: int) -> int:
        match = _SEPARATORS.match(text, offset)
        return match.end() if match else offset

    def after_value(offset: int) -> tuple[Any, int]:
        value, end = _DECODER.raw_decode(text, offset)
        return value, skip(end)

    offset = skip(0)
    if text[offset] == "{":
        key, offset = after_value(skip(offset + 1))
        while key != "traceEvents":
            key, offset = after_value(after_value(offset)[1])
    offset = skip(offset + 1)
    for _ in range(position):
        _, offset = after_value(offset)
    return SourceLine(file, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))
