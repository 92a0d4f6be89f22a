"""Loads through tensor descriptors, for the tiles that ask for them."""

from __future__ import annotations

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, build, constant, create, shaped
from opt_fuse.dialects_ext.expr import Load
from opt_fuse.dialects_ext.expr.index import Index
from opt_fuse.dialects_ext.numerics.formats import I32, I64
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
    offset, size = load.offset, load.format.bytes
    lanes = [axis for axis, _ in dimensions]
    if len(lanes) != 2 or not offset.is_affine or not scopes.scope_of(load.grains).depth:
        return None
    if any(lane not in offset.terms or not 8 <= lane.size <= _LARGEST_BLOCK for lane in lanes):
        return None
    major, minor = sorted(lanes, key=lambda lane: -offset.terms[lane])
    stride = offset.terms[major]
    whole, rest = Index(offset.terms).split(stride)
    alignment = plan.computation.buffers[load.buffer].alignment
    aligned = [alignment, stride * size, offset.constant * size, minor.size * size]
    aligned += [c * size for atom, c in rest.terms.items() if atom != minor]
    if offset.terms[minor] != 1 or stride <= 1 or any(number % _ALIGNMENT for number in aligned):
        return None
    # The hardware bounds each coordinate, so every guard must be such a bound.
    limits = {position: Index.of(position.bounds[1] + 1) for position in (whole, rest)}
    bounded = set()
    for position, end in map(indices.as_bound, load.guards):
        if position not in limits or position in bounded:
            return None
        bounded.add(position)
        limits[position] = end
    longest = max(limit.bounds[1] for limit in limits.values())
    if min(whole.bounds[0], rest.bounds[0]) < 0 or longest >= 1 << 31:
        return None
    block = shaped([major.size, minor.size], load.format.type)

    def describe() -> ir.Value:
        base = indices.pointer(load.buffer, load.format, Index.of(offset.constant)).value
        shape = [indices.index(limit, I32).value for limit in limits.values()]
        strides = [constant(step, I64.type) for step in (stride, 1)]
        type_ = ir.Type.parse(from_triton(f"!tt.tensordesc<{block}>"))
        return build("tt.make_tensor_descriptor", [base, *shape, *strides], type_)

    key = ("descriptor", load.buffer, offset.constant, block, stride, *limits.values())
    starts = [indices.index(p, I32).value for p in (whole - major.index, rest - minor.index)]
    if plan.specializes_warps:
        # Triton adds each warp group's offset to a start for all of its users, masks included.
        # The grid has one axis, so adding the other program ids only makes the starts unique.
        zeros = (build("tt.get_program_id", [], I32.type, axis=axis) for axis in (1, 2))
        starts = [arith("addi", start, zero) for start, zero in zip(starts, zeros, strict=True)]
    loaded = create("tt.descriptor_load", [scopes.once(key, (), describe), *starts], [block]).result
    if lanes == [major, minor]:
        return loaded
    order = ir.DenseI32ArrayAttr.get([1, 0])
    return build("tt.trans", [loaded], tensor_type(dimensions, load.format.type), order=order)
