"""The memory that a launch writes, arranged so that no two of its programs race."""

import math
from dataclasses import replace

from fuzzer.grammar import loads
from fuzzer.grammar.addresses import disguised, linear, permuted, pointers
from fuzzer.grammar.arithmetic import canonical, condition
from fuzzer.grammar.types import BOOL, I32
from fuzzer.grammar.writer import Axis, Coordinate, Want

_INTEGER_ATOMICS = ("add", "add", "max", "min", "and", "or", "xor")


def _write(writer, operation, address, value, masks):
    operands = [value, *filter(None, [writer.both(masks)])]
    axes = writer.common_axes([address, *operands])
    if operation == "store" and len(axes) < 3 and writer.chance("repeated", 16):
        axes = (*axes, Axis(2))  # Two lanes store one value to each element.
    writer.statement(f"tl.{operation}", axes, writer.spread(address, axes), *operands)


def _orderly(writer, value):
    """An atomic maximum orders floats by their bits, which a NaN or a zero leaves unspecified."""
    return canonical(writer, value) if value.type.is_float else value


class Owned:
    """A buffer in which each element belongs to one program, which may do anything with it.

    It has an element for each point of the space, or along an axis that it drops, for each block.
    """

    is_index = False

    def __init__(self, writer, tiles):
        self._kept = [tile for n, tile in enumerate(tiles) if not writer.chance(f"drops{n}", 8)]
        self.axes = tuple(tile.axis for tile in self._kept)
        order = tiles[::-1] if writer.chance("transposed", 8) else tiles
        extents = [(t.coordinate if t in self._kept else t.block).extent for t in order]
        self._slots = 1 + writer.unruly("interleaved", 8)
        strides = loads.row_major(extents, gap=int(writer.unruly("gap", 5)))
        self._strides = {t: stride * self._slots for t, stride in zip(order, strides, strict=True)}
        self.start = writer.pick("start", *[0] * 12, 1, 4)
        self.size = self.start + loads.span(extents, strides) * self._slots
        self.is_dense = self.size == math.prod(extents)
        # One permutation for the whole launch, since it decides who owns what.
        self._places = {tile: permuted(writer, tile.coordinate) for tile in self._kept}
        self.buffer, self.is_sum = None, False

    @property
    def type(self):
        return self.buffer.type

    def _access(self, writer, may_move):
        """Pointers and masks for this program's elements, at times in another order."""
        terms, masks = [], []
        for n, (tile, stride) in enumerate(self._strides.items()):
            if tile not in self._kept:
                terms += [(tile.block.value, stride)] * (tile.block.limit > 1)
                masks += loads.live_masks(writer, [tile.block])
                continue
            place, coordinate = self._places[tile], tile.coordinate
            if may_move and place is coordinate.value and writer.unruly(f"moves{n}", 4):
                moves = [f"{{0}} ^ {tile.axis.size - 1}"] + ["{0} ^ 1"] * (tile.axis.size > 2)
                steps = (1, tile.axis.size) if tile.is_private else ()
                moves += [f"{{0}} {sign} {step}" for step in steps for sign in "-+"]
                place = writer.apply(writer.pick(f"move{n}", *moves), I32, place)
                masks.append(writer.apply("{0} >= 0", BOOL, place))
                coordinate = Coordinate(place, coordinate.extent, coordinate.limit + tile.axis.size)
            terms.append((place, stride))
            masks += loads.live_masks(writer, [coordinate])
        start = self.start + writer.pick("slot", *range(self._slots))
        offset = disguised(writer, linear(writer, terms, start), self.size)
        base = writer.launch.pointer(self.buffer, may_alias=True)
        return writer.spread(pointers(writer, base, offset), self.axes), masks

    def read(self, writer, want):
        with writer.program.node("read"):
            address, masks = self._access(writer, may_move=True)
            want, type = replace(want, axes=self.axes), self.type
            if other := loads.reinterpreted(writer, type.is_float, type):
                address = writer.apply(f"{{0}}.to(tl.pointer_type({other}))", type, address)
            loaded = loads.masked_load(writer, want, other or type, address, masks, self.is_sum)
            return writer.cast(loaded, type)

    def store_all(self, writer, value):
        address, masks = self._access(writer, may_move=False)
        _write(writer, "store", address, value, masks)

    def write(self, writer, value):
        """A store between barriers, since other threads of the program may touch its elements."""
        with writer.program.node("write"):
            address, masks = self._access(writer, may_move=True)
            if writer.chance("masked", 5):
                want = Want(BOOL, self.axes, 1, is_index=not writer.unruly("by_data", 5))
                masks.append(condition(writer, want, depth=1))
            operation = "store"
            if self.type.bits >= 32 and writer.unruly("atomic", 3):
                kinds = ("max", "min") if self.type.is_float else _INTEGER_ATOMICS
                operation = "atomic_" + writer.pick("kind", *kinds * 3, "xchg")
                value = _orderly(writer, value)
            writer.line("tl.debug_barrier()")
            _write(writer, operation, address, value, masks)
            writer.line("tl.debug_barrier()")


class Shared:
    """A buffer that any program may update anywhere, by atomics of one kind with unused results."""

    is_index = False

    def __init__(self, writer, buffer, axes):
        self.buffer, self.axes, self.type = buffer, axes, buffer.type
        floats = ("add", "add", "max", "min") if buffer.is_small else ("max", "min")
        self._kind = writer.pick("kind", *(floats if self.type.is_float else _INTEGER_ATOMICS))
        self.is_sum = self.type.is_float and self._kind == "add"

    def write(self, writer, value):
        with writer.program.node("write"):
            value = value if self.is_sum else _orderly(writer, value)
            base, size = writer.launch.pointer(self.buffer), self.buffer.size
            want = Want(I32, self.axes, 0, is_spine=False)
            if writer.unruly("anywhere", 4):
                address, masks = loads.anywhere(writer, want, base, size)
            else:
                coordinates = loads.walked(writer, want)
                while math.prod(each.extent for each in coordinates) > size:
                    coordinates.pop(0)
                address, masks = loads.regular(writer, base, coordinates, 0, size)
            if writer.chance("masked", 4):
                by_index = writer.chance("by_index", 2)
                masks.append(condition(writer, want, depth=1, is_index=by_index))
            _write(writer, f"atomic_{self._kind}", address, value, masks)
