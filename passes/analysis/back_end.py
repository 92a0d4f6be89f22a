"""What Triton's back end does to a kernel's values that the kernel's ops do not show."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import OVERFLOWING_TERMS, Int64
from opt_fuse.dialects_ext.bindings import ir, ops_in, walk
from opt_fuse.dialects_ext.builder import constant_value, defining_op
from opt_fuse.dialects_ext.expr import Dot, Expr, Op, Reduce, Write
from opt_fuse.dialects_ext.expr.attributes import Attributes
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.dialects_ext.numerics.bounds import ATTRIBUTE
from opt_fuse.dialects_ext.numerics.f16_overflow import SATURATES, converts_to_fp8, may_overflow
from opt_fuse.dialects_ext.numerics.formats import I32, format_of
from opt_fuse.dialects_ext.traits import traits_of
from opt_fuse.passes.analysis.boundaries import may_round_once
from opt_fuse.passes.analysis.fma import may_contract

Writes = tuple[Write, ...]

AMD_BOUNDS = "fuse.amd_bounds"
"""On a launch that was emitted for NVIDIA: what its `fuse.bounds` become on AMD, if they differ."""

SAFE_INT8_TERMS = (1 << 17) - 8
"""So many products of bytes, and a 16-bit start, always fit an i32."""


def as_compiled(writes: Sequence[Write], kernel: ir.Operation, contracts_on_amd: bool) -> Writes:
    """A kernel's writes, with a mark on each op whose result depends on how it is compiled."""
    saturates = converts_to_fp8(kernel)

    def marked(node: Op) -> Op:
        if may_round_once(node):
            return replace(node, contract=True)
        return _saturating(node, node.attributes.typed.get(SATURATES, saturates) or None)

    writes = _with_overflows(_with_ops(writes, marked), kernel)
    return with_amd_contractions(writes) if contracts_on_amd else writes


@lru_cache(maxsize=1 << 10)
def with_amd_contractions(writes: Writes) -> Writes:
    """The writes, with a mark on each function that AMD's back end may contract inside."""

    def marked(node: Op) -> Op:
        if node.name in ("arith.addf", "arith.subf"):
            return node  # Both vendors contract these alike, and raising has marked them.
        is_free = may_contract(node.name, node.symbol, node.operands, on_amd=True)
        return replace(node, contract=True) if is_free else node

    return _with_ops(writes, marked)


def move_bounds_to_amd(host: HostFunction) -> None:
    for attributes in (launch.op.attributes for launch in host.launches):
        if AMD_BOUNDS in attributes:
            attributes[ATTRIBUTE] = attributes[AMD_BOUNDS]
            del attributes[AMD_BOUNDS]


def keeping_f16_overflow(writes: Sequence[Write]) -> Writes:
    """The writes of a new kernel. If it converts to fp8, its f16 ops say that they overflow."""
    ops = (node for node in expr.nodes(write.value for write in writes) if isinstance(node, Op))
    if not any(op.name == "tt.fp_to_fp" and op.format.bits == 8 for op in ops):
        return tuple(writes)
    return _with_ops(writes, lambda op: _saturating(op, op.attributes.typed.get(SATURATES) is True))


def _saturating(node: Op, saturates: bool | None) -> Op:
    if not may_overflow(node.name, [operand.format for operand in node.operands], node.format):
        return node
    attributes = {name: value for name, value in node.attributes.typed.items() if name != SATURATES}
    if saturates is not None:
        attributes[SATURATES] = saturates
    return replace(node, attributes=Attributes.of(node.name, attributes))


def _with_ops(
    writes: Sequence[Write], change: Callable[[Any], Expr], kind: type[Expr] = Op
) -> Writes:
    return tuple(expr.rewrite_writes(writes, lambda n: change(n) if isinstance(n, kind) else n))


def _with_overflows(writes: Writes, kernel: ir.Operation) -> Writes:
    """The writes, with a mark on their integer dots if an accumulator might overflow.

    Some of NVIDIA's matrix instructions saturate then, so the result depends on the tile.
    """
    terms: dict[Expr, int] = {}
    for node in expr.nodes(write.value for write in writes):
        if node.format is I32 and isinstance(node, Dot):
            terms[node] = node.axis.size
        elif node.format is I32 and isinstance(node, Reduce) and node.body in terms:
            terms[node] = terms[node.body] * node.axis.size
        elif isinstance(node, Op) and node.name == "arith.addi":
            terms[node] = sum(terms.get(operand, 0) for operand in node.operands)
    if not (longest := max(terms.values(), default=0)):
        return writes
    dots = [op for op in walk(kernel) if op.name == "tt.dot" and format_of(op.result.type) is I32]
    if longest <= SAFE_INT8_TERMS and all(_is_small(start) for start in _starts(dots)):
        return writes

    def marked(dot: Dot) -> Dot:
        terms = {**dot.attributes.typed, OVERFLOWING_TERMS: Int64(longest)}
        return replace(dot, attributes=Attributes.of("tt.dot", terms)) if dot.format is I32 else dot

    return _with_ops(writes, marked, Dot)


def _starts(dots: Sequence[ir.Operation]) -> Iterator[ir.Value]:
    """The values that these dots, one after another, add their products to."""
    pending = [dot.operands[2] for dot in dots]
    seen = set(pending)
    while pending:
        value = pending.pop()
        if not (earlier := _passed_on(value)):
            yield value
        pending += set(earlier) - seen
        seen.update(earlier)


def _passed_on(value: ir.Value) -> list[ir.Value]:
    """What a value continues, if it is a dot's result, a choice, or carried round a loop."""
    if (op := defining_op(value)) is None:
        op = value.owner.owner.operation
        number = value.arg_number - (op.name == "scf.for")
    else:
        number = value.result_number
    yields = [ops_in(block)[-1].operands for region in op.regions for block in region.blocks]
    match op.name:
        case "tt.dot":
            return [op.operands[2]]
        case "arith.select":
            return list(op.operands)[1:]
        case _ if traits_of(op).broadcasts:
            return [op.operands[0]]
        case "scf.if":
            return [operands[number] for operands in yields]
        case "scf.for" if number >= 0:
            return [op.operands[3 + number], yields[0][number]]
        case "scf.while":
            _, *forwarded = yields[0]
            if isinstance(value.owner, ir.Block) and value.owner == op.regions[0].blocks[0]:
                return [op.operands[number], yields[1][number]]
            return [forwarded[number]]
    return []


def _is_small(start: ir.Value) -> bool:
    if (number := constant_value(start)) is not None:
        return abs(number) < 1 << 16
    op = defining_op(start)
    if op is None or op.name not in ("arith.extsi", "arith.extui"):
        return False
    return format_of(op.operands[0].type).bits <= 16
