"""Statements: assignments to variables and to memory, inside branches and loops."""

import contextlib
from dataclasses import replace

from fuzzer.grammar import sums
from fuzzer.grammar.arithmetic import FLOAT_MAXIMA, INTEGER_OPS, binary, condition, operand_type
from fuzzer.grammar.combiners import choice_by_order, integer_combiner
from fuzzer.grammar.places import Shared
from fuzzer.grammar.types import BOOL, I32, I64, INTEGERS
from fuzzer.grammar.writer import Coordinate, Loop, Production, Value, Want, literal

_MOST_LOOPS = 3


class Variable:
    """A name that branches and loops may assign to."""

    def __init__(self, writer, want):
        with writer.program.node("variable"):
            self.type, self.is_index = want.type, want.is_index
            self.is_sum = want.type.is_float and want.type.bits >= 32 and writer.chance("sum", 2)
            self.axes = () if writer.chance("scalar", 5) else want.axes
            start = want.side(
                axes=self.axes, is_spine=want.is_spine and not writer.chance("plain", 3)
            )
            value = sums.small(writer, start) if self.is_sum else writer.value(start)
            self._name = writer.let(writer.spread(value, self.axes), self.type).text

    def read(self, writer, want):
        return writer.let(self._name, self.type, self.axes, self.is_index)

    def write(self, writer, value):
        writer.line(f"{self._name} = {writer.spread(value, self.axes)}")


def _update(writer, place, others, want):
    """A new value for a place, which is likely to depend on its old one."""
    want = replace(want, type=place.type, axes=place.axes, is_index=place.is_index)
    if isinstance(place, Shared):
        return sums.term(writer, want) if place.is_sum else writer.value(want)
    writer.values += [each.read(writer, want) for each in others if isinstance(each, Variable)]
    old = place.read(writer, want)
    writer.values.append(old)
    if place.is_sum:
        template = writer.pick(
            "sum", "{0} + {1}", "{1} + {0}", "{0} - {1}", "tl.fma({1}, 2.0, {0})"
        )
        new = writer.apply(template, place.type, old, sums.term(writer, want))
    elif place.type.is_float:
        # A plain sum of any floats might be reordered, so here a sum is always scaled.
        scaled = ("({0} + {1}) * 0.5", "{0} * {1}", "{1} * -1.5")
        template = writer.pick("float", *FLOAT_MAXIMA, *scaled, *[choice_by_order(writer)] * 2)
        new = binary(writer, template, old, writer.value(want))
    else:
        loose = ["step", "any"] * (place.is_index or not writer.launch.owes_feed)
        form = writer.pick("form", "operator", "operator", "combiner", *loose)
        if place.type == BOOL and writer.chance("narrows", 4):
            new = writer.apply("{0} & {1}", BOOL, old, condition(writer, want, is_index=True))
        elif form == "any":
            new = writer.value(replace(want, is_spine=False))
        elif form == "combiner":
            new = binary(writer, integer_combiner(writer, place.type), old, writer.value(want))
        else:
            step = writer.value(want.side(depth=0, is_index=True) if form == "step" else want)
            new = binary(writer, writer.pick("operator", *INTEGER_OPS), old, step)
    if writer.chance("sometimes", 8):
        return writer.apply(
            "tl.where({0}, {1}, {2})", place.type, condition(writer, want), new, old
        )
    return new


def statement(writer, places, want):
    with writer.program.node("s"):
        may_branch = bool(writer.varying()) or writer.program.is_unruly
        forms = ["assign"] * 5 + (["pair"] + ["branch"] * may_branch) * bool(want.depth)
        forms += ["loop"] * 2 * (want.depth > 0 and len(writer.loops) < _MOST_LOOPS)
        form = writer.program.choices.pick_or_omit("form", *forms)
        if form == "pair":
            statement(writer, places, want.first())
            statement(writer, places[::-1], want.side())
        elif form == "branch":
            _branch(writer, places, want)
        elif form == "loop":
            _loop(writer, places, want)
        elif form is None and want.depth:
            statement(writer, places, want.first())
        else:
            place, *others = places
            with writer.scope():
                place.write(writer, _update(writer, place, others, want.first()))


def _branch(writer, places, want):
    by_data = not writer.varying() or writer.chance("by_data", 4)
    by_data &= all(isinstance(place, Variable) for place in places) or writer.unruly("stores", 2)
    by_data &= not any(place.is_index for place in places)
    test = condition(writer, want, axes=(), is_index=not by_data)
    with writer.block(f"if {test}:"):
        statement(writer, places, want.first())
    if writer.chance("else", 2):
        with writer.block("else:"):
            statement(writer, places[::-1], want.side())


def _loop(writer, places, want):
    trips = writer.pick("trips", *[2, 3, 2, 3, 4, 5] * 4, 1, 1, 0, 18, 18)
    trips = min(trips, 3) if writer.loops else trips
    by_data = not any(place.is_index for place in places) and writer.unruly("by_data", 16)
    if by_data or (writer.varying() and writer.chance("uneven", 4)):
        depth = 0 if by_data else writer.pick("depth", 0, 0, 1)
        count = writer.value(Want(I32, (), depth, is_index=not by_data))
        count, trips = writer.apply("{0} & 3", I32, count), 3
    else:
        count = None
    with repeated(writer, trips, count):
        statement(writer, places, want.first())
        if len(places) > 1:
            statement(writer, places[::-1], want.side())


@contextlib.contextmanager
def repeated(writer, trips, count=None, counts_as_coordinate=True):
    """A loop of `trips` trips, or of `count` if that is given and no larger. Gives the trip."""
    with writer.program.node("loop"):
        form = writer.pick("form", *["for"] * 8, *["while"] * 4, "static")
        form = "doubling" if writer.unruly("doubling", 10) else form
        if form == "static" and (count or trips > 3):
            form = "for"
        loop, name = Loop(), writer.program.fresh("t")
        head, trip, counter = _HEADS[form](writer, loop, name, trips, count)
    with writer.block(head, loop):
        loop.trip = Coordinate(writer.let(trip, I32), max(trips, 1), max(trips, 1))
        writer.coordinates += [loop.trip] * counts_as_coordinate
        writer.values.append(counter)
        yield loop.trip


def _counted(writer, name, type, trips, count, wraps=False):
    """The start, the end and the step of a counter, and its trip. It may end at its type's edge."""
    step = writer.pick("step", 1, 1, 1, 2, 3, -1, -2)
    span = trips * step
    low, high = type.lowest - min(span + step, 0) + 1, type.highest - max(span + step, 1)
    edges = (type.highest - 1,) if wraps else (low, high)
    start = writer.pick("start", 0, 0, 0, 1, 5, -3, *edges)
    start = start if wraps else min(max(start, low), high)
    first = writer.bare(type.wrap(start), type)
    if count is None:
        end = writer.bare(type.wrap(start + span), type)
    else:
        end = writer.apply(f"{{0}} + ({{1}} * {step}).to({type})", type, first, count)
    distance = f"{name} - {first}" if step > 0 else f"{first} - {name}"
    trip = name if (start, step) == (0, 1) else f"({distance})"
    trip += ".to(tl.int32)" * (type != I32) + f" // {abs(step)}" * (abs(step) > 1)
    return first, end, step, trip


def _for(writer, loop, name, trips, count):
    type = writer.pick("type", I32, I32, I32, I64)
    first, end, step, trip = _counted(writer, name, type, trips, count)
    function = writer.pick("range", "range(", "range(", "tl.range(")
    step = writer.bare(step, type) if step > 0 else step
    return f"for {name} in {function}{first}, {end}, {step}):", trip, Value(name, type)


def _while(writer, loop, name, trips, count):
    types = [each for each in INTEGERS if each.is_signed or writer.program.is_unruly]
    type = writer.pick("type", *[I32] * 6, *types)
    test = "!=" if writer.unruly("unequal", 6) else writer.pick("test", "<", "<", "<=")
    first, end, step, trip = _counted(writer, name, type, trips, count, wraps=test == "!=")
    loop.before.append(f"{name} = tl.cast({first}, {type})")
    loop.at_the_end.append(f"{name} {'+' if step > 0 else '-'}= {abs(step)}")
    left, right = (name, end) if step > 0 else (end, name)
    text = f"{left} + 1 <= {right}" if test == "<=" else f"{left} {test} {right}"
    text = f"{right} > {left}" if test == "<" and writer.chance("mirrored", 3) else text
    return f"while {text}:", trip, Value(name, type)


def _doubling(writer, loop, name, trips, count):
    trip = writer.program.fresh("t")
    loop.before += [f"{name} = {literal(1, I32)}", f"{trip} = {literal(0, I32)}"]
    loop.at_the_end += [f"{name} *= 2", f"{trip} += 1"]
    if count is None and trips <= 3:
        return f"while {name} < {1 << trips}:", trip, Value(name, I32)
    return f"while {trip} < {count or trips}:", trip, Value(name, I32)


def _static(writer, loop, name, trips, count):
    trip = f"tl.full((), {name}, tl.int32)"
    return f"for {name} in tl.static_range({trips}):", trip, Value(trip, I32)


_HEADS = {"for": _for, "while": _while, "doubling": _doubling, "static": _static}


def _variables(writer, want):
    variables = [Variable(writer, want)]
    if writer.chance("two", 4):
        type = writer.pick("type", want.type, operand_type(writer, want))
        is_index = want.is_index or (type != BOOL and writer.chance("index", 2))
        variables.append(Variable(writer, want.side(type=type, is_index=is_index)))
    return variables


def loop(writer, want):
    variables = _variables(writer, want)
    _loop(writer, variables, replace(want, depth=want.depth + 1))
    return variables[0].read(writer, want)


def branch(writer, want):
    variables = _variables(writer, want)
    _branch(writer, variables, replace(want, depth=want.depth + 1))
    return variables[0].read(writer, want)


PRODUCTIONS = [
    Production(loop, 9, lambda writer, _: writer.launch and len(writer.loops) < _MOST_LOOPS),
    Production(branch, 3, lambda writer, _: writer.launch),
]
