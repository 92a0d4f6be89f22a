"""Integer arithmetic, logic and moves."""

from __future__ import annotations

import numpy as np

from opt_fuse.runtime.emulator import bits
from opt_fuse.runtime.emulator.bits import UNSIGNED, pack, unpack
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.ptx.syntax import Instruction, Operand, bits_of
from opt_fuse.runtime.emulator.ptx.table import INTEGER, instruction
from opt_fuse.runtime.emulator.ptx.threads import Threads, dtype_of

_CARRY = "%carry"


def _quotient(a: Array, b: Array) -> Array:
    """Toward zero. What a zero divisor gives is the machine's choice."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


OPERATIONS: dict[str, bits.Function] = {
    **bits.BINARY,
    "not": np.invert,
    "cnot": np.logical_not,
    "neg": np.negative,
    "abs": np.abs,
    "div": _quotient,
    "rem": lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)),
    "popc": np.bitwise_count,
}


@instruction("add sub neg abs div rem cnot popc", INTEGER)
@instruction("and or xor not", f"{INTEGER}|pred")
@instruction("min max", INTEGER, "relu")
def _plain(threads: Threads, op: Instruction) -> None:
    result, *sources = op.operands
    value = OPERATIONS[op.name](*(threads.integers(each, op.types[0]) for each in sources))
    threads.put(result, np.maximum(value, 0) if op.modifiers else value)


@instruction("add", "[su]16x2")
@instruction("min max", "[su]16x2", "relu")
def _packed(threads: Threads, op: Instruction) -> None:
    result, a, b = op.operands
    halves = map(OPERATIONS[op.name], *(threads.elements(each, op.types[0]) for each in (a, b)))
    threads.put(result, pack([np.maximum(half, 0) if op.modifiers else half for half in halves]))


@instruction("add.sat sub.sat", "s32")
def _saturating(threads: Threads, op: Instruction) -> None:
    a, b = (threads.integers(each, "s32").astype(np.int64) for each in op.operands[1:])
    threads.put(op.operands[0], OPERATIONS[op.name](a, b).clip(-(2**31), 2**31 - 1))


@instruction("add.cc sub.cc addc subc", INTEGER, "cc")
def _with_carry(threads: Threads, op: Instruction) -> None:
    _add_with_carry(threads, op, *(threads.bits(x, bits_of(op.types[0])) for x in op.operands[1:]))


def _add_with_carry(threads: Threads, op: Instruction, a: Array, b: Array) -> None:
    before = threads.registers.get(_CARRY, np.zeros((1, 1), bool))
    carry = before & op.name.endswith("c")
    if op.name.startswith("sub"):
        total, after = a - b - carry, (a < b) | (a == b) & carry
    else:
        total = a + b + carry
        after = (total < a) | (total == a) & carry
    if "cc" in op.modifiers:
        mask = threads.mask
        threads.registers[_CARRY] = after if mask is None else np.where(mask, after, before)
    threads.put(op.operands[0], total)


@instruction("mul", INTEGER, "lo hi wide")
@instruction("mad madc", INTEGER, "lo hi wide cc")
def _multiply(threads: Threads, op: Instruction) -> None:
    a, b = (threads.integers(each, op.types[0]) for each in op.operands[1:3])
    if "lo" in op.modifiers:
        product = a * b
    elif a.itemsize == 8:
        product = _upper_product(a, b)
    else:
        wide = dtype_of(f"{op.types[0][0]}{16 * a.itemsize}")
        product = a.astype(wide) * b.astype(wide)
        if "hi" in op.modifiers:
            product = unpack(product, 2)[1]
    width = 8 * product.itemsize
    product = product.view(UNSIGNED[width])
    if op.name == "mul":
        threads.put(op.operands[0], product)
    elif op.name == "mad" and "cc" not in op.modifiers:
        threads.put(op.operands[0], product + threads.bits(op.operands[3], width))
    else:
        _add_with_carry(threads, op, product, threads.bits(op.operands[3], width))


def _upper_product(a: Array, b: Array) -> Array:
    x, y, low = a.view(np.uint64), b.view(np.uint64), 0xFFFFFFFF
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    upper: Array = (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)
    return upper - (a < 0) * y - (b < 0) * x


@instruction("mul24 mad24", "[su]32", "lo hi")
def _multiply_24(threads: Threads, op: Instruction) -> None:
    a, b = (threads.integers(each, op.types[0]) << 8 >> 8 for each in op.operands[1:3])
    product = a.astype(np.int64) * b >> (16 if "hi" in op.modifiers else 0)
    threads.put(op.operands[0], sum((threads.bits(x, 32) for x in op.operands[3:]), product))


@instruction("sad", INTEGER)
def _add_distance(threads: Threads, op: Instruction) -> None:
    a, b, total = (threads.integers(each, op.types[0]) for each in op.operands[1:])
    threads.put(op.operands[0], total + np.maximum(a, b) - np.minimum(a, b))


@instruction("dp4a", r"[su]32\.[su]32")
@instruction("dp2a", r"[su]32\.[su]32", "lo hi")
def _dot_product(threads: Threads, op: Instruction) -> None:
    result, a, b, total = op.operands
    count = int(op.name[2])
    left, right = (
        [part.view(dtype_of(f"{type_[0]}{32 // n}")) for part in unpack(threads.bits(x, 32), n)]
        for x, type_, n in zip((a, b), op.types, (count, 4), strict=True)
    )
    right = right[-count:] if "hi" in op.modifiers else right[:count]
    products = (x.astype(np.int64) * y for x, y in zip(left, right, strict=True))
    threads.put(result, sum(products, threads.bits(total, 32)))


@instruction("shl shr", INTEGER)
def _shift(threads: Threads, op: Instruction) -> None:
    """NumPy, like PTX, takes a count beyond the width to shift everything out."""
    value = threads.integers(op.operands[1], op.types[0])
    count = np.minimum(threads.bits(op.operands[2], 32), 64).astype(value.dtype)
    threads.put(op.operands[0], value << count if op.name == "shl" else value >> count)


@instruction("shf", "b32", "l r wrap clamp")
def _funnel_shift(threads: Threads, op: Instruction) -> None:
    pair, count = threads.bits(op.operands[1:3], 64), _bit_count(threads, op, op.operands[3])
    threads.put(op.operands[0], pair << count >> 32 if "l" in op.modifiers else pair >> count)


@instruction("clz", INTEGER)
def _leading_zeros(threads: Threads, op: Instruction) -> None:
    width = bits_of(op.types[0])
    value = threads.bits(op.operands[1], width)
    threads.put(op.operands[0], np.where(value == 0, width, bits.leading_zeros(value)))


@instruction("bfind", INTEGER, "shiftamt")
def _find_bit(threads: Threads, op: Instruction) -> None:
    """The highest bit that differs from the sign, or with `shiftamt` the number above it."""
    value = threads.integers(op.operands[1], op.types[0])
    found = bits.leading_zeros(np.where(value < 0, ~value, value))
    if "shiftamt" not in op.modifiers:
        found = np.where(found < 0, found, bits_of(op.types[0]) - 1 - found)
    threads.put(op.operands[0], found)


@instruction("brev", "b32|b64")
def _reverse(threads: Threads, op: Instruction) -> None:
    threads.put(op.operands[0], bits.reverse(threads.integers(op.operands[1], op.types[0])))


@instruction("bfe", "[su](32|64)")
def _extract(threads: Threads, op: Instruction) -> None:
    value, width = threads.integers(op.operands[1], op.types[0]), bits_of(op.types[0])
    start, length = (
        np.minimum(threads.bits(each, 8), width).astype(value.dtype) for each in op.operands[2:]
    )
    threads.put(op.operands[0], value >> start << width - length >> width - length)


@instruction("bfi", "b32|b64")
def _insert(threads: Threads, op: Instruction) -> None:
    field, base = (threads.integers(each, op.types[0]) for each in op.operands[1:3])
    start, length = (threads.bits(each, 8).astype(base.dtype) for each in op.operands[3:])
    chosen = (1 << length) - 1 << start
    threads.put(op.operands[0], base & ~chosen | field << start & chosen)


def _bit_count(threads: Threads, op: Instruction, operand: Operand) -> Array:
    """An operand that counts the bits of a word."""
    count = threads.bits(operand, 32)
    return count % 32 if "wrap" in op.modifiers else np.minimum(count, 32)


@instruction("bmsk", "b32", "wrap clamp")
def _bit_mask(threads: Threads, op: Instruction) -> None:
    start, length = (_bit_count(threads, op, each) for each in op.operands[1:])
    threads.put(op.operands[0], (1 << length) - 1 << start)


@instruction("szext", "[su]32", "wrap clamp")
def _extend(threads: Threads, op: Instruction) -> None:
    value = threads.integers(op.operands[1], op.types[0])
    spare = (32 - _bit_count(threads, op, op.operands[2])).astype(value.dtype)
    threads.put(op.operands[0], value << spare >> spare)


@instruction("prmt", "b32")
def _permute(threads: Threads, op: Instruction) -> None:
    pair, control = threads.bits(op.operands[1:3], 64), threads.bits(op.operands[3], 32)
    picked = []
    for place in range(4):
        selector = control >> 4 * place
        byte = (pair >> 8 * (selector & 7)).astype(np.int8)
        picked.append(np.where(selector & 8, byte >> 7, byte) if (selector & 8).any() else byte)
    threads.put(op.operands[0], pack(picked))


@instruction("lop3", "b32")
def _logic_table(threads: Threads, op: Instruction) -> None:
    a, b, c = (threads.bits(each, 32) for each in op.operands[1:4])
    truth, value = threads.uniform(op.operands[4]), np.zeros_like(a)
    for row in range(8):
        if truth >> row & 1:
            value = value | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    threads.put(op.operands[0], value)


@instruction("selp", f"{INTEGER}|f32|f64")
def _select(threads: Threads, op: Instruction) -> None:
    a, b = (threads.bits(each, bits_of(op.types[0])) for each in op.operands[1:3])
    threads.put(op.operands[0], np.where(threads.bits(op.operands[3], 1), a, b))


@instruction("mov", f"{INTEGER}|pred|f32|f64")
def _move(threads: Threads, op: Instruction) -> None:
    result, source = op.operands
    product = threads.products.get(source)
    threads.put(result, threads.bits(source, bits_of(op.types[0])))
    if product:
        threads.note_product(result, product)
