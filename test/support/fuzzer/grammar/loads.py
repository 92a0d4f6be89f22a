"""Loads from buffers that the launch does not write, which any program may read anywhere."""

import math
from dataclasses import replace

from fuzzer.grammar.addresses import disguised, in_bounds, linear, permuted, pointers
from fuzzer.grammar.arithmetic import condition
from fuzzer.grammar.types import BOOL, INTEGERS, TYPES, U8
from fuzzer.grammar.writer import Production, Want


def live_masks(writer, coordinates):
    return [
        writer.apply("{0} < {1}", BOOL, each.value, writer.bare(each.extent))
        for each in coordinates
        if each.limit > each.extent
    ]


def row_major(extents, gap=0):
    strides, step = [], 1
    for extent in reversed(extents):
        strides.insert(0, step)
        step = step * extent + gap
    return strides


def span(extents, strides):
    return 1 + sum((extent - 1) * stride for extent, stride in zip(extents, strides, strict=True))


def masked_load(writer, want, type, address, masks, is_small=False):
    """A lane that is masked off gets any index, or 0 if the values must stay small."""
    mask, operands, template = writer.both(masks), [address], "tl.load({0})"
    if mask:
        operands.append(mask)
        template = "tl.load({0}, {1})"
        if not is_small and not writer.chance("no_other", 4):
            operands.append(writer.value(want.side(type=type, depth=0, is_index=True)))
            template = "tl.load({0}, {1}, {2})"
        operands[0] = writer.spread(address, writer.common_axes(operands))
    if writer.unruly("volatile", 40):
        template = template[:-1] + ", volatile=True)"
    return replace(writer.apply(template, type, *operands), is_index=False)


def walked(writer, want):
    """The coordinates that a load moves with, from the slowest to the fastest."""
    coordinates = [
        each
        for n, each in enumerate(writer.coordinates)
        if set(each.value.axes) <= set(want.axes)
        and not writer.chance(f"skips{n}", 12 if want.is_spine else 3)
    ]
    return coordinates[::-1] if writer.chance("transposed", 8) else coordinates


def regular(writer, base, coordinates, start, size):
    """Pointers and masks for a row-major walk from `start`, kept inside `size` elements."""
    extents = [each.extent for each in coordinates]
    strides, masks = row_major(extents), live_masks(writer, coordinates)
    terms = dict(zip(coordinates, strides, strict=True))
    fits = start + span(extents, strides) <= size
    is_argument = base.startswith("b")  # Another name may not exist yet where a loop starts.
    for loop in writer.loops:
        if fits and is_argument and loop.trip in terms and writer.chance("carried", 3):
            name = writer.program.fresh("pointer")
            loop.before.append(f"{name} = {base}")
            loop.at_the_end.append(f"{name} += {terms.pop(loop.trip)}")
            base = name
    offset = linear(writer, [(permuted(writer, c), stride) for c, stride in terms.items()], start)
    offset = disguised(writer, offset, start + span([c.limit for c in coordinates], strides))
    if not fits:
        offset, mask = in_bounds(writer, offset, size)
        masks += [mask] * bool(mask)
    return pointers(writer, base, offset), masks


def load_new(writer, want, contents):
    """Load from a new argument."""
    with writer.program.node("load"):
        coordinates, start = walked(writer, want), writer.pick("start", 0, 0, 0, 0, 1, 16)
        size = start + math.prod(each.extent for each in coordinates)
        buffer = writer.program.buffer(want.type, size, contents)
        address, masks = regular(writer, writer.launch.pointer(buffer), coordinates, start, size)
        return masked_load(writer, want, want.type, address, masks, contents == "small")


def load(writer, want):
    launch = writer.launch
    owned = [each for each in launch.owned if set(each.axes) <= set(want.axes)]
    readable = [each for each in writer.program.buffers if each not in launch.written]
    if owned and not launch.owes_feed and writer.chance("own", 3):
        return writer.cast(writer.pick("place", *owned).read(writer, want), want.type)
    if launch.owes_feed or (launch.feed in readable and writer.chance("feed", 3)):
        buffer = launch.feed
    elif readable and writer.chance("known", 2):
        buffer = writer.pick("buffer", *reversed(readable))
    else:
        type = writer.pick("type", *[want.type] * 40, *TYPES)
        return writer.cast(load_new(writer, replace(want, type=type), "mixed"), want.type)

    base, type, size = launch.pointer(buffer), buffer.type, buffer.size
    alike = [each for each in readable if each.type == type and each is not buffer]
    if alike and writer.varying() and writer.chance("either", 5):
        second = writer.pick("second", *alike)
        test = condition(writer, want, axes=(), is_index=True)
        base = writer.let(f"tl.where({test}, {base}, {launch.pointer(second)})", type).text
        size = min(size, second.size)
    elif other := reinterpreted(writer, type.is_float and buffer.is_written, type):
        base, size = f"{base}.to(tl.pointer_type({other}))", size * type.bits // other.bits
        type = other
    if writer.chance("anywhere", 5):
        address, masks = anywhere(writer, want, base, size)
    else:
        coordinates = walked(writer, want)
        if writer.chance("fitted", 2):
            while math.prod(each.extent for each in coordinates) > size:
                coordinates.pop()
        start = buffer.start + (size > 4) * writer.pick("shift", *[0] * 12, 1, 3)
        address, masks = regular(writer, base, coordinates, start, size)
    if writer.chance("masked", 8):
        masks.append(condition(writer, want, depth=1, is_index=not writer.unruly("by_data", 2)))
    return writer.cast(masked_load(writer, want, type, address, masks), want.type)


def reinterpreted(writer, is_computed_float, type):
    """At times, another type to read memory as. A computed NaN or zero may have any bits."""
    if is_computed_float or type == BOOL or not writer.unruly("as_other", 10):
        return None
    return writer.pick("other", U8, *(each for each in TYPES if 1 < each.bits <= type.bits))


def anywhere(writer, want, base, size):
    """Pointers and masks for an arbitrary integer expression."""
    type, by_data = writer.pick("index", *INTEGERS), writer.unruly("gathers", 10)
    depth = 0 if by_data else writer.pick("depth", 1, 2, 2, 3)
    offset, mask = in_bounds(writer, writer.value(Want(type, want.axes, depth, not by_data)), size)
    return pointers(writer, base, offset), [mask] * bool(mask)


PRODUCTIONS = [Production(load, 6, lambda _, want: not want.is_index, is_leaf=True)]
