"""Elementwise kernels, which also dequantize."""

from dataclasses import dataclass

from fuzzer.arithmetic import arithmetic
from fuzzer.indexing import Span, both, every_element, load, store
from fuzzer.source import FLOATS, Kernel, Matrix, triton_type


@dataclass(frozen=True)
class Value:
    """What one stage hands to the next: floats, or codes or their products with their scales."""

    matrix: Matrix
    scales: Matrix | None = None
    group: int = 0
    """How many columns share a scale. 0 stands for all of them."""
    zero_points: Matrix | None = None

    def load_beside(self, kernel, matrix, row, column):
        """The scales or zero points that belong to a block of the codes."""
        row = row if matrix.shape[0] == self.matrix.shape[0] else None
        if self.group:
            return load(
                kernel, matrix, Span(row.index, row.mask, row.safe), column.divided(self.group)
            )
        return load(kernel, matrix, row, None)


def elementwise(program, value, place, earlier=(), label="map", partner=None, in_place=False):
    """Dequantize `value` if it has scales, times `partner` if there is one, then random ops."""
    kernel, matrix = Kernel(program, label), value.matrix
    edges = ("mask",) if in_place else ("mask", "mask", "wrap", "clamp")
    with every_element(kernel, matrix.shape, edges) as (row, column):
        source = (row, column) if in_place else _moved(kernel, matrix.shape, row, column)
        x = dequantized(kernel, load(kernel, matrix, *source), value, row, column)
        if partner:
            y = dequantized(kernel, load(kernel, partner.matrix, row, column), partner, row, column)
            x = kernel.let("x", f"{x}.to(tl.float32) * {y}.to(tl.float32)")
        if kernel.quirk("swap-pairs", True):
            kernel.line(f"even, odd = tl.split(tl.reshape({x}, [{x}.numel // 2, 2]))")
            x = kernel.let("x", f"tl.reshape(tl.join(odd, even), {x}.shape)")
        x = arithmetic(kernel, x, matrix.shape, row, column, earlier, int(not value.scales))
        out = matrix if in_place else _output(kernel, place, matrix.shape, row, column, x)
        if in_place:
            store(kernel, out, row, column, x)
    kernel.launch()
    return Value(out)


def _moved(kernel, shape, row, column):
    """Where an element is read from, if not from its own position."""
    move = kernel.quirk("move", "reversed", "rolled", "repeated", "next", "previous", "partner")
    if not move:
        return row, column
    axis = kernel.pick("move-axis", 1, 1, 0)
    at, size = (row, column)[axis], shape[axis]
    index = {
        "reversed": f"({size - 1} - {at.index})",
        "rolled": f"(({at.index} + 3) % {size})",
        "repeated": f"({at.index} // 2)",
        "next": f"({at.index} + 1)",
        "previous": f"({at.index} - 1)",
        "partner": f"({at.index} ^ 1)",
    }[move]
    moved = Span(index, both(at.mask, f"{index} >= 0", f"{index} < {size}"))
    return (row, moved) if axis else (moved, column)


def _output(kernel, place, shape, row, column, x):
    dtype, program = kernel.pick("type", *FLOATS), kernel.program
    quirk = kernel.quirk("store", "second-output", "twice", "even-rows", "positive", "branch")
    if quirk in ("even-rows", "positive") and not any(each.reordered for each in kernel.reads):
        out = program.allocate(kernel.label, shape, dtype, fill="zeros")
        chosen = f"{row.index} % 2 == 0" if quirk == "even-rows" else f"{x} > 0"
        store(kernel, out, Span(row.index, both(row.mask, chosen)), column, x)
        return out
    out = place(kernel, shape, dtype)
    if quirk == "second-output":
        program.results.append(program.allocate(f"{kernel.label}_second", shape, "float32"))
        store(kernel, program.results[-1], row, column, f"-{x}")
    if quirk == "branch":
        for head, stored in (("if tl.program_id(0) % 2 == 0:", x), ("else:", f"tl.abs({x})")):
            with kernel.block(head):
                store(kernel, out, row, column, stored)
        return out
    store(kernel, out, row, column, x)
    if quirk == "twice":
        store(
            kernel, out, row, Span(column.index, both(column.mask, f"{column.index} < 5")), f"-{x}"
        )
    return out


def dequantized(kernel, x, value, row, column):
    if not value.scales:
        return x
    if value.zero_points:
        zero = value.load_beside(kernel, value.zero_points, row, column)
        x = kernel.let("x", f"{x}.to(tl.int32) - {zero}")
    compute = triton_type(kernel.pick("widen", "float32", "float32", "bfloat16"))
    scale = value.load_beside(kernel, value.scales, row, column)
    x = kernel.let("x", f"{x}.to({compute}) * {scale}.to({compute})")
    return kernel.let("x", f"{x} * 0.015625") if value.matrix.dtype == "int32" else x
