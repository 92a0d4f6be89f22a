"""Builds indices, masks and pointers, in the forms that Triton's vectorizer understands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from opt_fuse.dialects_ext.attributes import IntPredicate
from opt_fuse.dialects_ext.bindings import ir, tt
from opt_fuse.dialects_ext.builder import build, constant
from opt_fuse.dialects_ext.expr import Expr
from opt_fuse.dialects_ext.expr.index import Atom, Axis, Index, Quotient, Remainder, ceil_div
from opt_fuse.dialects_ext.expr.loaded import Loaded, mask_of
from opt_fuse.dialects_ext.numerics.formats import I1, I32, I64, Format, element_type, format_of
from opt_fuse.passes.emission.scopes import Dimensions, Scopes, Tensor, spread, tensor_type, union
from opt_fuse.passes.planning.buckets import Batch


def apply(name: str, operands: Sequence[Tensor], element: ir.Type, **attributes: object) -> Tensor:
    """An elementwise op on tensors that may have different dimensions."""
    dimensions = union(*(operand.dimensions for operand in operands))
    values = [spread(operand, dimensions) for operand in operands]
    return Tensor(build(name, values, tensor_type(dimensions, element), **attributes), dimensions)


def with_number(name: str, tensor: Tensor, number: int) -> Tensor:
    operand = Tensor(constant(number, tensor.value.type), tensor.dimensions)
    return apply(name, [tensor, operand], element_type(tensor.value.type))


def _format_for(index: Index) -> Format:
    """i32, unless the index, a partial sum of it, or something inside it may not fit."""
    return I32 if index.reach < 1 << 31 else I64


@dataclass(frozen=True)
class _Length:
    batch: Batch
    variable: Axis
    along: frozenset[Axis]
    """The tile and the lane that make up a position on the batch axis."""


class IndexEmitter:
    def __init__(self, scopes: Scopes, pointers: Sequence[ir.Value]) -> None:
        self._scopes, self._pointers = scopes, pointers
        self._length: _Length | None = None
        self.data: Callable[[Expr], Tensor]
        """Builds the data in an index. The emitter of values sets it."""

    def add_length(self, batch: Batch, argument: ir.Value, position: Index) -> Index:
        """Make the length of the batch axis a variable. `position` runs along that axis."""
        variable = self._scopes.new_scalar(batch.axis.size + 1)
        self._scopes.scalars[variable] = (argument, self._scopes.root)
        self._length = _Length(batch, variable, frozenset(position.grains))
        return variable.index

    def as_bound(self, condition: Index) -> tuple[Index, Index]:
        """`(position, end)` such that the condition is `position < end`. Programs share `end`."""
        shared = {self._length.variable} if self._length else set()
        terms = {atom: c for atom, c in condition.terms.items() if atom.grains.keys() <= shared}
        end = Index(terms, condition.constant + 1)
        return Index({a: -c for a, c in condition.terms.items() if a not in terms}), end

    def index(self, index: Index, format: Format | None = None) -> Tensor:
        """An index in a format, which is wide enough unless one is given."""
        wide = _format_for(index)
        value = self._sum(index, wide)
        if format is None or format is wide:
            return value
        name = "arith.trunci" if format.bits < wide.bits else "arith.extsi"
        return apply(name, [value], format.type)

    def _sum(self, index: Index, format: Format, around: Dimensions = ()) -> Tensor:
        """`around` is the lanes of a sum that this is a part of."""
        own = self._scopes.dimensions_of(index.grains)
        lanes = union(own, tuple(each for each in around if each[0] in index.grains))

        def make() -> Tensor:
            if not index.terms:
                return Tensor(constant(index.constant, format.type))
            early, late = self._peel(index)
            if early is not None:
                parts = [self._sum(part, format, lanes) for part in (early, late)]
                return apply("arith.addi", parts, format.type)
            ((atom, weight),) = index.terms.items()
            term = self._atom(atom, format, lanes)
            return term if weight == 1 else with_number("arith.muli", term, weight)

        tensor: Tensor = self._scopes.once((index, format, lanes), index.grains, make)
        return tensor

    def _peel(self, index: Index) -> tuple[Index | None, Index]:
        """Split off what is computed last: the innermost loop's terms, or the last lanes'."""

        def rank(atom: Atom) -> tuple[int, tuple[tuple[Axis, int], ...]]:
            return self._scopes.scope_of(atom.grains).depth, self._scopes.dimensions_of(atom.grains)

        ranks = {atom: rank(atom) for atom in index.terms}
        last = max(ranks.values())
        depths = {depth for depth, _ in ranks.values()}
        same = [
            a for a in ranks if (ranks[a][0] == last[0] if len(depths) > 1 else ranks[a] == last)
        ]
        if len(same) == len(ranks):
            if index.constant and last != (0, ()):
                return Index.of(index.constant), index - index.constant
            same = same[-1:]
        late = Index({atom: index.terms[atom] for atom in same})
        return (
            None
            if late == index
            else Index({a: c for a, c in index.terms.items() if a not in same}, index.constant)
        ), late

    def _atom(self, atom: Atom, format: Format, lanes: Dimensions) -> Tensor:
        if isinstance(atom, Loaded):
            value, bits = self.data(atom.value), atom.value.format.bits
            name = "arith.trunci" if bits > format.bits else "arith.extui"
            return value if bits == format.bits else apply(name, [value], format.type)
        dimensions = self._scopes.dimensions_of(atom.grains)
        if isinstance(atom, Axis) and not dimensions:
            narrow = Tensor(self._scopes.scalars[atom][0])
        elif isinstance(atom, Axis) or (
            isinstance(atom, Quotient)
            and isinstance(atom.inner.atom, Axis)
            and dimensions
            and atom.divisor % 2 == 0
        ):
            # One lane stands for each run of lanes that share a quotient. In a sum with finer
            # terms it is a division, since a reshape would hide from Triton that runs are adjacent.
            ((axis, count),) = lanes
            type_ = tensor_type(lanes, I32.type)
            narrow = Tensor(build("tt.make_range", [], type_, start=0, end=count), lanes)
            if (divisor := atom.grains[axis] * count // axis.size) > 1:
                narrow = with_number("arith.divui", narrow, divisor)
        else:
            assert isinstance(atom, Quotient | Remainder)
            by = atom.divisor if isinstance(atom, Quotient) else atom.modulus
            lift = max(0, ceil_div(-atom.inner.bounds[0], by))
            inner = self._sum(atom.inner + lift * by, format)
            if isinstance(atom, Remainder):
                return with_number("arith.remui", inner, by)
            quotient = with_number("arith.divui", inner, by)
            return with_number("arith.subi", quotient, lift) if lift else quotient
        return narrow if format is I32 else apply("arith.extsi", [narrow], I64.type)

    def mask(self, conditions: Sequence[Index]) -> Tensor:
        def depth(condition: Index) -> int:
            return self._scopes.scope_of(condition.grains).depth

        parts = [self._condition(condition) for condition in sorted(conditions, key=depth)]
        return reduce(lambda first, second: apply("arith.andi", [first, second], I1.type), parts)

    def _condition(self, condition: Index) -> Tensor:
        if (mask := mask_of(condition)) is not None:
            return self.data(mask)

        def make() -> Tensor:
            (side, limit), predicate = self.as_bound(condition), IntPredicate.SLT
            if not limit.terms and max(condition.terms.values(), key=abs) > 0:
                side, limit, predicate = -side, 1 - limit, IntPredicate.SGE
            format = _format_for(condition)
            bound = self._sum(limit, format)
            operands = [self._sum(side, format), bound]
            return apply("arith.cmpi", operands, I1.type, predicate=predicate)

        tensor: Tensor = self._scopes.once(("holds", condition), condition.grains, make)
        return tensor

    def pointer(self, buffer: int, format: Format, offset: Index, lanes: Dimensions = ()) -> Tensor:
        """Each step is added to the pointer apart, so that only a step that needs it is 64-bit.

        An offset that runs of lanes share is repeated to fill `lanes` before it is added, since
        AMD's back end cannot reshape a tensor of pointers.
        """
        own = self._scopes.dimensions_of(offset.grains)
        lanes = union(own, tuple(each for each in lanes if dict(own).get(each[0], 1) > 1))

        def make() -> Tensor:
            if offset.value == 0:
                base = self._pointers[buffer]
                if format_of(base.type) is format:
                    return Tensor(base)
                return Tensor(build("tt.bitcast", [base], pointer_type(format)))
            early, late = self._steps(offset)
            step = self._step(buffer, late)
            filled = tuple((a, dict(lanes)[a] if n > 1 else n) for a, n in step.dimensions)
            operands = [
                self.pointer(buffer, format, early, lanes),
                Tensor(spread(step, filled), filled),
            ]
            return apply("tt.addptr", operands, pointer_type(format))

        tensor: Tensor = self._scopes.once((buffer, format, offset, lanes), offset.grains, make)
        return tensor

    def _step(self, buffer: int, step: Index) -> Tensor:
        """In a column-major buffer, strides are built from the run-time length."""
        if (length := self._length) is None or buffer not in length.batch.column_major:
            return self.index(step)
        across = {a: c for a, c in step.terms.items() if length.along.isdisjoint(a.grains)}
        columns = Index(across, step.constant).split(length.batch.length)[0]
        if columns.value == 0:
            return self.index(step)
        rest = step - columns * length.batch.length
        format = _format_for(columns * length.batch.axis.size + rest)
        factors = [self.index(columns, format), self.index(length.variable.index, format)]
        product = apply("arith.muli", factors, format.type)
        if rest.value == 0:
            return product
        return apply("arith.addi", [product, self.index(rest, format)], format.type)

    def _steps(self, offset: Index) -> tuple[Index, Index]:
        """Scalars that no loop changes come first, then lanes, then each loop's terms."""

        def stage(atom: Atom) -> tuple[int, bool]:
            depth = self._scopes.scope_of(atom.grains).depth
            return depth, depth == 0 and bool(self._scopes.dimensions_of(atom.grains))

        last = max(map(stage, offset.terms), default=(0, False))
        if last == (0, False):
            return Index.of(0), offset
        late = Index({atom: c for atom, c in offset.terms.items() if stage(atom) == last})
        return Index(
            {a: c for a, c in offset.terms.items() if stage(a) != last}, offset.constant
        ), late


def pointer_type(format: Format) -> ir.Type:
    return tt.PointerType.get(format.type, 1)
