"""Run a host function on the CPU, with each launch on the evaluator or on an emulator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from opt_fuse.dialects_ext.host import Storage, View
from opt_fuse.runtime import host_plan
from opt_fuse.runtime.arguments import Parameters, is_tensor
from opt_fuse.runtime.evaluator import (
    MEMORY_LIMIT,
    Argument,
    Descriptor,
    Memory,
    MemoryLimit,
    Pointer,
    PreparedKernel,
)
from opt_fuse.runtime.host_plan import HostPlan, LaunchStep, Scalar, Step
from opt_fuse.support.timeline import timed
from opt_fuse.targets.gpus import Gpu

if TYPE_CHECKING:
    from opt_fuse.runtime.emulator import Settings

Array = np.ndarray[Any, np.dtype[Any]]
Launcher = Callable[[LaunchStep, list[Argument]], None]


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


class HostEvaluator:
    """Evaluates each launch's Triton IR."""

    def __init__(self, plan: HostPlan) -> None:
        check_size(view.storage for view in plan.allocations)
        self.plan = plan
        kernels = {step.name: step.kernel for step in plan.launches}
        with plan.module.context:
            self.kernels = {name: PreparedKernel(kernel) for name, kernel in kernels.items()}

    def run(self, inputs: Sequence[Any], variables: Sequence[int] | None = None) -> list[Any]:
        """The results. The inputs must have passed `Parameters.check`."""

        def launch(step: LaunchStep, arguments: list[Argument]) -> None:
            self.kernels[step.name].launch(step.grid, arguments)

        return _run(self.plan, inputs, variables, "evaluator", launch)


class HostEmulator:
    """Compiles each launch for a GPU, and runs the code on that GPU's emulator."""

    def __init__(self, plan: HostPlan, gpu: Gpu) -> None:
        from opt_fuse.runtime.emulation import EmulatedKernel

        check_size(view.storage for view in plan.allocations)
        self.plan = plan
        with plan.module.context:
            self.kernels = {
                step: EmulatedKernel(step.kernel, gpu, step.options, step.is_emitted)
                for step in plan.launches
            }

    def run(
        self, inputs: Sequence[Any], settings: Settings | None, variables: Sequence[int] | None
    ) -> list[Any]:
        from opt_fuse.runtime.emulation import Stream

        stream = Stream(settings)

        def launch(step: LaunchStep, arguments: list[Argument]) -> None:
            self.kernels[step].launch(stream, step.grid, arguments)

        return _run(self.plan, inputs, variables, "emulator", launch)


def _run(
    plan: HostPlan,
    inputs: Sequence[Any],
    variables: Sequence[int] | None,
    executor: str,
    launch: Launcher,
) -> list[Any]:
    as_torch = all(map(is_tensor, inputs)) and "torch" in sys.modules
    buffers = (_TorchBuffers if as_torch else _Buffers)(plan.parameters, inputs)
    with plan.module.context:
        for step in plan.steps:
            if isinstance(step, LaunchStep):
                arguments = [
                    each.given(variables) if isinstance(each, Scalar) else buffers.argument(each)
                    for each in step.arguments
                ]
                with timed("launch", step.name, grid=step.grid, executor=executor):
                    launch(step, arguments)
                continue
            _run_on_arrays(step, [buffers.array(view) for view in step.views.values()])
            for view in (step.views[position] for position in step.writes):
                buffers.memory(view.storage).mark_written(view.offset, view.end)
    return buffers.finish(plan.results)


def _run_on_arrays(step: Step, arrays: Sequence[Array]) -> None:
    match step:
        case host_plan.FillStep():
            arrays[0][...] = np.asarray(step.value).astype(arrays[0].dtype)
        case host_plan.DataStep():
            arrays[0][...] = np.frombuffer(step.data, arrays[0].dtype).reshape(arrays[0].shape)
        case host_plan.TorchStep():
            from opt_fuse.runtime.torch.calls import run_torch_step

            run_torch_step(step, arrays)
        case host_plan.XlaStep():
            from opt_fuse.runtime.xla_calls import run_xla_step

            run_xla_step(step, arrays)
        case _:
            raise step.cannot_run()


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
        return array_in(self.memory(view.storage).data[self.start(view.storage) :], view)

    def start(self, storage: Storage) -> int:
        """Where a storage starts in its memory."""
        return 0

    def argument(self, given: View | host_plan.HostDescriptor) -> Argument:
        view = given if isinstance(given, View) else given.view
        pointer = Pointer(self.memory(view.storage), self.start(view.storage) + view.offset)
        if isinstance(given, View):
            return pointer
        return Descriptor(pointer, view.shape, view.strides, given.padding, given.round_to_tf32)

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
        return bytes_at(here.data_ptr(), len(here), here)

    def _argument_bytes(self, storage: Storage) -> Any:
        """A kernel may reach past a view, into the rest of its storage."""
        from opt_fuse.runtime.torch.calls import whole_storage

        return whole_storage(self.inputs[self.parameters.roots[storage]])

    def start(self, storage: Storage) -> int:
        if not storage.is_argument:
            return 0
        root = self.inputs[self.parameters.roots[storage]]
        return int(root.storage_offset() * root.itemsize)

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

        base, offset = self.here[view.storage], self.start(view.storage) + view.offset
        return view_from(base, offset, torch_dtype(view.format), view.shape, view.strides)
