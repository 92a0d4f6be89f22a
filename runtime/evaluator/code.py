"""A kernel as plain Python objects, since the bindings are too slow to ask in a loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from opt_fuse.dialects_ext.bindings import ir, ops_in, source_line, tt
from opt_fuse.dialects_ext.builder import get_attributes
from opt_fuse.dialects_ext.host import symbol_name
from opt_fuse.dialects_ext.numerics.f16_overflow import converts_to_fp8
from opt_fuse.dialects_ext.numerics.formats import I64, Format, format_named
from opt_fuse.runtime.evaluator.errors import Unsupported
from opt_fuse.support.errors import OptFuseError, SourceLine
from opt_fuse.targets.arithmetic import Deviations


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    format: Format
    """Of the elements, or of what pointers and descriptors refer to."""
    is_pointer: bool = False
    is_descriptor: bool = False

    @property
    def held(self) -> Format:
        """The format of the array that holds a value of this type."""
        return I64 if self.is_pointer else self.format


Handler = Callable[..., Any]
"""Takes the batch and the operands. Returns the result, a list of results, or None."""


@dataclass(eq=False)
class Instruction:
    """One op. Values are numbered slots of the batch."""

    op: ir.Operation
    name: str
    operands: list[int]
    results: list[int]
    operand_types: list[Type]
    result_types: list[Type]
    attributes: dict[str, Any]
    regions: list[list[Block]]
    deviations: Deviations
    is_beside_fp8: bool
    """Whether its kernel converts to fp8."""
    dead: list[int] = field(default_factory=list)
    """The slots that nothing reads after this instruction."""
    run: Handler = field(init=False)

    @property
    def where(self) -> SourceLine | None:
        return source_line(self.op.location)

    @property
    def type(self) -> Type:
        return self.result_types[0]


@dataclass(eq=False)
class Block:
    arguments: list[int]
    argument_types: list[Type]
    instructions: list[Instruction]
    terminator: Instruction
    successors: list[int]
    """Positions in the region."""


Preparer = Callable[[Instruction], Handler]
_PREPARERS: dict[str, Preparer] = {}
_Run = TypeVar("_Run", bound=Handler)


def handles(*names: str) -> Callable[[Preparer], Preparer]:
    """Register a function that looks at an op once, and returns what runs it each time."""

    def register(prepare: Preparer) -> Preparer:
        _PREPARERS.update(dict.fromkeys(names, prepare))
        return prepare

    return register


def runs(*names: str) -> Callable[[_Run], _Run]:
    """Register a function that needs no preparation. It takes the instruction before the batch."""

    def register(run: _Run) -> _Run:
        handles(*names)(lambda inst: partial(run, inst))
        return run

    return register


class Code:
    """A kernel and the functions that it calls."""

    def __init__(self, kernel: ir.Operation, deviations: Deviations) -> None:
        self._kernel, self._deviations = kernel, deviations
        self._converts_to_fp8 = deviations.f16_overflow_mode and converts_to_fp8(kernel)
        self._slots: dict[ir.Value, int] = {}
        self._slot_types: list[Type] = []
        self._types: dict[ir.Type, Type] = {}
        self._functions: dict[str, list[Block] | None] = {}
        self.body = self._region(kernel.regions[0])
        self.slot_count = len(self._slots)
        self.largest_tile = max((math.prod(t.shape) for t in self._types.values()), default=1)

    def _slot(self, value: ir.Value) -> int:
        slot = self._slots.get(value)
        if slot is None:
            slot = self._slots[value] = len(self._slots)
            type_ = value.type
            if type_ not in self._types:
                self._types[type_] = _read_type(type_)
            self._slot_types.append(self._types[type_])
        return slot

    def _region(self, region: ir.Region) -> list[Block]:
        blocks = list(region.blocks)
        read = [self._block(block, blocks) for block in blocks]
        for block in read:
            _mark_dead_values(block, [other for other in read if other is not block])
        return read

    def _block(self, block: ir.Block, siblings: list[ir.Block]) -> Block:
        arguments = [self._slot(value) for value in block.arguments]
        ops = ops_in(block)
        instructions = [self._instruction(op, op is ops[-1]) for op in ops]
        successors = [siblings.index(target) for target in ops[-1].successors]
        types = [self._slot_types[slot] for slot in arguments]
        return Block(arguments, types, instructions[:-1], instructions[-1], successors)

    def _instruction(self, op: ir.Operation, is_terminator: bool) -> Instruction:
        try:
            name = op.name
            operands = [self._slot(value) for value in op.operands]
            results = [self._slot(value) for value in op.results]
            inst = Instruction(
                op,
                name,
                operands,
                results,
                [self._slot_types[slot] for slot in operands],
                [self._slot_types[slot] for slot in results],
                get_attributes(op),
                [self._callee(op)] if name == "tt.call" else [*map(self._region, op.regions)],
                self._deviations,
                self._converts_to_fp8,
            )
            if not is_terminator:
                if name not in _PREPARERS:
                    raise Unsupported(f"the evaluator cannot run '{name}'")
                inst.run = _PREPARERS[name](inst)
        except OptFuseError as error:
            raise Unsupported(error.message, error.where or source_line(op.location)) from None
        return inst

    def _callee(self, call: ir.Operation) -> list[Block]:
        name = call.attributes["callee"].value
        if name not in self._functions:
            self._functions[name] = None
            for op in ops_in(self._kernel.parent.regions[0].blocks[0]):
                if op.name == "tt.func" and symbol_name(op) == name:
                    self._functions[name] = self._region(op.regions[0])
        if not (body := self._functions[name]):
            raise Unsupported(f"@{name} is recursive, or has no body")
        return body


def _mark_dead_values(block: Block, siblings: list[Block]) -> None:
    """Let each array go after its last use, so that memory holds a few tiles and not all."""
    defined = {slot for inst in block.instructions for slot in inst.results}
    defined.difference_update(block.terminator.operands, *map(_slots_read_in, siblings))
    for inst in reversed(block.instructions):
        inst.dead = [*defined.intersection(_slots_read(inst))]
        defined.difference_update(inst.dead)


def _slots_read(inst: Instruction) -> set[int]:
    nested = [_slots_read_in(block) for region in inst.regions for block in region]
    return set(inst.operands).union(*nested)


def _slots_read_in(block: Block) -> set[int]:
    return set(block.terminator.operands).union(*map(_slots_read, block.instructions))


def _read_type(type_: ir.Type) -> Type:
    if isinstance(type_, ir.RankedTensorType):
        element = _read_type(type_.element_type)
        return Type(tuple(type_.shape), element.format, element.is_pointer)
    if isinstance(type_, tt.PointerType):
        return Type((), _read_type(type_.pointee_type).held, is_pointer=True)
    text = str(type_)
    if text.startswith("!tt.tensordesc"):
        # The bindings have no class for this type. Its elements keep their signedness.
        *sizes, name = text.rpartition("<")[2].rstrip(">").split(",")[0].split("x")
        format_ = format_named(name.removeprefix("s"))
        return Type(tuple(map(int, sizes)), format_, is_descriptor=True)
    return Type((), format_named(text).signless)
