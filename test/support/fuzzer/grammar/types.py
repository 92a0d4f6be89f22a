"""Triton's scalar types, and the numbers at their edges."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Type:
    name: str
    bits: int

    def __str__(self):
        return f"tl.{self.name}"

    @property
    def torch(self):
        return "torch.bool" if self.bits == 1 else f"torch.{self.name}"

    @property
    def is_float(self):
        return "float" in self.name

    @property
    def is_signed(self):
        return self.name.startswith("int") and self.bits > 1

    @property
    def lowest(self):
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self):
        return self.lowest + (1 << self.bits) - 1

    def wrap(self, number):
        return (number - self.lowest) % (1 << self.bits) + self.lowest

    @property
    def numbers(self):
        """Constants of this type. The plain ones come first."""
        if self.is_float:
            edges = [0.0, -0.0, 0.1, 1 / 3, 127.0, -128.0, 257.0, 60000.0, 2.0**-20, "inf", "-inf"]
            return [2.0, 1.0, 0.5, -1.5, 3.0, *edges, "nan"]
        powers = [1 << bit for bit in (7, 8, 15, 16, 31, 32, 62, 63) if bit < self.bits]
        wide = [power + step for power in powers[-3:] for step in (-1, 0, 1)]
        edges = [-1, -2, -5, self.highest, self.lowest, self.highest - 2, 0x9E3779B97F4A7C15]
        plain = [1, 2, 3, 4, 0, 5, 7, 8, 12, 100] if self.bits > 1 else [1, 0]
        return [self.wrap(number) for number in (*plain, *edges, *wide)]


def integer(bits, signed=True):
    return Type(f"{'' if signed or bits == 1 else 'u'}int{bits}", bits)


BOOL, I8, I16, I32, I64 = (integer(bits) for bits in (1, 8, 16, 32, 64))
U8, U16, U32, U64 = (integer(bits, signed=False) for bits in (8, 16, 32, 64))
F16, BF16 = Type("float16", 16), Type("bfloat16", 16)
F32, F64 = Type("float32", 32), Type("float64", 64)

INTEGERS = (I32, I32, I64, I64, I8, I16, U8, U16, U32, U64)
FLOATS = (F32, F32, F32, BF16, F16, F64)
TYPES = (*INTEGERS, *FLOATS, BOOL, BOOL, BOOL)
"""Each list repeats the types that should be drawn more often."""


def spelled(number):
    """A number as Python source. Infinities and NaN are strings, so that a case is valid JSON."""
    return f'float("{number}")' if isinstance(number, str) else repr(number)
