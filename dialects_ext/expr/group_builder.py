"""Builds a `fuse.group` op from expressions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from opt_fuse.dialects_ext.attributes import Int64
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build, create
from opt_fuse.dialects_ext.expr import (
    Const,
    Dot,
    Expr,
    Gather,
    Iota,
    Load,
    Op,
    Order,
    Param,
    Reduce,
    Reduction,
    Scatter,
    Variable,
    Within,
    Write,
)
from opt_fuse.dialects_ext.expr.affine import to_affine_map
from opt_fuse.dialects_ext.expr.group import Buffer, Computation, Group, renumber, used_slots
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.scalar_ir import build_op, const_attribute, launch_operand
from opt_fuse.dialects_ext.host import Storage
from opt_fuse.dialects_ext.launch_options import Options
from opt_fuse.dialects_ext.numerics.formats import Format

Dimensions = tuple[tuple[Axis, int], ...]
"""A tensor's axes, each with its grain: there is one element for each `axis // grain`."""


def create_group(
    storages: Sequence[Storage],
    writes: Sequence[Write],
    names: Sequence[str],
    origin: ir.Operation | None = None,
    options: Options | None = None,
    **attributes: Any,
) -> Group:
    """Build a group at the current insertion point. It keeps only the storages that it uses.

    `origin` is the launch or the torch operator that it stands for, if it is only one.
    """
    used = used_slots(writes)
    kept = tuple(storages[slot] for slot in used)
    writes = renumber(writes, {old: new for new, old in enumerate(used)})
    computation = Computation(tuple(map(Buffer.of, kept)), writes)
    operands = [storage.root for storage in kept]
    attributes |= {
        "names": list(names),
        "reads": ir.DenseI32ArrayAttr.get(sorted({load.buffer for load in computation.loads})),
        "writes": ir.DenseI32ArrayAttr.get(sorted({write.buffer for write in writes})),
    }
    if origin is not None:
        attributes["origin"] = {name: origin.attributes[name] for name in origin.attributes}
    elif options:
        attributes["options"] = dict(options)
    variables = (node for node in computation.nodes if isinstance(node, Variable))
    others = list(origin.operands) if origin is not None else list(map(launch_operand, variables))
    op = create("fuse.group", operands + others, (), attributes, 1)
    try:
        with ir.InsertionPoint(op.regions[0].blocks.append()), ir.Location.unknown():
            builder = _TensorBuilder(operands, computation)
            for write in writes:
                builder.write(write)
    except Exception:
        op.erase()
        raise
    return Group(op, kept, computation)


def _dimensions(node: Expr) -> Dimensions:
    return tuple(sorted(node.grains.items()))


def _tensor_type(dimensions: Dimensions, format: Format) -> ir.Type:
    shape = [ceil_div(axis.size, grain) for axis, grain in dimensions]
    return ir.RankedTensorType.get(shape, format.type)


def _affine_map(indices: Sequence[Index], dimensions: Dimensions) -> ir.Attribute:
    coarse = {axis: Axis(axis.name, ceil_div(axis.size, grain)) for axis, grain in dimensions}
    mapping = {axis: coarse[axis].index * grain for axis, grain in dimensions if grain > 1}
    return to_affine_map([index.substitute(mapping) for index in indices], list(coarse.values()))


def _order(node: Reduction) -> dict[str, Any]:
    return {} if node.order is Order.ANY else {"order": node.order.value}


class _TensorBuilder:
    def __init__(self, buffers: Sequence[ir.Value], computation: Computation) -> None:
        self._buffers = buffers
        self._tensors: dict[tuple[Expr, Dimensions], ir.Value] = {}
        self._users = Counter(child for node in computation.nodes for child in set(node.children))
        self._users.update(write.value for write in computation.writes)

    def write(self, write: Write) -> None:
        dimensions = tuple((axis, 1) for axis in write.axes)
        if write.scatter:
            self._scatter(write, write.scatter)
            return
        operands = [self._buffers[write.buffer], self._tensor(write.value, dimensions)]
        create("fuse.write", operands, (), {"offset": _affine_map([write.offset], dimensions)})

    def _scatter(self, write: Write, node: Scatter) -> None:
        axes = sorted(write.axes, key=lambda axis: -write.offset.terms[axis])
        dimensions = tuple((axis, 1) for axis in axes)
        tensors = [self._tensor(child, dimensions) for child in node.children]
        attributes = {
            "rows": Int64(node.rows),
            "stride": Int64(node.stride),
            "offset": _affine_map([node.offset], dimensions),
        } | ({"combiner": node.combiner} if node.combiner else {})
        create("fuse.scatter", [self._buffers[write.buffer], *tensors], (), attributes)

    def _tensor(self, node: Expr, dimensions: Dimensions) -> ir.Value:
        if (node, dimensions) not in self._tensors:
            own, type_ = _dimensions(node), _tensor_type(dimensions, node.format)
            if dimensions == own:
                tensor = self._compute(node, own, type_)
            else:
                source = _affine_map([axis.index // grain for axis, grain in own], dimensions)
                tensor = build("fuse.reindex", [self._tensor(node, own)], type_, **{"from": source})
            self._tensors[node, dimensions] = tensor
        return self._tensors[node, dimensions]

    def _compute(self, node: Expr, dimensions: Dimensions, type_: ir.Type) -> ir.Value:
        match node:
            case Load():
                maps = {"offset": _affine_map([node.offset], dimensions)}
                if node.guards:
                    maps["guards"] = _affine_map(node.guards, dimensions)
                return build("fuse.read", [self._buffers[node.buffer]], type_, **maps)
            case Iota():
                return build("fuse.iota", [], type_, index=_affine_map([node.index], dimensions))
            case Within():
                conditions = _affine_map(node.conditions, dimensions)
                return build("fuse.within", [], type_, conditions=conditions)
            case Reduce():
                body = self._tensor(node.body, (*dimensions, (node.axis, 1)))
                return build("fuse.reduce", [body], type_, combiner=node.combiner, **_order(node))
            case Dot():
                return self._dot(node, dimensions, type_)
            case Gather():
                source = self._tensor(node.body, (*dimensions, (node.axis, 1)))
                position = self._tensor(node.position, dimensions)
                return build("fuse.gather", [source, position], type_)
        return self._map(node, dimensions, type_)

    def _dot(self, node: Dot, dimensions: Dimensions, type_: ir.Type) -> ir.Value:
        operands = []
        attributes = _order(node)
        for name, side in (("lhs_axes", node.lhs), ("rhs_axes", node.rhs)):
            axes = [n for n, (axis, _) in enumerate(dimensions) if axis in side.grains]
            operands.append(self._tensor(side, (*(dimensions[n] for n in axes), (node.axis, 1))))
            attributes[name] = ir.DenseI32ArrayAttr.get(axes)
        if node.attributes:
            attributes["options"] = node.attributes.typed
        return build("fuse.dot", operands, type_, **attributes)

    def _map(self, root: Expr, dimensions: Dimensions, type_: ir.Type) -> ir.Value:
        """One map holds a node, and the same-shaped ops that feed nothing else."""
        body: dict[Expr, None] = {}
        inputs: dict[Expr, None] = {}

        def gather(node: Expr) -> None:
            private = self._users[node] == 1 and node.grains == root.grains
            is_scalar = isinstance(node, Const | Variable)
            if node is root or is_scalar or (isinstance(node, Op) and private):
                for child in dict.fromkeys(node.children):
                    gather(child)
                body[node] = None
            else:
                inputs[node] = None

        gather(root)
        op = create("fuse.map", [self._tensor(node, dimensions) for node in inputs], [type_], {}, 1)
        types = [node.format.type for node in inputs]
        block = op.regions[0].blocks.append(*types)
        values = dict(zip(inputs, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for node in body:
                values[node] = _scalar(node, [values[child] for child in node.children])
            create("fuse.yield", [values[root]])
        return op.result


def _scalar(node: Expr, operands: Sequence[ir.Value]) -> ir.Value:
    if isinstance(node, Const):
        name = "fuse.param" if isinstance(node, Param) else "arith.constant"
        return build(name, [], node.format.type, value=const_attribute(node))
    if isinstance(node, Variable):
        return build("fuse.variable", [], node.format.type, number=node.number)
    assert isinstance(node, Op)
    value = build_op(node, operands, node.format.type)
    if node.contract:
        value.owner.attributes["fuse.contract"] = ir.UnitAttr.get()
    return value
