"""Indices as MLIR affine maps, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr.index import Atom, Axis, Index, Quotient, Remainder
from opt_fuse.support.errors import InvalidProgram


def to_affine_map(indices: Sequence[Index], dimensions: Sequence[Axis]) -> ir.Attribute:
    known = {axis: ir.AffineDimExpr.get(position) for position, axis in enumerate(dimensions)}
    results = [_to_affine(index, known) for index in indices]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(dimensions), 0, results))


def _to_affine(index: Index, dimensions: Mapping[Axis, ir.AffineExpr]) -> ir.AffineExpr:
    def term(atom: Atom) -> ir.AffineExpr:
        if isinstance(atom, Quotient):
            return ir.AffineExpr.get_floor_div(_to_affine(atom.inner, dimensions), atom.divisor)
        if isinstance(atom, Remainder):
            return _to_affine(atom.inner, dimensions) % atom.modulus
        assert isinstance(atom, Axis)
        return dimensions[atom]

    total = ir.AffineConstantExpr.get(0)
    for atom, coefficient in sorted(index.terms.items(), key=lambda item: -abs(item[1])):
        total = total + term(atom) * coefficient
    return total + index.constant


def apply_affine_map(attribute: ir.Attribute, position: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(_from_affine(result, position) for result in attribute.value.results)


def _from_affine(expression: ir.AffineExpr, position: Sequence[Index]) -> Index:
    if isinstance(expression, ir.AffineConstantExpr):
        return Index.of(expression.value)
    if isinstance(expression, ir.AffineDimExpr):
        return position[int(expression.position)]
    left, right = _from_affine(expression.lhs, position), _from_affine(expression.rhs, position)
    if isinstance(expression, ir.AffineAddExpr):
        return left + right
    if isinstance(expression, ir.AffineMulExpr) and right.value is not None:
        return left * right.value
    if right.value is None or right.value <= 0:
        raise InvalidProgram(f"the index '{expression}' needs a positive constant on its right")
    if isinstance(expression, ir.AffineModExpr):
        return left % right.value
    rounding = right.value - 1 if isinstance(expression, ir.AffineCeilDivExpr) else 0
    return (left + rounding) // right.value
