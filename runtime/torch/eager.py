"""Run Triton launches on the CPU as they come, with no capture."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from opt_fuse.dialects_ext.bindings import ir, new_context, ops_in
from opt_fuse.frontends.capture import choose_gpu, device_for
from opt_fuse.frontends.capture.launches import (
    KernelCall,
    describe_launch,
    intercept_launches,
    untraced,
)
from opt_fuse.frontends.capture.pretend import pretend_again
from opt_fuse.frontends.capture.trace import DescriptorArgument, Variable, user_line
from opt_fuse.frontends.torch_internals import (
    EagerDispatchMode,
    hide_from_dynamo,
    python_body,
    storage_id,
)
from opt_fuse.runtime.emulation import EmulatedKernel, Stream
from opt_fuse.runtime.evaluator import Argument, Descriptor, Memory, Pointer, PreparedKernel
from opt_fuse.runtime.host_evaluator import bytes_at
from opt_fuse.runtime.program import check_choice
from opt_fuse.support.errors import OptFuseError
from opt_fuse.support.timeline import timed
from opt_fuse.targets.gpus import Gpu


@contextlib.contextmanager
def evaluate_launches(
    target: str | None = None, device: torch.device | str = "cpu", executor: str = "evaluator"
) -> Iterator[Evaluation]:
    """In this thread, let unmodified code launch Triton kernels on CPU tensors.

    They run on the evaluator, or with `executor="emulator"` as the target's compiled code.
    """
    check_choice("executor", executor, ("evaluator", "emulator"))
    device = torch.device(device)
    evaluation = Evaluation(choose_gpu(target, device), executor)
    with device_for(evaluation.gpu, device), intercept_launches(evaluation), CustomOperators():
        yield evaluation


class Evaluation:
    """Takes launches in Triton's place, and runs each at once."""

    def __init__(self, gpu: Gpu, executor: str = "evaluator") -> None:
        self.gpu = gpu
        self.executor = executor
        self.stream = Stream()
        """The emulator's, which holds its settings."""
        self.launches: list[str] = []
        """The name of the kernel of each launch so far."""
        self.check_races = True
        """The check takes about ten times the memory that a launch writes to."""

    def may_tune(self) -> bool:
        return False

    def unsupported(self, what: str) -> None:
        raise OptFuseError(f"the {self.executor} cannot run this code: {what}", user_line())

    def launch(self, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any) -> KernelCall:
        call = describe_launch(kernel, args, kwargs, grid, self.gpu)
        if 0 in call.grid:
            return call
        self.launches.append(kernel.__name__)
        with untraced(), timed("launch", kernel.__name__, grid=call.grid, executor=self.executor):
            storages = _Storages()
            arguments = [storages.argument(each) for each in call.arguments]
            with _lock:
                if self.executor == "emulator":
                    compiled = EmulatedKernel(
                        ops_in(_parsed(call.text).body)[0], self.gpu, call.options
                    )
                    compiled.launch(self.stream, call.grid, arguments)
                else:
                    prepared = _prepared(call.text, self.gpu.name)
                    prepared.launch(call.grid, arguments, check_races=self.check_races)
            storages.copy_back()
        return call


_lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> ir.Module:
    return ir.Module.parse(text, new_context())


@functools.lru_cache(maxsize=256)
def _prepared(text: str, target: str) -> PreparedKernel:
    module = _parsed(text)
    with module.context:
        return PreparedKernel(ops_in(module.body)[0], target)


class _Storages:
    """The storages of one launch's tensors, as the evaluator's memories."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[torch.Tensor, torch.Tensor, Memory]] = {}

    def argument(self, value: Any) -> Argument:
        if isinstance(value, DescriptorArgument):
            base, padding = value.base, "nan" if value.padding == "nan" else "zero"
            layout = base.shape, base.stride()
            return Descriptor(self._pointer(base), *layout, padding, value.round_to_tf32)  # type: ignore[arg-type]
        if isinstance(value, Variable):
            return value.value
        return self._pointer(value) if isinstance(value, torch.Tensor) else value

    def _pointer(self, tensor: torch.Tensor) -> Pointer:
        if tensor.is_meta:
            raise OptFuseError("a kernel cannot run on meta tensors", user_line())
        storage = tensor.untyped_storage()
        if (key := storage_id(storage)) not in self._seen:
            original = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            here = original.cpu()
            memory = Memory(bytes_at(here.data_ptr(), len(here)), address=storage.data_ptr())
            self._seen[key] = original, here, memory
        return Pointer(self._seen[key][2], tensor.storage_offset() * tensor.itemsize)

    def copy_back(self) -> None:
        for original, here, _ in self._seen.values():
            if original is not here:
                original.copy_(here)


class CustomOperators(EagerDispatchMode):
    """Sends CPU tensors to the GPU implementation of a custom operator, where the launches are."""

    @hide_from_dynamo
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        body = python_body(func)
        if body is None:
            return func(*args, **kwargs or {})
        with self, pretend_again():
            return body(*args, **kwargs or {})
