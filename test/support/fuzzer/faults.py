"""Faults to plant in the compiler, to show that the fuzzer catches their kind."""

import contextlib
from unittest import mock

from opt_fuse.dialects_ext import expr
from opt_fuse.passes.analysis import dependences
from opt_fuse.passes.emission import totals
from opt_fuse.passes.fusion import merging
from opt_fuse.passes.importing.aten import arithmetic, calls, joining


@contextlib.contextmanager
def dropped_rounding():
    """A value that was narrowed, stored, reloaded and widened is passed on as it was before."""
    forward = merging.forward

    def skip_round_trip(node):
        match node:
            case expr.Op(
                name="arith.extf", operands=[expr.Op(name="arith.truncf", operands=[wide])]
            ):
                return wide if wide.format is node.format else node
        return node

    def faulty(value, writes):
        forwarded = forward(value, writes)
        return value if forwarded is value else expr.rewrite(forwarded, skip_round_trip)

    merging.merge.cache_clear()
    try:
        with mock.patch.object(merging, "forward", faulty):
            yield
    finally:
        merging.merge.cache_clear()


def dropped_mask():
    """The terms of a reduction are not masked again after the arithmetic on their loads."""
    initialize = totals.Total.__init__

    def faulty(self, emitter, node, position, *rest):
        initialize(self, emitter, node, position, *rest)
        self.terms = expr.substitute_all(node.children, {node.axis: position})

    return mock.patch.object(totals.Total, "__init__", faulty)


def ignored_hazard():
    """Two groups merge whatever stands between them."""
    return mock.patch.object(dependences.Dependences, "_blocker", return_value=None)


def moved_operator():
    """A torch operator joins its reader, though what it reads is overwritten between them."""
    return mock.patch.object(joining._Joiner, "_may_move", return_value=True)


@contextlib.contextmanager
def rounded_scalar():
    """`mul` and `div` round a Python number to their tensor's type first."""
    calls._writes.cache_clear()
    try:
        with mock.patch.object(arithmetic, "_is_scalar", return_value=False):
            yield
    finally:
        calls._writes.cache_clear()


FAULTS = {
    "dropped-rounding": dropped_rounding,
    "dropped-mask": dropped_mask,
    "ignored-hazard": ignored_hazard,
}
OPERATOR_FAULTS = {"moved-operator": moved_operator, "rounded-scalar": rounded_scalar}
"""Only the mixed generator can catch these."""
