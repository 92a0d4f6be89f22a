"""Gathers, tables and scatters, in Triton and in torch."""

from fuzzer.arithmetic import arithmetic
from fuzzer.indexing import Span, address, both, every_element, load, store
from fuzzer.mixed.statements import run
from fuzzer.routing.ids import drawn, ids_of, loaded
from fuzzer.source import FLOATS, Kernel

_MASKED = ("mask",)


def _with_strays(values, size, draw):
    return [draw.choice([-1, size]) if draw.random() < 0.3 else each for each in values]


def gather(program, matrix, place):
    kernel, draw = Kernel(program, "gather"), drawn(program, "gather")
    axis, may_stray = kernel.pick("axis", 0, 0, 0, 1), kernel.chance("strays", 2)
    size, count = matrix.shape[axis], kernel.pick("count", 4, 1, 3, 16, 33, 64)
    values = [draw.randrange(size) for _ in range(count)]
    ids = ids_of(program, "ids", _with_strays(values, size, draw) if may_stray else values)
    shape = (matrix.shape[0], count) if axis else (count, matrix.shape[1])
    with every_element(kernel, shape, _MASKED) as (row, column):
        source = [row, column]
        source[axis] = loaded(kernel, ids, source[axis], size, may_stray)
        x = load(kernel, matrix, *source, kernel.pick("beyond", 0.0, 1.0))
        x = arithmetic(kernel, x, shape, row, column, least=0)
        out = place(kernel, shape, kernel.pick("type", *FLOATS))
        store(kernel, out, row, column, x)
    kernel.launch()
    return out


def look_up(program, matrix, place):
    """Multiply by a table's entry for each code."""
    kernel = Kernel(program, "table")
    entries = kernel.pick("entries", 16, 4, 256)
    table = program.input("table", (1, entries), kernel.pick("entry", *FLOATS))
    codes = program.input("codes", matrix.shape, "uint8")
    with every_element(kernel, matrix.shape, _MASKED) as (row, column):
        code = load(kernel, codes, row, column, 0)
        fields = [f"({code} & {entries - 1})", f"({code} >> {9 - entries.bit_length()})"]
        entry = load(kernel, table, None, Span(kernel.pick("field", *fields) + ".to(tl.int32)"))
        out = place(kernel, matrix.shape, kernel.pick("type", *FLOATS))
        x = load(kernel, matrix, row, column)
        store(kernel, out, row, column, f"{x}.to(tl.float32) * {entry}.to(tl.float32)")
    kernel.launch()
    return out


def _destination(program, shape, dtype):
    if program.choices.chance("into an argument", 2):
        return program.input("cache", shape, dtype)
    return program.allocate("cache", shape, dtype, "zeros")


def scatter(program, matrix):
    """Rows that collide hold the same values, or else are added atomically."""
    (rows, columns), pick = matrix.shape, program.choices.pick
    how = pick("scatter", "distinct", "distinct", "same values", "added")
    how = "distinct" if how == "added" and matrix.buffer.reordered else how
    size = rows if how == "same values" else rows + pick("spare rows", 0, 1, 9)
    dtype = pick("sum", "int32", "float32") if how == "added" else pick("cached", *FLOATS)
    if dtype == "float32" and how == "added":
        out = program.allocate("cache", (size, columns), dtype, "zeros")
    else:
        out = _destination(program, (size, columns), dtype)
    for label in ["scatter", "again"][: pick("scatters", 1, 1, 2)]:
        kernel, draw = Kernel(program, label), drawn(program, label)
        values = draw.sample(range(size), rows)
        if how != "distinct":
            values = draw.choices(values[: max(1, rows // 2)], k=rows)
            program.hazards.append("colliding")
        may_stray = kernel.chance("strays", 2)
        ids = ids_of(program, label, _with_strays(values, size, draw) if may_stray else values)
        with every_element(kernel, matrix.shape, _MASKED) as (row, column):
            slot = loaded(kernel, ids, row, size, may_stray)
            x = load(kernel, matrix, slot if how == "same values" else row, column)
            if how == "added":  # Small integers, whose sum has one value.
                x = f"tl.where({x}.to(tl.float32) > 0, 3, -1).to(tl.{dtype})"
                mask = both(slot.mask, column.mask) or None
                at = address(kernel, out, slot, column, writes=True)
                kernel.line(f"tl.atomic_add({at}, {x}, mask={mask}, sem='relaxed')")
                kernel.sums += [True] * (dtype == "float32")
            else:
                store(kernel, out, slot, column, f"{x}.to(tl.float32) * {1 + len(label)}")
        kernel.launch()
    return run(program, "{x}.float()", x=out) if dtype == "int32" else out


_GATHERS = (
    *("F.embedding({i}[:, 0], {x})", "{x}.index_select(0, {i}[:, 0])", "{x}[{i}[:, 0]]"),
    *("{x}.t()[:, {i}[:, 0]].t()", "{x}.gather(0, {i}.long().expand(-1, {x}.shape[1]))"),
)
_SCATTERS = (
    "{out}.index_copy_(0, {i}[:, 0], {x})",
    "{out}.index_put_(({i}[:, 0],), {x})",
    "{out}.scatter_(0, {i}.expand_as({x}), {x})",
    "{out}.index_copy(0, {i}[:, 0], {x})",
)


def torch_gather(program, matrix):
    pick, draw, rows = program.choices.pick, drawn(program, "index"), matrix.shape[0]
    form = pick("form", *_GATHERS)
    low = -rows if form.startswith(("{x}[", "{x}.t()")) else 0
    ids = ids_of(program, "ids", draw.choices(range(low, rows), k=pick("count", 4, 1, 17, 64)))
    return run(program, form, indices=ids, x=matrix, i=ids)


def torch_scatter(program, matrix):
    pick, draw, (rows, columns) = program.choices.pick, drawn(program, "index"), matrix.shape
    size, form = rows + pick("spare rows", 0, 1, 9), pick("form", *_SCATTERS)
    ids = ids_of(program, "ids", draw.sample(range(size), rows), ["int64"])
    out = _destination(program, (size, columns), matrix.dtype)
    writes = out if "_(" in form else None
    return run(program, form, writes=writes, indices=ids, x=matrix, i=ids, out=out)
