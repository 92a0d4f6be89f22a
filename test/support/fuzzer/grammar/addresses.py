"""Index arithmetic: ways to write a known offset, and ways to keep an unknown one in bounds."""

import math

from fuzzer.grammar.arithmetic import some_number
from fuzzer.grammar.types import BOOL, F32, I32, I64, INTEGERS, U64, integer
from fuzzer.grammar.writer import literal


def linear(writer, terms, start=0):
    """The sum of values times their strides, in int32."""
    operands, parts = [], [str(start)] * bool(start)
    for value, stride in terms:
        parts.append(f"{{{len(operands)}}}")
        operands.append(value)
        if stride != 1:
            parts[-1] += f" * {writer.bare(stride)}"
    if not operands:
        return literal(start, I32)
    return operands[0] if parts == ["{0}"] else writer.apply(" + ".join(parts), I32, *operands)


def disguised(writer, offset, limit):
    """An offset from 0 to below `limit`, often by way of another type or of a wrap-around."""
    with writer.program.node("disguise"):
        if not writer.chance("disguised", 4):
            return offset
        type = writer.pick("type", I64, *(each for each in INTEGERS if each.highest >= limit))
        number = some_number(writer, type)
        odd, divisor = number | 1, writer.pick("divisor", 2, 3, 4)
        bits = max(type.bits - 1 - limit.bit_length(), 0)
        template, *numbers = writer.pick(
            "form",
            ("{0}",),
            ("{0} + {1} - {2}", number, number),
            ("{0} + {1} + {2}", number, -number),
            ("{1} - ({2} - {0})", number, number),
            ("{0} * {1} * {2}", odd, pow(odd, -1, 1 << type.bits)),
            ("{0} * {1} - {0} * {2}", number + 1, number),
            ("{0} ^ {1} ^ {2}", number, number),
            ("{0} << {1} >> {2}", bits, bits),
            ("{0} // {1} * {1} + {0} % {1}", divisor),
            ("tl.minimum({0}, {1})", type.highest),
            ("tl.where({0} + {1} == {2}, 0, {0})", number, number),
            (
                f"({{0}} + {{1}}).to({integer(max(type.bits // 2, 16))})",
                3 << max(type.bits // 2, 16),
            ),
            (f"{{0}}.to({F32}).to({type})",),
        )
        if limit >= 1 << 15 and ".to" in template:
            return offset
        operands = [writer.number(type.wrap(each), type) for each in numbers]
        return writer.apply(f"({template}).to({type})", type, writer.cast(offset, type), *operands)


def permuted(writer, coordinate):
    """A function of a coordinate that is one to one below its extent, and stays in its limit."""
    value, extent = coordinate.value, coordinate.extent
    with writer.program.node("permute"):
        forms = [f"({{0}} + {writer.pick('turn', 1, 2, 5)}) % {extent}"]
        forms += [f"{extent - 1} - {{0}}"] * 2 * (coordinate.limit == extent)
        forms += [f"{{0}} * 3 % {extent}"] * (math.gcd(extent, 3) == 1)
        if extent % 2 == 0:
            forms += ["{0} ^ 1", f"{{0}} % 2 * {extent // 2} + {{0}} // 2 % {extent // 2}"]
        if not writer.chance("permuted", 10):
            return value
        return writer.apply(writer.pick("form", *forms), I32, value)


def in_bounds(writer, offset, size):
    """Any integer as an offset into `size` elements, and the mask that this needs, if any."""
    with writer.program.node("bound"):
        if offset.type.highest < size:
            offset = writer.cast(offset, I32)
        type = offset.type
        form = writer.pick("form", "mask", "mask", "unsigned", "remainder", "bits", "clamp")
        if form == "mask":
            return offset, writer.apply(f"({{0}} >= 0) & ({{0}} < {size})", BOOL, offset)
        if form == "unsigned":
            return offset, writer.apply(f"{{0}}.to({I64}).to({U64}) < {size}", BOOL, offset)
        template = {
            "remainder": f"tl.abs({{0}} % {size})",
            "bits": f"{{0}} & {(1 << size.bit_length() - 1) - 1}",
            "clamp": f"tl.minimum(tl.maximum({{0}}, 0), {size - 1}).to({type})",
        }[form]
        return writer.apply(template, type, offset), None


def pointers(writer, base, offset):
    """The sum of a pointer and an offset. A wide constant may be moved from one to the other."""
    with writer.program.node("pointer"):
        if writer.chance("displaced", 24):
            number = some_number(writer, I64)
            moved = writer.apply(
                "{0} - {1}", I64, writer.cast(offset, I64), writer.number(number, I64)
            )
            return writer.apply(f"{base} + {literal(number, I64)} + {{0}}", offset.type, moved)
        return writer.apply(f"{base} + {{0}}", offset.type, offset)
