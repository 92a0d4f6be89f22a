"""Strings launches together, each reading or updating what the one before it wrote."""

import math

from fuzzer.grammar import arithmetic, assembly, control, lanes, loads, sums
from fuzzer.grammar.launches import Launch, tiled
from fuzzer.grammar.places import Owned, Shared
from fuzzer.grammar.program import Output, Program
from fuzzer.grammar.types import BOOL, TYPES
from fuzzer.grammar.writer import Want, Writer

_PRODUCTIONS = [
    production
    for module in (loads, arithmetic, lanes, sums, assembly, control)
    for production in module.PRODUCTIONS
]
_EXTENTS = (*(4, 8, 8, 16, 3, 5, 6, 12) * 2, 2, 1)


def generate(choices):
    program, feed = Program(choices), None
    extents = _space(program, "space")
    for _ in range(choices.pick("launches", 4, *[2] * 12, *[3] * 3)):
        with program.node("k"):
            stage = choices.pick_or_omit("stage", *["new"] * 6, "update", "update", "atomic")
            if stage is None:
                continue
            if choices.chance("respaced", 8):
                extents = _space(program, "space")
            elif feed and feed.size < math.prod(extents) and choices.chance("narrowed", 2):
                extents = [feed.size]
            if feed and choices.chance("cleared", 12):
                _clear(program)
            feed = _launch(program, feed, extents, stage)
    if feed is None:  # Shrinking has omitted them all.
        with program.node("k"):
            _launch(program, None, extents, "new")
    for number, buffer in enumerate(program.buffers):
        is_new = buffer.is_written and not buffer.is_argument
        if is_new and (not buffer.is_read or choices.chance(f"returned{number}", 5)):
            program.results.append(Output(buffer))
    # A launch that merges with none is emitted afresh, and so checked, only if a tile is forced.
    choices.pick("settings.forced", False, True, True)
    return program


def _space(program, name):
    rank = program.choices.pick(f"{name}.rank", *[1] * 18, *[2] * 12, 0)
    extents = [program.choices.pick(f"{name}.extent{axis}", *_EXTENTS) for axis in range(rank)]
    if extents and program.choices.chance(f"{name}.long", 16):  # Longer than an emitted block.
        extents[-1] = program.choices.pick(f"{name}.length", 70, 128, 300, *[1100] * (rank == 1))
    return extents


def _clear(program):
    """The host sets a part of a buffer to zero, between two launches."""
    buffer = program.choices.pick_from("buffer", program.buffers)
    part = program.choices.pick("part", ":", "1:", ":2", "::2")
    program.host.append(f"{buffer.name}[{part}].zero_()")


def _launch(program, feed, extents, stage):
    """Write one kernel and its launch, and give the buffer that the next one should read."""
    writer = Writer(program, _PRODUCTIONS)
    launch = writer.launch = Launch(program, feed)
    depth = writer.pick("depth", 1, 2, 2, 2, 3, 3)
    with tiled(writer, extents) as tiles:
        stages = [stage] + [writer.pick("second", "new", "update", "atomic")] * writer.chance(
            "two", 5
        )
        places = []
        for each in stages:
            with program.node("place"):
                places.append(_place(writer, tiles, each))
                launch.written.append(places[-1].buffer)
        updated = [place for place, each in zip(places, stages, strict=True) if each != "new"]
        if writer.is_at_top_level and "new" not in stages and writer.chance("returns", 8):
            test = arithmetic.condition(writer, Want(BOOL, (), 1, is_index=True))
            with writer.block(f"if {test}:"):
                writer.line("return")
        for place in places:
            with program.node("place"):
                if place not in updated:
                    place.store_all(writer, writer.value(Want(place.type, place.axes, depth)))
                    depth = 1
        if updated:
            control.statement(writer, updated, Want(BOOL, (), depth + 1))
    for place in places:
        place.buffer.is_small = False
    launch.finish(writer)
    return places[0].buffer


def _place(writer, tiles, stage):
    program, launch = writer.program, writer.launch
    owned = Owned(writer, tiles) if stage != "atomic" else None
    size = owned.size if owned else writer.pick("size", 4, 1, 8, 16, 6)
    types = [each for each in TYPES if owned or each.bits >= 32]
    known = [
        buffer
        for buffer in reversed(program.buffers)
        if buffer.size >= size and buffer.type in types and buffer not in launch.written
    ]
    if stage == "new":
        known = [buffer for buffer in known if buffer is not launch.feed]
    if known and writer.chance("known", 8 if stage == "new" else 2):
        buffer = writer.pick("buffer", *[launch.feed] * 8 * (launch.feed in known), *known)
    else:
        contents = writer.pick("contents", "zeros", "mixed", "mixed", "small")
        if stage == "new" and owned.is_dense and not writer.chance("filled", 6):
            contents = "empty"
        buffer = program.buffer(writer.pick("type", *types), size, contents)
    if owned is None:
        return Shared(writer, buffer, tuple(tile.axis for tile in tiles))
    owned.buffer, buffer.start = buffer, owned.start
    if stage == "update":
        owned.is_sum = buffer.is_small and buffer.type.is_float and buffer.type.bits >= 32
        launch.owned.append(owned)
    return owned
