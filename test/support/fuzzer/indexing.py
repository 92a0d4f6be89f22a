"""The ways in which authors map programs, loops and lanes to the elements of a matrix."""

import contextlib
from dataclasses import dataclass

import triton

from fuzzer.source import cdiv, triton_type

HAS_BLOCK_POINTERS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


@dataclass(frozen=True)
class Span:
    """A block of positions along one axis, as source text. An empty mask is always true."""

    index: str
    mask: str = ""
    safe: str = ""
    """An index that needs no mask to be loaded from, where the author made one."""
    start: str = ""
    block: int = 0

    def at(self, subscript):
        texts = (text and f"({text}){subscript}" for text in (self.index, self.mask, self.safe))
        return Span(*texts, self.start, self.block)

    @property
    def down(self):
        return self.at("[:, None]")

    @property
    def across(self):
        return self.at("[None, :]")

    def divided(self, group):
        return Span(
            f"({self.index} // {group})", self.mask, self.safe and f"({self.safe} // {group})"
        )

    def shifted(self, offset):
        return Span(
            f"({self.index} + {offset})", self.mask, self.safe and f"({self.safe} + {offset})"
        )


def both(*masks):
    return " & ".join(f"({mask})" for mask in dict.fromkeys(masks) if mask)


def tile_ids(kernel, rows, columns):
    """Set the grid to cover `rows` by `columns` tiles, and return the names of a tile's ids."""
    count = rows * columns
    order = kernel.pick(
        "order", "grid", "grid", "swapped", "linear", "linear", "grouped", "grouped", "swizzle2d"
    )
    if order in ("grid", "swapped"):
        axis = int(order == "swapped")
        kernel.grid[axis], kernel.grid[1 - axis] = rows, columns
        return _program_id(kernel, axis), _program_id(kernel, 1 - axis)
    spread = kernel.pick("spread", "exact", "exact", "return", "if", "persistent", "reversed")
    kernel.grid[0] = {"return": count + 3, "if": count + 1, "persistent": 3}.get(spread, count)
    tile, limit = _program_id(kernel, 0), kernel.number("tiles", count)
    if spread == "return":
        with kernel.block(f"if {tile} >= {limit}:"):
            kernel.line("return")
    elif spread == "if":
        kernel.open(f"if {tile} < {limit}:")
    elif spread == "persistent":
        kernel.open(f"for tile in range({tile}, {limit}, tl.num_programs(0)):")
        tile = "tile"
    elif spread == "reversed":
        tile = kernel.let("tile", f"{limit} - 1 - {tile}")
    down, across = kernel.number("down", rows), kernel.number("across", columns)
    if order == "linear":
        return kernel.let("pid", f"{tile} // {across}"), kernel.let("pid", f"{tile} % {across}")
    group = kernel.pick("band", 2, 3, 8)
    if order == "swizzle2d":
        ids = f"{tile} // {across}, {tile} % {across}"
        kernel.line(f"pid_m, pid_n = tl.swizzle2d({ids}, {down}, {across}, {group})")
        return "pid_m", "pid_n"
    first = kernel.let("first", f"{tile} // ({group} * {across}) * {group}")
    height = kernel.let("height", f"tl.minimum({down} - {first}, {group})")
    inside = kernel.let("inside", f"{tile} % ({group} * {across})")
    row = f"{first} + {tile if kernel.chance('rotated', 2) else inside} % {height}"
    return kernel.let("pid", row), kernel.let("pid", f"{inside} // {height}")


def _program_id(kernel, axis):
    wide = ".to(tl.int64)" if kernel.chance("wide", 4) else ""
    return kernel.let("pid", f"tl.program_id({axis}){wide}")


def span(kernel, name, start, block, size, edges=("mask", "mask", "wrap", "clamp")):
    """`block` lanes from `start`, kept inside `size` in one of the ways of `edges`."""
    lanes = f"tl.arange(0, {block})"
    index = kernel.let(name, f"{start} + {lanes}")
    if size % block == 0 and kernel.chance(f"{name}.even", 2):
        if kernel.chance(f"{name}.hint", 3):
            index = kernel.let(
                name, f"tl.max_contiguous(tl.multiple_of({index}, {block}), {block})"
            )
        return Span(index, start=start, block=block)
    limit = kernel.number("size", size)
    mask = {
        "less": f"{index} < {limit}",
        "remaining": f"{lanes} < {limit} - {start}",
        "at-most": f"{limit} - 1 >= {index}",
        "negated": f"~({index} >= {limit})",
    }[kernel.pick(f"{name}.mask", "less", "less", "less", "remaining", "at-most", "negated")]
    safe = {
        "mask": "",
        "wrap": f"({index} % {limit})",
        "clamp": f"tl.minimum({index}, {limit} - 1)",
        "redirect": f"tl.where({mask}, {index}, 0)",
    }[kernel.pick(f"{name}.edge", *edges, *["redirect"] * ("clamp" in edges))]
    return Span(index, mask, safe, start, block)


FORWARD_LOOPS = ("offsets", "offsets", "counted", "counted", "countdown", "unrolled")
LOOPS = (*FORWARD_LOOPS, "reversed", "negative")


@contextlib.contextmanager
def blocks(kernel, size, block, styles=LOOPS):
    """A loop over `size` in steps of `block`. Yields the start of each step."""
    count, i = cdiv(size, block), kernel.program.fresh("i")
    if count == 1 and kernel.chance("straight", 2):
        yield "0"
        return
    limit = kernel.number("size", size)
    last = f"(tl.cdiv({limit}, {block}) - 1)"
    unrolled = "tl.static_range" if count <= 4 else "tl.range"
    loop, start = {
        "offsets": (f"range(0, {limit}, {block})", i),
        "counted": (f"range(tl.cdiv({limit}, {block}))", f"{i} * {block}"),
        "countdown": (f"range({limit}, 0, -{block})", f"{limit} - {i}"),
        "unrolled": (f"{unrolled}(0, {size}, {block})", i),
        "reversed": (f"range({last} + 1)", f"({last} - {i}) * {block}"),
        "negative": (f"range({last} * {block}, -1, -{block})", i),
    }[kernel.pick("loop", *styles)]
    with kernel.block(f"for {i} in {loop}:"):
        yield f"({start})"


def address(kernel, matrix, row, column, writes=False):
    """Pointers to the elements at two spans. `None` stands for an axis that is broadcast."""
    terms = [kernel.pointer(matrix, writes)]
    for position, stride in zip((row, column), matrix.strides, strict=True):
        if position:
            index = position.index if writes else position.safe or position.index
            terms.append(index if stride == 1 else f"{index} * {kernel.number('stride', stride)}")
    if len(terms) == 3 and kernel.chance("one-offset", 2):
        return f"{terms[0]} + ({terms[1]} + {terms[2]})"
    return " + ".join(terms)


def load(kernel, matrix, row, column, other=None):
    """Load a block. Without `other`, lanes past the edge hold whatever this author left there."""
    spans = [position for position in (row, column) if position]
    mask = both(*(position.mask for position in spans if not position.safe))
    if other is None and mask:
        other = kernel.pick("other", None, 0.0, 1.0)
    if other in (None, 0.0) and len(spans) == 2 and row.block and column.block:
        block = _block_access(kernel, matrix, row, column, writes=False)
        if block:
            return kernel.let("value", block)
    if other == 0.0 and kernel.chance("implicit-zero", 3):
        other = None
    options = f", mask={mask}" * bool(mask) + f", other={other}" * bool(mask and other is not None)
    return kernel.let("value", f"tl.load({address(kernel, matrix, row, column)}{options})")


def store(kernel, matrix, row, column, value):
    value = f"({value}).to({triton_type(matrix.dtype)})"
    spans = [position for position in (row, column) if position]
    if len(spans) == 2 and row.block and column.block:
        block = _block_access(kernel, matrix, row, column, writes=True)
        if block:
            kernel.line(block.format(value))
            return
    mask = both(*(position.mask for position in spans))
    pointers = address(kernel, matrix, row, column, writes=True)
    kernel.line(f"tl.store({pointers}, {value}{f', mask={mask}' * bool(mask)})")


def _block_access(kernel, matrix, row, column, writes):
    """A load or a store through a block pointer or a descriptor, if this author uses them."""
    style = kernel.pick("access", *["pointers"] * 6, "block", "descriptor", "host-descriptor")
    if style == "block" and not HAS_BLOCK_POINTERS:
        style = "pointers"
    shape = [row.block, column.block]
    starts = ", ".join(f"tl.cast({position.start}, tl.int32)" for position in (row, column))
    if style == "block":
        pointer = (
            f"tl.make_block_ptr({kernel.pointer(matrix, writes)}, {matrix.shape}, "
            f"{matrix.strides}, ({starts}), {tuple(shape)}, (1, 0))"
        )
        if writes:
            return f"tl.store({pointer}, {{}}, boundary_check=(0, 1))"
        return f"tl.load({pointer}, boundary_check=(0, 1), padding_option='zero')"
    if style == "pointers" or not matrix.suits_descriptor or column.block < 16:
        return None
    layout = f"{kernel.pointer(matrix, writes)}, {[*matrix.shape]}, {[*matrix.strides]}, {shape}"
    descriptor = f"tl.make_tensor_descriptor({layout})"
    if style == "host-descriptor":
        descriptor = kernel.parameter(kernel.program.fresh("tma"), f"TensorDescriptor({layout})")
    return f"{descriptor}.store([{starts}], {{}})" if writes else f"{descriptor}.load([{starts}])"


def some_rows(kernel, tile, rows, block, edges=("mask", "mask", "wrap", "clamp")):
    """The rows of a program: one, as a scalar, if `block` is 0."""
    return span(kernel, "rows", f"{tile} * {block}", block, rows, edges) if block else Span(tile)


@contextlib.contextmanager
def every_element(kernel, shape, edges=("mask", "mask", "wrap", "clamp")):
    """Visit each element of a matrix once. Yields a row span and a column span that broadcast."""
    rows, columns = shape
    style = kernel.pick("walk", "tiles", "tiles", "flat", "flat", "row", "rows")
    width = kernel.pick("width", 32, 16, 64, 256)
    if style == "flat":
        tile, _ = tile_ids(kernel, cdiv(rows * columns, width), 1)
        flat = span(kernel, "flat", f"{tile} * {width}", width, rows * columns, edges)
        yield split_flat(kernel, flat, columns)
        return
    height = 0 if style == "row" else kernel.pick("height", 4, 1, 16)
    looped = style != "tiles" and not kernel.chance("unlooped", 3)
    down, across = tile_ids(kernel, cdiv(rows, height or 1), 1 if looped else cdiv(columns, width))
    row = some_rows(kernel, down, rows, height, edges)
    step = (
        blocks(kernel, columns, width) if looped else contextlib.nullcontext(f"{across} * {width}")
    )
    with step as start:
        column = span(kernel, "columns", start, width, columns, edges)
        yield (row.down, column.across) if height else (row, column)


def split_flat(kernel, flat, columns):
    size = kernel.number("size", columns)
    remainder = kernel.pick("remainder", "({0} % {1})", "({0} - {0} // {1} * {1})")
    return tuple(
        Span(form.format(flat.index, size), flat.mask, flat.safe and form.format(flat.safe, size))
        for form in ("({0} // {1})", remainder)
    )
