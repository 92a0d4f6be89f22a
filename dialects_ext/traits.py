"""The one table of what ops do to memory, lanes and control. An op without a row is unknown."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.numerics.scalar_ops import SCALAR_OPS
from opt_fuse.dialects_ext.timing_ops import timing_of

MAY_COLLIDE = "fuse.may_collide"
"""On an emitted store whose addresses are data. Of the values that meet, any may stay."""

Effect = Enum("Effect", "UNKNOWN NONE READ WRITE ATOMIC DIAGNOSTIC TIMING")
"""What an op does beside giving results and running its regions. A diagnostic prints or aborts.

An op of `timing_ops.py` does nothing where each launch starts after the one before has ended.
"""


@dataclass(frozen=True)
class Traits:
    effect: Effect = Effect.NONE
    """A read, a write or an atomic goes through operand 0: pointers, or a descriptor."""
    mask: int | None = None
    """The position of an access's optional mask."""
    starts: int | None = None
    """The position of the first of the indices at which a descriptor's block starts."""
    moves_lanes: bool = False
    """Each lane of a result is a copy of a lane of an operand."""
    rearranges: bool = False
    """It makes one tensor of all the lanes of its one operand."""
    broadcasts: bool = False
    """It rearranges only by adding axes, or by repeating along them."""
    forwards_addresses: bool = False
    """Its results may point wherever its operands do, and it does nothing else with an address."""
    is_loop: bool = False
    is_view: bool = False
    """A host op whose result is another name for the memory of its first operand."""

    @property
    def accesses_memory(self) -> bool:
        return self.effect in (Effect.READ, Effect.WRITE, Effect.ATOMIC)


_ROWS = {
    "tt.load": Traits(Effect.READ, mask=1),
    "tt.store": Traits(Effect.WRITE, mask=2),
    "tt.atomic_rmw": Traits(Effect.ATOMIC, mask=2),
    "tt.atomic_cas": Traits(Effect.ATOMIC),
    "tt.descriptor_load": Traits(Effect.READ, starts=1),
    "tt.descriptor_store": Traits(Effect.WRITE, starts=2),
    "tt.descriptor_reduce": Traits(Effect.ATOMIC, starts=2),
    "tt.descriptor_gather": Traits(Effect.READ),
    "tt.descriptor_scatter": Traits(Effect.WRITE),
    "tt.print tt.assert": Traits(Effect.DIAGNOSTIC),
    "tt.splat tt.broadcast tt.expand_dims": Traits(
        moves_lanes=True, rearranges=True, broadcasts=True, forwards_addresses=True
    ),
    "tt.reshape tt.trans": Traits(moves_lanes=True, rearranges=True, forwards_addresses=True),
    "tt.unsplat tt.join tt.split tt.cat": Traits(moves_lanes=True, forwards_addresses=True),
    "tt.gather": Traits(moves_lanes=True),
    "tt.addptr tt.bitcast tt.ptr_to_int tt.int_to_ptr": Traits(forwards_addresses=True),
    "tt.make_tensor_descriptor tt.make_tensor_ptr tt.advance": Traits(forwards_addresses=True),
    "arith.select": Traits(forwards_addresses=True),
    "scf.for scf.while": Traits(is_loop=True),
    "scf.if scf.execute_region scf.yield scf.condition cf.br cf.cond_br": Traits(),
    "tt.func tt.return gpu.barrier ttg.barrier llvm.intr.assume": Traits(),
    "tt.reduce tt.reduce.return tt.scan tt.scan.return tt.map_elementwise": Traits(),
    "tt.dot tt.dot_scaled tt.histogram tt.elementwise_inline_asm": Traits(),
    "arith.constant ub.poison tt.make_range tt.get_program_id tt.get_num_programs": Traits(),
    "memref.reinterpret_cast fuse.bitcast fuse.descriptor": Traits(is_view=True),
    "memref.alloc": Traits(),
}
TRAITS = dict.fromkeys(SCALAR_OPS, Traits()) | {
    name: row for names, row in _ROWS.items() for name in names.split()
}
_UNKNOWN = Traits(Effect.UNKNOWN)
_TIMING = Traits(Effect.TIMING)
_STATES_ITS_PURITY = ("tt.extern_elementwise", "tt.elementwise_inline_asm")


def traits_of(op: ir.Operation) -> Traits:
    name = op.name
    if name in _STATES_ITS_PURITY and not get_attribute(op, "pure"):
        return _TIMING if timing_of(op) else _UNKNOWN
    return TRAITS.get(name, _UNKNOWN)
