"""Productions that combine lanes or move them: reductions, scans, reshapes, joins and splits."""

import math
from dataclasses import replace

from fuzzer.grammar import sums
from fuzzer.grammar.arithmetic import canonical
from fuzzer.grammar.combiners import float_combiner, integer_combiner
from fuzzer.grammar.types import BOOL, I32, INTEGERS
from fuzzer.grammar.writer import Axis, Production, shape


def _combined(writer, want, may_scan=False):
    """An operand, and the template of a combiner that is lawful on its values."""
    with writer.program.node("combine"):
        if not want.type.is_float:
            return writer.full(want), integer_combiner(writer, want.type)
        stays_exact = want.type.bits > 16 or max(shape(want.axes)) <= 32
        if stays_exact and writer.chance("sum", 3):
            return writer.spread(sums.small(writer, want), want.axes), "{0} + {1}"
        operand = writer.full(want)
        template, allows_nan = float_combiner(writer, want.type)
        return operand if allows_nan else canonical(writer, operand), template


def _function(writer, parameters, *results):
    name = writer.program.fresh("combine")
    return writer.program.function(name, parameters, [f"return {', '.join(results)}"])


def _reduced(writer, want, position):
    """Reduce the axis at a position of a new value."""
    axes = want.axes[:position] + want.axes[position + 1 :]
    operand, template = _combined(writer, want)
    form = writer.pick("form", *["own"] * 8, "library", "library", "pair")
    is_index, along = operand.is_index, position if axes or writer.chance("by_axis", 2) else None
    if form == "library":
        integers = ["sum", "xor_sum", "reduce_or"] if not want.type.is_float else []
        function = writer.pick("function", "max", "min", *integers * 2)
        text = f"tl.{function}({operand}, {along}).to({want.type})"
    elif form == "pair":
        other, second = _combined(writer, want.side(type=writer.pick("other", *INTEGERS, BOOL)))
        results = template.format("a", "c"), second.format("b", "d")
        if not want.type.is_float and writer.unruly("keyed", 2):
            # The first value goes with the highest key. Equal keys combine their values.
            results = f"tl.where(b == d, {results[0]}, tl.where(b > d, a, c))", "tl.maximum(b, d)"
        is_index &= other.is_index
        function = _function(writer, "abcd", *results)
        text = f"tl.reduce(({operand}, {other}), {position}, {function})[0]"
    else:
        function = _function(writer, "ab", template.format("a", "b"))
        text = f"tl.reduce({operand}, {along}, {function})"
    return writer.let(text, want.type, axes, is_index)


def reduction(writer, want):
    """Over an axis of the context, another that is in scope, or a new one."""
    known = [axis for each in writer.coordinates for axis in each.value.axes]
    with writer.scope():
        if known and (len(want.axes) > 2 or writer.chance("known", 2)):
            axis = writer.pick("axis", *reversed(known))
        else:
            axis = writer.new_axis(writer.pick("size", 4, 2, 8, 1, 16))
        others = [each for each in want.axes if each is not axis][-2:]
        position = len(others) - writer.pick("position", *range(len(others) + 1))
        axes = (*others[:position], axis, *others[position:])
        type = writer.pick("type", *[want.type] * 5, BOOL)
        return writer.cast(_reduced(writer, want.first(axes=axes, type=type), position), want.type)


def scan(writer, want):
    operand, template = _combined(writer, want.first())
    template = writer.pick("order", template, template, template, "{0}", "{1}")
    position = writer.pick("position", *range(len(want.axes)))
    function = _function(writer, "ab", template.format(*"ab"))
    text = f"tl.associative_scan({operand}, {position}, {function}, {writer.chance('reverse', 2)})"
    return writer.let(text, want.type, want.axes, operand.is_index)


def reshape(writer, want):
    """The lanes of a tensor of another shape, perhaps transposed first."""
    bits = math.prod(shape(want.axes)).bit_length() - 1
    cuts = sorted(
        writer.pick(f"cut{n}", *range(bits + 1)) for n in range(writer.pick("cuts", 1, 2))
    )
    sizes = tuple(1 << high - low for low, high in zip([0, *cuts], [*cuts, bits], strict=True))
    if writer.chance("new_axes", 3):
        with writer.scope():
            operand = writer.full(want.first(axes=tuple(map(writer.new_axis, sizes))))
        text = operand.text
    else:
        operand = writer.full(want.first())
        text = f"tl.reshape({operand}, {sizes})"
    order = writer.pick(
        "order", *((1, 0), (0, 1)) if len(sizes) == 2 else ((2, 0, 1), (0, 2, 1), (2, 1, 0))
    )
    text = f"tl.reshape(tl.permute({text}, {order}), {shape(want.axes)})"
    return writer.let(text, want.type, want.axes, operand.is_index)


def transpose(writer, want):
    return writer.spread(writer.full(want.first(axes=want.axes[::-1])), want.axes)


def split(writer, want):
    with writer.scope():
        pair = writer.full(want.first(axes=(*want.axes, writer.new_axis(2))))
    text = f"tl.split({pair})[{writer.pick('half', 0, 1)}]"
    return writer.let(text, want.type, want.axes, pair.is_index)


def join(writer, want):
    """Split the last axis into its even and odd lanes, change one half, and join them again."""
    operand = writer.full(want.first())
    axes = (*want.axes[:-1], Axis(want.axes[-1].size // 2))
    pairs = writer.let(f"tl.split(tl.reshape({operand}, {(*shape(axes), 2)}))", want.type)
    halves = [writer.let(f"{pairs}[{n}]", want.type, axes, operand.is_index) for n in (0, 1)]
    with writer.scope():
        writer.values += halves
        changed = writer.full(want.side(axes=axes))
    kept = halves[writer.pick("kept", 0, 1)]
    joined = writer.pick("order", f"{changed}, {kept}", f"{kept}, {changed}")
    text = f"tl.reshape(tl.join({joined}), {shape(want.axes)})"
    return writer.let(text, want.type, want.axes, operand.is_index and changed.is_index)


def gather(writer, want):
    operand = writer.full(want.first())
    position = writer.pick("position", *range(len(want.axes)))
    by_index = want.is_index or not writer.unruly("by_data", 4)
    lanes = writer.full(replace(want.side(type=I32, is_index=by_index, is_spine=True), depth=1))
    text = f"tl.gather({operand}, {lanes} & {want.axes[position].size - 1}, {position})"
    return writer.let(text, want.type, want.axes, operand.is_index and lanes.is_index)


def library(writer, want):
    """Functions that Triton itself writes in terms of the others."""
    operand = writer.full(want.first(type=I32))
    position = writer.pick("position", *range(len(want.axes)))
    template = writer.pick(
        "function",
        f"tl.cumsum({{0}}, {position})",
        *[f"tl.flip({{0}}, {position})"] * (want.axes[position].size > 1),
        f"{{0}} + tl.argmax({{0}}, {position}, keep_dims=True)",
        "tl.randint(7, {0}, 2).to(tl.int32)",
    )
    return writer.cast(writer.apply(template, I32, operand), want.type)


def _has_axes(least):
    return lambda _, want: len(want.axes) >= least


def _is_data(_, want):
    return not want.is_index


PRODUCTIONS = [
    Production(reduction, 16, _is_data),
    Production(reduction, 1, lambda writer, want: want.is_index and writer.program.is_unruly),
    Production(scan, 2, lambda writer, want: want.axes and writer.program.is_unruly),
    Production(reshape, 3, _has_axes(1)),
    Production(transpose, 2, _has_axes(2)),
    Production(split, 2, lambda _, want: len(want.axes) < 3),
    Production(join, 2, lambda _, want: want.axes and want.axes[-1].size > 1),
    Production(library, 1, lambda writer, want: want.axes and writer.program.is_unruly),
    Production(gather, 1, _has_axes(1)),
]
