"""Kernels that reduce each row: norms and quantizers."""

from fuzzer.arithmetic import arithmetic
from fuzzer.indexing import Span, blocks, every_element, load, some_rows, span, store, tile_ids
from fuzzer.maps import Value
from fuzzer.source import FLOATS, Kernel, cdiv, triton_type


class _Rows:
    """A kernel whose programs own whole rows, or whole groups, and sweep them more than once."""

    def __init__(self, kernel, matrix, group=0):
        self.kernel, self.matrix, self.group = kernel, matrix, group
        rows, self.columns = matrix.shape
        self.height = kernel.pick("height", 0, 0, 1, 4, 16)
        whole = 1 << (self.columns - 1).bit_length()
        self.width = group or kernel.pick("width", whole, whole, 16, 64, 2 * whole)
        groups = cdiv(self.columns, group) if group else 1
        down, self.across = tile_ids(kernel, cdiv(rows, self.height or 1), groups)
        self.vector = some_rows(kernel, down, rows, self.height)
        self.row = self.vector.down if self.height else self.vector

    def sweep(self):
        """Yields, inside the loop over a row, the columns and the elements there."""
        if self.group:
            yield self._step(f"{self.across} * {self.group}")
        else:
            with blocks(self.kernel, self.columns, self.width) as start:
                yield self._step(start)

    def _step(self, start):
        column = span(self.kernel, "columns", start, self.width, self.columns, ("mask",))
        column = column.across if self.height else column
        x = load(self.kernel, self.matrix, self.row, column, self.kernel.quirk("pad", 4.0) or 0.0)
        return column, self.kernel.let("x", f"{x}.to(tl.float32)")

    def reduce(self, kind, term="{x}", zero_is_neutral=False):
        """The sum, max or min of a term over each row, as a name that broadcasts against it."""
        kernel = self.kernel
        neutral = {"sum": "0.0", "max": "-float('inf')", "min": "float('inf')"}[kind]
        combine = {"sum": "{} + {}", "max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})"}[kind]
        by_lane = kernel.chance("by-lane", 2)
        shape = [self.height] * bool(self.height) + [self.width] * by_lane
        start = kernel.quirk("start", "2.0") or ("0.0" if zero_is_neutral else neutral)
        total = kernel.let("total", f"tl.full({shape}, {start}, tl.float32)")
        for column, x in self.sweep():
            x = term.format(x=x)
            if column.mask and not zero_is_neutral and not kernel.quirk("padding-counts", True):
                x = f"tl.where({column.mask}, {x}, {neutral})"
            kernel.line(
                f"{total} = " + combine.format(total, x if by_lane else f"tl.{kind}({x}, -1)")
            )
        if self.height and kind == "max" and kernel.quirk("whole-tile", True):
            return kernel.let(
                "total", f"tl.full([{self.height}, 1], 1.0, tl.float32) * tl.max({total})"
            )
        if by_lane:
            total = kernel.let("total", f"tl.{kind}({total}, -1)")
        return kernel.let("total", f"{total}[:, None]") if self.height else total

    def store_statistic(self, matrix, value):
        row = Span(self.row.index, self.row.mask)
        store(self.kernel, matrix, row, Span(self.across) if self.group else None, value)


def normalize(program, value, place):
    kernel, matrix = Kernel(program, "norm"), value.matrix
    rows = _Rows(kernel, matrix)
    count = kernel.number("size", matrix.shape[1])
    # Subtracting the mean of a short row cancels, and leaves nothing but the sum's error.
    kind = kernel.pick(
        "kind", "rms", "rms", "rms", "peak", "softmax", *["layer"] * 2 * (rows.columns > 8)
    )
    kernel.adds_floats = True
    if kind == "softmax" and not matrix.buffer.reordered:
        peak = rows.reduce("max")
        form = f"tl.exp({{x}} - {peak})"
        form += " / " + rows.reduce("sum", form)
        kernel.sums.append(False)
    elif kind == "peak":
        form = f"{{x}} / ({rows.reduce('max', 'tl.abs({x})', True)} + 1e-3)"
    else:
        form = "{x}"
        if kind == "layer":
            form = f"({{x}} - {rows.reduce('sum', zero_is_neutral=True)} / {count})"
        term = f"{form} * {form}"
        if (
            in_any_order := kind == "rms"
            and not matrix.buffer.reordered
            and kernel.chance("coarse", 2)
        ):
            term = f"tl.minimum(tl.floor({term} * 4), 255.0)"
        squares = rows.reduce("sum", term, zero_is_neutral=kind != "layer")
        factor = kernel.pick("root", "* tl.rsqrt({})", "/ tl.sqrt({})")
        form += factor.format(f"{squares} / {count} + {kernel.number('factor', 1e-5)}")
        kernel.sums.append(in_any_order or (matrix.buffer.small and kind != "layer"))
    for column, x in rows.sweep():
        x = kernel.let("x", form.format(x=x))
        x = arithmetic(kernel, x, matrix.shape, rows.row, column, least=0)
        out = place(kernel, matrix.shape, kernel.pick("type", *FLOATS))
        store(kernel, out, rows.row, column, x)
    kernel.launch()
    return Value(out)


_ROUNDING = {
    "even": "libdevice.nearbyint({x})",
    "rint": "libdevice.rint({x})",
    "away": "libdevice.round({x})",
    "up": "tl.floor({x} + 0.5)",
    "signed": "{x} + tl.where({x} < 0, -0.5, 0.5)",
    "truncate": "{x}",
}
_LARGEST = {"int8": 127.0, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


def quantize(program, value, place, label="quantize", code=None):
    kernel, matrix = Kernel(program, label), value.matrix
    code = code or kernel.pick(
        "code", *["int8"] * 4, "float8_e4m3fn", "float8_e4m3fn", "float8_e5m2"
    )
    style = kernel.pick("scales", "row", "row", "row", "group", "separate", "static", "asymmetric")
    if style == "asymmetric" and (code != "int8" or matrix.buffer.reordered):
        style = "row"
    group = kernel.pick("group", 32, 64) if style == "group" else 0
    shape = matrix.shape[0], cdiv(matrix.shape[1], group) if group else 1
    zero_points = zero = None
    if style == "static":
        scales = program.input(f"{label}_scale", (1, 1), "float32", "scales")
    else:
        scales = program.allocate(
            f"{label}_scale", shape, kernel.pick("scale", "float32", "bfloat16")
        )
    if style not in ("static", "separate"):
        rows = _Rows(kernel, matrix, group)
        if style == "asymmetric":
            low = rows.reduce("min")
            scale = kernel.let("scale", f"({rows.reduce('max')} - {low} + 0.01) / 255")
            zero = kernel.let("zero", f"tl.clamp(tl.floor(-128 - {low} / {scale}), -999.0, 999.0)")
            zero_points = program.allocate(f"{label}_zero", shape, "int32")
            rows.store_statistic(zero_points, zero)
            kernel.adds_floats = True
        else:
            scale = _scale_of(rows, code)
        rows.store_statistic(scales, scale)
        if not rows.height and not group and kernel.quirk("reload", True):
            kernel.line("tl.debug_barrier()")
            scale = load(kernel, scales, rows.row, None)
        for column, x in rows.sweep():
            out = place(kernel, matrix.shape, code)
            store(kernel, out, rows.row, column, _encode(kernel, x, scale, zero, code))
    else:
        if style == "separate":
            rows = _Rows(Kernel(program, f"{label}_absmax"), matrix)
            rows.store_statistic(scales, _scale_of(rows, code))
            rows.kernel.launch()
        with every_element(kernel, matrix.shape) as (row, column):
            x = load(kernel, matrix, row, column)
            scale = load(kernel, scales, row if style == "separate" else None, None)
            out = place(kernel, matrix.shape, code)
            store(kernel, out, row, column, _encode(kernel, x, scale, None, code))
    kernel.launch()
    out.buffer.small = code == "int8"
    return Value(out, scales, group, zero_points)


def _scale_of(rows, code):
    kernel = rows.kernel
    peak = rows.reduce("max", "tl.abs({x})", zero_is_neutral=True)
    largest = kernel.number("factor", _LARGEST[code])
    forms = {
        "floor": f"tl.maximum({peak}, 1e-6) / {largest}",
        "unguarded": f"{peak} / {largest}",
        "one": f"tl.where({peak} == 0, 1.0, {peak} * (1.0 / {largest}))",
    }
    if not rows.matrix.buffer.reordered:
        forms["power"] = f"tl.exp2(tl.ceil(tl.log2({forms['floor']})))"
    guard = kernel.pick("guard", *forms)
    kernel.adds_floats |= guard == "power"
    scale = kernel.let("scale", forms[guard])
    if not rows.height and kernel.quirk("branch", True):
        with kernel.block(f"if {scale} == 0:"):
            kernel.line(f"{scale} = 0.5")
    return scale


def _encode(kernel, x, scale, zero, code):
    """Scale, round and clamp a block, by one of the rules that real quantizers use."""
    compute = triton_type(kernel.pick("compute", "float32", "float32", "bfloat16"))
    x, scale = f"{x}.to({compute})", f"{scale}.to({compute})"
    quotient = kernel.pick("quotient", "{} / {}", "{} / {}", "{} * (1.0 / {})").format(x, scale)
    x = kernel.let("x", f"({quotient}).to({compute}).to(tl.float32)")
    if code == "int8":
        rule = kernel.pick("rounding", "even", *_ROUNDING)
        kernel.adds_floats |= rule in ("away", "up", "signed")
        x = kernel.let("x", _ROUNDING[rule].format(x=x) + f" + {zero}" * bool(zero))
    clamps = {"clamp": "tl.clamp({0}, -{1}, {1})", "pair": "tl.minimum(tl.maximum({0}, -{1}), {1})"}
    if code == "int8":
        clamps["integer"] = (
            "tl.minimum(tl.maximum(tl.clamp({0}, -1e6, 1e6).to(tl.int32), -128), 127)"
        )
    else:
        clamps["saturate"] = "{0}"
    return clamps[kernel.pick("clamp", *clamps)].format(x, _LARGEST[code])
