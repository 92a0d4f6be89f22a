"""What a kernel receives for a number, as Triton's launchers for both vendors convert it."""

from __future__ import annotations

import math
import operator
import struct
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.numerics.formats import BF16, F16, F32, F64, Format


def as_passed(value: Any, format_: Format) -> int | float:
    """A number that the format holds exactly. An integer is signed, but for a true i1, which is 1.

    Like the launchers, it raises `TypeError` or `OverflowError` for what they do not take.
    """
    if not format_.is_float:
        number = operator.index(value)
        if not -(1 << 63) <= number < 1 << 64:
            raise OverflowError("it does not fit 64 bits")
        half = 1 << format_.bits - 1
        return number & 1 if format_.bits == 1 else (number + half) % (2 * half) - half
    real = math.ldexp(value, 0)  # Unlike `float`, this does not parse text.
    if format_ is F64:
        return real
    if format_ is F16:  # One rounding to nearest, and an error in place of an overflow.
        return float(struct.unpack("e", struct.pack("e", real))[0])
    with np.errstate(over="ignore"):
        single = np.array([real], np.float32)
    if format_ is F32:
        return float(single[0])
    if format_ is BF16:  # The upper half of the f32, so this truncates.
        return float((single.view(np.uint32) & 0xFFFF0000).view(np.float32)[0])
    raise TypeError(f"Triton passes no {format_} scalars")
