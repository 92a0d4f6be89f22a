"""Writes passes, compiles and launches as a trace in Chrome's JSON format, which Perfetto opens."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from opt_fuse.support.files import decode_text, replace_file
from opt_fuse.support.timeline import Span, recording
from opt_fuse.targets.detection import present_gpu

VERSION = 1
VERSION_KEY = "opt_fuse_trace"
"""The key of the version in the trace's `otherData`."""

Event = dict[str, Any]

_HOST, _GPU = 1, 2
_TRACKS = {"pass": (1, "passes"), "compile": (2, "compiles"), "launch": (3, "launches")}
_ORIGIN = "opt-fuse origin"


@contextmanager
def tracing(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Trace what this thread does into a file, or do nothing if `path` is None.

    Launches on a GPU are timed there, by torch's profiler. Launches on the evaluator are timed
    on the host, and say so. If the body raises, the file holds what was finished by then.
    """
    if path is None:
        yield
        return
    gpu = present_gpu()
    if not os.access(Path(path).parent, os.W_OK) or Path(path).is_dir():
        replace_file(path, "")  # It fails, and says why, before the work rather than after.
    kernels: list[Event] = []
    with recording() as spans:
        origin = time.perf_counter_ns()
        try:
            with profiled_kernels(kernels, origin) if gpu else nullcontext():
                yield
        finally:
            replace_file(path, document(spans, kernels, origin, gpu.name if gpu else None))


def document(spans: Sequence[Span], kernels: Sequence[Event], origin: int, gpu: str | None) -> str:
    """The trace's text, with one event to a line, so that an error can name its line."""
    events: list[Event] = [_label("process_name", _HOST, 0, "opt-fuse")]
    events += [_label("thread_name", _HOST, track, name) for track, name in _TRACKS.values()]
    if kernels:
        events.append(_label("process_name", _GPU, 0, gpu or "GPU"))
    for span in sorted(spans, key=lambda span: span.start_ns):
        events.append(
            {
                "ph": "X",
                "cat": span.category,
                "name": span.name,
                "pid": _HOST,
                "tid": _TRACKS.get(span.category, (0,))[0],
                "ts": (span.start_ns - origin) / 1e3,
                "dur": span.duration_ns / 1e3,
                "args": span.details,
            }
        )
    other = json.dumps({VERSION_KEY: VERSION, "gpu": gpu})
    lines = ",\n".join(json.dumps(event) for event in (*events, *kernels))
    return f'{{"otherData": {other}, "traceEvents": [\n{lines}\n]}}\n'


@contextmanager
def profiled_kernels(kernels: list[Event], origin: int) -> Iterator[None]:
    """Add the GPU's kernels to a list, with their times counted from `origin`."""
    import torch

    profiler = torch.profiler.profile()
    profiler.start()
    with torch.profiler.record_function(_ORIGIN):
        marked = (time.perf_counter_ns() - origin) / 1e3
    try:
        yield
    finally:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(exported := os.path.join(folder, "trace.json"))
            events = json.loads(decode_text(Path(exported).read_bytes(), "replace"), strict=False)
        kernels += kernels_in(events["traceEvents"], marked)


def kernels_in(events: Sequence[Event], marked: float) -> list[Event]:
    """The kernels of a torch trace, moved to the clock on which its marker fell at `marked`."""
    shift = marked - next(event["ts"] for event in events if event.get("name") == _ORIGIN)
    return [
        event | {"pid": _GPU, "ts": event["ts"] + shift}
        for event in events
        if event.get("cat") == "kernel"
    ]


def _label(kind: str, process: int, track: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": process, "tid": track, "args": {"name": name}}
