"""Checks the IR that `legalize-bf16-div` emits against integer arithmetic.

Run as a module, it takes all 2^32 pairs of bf16 numbers, for every form of division, on both
vendors, and at both ends of the error that NVIDIA documents for its f32 division.
"""

import argparse
import functools
import multiprocessing
import sys

import numpy as np

from lone_kernels import pointer_to
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.passes.legalize_bf16_div import LegalizeBf16Div
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.runtime.evaluator import PreparedKernel

COUNT = 1 << 16
EVERY_BF16 = np.arange(COUNT, dtype=np.uint16)
INFINITY, NAN, SIGN = 0x7F80, 0x7FC0, 0x8000

FORMS = [
    ("shared", "h100", -2),
    ("shared", "h100", 2),
    ("shared", "mi300x", 0),
    ("per-lane", "h100", -2),
    ("per-lane", "h100", 2),
    ("per-lane", "mi300x", 0),
]
"""How the divisor is given, the target, and the units by which its f32 division errs."""

_DIVISORS = {
    "shared": """%one = tt.load %place : !tt.ptr<bf16>
        %divisor = tt.splat %one : bf16 -> {tile}""",
    "per-lane": """%places = tt.splat %place : !tt.ptr<bf16> -> {pointers}
        %divisor = tt.load %places : {pointers}""",
}
_KERNEL = """
tt.func public @divide(%x: !tt.ptr<bf16>, %divisors: !tt.ptr<bf16>, %out: !tt.ptr<bf16>) {{
  %program = tt.get_program_id x : i32
  %count = arith.constant {count} : i32
  %lanes = tt.make_range {{start = 0 : i32, end = {count} : i32}} : tensor<{count}xi32>
  %xs = tt.splat %x : !tt.ptr<bf16> -> {pointers}
  %sources = tt.addptr %xs, %lanes : {pointers}, tensor<{count}xi32>
  %dividend = tt.load %sources : {pointers}
  %place = tt.addptr %divisors, %program : !tt.ptr<bf16>, i32
  DIVISOR
  %quotient = arith.divf %dividend, %divisor : {tile}
  %start = arith.muli %program, %count : i32
  %row = tt.addptr %out, %start : !tt.ptr<bf16>, i32
  %rows = tt.splat %row : !tt.ptr<bf16> -> {pointers}
  %results = tt.addptr %rows, %lanes : {pointers}, tensor<{count}xi32>
  tt.store %results, %quotient : {pointers}
  tt.return
}}
"""


def division_text(form):
    """A kernel that divides 65,536 numbers by each program's divisor. A number is a constant."""
    divisor = _DIVISORS.get(form) or f"%divisor = arith.constant dense<0x{form:04X}> : {{tile}}"
    return _KERNEL.replace("DIVISOR", divisor).format(
        count=COUNT, tile=f"tensor<{COUNT}xbf16>", pointers=f"tensor<{COUNT}x!tt.ptr<bf16>>"
    )


@functools.cache
def _legalized(form, target):
    module = parse_module(division_text(form), trusted=True)
    run_pipeline(module, [LegalizeBf16Div()], target)
    return module, PreparedKernel(kernels_of(module)["divide"])


def evaluated_quotients(divisors, form, target, error):
    out = np.zeros((len(divisors), COUNT), np.uint16)
    arguments = [pointer_to(array) for array in (EVERY_BF16, divisors, out)]
    _legalized(form, target)[1].launch([len(divisors)], arguments, divide_error=error)
    return out


def _normalized(magnitudes):
    """Significands of exactly eight bits and their exponents: the number is `s * 2**e`."""
    field, fraction = magnitudes >> 7, magnitudes & 127
    significand = np.where(field > 0, fraction + 128, fraction)
    shift = sum(significand < 1 << place for place in range(1, 8))
    return significand << shift, np.maximum(field, 1) - 134 - shift


_MAGNITUDES = np.arange(SIGN, dtype=np.int64)
_SIGNIFICANDS, _EXPONENTS = _normalized(_MAGNITUDES)


def _exact_magnitudes(divisor):
    """Every non-negative bf16 over one, rounded to nearest even, in integers alone."""
    special = np.where(_MAGNITUDES > INFINITY, NAN, -1)
    special[[0, INFINITY]] = NAN if divisor == 0 else 0, NAN if divisor == INFINITY else INFINITY
    if divisor == 0 or divisor >= INFINITY:
        ordinary = INFINITY if divisor == 0 else 0
        return np.where(divisor > INFINITY, NAN, np.where(special >= 0, special, ordinary))
    significand, exponent = _SIGNIFICANDS[divisor], _EXPONENTS - _EXPONENTS[divisor]
    # The quotient is counted in units of its last place, which is never below 2^-133.
    unit = np.maximum(exponent - 7 - (significand > _SIGNIFICANDS), -133)
    up = np.maximum(exponent - unit, -20)
    denominator = significand << np.maximum(-up, 0)
    whole, rest = np.divmod(_SIGNIFICANDS << np.maximum(up, 0), denominator)
    whole += (2 * rest > denominator) | ((2 * rest == denominator) & (whole % 2 == 1))
    return np.where(special >= 0, special, np.minimum(((unit + 133) << 7) + whole, INFINITY))


def exact_quotients(divisors):
    """The bits of every bf16 over each divisor."""
    rows = np.stack([_exact_magnitudes(int(x) % SIGN).astype(np.uint16) for x in divisors])
    return np.hstack([rows, rows | SIGN]) ^ (divisors & SIGN)[:, None]


def wrong_pairs(divisors, actual, expected):
    """Dividend and divisor, wherever the bits differ. Only NaNs count as equal to one another."""
    both_nan = ((actual & 0x7FFF) > INFINITY) & ((expected & 0x7FFF) > INFINITY)
    rows, dividends = np.divmod(np.flatnonzero((actual != expected) & ~both_nan), COUNT)
    return np.stack([dividends, divisors[rows]], 1)


def _check(divisors):
    expected = exact_quotients(divisors)
    return [wrong_pairs(divisors, evaluated_quotients(divisors, *f), expected) for f in FORMS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=None, help="processes; one a core by default")
    wrong = [0] * len(FORMS)
    pairs = 0
    with multiprocessing.get_context("spawn").Pool(parser.parse_args().jobs) as pool:
        batches = EVERY_BF16.reshape(-1, 16)
        for divisors, found in zip(batches, pool.imap(_check, batches, 8), strict=True):
            pairs += len(divisors) * COUNT
            for position, mistakes in enumerate(found):
                if len(mistakes) and not wrong[position]:
                    print(FORMS[position], "first fails at {:#06x} / {:#06x}".format(*mistakes[0]))
                wrong[position] += len(mistakes)
    for (form, target, error), count in zip(FORMS, wrong, strict=True):
        print(
            f"{form} divisor, {target}, f32 division off by {error:+}: {count} of {pairs:,} wrong"
        )
    sys.exit(any(wrong))


if __name__ == "__main__":
    main()
