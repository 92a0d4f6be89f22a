"""Loads and stores through tensor descriptors, for the tiles that ask for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, build, constant, create, shaped
from opt_fuse.dialects_ext.expr import Load, Write
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.expr.ranges import Conditions
from opt_fuse.dialects_ext.numerics.formats import I32, I64, Format
from opt_fuse.dialects_ext.text.shim import from_triton
from opt_fuse.passes.emission.indices import IndexEmitter
from opt_fuse.passes.emission.scopes import Dimensions, Scopes, tensor_type
from opt_fuse.passes.planning.plan import KernelPlan

_ALIGNMENT = 16
_LARGEST_BLOCK = 256


def descriptor_load(
    load: Load, dimensions: Dimensions, plan: KernelPlan, scopes: Scopes, indices: IndexEmitter
) -> ir.Value | None:
    """Load a tile of an aligned matrix inside a loop, or return None for any other load."""
    if not scopes.scope_of(load.grains).depth:
        return None
    box = _box(load.buffer, load.format, load.offset, load.guards, dimensions, plan, indices)
    if box is None:
        return None
    loaded = create("tt.descriptor_load", box.operands(plan, scopes, indices), [box.type]).result
    return _transposed(loaded, tensor_type(dimensions, load.format.type), box, dimensions)


def descriptor_store(
    write: Write,
    conditions: Conditions,
    value: ir.Value,
    plan: KernelPlan,
    scopes: Scopes,
    indices: IndexEmitter,
) -> list[ir.Value] | None:
    """The operands that store a whole tile of an aligned matrix, or None for any other store."""
    format, dimensions = write.value.format, scopes.dimensions_of(write.value.grains)
    is_whole = all(count == lane.size for lane, count in dimensions)
    if not is_whole or dimensions != scopes.dimensions_of(write.offset.grains):
        return None
    box = _box(write.buffer, format, write.offset, conditions, dimensions, plan, indices)
    # A row that ends inside 16 bytes keeps its mask, so that nothing after it can be written.
    if box is None or (width := box.shape[1].value) is None or width * format.bytes % _ALIGNMENT:
        return None
    descriptor, *starts = box.operands(plan, scopes, indices)
    return [descriptor, _transposed(value, box.type, box, dimensions), *starts]


@dataclass(frozen=True)
class _Box:
    """A tile of a matrix whose rows are contiguous. Each pair has the rows first."""

    buffer: int
    format: Format
    base: int
    stride: int
    shape: Sequence[Index]
    lanes: Sequence[Axis]
    starts: Sequence[Index]

    @property
    def type(self) -> ir.Type:
        return shaped([lane.size for lane in self.lanes], self.format.type)

    def operands(self, plan: KernelPlan, scopes: Scopes, indices: IndexEmitter) -> list[ir.Value]:
        """The matrix's descriptor, and where the tile starts."""

        def describe() -> ir.Value:
            base = indices.pointer(self.buffer, self.format, Index.of(self.base)).value
            shape = [indices.index(limit, I32).value for limit in self.shape]
            strides = [constant(step, I64.type) for step in (self.stride, 1)]
            type_ = ir.Type.parse(from_triton(f"!tt.tensordesc<{self.type}>"))
            return build("tt.make_tensor_descriptor", [base, *shape, *strides], type_)

        key = ("descriptor", self.buffer, self.base, self.type, self.stride, *self.shape)
        starts = [indices.index(start, I32).value for start in self.starts]
        if plan.specializes_warps:
            # Triton adds each warp group's offset to a start for all of its users, masks included.
            # The grid has one axis, so adding the other program ids only makes the starts unique.
            zeros = (build("tt.get_program_id", [], I32.type, axis=axis) for axis in (1, 2))
            starts = [arith("addi", start, zero) for start, zero in zip(starts, zeros, strict=True)]
        return [scopes.once(key, (), describe), *starts]


def _box(
    buffer: int,
    format: Format,
    offset: Index,
    guards: Conditions,
    dimensions: Dimensions,
    plan: KernelPlan,
    indices: IndexEmitter,
) -> _Box | None:
    lanes, size = [axis for axis, _ in dimensions], format.bytes
    if len(lanes) != 2 or not offset.is_affine:
        return None
    if any(lane not in offset.terms or not 8 <= lane.size <= _LARGEST_BLOCK for lane in lanes):
        return None
    major, minor = sorted(lanes, key=lambda lane: -offset.terms[lane])
    stride = offset.terms[major]
    whole, rest = Index(offset.terms).split(stride)
    alignment = plan.computation.buffers[buffer].alignment
    aligned = [alignment, stride * size, offset.constant * size, minor.size * size]
    aligned += [c * size for atom, c in rest.terms.items() if atom != minor]
    if offset.terms[minor] != 1 or stride <= 1 or any(number % _ALIGNMENT for number in aligned):
        return None
    # The hardware bounds each coordinate, so every guard must be such a bound.
    limits = {position: Index.of(position.bounds[1] + 1) for position in (whole, rest)}
    bounded = set()
    for position, end in map(indices.as_bound, guards):
        if position not in limits or position in bounded:
            return None
        bounded.add(position)
        limits[position] = end
    longest = max(limit.bounds[1] for limit in limits.values())
    if min(whole.bounds[0], rest.bounds[0]) < 0 or longest >= 1 << 31:
        return None
    starts = whole - major.index, rest - minor.index
    return _Box(buffer, format, offset.constant, stride, [*limits.values()], (major, minor), starts)


def _transposed(value: ir.Value, type_: ir.Type, box: _Box, dimensions: Dimensions) -> ir.Value:
    """Go between the order of the lanes in memory and in a tensor, where the two differ."""
    if box.lanes[0] == dimensions[0][0]:
        return value
    return build("tt.trans", [value], type_, order=ir.DenseI32ArrayAttr.get([1, 0]))
