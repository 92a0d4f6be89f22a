"""Builds one Triton kernel from its plan: its signature, and which programs do each section."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IntPredicate
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, attribute, build, constant, create
from opt_fuse.dialects_ext.expr import Const, Param, Variable
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.dialects_ext.numerics.formats import F32, I1, I32, I64, format_named
from opt_fuse.passes.emission.indices import pointer_type
from opt_fuse.passes.emission.packs import fill_packs
from opt_fuse.passes.emission.parts import clear_counters, scratch_buffers
from opt_fuse.passes.emission.section import SectionEmitter
from opt_fuse.passes.emission.start import order_launch
from opt_fuse.passes.planning.plan import KernelPlan
from opt_fuse.passes.planning.schedule import MAX_CHAIN

_RECURSION_LOCK = threading.RLock()


@dataclass(frozen=True)
class EmittedKernel:
    op: ir.Operation
    programs: int
    scalars: tuple[Const | Variable, ...]
    """The arguments after the buffers. The first is the length of the batch axis, if any."""
    scratch: tuple[Buffer, ...]
    """The buffers after the computation's own: see `scratch_buffers`."""
    is_dependent: bool
    """If so, one more i32 comes last: whether the next launch may start early."""


def emit_kernel(name: str, plan: KernelPlan, clears: bool = False) -> EmittedKernel:
    """Build a `tt.func` at the current insertion point. A failure leaves nothing there.

    One that `clears` also zeroes the counters of a later launch.
    """
    op = create("tt.func", attributes={"sym_name": name, "sym_visibility": "public"}, regions=1)
    try:
        with _room_to_recurse():
            kernel = _KernelEmitter(op, plan, clears).emit()
        fill_packs(op)
        op.verify()
    except Exception:
        op.erase()
        raise
    return kernel


@contextmanager
def _room_to_recurse() -> Iterator[None]:
    """Each op of a chain takes about ten frames, so the longest passes Python's default limit."""
    with _RECURSION_LOCK:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + 16 * MAX_CHAIN)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


class _KernelEmitter:
    def __init__(self, op: ir.Operation, plan: KernelPlan, clears: bool) -> None:
        self._op, self._plan, self._clears = op, plan, clears
        self._scratch = scratch_buffers(plan, clears)
        buffers, gpu = (*plan.computation.buffers, *self._scratch), plan.gpu
        types = [pointer_type(buffer.format) for buffer in buffers]
        self._body = self._op.regions[0].blocks.append(*types)
        self._hints: list[dict[str, int]] = [
            ({"tt.divisibility": ALIGNMENT} if buffer.alignment >= ALIGNMENT else {})
            | ({"tt.pointer_range": 32} if gpu.arch.buffer_loads and buffer.bytes < 1 << 31 else {})
            for buffer in buffers
        ]
        self._scalars: list[Const | Variable] = []
        self._pointers = list(self._body.arguments)
        self._parameters: dict[Param | Variable, ir.Value] = {}
        self._lengths = self._add_lengths()

    def emit(self) -> EmittedKernel:
        with ir.InsertionPoint(self._body):
            if self._plan.others:
                self._emit_sections()
            else:
                self._section(self._plan, self._body).emit()
            if self._clears:
                clear_counters(self._pointers[-1])
            create("tt.return")
        if is_dependent := self._plan.start.is_dependent:
            self._hints.append({})
            is_followed = self._body.add_argument(I32.type, ir.Location.unknown())
            order_launch(self._body, self._plan, is_followed)
        signature = ir.FunctionType.get([value.type for value in self._body.arguments], [])
        self._op.attributes["function_type"] = ir.TypeAttr.get(signature)
        self._op.attributes["arg_attrs"] = attribute(self._hints)
        return EmittedKernel(
            self._op, self._plan.programs(), tuple(self._scalars), self._scratch, is_dependent
        )

    def _emit_sections(self) -> None:
        """A program does the section that its tile is in. A persistent one does some of each."""
        plan = self._plan
        ends = list(itertools.accumulate(map(self._turns, plan.sections), partial(arith, "addi")))
        starts = [None, *ends[:-1]]
        if plan.persistent:
            for section, start in zip(plan.sections, starts, strict=True):
                self._section(section, self._body, start).emit()
            return
        program = build("tt.get_program_id", [], I32.type, axis=0)
        is_before = [
            build("arith.cmpi", [program, end], I1.type, predicate=IntPredicate.SLT)
            for end in ends[:-1]
        ]
        # The wait for the launch before goes between the two, where it is in no branch.
        for computes in (False, True) if plan.start.weights else (True,):
            with _branches(is_before) as blocks:
                for section, block, start in zip(plan.sections, blocks, starts, strict=True):
                    self._section(section, block, start).emit(not computes, computes)

    def _section(
        self, plan: KernelPlan, block: ir.Block, first_turn: ir.Value | None = None
    ) -> SectionEmitter:
        length = self._lengths[plan.batch.length] if plan.batch else None
        return SectionEmitter(
            self._plan, plan, block, self._pointers, self._parameter, length, first_turn
        )

    def _turns(self, section: KernelPlan) -> ir.Value:
        """How many programs a section takes, if none is persistent."""
        if (batch := section.batch) is None:
            return constant(section.parts * section.own_tiles(), I32.type)
        lanes = section.grid[batch.axis].lanes
        rows = arith("divsi", arith("addi", self._lengths[batch.length], lanes - 1), lanes)
        return arith("muli", rows, section.parts * section.own_tiles(lanes))

    def _add_lengths(self) -> dict[int, ir.Value]:
        """The arguments for the batch axes. Those of one length share theirs."""
        alignments: dict[int, int] = {}
        for batch in (section.batch for section in self._plan.sections if section.batch):
            alignments[batch.length] = max(batch.alignment, alignments.get(batch.length, 1))
        return {
            length: self._argument(
                expr.const(length, I32), **({"divisibility": n} if n > 1 else {})
            )
            for length, n in alignments.items()
        }

    def _argument(self, scalar: Const | Variable, **hints: int) -> ir.Value:
        self._scalars.append(scalar)
        self._hints.append({f"tt.{name}": value for name, value in hints.items()})
        return self._body.add_argument(scalar.format.type, ir.Location.unknown())

    def _parameter(self, node: Param | Variable) -> ir.Value:
        """Triton's launcher passes only some types, so the others go as their bits."""
        scalar: Const | Variable = node
        if not (isinstance(node, Variable) or node.format in (F32, I32, I64)):
            scalar = Const(I64 if node.format.bits > 32 else I32, node.bits)
        if node not in self._parameters:
            self._parameters[node] = self._argument(scalar)
        value = self._parameters[node]
        if scalar is node:
            return value
        if node.format.bits < 32:
            value = build("arith.trunci", [value], format_named(f"i{node.format.bits}").type)
        return build("tt.bitcast", [value], node.format.type) if node.format.is_float else value


@contextmanager
def _branches(conditions: Sequence[ir.Value]) -> Iterator[list[ir.Block]]:
    """A chain of `if` and `else`: a block for each condition, and one for when none holds."""
    blocks, every = list[ir.Block](), list[ir.Block]()
    place = ir.InsertionPoint.current
    for condition in conditions:
        with place:
            op = create("scf.if", [condition], regions=2)
        chosen, otherwise = (region.blocks.append() for region in op.regions)
        blocks.append(chosen)
        every += [chosen, otherwise]
        place = ir.InsertionPoint(otherwise)
    yield [*blocks, every[-1]]
    for block in every:
        with ir.InsertionPoint(block):
            create("scf.yield")
