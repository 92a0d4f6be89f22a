"""Run a call by recording it, and replaying each stretch of it fused.

The call's own Python runs, once, so this is right whatever state it reads or changes. Work is put
off until the call returns or reaches an ordered step, such as a collective. There the recording is
looked up among the programs so far, and the program fills the tensors that the call still holds.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from opt_fuse.frontends.capture.calls import can_watch, unwatched
from opt_fuse.frontends.capture.descriptions import Description
from opt_fuse.frontends.capture.launches import INTERCEPTION, untraced
from opt_fuse.frontends.capture.modes import record, unrecorded
from opt_fuse.frontends.capture.pretend import PretendTensors
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.segments import Segment, launches_of
from opt_fuse.frontends.capture.subclasses import is_self_contained
from opt_fuse.frontends.capture.trace import (
    CaptureError,
    Ref,
    TracedLaunch,
    TracedOp,
    is_plain_tensor,
    user_line,
)
from opt_fuse.frontends.torch_internals import no_autocast, storage_id, without_modes
from opt_fuse.runtime.torch.backlog import Backlog
from opt_fuse.runtime.torch.calls import bytes_from, whole_storage
from opt_fuse.runtime.torch.eager import CustomOperators, Evaluation
from opt_fuse.runtime.torch.first_use import Observed
from opt_fuse.runtime.torch.options import Place
from opt_fuse.runtime.torch.replays import IDLE, Replay, Replays, UsersError
from opt_fuse.support.nesting import leaves
from opt_fuse.support.versions import require_supported
from opt_fuse.targets.triton_internals import CompileTimeAssertionFailure

_COMPILED = "it calls something that torch.compile returned"
_SWEEP_BYTES = 32 << 20
"""After allocating this much, give back the memory of the tensors that the call has dropped."""


class LazyCall(Recorder):
    """One call. With `is_live` each op also runs as it comes, as the user wrote it."""

    def __init__(self, replays: Replays, place: Place) -> None:
        require_supported("triton")
        self.replays, self.place = replays, place
        self.checks = replays.options.verify and place.site is not None and not place.is_capturing()
        # With no watcher, a C++ extension could read a tensor that has no contents yet.
        self.is_live = not can_watch()
        self.played: list[tuple[Segment, Replay | None]] = []
        """The segments that compute something, and their replays."""
        self.imports = replays.options.imports_on(place.device)
        """Whether a segment with no launch gets a program. Otherwise it runs as it was written."""
        self.launches: list[Hashable] = []
        self.written: set[int] = set()
        """The storages of the inputs that a program wrote."""
        self.saw_launch = False
        self.computes = False
        self.cuts = 0
        """How often something ran that is in no program."""
        self.unguarded: str | None = None
        """What the call did that a graph of Dynamo's would not stand for."""
        self.entered: set[Any] = set()
        """The custom operators whose launches were recorded."""
        self._units: list[Callable[[CaptureError], None]] = []
        self._evaluation = Evaluation(place.gpu, replays.options.cpu_executor)
        self._launch = functools.partial(_launch, place, self._evaluation)
        super().__init__(place.gpu, place.device)
        self.opaque = replays.opaque

    def start_trace(self) -> None:
        super().start_trace()
        self._backlog = Backlog(self.trace, self.allocations, self._launch)
        self._unswept_bytes = 0
        self._stream = self._current_stream()

    def run(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        with self.place.stage():
            try:
                result = record(self, function, args, kwargs)
            except BaseException:
                self._catch_up()  # The caller may rely on what the function did before it raised.
                raise
            if self.obstacle is not None and self.replays.options.strict:
                raise self.obstacle
            self.trace.result = self._refs_in(result)
            self.flush()
        return result

    def _refs_in(self, result: Any) -> list[Ref]:
        found = (self.allocations.get(_storage_of(each)) for each in leaves(result, torch.Tensor))
        return [buffer.whole for buffer in found if buffer is not None]

    @property
    def faults(self) -> list[Exception]:
        return [replay.fault for _, replay in self.played if replay and replay.fault]

    @property
    def is_idle(self) -> bool:
        """Whether it launched nothing, and none of its operators are better off in a program."""
        replays = (replay for _, replay in self.played)
        return not self.saw_launch and all(each is not None and each.is_idle for each in replays)

    # Ordered steps and obstacles.

    def unsupported(self, what: str) -> None:
        if not self.is_recording:
            return
        obstacle = CaptureError(what, user_line())
        self._catch_up()
        self._backlog.require_held()
        self._sum_up()
        self.is_recording = False
        self.cuts += 1
        if self._units:
            self._units[-1](obstacle)
            return
        self.obstacle = obstacle
        if self.replays.options.strict:
            raise obstacle

    @contextlib.contextmanager
    def unit(self, on_obstacle: Callable[[CaptureError], None]) -> Iterator[None]:
        """An obstacle inside this stops the recording only until its end."""
        was_recording = self.is_recording
        self._units.append(on_obstacle)
        try:
            yield
        finally:
            self._units.pop()
            if was_recording and not self.is_recording and self.obstacle is None:
                self.is_recording = True
                self.start_trace()

    @contextlib.contextmanager
    def _outside(self) -> Iterator[None]:
        """Bring everything up to date, and then let code run as it is."""
        was_recording = self.is_recording
        self.waits()
        self.is_recording = False
        try:
            yield
        finally:
            self.is_recording = was_recording
            self._stream = self._current_stream()

    def waits(self) -> None:
        if self.is_recording:
            self.cuts += 1
            self.flush()

    def uses_streams(self, what: str) -> None:
        self.unguarded = self.unguarded or f"it calls {what}"
        self.waits()

    def unwraps(self, subclass: type) -> None:
        if not is_self_contained(subclass):
            self.unguarded = self.unguarded or f"it uses the tensor subclass {subclass.__name__}"

    def end_layer(self) -> None:
        self.flush()

    def changes_setting(self, name: str) -> None:
        self.unguarded = self.unguarded or f"it changes a setting of torch's, with {name}()"
        self.waits()

    def compiled_call(self) -> contextlib.AbstractContextManager[Any]:
        return self._apart(_COMPILED)

    def inductor_call(self) -> contextlib.AbstractContextManager[Any]:
        self.unguarded = self.unguarded or _COMPILED
        return contextlib.nullcontext()

    def inductor_graph(self) -> contextlib.AbstractContextManager[Any]:
        return self.unit(lambda obstacle: None)

    def uncompiled_call(self) -> contextlib.AbstractContextManager[Any]:
        self.saw_launch = True  # Its kernels may be recorded next time, once they are compiled.
        return self.compiled_call()

    def opaque_graph(self) -> contextlib.AbstractContextManager[Any]:
        return self.compiled_call()

    def fast_path(self) -> contextlib.AbstractContextManager[Any]:
        return self._apart("it calls a layer of torch's whose fast path no graph takes")

    @contextlib.contextmanager
    def _apart(self, reason: str) -> Iterator[None]:
        self.unguarded = self.unguarded or reason
        handler = None if self.place.site else self._evaluation
        # Dynamo would trace our modes, and believe in a GPU that is not there.
        pretence = without_modes((PretendTensors,))
        with self._outside(), unrecorded(), pretence, INTERCEPTION.using(handler):
            yield

    def higher_order(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.ordered(operator, args, kwargs)

    def ordered(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._outside(), contextlib.nullcontext() if self.place.site else CustomOperators():
            return operator(*args, **kwargs)

    def custom(
        self, operator: Any, body: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        before = self._launch_count()
        with self.unit(lambda obstacle: self.opaque.add(operator)):
            result = body()
        if operator in self.opaque or self._launch_count() == before:
            self.opaque.add(operator)
            self.cuts += 1
        else:
            self.entered.add(operator)
        return result

    def trusts(self, description: Description, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if not description.is_checked(args, kwargs) and not self.place.is_capturing():
            self.is_live = True  # The check takes the arguments' values.
            self._catch_up(observes=self.checks)
            self.check_description(description, args, kwargs, ())
            if description.fault:
                self.replays.misdescribed(description.fault)
        return description.is_checked(args, kwargs)

    def _launch_count(self) -> int:
        return len(self.launches) + sum(isinstance(op, TracedLaunch) for op in self.trace.ops)

    def may_tune(self) -> bool:
        site = self.place.site
        if site is None or not site.has_clock or site.is_capturing():
            return False
        self.is_live = True
        self._catch_up(observes=self.checks)
        return True

    # Recording.

    def launch(self, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any) -> Any:
        with unwatched():
            self._follow_stream()
            if self.is_recording:
                try:
                    call, op = self.describe(kernel, args, kwargs, grid)
                except CompileTimeAssertionFailure:
                    raise  # An autotuner goes on to its next config.
                except Exception as error:
                    if error is self.obstacle:
                        raise
                    self.unsupported(f"{kernel.__name__} could not be captured: {error}")
            if not self.is_recording:
                self.saw_launch = True
                with untraced():
                    return self._launch(kernel, args, kwargs, grid)
            if 0 not in call.grid:
                self.add(op)
            return call

    def operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._follow_stream()
        return super().operator(operator, args, kwargs)

    def add(self, op: TracedOp) -> None:
        super().add(op)
        if self.is_live:
            self._catch_up(observes=self.checks)

    def allocated(self, tensor: torch.Tensor, is_literal: bool = False) -> torch.Tensor:
        super().allocated(tensor, is_literal)
        self._unswept_bytes += tensor.numel() * tensor.element_size()
        if self.is_live:
            self._catch_up(observes=self.checks)
        if self._unswept_bytes > _SWEEP_BYTES:
            self._unswept_bytes = 0
            self._backlog.release_dropped()
        return tensor

    def _current_stream(self) -> Any:
        if (site := self.place.site) is None:
            return None
        with unwatched():
            if site.device.type == "cuda":
                return torch.cuda.current_stream(site.device)
            return site.driver.get_current_stream(site.index)

    def _follow_stream(self) -> None:
        """Some ways to change the stream are no call that the watcher sees."""
        if self.is_recording and self.place.site and self._current_stream() != self._stream:
            self.uses_streams("for another stream")

    def _on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        site = self.place.site
        if site is None or self._current_stream() == self._stream:
            return contextlib.nullcontext()
        self.unguarded = self.unguarded or "it changes the stream"
        interface = site.driver.get_device_interface()
        around: contextlib.AbstractContextManager[Any] = interface.stream(self._stream)
        return around

    # Running what was put off.

    def flush(self) -> None:
        """Give every tensor that is still held its contents, and start a new trace."""
        self._sum_up()
        with unwatched(), untraced(), self._on_its_stream():
            if self.is_recording and self.trace.computes:
                self.launches += launches_of(self.trace.ops)
                self._play()
            else:
                self._catch_up()
        self._backlog.require_held()
        self.start_trace()

    def _sum_up(self) -> None:
        self.saw_launch |= self.trace.saw_launch
        self.computes |= self.trace.computes

    def _play(self) -> None:
        expected = {ref.buffer for ref in self.trace.returned}
        held = [each for each in self.held(expected, 1) if self.is_here(each.storage.device)]
        segment = Segment(self.trace, held)
        replay: Replay | None = IDLE
        if self.imports or self.trace.saw_launch:
            replay = self.replays.get(segment, self.place, lambda: self._observe(segment))
        self.played.append((segment, replay))
        if replay is None or replay.fault:
            self._catch_up()
            return
        if self.replays.listener is not None:
            self.replays.listener(replay)
        if replay.is_idle:
            self._catch_up()
            return
        self.written.update(storage_id(segment.inputs[each].storage) for each in replay.written)
        if self._backlog.done or self.device.type == "meta":
            self._catch_up()
            return
        self._backlog.release_dropped()
        inputs = [each.whole.real.tensor() for each in segment.inputs]
        outputs = [each.extent.real.tensor() for each in segment.outputs]
        try:
            results = replay.run(*inputs, [each.value for each in segment.variables], outputs)
        except Exception as error:
            if replay.written:  # The original cannot take over.
                raise
            replay.fault = error.with_traceback(None)
            self._catch_up()
            return
        for buffer, output, result in zip(segment.outputs, outputs, results, strict=True):
            if result.data_ptr() != output.data_ptr():
                whole_storage(output).copy_(bytes_from(result, buffer.size))

    def _observe(self, segment: Segment) -> Observed:
        try:
            self._catch_up(observes=True)
        except Exception as error:
            raise UsersError(error) from None
        return self._backlog.observed(segment)

    def _catch_up(self, observes: bool = False) -> None:
        # The operators were recorded below autocast.
        with unwatched(), untraced(), no_autocast(), self._on_its_stream():
            self._backlog.catch_up(observes)


def _launch(
    place: Place, evaluation: Evaluation, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any
) -> Any:
    if place.device.type == "meta":
        return None
    if place.site is None:
        return evaluation.launch(kernel, args, kwargs, grid)
    if kernel.pre_run_hooks:  # They ran when the launch was intercepted.
        kernel = copy.copy(kernel)
        kernel.pre_run_hooks = []
    return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def _storage_of(tensor: torch.Tensor) -> int:
    return storage_id(tensor.untyped_storage()) if is_plain_tensor(tensor) else 0
