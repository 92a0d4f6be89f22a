"""From what a driver is given, a binary and raw parameters, to a launch on the CPU."""

import ctypes
import gc
import math
import re
import struct
import threading
import weakref

import numpy as np
import torch
from triton.compiler.compiler import CompiledKernel

from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.numerics.formats import format_named
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.runtime.emulation import assembly_of
from opt_fuse.runtime.emulator import read_kernel
from opt_fuse.runtime.emulator.ptx.tensor_maps import encode_tensor_map
from opt_fuse.runtime.evaluator import Descriptor, Memory, Pointer, PreparedKernel
from opt_fuse.runtime.host_evaluator import bytes_at

_evaluating = threading.Lock()


_old = {}


def live_objects(kind):
    """Instances that Python holds. Searching the whole heap is slow, and so comes last."""
    for generation in (0, 1):
        yield from (each for each in gc.get_objects(generation) if issubclass(type(each), kind))
    yield from (each for reference in _old.get(kind, ()) if (each := reference()) is not None)
    found = [each for each in gc.get_objects() if issubclass(type(each), kind)]
    _old[kind] = [weakref.ref(each) for each in found]
    yield from found


def compiled_kernel_at(image):
    """What Triton compiled to give the ELF image at an address."""
    header = ctypes.string_at(image, 64)
    for compiled in live_objects(CompiledKernel):
        binary = getattr(compiled, "kernel", b"")
        if binary[:64] == header and ctypes.string_at(image, len(binary)) == binary:
            return compiled
    raise LookupError("this binary is not one that Triton compiled in this process")


def torch_extent(address):
    """The start, size and owner of the live torch storage that holds an address."""
    for tensor in live_objects(torch.Tensor):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor):
            storage = tensor.untyped_storage()
            if tensor.is_cpu and 0 <= address - storage.data_ptr() < storage.nbytes():
                return storage.data_ptr(), storage.nbytes(), storage
    raise LookupError(f"{address:#x} is in no tensor that is still alive")


class LoadedKernel:
    """A function in a module, which belongs to the device that was current when it was loaded."""

    def __init__(self, compiled, device, target):
        self.target = target
        self.compiled, self.metadata = compiled, compiled.metadata
        self.text = compiled.asm["ttir"]
        self.device = device
        self._kernel = self._prepared = None

    def check(self, launch, device):
        metadata = self.metadata
        expected = (self.device, metadata.num_warps * metadata.target.warp_size, metadata.shared)
        given = (device, launch.threads, launch.shared_bytes)
        assert given == expected, f"device, threads and shared bytes are {given}, not {expected}"

    def read(self, launch, extent_of, stream=None):
        """A function that runs this launch. The parameters are copied now, as a GPU does.

        With the emulator's `stream` it runs the compiled code, and without one the IR.
        """
        with _evaluating:
            if self._kernel is None:
                self._module = parse_module(self.text, trusted=True)
                kernel = self._kernel = kernels_of(self._module)[self.metadata.name]
                self._types = [str(each.type) for each in kernel.regions[0].blocks[0].arguments]
        memories = {}

        def pointer(address):
            if not address:
                return Pointer(Memory(np.empty(0, np.uint8)))
            start, *extent = extent_of(address)  # A graph keeps the owner, as its pool would.
            memory = memories.setdefault(start, Memory(bytes_at(start, *extent)))
            return Pointer(memory, address - start)

        slots = launch.parameters
        arguments = [_argument(type_, slots[i], pointer) for i, type_ in enumerate(self._types)]
        grid = (launch.grid[0] // self.metadata.num_ctas, *launch.grid[1:])
        for slot, kind in enumerate(("global", "profile"), len(arguments)):
            needed = getattr(self.metadata, f"{kind}_scratch_size", 0) * math.prod(launch.grid)
            scratch = pointer(ctypes.c_uint64.from_address(slots[slot]).value)
            room = len(scratch.memory.data) - scratch.byte_offset
            assert room >= needed and bool(room) == bool(needed), f"wrong {kind} scratch pointer"
            scratch.memory.data[scratch.byte_offset :][:needed] = 0xA5

        if stream is not None:
            sizes = read_kernel(assembly_of(self.compiled)).parameter_sizes
            parameters = [_for_emulator(ctypes.string_at(slots[i], n)) for i, n in enumerate(sizes)]
            buffers = [memory.data for memory in memories.values()]
            return lambda: stream.launch(self.compiled, grid, parameters, buffers)

        def evaluate():
            with _evaluating:
                self._prepared = self._prepared or PreparedKernel(self._kernel, self.target)
                self._prepared.launch(grid, arguments)

        return evaluate


def _for_emulator(parameter):
    """A parameter as it is, unless it is a tensor map, whose layout is the emulator's own."""
    if len(parameter) < 128:
        return parameter
    words = struct.unpack("16Q", parameter)
    rank, type_, swizzle, *box = struct.unpack_from("8H", parameter, 96)
    type_ = {8: 9, 9: 10, 10: 8}.get(type_, type_)  # The driver and PTX number these differently.
    layout = words[3 : 3 + rank], words[8 : 7 + rank], box[:rank]
    return encode_tensor_map(words[0], *layout, type_, swizzle, words[2])


def _argument(type_, slot, pointer):
    if type_.startswith("!tt.ptr"):
        return pointer(ctypes.c_uint64.from_address(slot).value)
    if descriptor := re.search(r"<((?:\d+x)+)s?(\w+)", type_):
        rank, size = descriptor[1].count("x"), format_named(descriptor[2]).bytes
        words = struct.unpack("16Q", ctypes.string_at(slot, 128))
        strides = [stride // size for stride in reversed(words[8 : 7 + rank])]
        shape = words[3 : 3 + rank][::-1]
        return Descriptor(pointer(words[0]), shape, [*strides, 1], "nan" if words[2] else "zero")
    element = format_named(type_)
    if element.bits == 1:
        return bool(ctypes.c_uint8.from_address(slot).value & 1)
    return np.frombuffer(ctypes.string_at(slot, element.bytes), element.numpy)[0].item()
