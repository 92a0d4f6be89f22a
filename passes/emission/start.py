"""Builds what comes before a kernel's first load: its prefetch, its wait and its trigger."""

from __future__ import annotations

from collections.abc import Iterable

from opt_fuse.dialects_ext.bindings import ir, ops_in, walk
from opt_fuse.dialects_ext.builder import build, constant
from opt_fuse.dialects_ext.expr import Expr
from opt_fuse.dialects_ext.numerics.formats import I1
from opt_fuse.dialects_ext.timing_ops import Timing, create_timing
from opt_fuse.dialects_ext.traits import traits_of
from opt_fuse.passes.analysis.launch_order import may_touch_memory
from opt_fuse.passes.emission.indices import IndexEmitter
from opt_fuse.passes.emission.scopes import Scopes, Tensor, spread
from opt_fuse.passes.planning.plan import KernelPlan
from opt_fuse.passes.planning.prefetch import first_lines


def request_weights(
    plan: KernelPlan, values: Iterable[Expr], scopes: Scopes, indices: IndexEmitter
) -> None:
    """Call this with the values of one program, before any of them is built."""
    if plan.persistent:
        return  # A loop over tiles comes after the wait, and has its own pipeline.
    for load in first_lines(plan, values, scopes.scalars):
        dimensions = scopes.dimensions_of(load.grains)
        pointer = indices.pointer(load.buffer, load.format, load.offset, dimensions)
        with scopes.at(scopes.root):
            mask = indices.mask(load.guards) if load.guards else Tensor(constant(1, I1.type))
            create_timing(Timing.PREFETCH, spread(pointer, dimensions), spread(mask, dimensions))


def order_launch(body: ir.Block, plan: KernelPlan, is_followed: ir.Value) -> None:
    """Wait before the first access and outside every loop, since Triton pipelines loads over it.

    The trigger comes after the wait, so the next launch never runs beside the one before this.
    An argument turns it on, so that equal layers share a kernel whatever follows them.
    """
    *ops, end = ops_in(body)
    first = next((op for op in ops if may_touch_memory(op) or traits_of(op).is_loop), end)
    with ir.InsertionPoint(first):
        create_timing(Timing.WAIT)
    pairs = zip(ops, [*ops[1:], end], strict=True)
    after_loops = [following for op, following in pairs if _has_loop(op)]
    with ir.InsertionPoint(after_loops[-1] if plan.start.triggers_late and after_loops else first):
        create_timing(Timing.TRIGGER, build("arith.trunci", [is_followed], I1.type))


def _has_loop(op: ir.Operation) -> bool:
    return any(traits_of(each).is_loop for each in (op, *walk(op)))
