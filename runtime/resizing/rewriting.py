"""Writes another batch size into a host function: its types, grids and scalars."""

from __future__ import annotations

import math

from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.builder import constant, constant_value, get_attribute
from opt_fuse.dialects_ext.host import HostFunction, Launch, kernels_of, layout_of
from opt_fuse.dialects_ext.host_ops import contiguous_strides, memref_type, same_layout
from opt_fuse.dialects_ext.numerics.formats import format_of
from opt_fuse.dialects_ext.variables import VARIABLE, variable_of
from opt_fuse.passes.raising.every_size import SIZE_BY_SIZE
from opt_fuse.runtime.resizing.outline import STEP, Layout, Outline


def take_numbers(host: HostFunction, outline: Outline) -> None:
    """Give the arguments, the variables and each op that has a step's name those of an outline."""
    kernels = kernels_of(host.module)
    for number, value in enumerate(host.arguments):
        if layout := outline.layouts.get(f"a{number}"):
            set_layout(value, layout)
    for op in host.ops:
        if VARIABLE in op.attributes:
            if (given := outline.variables.get(get_attribute(op, VARIABLE))) is not None:
                op.attributes["value"] = ir.IntegerAttr.get(op.result.type, given)
        elif (name := get_attribute(op, STEP)) in outline.layouts:
            set_layout(op.result, outline.layouts[name])
        elif name and op.name == "fuse.launch":
            grid = [outline.numbers[f"{name} grid {axis}"] for axis in range(3)]
            op.attributes["grid"] = ir.DenseI32ArrayAttr.get(grid)
            for position, value in enumerate(op.operands):
                given = outline.numbers.get(f"{name} operand {position}")
                if given is not None and variable_of(value) is None:
                    set_integer(op, position, given)
            _set_hints(kernels[Launch(op).kernel_name], outline.hints.get(name))
    types = ([value.type for value in values] for values in (host.arguments, host.results))
    host.op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))


def _set_hints(kernel: ir.Operation, hints: str | None) -> None:
    if hints is not None:
        kernel.attributes["arg_attrs"] = ir.Attribute.parse(hints)
    elif "arg_attrs" in kernel.attributes:
        del kernel.attributes["arg_attrs"]


def set_layout(value: ir.Value, layout: Layout) -> None:
    if layout_of(value.type) == layout:
        return
    value.set_type(memref_type(format_of(value.type), *layout))
    if isinstance(value, ir.OpResult) and "static_sizes" in (attributes := value.owner.attributes):
        shape, strides, _ = layout_of(value.type)
        attributes["static_sizes"] = ir.DenseI64ArrayAttr.get(shape)
        attributes["static_strides"] = ir.DenseI64ArrayAttr.get(strides)


def set_integer(op: ir.Operation, position: int, number: int) -> None:
    """Other ops may share the operand's constant, so this makes a new one."""
    old = op.operands[position]
    if constant_value(old) != number:
        with ir.InsertionPoint(op), old.owner.location:
            op.operands[position] = constant(number, old.type)
        if not any(True for _ in old.uses):
            erase(old.owner.operation)


def with_rows(layout: Layout, old: int, new: int) -> Layout:
    """A layout of `old` rows with `new` of them. Raises a `Refusal` if no axis counts them."""
    shape, strides = list(layout.shape), layout.strides
    is_contiguous = same_layout(shape, strides, contiguous_strides(shape))
    axis = next((n for n, size in enumerate(shape) if size > 1), None)
    if axis is not None and shape[axis] % old and is_contiguous:
        axis, shape = 0, [math.prod(shape[:-1]), shape[-1]]
    if axis is None or shape[axis] % old:
        raise SIZE_BY_SIZE(f"no axis of a tensor of shape {list(layout.shape)} counts {old} rows")
    shape[axis] = shape[axis] // old * new
    strides = contiguous_strides(shape) if is_contiguous else strides
    return Layout(tuple(shape), strides, layout.offset)
