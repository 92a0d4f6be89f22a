"""Which operands a host op may read and write."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import Launch
from opt_fuse.dialects_ext.numerics.formats import is_address
from opt_fuse.dialects_ext.traits import Effect, traits_of


@dataclass(frozen=True)
class Effects:
    """Operand positions. Each stands for the operand's whole storage, not just its view."""

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()


def effects_of(op: ir.Operation, kernels: Mapping[str, ir.Operation]) -> Effects:
    """The effects of any op in a host function. One that declares none may touch everything."""
    if op.name == "fuse.launch":
        return kernel_effects(kernels[Launch(op).kernel_name])
    if traits_of(op).effect is Effect.NONE:
        return Effects()
    memory = [i for i, value in enumerate(op.operands) if isinstance(value.type, ir.MemRefType)]
    if op.name == "func.return":
        return Effects(reads=frozenset(memory))
    return Effects(
        frozenset(get_attribute(op, "reads", memory)),
        frozenset(get_attribute(op, "writes", memory)),
    )


def kernel_effects(kernel: ir.Operation) -> Effects:
    """Follow each pointer argument to the loads and stores that it can reach."""
    arguments = enumerate(kernel.regions[0].blocks[0].arguments)
    found = {position: _accesses(value) for position, value in arguments if is_address(value.type)}
    return Effects(
        frozenset(position for position in found if Effect.READ in found[position]),
        frozenset(position for position in found if Effect.WRITE in found[position]),
    )


def _accesses(pointer: ir.Value) -> set[Effect]:
    accesses = set()
    seen, pending = {pointer}, [pointer]
    while pending:
        for use in pending.pop().uses:
            op, position = use.owner.operation, use.operand_number
            derived = _derived(op, position)
            if derived is not None:
                pending += [value for value in derived if value not in seen]
                seen.update(derived)
            elif position == 0 and traits_of(op).effect in (Effect.READ, Effect.WRITE):
                accesses.add(traits_of(op).effect)
            elif traits_of(op).effect is not Effect.TIMING:
                return {Effect.READ, Effect.WRITE}
    return accesses


def _derived(op: ir.Operation, position: int) -> list[ir.Value] | None:
    """The values that carry on a pointer given to `op`, or None if `op` consumes it."""
    if traits_of(op).forwards_addresses:
        return list(op.results)
    if op.name == "scf.for" and position >= 3:
        return [op.results[position - 3], op.regions[0].blocks[0].arguments[position - 2]]
    if op.name == "scf.while":
        return [op.regions[0].blocks[0].arguments[position]]
    parent = op.parent.operation
    if op.name == "scf.condition":
        return [parent.results[position - 1], parent.regions[1].blocks[0].arguments[position - 1]]
    if op.name == "scf.yield" and parent.name == "scf.if":
        return [parent.results[position]]
    if op.name == "scf.yield" and traits_of(parent).is_loop:
        return _derived(parent, position + 3 * (parent.name == "scf.for"))
    return None
