"""Timed spans of work, which any layer reports and `fuse-run --trace` collects."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Span:
    """One piece of work, on the host's clock."""

    category: str
    name: str
    start_ns: int
    duration_ns: int
    details: dict[str, Any]


_spans: ContextVar[list[Span] | None] = ContextVar("spans", default=None)


@contextmanager
def recording() -> Iterator[list[Span]]:
    """Collect the spans that end in this thread."""
    spans: list[Span] = []
    token = _spans.set(spans)
    try:
        yield spans
    finally:
        _spans.reset(token)


@contextmanager
def timed(category: str, name: str, **details: Any) -> Iterator[None]:
    """Time the body, if anyone is recording. Work that raises leaves no span."""
    start = time.perf_counter_ns()
    yield
    if (spans := _spans.get()) is not None:
        spans.append(Span(category, name, start, time.perf_counter_ns() - start, details))
