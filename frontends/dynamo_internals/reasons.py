"""Why Dynamo gave up, or broke a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo import config, utils


def reason_of(error: Exception) -> tuple[str, list[Any]]:
    """Why Dynamo gave up, and the user's stack there, outermost first."""
    stack = list(getattr(error, "real_stack", None) or ())
    return first_line(str(getattr(error, "msg", error)) or repr(error)), stack


def first_line(message: str) -> str:
    """The line of one of Dynamo's messages that says most."""
    lines = [line.strip() for line in message.splitlines()]
    explained = (line.partition(": ")[2] for line in lines if line.startswith("Explanation: "))
    return next(explained, next(iter(lines), ""))


@contextlib.contextmanager
def noting_graph_breaks() -> Iterator[list[Any]]:
    """Afterwards the list has an object for each, with its `reason` and its `user_stack`."""
    found: list[Any] = []
    start = len(utils.graph_break_reasons)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield found
    finally:
        found += utils.graph_break_reasons[start:]
