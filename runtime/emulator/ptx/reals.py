"""Floating-point arithmetic, and comparisons."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.bits import LOGIC, ORDERS, pack
from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array, FloatType, Rounding
from opt_fuse.runtime.emulator.ptx.syntax import (
    Instruction,
    Operand,
    bits_of,
    parts_of,
    registers_in,
)
from opt_fuse.runtime.emulator.ptx.table import FLOAT, INTEGER, instruction
from opt_fuse.runtime.emulator.ptx.threads import FLOAT_TYPES, Product, Threads

ROUNDINGS: dict[str, Rounding] = {"rn": "nearest", "rz": "zero", "rm": "down", "rp": "up"}
_ROUNDED = " ".join(ROUNDINGS)


def rounding_of(op: Instruction) -> Rounding:
    return next((ROUNDINGS[each] for each in op.modifiers if each in ROUNDINGS), "nearest")


def encode_result(op: Instruction, elements: list[Array], kind: FloatType, flushes: bool) -> Array:
    """The bits of a result, rounded and limited as the instruction's modifiers say."""
    rounding, saturate = rounding_of(op), "satfinite" in op.modifiers
    if flushes:
        elements = [floats.flush(floats.rounded(each, kind, rounding), kind) for each in elements]
    if "sat" in op.modifiers:  # NaN gives 0.
        elements = [np.where(each > 0, np.minimum(each, 1), 0) for each in elements]
    if "relu" in op.modifiers:
        elements = [np.where(each <= 0, 0, each) for each in elements]
    return pack([floats.encode(each, kind, rounding, saturate) for each in elements])


def _kind(op: Instruction) -> FloatType:
    return FLOAT_TYPES[op.types[-1].removesuffix("x2")]


def _read(threads: Threads, op: Instruction, operand: Operand) -> list[Array]:
    numbers = threads.numbers(operand, op.types[-1])
    return [floats.flush(each, _kind(op)) for each in numbers] if "ftz" in op.modifiers else numbers


def _sources(threads: Threads, op: Instruction) -> list[tuple[Array, ...]]:
    """The operands of each element."""
    return list(zip(*(_read(threads, op, each) for each in op.operands[1:]), strict=True))


def _write(threads: Threads, op: Instruction, elements: list[Array]) -> None:
    kind = _kind(op)
    codes = encode_result(op, elements, kind, flushes="ftz" in op.modifiers)
    if kind is floats.F64 and (is_nan := np.isnan(codes.view(np.float64))).any():
        codes = np.where(is_nan, _passed_nan(threads, op, codes), codes)
    threads.put(op.operands[0], codes)


def _passed_nan(threads: Threads, op: Instruction, otherwise: Array) -> Array:
    """An f64 instruction keeps the payload of a NaN operand. Of several, this takes the first."""
    for operand in op.operands[:0:-1]:
        codes = threads.bits(operand, 64)
        quiet = codes if op.name in ("abs", "neg") else codes | 1 << 51
        otherwise = np.where(np.isnan(codes.view(np.float64)), quiet, otherwise)
    return otherwise


def _may_contract(threads: Threads, op: Instruction) -> bool:
    return threads.settings.contract and op.modifiers.isdisjoint(ROUNDINGS)


@instruction("add sub", FLOAT, f"{_ROUNDED} ftz sat")
def _add(threads: Threads, op: Instruction) -> None:
    kind, sign = _kind(op), -1 if op.name == "sub" else 1
    terms = [(a, b if sign > 0 else -b) for a, b in _sources(threads, op)]
    sums = [floats.add(a, b, kind, rounding_of(op)) for a, b in terms]
    if _may_contract(threads, op):
        for side, factor in ((1, sign), (0, 1)):  # Of two products, the first is fused.
            if product := threads.product_in(op.operands[1 + side], op.types[0]):
                for element, (x, y) in enumerate(product.factors):
                    fused = floats.fma(factor * x, y, terms[element][1 - side], kind)
                    sums[element] = np.where(product.holders, fused, sums[element])
    _write(threads, op, sums)


@instruction("mul", FLOAT, f"{_ROUNDED} ftz sat")
def _multiply(threads: Threads, op: Instruction) -> None:
    factors = [(a, b) for a, b in _sources(threads, op)]
    _write(threads, op, [floats.multiply(a, b, _kind(op), rounding_of(op)) for a, b in factors])
    if _may_contract(threads, op) and "sat" not in op.modifiers:
        threads.note_product(op.operands[0], Product(op.types[0], factors))


@instruction("fma mad", FLOAT, f"{_ROUNDED} ftz sat relu")
def _fused(threads: Threads, op: Instruction) -> None:
    kind, rounding = _kind(op), rounding_of(op)
    _write(threads, op, [floats.fma(a, b, c, kind, rounding) for a, b, c in _sources(threads, op)])


@instruction("div rcp", "f32|f64", f"{_ROUNDED} ftz")
def _divide(threads: Threads, op: Instruction) -> None:
    (sources,) = _sources(threads, op)
    dividend = sources[0] if op.name == "div" else np.ones(())
    _write(threads, op, [floats.divide(dividend, sources[-1], _kind(op), rounding_of(op))])


@instruction("sqrt", "f32|f64", f"{_ROUNDED} ftz")
def _square_root(threads: Threads, op: Instruction) -> None:
    ((x,),) = _sources(threads, op)
    _write(threads, op, [floats.square_root(x, _kind(op), rounding_of(op))])


@instruction("div.full div.approx", "f32", "ftz")
def _divide_approximately(threads: Threads, op: Instruction) -> None:
    ((a, b),), settings = _sources(threads, op), threads.settings
    if "approx" in op.modifiers:  # The reciprocal of such a divisor is flushed to zero.
        b = np.where(abs(b) > 2.0**126, b * np.inf, b)
    if settings.constant_reciprocals and threads.code.constants >= {*registers_in(op.operands[2])}:
        fraction, exponent = np.frexp(b)
        quotient = a * np.ldexp(floats.rounded(1 / fraction, floats.F32), -exponent)
    elif settings.approximation:
        quotient = floats.nudge(a / b, floats.F32, 2 * settings.approximation)
    else:
        quotient = a / b
    _write(threads, op, [quotient])


@dataclass(frozen=True)
class _Error:
    """A largest error that the PTX manual gives."""

    units: int = 0
    relative: float = 0
    absolute: Array | float = 0

    def move(self, exact: Array, kind: FloatType, direction: int) -> Array:
        if not direction:
            return exact
        if self.units:
            return floats.nudge(exact, kind, self.units * direction)
        size = abs(exact) + direction * np.maximum(abs(exact) * self.relative, self.absolute)
        # Round back toward the exact result, to stay within the bound.
        moved = floats.rounded(np.maximum(size, 0), kind, "down" if direction > 0 else "up")
        # The nearest result is always allowed, even where the bound is tighter or it overflows.
        farther = np.maximum if direction > 0 else np.minimum
        moved = farther(moved, floats.rounded(abs(exact), kind))
        return np.where(np.isfinite(exact) & (exact != 0), np.copysign(moved, exact), exact)


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_ERRORS = {
    ("rcp", "f32"): _Error(units=1),
    ("sqrt", "f32"): _Error(relative=2**-23),
    ("rsqrt", "f32"): _Error(relative=2**-22.9),
    ("ex2", "f32"): _Error(units=2),
    ("lg2", "f32"): _Error(relative=2**-22, absolute=2**-22),
    ("sin", "f32"): _Error(absolute=2**-20.5),
    ("cos", "f32"): _Error(absolute=2**-20.5),
    ("tanh", "f32"): _Error(relative=2**-11),
    ("ex2", "f16"): _Error(relative=2**-9.9),
    ("ex2", "bf16"): _Error(relative=2**-7),
    ("tanh", "f16"): _Error(absolute=2**-10.987),
    ("tanh", "bf16"): _Error(absolute=2**-8),
    ("rsqrt", "f64"): _Error(units=1),
}
_FAR_ANGLE_ERROR = 2**-14.7
"""Of `sin` and `cos` beyond one turn. Beyond fifty, the manual gives no bound."""


@instruction("rcp.approx sqrt.approx lg2.approx sin.approx cos.approx", "f32", "ftz")
@instruction("rsqrt.approx", "f32|f64", "ftz")
@instruction("ex2.approx tanh.approx", "f32|b?f16(x2)?", "ftz")
def _approximate(threads: Threads, op: Instruction) -> None:
    results = []
    for (x,) in _sources(threads, op):
        exact, error = _FUNCTIONS[op.name](x), _ERRORS[op.name, op.types[0].removesuffix("x2")]
        if op.name in ("sin", "cos"):
            error = _Error(absolute=np.where(abs(x) > 2 * np.pi, _FAR_ANGLE_ERROR, error.absolute))
        moved = error.move(exact, _kind(op), threads.settings.approximation)
        results.append(np.where(_has_fixed_result(op, x), exact, moved))
    _write(threads, op, results)


def _has_fixed_result(op: Instruction, x: Array) -> Array:
    """The manual fixes the results at 0 and infinity. libdevice relies on exact powers of two."""
    is_fixed: Array = x == np.rint(x) if op.name == "ex2" else (x == 0) | np.isinf(x)
    if (op.name, op.types[0]) == ("tanh", "f32"):
        is_fixed |= abs(x) < floats.F32.smallest_normal
    return is_fixed


@instruction("rcp.approx.ftz rsqrt.approx.ftz", "f64")
def _approximate_upper_word(threads: Threads, op: Instruction) -> None:
    """These read and write the upper 32 bits alone."""
    upper = threads.bits(op.operands[1], 64) >> 32 << 32
    exact = _FUNCTIONS[op.name](floats.flush(floats.decode(upper, floats.F64), floats.F64))
    moved = floats.nudge(exact, floats.F64, threads.settings.approximation << 32)
    codes = floats.encode(floats.flush(moved, floats.F64), floats.F64)
    threads.put(op.operands[0], codes >> 32 << 32)


@instruction("neg abs", FLOAT, "ftz")
def _change_sign(threads: Threads, op: Instruction) -> None:
    result, source = op.operands
    product = threads.product_in(source, op.types[0]) if op.name == "neg" else None
    _write(threads, op, [-x if op.name == "neg" else abs(x) for x in _read(threads, op, source)])
    if product:
        negated = [(-x, y) for x, y in product.factors]
        threads.note_product(result, replace(product, factors=negated))


@instruction("copysign", "f32|f64")
def _copy_sign(threads: Threads, op: Instruction) -> None:
    kind = _kind(op)
    sign, size = (threads.bits(each, kind.bits) for each in op.operands[1:])
    threads.put(op.operands[0], sign & kind.sign | size & kind.sign - 1)


def extreme(name: str, a: Array, b: Array, keeps_nan: bool = False) -> Array:
    """`min` or `max`, for which -0 is less than +0."""
    if name == "min":
        return -extreme("max", -a, -b, keeps_nan)
    larger = np.maximum(a, b) if keeps_nan else np.fmax(a, b)
    return np.where((a == 0) & (b == 0), a + b, larger)


@instruction("min max", FLOAT, "ftz NaN xorsign abs")
def _extreme(threads: Threads, op: Instruction) -> None:
    if len(op.operands) != 3:
        raise UnknownInstruction(f"{op.opcode} of three numbers is not emulated")
    keeps_nan, found = "NaN" in op.modifiers, []
    for a, b in _sources(threads, op):
        if "xorsign" in op.modifiers:
            size = extreme(op.name, abs(a), abs(b), keeps_nan)
            found.append(np.where(np.signbit(a) ^ np.signbit(b), -size, size))
        else:
            found.append(extreme(op.name, a, b, keeps_nan))
    _write(threads, op, found)


@instruction("testp", "f32|f64", "finite infinite number notanumber normal subnormal")
def _classify(threads: Threads, op: Instruction) -> None:
    ((x,),), (asked,) = _sources(threads, op), op.modifiers
    is_subnormal = (abs(x) < _kind(op).smallest_normal) & (x != 0)
    classes = {
        "finite": np.isfinite(x),
        "infinite": np.isinf(x),
        "number": ~np.isnan(x),
        "notanumber": np.isnan(x),
        "normal": np.isfinite(x) & ~is_subnormal,
        "subnormal": is_subnormal,
    }
    threads.put(op.operands[0], classes[asked])


_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    **ORDERS,
    "ne": lambda a, b: (a < b) | (a > b),
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_JOINS = ("and", "or", "xor")
_COMPARING = " ".join([*_COMPARISONS, *_JOINS, "ftz"])


def _compare(threads: Threads, op: Instruction) -> list[Array]:
    """The outcome for each half of a packed type, or else the outcome and its opposite."""
    type_, (comparison,) = op.types[-1], op.modifiers & _COMPARISONS.keys()
    sides = (
        _read(threads, op, each) if "f" in type_ else [threads.integers(each, type_)]
        for each in op.operands[1:3]
    )
    outcomes = list(map(_COMPARISONS[comparison], *sides))
    if len(outcomes) == 1:
        outcomes.append(~outcomes[0])
    for join in op.modifiers.intersection(_JOINS):
        outcomes = [LOGIC[join](each, threads.bits(op.operands[3], 1)) for each in outcomes]
    return outcomes


@instruction("setp", f"{INTEGER}|{FLOAT}", _COMPARING)
def _set_predicate(threads: Threads, op: Instruction) -> None:
    for result, outcome in zip(parts_of(op.operands[0]), _compare(threads, op), strict=False):
        threads.put(result, outcome)


@instruction("set", rf"({INTEGER}|{FLOAT})\.({INTEGER}|{FLOAT})", _COMPARING)
def _set(threads: Threads, op: Instruction) -> None:
    to, count = op.types[0], 2 if op.types[1].endswith("x2") else 1
    kind = FLOAT_TYPES.get(to.removesuffix("x2"))
    true = floats.encode(np.ones(1), kind) if kind else threads.bits(-1, bits_of(to) // count)
    threads.put(op.operands[0], pack([true * each for each in _compare(threads, op)[:count]]))
