"""Several products of one input, of any widths, as q, k and v are."""

from fuzzer.chains import Chain
from fuzzer.dots import matmul
from fuzzer.indexing import Span, both, every_element, load, store
from fuzzer.maps import Value, dequantized, elementwise
from fuzzer.rows import normalize, quantize
from fuzzer.source import FLOATS, Kernel, Program

_WIDTHS = (32, 64, 16, 48, 64, 96, 96, 128, 1, 7, 33, 100)


def generate(choices):
    return _Projections(Program(choices)).build()


class _Projections(Chain):
    def build(self):
        program, choices = self.program, self.choices
        rows = choices.pick("rows", 1, 1, 2, 3, 16, 17, 32, 37, 70)
        shape = rows, choices.pick("columns", 32, 64, 64, 128, 128, 256, 33, 100)
        value = Value(program.input("x", shape, choices.pick("type", *FLOATS)))
        self.earlier.append(value.matrix)
        for number, stage in enumerate((normalize, quantize)):
            choices.scope = f"{number}."
            if choices.chance("present", 2):
                value = stage(program, value, self._place)
                self.earlier.append(value.matrix)
                if choices.chance("returned", 6):
                    program.results += filter(None, (value.matrix, value.scales))
        choices.scope = ""
        for number in range(choices.pick("products", 2, 3, 3, 4)):
            choices.scope = f"product{number}."
            result = self._projection(value, f"dot{number}")
            if not result.scales and choices.chance("appended", 4):
                result = _appended(program, result.matrix, f"cat{number}")
            program.results.append(result.matrix)
        return program

    def _projection(self, value, label):
        program, choices = self.program, self.choices
        self.hazard = choices.pick("hazard", *[None] * 12, "reused-memory", "partly-written")
        product = matmul(program, value, choices.pick("width", *_WIDTHS), self._place, label)
        if choices.chance("returned", 8):
            program.results.append(product.matrix)
        epilogue = choices.pick("epilogue", None, "map", "rotary", "rotary", "norm")
        if epilogue == "rotary" and product.matrix.shape[1] % 2 == 0:
            return _rotary(program, product, self._place, f"{label}_rotary")
        if epilogue == "norm" and not product.scales:
            return normalize(program, product, self._place)
        return (
            elementwise(program, product, self._place, label=f"{label}_map")
            if epilogue
            else product
        )


def _rotary(program, value, place, label):
    """Each element is mixed with its partner in its head. Perhaps only a head's start turns."""
    kernel, (rows, columns) = Kernel(program, label), value.matrix.shape
    head = kernel.pick("head", *(n for n in (16, 32, 64, 48, 2, columns) if columns % n == 0))
    turned = head // 2 if head % 4 == 0 and kernel.chance("partial", 4) else head
    half, sine = turned // 2, program.input(f"{label}_sine", (rows, head), "float32", "scales")
    with every_element(kernel, (rows, columns), ("mask",)) as (row, column):
        at = kernel.let("at", f"{column.index} % {head}")

        def element(index, mask=""):
            moved = Span(f"({index})", both(column.mask, mask))
            loaded = dequantized(kernel, load(kernel, value.matrix, row, moved), value, row, moved)
            return kernel.let("x", f"{loaded}.to(tl.float32)")

        form = kernel.pick("form", "masks", "modulo", "pairs")
        if form == "masks":
            high = element(f"{column.index} + {half}", f"{at} < {half}")
            low = element(f"{column.index} - {half}", f"{at} >= {half}")
            other = f"tl.where({at} < {half}, -{high}, {low})"
        elif form == "modulo":
            other = element(f"{column.index} - {at} + ({at} + {half}) % {turned}")
        else:
            other = element(f"{column.index} ^ 1")
        own, factor = element(column.index), load(kernel, sine, row, Span(at, column.mask))
        result = kernel.let(
            "x", f"tl.where({at} < {turned}, tl.maximum({own}, {other} * {factor}), {own})"
        )
        out = place(kernel, (rows, columns), kernel.pick("type", *FLOATS))
        store(kernel, out, row, column, result)
    kernel.launch()
    return Value(out)


def _appended(program, matrix, label):
    """A concatenation: the rows of a cache, and then the matrix's."""
    kernel, (rows, columns) = Kernel(program, label), matrix.shape
    held = kernel.pick("held", 1, 5, 40, 100)
    cache = program.input(f"{label}_cache", (held, columns), matrix.dtype)
    out = program.allocate(label, (held + rows, columns), matrix.dtype)
    with every_element(kernel, out.shape, ("mask",)) as (row, column):
        is_old = f"{row.index} < {held}"
        old = load(kernel, cache, Span(row.index, both(row.mask, is_old)), column)
        later = Span(f"({row.index} - {held})", both(row.mask, f"~({is_old})"))
        new = load(kernel, matrix, later, column)
        store(kernel, out, row, column, kernel.let("x", f"tl.where({is_old}, {old}, {new})"))
    kernel.launch()
    return Value(out)
