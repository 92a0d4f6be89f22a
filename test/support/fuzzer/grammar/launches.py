"""One launch: its grid, how its programs cover their space, its arguments and its options."""

import contextlib
from dataclasses import dataclass

from fuzzer.grammar import promises
from fuzzer.grammar.control import repeated
from fuzzer.grammar.types import BOOL, I32, spelled
from fuzzer.grammar.writer import Axis, Coordinate, Loop, Value, literal

_HARMLESS_OPTIONS = {
    "nvidia": {"num_warps": 1, "num_stages": 1, "enable_fp_fusion": False, "maxnreg": 128},
    "amd": {"num_warps": 2, "num_stages": 1, "enable_fp_fusion": False, "waves_per_eu": 2},
}


@dataclass(frozen=True)
class Tile:
    """How one axis of the space is cut into blocks."""

    axis: Axis
    block: Coordinate
    coordinate: Coordinate
    is_private: bool
    """One program visits every block."""


class Launch:
    def __init__(self, program, feed):
        self.program, self.feed = program, feed
        """`feed` is the buffer that the launch before wrote."""
        self.grid = [1, 1, 1]
        self.written, self.owned = [], []
        self._used, self._parameters, self._scalars = [], {}, []

    @property
    def owes_feed(self):
        """Whether nothing ties this launch to the one before it yet."""
        return self.feed is not None and self.feed not in (*self._used, *self.written)

    def pointer(self, buffer, may_alias=False):
        """The kernel's name for a buffer. It may get a second, for a view that starts later."""
        self._used.append(buffer)
        with self.program.node("alias"):
            if may_alias and buffer.size > 1 and self.program.choices.chance("alias", 12):
                self._parameters[f"{buffer.name}_view"] = f"{buffer.name}[1:]"
                return f"({buffer.name}_view - 1)"
        self._parameters[buffer.name] = buffer.name
        return buffer.name

    def scalar(self, writer, number, type):
        """An argument that holds a number. Triton infers its type, or converts to an annotation."""
        name = self.program.fresh("s")
        if type != I32 or writer.chance("annotated", 4):
            if type.bits in (8, 16) and not type.is_float and writer.chance("wrapped", 4):
                number += 1 << type.bits
            self._parameters[f"{name}: {type}"] = spelled(bool(number) if type == BOOL else number)
            self._scalars.append((type, number))
            return Value(name, type)
        self._parameters[name] = spelled(number)
        return Value(name if number != 1 else f"tl.cast({name}, {type})", type)

    def finish(self, writer):
        program = self.program
        name = program.function(program.fresh("kernel"), self._parameters, writer.lines())
        # Triton builds overflow checks only to drop them, and that is a third of its front end.
        options = {"sanitize_overflow": False}
        for table, one_in in ((_HARMLESS_OPTIONS, 5), (promises.OPTIONS_THAT_CHANGE_VALUES, 40)):
            with program.node("option"):
                if writer.chance("given", one_in):
                    options.update([writer.pick("which", *table[program.vendor].items())])
        arguments = [*self._parameters.values(), *(f"{key}={it!r}" for key, it in options.items())]
        for _ in range(2 if self.owned and writer.chance("twice", 8) else 1):
            program.host.append(f"{name}[{tuple(self.grid)}]({', '.join(arguments)})")
            program.launches.append(promises.Launch(name, options, self._scalars))

        bounded = writer.may_be_bounded or any(buffer.may_be_bounded for buffer in self._used)
        for buffer in self._used:
            buffer.is_read = buffer not in self.written
        for buffer in self.written:
            buffer.is_written = True
            buffer.may_be_bounded |= bounded


@contextlib.contextmanager
def tiled(writer, extents):
    """Cover a space with blocks, and give a `Tile` for each axis. Some may open a loop."""
    with contextlib.ExitStack() as loops:
        walks = []
        for number, extent in enumerate(extents):
            with writer.program.node("tile"):
                walks.append(_Walk(writer, number, extent))
        # Triton allows no `return` inside a loop, so every program id comes first.
        blocks = [walk.by_program(writer, walks) for walk in walks]
        tiles = []
        for walk, block in zip(walks, blocks, strict=True):
            with writer.program.node("walk"):
                block = block or loops.enter_context(walk.by_loop(writer))
                tiles.append(walk.tile(writer, block))
        yield tiles


class _Walk:
    def __init__(self, writer, number, extent):
        self._extent = extent
        self.kind = writer.pick("walk", *["whole"] * 4, *["grid"] * 6, "loop", "loop", "strided")
        whole = 1 << (extent - 1).bit_length()
        sizes = (4, 2, 4, 8, 1) if extent <= 32 else (32, 64, 128)
        sizes = [size for size in sizes if size < extent] * 2 + [whole, 2 * whole]
        self._size = whole if self.kind == "whole" else writer.pick("block", *sizes)
        self._blocks = -(-extent // self._size)
        self._grid_axis = number
        self._style = writer.pick(
            "style", *["plain"] * 6, "flat", "flat", "reversed", "guarded", "masked"
        )

    def by_program(self, writer, walks):
        """The number of this program's block, unless a loop gives it."""
        grid, blocks = writer.launch.grid, self._blocks
        if self.kind == "whole":
            return Coordinate(literal(0, I32), 1, 1)
        if self.kind != "grid":
            return None
        text, limit = f"tl.program_id({self._grid_axis})", blocks
        if self._style == "flat":
            # Axes of this style share the last axis of the grid, as digits.
            text = f"tl.program_id(2) // {grid[2]} % {blocks}"
            grid[2] *= blocks
        else:
            grid[self._grid_axis] = blocks + (self._style in ("guarded", "masked"))
        if self._style == "reversed":
            text = f"tl.num_programs({self._grid_axis}) - 1 - {text}"
        block = writer.let(text, I32)
        if self._style == "guarded":
            with writer.block(f"if {block} >= {writer.bare(blocks)}:"):
                writer.line("return")
        return Coordinate(block, blocks, limit + (self._style == "masked"))

    @contextlib.contextmanager
    def by_loop(self, writer):
        if self.kind == "loop":
            with repeated(writer, self._blocks, counts_as_coordinate=False) as trip:
                yield trip
            return
        name, axis = writer.program.fresh("t"), self._grid_axis
        writer.launch.grid[axis] = writer.pick("programs", 2, 3)
        bounds = f"tl.program_id({axis}), {writer.bare(self._blocks)}, tl.num_programs({axis})"
        with writer.block(f"for {name} in range({bounds}):", Loop()):
            yield Coordinate(Value(name, I32), self._blocks, self._blocks)

    def tile(self, writer, block):
        axis, text = Axis(self._size), f"tl.arange(0, {self._size})"
        if self.kind != "whole":
            text = f"{block.value} * {self._size} + {text}"
            writer.blocks.append(block)
        coordinate = Coordinate(
            writer.let(text, I32, [axis]), self._extent, block.limit * self._size
        )
        writer.coordinates.append(coordinate)
        return Tile(axis, block, coordinate, self.kind in ("whole", "loop"))
