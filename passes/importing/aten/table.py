"""The operators that are imported, each with the function that gives its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opt_fuse.dialects_ext.eager import Eager
from opt_fuse.passes.importing.aten.promotion import cast, common_type, float_type, widened
from opt_fuse.passes.importing.aten.values import Operand, Scattering, Shape, Value
from opt_fuse.passes.importing.common.elements import Element


@dataclass(frozen=True)
class Call:
    """What a formula is given before the operator's own arguments."""

    eager: Eager
    element: Element
    """Of the first tensor that the operator writes. Each result is then cast to its tensor's."""
    shape: Shape

    def cast(self, value: Operand, element: Element) -> Value:
        return cast(self.eager, value, element)

    def widened(self, value: Operand, element: Element) -> Value:
        return widened(self.eager, value, element)

    def common_type(self, *operands: Operand) -> Element:
        return common_type(self.eager, *operands)

    def float_type(self, *operands: Operand) -> Element:
        return float_type(self.eager, *operands)

    def computable(self, value: Value) -> Value:
        """It as it is. Raises `NotImported` for a type that torch only moves and casts."""
        return self.cast(value, self.common_type(value))

    def promoted(self, *operands: Operand) -> list[Value]:
        common = self.common_type(*operands)
        return [self.cast(operand, common) for operand in operands]


Formula = Callable[..., Value | Scattering | Sequence[Value | None]]
"""Its parameters are those of the operator's schema, less `out`. It may raise `NotImported`."""
_Formula = TypeVar("_Formula", bound=Formula)

FORMULAS: dict[str, Formula] = {}
"""By name and overload. An in-place form, such as `add_.Tensor`, has that of `add.Tensor`."""


def imports(name: str, overloads: str = "default out") -> Callable[[_Formula], _Formula]:
    def enter(formula: _Formula) -> _Formula:
        FORMULAS.update({f"{name}.{overload}": formula for overload in overloads.split()})
        return formula

    return enter
