"""Which operators share a group from the start.

An operator joins those that read its result where that only takes launches and traffic away, so no
prediction is needed. Every other merge is left to the fusion passes. The rules are those of
`common/grouping.py`, for operators that read and write memory.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr import Dot, Expr, Load, Op, Reduce, Within, Write
from opt_fuse.dialects_ext.expr.group import renumber
from opt_fuse.dialects_ext.host import Storage
from opt_fuse.dialects_ext.numerics.scalar_ops import CHECKED
from opt_fuse.passes.analysis.accesses import Access, Accesses
from opt_fuse.passes.analysis.normal_form import normalize
from opt_fuse.passes.fusion.merging import forward
from opt_fuse.passes.fusion.policy import NOT_PROFITABLE
from opt_fuse.passes.importing.aten.calls import Operator
from opt_fuse.passes.importing.aten.integer_products import in_integers, is_cast_byte
from opt_fuse.passes.planning.schedule import check_indices, check_size, dots_in, schedule
from opt_fuse.passes.remarks import Refusal

_MOST_OPERATORS = 24
_LONG_REDUCTION, _FEW_RESULTS = 2**14, 128
"""Torch spreads a longer reduction with fewer results over the GPU, and one kernel would not."""
_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")


@dataclass(frozen=True)
class Joined:
    """The operators of one group, in order. Only what the last writes goes to memory."""

    operators: tuple[Operator, ...]
    storages: tuple[Storage, ...]
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class _Traits:
    stands_alone: bool
    """A vendor's kernel may do it better, so only a prediction can merge it."""
    is_cheap: bool
    """It costs less to compute again than to store."""
    reduces: bool
    spread: frozenset[int]
    """The slots of which it reads an element for many results."""
    loaded: frozenset[int]
    checked: frozenset[int]
    """The slots of the indices that it checks, which it must load."""


class _Use(NamedTuple):
    last: Operator
    """The operator whose group computes the reader."""
    is_spread: bool
    is_reduced: bool


@lru_cache(maxsize=1 << 12)
def _traits(writes: tuple[Write, ...]) -> _Traits:
    nodes = list(expr.nodes(write.value for write in writes))
    loads = [node for node in nodes if isinstance(node, Load)]
    reductions = [node for node in nodes if isinstance(node, Reduce)]
    is_narrow = any(
        each.axis.size > _LONG_REDUCTION and math.prod(a.size for a in each.grains) < _FEW_RESULTS
        for each in reductions
    )
    checks = [node for node in nodes if isinstance(node, Op) and node.name == CHECKED]
    axes = {axis for write in writes for axis in write.axes}
    return _Traits(
        stands_alone=is_narrow or any(isinstance(node, Dot) for node in nodes),
        is_cheap=not reductions and (not loads or all(map(_only_moves, nodes))),
        reduces=bool(reductions),
        spread=frozenset(load.buffer for load in loads if not axes <= load.grains.keys()),
        loaded=frozenset(load.buffer for load in loads),
        checked=frozenset(load.buffer for load in expr.nodes(checks) if isinstance(load, Load)),
    )


def _only_moves(node: Expr) -> bool:
    if not isinstance(node, Op) or node.name in _WIDENINGS:
        return True
    if node.name in ("arith.sitofp", "arith.uitofp", "tt.fp_to_fp"):
        return node.format.bits > node.operands[0].format.bits
    return node.name == "arith.select" and isinstance(node.operands[0], Within)


def join(operators: Sequence[Operator], accesses: Accesses) -> list[Joined]:
    """The groups for a host function's operators, in order."""
    stored: set[Operator] = set()
    while True:
        members, producers = _Joiner(operators, accesses).choose(stored)
        groups, count = [], len(stored)
        for chosen in members:
            try:
                groups.append(_joined(chosen, producers))
            except Refusal:
                stored.update(chosen)
        if len(stored) == count:
            return groups


Producers = dict[Operator, list[Operator]]
"""For each operator, those whose results it computes instead of loading."""


class _Joiner:
    def __init__(self, operators: Sequence[Operator], accesses: Accesses) -> None:
        self._operators, self._accesses = operators, accesses
        self._by_op: dict[ir.Operation, Operator] = {each.op: each for each in operators}
        self._positions = {
            self._by_op[access.op]: access.position
            for users in accesses.of.values()
            for access in users
            if access.op in self._by_op
        }

    def choose(self, stored: set[Operator]) -> tuple[list[list[Operator]], Producers]:
        """Go from the last operator back, so that the groups of each one's readers are known."""
        members: dict[Operator, list[Operator]] = {}
        uses: dict[Operator, set[_Use]] = {}
        producers: Producers = defaultdict(list)
        for operator in reversed(self._operators):
            readers = None if operator in stored else self._readers(operator)
            found = {use for each in readers or () for use in _through(each, operator, uses)}
            lasts = {use.last for use in found}
            has_room = all(len(members[last]) < _MOST_OPERATORS for last in lasts)
            if readers is not None and has_room and self._may_join(operator, found):
                uses[operator] = found
                for last in lasts:
                    members[last].insert(0, operator)
                for reader in readers:
                    producers[reader].append(operator)
            else:
                members[operator], uses[operator] = [operator], {_Use(operator, False, False)}
        return list(members.values())[::-1], producers

    def _later(self, operator: Operator, storage: Storage) -> list[Access]:
        users = self._accesses.of[storage]
        return users[bisect.bisect(users, self._positions[operator], key=lambda a: a.position) :]

    def _readers(self, operator: Operator) -> list[Operator] | None:
        """Those that see an operator's result, if it need not be in memory for any of them."""
        storage = operator.storages[operator.writes[0].buffer]
        if not (self._accesses.is_private(storage) and _writes_all(operator, storage)):
            return None
        readers = []
        for access in self._later(operator, storage):
            other = self._by_op.get(access.op)
            if other is None or other.storages.index(storage) in _traits(other.writes).checked:
                return None
            if _traits(other.writes).stands_alone and not self._multiplies_bytes(other):
                return None
            readers.append(other)
            if access.writes:
                return readers if _writes_all(other, storage) else None
        return readers

    def _multiplies_bytes(self, operator: Operator) -> bool:
        """Whether it is only a dot, of two tensors that were cast from int8."""
        dot = operator.writes[0].value
        if not isinstance(dot, Dot) or not all(isinstance(side, Load) for side in dot.children):
            return False
        read = (operator.storages[slot] for slot in _traits(operator.writes).loaded)
        casts = (self._by_op.get(self._accesses.sole_writer(storage)) for storage in read)
        return all(cast and is_cast_byte(cast.writes[0].value) for cast in casts)

    def _may_join(self, operator: Operator, uses: set[_Use]) -> bool:
        traits, lasts = _traits(operator.writes), {use.last for use in uses}
        if not lasts:
            return True
        end = max(self._positions[last] for last in lasts)
        if traits.stands_alone or not self._may_move(operator, end):
            return False
        if traits.is_cheap:
            return True
        if any(_traits(last.writes).stands_alone for last in lasts):
            return False
        is_repeated = len(lasts) > 1 or any(use.is_spread for use in uses)
        return not is_repeated and not (traits.reduces and any(use.is_reduced for use in uses))

    def _may_move(self, operator: Operator, end: int) -> bool:
        """Whether what it reads is the same until the op at `end` has run."""
        ordered = self._accesses.ordered
        if bisect.bisect(ordered, self._positions[operator]) != bisect.bisect(ordered, end):
            return False
        return not any(
            access.writes and access.position <= end
            for slot in _traits(operator.writes).loaded
            for access in self._later(operator, operator.storages[slot])
        )


def _through(reader: Operator, producer: Operator, uses: dict[Operator, set[_Use]]) -> set[_Use]:
    traits = _traits(reader.writes)
    slot = reader.storages.index(producer.storages[producer.writes[0].buffer])
    return {
        _Use(use.last, use.is_spread or slot in traits.spread, use.is_reduced or traits.reduces)
        for use in uses[reader]
    }


def _writes_all(operator: Operator, storage: Storage) -> bool:
    """Whether its one result is the whole of a storage."""
    write, *others = operator.writes
    size = math.prod(axis.size for axis in write.axes) * write.value.format.bytes
    if write.scatter:
        return False
    return not others and operator.storages[write.buffer] == storage and size == storage.bytes


_Member = tuple[tuple[Write, ...], tuple[int, ...], tuple[int, ...]]
"""An operator's writes, the group's slot for each of its own, and the members that it reads."""


def _joined(operators: Sequence[Operator], producers: Producers) -> Joined:
    storages = tuple(dict.fromkeys(storage for each in operators for storage in each.storages))
    members = tuple(
        (
            each.writes,
            tuple(map(storages.index, each.storages)),
            tuple(map(operators.index, producers[each])),
        )
        for each in operators
    )
    return Joined(tuple(operators), storages, _composed(members))


@lru_cache(maxsize=1 << 10)
def _composed(members: tuple[_Member, ...]) -> tuple[Write, ...]:
    """Raises a `Refusal` if several members cannot be one kernel."""
    done: list[tuple[Write, ...]] = []
    for own, slots, sources in members:
        writes = renumber(own, dict(enumerate(slots)))
        if earlier := [done[source][0] for source in sources]:
            before = writes
            writes = tuple(replace(write, value=forward(write.value, earlier)) for write in writes)
            check_indices(writes, before)
            check_size(writes)
        done.append(writes)
    if len(members) == 1:
        return tuple(map(normalize, done[-1]))
    result = tuple(map(normalize, expr.rewrite_writes(done[-1], in_integers)))
    if any(dot.format.is_float for dot in dots_in(write.value for write in result)):
        raise NOT_PROFITABLE("only a prediction can replace a vendor's matmul")
    schedule(result)
    return result
