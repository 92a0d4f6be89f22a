"""Branches, loops and calls. Where programs disagree, each path runs with the others masked."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import unsigned
from opt_fuse.dialects_ext.traits import Effect, traits_of
from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Block, Handler, Instruction, handles, runs
from opt_fuse.runtime.evaluator.errors import (
    AssertionFailed,
    EvaluationError,
    SpinLoop,
    Unsupported,
)
from opt_fuse.runtime.evaluator.values import Value, align, lanewise, select

MOST_IDLE_TRIPS = 1 << 14
"""How often a `while` loop may poll memory that does not change."""

Path = tuple[Value | None, list[Any]]
"""The programs that went one way, and the values that they bring."""


def _nobody(active: Value | None) -> bool:
    return active is not None and not active.data.any()


def _merge(active: Value | None, taken: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`taken` in the active programs, and `others` in the rest."""
    if active is None:
        return list(taken)
    return [_choose(active, new, old) for new, old in zip(taken, others, strict=True)]


def _choose(active: Value, new: Any, old: Any) -> Any:
    if new is old:
        return new
    # A descriptor is a tuple of values.
    return tuple(_merge(active, new, old)) if type(new) is tuple else select(active, new, old)


def _join(paths: Sequence[Path]) -> Path:
    active, values = paths[0]
    for other, brought in paths[1:]:
        assert active is not None and other is not None, "the paths are disjoint"
        values = _merge(other, brought, values)
        active = lanewise(np.logical_or, active, other)
    return active, values


def _sides(batch: Batch, condition: Value) -> list[tuple[int, Value | None]]:
    """The sides of a branch that some program takes, 0 for true, and who takes each."""
    sides = enumerate([condition, condition.holding(~condition.data)])
    takers = [(side, batch.enabled(holds, "a branch")) for side, holds in sides]
    return [(side, active) for side, active in takers if not _nobody(active)]


def run_region(batch: Batch, blocks: list[Block], arguments: Sequence[Any]) -> list[Any]:
    """Run a function's body, which an early return splits into blocks."""
    if not blocks[0].successors:
        return batch.run(blocks[0], arguments)
    try:
        successors = {position: block.successors for position, block in enumerate(blocks)}
        order = [*TopologicalSorter(successors).static_order()][::-1]
    except CycleError:
        raise Unsupported("a loop made of branches", blocks[0].terminator.where) from None
    arrivals: dict[int, list[Path]] = {0: [(batch.active, list(arguments))]}
    returns: list[Path] = []
    for position in order:
        if position not in arrivals:
            continue
        block = blocks[position]
        active, values = _join(arrivals[position])
        with batch.only(active):
            values = batch.run(block, values)
            if not block.successors:
                returns.append((active, values))
            for target, path in _departures(batch, block, values):
                arrivals.setdefault(target, []).append(path)
    return _join(returns)[1]


def _departures(batch: Batch, block: Block, values: list[Any]) -> list[tuple[int, Path]]:
    branch = block.terminator
    if branch.name == "cf.switch":
        raise Unsupported("the evaluator cannot run 'cf.switch'", branch.where)
    if branch.name != "cf.cond_br":
        return [(target, (batch.active, values)) for target in block.successors]
    split = 1 + branch.attributes["operandSegmentSizes"][1]
    passed = values[1:split], values[split:]
    try:
        sides = _sides(batch, values[0])
    except EvaluationError as error:
        raise type(error)(error.message, branch.where) from None
    return [(block.successors[side], (active, passed[side])) for side, active in sides]


@runs("tt.call", "scf.execute_region")
def _call(inst: Instruction, batch: Batch, *arguments: Any) -> list[Any]:
    return run_region(batch, inst.regions[0], arguments)


@runs("scf.if")
def _if(inst: Instruction, batch: Batch, condition: Value) -> list[Any]:
    paths: list[Path] = []
    for side, active in _sides(batch, condition):
        with batch.only(active):
            region = inst.regions[side]
            paths.append((active, batch.run(region[0], []) if region else []))
    return _join(paths)[1]


@runs("scf.for")
def _for(
    inst: Instruction, batch: Batch, start: Value, stop: Value, stride: Value, *initial: Any
) -> list[Any]:
    def widened(bound: Value) -> Value:
        data = unsigned(bound.data) if "unsignedCmp" in inst.attributes else bound.data
        return Value(data.astype(np.int64), bound.sharing)

    for bound in (start, stop, stride):
        batch.require_defined(bound, batch.active, "a loop's bound")
    dtype, carried = start.data.dtype, list(initial)
    counter, stop, stride = widened(start), widened(stop), widened(stride)
    endless = lanewise(lambda i, n, by: (i < n) & (by <= 0), counter, stop, stride)
    if not _nobody(batch.enabled(endless, "a loop's bound")):
        raise EvaluationError("this loop never ends, since its step is not positive")
    while not _nobody(active := batch.enabled(lanewise(np.less, counter, stop), "a loop")):
        with batch.only(active):
            index = counter.holding(counter.data.astype(dtype))
            yielded = batch.run(inst.regions[0][0], [index, *carried])
        carried = yielded if active is batch.active else _merge(active, yielded, carried)
        # A program that is done waits for the others. Its counter must not wrap meanwhile.
        counter = lanewise(
            lambda i, n, by: np.where(i < n, i + np.maximum(by, 0), i), counter, stop, stride
        )
    return carried


@handles("scf.while")
def _while(inst: Instruction) -> Handler:
    (before,), (after,) = inst.regions
    polls = _polls_memory(inst)

    def run(batch: Batch, *initial: Any) -> list[Any]:
        active, carried, idle_trips = batch.active, list(initial), 0
        results: list[Any] | None = None
        while True:
            changes = batch.launch.changes
            with batch.only(active):
                condition, *passed = batch.run(before, carried)
                results = passed if results is None else _merge(active, passed, results)
                active = batch.enabled(condition, "a loop's condition")
            if _nobody(active):
                return results
            with batch.only(active):
                previous, carried = carried, batch.run(after, passed)
            idle_trips = idle_trips + 1 if batch.launch.changes == changes else 0
            stuck = idle_trips > 1 and _same(active, previous, carried)
            if stuck or (polls and idle_trips > MOST_IDLE_TRIPS):
                raise SpinLoop(
                    "this loop spins: nothing changes while it waits. The evaluator runs programs"
                    " in lockstep, so it cannot run one that waits for another"
                )

    return run


def _polls_memory(inst: Instruction) -> bool:
    fetches = inst.results and traits_of(inst.op).effect is Effect.ATOMIC
    if fetches or inst.attributes.get("isVolatile"):
        return True
    blocks = (block for region in inst.regions for block in region)
    return any(_polls_memory(inner) for block in blocks for inner in block.instructions)


def _same(active: Value | None, old: Sequence[Any], new: Sequence[Any]) -> bool:
    for before, after in zip(old, _merge(active, new, old), strict=True):
        if type(before) is tuple:
            if not _same(None, before, after):
                return False
            continue
        _, (before, after) = align([before, after])
        if (unsigned(before.data) != unsigned(after.data)).any():
            return False
    return True


@runs("tt.assert")
def _assert(inst: Instruction, batch: Batch, condition: Value) -> None:
    if not _nobody(batch.enabled(condition.holding(~condition.data), "an assertion")):
        raise AssertionFailed(f"assertion failed: {inst.attributes['message']}")


@runs("gpu.barrier", "ttg.barrier")
def _barrier(inst: Instruction, batch: Batch) -> None:
    batch.unfenced.clear()


@runs("ttg.local_barrier", "llvm.intr.assume", "tt.print")
def _no_effect(inst: Instruction, batch: Batch, *operands: Value) -> None:
    """A program's lanes already run in lockstep, and hints are not trusted."""
