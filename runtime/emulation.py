"""Launches what Triton compiled on the emulators, in the place of its launcher and a driver."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.numerics.formats import format_of
from opt_fuse.runtime.emulator import Launch, Settings, UnknownInstruction, emulate, read_kernel
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.memory import Changes, UnknownChanges, allocate
from opt_fuse.runtime.emulator.ptx.tensor_maps import ROUNDING_TO_TF32, encode_tensor_map
from opt_fuse.runtime.evaluator import Argument, Descriptor, Pointer
from opt_fuse.targets.compile import CompileError, compile_kernel
from opt_fuse.targets.gpus import Gpu


class Stream:
    """Launches that run one after another, under one choice of settings."""

    def __init__(self, settings: Settings | None = None) -> None:
        if not isinstance(settings, Settings | None):
            raise TypeError(f"settings must be an emulator Settings, not {type(settings).__name__}")
        self.settings = settings or Settings()
        self._last_changes: Changes | None = None

    def launch(
        self,
        binary: Any,
        grid: Sequence[int],
        parameters: Sequence[bytes],
        buffers: Sequence[Array],
        is_emitted: bool = False,
    ) -> None:
        """Run Triton's `CompiledKernel` on what a driver is given.

        A kernel that opt-fuse emitted may never load out of bounds, whatever the settings. Nor may
        it use any memory before its wait, whatever the launch before it did.
        """
        metadata, (x, y, z) = binary.metadata, grid
        if metadata.num_ctas > 1:
            raise UnknownInstruction(f"{metadata.name} runs in clusters, which are not emulated")
        settings = dataclasses.replace(
            self.settings,
            # Without this option Triton passes `--fmad=false` to ptxas.
            contract=self.settings.contract and metadata.enable_fp_fusion,
            stray_loads=self.settings.stray_loads and not is_emitted,
        )
        threads = metadata.num_warps * metadata.target.warp_size
        unfinished = None
        if getattr(metadata, "launch_pdl", False):
            unfinished = UnknownChanges() if is_emitted else self._last_changes
        launch = Launch(
            (x, y, z), threads, metadata.shared, parameters, unfinished, metadata.enable_fp_fusion
        )
        self._last_changes = emulate(read_kernel(assembly_of(binary)), launch, buffers, settings)


def assembly_of(binary: Any) -> str:
    return str(binary.asm["ptx" if binary.metadata.target.backend == "cuda" else "amdgcn"])


class EmulatedKernel:
    """A `tt.func`, compiled for a GPU. It takes the arguments that the evaluator takes."""

    def __init__(
        self, kernel: ir.Operation, gpu: Gpu, options: dict[str, Any], is_emitted: bool = False
    ) -> None:
        compiled = compile_kernel(kernel, gpu, options)
        if compiled.excess:
            raise CompileError(f"@{compiled.name} {compiled.excess}", source_line(kernel.location))
        self._binary, self._is_emitted = compiled.kernel, is_emitted
        self._sizes = read_kernel(assembly_of(self._binary)).parameter_sizes
        self._types = [each.type for each in kernel.regions[0].blocks[0].arguments]

    def launch(self, stream: Stream, grid: Sequence[int], arguments: Sequence[Argument]) -> None:
        pointers = (each.base if isinstance(each, Descriptor) else each for each in arguments)
        buffers = [each.memory.data for each in pointers if isinstance(each, Pointer)]
        tensor_maps = iter(getattr(self._binary.metadata, "tensordesc_meta", None) or ())
        parameters: list[bytes] = []
        for argument, type_ in zip(arguments, self._types, strict=True):
            if not isinstance(argument, Descriptor):
                parameters.append(_plain(argument, type_))
            elif (layout := next(tensor_maps, None)) is not None:
                parameters.append(_tensor_map(argument, layout))
            else:
                parameters += _without_hardware(argument, self._sizes[len(parameters) :])
        # Triton ends every kernel's parameters with these two.
        for kind in ("global", "profile"):
            size = getattr(self._binary.metadata, f"{kind}_scratch_size", 0) or 0
            buffers.append(scratch := allocate(size * math.prod(grid)))
            parameters.append(_word(scratch.ctypes.data if size else 0))
        stream.launch(self._binary, grid, parameters, buffers, self._is_emitted)


def _word(number: int) -> bytes:
    return number.to_bytes(8, "little", signed=True)


def _address(pointer: Pointer) -> int:
    return pointer.memory.data.ctypes.data + pointer.byte_offset


def _plain(argument: Argument, type_: ir.Type) -> bytes:
    if argument is None or isinstance(argument, Pointer):
        return _word(_address(argument) if argument else 0)
    return np.asarray(argument).astype(format_of(type_).numpy).tobytes()


def _tensor_map(descriptor: Descriptor, layout: dict[str, Any]) -> bytes:
    if layout["fp4_padded"]:
        raise UnknownInstruction("a tensor map that pads 4-bit elements is not emulated")
    return encode_tensor_map(
        _address(descriptor.base),
        descriptor.shape[::-1],
        [stride * layout["elem_size"] for stride in descriptor.strides[-2::-1]],
        layout["block_size"][::-1],
        ROUNDING_TO_TF32 if descriptor.round_to_tf32 else layout["elem_type"],
        layout["swizzle"],
        descriptor.padding == "nan",
    )


def _without_hardware(descriptor: Descriptor, sizes: Sequence[int]) -> Iterator[bytes]:
    """A descriptor as a pointer and scalars. Triton 3.6 has only the first of the two flags."""
    numbers = [_address(descriptor.base), *descriptor.shape, *descriptor.strides]
    yield from map(_word, numbers)
    flags = descriptor.padding == "nan", descriptor.round_to_tf32
    for flag, size in zip(flags, sizes[len(numbers) :], strict=False):
        if size == 1:
            yield bytes([flag])
