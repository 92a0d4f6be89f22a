"""The fused programs of one decorated function or one backend, by the segment that each replays."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opt_fuse.dialects_ext.variables import pinned
from opt_fuse.frontends.capture.launches import untraced
from opt_fuse.frontends.capture.lowering import lower
from opt_fuse.frontends.capture.segments import Segment, likely_varying
from opt_fuse.frontends.capture.trace import CaptureError, is_machinery
from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.host_plan import TorchStep
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.torch import first_use
from opt_fuse.runtime.torch.first_use import Choice
from opt_fuse.runtime.torch.options import Options, Place
from opt_fuse.support.caches import BoundedCache
from opt_fuse.support.errors import InvalidProgram, OptFuseError

_TRACES_TO_A_WARNING = 4
"""In multiples of `max_signatures`."""

POSTPONED: contextvars.ContextVar[Callable[[Program, dict[str, Any], bool], None] | None] = (
    contextvars.ContextVar("postponed", default=None)
)
"""Inside `precompile`: takes a new program, its options and whether it is to be checked."""


class FallbackWarning(UserWarning):
    """Code that could not be fused runs as it was written."""


class HostTimeWarning(UserWarning):
    """Code is fused, but each call of it costs the host more than it might."""


class CacheInfo(NamedTuple):
    traces: int
    signatures: int
    fallbacks: int
    """How many of the signatures run the original function."""


@dataclass(eq=False)
class Replay:
    """What to do with the segments that have one key."""

    program: Program | None = None
    """Kept only for a listener: its MLIR context takes a megabyte, and a launcher does without."""
    written: Sequence[int] = ()
    """The positions of the inputs that it may write."""
    run: Callable[..., list[Any]] = list
    """Takes the inputs, and then perhaps the variables, and tensors to put the outputs in."""
    fault: Exception | None = None
    """Why there is no program, and the segment runs as it was written."""
    varying: frozenset[int] = frozenset()
    pinned: dict[int, int] = field(default_factory=dict)
    """The variables that the program is right for only with these values."""
    is_original: bool = False
    """Whether the author's kernels turned out faster."""
    is_idle: bool = False
    """Whether it has no launch and would gain nothing, so that it runs as it was written."""
    launches_before: int = 0
    operators_before: int = 0

    def changed(self, segment: Segment) -> set[int]:
        return {n for n, value in self.pinned.items() if segment.variables[n].value != value}


IDLE = Replay(is_idle=True)


class Replays:
    def __init__(self, options: Options, name: str) -> None:
        self.options, self.name = options, name
        self.traces = 0
        self.opaque: set[Any] = set()
        """The custom operators that turned out to launch nothing, or not to be recordable."""
        self.listener: Callable[[Replay], None] | None = None
        """If set, every call is recorded, and this is told of each replay that runs."""
        self.splits: dict[str, None] = {}
        """With a listener: why nodes between launches were left to torch."""
        self._cache: BoundedCache[dict[Hashable, Replay]] = BoundedCache(options.max_signatures)
        """By what a segment does, and then by which of its buffers outlive it."""
        self._verdicts: BoundedCache[Choice] = BoundedCache(4 * options.max_signatures)
        """For the binaries that have passed the check: which program was fastest."""
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def cache_info(self) -> CacheInfo:
        alike = [list(each.values()) for each in self._cache.values()]
        alike = [each for each in alike if not all(replay.is_idle for replay in each)]
        failed = sum(any(replay.fault for replay in each) for each in alike)
        return CacheInfo(self.traces, len(alike), failed)

    def find(self, segment: Segment, place: Place) -> Replay | None:
        replay = (self._cache.get((segment.key, place)) or {}).get(segment.kept)
        return None if replay is None or replay.changed(segment) else replay

    def get(
        self, segment: Segment, place: Place, observe: Callable[[], first_use.Observed]
    ) -> Replay | None:
        """The replay of a segment, or None if it cannot be made just now.

        `observe` runs the segment as it was written, and is called if there must be a check.
        """
        if replay := self.find(segment, place):
            return replay
        checks = self.options.verify and place.site is not None
        if checks and place.is_capturing():
            return None  # A check must wait for the device, and so for a later call.
        with self._lock:
            if replay := self.find(segment, place):
                return replay
            alike = self._cache.get((segment.key, place)) or {}
            old = alike.get(segment.kept)
            varying = old.varying | old.changed(segment) if old else likely_varying(segment.trace)
            replay = Replay(varying=varying)
            try:
                if not self._build(replay, segment, place, observe if checks else None):
                    return None
            except UsersError as error:
                raise error.error from None
            except Exception as error:
                replay.fault = _without_frames(error)
            if (old or not alike) and not replay.is_idle:
                self.count_trace()
            self._cache.put((segment.key, place), alike | {segment.kept: replay})
            return replay

    def _build(
        self,
        replay: Replay,
        segment: Segment,
        place: Place,
        observe: Callable[[], first_use.Observed] | None,
    ) -> bool:
        passes = self.options.passes(segment.trace.is_batch_invariant)
        try:
            original = Program(lower(segment.trace, place.gpu.name, replay.varying))
        except CaptureError:
            if segment.trace.saw_launch:
                raise
            replay.is_idle = True
            return True
        if postpone := POSTPONED.get():
            postpone(original, passes, observe is not None)
            return False
        program = optimize_cached(original, **passes)
        if observe is not None and (segment.trace.saw_launch or program.launch_count):
            program = self._checked(original, program, passes, place, observe)
        replay.program = program if self.listener else None
        replay.is_original, replay.launches_before = program is original, original.launch_count
        replay.operators_before = original.operator_count
        if not segment.trace.saw_launch and not program.launch_count:
            replay.is_idle = True
            return True
        replay.run = self._runner(program, place)
        launched = program.fitted(place.site.gpu.name) if place.site else program
        replay.written = launched.parameters.written
        replay.pinned = {n: segment.variables[n].value for n in pinned(launched.host)}
        return True

    def count_trace(self) -> None:
        self.traces += 1
        if self.traces == _TRACES_TO_A_WARNING * max(self.options.max_signatures, 16):
            self.warn(
                f"has been traced {self.traces} times. If a number changes on every call, pass it"
                " in a tensor or mark it do_not_specialize; if sizes do, raise max_signatures",
                HostTimeWarning,
            )

    def _checked(
        self,
        original: Program,
        fused: Program,
        passes: dict[str, Any],
        place: Place,
        observe: Callable[[], first_use.Observed],
    ) -> Program:
        """One check serves every size in a bucket that has the same binaries."""
        assert place.site is not None
        site, plan = place.site, fused.fitted(place.site.gpu.name).host_plan

        def binaries(program: Program) -> tuple[str, ...]:
            return tuple(each.kernel.hash for each in program.compile(site.gpu.name))

        key: Any = (
            place,
            *binaries(fused),
            *(step.operator if isinstance(step, TorchStep) else type(step) for step in plan.steps),
            *(tuple(map(bucket, view.shape)) for view in (*plan.parameters.views, *plan.results)),
        )
        plain = functools.cache(lambda: optimize_cached(original, **passes, plain=True))
        choice = self._verdicts.get(key)
        if choice is Choice.PLAIN:  # At this size it may have binaries that have had no check.
            choice = self._verdicts.get((key, binaries(plain())))
        if choice is None:
            with torch.no_grad():
                choice = first_use.verify(
                    original, fused, plain, self.options.fusion, observe(), site
                )
            self._verdicts.put(key, choice)
            if choice is Choice.PLAIN:
                self._verdicts.put((key, binaries(plain())), choice)
        return (
            plain() if choice is Choice.PLAIN else original if choice is Choice.ORIGINAL else fused
        )

    def _runner(self, program: Program, place: Place) -> Callable[..., list[Any]]:
        if place.site is not None:
            return program.launcher(place.device)
        count, emulates = len(program.parameters.views), self.options.executor == "emulator"

        def run(*given: Any) -> list[Any]:
            inputs, variables = given[:count], (*given[count:], None)[0]
            with untraced():
                try:
                    if emulates:
                        return program.emulate(inputs, None, variables)
                    return program.evaluate(inputs, variables)
                except InvalidProgram as error:  # An operator's own error is the user's to catch.
                    raise (error.__cause__ or error) from None

        return run

    def fall_back(self, fault: Exception) -> None:
        """Say why code runs as it was written: with an error if strict, else with one warning."""
        if self.options.strict:
            raise fault
        is_ours = not isinstance(fault, OptFuseError)
        reason = f"opt-fuse failed with {fault!r}" if is_ours else str(fault)
        self.warn(f"runs unfused: {reason}", FallbackWarning)

    def misdescribed(self, fault: str) -> None:
        if self.options.strict:
            raise first_use.MismatchError(fault)
        self.warn(f"calls the operator itself, since {fault}", FallbackWarning)

    def warn(self, what: str, category: type[Warning]) -> None:
        if what not in self._warned:
            self._warned.add(what)
            frame, level = sys._getframe(), 1
            while frame.f_back and _is_plumbing(frame.f_code.co_filename):
                frame, level = frame.f_back, level + 1
            warnings.warn(f"{self.name} {what}", category, stacklevel=level)


class UsersError(Exception):
    """Carries an error of the user's own code past the handler for ours."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def bucket(size: int) -> int:
    """Equal for the sizes above one power of two and up to the next."""
    return (size - 1).bit_length() if size else -1


def _is_plumbing(filename: str) -> bool:
    return is_machinery(filename) or filename.startswith("<eval_with_key>")


def _without_frames(error: Exception) -> Exception:
    """An error that is kept must not keep the call's tensors alive."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
