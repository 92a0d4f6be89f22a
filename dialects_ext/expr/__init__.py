"""What a launch computes, with the author's tiling forgotten.

An `Expr` is one element's value, as a function of named axes. Equal expressions are the same
object, so `is`, `==` and dictionary look-ups are cheap, and common subexpressions are shared.
Build with the lower-case functions, which simplify; they never change a bit of a result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

import numpy as np

from opt_fuse.dialects_ext.attributes import PRECISION as PRECISION
from opt_fuse.dialects_ext.attributes import Precision as Precision
from opt_fuse.dialects_ext.expr.attributes import NO_ATTRIBUTES, Attributes, AttributesLike
from opt_fuse.dialects_ext.expr.index import (
    ZERO,
    Axis,
    Grains,
    Index,
    ceil_div,
)
from opt_fuse.dialects_ext.expr.index import merge_grains as merge_grains
from opt_fuse.dialects_ext.expr.kinds import Const as Const
from opt_fuse.dialects_ext.expr.kinds import Dot as Dot
from opt_fuse.dialects_ext.expr.kinds import Expr as Expr
from opt_fuse.dialects_ext.expr.kinds import Gather as Gather
from opt_fuse.dialects_ext.expr.kinds import Iota as Iota
from opt_fuse.dialects_ext.expr.kinds import Load as Load
from opt_fuse.dialects_ext.expr.kinds import Op as Op
from opt_fuse.dialects_ext.expr.kinds import Order as Order
from opt_fuse.dialects_ext.expr.kinds import Param as Param
from opt_fuse.dialects_ext.expr.kinds import Reduce as Reduce
from opt_fuse.dialects_ext.expr.kinds import Reduction as Reduction
from opt_fuse.dialects_ext.expr.kinds import Scatter as Scatter
from opt_fuse.dialects_ext.expr.kinds import Variable as Variable
from opt_fuse.dialects_ext.expr.kinds import Within as Within
from opt_fuse.dialects_ext.expr.kinds import Write as Write
from opt_fuse.dialects_ext.expr.ranges import Conditions, undecided
from opt_fuse.dialects_ext.numerics.formats import F32 as F32
from opt_fuse.dialects_ext.numerics.formats import I1, I64, Format

_Reduction = TypeVar("_Reduction", bound=Reduction)


def const(number: Any, format: Format, kind: type[Const] = Const) -> Const:
    """A number, or a 0-d array, rounded or wrapped to a format."""
    if not format.is_float:
        return kind(format, int(number) % (1 << format.bits))
    with np.errstate(all="ignore"):
        array = np.asarray(number).astype(format.numpy)
    return kind(format, int(array.view(f"u{format.bytes}")))


TRUE: Expr = const(1, I1)
FALSE: Expr = const(0, I1)


def iota(index: Index, format: Format) -> Expr:
    return Iota(format, index) if index.terms else const(index.constant, format, Param)


def within(conditions: Iterable[Index], facts: Conditions = ()) -> Expr:
    left = undecided(conditions, facts)
    return FALSE if left is None else Within(I1, left) if left else TRUE


def load(format: Format, buffer: int, offset: Index, guards: Iterable[Index] = ()) -> Expr:
    left = undecided(guards)
    return const(0, format) if left is None else Load(format, buffer, offset, left)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const):
        return opaque(chosen if condition.bits else otherwise)
    if chosen is otherwise:
        return opaque(chosen)
    return Op(chosen.format, "arith.select", (condition, chosen, otherwise))


def op(
    name: str,
    operands: Sequence[Expr],
    format: Format | None = None,
    attributes: AttributesLike = NO_ATTRIBUTES,
    contract: bool = False,
) -> Expr:
    """A scalar op. The result has the first operand's format unless another is given."""
    if name == "arith.select":
        return select(*operands)
    format = format or operands[0].format
    if format is I1 and name in ("arith.andi", "arith.ori", "arith.xori"):
        for first, second in (operands, operands[::-1]):
            if simpler := _simplify_logic(name, first, second):
                return simpler
    return Op(format, name, tuple(operands), Attributes.of(name, attributes), contract)


def _simplify_logic(name: str, first: Expr, second: Expr) -> Expr | None:
    if isinstance(first, Const):
        if first.bits == (name == "arith.andi"):
            return second
        if name != "arith.xori":
            return first
        if isinstance(second, Const):
            return const(1 - second.bits, I1)
        if isinstance(second, Within) and len(second.conditions) == 1:
            return within([-1 - second.conditions[0]])
    if name == "arith.andi" and isinstance(first, Within) and isinstance(second, Within):
        return within(first.conditions + second.conditions)
    return None


def reduce(combiner: str, body: Expr, axis: Axis, order: Order = Order.ANY) -> Expr:
    return bind(Reduce(body.format, axis, combiner, body, order=order)) if axis.size > 1 else body


def dot(
    lhs: Expr,
    rhs: Expr,
    axis: Axis,
    format: Format,
    attributes: AttributesLike = NO_ATTRIBUTES,
    order: Order = Order.ANY,
) -> Expr:
    return bind(Dot(format, axis, lhs, rhs, Attributes.of("tt.dot", attributes), order=order))


def gather(body: Expr, axis: Axis, position: Expr) -> Expr:
    """The bound axis is named by the depth of the gathers inside, as `bind` does it."""
    level = body.gathers + 1
    free = {*body.grains} - {axis} | {*position.grains}
    while (name := Axis(f"g{level}", axis.size)) in free:
        level += 1
    renamed = body if name == axis else substitute(body, {axis: name.index})
    return Gather(body.format, name, position, renamed)


def weighted_sum(terms: Sequence[tuple[Expr, int]], known: Index = ZERO) -> Expr:
    """Of signed integers and an index, in i64. A lone integer keeps its format."""
    if known == ZERO and [weight for _, weight in terms] == [1]:
        return terms[0][0]
    parts = []
    for value, weight in terms:
        wide = value if value.format is I64 else op("arith.extsi", [value], I64)
        parts.append(wide if weight == 1 else op("arith.muli", [wide, const(weight, I64)]))
    if known != ZERO:
        parts.append(iota(known, I64) if known.terms else const(known.constant, I64))
    return functools.reduce(lambda *pair: op("arith.addi", pair), parts)


def conjuncts(mask: Expr) -> list[Expr]:
    """The masks that must all hold for this one to."""
    if isinstance(mask, Op) and mask.name == "arith.andi":
        return list(dict.fromkeys(part for side in mask.operands for part in conjuncts(side)))
    return [] if mask is TRUE else [mask]


def all_of(masks: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda *pair: op("arith.andi", pair), masks, TRUE)


def is_ordered(node: Expr) -> TypeGuard[Reduction]:
    """Whether this is a sum with a fixed order."""
    return isinstance(node, Reduction) and node.order is not Order.ANY


def bind(node: Reduction) -> Reduction:
    """Name the bound axis by the node's height, so that equal reductions are one object."""
    level = node.height
    while (axis := Axis(f"r{level}", node.axis.size)) in node.grains:
        level += 1
    return rebound(node, axis)


def rebound(node: Reduction, axis: Axis, position: Index | None = None) -> Reduction:
    """`node` over another axis, with its old axis at `position` (by default, the new one)."""
    if axis == node.axis and position is None:
        return node
    mapping = {node.axis: position or axis.index}
    return with_parts(node, axis, substitute_all(node.children, mapping))


def with_parts(node: _Reduction, axis: Axis, children: Sequence[Expr]) -> _Reduction:
    """The same kind of reduction, of other children along another axis."""
    names = ("lhs", "rhs") if isinstance(node, Dot) else ("body",)
    parts: dict[str, Any] = dict(zip(names, children, strict=True))
    return replace(node, axis=axis, **parts)


def rebuild(node: Expr, children: Sequence[Expr]) -> Expr:
    """`node` with other children."""
    if tuple(children) == node.children:
        return node
    if isinstance(node, Reduction):
        return bind(with_parts(node, node.axis, children))
    if isinstance(node, Gather):
        return gather(children[1], node.axis, children[0])
    if isinstance(node, Scatter):
        value, row, mask = children
        return replace(node, value=value, row=row, mask=mask)
    assert isinstance(node, Op)
    return op(node.name, children, node.format, node.attributes, node.contract)


def nodes(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every node once, children first."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((child, False) for child in reversed(node.children))]


def depth(roots: Iterable[Expr]) -> int:
    """The length of the longest chain of nodes."""
    return nesting(roots, lambda _: True)


def nesting(roots: Iterable[Expr], counts: Callable[[Expr], object]) -> int:
    """The most nodes that count in any one chain."""
    depths: dict[Expr, int] = {}
    for node in nodes(roots):
        depths[node] = bool(counts(node)) + max(
            (depths[child] for child in node.children), default=0
        )
    return max(depths.values(), default=0)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply a rule to every node, children first."""
    return rewrite_all([root], rule)[0]


def rewrite_all(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    done: dict[Expr, Expr] = {}
    for node in nodes(roots):
        done[node] = rule(rebuild(node, [done[child] for child in node.children]))
    return [done[root] for root in roots]


def rewrite_writes(writes: Sequence[Write], rule: Callable[[Expr], Expr]) -> list[Write]:
    return with_values(writes, rewrite_all([write.value for write in writes], rule))


def with_values(writes: Sequence[Write], values: Sequence[Expr]) -> list[Write]:
    return [replace(write, value=value) for write, value in zip(writes, values, strict=True)]


def map_indices(node: Expr, change: Callable[[Index], Index], guards: Conditions = ()) -> Expr:
    """A node with each of its own indices changed. A load also takes the further `guards`."""
    match node:
        case Iota():
            return iota(change(node.index), node.format)
        case Within():
            return within(map(change, node.conditions))
        case Load():
            kept = [*map(change, node.guards), *guards]
            return load(node.format, node.buffer, change(node.offset), kept)
        case Scatter():
            return replace(node, offset=change(node.offset))
    return node


def range_guards(grains: Grains, mapping: Mapping[Axis, Index]) -> Conditions:
    """Conditions for each mapped axis to stay in its range, no finer than its grain."""
    guards = []
    for axis, grain in grains.items():
        if (
            axis in mapping
            and not 0 <= mapping[axis].bounds[0] <= mapping[axis].bounds[1] < axis.size
        ):
            coarse = mapping[axis] // grain
            guards += [coarse, ceil_div(axis.size, grain) - 1 - coarse]
    return tuple(guards)


def substitute(root: Expr, mapping: Mapping[Axis, Index]) -> Expr:
    """Replace free axes. Out of their range, nothing is loaded and the value is unspecified."""
    return substitute_all([root], mapping)[0]


def substitute_all(roots: Sequence[Expr], mapping: Mapping[Axis, Index]) -> list[Expr]:
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = node if mapping.keys().isdisjoint(node.grains) else change(node)
        return done[node]

    def change(node: Expr) -> Expr:
        if not node.children:
            guards = range_guards(node.grains, mapping) if isinstance(node, Load) else ()
            return map_indices(node, lambda index: index.substitute(mapping), guards)
        if not isinstance(node, Reduction | Gather):
            rebuilt = rebuild(node, [visit(child) for child in node.children])
            is_placed = isinstance(node, Scatter)
            return map_indices(rebuilt, lambda at: at.substitute(mapping)) if is_placed else rebuilt
        inner = {axis: mapping[axis] for axis in node.grains if axis in mapping}
        taken = {*node.grains, *(axis for index in inner.values() for axis in index.grains)}
        axis = node.axis
        while axis in taken:
            axis = Axis(axis.name + "'", axis.size)
        bound = [node.body] if isinstance(node, Gather) else node.children
        if axis == node.axis and axis not in mapping:
            children = [visit(child) for child in bound]
        else:
            children = substitute_all(bound, inner | {node.axis: axis.index})
        if isinstance(node, Gather):
            return gather(children[0], axis, visit(node.position))
        return bind(with_parts(node, axis, children))

    return [visit(root) for root in roots]


def first_part(write: Write, part: int, whole: int) -> Write:
    """A write with `part / whole` of its leading axis, which `whole` divides."""
    old = write.leading_axis
    new = Axis(old.name, old.size // whole * part)
    axes, mapping = tuple(new if axis == old else axis for axis in write.axes), {old: new.index}
    value = substitute(write.value, mapping)
    return Write(write.buffer, axes, write.offset.substitute(mapping), value)


def opaque(root: Expr) -> Expr:
    """Pass a constant as an argument: the back end would turn division by it into a multiply."""
    if not is_literal(root):
        return root
    return rewrite(root, lambda n: Param(n.format, n.bits) if isinstance(n, Const) else n)


def is_literal(root: Expr) -> bool:
    """Whether a compiler knows a value: it reads no index, memory or argument."""
    return not (root.grains or any(isinstance(n, Load | Param | Variable) for n in nodes([root])))
