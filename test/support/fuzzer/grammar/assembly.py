"""Inline PTX, on single lanes and on packs of them."""

import math

from fuzzer.grammar.types import BF16, F16, F32, I8, I16, I32, I64, U8, U16, U32
from fuzzer.grammar.writer import Production, shape

_LOGIC = ("xor.b{bits} {0}, {1}, {2}", "and.b{bits} {0}, {1}, {2}", "not.b{bits} {0}, {1}")
_ARITHMETIC = (
    *("add.s{bits} {0}, {1}, {2}", "mul.lo.s{bits} {0}, {1}, {2}", "max.u{bits} {0}, {1}, {2}"),
    *("shl.b{bits} {0}, {1}, 3", "shr.s{bits} {0}, {1}, 9", "mov.b{bits} {0}, {2}"),
)
_FLOAT = ("max.{type} {0}, {1}, {2}", "abs.{type} {0}, {1}", "fma.rn.{type} {0}, {1}, {2}, {1}")
_PTX_FLOATS = {F32: "f32", F16: "f16", BF16: "bf16"}
_CONSTRAINTS = {16: "h", 32: "r", 64: "l"}


def inline_assembly(writer, want):
    lanes = math.prod(shape(want.axes))
    pack = writer.pick("pack", *(each for each in (1, 1, 2, 4) if each <= lanes))
    types = [I32, U32, I64, I16, U16, F32, F16, BF16] + [I8, U8] * 2 * (pack == 4)
    type = want.type if want.type in types else writer.pick("type", *types)
    first = writer.value(want.first(type=type))
    first = writer.spread(first, want.axes) if pack > 1 else first
    second = writer.value(want.side(type=type))

    share = min(max(32 // type.bits, 1), pack)
    bits, registers = type.bits * share, pack // share
    # Which lanes share a pack is up to Triton. A merge that moves them is wrong all the same.
    mixes = pack > 1 and writer.unruly("mixes", 2)
    writer.program.hazards += ["mixed-lanes"] * mixes
    integers = _LOGIC + _ARITHMETIC if share == 1 or mixes else _LOGIC
    template = writer.pick("instruction", *(_FLOAT if type.is_float else integers))
    fields = {"bits": bits, "type": _PTX_FLOATS.get(type, "") + "x2" * (share == 2)}
    instructions = [
        template.format(
            f"${n}", f"${registers + (n + mixes) % registers}", f"${2 * registers + n}", **fields
        )
        for n in range(registers)
    ]
    # An output is written before the next inputs are read, so it may not share their register.
    letter = _CONSTRAINTS[bits]
    constraints = ",".join([f"=&{letter}"] * registers + [letter] * 2 * registers)
    arguments = f'"{"; ".join(instructions)};", "{constraints}", [{{0}}, {{1}}], {type}'
    is_pure = not writer.unruly("impure", 8)
    text = f"tl.inline_asm_elementwise({arguments}, {is_pure}, {pack})"
    if pack > min(shape(want.axes), default=1):
        # Triton would move the assembly before a broadcast, and then reject its short operand.
        flat = [
            f"tl.reshape(tl.broadcast_to({{{n}}}, {shape(want.axes)}), {lanes})" for n in (0, 1)
        ]
        text = f"tl.reshape({text.format(*flat)}, {shape(want.axes)})"
    return writer.cast(writer.apply(text, type, first, second), want.type)


PRODUCTIONS = [
    Production(
        inline_assembly,
        4,
        lambda writer, want: writer.program.vendor == "nvidia" and not want.is_index,
    )
]
