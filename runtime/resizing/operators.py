"""Tells whether the torch operators that a template merged do the same to each row at a new size.

A formula is cheap to apply, so each size gets its own proof.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from typing import TYPE_CHECKING

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.eager import Eager
from opt_fuse.dialects_ext.expr import Expr, Write
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.passes.analysis.rows import by_rows
from opt_fuse.runtime.resizing.outline import steps_of, value_names

if TYPE_CHECKING:
    from opt_fuse.passes.importing.aten.calls import Operator


def row_digests(
    host: HostFunction, steps: Iterable[str], rows: int, pitch: Callable[[str], int]
) -> dict[str, str]:
    """What each of these operators computes for one row. Those that mix rows are left out.

    `pitch` gives the bytes from one row of a named storage to the next, or 0.
    """
    operators = translated(host, steps)
    names, digests = value_names(host) if operators else {}, {}
    for step, operator in operators.items():
        pitches = tuple(pitch(names[storage.root]) for storage in operator.storages)
        if digest := _row_digest(operator.writes, rows, pitches):
            digests[step] = digest
    return digests


def translated(host: HostFunction, steps: Iterable[str]) -> dict[str, Operator]:
    """Those of these operators that can be imported."""
    if not (steps := list(steps)) or (eager := Eager.of(host.module)) is None:
        return {}
    # Many programs hold no torch operator, and need not pay for these imports.
    from opt_fuse.passes.importing.aten.calls import read_operator
    from opt_fuse.passes.importing.common.elements import NotImported

    ops, operators = steps_of(host), {}
    for step in steps:
        with suppress(NotImported):
            operators[step] = read_operator(host, ops[step], eager)
    return operators


@lru_cache(maxsize=1 << 10)
def _row_digest(writes: tuple[Write, ...], rows: int, pitches: tuple[int, ...]) -> str | None:
    growing = {slot: pitch for slot, pitch in enumerate(pitches) if pitch}
    split = [by_rows(write, rows, growing) if growing else write for write in writes]
    if None in split:
        return None
    text = _spelled([write for write in split if write]).replace(f"row:{rows}", "row")
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _spelled(writes: Sequence[Write]) -> str:
    """The same in every process."""
    numbers: dict[Expr, int] = {}

    def plain(value: object) -> object:
        if isinstance(value, Expr):
            return numbers[value]
        return [*map(plain, value)] if isinstance(value, tuple) else str(value)

    parts: list[object] = []
    for node in expr.nodes(write.value for write in writes):
        numbers[node] = len(numbers)
        parts.append([type(node).__name__, *(plain(getattr(node, f.name)) for f in fields(node))])
    parts += [plain((each.buffer, each.axes, each.offset, each.value)) for each in writes]
    return repr(parts)
