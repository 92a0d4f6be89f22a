"""Follows bounds through a kernel, from the operands that it reads to those that it writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext.attributes import AtomicKind
from opt_fuse.dialects_ext.bindings import ir, ops_in, walk
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.numerics.bounds import Bound, union
from opt_fuse.dialects_ext.numerics.formats import format_of, is_address
from opt_fuse.dialects_ext.traits import Effect, traits_of


@dataclass(frozen=True)
class _Fact:
    bound: Bound = Bound()
    operands: frozenset[int] = frozenset()
    """For a pointer, the kernel arguments that it may point into."""

    def __or__(self, other: _Fact) -> _Fact:
        return _Fact(self.bound | other.bound, self.operands | other.operands)


def bounds_written(
    kernel: ir.Operation, read: Mapping[int, Bound], programs: int
) -> dict[int, Bound]:
    """The bounds that a launch passes on, by operand, given those of the memory that it reads.

    Float atomics add a bound of their own, since even the original has no fixed order.
    """
    effects = (traits_of(op).effect for op in walk(kernel))
    if not any(read.values()) and Effect.ATOMIC not in effects:
        return {}
    flow = _Flow(kernel, read, programs)
    while flow.changed:
        flow.changed = False
        for block in kernel.regions[0].blocks:
            flow.visit(block, Bound())
    return flow.written


def adds_floats_atomically(op: ir.Operation) -> bool:
    return get_attribute(op, "atomic_rmw_op") is AtomicKind.ADDF


class _Flow:
    def __init__(self, kernel: ir.Operation, read: Mapping[int, Bound], programs: int) -> None:
        arguments = kernel.regions[0].blocks[0].arguments
        self.facts = {
            value: _Fact(operands=frozenset({i}))
            for i, value in enumerate(arguments)
            if is_address(value.type)
        }
        self.read = read
        self.programs = programs
        self.written: dict[int, Bound] = {}
        self.changed = True

    def visit(self, block: ir.Block, control: Bound) -> None:
        for op in ops_in(block):
            facts = [self.facts.get(value, _Fact()) for value in op.operands]
            merged = _Fact()
            for fact in facts:
                merged |= fact
            if (traits := traits_of(op)).accesses_memory:
                self._access(op, facts[0].operands, merged.bound | control)
            elif op.name == "scf.for":
                body = op.regions[0].blocks[0]
                for carried in (facts[3:], self._yielded(body)):
                    self._join(list(body.arguments)[1:], carried)
                    self._join(list(op.results), carried)
                self.visit(body, control | union(fact.bound for fact in facts[:3]))
            elif op.name == "scf.if":
                for branch in (block for region in op.regions for block in region.blocks):
                    self.visit(branch, control | merged.bound)
                    self._join(list(op.results), [merged | each for each in self._yielded(branch)])
            elif len(op.regions) or len(op.successors) or op.name == "tt.call":
                self._opaque(op, merged, control)
            else:
                if traits.effect is Effect.UNKNOWN:
                    self._access(op, merged.operands, merged.bound | control)
                self._join(list(op.results), [self._after(op, v, merged) for v in op.results])

    def _access(self, op: ir.Operation, operands: frozenset[int], bound: Bound) -> None:
        if adds_floats_atomically(op):
            bound |= Bound.of("sum", max(self.programs, 2), format_of(op.operands[1].type))
        if (effect := traits_of(op).effect) is not Effect.WRITE:
            bound |= union(
                self.read.get(i, Bound()) | self.written.get(i, Bound()) for i in operands
            )
            self._join(list(op.results), [_Fact(bound)] * len(op.results))
        if effect is not Effect.READ:
            self._write(operands, bound)

    def _opaque(self, op: ir.Operation, merged: _Fact, control: Bound) -> None:
        """A reduction, a `while`, a branch or a call: whatever goes in may come out anywhere."""
        blocks = [block for region in op.regions for block in region.blocks]
        for block in blocks:
            self.visit(block, control | merged.bound)
            for fact in self._yielded(block):
                merged |= fact
        if op.name == "tt.call":
            merged |= _Fact(union(self.read.get(i, Bound()) for i in merged.operands))
            self._write(merged.operands, merged.bound)
        values = [value for block in [*blocks, *op.successors] for value in block.arguments]
        values += op.results
        self._join(values, [merged] * len(values))

    @staticmethod
    def _after(op: ir.Operation, result: ir.Value, fact: _Fact) -> _Fact:
        if not fact.bound or traits_of(op).moves_lanes or is_address(result.type):
            return fact
        name = get_attribute(op, "symbol", op.name)
        return _Fact(fact.bound.through(name, format_of(result.type)), fact.operands)

    def _yielded(self, block: ir.Block) -> list[_Fact]:
        return [self.facts.get(value, _Fact()) for value in ops_in(block)[-1].operands]

    def _join(self, values: Sequence[ir.Value], facts: Sequence[_Fact]) -> None:
        for value, fact in zip(values, facts, strict=True):
            known = self.facts.get(value, _Fact())
            self.facts[value] = known | fact
            self.changed |= self.facts[value] != known

    def _write(self, operands: frozenset[int], bound: Bound) -> None:
        for operand in operands if bound else ():
            known = self.written.get(operand, Bound())
            self.written[operand] = known | bound
            self.changed |= self.written[operand] != known
