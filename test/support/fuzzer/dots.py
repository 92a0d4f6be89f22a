"""Matrix multiplications, in the styles of public kernels."""

from dataclasses import replace

from fuzzer.arithmetic import arithmetic
from fuzzer.indexing import (
    FORWARD_LOOPS,
    Span,
    address,
    blocks,
    both,
    load,
    span,
    store,
    tile_ids,
)
from fuzzer.maps import Value, dequantized, elementwise
from fuzzer.rows import quantize
from fuzzer.source import FLOATS, Kernel, cdiv, triton_type

_TAILS = ("dropped", "wrapped", "ones")
"""Ways to get the ragged end of K wrong. The result is defined, so it has to be kept."""


def matmul(program, value, columns, place, label="dot"):
    """`value` times new weights. The product keeps its scales unless the kernel applies them."""
    kernel, lhs = Kernel(program, label), value.matrix
    rows, depth = lhs.shape
    batches = kernel.pick("batches", *[1] * 6, *(count for count in (2, 3) if rows % count == 0))
    weights, packed = _weights(kernel, lhs.dtype, (batches * depth, columns), batches == 1)
    height, width = kernel.pick("height", 16, 32, 64), kernel.pick("width", 16, 32, 64)
    step = kernel.pick("step", *(step for step in (32, 64) if step <= (value.group or 64)))
    is_integer = lhs.dtype == "int8" and not value.group
    splits = kernel.pick("splits", *[1] * 8, 2, 3) if batches == 1 and not value.group else 1
    kernel.grid[2] = batches * splits

    down, across = tile_ids(kernel, cdiv(rows // batches, height), cdiv(columns, width))
    row = span(kernel, "rows", f"{down} * {height}", height, rows // batches)
    column = span(kernel, "columns", f"{across} * {width}", width, columns)
    first = "0"
    if batches > 1:
        row, first = (
            row.shifted(f"tl.program_id(2) * {rows // batches}"),
            f"tl.program_id(2) * {depth}",
        )
    accumulator = "int32" if is_integer else "float32"
    total = kernel.let("total", f"tl.zeros([{height}, {width}], tl.{accumulator})")
    for start, a, b in _operands(kernel, lhs, weights, packed, row, column, step, first, splits):
        b = kernel.let("b", f"{b}.to({triton_type(lhs.dtype)})")
        precision = ", input_precision='ieee'" * (lhs.dtype == "float32")
        if value.group:
            scale = load(kernel, value.scales, row.down, Span(f"({start} // {value.group})"))
            kernel.line(f"{total} += tl.dot({a}, {b}).to(tl.float32) * {scale}")
        elif kernel.chance("add-after", 2):
            kernel.line(f"{total} += tl.dot({a}, {b}{precision})")
        else:
            kernel.line(
                f"{total} = tl.dot({a}, {b}, {total}{precision}, out_dtype=tl.{accumulator})"
            )
    if not is_integer:
        two_terms = weights.buffer.paired and not kernel.quirk("tail", *_TAILS)
        is_exact = two_terms or (lhs.buffer.small and weights.buffer.small)
        kernel.sums.append(is_exact and not value.group)

    row, column = row.down, column.across
    shape, pending = (rows, columns), Value(lhs) if value.group else value
    if splits > 1:
        out = program.allocate(label, shape, accumulator, fill="zeros")
        mask = both(row.mask, column.mask) or None
        pointers = address(kernel, out, row, column, writes=True)
        kernel.line(f"tl.atomic_add({pointers}, {total}, mask={mask}, sem='relaxed')")
    elif kernel.chance("epilogue", 2):
        product = replace(pending, matrix=replace(lhs, dtype=accumulator))
        total = dequantized(kernel, total, product, row, column)
        total = arithmetic(kernel, total, shape, row, column, least=0)
        out, pending = place(kernel, shape, kernel.pick("type", *FLOATS)), Value(lhs)
        store(kernel, out, row, column, total)
    else:
        out = place(kernel, shape, accumulator if pending.scales else kernel.pick("type", *FLOATS))
        store(kernel, out, row, column, total)
    kernel.launch()
    return replace(pending, matrix=out)


def _weights(kernel, dtype, shape, may_pack):
    """The right operand, and whether it holds two codes in each byte."""
    program, label = kernel.program, f"{kernel.label}_weights"
    kinds = ["same"] * 4 + ["produced"] + ["packed"] * (may_pack and "float8" not in dtype)
    kind = kernel.pick("weights", *kinds)
    if kind == "packed":
        return program.input(label, (cdiv(shape[0], 2), shape[1]), "uint8"), True
    data = "small" if program.data == "small" else "plain"
    if kind == "same":
        data = data if dtype == "int8" else kernel.pick("data", data, "paired", "paired")
        return program.input(label, shape, dtype, data), False

    def place(_, shape, dtype):
        return program.allocate(f"{label}_made", shape, dtype)

    if dtype in FLOATS:
        scales = program.input(
            f"{label}_scale", (shape[1], cdiv(shape[0], 32)), "float32", "scales"
        )
        source = Value(program.input(label, shape[::-1], "int8"), scales, group=32)
        made = elementwise(program, source, place, label=f"{label}_map")
    else:
        source = Value(program.input(label, shape[::-1], "bfloat16", data))
        made = quantize(program, source, place, f"{label}_quantize", dtype)
    return program.transposed(made.matrix), False


def _operands(kernel, lhs, weights, packed, row, column, step, first, splits):
    """Yields, inside the K loop, its position and the two blocks to multiply."""
    depth = lhs.shape[1]
    if splits == 1 and not packed and kernel.chance("carried", 2):
        yield from _carried_operands(kernel, lhs, weights, row, column, step, first)
        return
    tail = kernel.quirk("tail", *_TAILS)
    steps = max(depth // (step * splits), 1) if tail == "dropped" else cdiv(depth, step * splits)
    padding = float(tail == "ones")
    with blocks(kernel, steps * step * splits, step * splits) as start:
        if splits > 1:
            start = f"({start} + tl.program_id(2) * {step})"
        k = span(kernel, "k", start, step, depth, ("mask",))
        if splits > 1:
            k = replace(k, mask=f"{k.index} < {depth}")
        if tail == "wrapped":
            k = Span(f"({k.index} % {depth})")
        a = load(kernel, lhs, row.down, k.across, padding)
        k = k if first == "0" else k.shifted(first)
        if packed:
            b = load(kernel, weights, k.divided(2).down, column.across, padding)
            b = f"((({b} >> ({k.index} % 2 * 4)[:, None]) & 15).to(tl.int32) - 8)"
        elif kernel.chance("transposed", 4):
            flipped = replace(weights, shape=weights.shape[::-1], strides=weights.strides[::-1])
            b = f"tl.trans({load(kernel, flipped, column.down, k.across, padding)})"
        else:
            b = load(kernel, weights, k.down, column.across, padding)
        yield start, a, b


def _carried_operands(kernel, lhs, weights, row, column, step, first):
    """Pointers, and perhaps the mask as well, are advanced from one iteration to the next."""
    depth, lanes = lhs.shape[1], Span(f"tl.arange(0, {step})")
    left = kernel.let("left", address(kernel, lhs, row.down, lanes.across))
    right = kernel.let("right", address(kernel, weights, lanes.shifted(first).down, column.across))
    limit = kernel.number("size", depth)
    guard = kernel.pick("guard", "remaining", "index", "mask", *["even"] * 3 * (depth % step == 0))
    k = kernel.let("k", lanes.index)
    inside = kernel.let("inside", f"{k} < {limit}")
    with blocks(kernel, depth, step, FORWARD_LOOPS) as start:
        masks = {"remaining": f"{lanes.index} < {limit} - {start}", "index": f"{k} < {limit}"}
        along = Span(k, masks.get(guard, inside if guard == "mask" else ""))
        loaded = []
        for pointers, spans in (
            (left, (row.down, along.across)),
            (right, (along.down, column.across)),
        ):
            mask = both(*(position.mask for position in spans if not position.safe))
            options = f", mask={mask}, other=0.0" * bool(mask)
            loaded.append(kernel.let("value", f"tl.load({pointers}{options})"))
        yield start, *loaded
        kernel.line(f"{left} += {step} * {kernel.number('stride', lhs.strides[1])}")
        kernel.line(f"{right} += {step} * {kernel.number('stride', weights.strides[0])}")
        kernel.line(f"{k} += {step}")
        kernel.line(f"{inside} = {k} < {limit}")
