"""Combines the lanes of a tensor along one dimension."""

from __future__ import annotations

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build, create, shaped
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.numerics.formats import element_type, shape_of
from opt_fuse.passes.emission.scopes import Tensor


def reduce_along(value: ir.Value, along: int, combiner: str) -> ir.Value:
    """In an order that depends on how Triton lays the tensor over its threads."""
    shape, element = shape_of(value.type), element_type(value.type)
    type_ = shaped([*shape[:along], *shape[along + 1 :]], element)
    op = create("tt.reduce", [value], [type_], {"axis": along}, 1)
    block = op.regions[0].blocks.append(element, element)
    with ir.InsertionPoint(block):
        create("tt.reduce.return", [build(combiner, list(block.arguments), element)])
    return op.result


def add_pairwise(terms: Tensor, lane: Axis) -> Tensor:
    """Neighbours first. Each step adds two values, and so has the same bits in every layout."""
    axes, shape = [axis for axis, _ in terms.dimensions], list(shape_of(terms.value.type))
    if lane not in axes:
        return terms
    along = axes.index(lane)
    steps = shape[along].bit_length() - 1
    shape[along : along + 1] = [2] * steps
    value = build("tt.reshape", [terms.value], shaped(shape, element_type(terms.value.type)))
    for step in reversed(range(steps)):
        value = reduce_along(value, along + step, "arith.addf")
    return Tensor(value, tuple(entry for entry in terms.dimensions if entry[0] != lane))
