"""Which writes of a group keep the original's bits, and how far the others may move."""

from __future__ import annotations

from collections.abc import Iterable

from opt_fuse.dialects_ext.attributes import OVERFLOWING_TERMS
from opt_fuse.dialects_ext.expr import Const, Dot, Expr, Gather, Op, Reduce, Scatter, Write, nodes
from opt_fuse.dialects_ext.expr.tables import point_count
from opt_fuse.dialects_ext.numerics.bounds import Bound, union
from opt_fuse.dialects_ext.numerics.scalar_ops import STORED
from opt_fuse.passes.analysis.boundaries import is_boundary


def bounds_of(writes: Iterable[Write]) -> dict[int, Bound]:
    """The bound of each buffer whose written values are not exact."""
    writes = list(writes)
    known: dict[Expr, Bound] = {}
    for node in nodes(write.value for write in writes):
        inherited = union(known[child] for child in node.children)
        moves = is_boundary(node) or isinstance(node, Gather | Scatter)
        passed = inherited if moves else inherited.through(_name(node), node.format)
        known[node] = passed | freedom_of(node)
    found: dict[int, Bound] = {}
    for write in writes:
        if bound := known[write.value]:
            found[write.buffer] = found.get(write.buffer, Bound()) | bound
    return found


def _name(node: Expr) -> str:
    if isinstance(node, Op):
        return node.symbol or node.name
    return node.combiner if isinstance(node, Reduce) else "tt.dot"


def freedom_of(node: Expr) -> Bound:
    """The freedom that the contract gives this one node."""
    if isinstance(node, Op) and node.contract and node.name == STORED:
        return Bound.of("library", 8, node.format)
    if isinstance(node, Op) and node.contract and node.name == "arith.truncf":
        return Bound.of("conversion", 1, node.format)
    if isinstance(node, Op) and node.contract and node.name == "arith.divf":
        return Bound.of("unrolling", 2, node.format)
    if isinstance(node, Op) and node.contract and not any(map(_is_zero, node.operands)):
        return Bound.of("contraction", 2, node.format)
    if isinstance(node, Reduce) and node.combiner == "arith.addf":
        return Bound.of("sum", node.axis.size, node.format)
    if isinstance(node, Scatter) and node.combiner == "arith.addf":
        return Bound.of("sum", max(2, point_count(node.row.grains)), node.format)
    if isinstance(node, Dot) and node.format.is_float:
        return Bound.of(_kind_of_dot(node), node.axis.size, node.format)
    if isinstance(node, Dot) and (terms := node.attributes.typed.get(OVERFLOWING_TERMS)):
        return Bound.of("saturation", int(terms), node.format)
    return Bound()


def _is_zero(node: Expr) -> bool:
    """Contracting with an add of zero, which is how Triton negates, changes no bit."""
    return isinstance(node, Const) and node.number == 0


def _kind_of_dot(dot: Dot) -> str:
    if dot.lhs.format.bits == 8:
        return "fp8-dot"
    return "tf32-dot" if dot.is_tf32 else "sum"
