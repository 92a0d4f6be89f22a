"""A kernel for gfx942: starts its waves as the hardware does, and runs them."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from opt_fuse.runtime.emulator.amdgcn import (
    control,
    global_access,
    lanes,
    lds,
    matrix,
    scalar,
    vector,
)
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction
from opt_fuse.runtime.emulator.amdgcn.listing import Listing
from opt_fuse.runtime.emulator.amdgcn.scheduler import Scheduler, flow_order
from opt_fuse.runtime.emulator.amdgcn.waves import EXEC, LANE_IDS, LANES, V0, Action, Waves
from opt_fuse.runtime.emulator.errors import EmulationError, StrayAccess, UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.launch import Batch, Launch, at_instruction
from opt_fuse.runtime.emulator.memory import allocate

DECODERS: dict[str, Decoder] = {
    opcode: decode
    for unit in (control, global_access, lanes, lds, matrix, scalar, vector)
    for opcode, decode in unit.DECODERS.items()
}

_MODE_FIELDS = {
    "float_round_mode_32": (0, 0),
    "float_round_mode_16_64": (2, 0),
    "float_denorm_mode_32": (4, 0),
    "float_denorm_mode_16_64": (6, 3),
    "dx10_clamp": (8, 1),
    "ieee_mode": (9, 1),
    "fp16_overflow": (23, 0),
}
"""The place in MODE of each directive, and the assembler's default."""
_PACKET_BYTES = 64


class AmdgcnKernel:
    def __init__(self, assembly: str) -> None:
        self._listing = listing = Listing(assembly)
        self.name = listing.name
        self.parameter_sizes: Sequence[int] = [
            each.size for each in listing.arguments if not each.is_hidden
        ]
        self._mode = sum(
            listing.directive(name, default) << place
            for name, (place, default) in _MODE_FIELDS.items()
        )
        self._ranks = flow_order(listing)
        self._actions: dict[int, Action] = {}
        self._branch_targets = {
            index for label, index in listing.labels.items() if not label.startswith(".Ltmp")
        }

    def run(self, batch: Batch) -> None:
        listing, launch = self._listing, batch.launch
        if launch.threads > (most := listing.metadata("max_flat_workgroup_size") or 1024):
            raise EmulationError(f"{self.name} takes at most {most} threads, not {launch.threads}")
        shared_bytes = launch.shared_bytes + listing.metadata("group_segment_fixed_size")
        private_bytes = listing.metadata("private_segment_fixed_size")
        waves = Waves(batch, shared_bytes, private_bytes, self._mode)
        arguments = self._arguments(launch)
        packet = _dispatch_packet(launch, private_bytes, shared_bytes, arguments)
        self._start(waves, batch, arguments, packet)
        with batch.memory.including(arguments, packet, listing.constants):
            self._execute(waves)

    def _arguments(self, launch: Launch) -> Array:
        """The launch's parameters, and those that the runtime adds."""
        hidden = {
            "grid_dims": 3,
            "dynamic_lds_size": launch.shared_bytes,
            "hostcall_buffer": global_access.HOST_CALL_ADDRESS,
        }
        for axis, count, size in zip("xyz", launch.grid, (launch.threads, 1, 1), strict=True):
            hidden |= {f"block_count_{axis}": count, f"group_size_{axis}": size}
        # LLVM merges and widens the loads of arguments, also past the last.
        segment = allocate(self._listing.metadata("kernarg_segment_size") + 64)
        given = iter(launch.parameters)
        for argument in self._listing.arguments:
            number = hidden.get(argument.kind.removeprefix("hidden_"), 0)
            data = number.to_bytes(argument.size, "little") if argument.is_hidden else next(given)
            segment[argument.offset :][: argument.size] = np.frombuffer(data, np.uint8)
        return segment

    def _start(self, waves: Waves, batch: Batch, arguments: Array, packet: Array) -> None:
        """Set the registers that the kernel's descriptor asks for, in the hardware's order."""
        directive = self._listing.directive
        pointers = {
            "dispatch_ptr": packet.ctypes.data,
            "queue_ptr": 0,
            "kernarg_segment_ptr": arguments.ctypes.data,
            "dispatch_id": 0,
        }
        wanted = [value for name, value in pointers.items() if directive(f"user_sgpr_{name}")]
        words = np.array(wanted, np.uint64).view(np.uint32).tolist()
        if directive("user_sgpr_private_segment_size"):
            words.append(waves.private.shape[1])
        preloaded = arguments[4 * directive("user_sgpr_kernarg_preload_offset") :]
        count = directive("user_sgpr_kernarg_preload_length")
        words += preloaded[: 4 * count].view(np.uint32).tolist()
        for register, word in enumerate(words):
            waves.write(register, np.full((1, 1), word, np.uint32))
        register = directive("user_sgpr_count", len(words))
        for axis, ids in zip("xyz", batch.program_ids, strict=True):
            if directive(f"system_sgpr_workgroup_id_{axis}", axis == "x"):
                waves.write_bits(register, ids.repeat(waves.per_program).astype(np.uint32)[:, None])
                register += 1
        threads = waves.numbers % waves.per_program * LANES + LANE_IDS
        waves.write_bits(EXEC, np.full((1, 1), (1 << LANES) - 1, np.uint64))
        waves.write(V0, threads.astype(np.uint32))
        waves.write_mask(EXEC, threads < batch.launch.threads)

    def _execute(self, waves: Waves) -> None:
        # Hardware that preloads arguments skips the code at the entry, which loads the same.
        lines, index = self._listing.lines, self._listing.labels[self.name]
        scheduler = Scheduler(waves, self._ranks, index)
        try:
            while (start := scheduler.choose()) is not None:
                index = start
                while (targets := self._run_line(index, waves)) is None:
                    index += 1
                scheduler.move(index, targets)
        except EmulationError as error:
            line = lines[min(index, len(lines) - 1)]
            raise at_instruction(error, self.name, line.text, line.where) from None

    def _run_line(self, index: int, waves: Waves) -> Array | int | None:
        targets = (self._actions.get(index) or self._decode(index))(waves)
        if targets is None and not waves.all_active and index + 1 in self._branch_targets:
            return index + 1  # Other waves may be waiting there to join these.
        return targets

    def _decode(self, index: int) -> Action:
        if index == len(self._listing.lines):
            raise StrayAccess("it runs past the end of the code")
        instruction = Instruction(self._listing, index)
        if (decode := DECODERS.get(instruction.opcode)) is None:
            raise UnknownInstruction(f"the instruction {instruction.opcode} is not emulated")
        action = decode(instruction)
        if instruction.modifiers:
            name = next(iter(instruction.modifiers))
            raise UnknownInstruction(f"the modifier {name} of {instruction.opcode} is not emulated")
        return self._actions.setdefault(index, action)


def _dispatch_packet(launch: Launch, private: int, shared: int, arguments: Array) -> Array:
    """HSA's description of the launch, which has the size of the grid in threads."""
    x, y, z = launch.grid
    sizes = launch.threads, 1, 1, 0, x * launch.threads % (1 << 32), y, z, private, shared
    fields = struct.pack("<2H4H5I2Q", 0, 3, *sizes, 0, arguments.ctypes.data)
    packet = allocate(_PACKET_BYTES, 0)
    packet[: len(fields)] = np.frombuffer(fields, np.uint8)
    return packet
