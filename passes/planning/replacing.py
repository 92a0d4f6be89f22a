"""What `auto` runs for a group that merges with nothing more: its author's kernel, or a new one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir, walk
from opt_fuse.dialects_ext.builder import defining_op, get_attribute
from opt_fuse.dialects_ext.expr.group import Computation, Group
from opt_fuse.dialects_ext.host import HostFunction, kernels_of
from opt_fuse.dialects_ext.traits import Effect, traits_of
from opt_fuse.passes.analysis.shuffles import shuffles_in
from opt_fuse.passes.context import Context
from opt_fuse.passes.planning.counters import with_counters
from opt_fuse.passes.planning.counting import bytes_moved
from opt_fuse.passes.planning.launch_cost import authors_tile, in_one_launch
from opt_fuse.passes.planning.workload import describe, describe_bucket, top_of_bucket, tuning_key
from opt_fuse.passes.remarks import Reason
from opt_fuse.targets.cost.constants import constants_for
from opt_fuse.targets.cost.library import at_its_best, in_library
from opt_fuse.targets.cost.model import Estimate
from opt_fuse.targets.cost.prediction import Gain, Prediction, roofline_microseconds
from opt_fuse.targets.cost.problems import FEW_ROWS, Matmul, Problem, Rowwise
from opt_fuse.targets.cost.ranking import at_worst, best_tile, predict
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import strategies
from opt_fuse.targets.tiles import Tile, Tiles

UNPRICED_SCHEDULE = Reason(
    "unpriced-schedule",
    "An author's matmul uses tensor descriptors, warp specialization or an unrolled K loop. The "
    "cost model was fitted to none of them, so it cannot tell what a new kernel would lose.",
    'Use `fuse-run --tune` to let timing decide, or `fusion="always"` to merge them anyway',
)
_TUNED_SHARE = 0.7
"""Counted: a tuned GEMV's loop has had as little as this of the instructions of an emitted one."""


@dataclass(frozen=True)
class Alone:
    """The kernel that runs for a group."""

    is_authors: bool
    time: Prediction


def alone(host: HostFunction, group: Group, context: Context, zeroed: bool) -> Alone:
    """An author's kernel stays, unless it is a matmul that tuning or a clear gain replaces.

    `zeroed` says whether an earlier launch would zero the counters of a split K.
    """
    gpu, computation = context.gpu, group.computation
    emitted = Alone(False, as_emitted(computation, gpu, zeroed=zeroed))
    if not group.has_origin:
        return emitted
    authors = Alone(True, as_written(host, group, gpu))
    if group.operator or not isinstance(describe_bucket(computation, gpu), Matmul):
        return authors
    if verdict := context.verdict(tuning_key(computation, gpu)):
        return emitted if verdict.emit else authors
    if unpriced_features(host, group, gpu):
        return authors
    gain = Gain.of(emitted.time, authors.time, Prediction(), gpu)
    return emitted if gain.is_clear or _gains_descriptors(host, group, gpu) else authors


def _gains_descriptors(host: HostFunction, group: Group, gpu: Gpu) -> bool:
    """Whether an fp8 loop would be faster with its author's own blocks, persistent and fed by
    descriptors. The loop is then on both sides, and so is the model's error in it.

    Only for fp8 is there a published timing of that change.
    """
    problem, own = describe_bucket(group.computation, gpu), _own_tile(host, group, gpu)
    if not (own and isinstance(problem, Matmul) and problem.kind == "float8"):
        return False
    best = best_tile(problem, gpu)[0]
    if not best.persistent:
        return False
    copied = own.with_knobs(persistent=best.persistent, descriptor_loads=True)
    before, *after = (as_emitted(group.computation, gpu, tile) for tile in (own, copied, best))
    return all(each.microseconds < before.microseconds for each in after)


def as_emitted(
    computation: Computation, gpu: Gpu, tile: Tile | None = None, zeroed: bool = False
) -> Prediction:
    """With this tile, or else the best. Like every choice, it is for the top of the bucket."""
    problem = with_counters(describe_bucket(computation, gpu), zeroed)
    return _prediction(computation, problem, tile or best_tile(problem, gpu)[0], gpu, False)


def _is_tuned(computation: Computation) -> bool:
    """Whether a GEMV's author has left no conversion of an integer for an emitted loop to save."""
    nodes = expr.nodes(write.value for write in computation.writes)
    return not any(isinstance(n, expr.Op) and n.name.endswith("itofp") for n in nodes)


def as_written(host: HostFunction, group: Group, gpu: Gpu) -> Prediction:
    """The author's kernel with its own tile. Where none can be read, it counts as well tiled.

    A torch matmul is a call of the vendor's library.
    """
    computation = group.computation
    problem, tile = describe_bucket(computation, gpu), _own_tile(host, group, gpu)
    if group.operator and isinstance(problem, Matmul):
        problem = at_its_best(problem)
        best = _prediction(computation, problem, best_tile(problem, gpu)[0], gpu, True)
        return in_library(problem, best, gpu)
    if not isinstance(problem, Matmul) and shuffles_in(w.value for w in computation.writes):
        # An author's butterfly may move lanes for less than an emitted one.
        problem = replace(problem, instructions=0, depth_instructions=0)
    if isinstance(problem, Rowwise) and (steps := problem.steps) and _is_tuned(computation):
        tuned = replace(steps, instructions=_TUNED_SHARE * steps.instructions)
        problem = replace(problem, steps=tuned)
    if isinstance(problem, Matmul) and problem.n < FEW_ROWS and problem.lhs.bits < 8:
        tile = None  # The model knows only how an emitted kernel would unpack weights on the left.
    return _prediction(computation, problem, tile or best_tile(problem, gpu)[0], gpu, True)


def unpriced_features(host: HostFunction, group: Group, gpu: Gpu) -> str:
    """What an author's matmul uses that the model has no price for, in words, or nothing."""
    if group.operator or not (group.has_origin and group.computation.dots):
        return ""
    ops = list(walk(_kernel(host, group)))
    # Other GPUs compile descriptors to pointers, and ignore a request to specialize.
    special = ops if gpu.arch.descriptors else []
    uses = {
        "tensor descriptors": any(traits_of(op).starts for op in special),
        "warp specialization": any("tt.warp_specialize" in op.attributes for op in special),
        "unrolled K loop": _is_unrolled(ops),
    }
    return " and ".join(name for name, is_used in uses.items() if is_used)


def _is_unrolled(ops: Sequence[ir.Operation]) -> bool:
    """Whether a loop has two dots that share no load, as gate and up or a byte's halves would."""
    dots = [op for op in ops if op.name == "tt.dot" and traits_of(op.parent).is_loop]
    return any(
        one.parent == other.parent and _loads_behind(one).isdisjoint(_loads_behind(other))
        for one, other in itertools.pairwise(dots)
    )


def _loads_behind(dot: ir.Operation) -> set[ir.Operation]:
    seen, pending = set[ir.Operation](), list(dot.operands)[:2]
    while pending:
        if (op := defining_op(pending.pop())) and op not in seen:
            seen.add(op)
            pending += [] if traits_of(op).effect is Effect.READ else op.operands
    return {op for op in seen if traits_of(op).effect is Effect.READ}


def _own_tile(host: HostFunction, group: Group, gpu: Gpu) -> Tile | None:
    if group.operator or not isinstance(launched := describe(group.computation, gpu), Matmul):
        return None
    return authors_tile(_kernel(host, group), get_attribute(group.op, "origin"), launched, gpu)


def _kernel(host: HostFunction, group: Group) -> ir.Operation:
    return kernels_of(host.module)[get_attribute(group.op, "origin")["kernel"].value]


def _prediction(
    computation: Computation, problem: Problem, tile: Tile, gpu: Gpu, is_authors: bool
) -> Prediction:
    predicted, risk = _estimate(problem, tile, gpu, strategies())
    if is_authors:
        predicted = in_one_launch(predicted, gpu)
    moved = bytes_moved(top_of_bucket(computation))
    roofline = roofline_microseconds(problem, moved, gpu, constants_for(gpu))
    return Prediction(
        float(predicted.microseconds[0]), float(np.max(predicted.launch)) + roofline, risk
    )


@lru_cache(maxsize=1 << 10)
def _estimate(problem: Problem, tile: Tile, gpu: Gpu, known: object) -> tuple[Estimate, float]:
    """`known` is only for the cache: a new strategy may change the estimate."""
    predicted = predict(problem, tiles := Tiles.of([tile]), gpu)
    return predicted, float((at_worst(problem, tiles, predicted, gpu) - predicted.microseconds)[0])
