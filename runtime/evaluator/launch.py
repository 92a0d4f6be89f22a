"""One launch: its arguments as values, and its programs in batches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.effects import kernel_effects
from opt_fuse.dialects_ext.host import symbol_name
from opt_fuse.dialects_ext.numerics.scalar_arguments import as_passed

# Importing these registers their ops.
from opt_fuse.runtime.evaluator import descriptors, dots, inline_assembly, tensors  # noqa: F401
from opt_fuse.runtime.evaluator.arithmetic import number_as
from opt_fuse.runtime.evaluator.batch import Batch, LaunchState
from opt_fuse.runtime.evaluator.code import Code, Type
from opt_fuse.runtime.evaluator.control_flow import run_region
from opt_fuse.runtime.evaluator.errors import EvaluationError
from opt_fuse.runtime.evaluator.memory import Argument, Descriptor, Memory, Pointer
from opt_fuse.runtime.evaluator.values import Value
from opt_fuse.targets.arithmetic import Deviations, deviations_of
from opt_fuse.targets.gpus import gpu_named

MEMORY_LIMIT = 8 << 30
"""The most bytes that a launch may take beyond its buffers."""

LANES_PER_BATCH = 1 << 20
"""Programs run together until their largest tile has this many lanes in all."""


class PreparedKernel:
    """A kernel that is read once and can be launched many times. Keep its module unchanged.

    Ops that differ between GPUs follow `target`, or else the target of the kernel's module. With
    neither, each rounds once, and integer sums wrap.
    """

    def __init__(self, kernel: ir.Operation, target: str = "") -> None:
        self._kernel = kernel
        if not target and kernel.parent is not None:
            target = get_attribute(kernel.parent.operation, "fuse.target", "")
        deviations = deviations_of(gpu_named(target)) if target else Deviations()
        with np.errstate(all="ignore"):
            self._code = Code(kernel, deviations)
        self._writes = kernel_effects(kernel).writes

    def launch(
        self,
        grid: Sequence[int],
        arguments: Sequence[Argument],
        *,
        reachable: Iterable[Memory] = (),
        memory_limit: int = MEMORY_LIMIT,
        divide_error: int = 0,
        check_races: bool = True,
    ) -> None:
        """Run every program. After an error, all memory is as it was before.

        `reachable` are the buffers, besides the arguments', whose addresses the kernel loads.
        `divide_error` moves each f32 `arith.divf` by that many units in the last place, to show
        what an approximate division could do.
        Without `check_races` a launch takes no memory in proportion to its buffers, and so an
        error cannot undo it.
        """
        types = self._code.body[0].argument_types
        if len(arguments) < len(types):
            arguments = [part for argument in arguments for part in _with_layout(argument)]
        if len(arguments) != len(types):
            raise self._error(f"takes {len(types)} arguments, not {len(arguments)}")
        memories = {
            position: (argument.base if isinstance(argument, Descriptor) else argument).memory
            for position, argument in enumerate(arguments)
            if isinstance(argument, Pointer | Descriptor)
        }
        x, y, z = [*grid, 1, 1, 1][:3]
        state = LaunchState(
            (x, y, z),
            list(dict.fromkeys([*memories.values(), *reachable])),
            {memory for position, memory in memories.items() if position in self._writes},
            memory_limit,
            divide_error,
            check_races,
        )
        try:
            with np.errstate(all="ignore"):
                self._run(state, [*map(self._value, range(len(types)), arguments, types)])
        except BaseException:
            state.undo()
            raise
        for memory in state.histories:
            if memory.defined is not None and memory.defined.all():
                memory.defined = None

    def _run(self, state: LaunchState, values: list[Any]) -> None:
        programs = range(math.prod(state.grid))
        size = max(1, LANES_PER_BATCH // max(self._code.largest_tile, 16))
        for start in programs[::size]:
            batch = Batch(state, programs[start : start + size], self._code.slot_count)
            run_region(batch, self._code.body, values)
        if not state.is_second_run and any(h.overwrote_a_read for h in state.histories.values()):
            # Padded lanes read what others write and do no harm. Now that every writer is
            # known, those loads give poison, which shows whether they reach a result.
            state.undo()
            state.is_second_run = True
            self._run(state, values)

    def _value(self, position: int, argument: Argument, type_: Type) -> Any:
        match argument:
            case Descriptor(base, shape, strides, padding) if type_.is_descriptor:
                fields = [*shape, *strides, padding == "nan"]
                return _pointer(base), *(Value.of(field, np.int64) for field in fields)
            case Pointer() if type_.is_pointer:
                return _pointer(argument)
            case None if type_.is_pointer:
                return Value.of(0, np.int64)
            case int() | float() | np.generic() if not (type_.is_descriptor or type_.shape):
                try:
                    number = argument.item() if isinstance(argument, np.generic) else argument
                    return Value(number_as(as_passed(number, type_.held), type_.held))
                except (TypeError, OverflowError) as error:
                    message = f"cannot take {argument!r} as argument {position}: {error}"
                    raise self._error(message) from None
        wanted = self._kernel.regions[0].blocks[0].arguments[position].type
        raise self._error(f"takes {wanted} as argument {position}, not {type(argument).__name__}")

    def _error(self, what: str) -> EvaluationError:
        return EvaluationError(
            f"@{symbol_name(self._kernel)} {what}", source_line(self._kernel.location)
        )


def _pointer(pointer: Pointer) -> Value:
    address = pointer.memory.address + pointer.byte_offset
    return Value(np.array([address], np.int64), memory=pointer.memory)


def _with_layout(argument: Argument) -> list[Argument]:
    if isinstance(argument, Descriptor):
        return [argument, *argument.shape, *argument.strides]
    return [argument]


def evaluate_launch(
    kernel: ir.Operation,
    grid: Sequence[int],
    arguments: Sequence[Argument],
    target: str = "",
    **options: Any,
) -> None:
    """Run one launch, with the options of `PreparedKernel.launch`."""
    PreparedKernel(kernel, target).launch(grid, arguments, **options)
