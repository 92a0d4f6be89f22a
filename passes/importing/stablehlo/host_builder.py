"""Builds the host function for a StableHLO function: a buffer between groups, and XLA's ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from opt_fuse.dialects_ext.bindings import ir, source_line, walk
from opt_fuse.dialects_ext.builder import build, create, get_attribute
from opt_fuse.dialects_ext.expr import (
    Const,
    Expr,
    Reduce,
    Write,
    const,
    load,
    op,
    reduce,
    rewrite,
    select,
    substitute,
    within,
)
from opt_fuse.dialects_ext.expr.combiners import identity
from opt_fuse.dialects_ext.expr.group_builder import create_group
from opt_fuse.dialects_ext.expr.index import Axis, ceil_div, join_digits, split_digits
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.dialects_ext.host_ops import contiguous_strides, create_data, create_fill, create_view
from opt_fuse.dialects_ext.numerics.formats import I1, I8
from opt_fuse.dialects_ext.stablehlo import PACKED, create_xla_op
from opt_fuse.passes.importing.stablehlo.elements import byte_of, compare, nibble
from opt_fuse.passes.importing.stablehlo.graph import Graph, Node, Tensor
from opt_fuse.passes.importing.stablehlo.grouping import Cluster, Grouping
from opt_fuse.passes.importing.stablehlo.literals import bytes_of_literal
from opt_fuse.passes.importing.stablehlo.tensors import at, axes_of, is_odd, position_in
from opt_fuse.passes.remarks import Report
from opt_fuse.support.errors import InvalidProgram
from opt_fuse.targets.gpus import Gpu

_LONG_REDUCTION, _FEW_RESULTS, _PART = 2**17, 128, 2**14


class HostBuilder:
    """Appends the host function to the module. The StableHLO is still there afterwards."""

    def __init__(self, main: HostFunction, gpu: Gpu, report: Report) -> None:
        self._main, self._report = main, report
        self._graph = graph = Graph(main)
        for tensor in (*graph.arguments, *graph.results):
            if not tensor.is_storable:
                message = (
                    f"cannot import a function of {tensor.type}: shapes must be static, and "
                    "elements must be booleans, integers of 4 bits or more, or floats of 8 or more"
                )
                raise InvalidProgram(message, source_line(main.op.location))
        self._grouping = Grouping(graph, gpu)
        self._buffers: dict[Tensor, ir.Value] = {}
        self._slots: dict[Storage, int] = {}
        """The storages of the group that is being built."""

    def build(self) -> None:
        graph = self._graph
        inputs, results = (
            [self._memref(tensor) for tensor in tensors]
            for tensors in (graph.arguments, graph.results)
        )
        attributes = {
            "sym_name": "main",
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, results)),
            "arg_attrs": [_packing(tensor) for tensor in graph.arguments],
            "res_attrs": [_packing(tensor) for tensor in graph.results],
        }
        with ir.InsertionPoint(self._main.module.body), self._main.op.location:
            function = create("func.func", (), (), attributes, regions=1)
            block = function.regions[0].blocks.append(*inputs)
            self._host = HostFunction(self._main.module, function)
            self._buffers |= zip(graph.arguments, block.arguments, strict=True)
            with ir.InsertionPoint(block):
                for step in self._grouping.steps:
                    if isinstance(step, Cluster):
                        self._group(step)
                    elif _is_literal(step):
                        (tensor,) = step.results
                        data = bytes_of_literal(tensor.attribute("value"), tensor.element)
                        create_data(self._allocate(tensor), data)
                    else:
                        self._leave_with_xla(step)
                create("func.return", [self._view(tensor) for tensor in graph.results])

    def _is_packed(self, tensor: Tensor) -> bool:
        """XLA packs 4-bit integers. Between groups each has a byte, so that they can fuse."""
        grouping = self._grouping
        source = grouping.source(tensor)
        return tensor.element.is_nibble and (
            source in grouping.shared or not grouping.is_imported(source)
        )

    def _memref(self, tensor: Tensor) -> ir.Type:
        shape = list(tensor.shape)
        if self._is_packed(tensor):
            in_rows = shape and shape[-1] % 2 == 0
            shape = [*shape[:-1], shape[-1] // 2] if in_rows else [ceil_div(tensor.size, 2)]
        return ir.MemRefType.get(shape, tensor.element.host.type)

    def _allocate(self, tensor: Tensor) -> ir.Value:
        self._buffers[tensor] = _allocate(self._memref(tensor))
        return self._buffers[tensor]

    def _view(self, tensor: Tensor) -> ir.Value:
        buffer, type_ = self._buffers[self._grouping.source(tensor)], self._memref(tensor)
        if buffer.type == type_:
            return buffer
        return create_view(buffer, type_.shape, contiguous_strides(type_.shape))

    def _slot(self, buffer: ir.Value) -> int:
        view = self._host.view(buffer)
        assert view is not None
        return self._slots.setdefault(view.storage, len(self._slots))

    def _read(self, tensor: Tensor) -> Expr:
        slot = self._slot(self._buffers[tensor])
        offset = join_digits(position_in(tensor.shape), tensor.shape)
        if self._is_packed(tensor):
            return nibble(load(I8, slot, offset // 2), is_odd(offset), tensor.element)
        if tensor.element.format is I1:
            return compare("ne", load(I8, slot, offset), 0)
        return load(tensor.element.format, slot, offset)

    def _write(self, buffer: ir.Value, value: Expr) -> Write:
        shape = buffer.type.shape
        axes = tuple(axis for axis in axes_of(shape) if axis.size > 1)
        stored = op("arith.extui", [value], I8) if value.format is I1 else value
        return Write(self._slot(buffer), axes, join_digits(position_in(shape), shape), stored)

    def _add_group(self, writes: Sequence[Write], name: str) -> None:
        create_group(list(self._slots), writes, [name])
        self._report.count("groups")

    def _group(self, cluster: Cluster) -> None:
        self._slots.clear()
        values, last = cluster.values(self._read), cluster.roots[-1].node
        assert last is not None
        with last.location:
            writes = []
            for root in cluster.roots:
                value = rewrite(values[root], functools.partial(self._in_two_steps, root.shape))
                buffer = self._allocate(root)
                if self._is_packed(root):
                    writes.append(self._write(buffer, _packed(value, root, buffer.type.shape)))
                elif isinstance(value, Const):
                    create_fill(buffer, value.number)
                else:
                    writes.append(self._write(buffer, value))
            if writes:
                self._add_group(writes, last.name)

    def _in_two_steps(self, shape: Sequence[int], node: Expr) -> Expr:
        """Give a long reduction with few results, such as a per-tensor scale, a first group.

        Alone it would be a few programs, and leave the rest of the GPU idle.
        """
        if not isinstance(node, Reduce) or node.format is I1:
            return node
        length = node.axis.size
        if length <= _LONG_REDUCTION or math.prod(shape) >= _FEW_RESULTS:
            return node
        shape = [*shape, ceil_div(length, _PART)]
        part, term = axes_of(shape)[-1], Axis("k", _PART)
        position = part.index * _PART + term.index
        terms = select(
            within([length - 1 - position]),
            substitute(node.body, {node.axis: position}),
            identity(node.combiner, node.format),
        )
        buffer = _allocate(ir.MemRefType.get(shape, node.format.type))
        partial = self._write(buffer, reduce(node.combiner, terms, term))
        self._add_group([partial], "partial")
        return reduce(node.combiner, load(node.format, partial.buffer, partial.offset), part)

    def _leave_with_xla(self, node: Node) -> None:
        written = [tensor for tensor in node.results if tensor.is_storable]
        if node.results and not written:
            return  # XLA makes these again inside each op that uses them.
        read = self._grouping.sent_to(node)
        text = _standalone(node, read, written, self._graph.functions)
        with node.location:
            operands = [self._view(tensor) for tensor in read]
            left = create_xla_op(text, operands, [self._allocate(tensor) for tensor in written])
        name, refusal = node.name, self._grouping.refusals[node]
        if node.is_placeholder:
            step = get_attribute(node.op, "mhlo.backend_config")
            left.attributes["step"] = node.op.attributes["mhlo.backend_config"]["step"]
            name, refusal = step["name"], refusal.reason(step["reason"])
        self._report.missed(left, refusal, f"'{name}' stays with XLA")


def _allocate(type_: ir.Type) -> ir.Value:
    return build("memref.alloc", [], type_, operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]))


def _is_literal(node: Node) -> bool:
    literal = get_attribute(node.op, "value") if node.name == "constant" else None
    is_dense = isinstance(literal, ir.DenseElementsAttr) and not literal.is_splat
    return is_dense and node.results[0].is_storable and node.results[0].size > 0


def _packing(tensor: Tensor) -> dict[str, Any]:
    return {PACKED: ir.TypeAttr.get(tensor.type)} if tensor.element.is_nibble else {}


def _packed(value: Expr, tensor: Tensor, shape: Sequence[int]) -> Expr:
    """The bytes, in a buffer of this shape, that hold a tensor of 4-bit integers."""
    first = join_digits(position_in(shape), shape) * 2
    low, high = (at(value, tensor.shape, split_digits(first + n, tensor.shape)) for n in (0, 1))
    return byte_of(low, select(within([tensor.size - 2 - first]), high, const(0, I8)))


def _standalone(
    node: Node,
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    functions: dict[str, ir.Operation],
) -> str:
    """A module whose `@main` runs one node."""
    module = ir.Module.create()
    inputs = [tensor.type for tensor in read]
    signature = ir.FunctionType.get(inputs, [tensor.type for tensor in written])
    with ir.InsertionPoint(module.body):
        attributes = {"sym_name": "main", "function_type": ir.TypeAttr.get(signature)}
        function = create("func.func", (), (), attributes, regions=1)
    block = function.regions[0].blocks.append(*inputs)
    values = dict(zip(read, block.arguments, strict=True))

    def copy(original: Node) -> None:
        for tensor in original.inputs.values():
            if tensor not in values and tensor.node is not None:
                copy(tensor.node)
        clone = original.op.clone(ir.InsertionPoint(block)).operation
        for user in (clone, *walk(clone)):
            for position, operand in enumerate(user.operands):
                if operand in original.inputs:
                    user.operands[position] = values[original.inputs[operand]]
        values.update(zip(original.results, clone.results, strict=True))

    copy(node)
    with ir.InsertionPoint(block):
        create("func.return", [values[tensor] for tensor in written])
    callers, called = [function], {"main"}
    for caller in callers:
        for name in sorted(_symbols_in(caller) & functions.keys() - called):
            called.add(name)
            callers.append(functions[name].clone(ir.InsertionPoint(module.body)).operation)
    return " ".join(line.strip() for line in str(module).splitlines())


def _symbols_in(function: ir.Operation) -> set[str]:
    attributes = [each.attributes[name] for each in walk(function) for name in each.attributes]
    nested = [item for attr in attributes if isinstance(attr, ir.ArrayAttr) for item in attr]
    return {attr.value for attr in attributes + nested if isinstance(attr, ir.FlatSymbolRefAttr)}
