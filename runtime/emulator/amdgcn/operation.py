"""A row of the vector unit's tables, and what all rows share: types, rounding, NaN and clamping."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.amdgcn import formats
from opt_fuse.runtime.emulator.amdgcn.formats import MASK, Format, Mode
from opt_fuse.runtime.emulator.floats import F16, Array, FloatType


@dataclass(frozen=True)
class Operation:
    results: tuple[Format, ...]
    sources: tuple[Format, ...]
    function: Callable[..., Any]
    """Takes integers in their types, and floats as f64 numbers. It need not round or wrap."""
    takes_mode: bool = False
    """The mode comes before the sources."""
    on_codes: bool = False
    """The function takes and gives the bits of floats."""
    subnormals: Literal["by mode", "flushed", "kept"] = "by mode"
    saturates: bool = False
    """`clamp` limits the integer result to its type."""
    last_source: Literal["written", "result", "vcc"] = "written"
    keeps_half: bool = False
    """A result of 16 bits leaves the rest of its register as it was. Otherwise that is zeroed."""

    def compute(
        self, mode: Mode, bits: Sequence[Array], clamps: bool = False, factor: float = 1
    ) -> list[Array]:
        """The bits of each result. `factor` is the output modifier."""
        sources = [self._input(mode, *pair) for pair in zip(bits, self.sources, strict=True)]
        values = [
            floats.decode(source, format.kind) if format.kind and not self.on_codes else source
            for source, format in zip(sources, self.sources, strict=True)
        ]
        if clamps and self.saturates:
            values = [value.astype(np.int64) for value in values]
        computed = self.function(mode, *values) if self.takes_mode else self.function(*values)
        first, *others = computed if len(self.results) > 1 else [computed]
        format = self.results[0]
        if kind := format.kind:
            if not self.on_codes:
                first = self._encode(mode, first, kind, sources)
            first = self._finish(mode, first, kind, clamps, factor)
        elif format is not MASK:
            if clamps and self.saturates:
                first = np.clip(first, np.iinfo(format.dtype).min, np.iinfo(format.dtype).max)
            first = first.astype(f"u{format.bits // 8}", copy=False)
        return [first, *others]

    def _flushes(self, by_mode: bool) -> bool:
        return by_mode if self.subnormals == "by mode" else self.subnormals == "flushed"

    def _input(self, mode: Mode, bits: Array, format: Format) -> Array:
        values = format.of(bits)
        if format.kind and self._flushes(mode.flushes_inputs(format.kind)):
            return formats.flush_codes(values, format.kind)
        return values

    def _encode(self, mode: Mode, numbers: Array, kind: FloatType, sources: list[Array]) -> Array:
        codes = floats.encode(numbers, kind, mode.rounding(kind))
        if kind is F16 and mode.saturates:
            codes = codes - ((formats.magnitude(codes, kind) > kind.largest) & np.isfinite(numbers))
        is_nan = np.isnan(numbers)
        if not is_nan.any():
            return codes
        # The first NaN among the sources passes through, made quiet.
        quiet = formats.infinity(kind) | formats.quiet_bit(kind)
        nans = formats.default_nan(kind)
        for source, format in zip(sources[::-1], self.sources[::-1], strict=True):
            if format.kind:
                moved = _sign_and_payload(source, format.kind, kind)
                nans = np.where(formats.is_nan(source, format.kind), moved, nans)
        return np.where(is_nan, nans | quiet, codes)

    def _finish(
        self, mode: Mode, codes: Array, kind: FloatType, clamps: bool, factor: float
    ) -> Array:
        if self._flushes(mode.flushes_outputs(kind)):
            codes = formats.flush_codes(codes, kind)
        if factor != 1 and mode.flushes_outputs(kind) and not mode.ieee:
            scaled = floats.flush(floats.decode(codes, kind) * factor, kind) + 0.0
            scaled = floats.encode(scaled, kind, mode.rounding(kind))
            codes = np.where(formats.is_nan(codes, kind), codes, scaled)
        if clamps:
            zero, one = kind.storage.type(0), kind.storage.type(kind.bias << kind.fraction_bits)
            clamped = np.where(codes & kind.sign, zero, np.minimum(codes, one))
            of_nan = zero if mode.clamps_nan else codes
            codes = np.where(formats.is_nan(codes, kind), of_nan, clamped)
        return codes


def _sign_and_payload(codes: Array, source: FloatType, result: FloatType) -> Array:
    wide = codes.astype(np.uint64)
    payload = wide << 64 - source.fraction_bits >> 64 - result.fraction_bits
    return (wide >> source.bits - 1 << result.bits - 1 | payload).astype(result.storage)


class Table(dict[str, Operation]):
    """Operations by their opcodes."""

    def define(self, name: str, types: str, function: Callable[..., Any], **traits: Any) -> None:
        self[f"v_{name}"] = Operation(*formats.signature(types), function, **traits)
