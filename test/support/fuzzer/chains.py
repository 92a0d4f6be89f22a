"""Strings kernels together into a program, with the hazards that real programs have."""

from dataclasses import replace

from fuzzer.dots import matmul
from fuzzer.indexing import Span, every_element, load, span, store
from fuzzer.maps import Value, elementwise
from fuzzer.rows import normalize, quantize
from fuzzer.source import FLOATS, Kernel, Matrix, Program

_ROWS = (1, 1, 1, 2, 3, 4, 6, 16, 16, 17, 32, 37, 48, 64, 70, 131)
_COLUMNS = (32, 1, 7, 16, 33, 34, 48, 64, 64, 65, 96, 100, 101, 128, 128, 160, 203, 256)
_LONG_ROWS = (1030, 4100, 8192, 20000)

_PLACEMENT_HAZARDS = ("reused-memory", "in-place", "partly-written")
_LATER_HAZARDS = (
    *("returned", "read-later", "input-overwritten", "scales-overwritten", "patched"),
    *("torch-op", "unraisable"),
)


def generate(choices):
    return Chain(Program(choices)).build()


class Chain:
    def __init__(self, program):
        self.program, self.choices = program, program.choices
        self.earlier = []
        self.read_later = []
        self.hazard = None
        self.dots = 0
        self._whole = None

    def build(self):
        program, choices = self.program, self.choices
        shape = choices.pick("rows", *_ROWS), choices.pick("columns", *_COLUMNS)
        if choices.chance("long", 40):
            shape = min(shape[0], 3), choices.pick("length", *_LONG_ROWS)
        elif choices.chance("large", 40):
            shape = choices.pick("height", 300, 256, 513), choices.pick("length", 384, 520, 1024)
        value = Value(program.input("x", shape, choices.pick("type", *FLOATS)))
        hazardous, length = (
            choices.chance("hazardous", 2),
            choices.pick("stages", 5, *[2] * 8, *[3] * 5, 4),
        )
        for stage in range(length):
            choices.scope = f"{stage}."
            hazards = (*[None] * 9, *_PLACEMENT_HAZARDS, "reused-memory", *_LATER_HAZARDS)
            self.hazard = choices.pick("hazard", *hazards) if hazardous else None
            before, value = value, self._stage(value)
            if self.hazard in _LATER_HAZARDS and value is not before:
                program.hazards.append(self.hazard)
                value = self._disturb(before, value)
        self.hazard = None
        program.results += filter(None, (value.matrix, value.scales, value.zero_points))
        for number, kept in enumerate(self.read_later):
            choices.scope = f"later{number}."
            program.results.append(elementwise(program, kept, self._place).matrix)
        distinct = {replace(matrix, name=""): matrix for matrix in program.results}
        program.results = list(distinct.values())
        return program

    def _stage(self, value):
        matrix = value.matrix
        dots = ["dot"] * 3 + ["gated"] if self.dots < 2 else []
        if not value.scales:
            kinds = ["map"] * 3 + ["norm"] * 2 + ["quantize"] * 5 + dots[1:] * (not self.dots)
        elif matrix.dtype in ("int32", "float32"):
            kinds = ["map"]
        else:
            kinds = ["map", *dots * 2]
        kind = self.choices.pick_or_omit("stage", *kinds)
        if kind is None:
            return value
        self.earlier.append(matrix)
        if not value.scales and len(self.earlier) > 1:
            value = Value(self._reshaped(matrix))
        self._whole = None
        value = self.compute(kind, value)
        if self.hazard == "partly-written" and self._whole and not value.scales:
            return Value(self._whole)
        return value

    def compute(self, kind, value):
        program, matrix = self.program, self.earlier[-1]
        if kind == "norm":
            value = normalize(program, value, self._place)
        elif kind == "quantize":
            value = quantize(program, value, self._place)
        elif kind == "map":
            in_place = self.hazard == "in-place" and not value.scales
            program.hazards += ["in-place"] * in_place
            earlier = [] if in_place else [each for each in self.earlier if each.dtype in FLOATS]
            value = elementwise(program, value, self._place, earlier, in_place=in_place)
        else:
            self.dots += 1
            columns = self.choices.pick(
                "columns", *_COLUMNS[: 8 if matrix.shape[1] > 1024 else None]
            )
            source, value = value, matmul(program, value, columns, self._place)
            if kind == "gated":
                self.hazard = None
                up = matmul(program, source, columns, self._place, label="up")
                value = elementwise(program, value, self._place, partner=up)
        return value

    def _reshaped(self, matrix):
        """The next kernel may read its input through another view than it was written through."""
        program, (rows, columns) = self.program, matrix.shape
        view = self.choices.pick(
            "view", *[None] * 20, "transposed", "sliced", "stepped", "folded", "bits"
        )
        if view == "transposed" and columns <= 256:
            return program.transposed(matrix)
        if view == "sliced":
            return program.window(matrix, range(rows // 2, rows), range(columns // 3, columns))
        if view == "stepped":
            return program.window(matrix, range(0, rows, 2), range(0, columns, 2))
        if view == "bits" and matrix.dtype == "bfloat16" and not matrix.buffer.reordered:
            return program.view(matrix, ".view(torch.float16)", dtype="float16")
        if view == "folded" and matrix.is_contiguous and columns % 2 == 0:
            shape = 2 * rows, columns // 2
            return program.view(matrix, f".view{shape}", shape=shape, strides=(shape[1], 1))
        return matrix

    def _place(self, kernel, shape, dtype):
        """The memory for a kernel's main output."""
        program, (rows, columns), self._whole = self.program, shape, None
        if self.hazard == "partly-written":
            program.hazards.append(self.hazard)
            larger = rows + kernel.pick("more-rows", 0, 1), columns + kernel.pick("more", 16, 3)
            if kernel.chance("argument", 2):
                self._whole = program.input(f"{kernel.label}_whole", larger, dtype)
            else:
                self._whole = program.allocate(f"{kernel.label}_whole", larger, dtype, "zeros")
            return program.window(self._whole, range(rows), range(columns))
        for old in self.earlier if self.hazard == "reused-memory" else ():
            spare = old.buffer.size - rows * columns
            is_free = old.buffer not in kernel.reads and old.buffer is not self.earlier[-1].buffer
            if is_free and spare >= 0 and (old.dtype == dtype or {old.dtype, dtype} <= {*FLOATS}):
                program.hazards.append(self.hazard)
                start = min(spare, kernel.pick("start", 0, 1, 16, 10**6))
                reused = Matrix(
                    program.fresh("reused"), old.buffer, old.dtype, shape, (columns, 1), start
                )
                view = f"{old.buffer.name}.view(-1)[{start}:{start + rows * columns}].view{shape}"
                if old.buffer.is_input:
                    program.pass_in(reused, view)
                else:
                    program.host.append(f"{reused.name} = {view}")
                return reused
        return program.allocate(kernel.label, shape, dtype)

    def _disturb(self, before, value):
        """Do something between this stage and the next that a careless merge would ignore."""
        program, matrix = self.program, value.matrix
        rows, columns = matrix.shape
        if self.hazard == "returned":
            program.results.append(value.scales or matrix)
            program.results += [matrix] * (bool(value.scales) and self.choices.chance("both", 2))
        elif self.hazard == "read-later":
            self.read_later.append(value)
        elif self.hazard == "input-overwritten":
            self._overwrite(before.matrix)
        elif self.hazard == "scales-overwritten":
            self._overwrite(value.scales or self.choices.pick_from("victim", program.arguments))
        elif self.hazard == "patched":
            self._overwrite(program.window(matrix, range(rows // 2, rows), range(columns // 2 + 1)))
        elif self.hazard == "torch-op":
            call = self.choices.pick("call", "clone()", "flip(0)", "roll(1, 1)")
            return replace(value, matrix=self._torch_copy(matrix, call))
        else:
            return replace(value, matrix=self._gather(matrix))
        return value

    def _overwrite(self, matrix):
        if self.choices.chance("by-torch", 2):
            self.program.host.append(f"{matrix.name}.fill_(2)")
            matrix.buffer.paired = False
            return
        kernel = Kernel(self.program, "overwrite")
        with every_element(kernel, matrix.shape, ("mask",)) as (row, column):
            x = load(kernel, matrix, row, column)
            store(kernel, matrix, row, column, f"{x}.to(tl.float32) * 0.5")
        kernel.launch()

    def _torch_copy(self, matrix, call):
        copy = self.program.allocate("copy", matrix.shape, matrix.dtype)
        bits = ".view(torch.int8)" * ("float8" in matrix.dtype)
        self.program.host.append(f"{copy.name}{bits}.copy_({matrix.name}{bits}.{call})")
        copy.buffer.reordered = matrix.buffer.reordered
        copy.buffer.may_be_bounded = matrix.buffer.may_be_bounded
        return copy

    def _gather(self, matrix):
        """Shuffle the rows by loaded indices, which no analysis can know."""
        kernel, (rows, columns) = Kernel(self.program, "gather"), matrix.shape
        order = self.program.input("order", (rows, 1), "int32", "rows")
        out = self.program.allocate("gathered", matrix.shape, matrix.dtype)
        kernel.grid[0], row = rows, Span("tl.program_id(0)")
        column = span(kernel, "columns", "0", 1 << (columns - 1).bit_length(), columns)
        source = Span(f"({load(kernel, order, row, None)} % {rows})")
        store(kernel, out, row, column, load(kernel, matrix, source, column))
        kernel.launch()
        return out
