"""What a dependent launch does before its wait, and whether its neighbours allow that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import ir, ops_in, walk
from opt_fuse.dialects_ext.builder import defining_op, get_attribute
from opt_fuse.dialects_ext.effects import effects_of
from opt_fuse.dialects_ext.group_ops import GroupOp
from opt_fuse.dialects_ext.host import HostFunction, Launch, Storage, kernels_of
from opt_fuse.dialects_ext.numerics.formats import is_address
from opt_fuse.dialects_ext.refusals import Reason, Refusal
from opt_fuse.dialects_ext.timing_ops import DEPENDENT, Timing, timing_of
from opt_fuse.dialects_ext.traits import Effect, traits_of

EARLY_ACCESS = Reason(
    "early-access",
    "An author's kernel has `launch_pdl`, and may act before `gdc_wait` in a way that was safe "
    "only between its original neighbours. It gets a plain launch.",
    "Call `gdc_wait()` first in the kernel, outside any loop or branch",
)
WAS_FOLLOWED = "fuse.was_followed"
"""From raising until emission, on a launch whose trigger was meant for another of its program."""


@dataclass(frozen=True)
class Preamble:
    """What a kernel does before every program has waited."""

    reads: frozenset[int] = frozenset()
    """The positions of the arguments that it loads through."""
    triggers: bool = False


def is_trigger(op: ir.Operation) -> bool:
    return timing_of(op) is Timing.TRIGGER


def may_touch_memory(op: ir.Operation) -> bool:
    """Making a descriptor does: it is written to scratch memory."""
    return any(
        traits_of(each).effect not in (Effect.NONE, Effect.TIMING)
        or each.name == "tt.make_tensor_descriptor"
        for each in (op, *walk(op))
    )


def preamble_of(kernel: ir.Operation) -> Preamble | None:
    """None if a program may not wait, or may first do anything but load from its arguments."""
    entry, reads, triggers = kernel.regions[0].blocks[0], set[int](), False
    for op in ops_in(entry):
        if timing_of(op) is Timing.WAIT:
            return Preamble(frozenset(reads), triggers)
        triggers |= any(map(is_trigger, (op, *walk(op))))
        if may_touch_memory(op):
            is_load = traits_of(op).effect is Effect.READ
            if not is_load or (sources := _arguments_behind(op.operands[0], entry)) is None:
                return None
            reads |= sources
    return None


def _arguments_behind(address: ir.Value, entry: ir.Block) -> set[int] | None:
    arguments, found, pending, seen = list(entry.arguments), set(), [address], set()
    while pending:
        if (op := defining_op(value := pending.pop())) is None:
            found.add(arguments.index(value))
        elif op not in seen:
            seen.add(op)
            sources = [operand for operand in op.operands if is_address(operand.type)]
            if not (sources and traits_of(op).forwards_addresses):
                return None
            pending += sources
    return found


def followed_by_launches(host: HostFunction) -> set[ir.Operation]:
    """The steps whose successor on the GPU is a launch of this program, and so is known."""
    steps = _steps(host)
    pairs = zip(steps, steps[1:], strict=False)
    return {op for op, following in pairs if _becomes_a_launch(following)}


def _becomes_a_launch(op: ir.Operation) -> bool:
    """A group of one torch operator may run as that operator again."""
    return op.name == "fuse.launch" or (op.name == "fuse.group" and not GroupOp(op).operator)


def triggering_launches(host: HostFunction) -> list[Launch]:
    """The launches that let another of this program start early."""
    kernels = kernels_of(host.module)
    names = {name for name, kernel in kernels.items() if any(map(is_trigger, walk(kernel)))}
    followed = followed_by_launches(host) if names else set()
    return [each for each in host.launches if each.kernel_name in names and each.op in followed]


def _steps(host: HostFunction) -> list[ir.Operation]:
    """The host ops that may give the GPU work."""
    return [
        op
        for op in host.ops
        if traits_of(op).effect is not Effect.NONE
        and op.name not in ("memref.dealloc", "func.return")
        and not (op.name == "fuse.launch" and math.prod(Launch(op).grid) == 0)
    ]


def unsafe_launches(host: HostFunction) -> Iterator[tuple[Launch, Refusal]]:
    """The authors' dependent launches that are not proved safe where they now are, in order."""
    steps, kernels = _steps(host), kernels_of(host.module)
    followed, written = followed_by_launches(host), None
    for before, op in zip([None, *steps], steps, strict=False):
        if op.name != "fuse.launch" or _is_settled(op):
            continue
        launch, written = Launch(op), written or _written(host, kernels)
        if (preamble := preamble_of(kernels[launch.kernel_name])) is None:
            yield launch, EARLY_ACCESS("it may store, or end, before it waits")
            continue
        views = [host.view(launch.operands[position]) for position in preamble.reads]
        if any(view is None or view.storage in written for view in views):
            yield launch, EARLY_ACCESS("before it waits, it loads what this program writes")
        elif views and not (before is not None and _is_settled(before)):
            yield launch, EARLY_ACCESS("it loads before it waits, and unknown work may still run")
        elif preamble.triggers and op not in followed:
            yield launch, EARLY_ACCESS("before it waits, it lets an unknown launch start")


def _is_settled(op: ir.Operation) -> bool:
    """Whether a step is a launch that lets nothing start until all before it has ended."""
    is_plain = not get_attribute(op, DEPENDENT)
    return op.name == "fuse.launch" and (is_plain or "fuse.tile" in op.attributes)


def _written(host: HostFunction, kernels: Mapping[str, ir.Operation]) -> set[Storage]:
    operands = (op.operands[n] for op in host.ops for n in effects_of(op, kernels).writes)
    return {view.storage for value in operands if (view := host.view(value))}
