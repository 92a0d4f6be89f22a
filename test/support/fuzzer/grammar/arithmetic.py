"""Productions for leaves and for lanewise operations, guarded wherever Triton leaves them open."""

from fuzzer.grammar.types import BOOL, F32, F64, FLOATS, I32, INTEGERS, TYPES, integer
from fuzzer.grammar.writer import Production, Value, Writer, literal

RELATIONS = ("<", ">", "<=", ">=", "==", "!=")
_MAXIMA = ("tl.maximum({0}, {1})", "tl.minimum({0}, {1})")
BITWISE = ("{0} & {1}", "{0} | {1}", "{0} ^ {1}")
INTEGER_OPS = (*["{0} + {1}"] * 3, "{0} - {1}", "{0} * {1}", "{0} * {1}", *BITWISE, *_MAXIMA)
FLOAT_MAXIMA = (*_MAXIMA, *(each[:-1] + ", tl.PropagateNan.ALL)" for each in _MAXIMA))
_FLOAT_OPS = ("{0} + {1}", "{0} - {1}", "{0} * {1}") * 3 + FLOAT_MAXIMA
_REAL_FUNCTIONS = ("tl.floor", "tl.ceil", "tl.sqrt", "tl.exp", "tl.log", "tl.sin", "tl.erf")


def some_number(writer, type):
    with writer.program.node("c"):
        return writer.pick("number", *type.numbers)


def operand_type(writer, want):
    """Any type, but indices seldom go by way of floats."""
    return writer.pick("type", *((*INTEGERS, *INTEGERS, BOOL, F32) if want.is_index else TYPES))


def binary(writer, template, first, second):
    """Triton computes some ops on bfloat16 in float32, so the type is restored."""
    template = f"({template}).to({first.type})" if first.type.name == "bfloat16" else template
    return writer.apply(template, first.type, first, second)


def canonical(writer, value):
    """A float with no NaN and no zero, since their payload and sign are unspecified."""
    return writer.apply("tl.where(({0} == {0}) & ({0} != 0.0), {0}, 1.0)", value.type, value)


def _visible(values, want):
    return [
        value
        for value in values
        if set(value.axes) <= set(want.axes) and (value.is_index or not want.is_index)
    ]


def constant(writer, want):
    return writer.number(some_number(writer, want.type), want.type)


def coordinate(writer, want):
    return writer.cast(writer.pick("which", *writer.varying(want.axes)).value, want.type)


def earlier_value(writer, want):
    values = _visible(writer.values, want)[::-1]
    alike = [value for value in values if value.type == want.type]
    return writer.cast(writer.pick("which", *alike[:4] * 2, *values[:4]), want.type)


def grid_number(writer, want):
    text = (
        f"tl.{writer.pick('which', 'program_id', 'num_programs')}({writer.pick('axis', 0, 1, 2)})"
    )
    return writer.cast(writer.let(text, I32), want.type)


def operator(writer, want):
    first, second = writer.value(want.first()), writer.value(want.side())
    template = writer.pick("operator", *(_FLOAT_OPS if want.type.is_float else INTEGER_OPS))
    return binary(
        writer, template, *((second, first) if writer.chance("swapped", 3) else (first, second))
    )


def with_constant(writer, want):
    first, second = writer.value(want.first()), constant(writer, want)
    template = writer.pick("operator", *(_FLOAT_OPS if want.type.is_float else INTEGER_OPS))
    return binary(
        writer, template, *((second, first) if writer.chance("swapped", 4) else (first, second))
    )


def division(writer, want):
    type, first = want.type, writer.value(want.first())
    # A divisor is never 0, and never the -1 that would overflow the lowest integer.
    if writer.chance("varying", 3):
        template = (
            "tl.where(({0} == 0) | ({0} == -1), 3, {0})"
            if type.is_signed
            else "tl.where({0} == 0, 3, {0})"
        )
        second = writer.apply(template, type, writer.value(want.side()))
    else:
        numbers = [each for each in type.numbers if each not in (0, -1)]
        second = writer.number(writer.pick("divisor", *numbers[1:]), type)
    operator = writer.pick("operator", *(("/", "/", "/", "%") if type.is_float else ("//", "%")))
    return writer.apply(f"({{0}} {operator} {{1}}).to({type})", type, first, second)


def shift(writer, want):
    type, first = want.type, writer.value(want.first())
    if writer.chance("varying", 4):
        count = writer.apply(f"{{0}} & {type.bits - 1}", type, writer.value(want.side()))
    else:
        count = writer.number(
            writer.pick("count", 1, 2, 3, type.bits // 2, type.bits - 2, type.bits - 1), type
        )
    return writer.apply(f"{{0}} {writer.pick('operator', '>>', '<<')} {{1}}", type, first, count)


def unary(writer, want):
    templates = ["-{0}", "tl.abs({0})"] + ["~{0}"] * 2 * (not want.type.is_float)
    return writer.apply(writer.pick("operator", *templates), want.type, writer.value(want.first()))


def high_product(writer, want):
    operands = writer.value(want.first()), writer.value(want.side())
    return writer.apply("tl.umulhi({0}, {1})", want.type, *operands)


def real_function(writer, want):
    wide = F64 if want.type == F64 else F32
    library = ("libdevice.rint", "libdevice.round") if writer.program.vendor == "nvidia" else ()
    function = writer.pick("function", *_REAL_FUNCTIONS, *library)
    operand = writer.cast(writer.value(want.first()), wide)
    return writer.cast(writer.apply(function + "({0})", wide, operand), want.type)


def ternary(writer, want):
    first = writer.value(want.first())
    if writer.chance("fma", 2):
        others = [writer.value(want.side()) for _ in range(2)]
        return writer.apply("tl.fma({0}, {1}, {2})", want.type, first, *others)
    low, high = writer.pick("limits", (-1.0, 1.0), (-128.0, 127.0), (0.0, 6.0), (-0.5, 300.0))
    return writer.apply(f"tl.clamp({{0}}, {low}, {high}).to({want.type})", want.type, first)


def comparison(writer, want):
    type = operand_type(writer, want)
    first = writer.value(want.first(type=type))
    second = writer.value(want.side(type=type))
    return writer.apply(f"{{0}} {writer.pick('relation', *RELATIONS)} {{1}}", BOOL, first, second)


def condition(writer, want, **changes):
    """A boolean that is likely to go both ways."""
    want = want.side(type=BOOL, is_spine=True, **changes)
    with writer.program.node("if"):
        varying = writer.varying(want.axes)
        if want.is_index and varying and not writer.chance("general", 4):
            coordinate = writer.pick("coordinate", *varying)
            threshold = writer.bare(writer.pick("threshold", *range(1, coordinate.extent)[:16], 0))
            left = writer.pick("left", *["{0}"] * 4, "{0} % 2", "{0} % 3", "{0} * 2")
            template = f"{left} {writer.pick('relation', *RELATIONS)} {{1}}"
            return writer.apply(template, BOOL, coordinate.value, threshold)
        return writer.value(want) if writer.chance("any", 3) else comparison(writer, want)


def selection(writer, want):
    sides = writer.value(want.first()), writer.value(want.side())
    mask = condition(writer, want, is_index=want.is_index or writer.chance("by_index", 2))
    return writer.apply("tl.where({0}, {1}, {2})", want.type, mask, *sides)


def conversion(writer, want):
    operand = writer.value(want.first(type=operand_type(writer, want)))
    narrows = operand.type == F32 and want.type.is_float and want.type.bits == 16
    if narrows and writer.chance("towards_zero", 4):
        return writer.apply(
            f'{{0}}.to({want.type}, fp_downcast_rounding="rtz")', want.type, operand
        )
    return writer.cast(operand, want.type)


def through_fp8(writer, want):
    fp8 = writer.pick("type", "tl.float8e5", "tl.float8e4nv")
    operand = writer.cast(writer.value(want.first()), F32)
    return writer.cast(writer.apply(f"{{0}}.to({fp8}).to(tl.float32)", F32, operand), want.type)


def bit_cast(writer, want):
    bits = want.type.bits
    types = [integer(bits), integer(bits, signed=False), *(t for t in FLOATS if t.bits == bits)]
    operand = writer.value(want.first(type=writer.pick("type", *types)))
    operand = canonical(writer, operand) if operand.type.is_float else operand
    return writer.apply(f"{{0}}.to({want.type}, bitcast=True)", want.type, operand)


def call(writer, want):
    """A function of its own. One that is not inlined takes scalars only."""
    noinline = writer.chance("noinline", 2)
    axes = () if noinline else want.axes
    arguments = writer.value(want.first(axes=axes)), writer.value(want.side(axes=()))
    callee = Writer(writer.program, writer.productions)
    callee.values = [
        Value(name, value.type, value.axes) for name, value in zip("xy", arguments, strict=True)
    ]
    inner = want.side(axes=arguments[0].axes, is_index=True, is_spine=True, depth=1)
    if writer.chance("returns_early", 2):
        relation = writer.pick("relation", *RELATIONS)
        with callee.block(f"if y {relation} {literal(some_number(writer, want.type), want.type)}:"):
            if writer.chance("nested", 2):
                with callee.block("if y > y * y:"):
                    callee.line(f"return {callee.full(inner)}")
                callee.line(f"x = {callee.full(inner)}")
            else:
                callee.line(f"return {callee.full(inner)}")
    callee.line(f"return {callee.full(inner)}")
    writer.may_be_bounded |= callee.may_be_bounded
    name = writer.program.function(writer.program.fresh("function"), "xy", callee.lines(), noinline)
    is_index = all(each.is_index for each in arguments)
    return writer.let(f"{name}({arguments[0]}, {arguments[1]})", want.type, inner.axes, is_index)


def _has_coordinate(writer, want):
    return writer.varying(want.axes)


def _is_index_leaf(writer, want):
    return want.is_index or not want.is_spine


def _is_integer(_, want):
    return not want.type.is_float and want.type != BOOL


def _is_float(_, want):
    return want.type.is_float


def _may_be_constant(writer, want):
    varying = _has_coordinate(writer, want) or _visible(writer.values, want)
    return not want.is_spine or (want.is_index and not varying)


PRODUCTIONS = [
    Production(constant, 2, _may_be_constant, is_leaf=True),
    Production(
        coordinate, 4, lambda *both: _is_index_leaf(*both) and _has_coordinate(*both), is_leaf=True
    ),
    Production(
        earlier_value,
        3,
        lambda writer, want: _is_index_leaf(writer, want) and _visible(writer.values, want),
        is_leaf=True,
    ),
    Production(
        grid_number,
        1,
        lambda writer, want: writer.launch and want.is_index and writer.program.is_unruly,
        is_leaf=True,
    ),
    Production(operator, 14),
    Production(with_constant, 10),
    Production(conversion, 10),
    Production(selection, 4),
    Production(unary, 3),
    Production(comparison, 14, lambda _, want: want.type == BOOL),
    Production(division, 6, lambda _, want: want.type != BOOL),
    Production(shift, 4, _is_integer),
    Production(high_product, 1, lambda *both: _is_integer(*both) and both[1].type.bits >= 32),
    Production(bit_cast, 2, lambda _, want: want.type != BOOL),
    Production(real_function, 4, _is_float),
    Production(ternary, 3, _is_float),
    Production(through_fp8, 1, _is_float),
    Production(call, 1, lambda writer, _: writer.launch),
]
