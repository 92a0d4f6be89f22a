"""Choices that the instruction sets leave to the hardware or to `ptxas`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """One GPU of those that the manuals allow. An exact output holds on every one."""

    approximation: int = 0
    """Moves each approximate result to the small (-1) or large (1) end of its documented error."""
    contract: bool = False
    """Fuse a multiply into an add where `ptxas` may: neither names a rounding."""
    constant_reciprocals: bool = False
    """Multiply by the reciprocal where an approximate division has a constant divisor."""
    truncate_dots: bool = False
    """Round each sum of a floating-point matrix instruction toward zero, not to nearest."""
    stray_loads: bool = False
    """Let a load outside every buffer give junk. Many kernels do that in lanes that they drop."""

    def __post_init__(self) -> None:
        if self.approximation not in (-1, 0, 1):
            raise ValueError(f"approximation must be -1, 0 or 1, not {self.approximation!r}")
        for name, value in vars(self).items():
            if name != "approximation" and value not in (False, True):
                raise ValueError(f"{name} must be True or False, not {value!r}")

    def __str__(self) -> str:
        changed = [f"{name}={value}" for name, value in vars(self).items() if value]
        return ", ".join(changed) or "the default settings"


CORNERS = (
    Settings(),
    Settings(approximation=1, contract=True, truncate_dots=True),
    Settings(approximation=-1, contract=True, constant_reciprocals=True),
)
"""Between them, these take each choice to each of its ends."""
