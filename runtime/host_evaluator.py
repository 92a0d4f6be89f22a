"""Run a host function on the CPU, with each launch on the evaluator or on an emulator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.builder import defining_op, get_attribute
from opt_fuse.dialects_ext.host import VIEW_OPS, HostFunction, Launch, Storage, View, kernels_of
from opt_fuse.dialects_ext.host_ops import data_of
from opt_fuse.runtime.arguments import Parameters, is_tensor, memory_view
from opt_fuse.runtime.evaluator import (
    MEMORY_LIMIT,
    Argument,
    Descriptor,
    Memory,
    MemoryLimit,
    Pointer,
    PreparedKernel,
)
from opt_fuse.support.errors import InvalidProgram
from opt_fuse.support.timeline import timed
from opt_fuse.targets.gpus import Gpu

if TYPE_CHECKING:
    from opt_fuse.runtime.emulator import Settings

Array = np.ndarray[Any, np.dtype[Any]]
Launcher = Callable[[Launch, list[Argument]], None]

PASSIVE_OPS = (*VIEW_OPS, "arith.constant", "memref.alloc", "memref.dealloc", "func.return")
"""The host ops that only name memory or numbers."""


def bytes_at(address: int, count: int, owner: object = None) -> Array:
    """Memory as an array, which keeps `owner` alive."""
    if not count:
        return np.empty(0, np.uint8)
    interface = {"version": 3, "typestr": "|u1", "shape": (count,), "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def array_in(data: Array, view: View) -> Array:
    """A view's elements, given the bytes of its storage."""
    element = view.format
    if view.end == view.offset:
        return np.empty(view.shape, element.numpy)
    strides = [stride * element.bytes for stride in view.strides]
    return np.ndarray(view.shape, element.numpy, data, view.offset, strides)


def check_size(storages: Iterable[Storage]) -> None:
    """Refuse at once to make more buffers than the evaluator may, rather than swap or be killed."""
    if (total := sum(each.bytes for each in storages)) > MEMORY_LIMIT:
        raise MemoryLimit(
            f"the program's buffers take {total / 2**30:.1f} GiB, and the evaluator allocates"
            f" at most {MEMORY_LIMIT >> 30}"
        )


def cannot_run(op: ir.Operation) -> InvalidProgram:
    advice = "; run emit-kernels first" if op.name == "fuse.group" else ""
    return InvalidProgram(f"cannot run '{op.name}'{advice}", source_line(op.location))


class _HostRunner:
    """Runs one host function, on torch tensors or on NumPy arrays."""

    executor: str

    def __init__(self, host: HostFunction, parameters: Parameters) -> None:
        self.host = host
        self.parameters = parameters
        allocations = [op.result for op in host.ops if op.name == "memref.alloc"]
        check_size(memory_view(host, value).storage for value in allocations)

    def _run(self, inputs: Sequence[Any], as_torch: bool, launcher: Launcher) -> list[Any]:
        buffers = (_TorchBuffers if as_torch else _Buffers)(self.parameters, inputs)
        with self.host.module.context:
            for op in self.host.ops:
                if op.name not in PASSIVE_OPS:
                    self._step(op, buffers, launcher)
            return buffers.finish([memory_view(self.host, each) for each in self.host.results])

    def _step(self, op: ir.Operation, buffers: _Buffers, launcher: Launcher) -> None:
        if op.name == "fuse.launch":
            launch = Launch(op)
            arguments = [self._argument(value, buffers) for value in op.operands]
            with timed("launch", launch.kernel_name, grid=launch.grid, executor=self.executor):
                launcher(launch, arguments)
            return
        if op.name not in ("fuse.fill", "fuse.data", "fuse.torch", "fuse.xla"):
            raise cannot_run(op)
        views = [memory_view(self.host, value) for value in op.operands]
        if op.name == "fuse.fill":
            element = views[0].format.numpy
            buffers.array(views[0])[...] = np.asarray(get_attribute(op, "value")).astype(element)
        elif op.name == "fuse.data":
            buffers.memory(views[0].storage).data[views[0].offset : views[0].end] = np.frombuffer(
                data_of(op), np.uint8
            )
        elif op.name == "fuse.torch":
            import torch

            from opt_fuse.runtime.torch.calls import TorchCall

            TorchCall(op).run([buffers.tensor(view) for view in views], torch.device("cpu"))
        else:
            from opt_fuse.runtime.jax.xla_ops import run_xla_op

            run_xla_op(op, [buffers.array(view) for view in views])
        for position in get_attribute(op, "writes", range(len(views))):
            view = views[position]
            buffers.memory(view.storage).mark_written(view.offset, view.end)

    def _argument(self, value: ir.Value, buffers: _Buffers) -> Argument:
        view = self.host.view(value)
        if view is None:
            return self.host.scalar(value)
        pointer = Pointer(buffers.memory(view.storage), view.offset)
        op = defining_op(value)
        if op is not None and op.name == "fuse.descriptor":
            padding = get_attribute(op, "padding", "zero")
            return Descriptor(
                pointer, view.shape, view.strides, padding, bool(get_attribute(op, "round_to_tf32"))
            )
        return pointer


class HostEvaluator(_HostRunner):
    """Evaluates each launch's Triton IR."""

    executor = "evaluator"

    def __init__(self, host: HostFunction, parameters: Parameters) -> None:
        super().__init__(host, parameters)
        kernels = kernels_of(host.module)
        with host.module.context:
            self.kernels = {
                name: PreparedKernel(kernels[name])
                for name in {launch.kernel_name for launch in host.launches}
            }

    def run(self, inputs: Sequence[Any], as_torch: bool) -> list[Any]:
        """The results. The inputs must have passed `Parameters.check`."""

        def launch(step: Launch, arguments: list[Argument]) -> None:
            self.kernels[step.kernel_name].launch(step.grid, arguments)

        return self._run(inputs, as_torch, launch)


class HostEmulator(_HostRunner):
    """Compiles each launch for a GPU, and runs the code on that GPU's emulator."""

    executor = "emulator"

    def __init__(self, host: HostFunction, parameters: Parameters, gpu: Gpu) -> None:
        from opt_fuse.runtime.emulation import EmulatedKernel

        super().__init__(host, parameters)
        kernels = kernels_of(host.module)
        with host.module.context:
            self.kernels = {
                each.op: EmulatedKernel(
                    kernels[each.kernel_name],
                    gpu,
                    each.options,
                    "fuse.fusion" in each.op.attributes,
                )
                for each in host.launches
            }

    def run(self, inputs: Sequence[Any], as_torch: bool, settings: Settings | None) -> list[Any]:
        from opt_fuse.runtime.emulation import Stream

        stream = Stream(settings)

        def launch(step: Launch, arguments: list[Argument]) -> None:
            self.kernels[step.op].launch(stream, step.grid, arguments)

        return self._run(inputs, as_torch, launch)


class _Buffers:
    """The memory of one run on NumPy arrays."""

    def __init__(self, parameters: Parameters, inputs: Sequence[Any]) -> None:
        self.parameters = parameters
        self.inputs = inputs
        self.memories: dict[Storage, Memory] = {}

    def memory(self, storage: Storage) -> Memory:
        if storage not in self.memories:
            self.memories[storage] = Memory(self._bytes(storage), written=storage.is_argument)
        return self.memories[storage]

    def _bytes(self, storage: Storage) -> Array:
        if not storage.is_argument:
            return np.zeros(storage.bytes, np.uint8)
        root = self.inputs[self.parameters.roots[storage]]
        return bytes_at(
            root.data_ptr() if is_tensor(root) else root.ctypes.data, storage.bytes, root
        )

    def array(self, view: View) -> Array:
        return array_in(self.memory(view.storage).data, view)

    def tensor(self, view: View) -> Any:
        import torch

        from opt_fuse.runtime.torch.calls import torch_dtype

        if view.end == view.offset:
            return torch.empty(view.shape, dtype=torch_dtype(view.format))
        data = torch.from_numpy(self.memory(view.storage).data[view.offset : view.end])
        return data.view(torch_dtype(view.format)).as_strided(view.shape, view.strides)

    def finish(self, results: Sequence[View]) -> list[Any]:
        given = dict(zip(self.parameters.views, self.inputs, strict=True))
        return [given[view] if view in given else self._result(view) for view in results]

    def _result(self, view: View) -> Any:
        return self.array(view)


class _TorchBuffers(_Buffers):
    """The memory of one run on torch tensors. Those on a GPU are copied here and back."""

    def __init__(self, parameters: Parameters, inputs: Sequence[Any]) -> None:
        super().__init__(parameters, inputs)
        self.device = inputs[0].device if inputs else "cpu"
        self.here: dict[Storage, Any] = {}

    def _bytes(self, storage: Storage) -> Array:
        import torch

        if storage.is_argument:
            here = self._argument_bytes(storage).cpu()
        else:
            here = torch.zeros(storage.bytes, dtype=torch.uint8, device="cpu")
        self.here[storage] = here
        return bytes_at(here.data_ptr(), storage.bytes, here)

    def _argument_bytes(self, storage: Storage) -> Any:
        import torch

        from opt_fuse.runtime.torch.calls import view_from

        root = self.inputs[self.parameters.roots[storage]]
        return view_from(root, 0, torch.uint8, (storage.bytes,), (1,))

    def finish(self, results: Sequence[View]) -> list[Any]:
        written = {self.parameters.views[position].storage for position in self.parameters.written}
        for storage in {view.storage for view in results} | written:
            self.memory(storage)
            if not storage.is_argument:
                self.here[storage] = self.here[storage].to(self.device)
                continue
            original = self._argument_bytes(storage)
            if storage in written and not original.is_cpu:
                original.copy_(self.here[storage])
            self.here[storage] = original
        return super().finish(results)

    def _result(self, view: View) -> Any:
        from opt_fuse.runtime.torch.calls import torch_dtype, view_from

        base = self.here[view.storage]
        return view_from(base, view.offset, torch_dtype(view.format), view.shape, view.strides)
