"""What the cost model knows of a kernel before it has a tile."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from opt_fuse.dialects_ext.numerics.formats import FORMATS, NIBBLES
from opt_fuse.support.errors import OptFuseError

VECTOR_BYTES = 16
"""The widest load, and so the most alignment that matters."""
SECTOR_BYTES = 32
"""The least that memory moves."""
COMBINING_INSTRUCTIONS = 12
"""Counted: for each thread, to combine one sum across a warp, and again across warps."""
FEW_ROWS = 64
"""A product with fewer is bound by its weights, and does not fill `wgmma`."""
WIDENING_INSTRUCTIONS = 2
"""For each element, to unpack a narrow operand and convert it to the dot's type."""


class InvalidProblem(OptFuseError, ValueError):
    """A size, type or layout that no matrix product has."""


@dataclass(frozen=True)
class Operand:
    """One side of a dot: how it lies in memory, and the work between the load and the dot."""

    bits: float
    """Loaded for each element: 4 for packed int4, 16 for bfloat16 that a prologue quantizes."""
    along_k: bool = True
    """Whether memory is contiguous along K, rather than along the operand's other axis."""
    vector_bytes: float = VECTOR_BYTES
    """The widest load that its strides and offset allow. A slice may allow only one element."""
    instructions: float = 0
    """For each element, inside the K loop."""
    sweeps: float = 0
    """How many loops over K come before the dot's, to reduce this operand's rows."""
    sweep_instructions: float = 0
    """For each element, in those loops together."""
    reduces_groups: bool = False
    """Whether it reduces each group along K, inside the K loop."""
    after_unpacking: float | None = None
    """If it is packed integers, those of `instructions` that come after they are numbers."""
    is_strided: bool = True
    """Whether strides alone say where its elements are, which packed ones' do not."""
    is_one_row: bool = False
    """Whether it is computed for one row, which a mask then hands to some rows of each tile."""

    @property
    def fits_descriptor(self) -> bool:
        return self.is_strided & (self.vector_bytes == VECTOR_BYTES)


@dataclass(frozen=True)
class Matmul:
    """A kernel round one or more dots that share their M, N and K."""

    m: int
    n: int
    k: int
    lhs: Operand
    rhs: Operand
    kind: str
    """Which matrix rate applies: one of `gpus.RATE_KINDS`, or float4."""
    batch: int = 1
    dots: int = 1
    k_group: int = 0
    """The length of the groups along K that have a scale or a reduction of their own, or 0."""
    group_instructions: float = 0
    """For each element of the product, to scale one group's sum and add it to the rest."""
    epilogue_instructions: float = 1
    output_bytes: float = 2
    """Read and written by the epilogue, for each element of the product."""
    column_sweeps: int = 0
    """How often each program goes through all of N, as it must to reduce rows of the product."""
    splittable: bool = True
    """Whether K may be divided among programs."""
    fixed_depth: int = 0
    """The K tile of a dot whose bits must be the same with every tile, or 0."""
    any_schedule: bool = False
    """Whether opt-fuse would write the kernel. A user's own can only take another tile."""
    exact_products: bool = False
    """Whether its dots are plain sums of products in f32 or i32, as a thread can do them."""
    is_precise_fp8: bool = False
    """Whether its author asks for more precise sums than `wgmma` has for fp8."""
    zeroed_counters: bool = False
    """Whether an earlier launch can zero the counters of a split K, so that they need no fill."""
    promoted_after: int = 0
    """How many fp8 products the author lets a GPU add in reduced precision, or 0 for all."""
    has_one_loop: bool = True
    """Whether a tile is one dot's loop and then stores, none of which overwrites what it reads."""
    stores_fit_descriptors: bool = True
    scales_each_column: bool = False
    """Whether each group along K loads a scale for every column of the product."""
    n_run: int = 0
    """If N is made of runs that no tile spans, such as the heads of attention, their length."""
    copied_bytes: float = 0
    """What other programs of the launch move, beside the product."""
    experts: int = 0
    """If data picks each product's right operand, how many there are to pick from."""
    scaled_group: int = 0
    """If the matrix instruction applies scales itself, how many elements along K share one."""

    @property
    def lhs_rows(self) -> int:
        """How many different rows the left operand has."""
        return 1 if self.lhs.is_one_row else self.m

    @property
    def rhs_share(self) -> float:
        """Of the batch's right operands, how many can differ. The rest are found in L2."""
        return min(1, self.experts / self.batch) if self.experts else 1

    @property
    def tiled_n(self) -> int:
        """The most columns that a tile can use."""
        return self.n_run or self.n

    @property
    def dot_bits(self) -> int:
        return _KIND_BITS[self.kind]

    @property
    def k_unit(self) -> int:
        """A part of K is made of whole runs of this length."""
        return max(self.k_group, self.scaled_group, 1)

    @property
    def has_few_rows(self) -> bool:
        """Whether the schedules for small batches are open to it."""
        return self.any_schedule and self.m < FEW_ROWS

    @property
    def is_hedged(self) -> bool:
        """Whether it streams its weights through a loop like none that the model was fitted to."""
        computes_weights = self.any_schedule and self.rhs.instructions > 0
        is_turned = self.any_schedule and self.n < FEW_ROWS  # The weights are on the left.
        return self.has_few_rows or is_turned or (computes_weights and self.m <= 4 * FEW_ROWS)

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.dots * self.m * self.n * self.k

    @property
    def bytes(self) -> float:
        """The least that it moves to and from memory."""
        operands = (self.m * self.lhs.bits + self.n * self.rhs.bits * self.rhs_share) * self.k / 8
        return self.batch * (operands + self.m * self.n * self.output_bytes) + self.copied_bytes


@dataclass(frozen=True)
class Steps:
    """The loop of a product of a vector and a matrix that is written as sums, with no dot."""

    count: int
    terms: int
    """The positions of K in one step, to the next power of two."""
    sums: int
    """How many products share the loop."""
    weight_bytes: float
    """For each step and column."""
    element_bytes: int
    along_k: bool
    """Whether the weights are contiguous along K, rather than along the columns."""
    instructions: float
    """For each step and column."""
    shared_instructions: float
    """For each step: the work on the vector, which all columns share."""
    shared_bytes: float
    sweeps: int
    """How many loops over the vector come first."""
    sweep_instructions: float
    """Of all those loops, for one program."""


@dataclass(frozen=True)
class Rowwise:
    """A kernel with no dot. Programs divide rows and columns, and each loops over the depth.

    A tile's `block_m`, `block_n` and `block_k` are its lanes along these three.
    """

    rows: int
    columns: int
    depth: int
    contiguous_bytes: tuple[float, float, float]
    """What it reads and writes, by which of the three axes memory is contiguous along."""
    element_bytes: float
    """Of the narrowest large buffer, which sets how many elements fill a vector."""
    instructions: float
    """For each row and column."""
    depth_instructions: float = 0
    """For each element that the loops over the depth visit, in all of them together."""
    sweeps: int = 0
    """How many loops over the depth run, one after another."""
    depth_in_columns: bool = True
    """Whether each column has a depth of its own. If not, a row's tiles repeat the loops."""
    inputs: int = 1
    """How many large tensors it holds at once."""
    shared_instructions: float = 0
    """For each row and position of the depth: the loops' work that each column of tiles repeats."""
    steps: Steps | None = None
    """If it is a product of a vector and a matrix, the loop by which it is priced."""

    @property
    def bytes(self) -> float:
        return sum(self.contiguous_bytes)

    @property
    def operations(self) -> int:
        visited = self.depth * (self.columns if self.depth_in_columns else 1)
        return round(
            self.rows * (self.columns * self.instructions + visited * self.depth_instructions)
        )


Problem = Matmul | Rowwise

_KIND_BITS = {"tf32": 32, "int8": 8} | {f"float{bits}": bits for bits in (4, 8, 16, 32, 64)}
_TYPES = {"tf32": (32, "tf32")} | {
    row.torch_name: (row.bits, f"float{row.bits}" if row.is_float else "int8")
    for row in (FORMATS | NIBBLES).values()
    if (row.mantissa_bits and row.bits > 4) or ("int" in row.torch_name and row.bits in (4, 8))
}
LAYOUTS = ("NN", "NT", "TN", "TT")


def dot_kind(type_name: str) -> str:
    """The matrix rate of a dot on this type. Types without matrix instructions get float32's."""
    return _TYPES.get(type_name, (0, "float32"))[1]


def plain_matmul(m: int, n: int, k: int, lhs: object, rhs: object, layout: str) -> Matmul:
    """The product of two dense matrices, the narrower of which is widened to the other's type."""
    m, n, k = _size("m", m), _size("n", n), _size("k", k)
    if layout not in LAYOUTS:
        raise InvalidProblem(f"unknown layout {layout!r}; the layouts are {', '.join(LAYOUTS)}")
    types = _type(lhs), _type(rhs)
    _, kind = max(types, key=lambda row: (row[0], row[1] != "int8"))
    if {row[1] for row in types} == {"int8", "float8"}:
        kind = "float16"

    def operand(row: tuple[int, str], along_k: bool, other_size: int) -> Operand:
        bits = row[0]
        row_bits = (k if along_k else other_size) * bits
        vector_bytes = max(1, math.gcd(row_bits, 8 * VECTOR_BYTES) // 8)
        widening = WIDENING_INSTRUCTIONS + (bits < 8) if bits < _KIND_BITS[kind] else 0
        return Operand(bits, along_k, vector_bytes, widening, is_strided=bits >= 8)

    left, right = operand(types[0], layout[0] == "N", m), operand(types[1], layout[1] == "T", n)
    size = max(2, _KIND_BITS[kind] // 8)
    aligned = n * size % VECTOR_BYTES == 0
    return Matmul(m, n, k, left, right, kind, output_bytes=size, stores_fit_descriptors=aligned)


def _size(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 < value < 2**53:
        raise InvalidProblem(f"{name} must be a positive integer, not {value!r}")
    return operator.index(value)


def _type(name: object) -> tuple[int, str]:
    if row := _TYPES.get(str(name).removeprefix("torch.")):
        return row
    known = ", ".join(sorted(_TYPES, key=lambda each: _TYPES[each][0]))
    raise InvalidProblem(f"unknown operand type {name!r}; the types are {known}")
