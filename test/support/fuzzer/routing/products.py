"""Matmuls whose weights an index picks, and those whose instruction applies the scales."""

import contextlib
from dataclasses import replace

from fuzzer.arithmetic import arithmetic
from fuzzer.indexing import Span, blocks, both, load, span, store, tile_ids
from fuzzer.maps import Value
from fuzzer.routing.ids import drawn, ids_of
from fuzzer.source import FLOATS, Kernel, cdiv, triton_type

_MASKED = ("mask",)


def _choices(kernel, count, experts, may_be_absent):
    draw, pattern = drawn(kernel.program, "experts"), kernel.pick("pattern", "any", "any", "one")
    return draw.choices(range(-may_be_absent, experts), k=count if pattern == "any" else 1) * (
        1 if pattern == "any" else count
    )


def _sorted(kernel, block, owners, height):
    """Pairs in padded blocks. Blocks beyond the loaded count name what would be wrong to read."""
    program, count, pairs, experts = kernel.program, len(owners), [], []
    for expert in sorted(set(owners)):
        own = [pair for pair, each in enumerate(owners) if each == expert]
        pairs += own + [count] * (-len(own) % height)
        experts += [expert] * cdiv(len(own), height)
    if spare := kernel.pick("spare blocks", 0, 1, 2):
        used = load(kernel, ids_of(program, "used", [len(pairs)]), None, None)
        with kernel.block(f"if {block} * {height} >= {used}:"):
            kernel.line("return")
    lanes = Span(f"({block} * {height} + tl.arange(0, {height}))")
    pair = load(kernel, ids_of(program, "pairs", pairs + [0] * (spare * height)), lanes, None)
    expert = load(kernel, ids_of(program, "owners", experts + [999] * spare), Span(block), None)
    return Span(pair, f"{pair} < {kernel.number('size', count)}"), expert, len(experts) + spare


def _unsorted(kernel, block, owners, height):
    count = kernel.number("size", len(owners))
    pair = kernel.let("pair", f"tl.where(tl.arange(0, {height}) == 0, {block}, {count})")
    expert = load(kernel, ids_of(kernel.program, "owners", owners), Span(block), None)
    return Span(pair, f"{pair} < {count}"), expert, len(owners)


def _grouped(kernel, block, owners, height):
    """Each expert has a run of rows, given by where all runs start or by how long they are."""
    program, owners = kernel.program, [max(each, 0) for each in owners]
    sizes = [owners.count(expert) for expert in range(max(owners) + 1)]
    each = cdiv(len(owners), height)
    expert, lanes = kernel.let("expert", f"{block} // {each}"), f"tl.arange(0, {height})"
    if kernel.chance("sizes", 2):
        every = Span("tl.arange(0, 8)", f"tl.arange(0, 8) < {expert}")
        given = ids_of(program, "sizes", sizes)
        start = kernel.let("start", f"tl.sum({load(kernel, given, every, None, 0)})")
        end = f"{start} + {load(kernel, given, Span(expert), None)}"
    else:
        given = ids_of(program, "starts", [sum(sizes[:n]) for n in range(len(sizes) + 1)])
        start, end = (load(kernel, given, Span(f"({expert} + {n})"), None) for n in (0, 1))
    if kernel.chance("early", 2):
        with kernel.block(f"if {start} + {block} % {each} * {height} >= {end}:"):
            kernel.line("return")
    pair = kernel.let("pair", f"{start} + {block} % {each} * {height} + {lanes}")
    return Span(pair, f"{pair} < {end}"), expert, len(sizes) * each


_ROUTES = {"sorted": _sorted, "unsorted": _unsorted, "grouped": _grouped}


def routed_matmul(program, value, place):
    kernel, lhs = Kernel(program, "routed"), value.matrix
    (tokens, depth), columns = lhs.shape, kernel.pick("columns", 32, 7, 16, 48, 65)
    experts, top_k = kernel.pick("experts", 3, 1, 8), kernel.pick("top k", 1, 2, 3)
    height, width = kernel.pick("height", 16, 32), kernel.pick("width", 16, 32, 64)
    route, may_be_absent = kernel.pick("route", "sorted", *_ROUTES), kernel.chance("absent", 2)
    is_packed = "float8" not in lhs.dtype and depth % 2 == 0 and kernel.chance("packed", 4)
    data = "small" if program.data == "small" else "plain"
    shape, dtype = (experts * depth // (1 + is_packed), columns), lhs.dtype
    weights = program.input("experts", shape, "uint8" if is_packed else dtype, data)
    owners = _choices(kernel, tokens * top_k, experts, may_be_absent)
    pair, expert, kernel.grid[0] = _ROUTES[route](kernel, "tl.program_id(0)", owners, height)
    kernel.grid[1] = cdiv(columns, width)
    column = span(kernel, "columns", f"tl.program_id(1) * {width}", width, columns)
    shape = len(owners), columns
    out = place(kernel, shape, kernel.pick("type", *FLOATS))

    def write(total):
        store(kernel, out, pair.down, column.across, total)

    skips = kernel.pick("skips", "return", "branch") if may_be_absent else None
    result = kernel.let("result", f"tl.zeros([{height}, {width}], tl.float32)")
    if skips == "return":
        with kernel.block(f"if {expert} == -1:"):
            write(result)
            kernel.line("return")
    with kernel.block(f"if {expert} >= 0:") if skips == "branch" else contextlib.nullcontext():
        row = pair.divided(top_k).down
        total = _product(kernel, value, weights, expert, row, column.across, (height, width))
        if kernel.chance("column scales", 2):
            scales = program.input("column_scales", (experts, columns), "float32", "scales")
            total += f" * {load(kernel, scales, Span(expert), column.across)}"
        if kernel.chance("factors", 2):
            factors = program.input("factors", (len(owners), 1), "float32")
            total += f" * {load(kernel, factors, pair.down, None)}"
        kernel.line(f"{result} = {total}")
    write(result)
    kernel.launch()
    return Value(out)


def _product(kernel, value, weights, expert, row, column, shape):
    lhs, is_packed = value.matrix, weights.dtype == "uint8"
    depth, step = (
        lhs.shape[1],
        kernel.pick("step", *(n for n in (32, 64) if n <= (value.group or 64))),
    )
    is_integer = lhs.dtype == "int8" and not value.group
    kind = "tl.int32" if is_integer else "tl.float32"
    total = kernel.let("total", f"tl.zeros({shape}, {kind})")
    with blocks(kernel, depth, step) as start:
        k = span(kernel, "k", start, step, depth, _MASKED)
        a = load(kernel, lhs, row, replace(k.across, block=0), 0.0)
        at = k.divided(1 + is_packed).shifted(f"{expert} * {depth // (1 + is_packed)}")
        b = load(kernel, weights, at.down, column, 0.0)
        if is_packed:
            b = f"((({b} >> ({k.index} % 2 * 4)[:, None]) & 15).to(tl.int32) - 8)"
        operands = f"{a}, {b}.to({triton_type(lhs.dtype)})"
        precision = ", input_precision='ieee'" * (lhs.dtype == "float32")
        if value.group:
            scale = load(kernel, value.scales, row, Span(f"({start} // {value.group})"))
            kernel.line(f"{total} += tl.dot({operands}).to(tl.float32) * {scale}")
        else:
            kernel.line(f"{total} = tl.dot({operands}, {total}{precision}, out_dtype={kind})")
    if not is_integer:
        is_small = lhs.buffer.small and weights.buffer.small
        kernel.sums.append(is_small and not value.group)
    if value.scales and not value.group:
        return f"{total}.to(tl.float32) * {value.load_beside(kernel, value.scales, row, None)}"
    return f"{total}.to(tl.float32)"


_CODES = {"e2m1": "uint8", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def scaled_matmul(program, matrix, place):
    """A kernel packs the matrix's signs into codes, and `tl.dot_scaled` multiplies those."""
    kernel, (rows, length) = Kernel(program, "scaled"), matrix.shape
    columns, step = kernel.pick("columns", 32, 7, 130), kernel.pick("step", 64, 32, 128)
    kinds = [kernel.pick(side, "e2m1", *_CODES) for side in ("left", "right")]
    each, depth = [1 + (kind == "e2m1") for kind in kinds], 32 * cdiv(length, 32)
    lhs = _codes(program, matrix, (rows, depth // each[0]), _CODES[kinds[0]])
    rhs = program.input("codes", (depth // each[1], columns), _CODES[kinds[1]], "small")
    height, width = kernel.pick("height", 16, 32, 128), kernel.pick("width", 16, 32, 128)
    down, across = tile_ids(kernel, cdiv(rows, height), cdiv(columns, width))
    row = span(kernel, "rows", f"{down} * {height}", height, rows)
    column = span(kernel, "columns", f"{across} * {width}", width, columns)
    total = kernel.let("total", f"tl.zeros([{height}, {width}], tl.float32)")
    with blocks(kernel, depth, step) as start:

        def along(run):
            k = kernel.let("k", f"{start} // {run} + tl.arange(0, {step // run})")
            return Span(k, f"{k} < {depth // run}" * bool(depth % step))

        a = load(kernel, lhs, row.down, along(each[0]).across, 0.0)
        b = load(kernel, rhs, along(each[1]).down, column.across, 0.0)
        s, t = (
            _powers(kernel, at, along(32), (n, depth // 32))
            for at, n in ((row, rows), (column, columns))
        )
        kernel.line(
            f"{total} = tl.dot_scaled({a}, {s}, {kinds[0]!r}, {b}, {t}, {kinds[1]!r}, {total})"
        )
    kernel.sums.append(True)  # Every term is a small multiple of one power of two.
    total = arithmetic(kernel, total, (rows, columns), row.down, column.across, least=0)
    out = place(kernel, (rows, columns), kernel.pick("type", *FLOATS))
    store(kernel, out, row.down, column.across, total)
    kernel.launch()
    return Value(out)


def _codes(program, matrix, shape, dtype):
    kernel, codes = Kernel(program, "pack"), program.allocate("packed", shape, dtype)
    kernel.grid[0], row = shape[0], Span("tl.program_id(0)")
    at = span(kernel, "columns", "0", 1 << (shape[1] - 1).bit_length(), shape[1], _MASKED)
    signs = []
    for source in [f"(2 * {at.index} + {n})" for n in (0, 1)] if dtype == "uint8" else [at.index]:
        x = load(
            kernel, matrix, row, Span(source, both(at.mask, f"{source} < {matrix.shape[1]}")), 0.0
        )
        signs.append(f"tl.where({x}.to(tl.float32) > 0, 3, 10)")
    store(kernel, codes, row, at, " | 16 * ".join(signs) + " + 0.0" * (dtype != "uint8"))
    kernel.launch()
    return codes


def _powers(kernel, outer, group, shape):
    """E8M0 scales near 1. They may be stored in tiles of 4 by 2, as a swizzle has them."""
    program, (i, j) = kernel.program, (outer.down, group.across)
    if kernel.chance("swizzled", 2):
        across, row = cdiv(shape[1], 2), f"({i.safe or i.index})"
        place = f"(({row} // 4 * {across} + {j.index} // 2) * 8 + {row} % 4 * 2 + {j.index} % 2)"
        i, j = None, Span(place, both("" if i.safe else i.mask, j.mask))
        shape = 1, cdiv(shape[0], 4) * across * 8
    scales = program.input("powers", shape, "uint8")
    program.inputs.append(f"{scales.name}.remainder_(3).add_(126)")
    return load(kernel, scales, i, j, 127)
