"""Writes the body of one Triton function, and expands the grammar's productions into it.

A value has named axes. It is asked for in a context, which is a tuple of axes, and may vary along
any of them. Each production answers such a request with a few lines and smaller requests.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fuzzer.grammar.types import BOOL, I32, Type, spelled


@dataclass(eq=False)
class Axis:
    size: int


@dataclass(frozen=True)
class Value:
    text: str
    type: Type
    axes: tuple[Axis, ...] = ()
    is_index: bool = True
    """It depends on no load."""

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Want:
    type: Type
    axes: tuple[Axis, ...]
    depth: int
    is_index: bool = False
    is_spine: bool = True
    """It is reached through first operands only, so its leaf should not be a constant."""

    def first(self, **changes):
        return replace(self, depth=max(self.depth - 1, 0), **changes)

    def side(self, **changes):
        return replace(self, **{"depth": max(self.depth - 1, 0) // 2, "is_spine": False} | changes)


@dataclass(frozen=True)
class Production:
    expand: Callable
    """From the writer and the request to a value."""
    weight: int
    applies: Callable = lambda writer, want: True
    is_leaf: bool = False


@dataclass(frozen=True)
class Coordinate:
    """An int32 that counts from 0 to below `limit`. From `extent` on it is padding."""

    value: Value
    extent: int
    limit: int


@dataclass
class Loop:
    """Lists of lines, which a statement inside may add to in order to carry a value."""

    before: list = field(default_factory=list)
    at_the_end: list = field(default_factory=list)
    trip: Coordinate | None = None


def shape(axes):
    return tuple(axis.size for axis in axes)


class Writer:
    def __init__(self, program, productions):
        self.program, self.productions = program, productions
        self.values, self.coordinates, self.loops = [], [], []
        """Those in scope."""
        self.blocks = []
        """For each axis of the space, the number of the block at hand."""
        self.launch = None
        """The `launches.Launch` of a kernel. A function that a kernel calls has none."""
        self.may_be_bounded = False
        """Whether it holds anything for which the contract allows a bound, such as a float."""
        self._body = self._lines = []

    def pick(self, name, *options):
        """Options need not be numbers or strings: a case records the position."""
        return options[self.program.choices.pick(name, *map(options.index, options))]

    def chance(self, name, one_in):
        return self.program.choices.chance(name, one_in)

    def unruly(self, name, one_in):
        """A chance of something that is likely to be refused."""
        return self.program.is_unruly and self.chance(name, one_in)

    def value(self, want):
        with self.program.node("v"):
            usable = {
                each.expand.__name__: each
                for each in self.productions
                if each.is_leaf == (want.depth == 0) and each.applies(self, want)
            }
            names = [name for name, each in usable.items() for _ in range(each.weight)]
            if want.depth == 0:
                name = self.program.choices.pick("leaf", *names)
            elif (name := self.program.choices.pick_or_omit("op", *names)) is None:
                return self.value(want.first())  # Shrinking replaces an op by its first operand.
            value = usable[name].expand(self, want)
            self.values.append(value)
            return value

    def varying(self, axes=()):
        """The coordinates that take several values, the innermost first."""
        known = reversed(self.blocks + self.coordinates)
        return [each for each in known if each.extent > 1 and set(each.value.axes) <= set(axes)]

    def line(self, text):
        self._lines.append(text)

    def let(self, text, type, axes=(), is_index=True):
        name = self.program.fresh("v")
        self.may_be_bounded |= type.is_float
        self.line(f"{name} = {text}")
        return Value(name, type, tuple(axes), is_index)

    def apply(self, template, type, *operands):
        """A lanewise expression, with `{0}` and so on for its operands, which it broadcasts."""
        axes = self.common_axes([each for n, each in enumerate(operands) if f"{{{n}}}" in template])
        text = template.format(*(aligned(each, axes) for each in operands))
        return self.let(text, type, axes, all(each.is_index for each in operands))

    def statement(self, function, axes, *operands):
        self.line(f"{function}({', '.join(aligned(each, axes) for each in operands)})")

    def common_axes(self, values):
        widest = max((value.axes for value in values), key=len)
        return tuple(dict.fromkeys([*widest, *(axis for each in values for axis in each.axes)]))

    def spread(self, value, axes):
        """The value with exactly these axes."""
        if value.axes == axes:
            return value
        text = aligned(value, axes)
        text = text if len(value.axes) == len(axes) else f"tl.broadcast_to({text}, {shape(axes)})"
        return self.let(text, value.type, axes, value.is_index)

    def full(self, want):
        return self.spread(self.value(want), want.axes)

    def number(self, number, type=I32):
        """A known number: a literal, or at times an argument, which Triton cannot fold."""
        with self.program.node("n"):
            if self.launch and self.chance("passed", 3):
                return self.launch.scalar(self, number, type)
        return literal(number, type)

    def bare(self, number, type=I32):
        """Like `number`, but an int32 literal is a Python number, which Triton reads faster."""
        value = self.number(number, type)
        return Value(str(number), type) if value == literal(number, I32) else value

    def cast(self, value, type):
        """Floats are first brought into the range of an integer type, where it is defined."""
        if value.type == type:
            return value
        if type == BOOL:
            with self.program.node("bool"):
                template = self.pick("test", "{0}.to(tl.int1)", "{0} > 1", "{0} < 2")
            return self.apply(template, type, value)
        if value.type.is_float and not type.is_float:
            low, high = float(max(type.lowest, -1 << 14)), float(min(type.highest, 1 << 14))
            with self.program.node("range"):
                template = self.pick(
                    "guard",
                    f"tl.where(({{0}} >= {low}) & ({{0}} <= {high}), {{0}}, 1.0)",
                    f"tl.minimum(tl.maximum({{0}}, {low}), {high}).to({value.type})",
                    f"tl.maximum(tl.minimum({{0}}, {high}), {low}).to({value.type})",
                )
            value = self.apply(template, value.type, value)
        return self.apply(f"{{0}}.to({type})", type, value)

    def both(self, masks):
        """The conjunction of masks, or None if there are none."""
        if len(masks) < 2:
            return next(iter(masks), None)
        return self.apply(" & ".join(f"{{{n}}}" for n in range(len(masks))), BOOL, *masks)

    def new_axis(self, size):
        """An axis and its coordinate. Use it inside `scope`."""
        axis = Axis(size)
        self.coordinates.append(
            Coordinate(self.let(f"tl.arange(0, {size})", I32, [axis]), size, size)
        )
        return axis

    @contextlib.contextmanager
    def scope(self):
        saved = list(self.values), list(self.coordinates)
        yield
        self.values, self.coordinates = saved

    @contextlib.contextmanager
    def block(self, head, loop=None):
        outer, body = self._lines, []
        if loop:
            outer.append(("", loop.before))
            self.loops.append(loop)
        outer += [head, ("    ", body)]
        self._lines = body
        with self.scope():
            yield
        if loop:
            body.append(("", self.loops.pop().at_the_end))
        if not list(_flattened(body)):
            body.append("pass")
        self._lines = outer

    @property
    def is_at_top_level(self):
        return self._lines is self._body

    def lines(self):
        return list(_flattened(self._body)) or ["pass"]


def _flattened(lines, indent=""):
    for line in lines:
        if isinstance(line, str):
            yield indent + line
        else:
            yield from _flattened(line[1], indent + line[0])


def literal(number, type):
    return Value(f"tl.full((), {spelled(number)}, {type})", type)


def aligned(value, axes):
    """Text for the value with one dimension for each of `axes`, in that order."""
    text, kept = value.text, [axis for axis in axes if axis in value.axes]
    if tuple(kept) != value.axes:
        text = f"tl.permute({text}, {tuple(map(value.axes.index, kept))})"
    if kept and len(kept) < len(axes):
        text += f"[{', '.join(':' if axis in kept else 'None' for axis in axes)}]"
    return text
