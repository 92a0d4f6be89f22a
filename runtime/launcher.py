"""Turn a host function into a Python function that allocates and launches, and does no more."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from opt_fuse.dialects_ext.host import ALIGNMENT, Storage, View
from opt_fuse.dialects_ext.host_ops import same_layout
from opt_fuse.dialects_ext.numerics.formats import I8
from opt_fuse.frontends import torch_internals
from opt_fuse.runtime import host_plan
from opt_fuse.runtime.devices import LaunchSite
from opt_fuse.runtime.host_plan import HostPlan, Step
from opt_fuse.runtime.source import FunctionSource
from opt_fuse.runtime.torch.calls import operator_of, receiver, torch_dtype, untagged, view_from
from opt_fuse.support import nesting
from opt_fuse.targets.compile import CompileError, compile_kernel
from opt_fuse.targets.triton_internals import SCRATCH_ALLOCATOR, knobs


def build_launcher(plan: HostPlan, site: LaunchSite) -> Callable[..., list[torch.Tensor]]:
    """Compile and load every kernel. The function takes tensors that the parameters accept."""
    with plan.module.context:
        launch = _Writer(plan, site).write()
    if site.device.type != "cuda" or torch.cuda.device_count() == 1:
        return launch
    current_device, index = torch_internals.current_device, site.index

    def launch_on_its_device(*inputs: Any) -> list[torch.Tensor]:
        if current_device() == index:
            return launch(*inputs)
        with torch.cuda.device(index):
            return launch(*inputs)

    return launch_on_its_device


@dataclass(frozen=True)
class _Expression:
    text: str


class _Writer:
    def __init__(self, plan: HostPlan, site: LaunchSite) -> None:
        self.plan, self.site, parameters = plan, site, plan.parameters
        self.allocations = {view.storage: view for view in plan.allocations}
        names = [f"argument{position}" for position in range(len(parameters.views))]
        self.source = FunctionSource("launch", ", ".join([*names, "variables=None, into=None"]))
        self.refer = self.source.refer
        self.tensors: dict[View, str] = dict(zip(parameters.views, names, strict=True))
        """The variables that hold tensors."""
        self.bases = {storage: names[root] for storage, root in parameters.roots.items()}
        """For each storage so far, a variable whose first element is the storage's first."""
        self.returned = {
            view.storage: position for position, view in enumerate(plan.results) if not view.offset
        }

    def write(self) -> Callable[..., list[torch.Tensor]]:
        source, refer = self.source, self.refer
        steps, results = self.plan.steps, self.plan.results
        last_use: dict[Storage, Step | None] = {
            view.storage: step for step in steps for view in step.views.values()
        }
        last_use |= {view.storage: None for view in results}
        source.line(f"stream = {refer(self.site.driver.get_current_stream)}({self.site.index})")
        source.line(f"hook = {refer(knobs.runtime)}.launch_enter_hook")
        source.line("hooked = getattr(hook, 'calls', hook)")
        # The operators were recorded below autograd and autocast.
        modes = torch_internals.below_autograd, torch_internals.no_autocast
        guards = "with " + ", ".join(f"{refer(mode)}()" for mode in modes)
        calls_torch = any(isinstance(step, host_plan.TorchStep) for step in steps)
        with source.block(guards) if calls_torch else contextlib.nullcontext():
            for step in steps:
                self.step(step)
                for storage in (each for each, user in last_use.items() if user is step):
                    if step is not steps[-1] and not storage.is_argument:
                        source.line(f"del {self.bases[storage]}")
            source.line(f"return [{', '.join(map(self.tensor, results))}]")
        return source.function()

    def step(self, step: Step) -> None:
        match step:
            case host_plan.LaunchStep():
                self.launch(step)
            case host_plan.FillStep(views={0: view}):
                self.source.line(f"{self.tensor(view)}.fill_({self.refer(step.value)})")
            case host_plan.DataStep(views={0: view}):
                data = _on_device(step.data, self.site.device)
                literal = data.view(torch_dtype(view.format)).view(view.shape)
                self.source.line(f"{self.tensor(view)}.copy_({self.refer(literal)})")
            case host_plan.TorchStep():
                self.torch_call(step)
            case _:
                raise step.cannot_run()

    def launch(self, launch: host_plan.LaunchStep) -> None:
        compiled = compile_kernel(launch.kernel, self.site.gpu, launch.options)
        if compiled.excess:
            raise CompileError(f"@{launch.name} {compiled.excess}", launch.where)
        kernel = self.site.load(compiled.kernel)
        arguments = ", ".join(self.kernel_arguments(launch))
        slow = _general_launch(kernel, launch.grid, self.site.device)
        if getattr(kernel.metadata, "global_scratch_size", 0):
            self.source.line(f"{self.refer(slow)}(stream, {arguments})")
            return
        # What Triton's own `kernel[grid](...)` passes, with no profiler's hooks.
        fixed = (kernel.function, kernel.packed_metadata, None, None, None)
        fixed_text = ", ".join([*map(str, launch.grid), "stream", *map(self.refer, fixed)])
        self.source.line(f"if hooked: {self.refer(slow)}(stream, {arguments})")
        self.source.line(f"else: {self.refer(kernel.run.__call__)}({fixed_text}, {arguments})")

    def kernel_arguments(self, launch: host_plan.LaunchStep) -> Iterator[str]:
        pending = list(launch.arguments)
        while pending:
            match argument := pending.pop(0):
                case host_plan.Scalar(number, format, variable):
                    text = self.refer(number)
                    if variable is not None:
                        text = f"(variables[{variable:d}] if variables else {text})"
                    # Triton 3.6's launcher takes an i8 only as an unsigned byte.
                    yield f"{text} % 256" if format is I8 else text
                case host_plan.HostDescriptor(view):
                    yield f"{self.refer(_descriptor_maker(argument))}({self.tensor(view)})"
                    del pending[: 2 * len(view.shape)]  # Triton's launcher adds sizes and strides.
                case View(storage, offset):
                    base = self.base(storage)
                    yield f"{base}.data_ptr() + {offset}" if offset else base

    def torch_call(self, call: host_plan.TorchStep) -> None:
        operator, views = operator_of(call), call.views

        def spelled(data: Any) -> str:
            return self.expression(nesting.decode(data, operand, self.site.device, tagged))

        def operand(index: int) -> _Expression:
            return _Expression(self.tensor(views[index]))

        def tagged(tag: str, value: Any) -> _Expression:
            given = f"{self.refer(tag)}, {self.expression(value)}"
            return _Expression(f"{self.refer(untagged)}({given})")

        arguments = [*map(spelled, call.args)]
        if call.kwargs:
            pairs = (f"{self.refer(name)}: {spelled(data)}" for name, data in call.kwargs.items())
            arguments.append(f"**{{{', '.join(pairs)}}}")
        text = f"{self.refer(operator)}({', '.join(arguments)})"
        used = [position for position in call.results if position is not None]
        if not used and not call.is_ordered:
            self.source.line(text)
            return
        self.source.line(f"outputs = {self.refer(receiver(call))}({text})")
        for position in used:
            self.receive(views[position], f"outputs[{position}]")
        self.source.line("del outputs")

    def receive(self, view: View, output: str) -> None:
        """Take an operator's result as the buffer itself where that saves a copy."""
        storage = view.storage
        if storage in self.bases or view.offset or view.end != storage.bytes:
            self.source.line(f"{self.tensor(view)}.copy_({output})")
            return
        taken = f"{self.refer(_laid_out)}({output}, {self.refer(view.strides)})"
        if given := self.given(view):
            taken = f"{given}.copy_({output}) if into else {taken}"
        self.source.line(f"{self.name_base(view)} = {taken}")

    def given(self, whole: View) -> str | None:
        """The caller's memory for a buffer that is returned."""
        if (position := self.returned.get(whole.storage)) is None:
            return None
        base = f"into[{position}]"
        return base if self.plan.results[position] == whole else self.view_of(base, whole)

    def expression(self, value: Any) -> str:
        if isinstance(value, _Expression):
            return value.text
        if isinstance(value, list | tuple) and nesting.leaves(value, _Expression):
            return f"[{', '.join(map(self.expression, value))}]"
        return self.refer(value)

    def name_base(self, whole: View) -> str:
        name = self.bases[whole.storage] = self.tensors[whole] = f"buffer{len(self.bases)}"
        return name

    def base(self, storage: Storage) -> str:
        if storage not in self.bases:
            whole = self.allocations[storage]
            layout = ", ".join(
                map(self.refer, (whole.shape, whole.strides, torch_dtype(whole.format)))
            )
            made = f"{self.refer(self.site.allocate)}({layout})"
            if given := self.given(whole):
                made = f"{given} if into else {made}"
            self.source.line(f"{self.name_base(whole)} = {made}")
        return self.bases[storage]

    def tensor(self, view: View) -> str:
        base = self.base(view.storage)
        return self.tensors.get(view) or self.view_of(base, view)

    def view_of(self, base: str, view: View) -> str:
        layout = (view.offset, torch_dtype(view.format), view.shape, view.strides)
        return f"{self.refer(view_from)}({base}, {', '.join(map(self.refer, layout))})"


@functools.cache
def _on_device(data: bytes, device: torch.device) -> torch.Tensor:
    """Kept for good, since a graph may go on reading it after its program is gone."""
    return torch.tensor(list(data), dtype=torch.uint8, device=device)


def _laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor, or a copy if this device's operator chose another layout than the capture saw."""
    given = tensor.stride()
    matches = given == strides or same_layout(tensor.shape, given, strides)
    if matches and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _descriptor_maker(descriptor: host_plan.HostDescriptor) -> Callable[[torch.Tensor], Any]:
    block = descriptor.block
    options: dict[str, Any] = {"padding": descriptor.padding}
    if descriptor.round_to_tf32:
        options["round_f32_to_tf32"] = True
    return lambda tensor: TensorDescriptor.from_tensor(tensor, block, **options)


def _general_launch(kernel: Any, grid: Sequence[int], device: torch.device) -> Callable[..., None]:
    """A launch that calls profilers' hooks, and has an allocator for scratch memory."""

    def allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
        spare = torch.empty(size + alignment, dtype=torch.uint8, device=device)
        return spare[-spare.data_ptr() % alignment :]

    def launch(stream: int, *arguments: Any) -> None:
        token = SCRATCH_ALLOCATOR.set(allocate)
        try:
            kernel[grid](*arguments, stream=stream)
        finally:
            SCRATCH_ALLOCATOR.reset(token)

    return launch
