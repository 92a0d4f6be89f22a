"""Writes a program as Python source: its kernels, its host function and its inputs."""

import contextlib
from dataclasses import dataclass, replace

FLOATS = ("bfloat16", "float16", "float32")
_TRITON_NAMES = {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4}

_HEADER = """import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from fuzzer.data import keep_pairs, sample
"""


def triton_type(dtype):
    return "tl." + _TRITON_NAMES.get(dtype, dtype)


def cdiv(size, block):
    return -(-size // block)


@dataclass(eq=False)
class Buffer:
    """A piece of memory, and what the generator knows of its values."""

    name: str
    size: int
    is_input: bool = False
    reordered: bool = False
    """They depend on a float sum whose order matters."""
    may_be_bounded: bool = False
    """They depend on any float sum, or on a kernel that adds floats, even in a library call."""
    small: bool = False
    """They have so few bits that sums of their products are exact in f32, in any order."""
    paired: bool = False
    """Each column has two powers of two among zeros, so a dot with it has but one order."""


@dataclass(frozen=True)
class Matrix:
    """A two-dimensional view. A vector or a scalar is a matrix with axes of size 1."""

    name: str
    buffer: Buffer
    dtype: str
    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int = 0

    @property
    def is_contiguous(self):
        return self.strides == (self.shape[1], 1)

    @property
    def suits_descriptor(self):
        size = _BYTES.get(self.dtype, 1)
        return self.strides[1] == 1 and not (self.strides[0] * size % 16 or self.offset * size % 16)


class Program:
    is_checked_in_eager = False
    """Whether the function itself gives the expected values, and not its captured program."""

    def __init__(self, choices):
        self.choices = choices
        self.kernels = []
        self.inputs = []
        """The lines that build the arguments."""
        self.arguments = []
        self.host = []
        self.results = []
        self.hazards = []
        self.data = choices.pick("data", "normal", "normal", "normal", "small", "small", "edges")
        self.has_quirks = choices.chance("quirks", 3)
        self._count = 0

    def fresh(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _lay_out(self, label, shape, dtype, is_input):
        """A buffer, its shape, the subscript that views it as `shape`, and that view."""
        rows, columns = shape
        layout = self.choices.pick(
            f"{label}.layout", *["rows"] * 6, "columns", "columns", "padded", "shifted", "stepped"
        )
        whole, view, strides, offset = {
            "rows": (shape, "", (columns, 1), 0),
            "columns": ((columns, rows), ".t()", (1, rows), 0),
            "padded": ((rows, columns + 16), f"[:, :{columns}]", (columns + 16, 1), 0),
            "shifted": ((rows + 1, columns + 3), "[1:, 3:]", (columns + 3, 1), columns + 6),
            "stepped": ((rows, 2 * columns), "[:, ::2]", (2 * columns, 2), 0),
        }[layout]
        buffer = Buffer(self.fresh("memory"), whole[0] * whole[1], is_input)
        return whole, view, Matrix(self.fresh(label), buffer, dtype, shape, strides, offset)

    def input(self, label, shape, dtype, kind=None):
        whole, view, matrix = self._lay_out(label, shape, dtype, is_input=True)
        kind, memory = kind or self.data, matrix.buffer.name
        matrix.buffer.small = kind == "small" or "int8" in dtype
        matrix.buffer.paired = kind == "paired"
        seed = self.choices.pick(f"{label}.seed", *range(1000))
        self.inputs.append(f"{memory} = sample({whole}, torch.{dtype}, {kind!r}, {seed})")
        self.pass_in(matrix, memory + view)
        if kind == "paired":
            self.inputs.append(f"keep_pairs({matrix.name}, {seed})")
        return matrix

    def pass_in(self, matrix, view):
        self.inputs.append(f"{matrix.name} = {view}")
        self.arguments.append(matrix)

    def allocate(self, label, shape, dtype, fill="empty"):
        whole, view, matrix = self._lay_out(label, shape, dtype, is_input=False)
        self.host.append(f"{matrix.buffer.name} = torch.{fill}({whole}, dtype=torch.{dtype})")
        self.host.append(f"{matrix.name} = {matrix.buffer.name}{view}")
        return matrix

    def view(self, matrix, subscript, **changes):
        viewed = replace(matrix, name=self.fresh("view"), **changes)
        self.host.append(f"{viewed.name} = {matrix.name}{subscript}")
        return viewed

    def window(self, matrix, rows, columns):
        """The part of a matrix in two ranges."""
        down, across = matrix.strides
        slices = ", ".join(f"{each.start}:{each.stop}:{each.step}" for each in (rows, columns))
        return self.view(
            matrix,
            f"[{slices}]",
            shape=(len(rows), len(columns)),
            strides=(down * rows.step, across * columns.step),
            offset=matrix.offset + down * rows.start + across * columns.start,
        )

    def transposed(self, matrix):
        return self.view(matrix, ".t()", shape=matrix.shape[::-1], strides=matrix.strides[::-1])

    def suits(self, target):
        """Two targets lack this kind of fp8, and AMD lacks `rint` in Triton 3.6."""
        source = self.source()
        if target in ("a100", "mi300x") and "float8" in source:
            return False
        return not (target.startswith("mi") and ".rint" in source)

    def broken_promise(self, original, optimized):
        """A fault that no value can show. These programs have nothing of the kind to check."""
        return

    def source(self):
        names = ", ".join(matrix.name for matrix in self.arguments)
        results = ", ".join(matrix.name for matrix in self.results)
        functions = [
            *self.kernels,
            _function(f"def program({names}):", [*self.host, f"return {results},"]),
            _function("def inputs():", [*self.inputs, f"return {names},"]),
        ]
        return "\n\n".join([_HEADER, *functions])


def _function(head, lines):
    return "\n    ".join([head, *lines]) + "\n"


class Kernel:
    """One kernel under construction. `launch` adds it, and its launch, to the program."""

    def __init__(self, program, label):
        self.program = program
        self.label = label
        self.grid = [1, 1, 1]
        self.reads, self.writes = [], []
        self.sums = []
        """For each float sum, whether its order is known not to matter."""
        self.adds_floats = False
        self._parameters = {}
        self._lines = []
        self._depth = 0

    def pick(self, name, *options):
        return self.program.choices.pick(f"{self.label}.{name}", *options)

    def chance(self, name, one_in):
        return self.program.choices.chance(f"{self.label}.{name}", one_in)

    def quirk(self, name, *options):
        """Mostly None, and otherwise one of these odd things for a kernel to do."""
        plain = [None] * max(4, 2 * len(options))
        return self.pick(name, *plain, *options) if self.program.has_quirks else None

    def line(self, text):
        self._lines.append("    " * self._depth + text)

    def let(self, prefix, value):
        name = self.program.fresh(prefix)
        self.line(f"{name} = {value}")
        return name

    def open(self, head):
        """Start a block that runs to the end of the kernel."""
        self.line(head)
        self._depth += 1

    @contextlib.contextmanager
    def block(self, head):
        self.open(head)
        yield
        self._depth -= 1

    def parameter(self, name, argument):
        self._parameters[name] = argument
        return name

    def number(self, prefix, value):
        """A size, stride or factor: a run-time argument or a literal, in this kernel's style."""
        if self.chance("literals", 3):
            return repr(value)
        known = (
            n for n, v in self._parameters.items() if n.startswith(prefix) and v == repr(value)
        )
        return self.parameter(next(known, None) or self.program.fresh(prefix), repr(value))

    def pointer(self, matrix, writes=False):
        (self.writes if writes else self.reads).append(matrix.buffer)
        return self.parameter(matrix.name, matrix.name)

    def launch(self):
        name = self.program.fresh(self.label + "_kernel")
        head = f"@triton.jit\ndef {name}({', '.join(self._parameters)}):"
        self.program.kernels.append(_function(head, self._lines))
        # Triton builds overflow checks only to drop them, and that is a third of its front end.
        arguments = ", ".join([*self._parameters.values(), "sanitize_overflow=False"])
        self.program.host.append(f"{name}[{tuple(self.grid)}]({arguments})")
        reordered = not all(self.sums) or any(buffer.reordered for buffer in self.reads)
        bounded = self.adds_floats or any(buffer.may_be_bounded for buffer in self.reads)
        for buffer in self.writes:
            buffer.reordered |= reordered
            buffer.may_be_bounded |= bounded or bool(self.sums)
            buffer.small = buffer.paired = False
