"""The scope in which a value is evaluated: one program, its loop iterations and known facts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr import Expr
from opt_fuse.dialects_ext.expr.index import Index
from opt_fuse.dialects_ext.expr.ranges import Conditions, undecided

Lanes = tuple[Index, ...]
"""A position in a tensor value."""

Found = Index | Expr


@dataclass(frozen=True)
class Frame:
    """One iteration of a loop, counted from 0, or one `tt.call`."""

    op: ir.Operation
    counter: Index
    assumed: tuple[tuple[int, Lanes, Found | None], ...] = ()
    """Placeholders for carried values, by number, while their update is being worked out.

    None marks one that an enclosing query is working out, so that a cycle is noticed.
    """
    unrolled: bool = False


@dataclass(frozen=True)
class Scope:
    program: tuple[Index, ...]
    frames: tuple[Frame, ...] = ()
    facts: Conditions = ()

    def enter(self, frame: Frame) -> Scope:
        return replace(self, frames=(*self.frames, frame))

    @cached_property
    def call_depth(self) -> int:
        """How many frames lie outside the function that is running."""
        return max((n + 1 for n, f in enumerate(self.frames) if f.op.name == "tt.call"), default=0)

    def outer(self, depth: int) -> Scope:
        return self if len(self.frames) == depth else replace(self, frames=self.frames[:depth])

    def given(self, conditions: Iterable[Index]) -> Scope:
        added = undecided(conditions, self.facts)
        return replace(self, facts=undecided(self.facts + added) or self.facts) if added else self
