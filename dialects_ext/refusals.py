"""The named reasons to leave code as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.support.errors import SourceLine

Analysis = TypeVar("Analysis", bound=Callable[..., Any])


def line_of(op: ir.Operation) -> SourceLine | None:
    """Where an op came from. One that opt-fuse built stands at the line of its kernel."""
    while (line := source_line(op.location)) is None and op.parent is not None:
        op = op.parent.operation
    return line


@dataclass(frozen=True)
class Reason:
    """A kind of refusal. Define each at module level, so that the reference page finds it."""

    name: str
    """Stable, for filters and scripts."""
    meaning: str
    remedy: str

    def __call__(self, detail: str, op: ir.Operation | None = None) -> Refusal:
        return Refusal(self, detail, line_of(op) if op is not None else None)


class Refusal(Exception):
    """An analysis could not prove a rewrite safe, so the code stays as it is."""

    def __init__(self, reason: Reason, detail: str, where: SourceLine | None = None) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.where = where


def cached_with_refusals(analysis: Analysis) -> Analysis:
    """`lru_cache`, which also keeps a refusal. Each of a model's layers asks the same questions."""

    @functools.lru_cache(maxsize=1 << 10)
    def outcome(*args: Any) -> Any:
        try:
            return analysis(*args)
        except Refusal as refusal:  # A copy, since its traceback holds the frames' IR.
            return Refusal(refusal.reason, refusal.detail, refusal.where)

    @functools.wraps(analysis)
    def cached(*args: Any) -> Any:
        if isinstance(found := outcome(*args), Refusal):
            raise Refusal(found.reason, found.detail, found.where)
        return found

    cached.cache_clear = outcome.cache_clear  # type: ignore[attr-defined]
    return cast(Analysis, cached)
