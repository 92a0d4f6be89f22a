"""Floats whose sums are exact in any order, and the dots that are made of them."""

from dataclasses import replace

from fuzzer.grammar import loads
from fuzzer.grammar.data import SMALL
from fuzzer.grammar.types import BF16, F16, F32, I8, I32, U8
from fuzzer.grammar.writer import Axis, Production

_SCALED_FORMATS = ("e2m1", "e4m3", "e5m2", "bf16", "fp16")
_HELD_AS = {"e4m3": "tl.float8e4nv", "e5m2": "tl.float8e5", "bf16": BF16, "fp16": F16}


def small(writer, want):
    """A whole number of magnitude at most `SMALL`, as a float."""
    with writer.program.node("small"):
        if writer.launch and not want.is_index and not want.is_spine and writer.chance("loaded", 2):
            return loads.load_new(writer, want, "small")
        number = writer.value(replace(want, type=I32))
        return writer.apply(
            f"(({{0}} & {2 * SMALL - 1}) - {SMALL}).to({want.type})", want.type, number
        )


def term(writer, want):
    """Something to add to a total of 32 bits or more. Thousands of them add up exactly."""
    with writer.program.node("term"):
        form = writer.pick("form", "small", "small", "product", "sum", "dot")
        if form == "dot" and len(want.axes) == 2 and not want.is_index:
            return writer.cast(_float_dot(writer, want), want.type)
        if form == "sum" and len(want.axes) < 3:
            with writer.scope():
                axes = (*want.axes, writer.new_axis(writer.pick("size", 4, 2, 8)))
                terms = writer.spread(small(writer, want.first(axes=axes)), axes)
            text = f"tl.sum({terms}, {len(want.axes)})"
            return writer.let(text, want.type, want.axes, terms.is_index)
        first = small(writer, want.first())
        if form == "product":
            return writer.apply("{0} * {1}", want.type, first, small(writer, want.side()))
        return first


def _operands(writer, want, depth, build):
    """Both sides of a dot. The axes before the last two are its batch."""
    *batch, rows, columns = want.axes
    with writer.scope():
        inner = writer.new_axis(depth)
        wants = want.first(axes=(*batch, rows, inner)), want.side(axes=(*batch, inner, columns))
        return [writer.spread(build(each), each.axes) for each in wants]


def _float_dot(writer, want):
    type = writer.pick("operands", F16, BF16, F32)
    fp8 = writer.pick("fp8", *[""] * 4, ".to(tl.float8e5)", ".to(tl.float8e4nv)")
    depth = 32 if fp8 else writer.pick("depth", 16, 32)
    left, right = _operands(writer, want, depth, lambda w: small(writer, replace(w, type=type)))
    precision = writer.pick("precision", "", ', input_precision="ieee"')
    return writer.let(f"tl.dot({left}{fp8}, {right}{fp8}{precision})", F32, want.axes, False)


def float_dot(writer, want):
    return writer.cast(_float_dot(writer, want), want.type)


def integer_dot(writer, want):
    """Its accumulator never overflows, since GPUs differ in whether that wraps or saturates."""
    writer.may_be_bounded = True  # The compiler need not see that.
    left, right = _operands(writer, want, 32, lambda w: writer.value(replace(w, type=I8)))
    if writer.chance("start", 2):
        start = writer.full(want.side(type=I32))
        text = f"tl.dot({left}, {right}, {start} >> 1, out_dtype=tl.int32)"
    else:  # Without the xor, Triton would take whatever is added next for the accumulator.
        text = f"tl.dot({left}, {right}) ^ 1"
    return writer.cast(writer.let(text, I32, want.axes, False), want.type)


def scaled_dot(writer, want):
    """One side's scales may be huge, as long as those of the other side cancel them."""
    formats = [writer.pick(side, *_SCALED_FORMATS) for side in ("left", "right")]
    # Without an instruction for it, Triton scales each side in 16 bits, and that must stay exact.
    biases = [0, 0, 5, -5] + [-20, 100, 123, -123] * ("fp16" not in formats)
    if {"fp16", "bf16"}.isdisjoint(formats) and not writer.program.emulated:
        biases += [126, -126] * 2
    bias, groups = writer.pick("bias", *biases), writer.pick("groups", 1, 2)
    writer.program.needs_mx |= abs(bias) == 126
    rows, columns = want.axes
    left, left_k = _scaled_side(writer, want.first(), rows, formats[0], groups, bias)
    right, right_k = _scaled_side(writer, want.side(), columns, formats[1], groups, -bias)
    text = f"tl.dot_scaled({left}, {right}, lhs_k_pack={left_k}, rhs_k_pack={right_k})"
    return writer.cast(writer.let(text, F32, want.axes, False), want.type)


def _scaled_side(writer, want, outer, format, groups, bias):
    """The three arguments for one side, and whether its nibbles are packed along K."""
    with writer.program.node("side"), writer.scope():
        packs_outer = format == "e2m1" and outer.size > 1 and writer.chance("packs_outer", 4)
        inner = writer.new_axis(groups * (16 if format == "e2m1" and not packs_outer else 32))
        axes = Axis(outer.size // 2) if packs_outer else outer, inner
        axes = axes if outer is want.axes[0] else axes[::-1]
        if format == "e2m1":
            elements = writer.full(replace(want, type=U8, axes=axes))
        else:
            elements = writer.spread(small(writer, replace(want, type=F32, axes=axes)), axes)
            elements = f"{elements}.to({_HELD_AS[format]})"
            # Triton takes codes as bytes too. It takes none of the fp8 types that are AMD's own.
            if format[0] == "e" and (writer.chance("bytes", 2) or writer.program.vendor == "amd"):
                elements += f".to({U8}, bitcast=True)"
        scales = None
        if bias or format not in ("bf16", "fp16") or writer.chance("scaled", 2):
            scales = writer.full(want.side(type=U8, axes=(outer, writer.new_axis(groups)), depth=0))
            scales = writer.apply(f"({{0}} & 1) + {127 + bias}", U8, scales)
        return f'{elements}, {scales}, "{format}"', not packs_outer


def _is_matrix(_, want):
    return len(want.axes) >= 2 and not want.is_index


PRODUCTIONS = [
    Production(integer_dot, 3, _is_matrix),
    Production(float_dot, 3, _is_matrix),
    Production(scaled_dot, 2, lambda writer, want: len(want.axes) == 2 and not want.is_index),
]
