"""The first call with a signature: trace it, optimize it, check it, and answer it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opt_fuse.frontends.capture import capture_target, choose_gpu, device_for, device_of, on_device
from opt_fuse.frontends.capture.launches import untraced
from opt_fuse.frontends.capture.lowering import lower
from opt_fuse.frontends.capture.modes import record
from opt_fuse.frontends.capture.recorder import Launcher, Recorder
from opt_fuse.frontends.capture.trace import CaptureError, Ref, Trace
from opt_fuse.runtime.devices import LaunchSite, launch_site
from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.torch.decorator import first_use
from opt_fuse.runtime.torch.decorator.guards import Guard, check_lookups, input_paths, write_guard
from opt_fuse.runtime.torch.decorator.mentions import Mentions
from opt_fuse.runtime.torch.decorator.surroundings import Path, Survey, last_name
from opt_fuse.runtime.torch.eager import Evaluation, evaluate_launches
from opt_fuse.support.errors import SourceLine
from opt_fuse.support.nesting import leaves, map_leaves
from opt_fuse.support.versions import require_supported
from opt_fuse.targets.gpus import Gpu


@dataclass(frozen=True)
class Options:
    target: str | None
    executor: str
    verify: bool
    strict: bool
    passes: dict[str, Any]
    """The keywords of `Program.optimize`."""


@dataclass(eq=False, slots=True)
class Entry:
    """What to do with the calls that pass one guard."""

    guard: Guard
    run: Callable[..., list[Any]] | None = None
    """None to call the original function."""
    assemble: Callable[[list[Any]], Any] = list
    """Makes the function's result of the program's."""
    program: Program | None = None


class ChangesState(CaptureError):
    """A call changed something that it also reads, as lazy initialisation does once."""

    def __init__(self, message: str, where: SourceLine | None, what: object) -> None:
        super().__init__(message, where)
        self.what = what
        """Equal for two calls that changed the same thing."""


@dataclass
class Call:
    """One call of a decorated function, and where it runs."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: Options

    def __post_init__(self) -> None:
        self.device = device_of(leaves((self.args, self.kwargs), torch.Tensor))
        executor = self.options.executor
        self.launches = executor == "triton" or (executor == "auto" and self.device.type == "cuda")
        self.cpu_executor = "emulator" if executor == "emulator" else "evaluator"
        """What runs the kernels where Triton does not launch them."""
        self.target = self.options.target or capture_target()

    @property
    def site(self) -> LaunchSite | None:
        return launch_site(self.device) if self.launches else None

    def run_original(self) -> Any:
        stage = (
            contextlib.nullcontext()
            if self.launches
            else evaluate_launches(self.target, self.device, self.cpu_executor)
        )
        with stage:
            return self.function(*self.args, **self.kwargs)


class FirstCall:
    """Calls the function exactly once, and can give its result whatever else goes wrong."""

    def __init__(self, call: Call, mentions: Mentions) -> None:
        self.call = call
        self.site = call.site
        self.mentions = mentions
        self.recorder: Recorder | None = None
        self.after: Survey | None = None
        self.is_beyond_help = False
        """Whether an error must reach the caller, as the function's own errors do."""
        self._answers: list[Any] = []

    def compile(self) -> Entry:
        """The entry that replays this call. Raises if there can be none."""
        recorder, survey, paths = self._trace(self.call.options.strict, may_tune=True)
        trace = recorder.trace
        guard = write_guard(survey, trace, paths, self.changed, self.site)
        original = Program(lower(trace, recorder.gpu.name))
        with untraced():
            program = self._choose(original, recorder.input_tensors)
            if self.site is not None:
                run = program.launcher(self.call.device)
            else:
                emulates = self.call.cpu_executor == "emulator"
                run = _untraced(program.emulate if emulates else program.evaluate)
        assemble = _assembler(trace.result, trace.returned)
        if not recorder.is_live:
            # Once the program has written an argument, the original cannot take over.
            self.is_beyond_help = bool(program.parameters.written)
            self._answers.append(assemble(run(*recorder.input_tensors)))
        return Entry(guard, run, assemble, program)

    def rehearse(self) -> tuple[Trace, list[Path], Program]:
        """Trace a call on dummy arguments, running nothing. Raises if it cannot be replayed."""
        try:
            recorder, _, paths = self._trace(strict=True, may_tune=False)
        except ChangesState:
            self.abandon()
            raise
        return recorder.trace, paths, Program(lower(recorder.trace, recorder.gpu.name))

    def abandon(self) -> None:
        """Leave the call unanswered, but not with tensors that it keeps still unfilled."""
        recorder = self.recorder
        if recorder is not None and recorder.escaped():
            with self._stage(recorder.gpu):
                recorder.go_live()

    def _trace(self, strict: bool, may_tune: bool) -> tuple[Recorder, Survey, list[Path]]:
        require_supported("triton")
        before = self._survey()
        recorder = self._record(strict, may_tune)
        trace = recorder.trace
        survey = self._survey()
        self.after, self.changed = survey, survey.changed_since(before)
        if recorder.obstacle is not None:
            raise recorder.obstacle
        self._check_state(before, survey, recorder)
        if not trace.saw_launch and all(each.whole.bytes for each in trace.inputs):
            raise CaptureError("it launched no Triton kernel")
        if (paths := input_paths(survey, trace)) is None:
            survey = self._survey(wide=True)
            paths = input_paths(survey, trace)
        if paths is None:
            raise CaptureError("it uses a tensor that a later call could not look up again")
        check_lookups(survey)
        return recorder, survey, paths

    def _stage(self, gpu: Gpu) -> contextlib.AbstractContextManager[Any]:
        device = self.call.device
        return device_for(gpu, device) if self.site is None else on_device(device)

    def _survey(self, wide: bool = False) -> Survey:
        return Survey(self.call.function, self.call.args, self.call.kwargs, self.mentions, wide)

    def _record(self, strict: bool, may_tune: bool) -> Recorder:
        call, site = self.call, self.site
        gpu = choose_gpu(call.target, call.device) if site is None else site.gpu
        if site is not None and call.options.target:
            named = choose_gpu(call.options.target, call.device)
            gpu = named if named.arch is gpu.arch else gpu  # It has to run on the GPU that is here.
        if site is None:
            launcher = Launcher(
                Evaluation(gpu, call.cpu_executor).launch, tunes=False, is_strict=strict
            )
        else:
            launcher = Launcher(
                _launch, may_tune and site.has_clock and not site.is_capturing(), strict
            )
        with self._stage(gpu):
            self.recorder = Recorder(gpu, call.device, launcher)
            self.is_beyond_help = True
            record(self.recorder, call.function, call.args, call.kwargs)
            self.is_beyond_help = False
        return self.recorder

    def _check_state(self, before: Survey, survey: Survey, recorder: Recorder) -> None:
        for path in self.changed:
            if not survey.is_log(path, before):
                what = survey.holder(path), last_name(path)
                raise ChangesState(f"each call changes {last_name(path)}", None, what)
        if kept := recorder.escaped():
            raise ChangesState("each call keeps a tensor that it makes", kept.where, kept.where)

    def _choose(self, original: Program, inputs: Sequence[torch.Tensor]) -> Program:
        options, site = self.call.options, self.site
        fused = optimize_cached(original, **options.passes)
        if site is None or not options.verify or str(fused) == str(original):
            return fused
        with on_device(self.call.device), torch.no_grad():
            return first_use.verify(original, fused, options.passes["fusion"], inputs, site)

    def fallback(self) -> Entry:
        """An entry that sends calls like this one to the original function."""
        if self.after is None or self.recorder is None:
            return Entry(lambda function, args, kwargs: ())
        return Entry(write_guard(self.after, self.recorder.trace, (), self.changed, self.site))

    def answer(self) -> Any:
        """This call's result: from the program if that ran, else from the function."""
        recorder = self.recorder
        if self._answers:
            return self._answers.pop()
        if recorder is None:
            return self.call.run_original()
        if recorder.obstacle is not None:
            return recorder.live_result
        trace, inputs = recorder.trace, recorder.input_tensors
        with self._stage(recorder.gpu):
            recorder.go_live()
        given = {buffer.whole: tensor for buffer, tensor in zip(trace.inputs, inputs, strict=True)}
        tensors = [given[ref] if ref in given else ref.tensor() for ref in trace.returned]
        return _assembler(trace.result, trace.returned)(tensors)


def _launch(kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any) -> None:
    kernel.run(*args, grid=grid, warmup=False, **kwargs)


def _untraced(run_flat: Callable[[Sequence[Any]], list[Any]]) -> Callable[..., list[Any]]:
    def run(*inputs: torch.Tensor) -> list[Any]:
        with untraced():
            return run_flat(inputs)

    return run


@dataclass(frozen=True)
class _Slot:
    position: int


def _assembler(result: Any, returned: list[Ref]) -> Callable[[list[Any]], Any]:
    if isinstance(result, Ref):
        return list.pop
    if type(result) is tuple and list(result) == returned:
        return tuple

    def slot(leaf: Any) -> Any:
        return _Slot(returned.index(leaf)) if isinstance(leaf, Ref) else leaf

    template = map_leaves(slot, result, Ref)
    return lambda tensors: map_leaves(
        lambda leaf: tensors[leaf.position] if isinstance(leaf, _Slot) else leaf, template, _Slot
    )
