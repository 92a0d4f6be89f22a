"""The operands of a block-scaled dot, which keep their codes and scales apart for the GPU."""

from __future__ import annotations

from dataclasses import dataclass

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import ScaledElement
from opt_fuse.dialects_ext.expr import Dot, Expr, Iota, Op
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.numerics.formats import F32, I32

SCALED = "fuse.scaled"


@dataclass(frozen=True)
class Scaled:
    kind: ScaledElement
    code: Expr
    """Of 4-bit elements, a byte that holds two neighbours along K, the first in its low bits."""
    scale: Expr | None
    """An i8 is E8M0."""
    group: int
    """So many neighbours along K share the scale."""

    @property
    def bits(self) -> int:
        return self.kind.format.bits

    @property
    def per_code(self) -> int:
        return max(1, 8 // self.bits)

    def at(self, k: Index) -> Expr:
        operands = [self.code, Iota(I32, k % self.group), *filter(None, [self.scale])]
        return expr.op(SCALED, operands, F32, {"kind": self.kind, "group": self.group})

    @staticmethod
    def of(node: Expr, axis: Axis) -> Scaled | None:
        """None for any other node, and for one whose groups do not lie along the whole axis."""
        match node:
            case Op(name="fuse.scaled", operands=[code, Iota() as place, *scale]):
                kind, group = (node.attributes.typed[name] for name in ("kind", "group"))
                if axis.size % group == 0 and place.index == axis.index % group:
                    return Scaled(kind, code, next(iter(scale), None), group)
        return None


def scaled_sides(dot: Dot) -> tuple[Scaled, Scaled] | None:
    lhs, rhs = (Scaled.of(side, dot.axis) for side in dot.children)
    return (lhs, rhs) if lhs and rhs else None
