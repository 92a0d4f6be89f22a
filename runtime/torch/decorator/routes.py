"""Choose how one call of a decorated function runs.

From the quickest to the slowest: by its signature if it is pure, by a graph whose guards hold, by
recording it, or as it was written.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opt_fuse.frontends.capture import capture_target, device_of, name_of
from opt_fuse.frontends.capture.trace import CaptureError
from opt_fuse.frontends.torch_internals import has_modes
from opt_fuse.runtime.torch.decorator.guarded import Graphs, owner_of
from opt_fuse.runtime.torch.decorator.shapes import has_no_values, shapes_only
from opt_fuse.runtime.torch.lazy import LazyCall
from opt_fuse.runtime.torch.options import Options, Place
from opt_fuse.runtime.torch.pure import Entries, only_replay, reaches
from opt_fuse.runtime.torch.replays import POSTPONED, CacheInfo, HostTimeWarning, Replays, bucket
from opt_fuse.runtime.torch.signatures import MISS, Signature, Unsignable
from opt_fuse.support.caches import BoundedCache
from opt_fuse.support.nesting import leaves

_MOST_KINDS = 4096
_WITHOUT_A_GRAPH = (
    "Pass pure=True if it depends on its arguments alone, or use"
    ' torch.compile(backend="opt_fuse"), or fusion="always" to record it on every call'
)


@dataclass
class _Kind:
    """What is known of the calls with one module and roughly the same arguments.

    It decides only how to run a call, and each way is right for any call.
    """

    is_checked: bool = False
    untraceable: str | None = None
    """Why no graph stands for them."""
    is_faulty: bool = False
    obstacles: int = 0
    """How many calls in a row met an obstacle, or were expected to."""
    unsigned: int = 0
    """How many calls of a pure function gave no useful signature. The first may be initialising."""
    last: tuple[int, list[int]] | None = None
    """The last recording of a pure function: a hash of its key, and its variables."""


class Routes:
    def __init__(self, function: Callable[..., Any], options: Options, pure: bool) -> None:
        self.function, self.options = function, options
        self.replays = Replays(options, name_of(function))
        self.graphs = Graphs(function, self.replays)
        self.entries = Entries(options.max_signatures) if pure else None
        self.quickest: Callable[[Any, Any], Any] = (
            self.graphs.call if self.entries is None else self.entries.recent
        )
        """Gives the result of a call like a recent one, or `MISS`."""
        self._kinds: BoundedCache[_Kind] = BoundedCache(_MOST_KINDS)
        self._has_said = False
        self._lock = threading.RLock()

    def cache_info(self) -> CacheInfo:
        traces, signatures, fallbacks = self.replays.cache_info()
        obstacles = sum(kind.obstacles > 0 for kind in self._kinds.values())
        return CacheInfo(traces, signatures + obstacles, fallbacks + obstacles)

    def run_original(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if has_no_values(args, kwargs, or_meta=True):
            return self._shapes_only(args, kwargs)
        with self.options.as_written(device_of(leaves((args, kwargs), torch.Tensor))):
            return self.function(*args, **kwargs)

    def _shapes_only(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return shapes_only(self.function, args, kwargs, self.options.target or capture_target())

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that `quickest` missed."""
        if self.entries is not None:
            if (result := self.entries.call(args, kwargs)) is not MISS:
                self.quickest = self.entries.recent
                return result
            if (result := self.graphs.call(args, kwargs)) is not MISS:
                return result
        if has_no_values(args, kwargs, POSTPONED.get() is None):
            return self._shapes_only(args, kwargs)
        if torch.jit.is_tracing():
            return self.run_original(args, kwargs)
        key = _roughly(args, kwargs)
        kind = self._kinds.get(key) or self._kinds.put(key, _Kind())
        # An obstacle may be gone once something is initialised, so look again, ever more seldom.
        if kind.is_faulty or kind.obstacles & (kind.obstacles - 1):
            kind.obstacles += bool(kind.obstacles)
            return self.run_original(args, kwargs)
        place = self.options.place(leaves((args, kwargs), torch.Tensor))
        if POSTPONED.get() is not None or place.is_capturing():
            return self._record(args, kwargs, kind, place)[0]
        if (signature := self._signature(args, kwargs, kind)) is not None:
            result, call = self._record(args, kwargs, kind, place, cuts_layers=False)
            if call is not None:
                self._add_entry(signature, call, result, kind)
            return result
        if self.graphs.is_hopeless:
            kind.untraceable = kind.untraceable or "no graph has stood for its other calls"
        if kind.untraceable or kind.obstacles or has_modes():
            return self._record(args, kwargs, kind, place)[0]
        with self._lock:
            if (result := self.graphs.call(args, kwargs)) is not MISS:  # Another thread traced it.
                return result
            return self._trace(args, kwargs, kind, place)

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], kind: _Kind, place: Place
    ) -> Any:
        candidate = self.graphs.trace(args, kwargs)
        # A graph of several regions cuts the call elsewhere, and needs other programs.
        imports = (
            self._records_operators
            if isinstance(candidate, str)
            else len(candidate.graph.regions) < 2
        )
        result, call = self._record(args, kwargs, kind, place, imports=imports)
        if call is not None and (reason := self.graphs.settle(candidate, call, args)):
            kind.untraceable = reason
            if not self._fell_back(call, leaves((args, kwargs), torch.Tensor), kind):
                self._say_it_is_recorded(reason)
        return result

    @property
    def _records_operators(self) -> bool:
        """Whether to record code with no launch on every call, which costs more than it gains."""
        return self.options.fusion == "always"

    def _record(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        kind: _Kind,
        place: Place,
        *,
        imports: bool = True,
        cuts_layers: bool = True,
    ) -> tuple[Any, LazyCall | None]:
        """The result, and the call unless it fell back."""
        call = LazyCall(self.replays, place)
        call.cuts_layers = cuts_layers
        call.imports &= imports and (self._records_operators or not kind.untraceable)
        is_checked = call.checks and POSTPONED.get() is None
        call.is_live |= is_checked and not kind.is_checked
        result = call.run(self.function, args, kwargs)
        kind.is_checked |= is_checked
        tensors = leaves((args, kwargs), torch.Tensor)
        return result, None if self._fell_back(call, tensors, kind) else call

    def _fell_back(self, call: LazyCall, tensors: Sequence[torch.Tensor], kind: _Kind) -> bool:
        obstacle = call.obstacle
        if obstacle is None and not call.saw_launch and all(each.numel() for each in tensors):
            if not call.computes:
                obstacle = CaptureError("it launched no Triton kernel, and computed nothing")
            elif kind.untraceable and not self._records_operators:
                obstacle = CaptureError(f"{kind.untraceable.rstrip('.')}. {_WITHOUT_A_GRAPH}")
        if obstacle is not None:
            if self.options.strict:
                raise obstacle
            if not kind.obstacles:
                self.replays.count_trace()
            kind.obstacles += 1
            self.replays.fall_back(obstacle)
            return True
        kind.obstacles = 0
        for fault in call.faults:
            self.replays.fall_back(fault)
            kind.is_faulty = len(call.faults) == len(call.played)
        return bool(call.faults)

    def _signature(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], kind: _Kind
    ) -> Signature | None:
        if self.entries is None or kind.unsigned >= 2:
            return None
        try:
            signature = Signature(args, kwargs, looks_inside=True)
        except Unsignable:
            return None
        # A recording could not tell the argument from the constant.
        return None if reaches(self.function, signature.tensors.values()) else signature

    def _add_entry(self, signature: Signature, call: LazyCall, result: Any, kind: _Kind) -> None:
        assert self.entries is not None
        try:
            if call.is_idle and call.computes and not call.cuts:
                self.entries.add_unfused(signature, call.place, self._idle(call.place))
            else:
                self.entries.add(signature, *only_replay(call), call.place, result)
        except Unsignable:
            kind.unsigned += 1
            return
        self.quickest = self.entries.recent
        # Each value of a seed would be a signature of its own. In a graph it is a variable.
        segment = call.played[0][0]
        seen = hash(segment.key), [each.value for each in segment.variables]
        if kind.last is not None and kind.last[0] == seen[0] and kind.last[1] != seen[1]:
            kind.unsigned += 1
        kind.last = seen

    def _idle(self, place: Place) -> Callable[..., Any]:
        """With no GPU, the function may ask for the one that its recording pretended to have."""
        if place.site is not None:
            return self.function
        return lambda *args, **kwargs: self.run_original(args, kwargs)

    def _say_it_is_recorded(self, reason: str) -> None:
        if not self._has_said:
            self._has_said = True
            advice = "If it depends on its arguments alone, pure=True saves that time."
            self.replays.warn(
                f"is fused, but its Python runs on every call, because {reason.rstrip('.')}."
                f" {advice if self.entries is None else 'pure=True does not help with that.'}",
                HostTimeWarning,
            )


def _roughly(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    def rough(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_nested:
            sizes = tuple(map(bucket, value.shape))
            return type(value), value.dtype, value.device, value.requires_grad, sizes
        return value if value is None or type(value) in (bool, str) else type(value)

    return owner_of(args), torch.is_grad_enabled(), *map(rough, leaves((args, kwargs)))
