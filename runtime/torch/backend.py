"""`torch.compile(model, backend="opt_fuse")`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import opt_fuse.frontends.dynamo_internals  # noqa: F401 (it teaches Dynamo to trace our launches)
from opt_fuse.runtime.torch.graphs import FusedGraph
from opt_fuse.runtime.torch.options import Options
from opt_fuse.runtime.torch.replays import CacheInfo, Replays

NAME = 'torch.compile(backend="opt_fuse")'
_MOST_SIGNATURES = 4096
"""By default. One backend serves every region of every model."""


def options_of(given: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"opt_fuse has no option {unknown[0]!r}; it has {', '.join(known)}")
    return Options(**{"max_signatures": _MOST_SIGNATURES, **given})


class Backend:
    """Graphs that have the same options share their programs."""

    takes_launches = True
    __name__ = "opt_fuse"

    def __init__(self) -> None:
        self._replays: dict[Options, Replays] = {}

    def __call__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        if mode is not None:
            raise ValueError(f"mode={mode!r} is Inductor's; capture a CUDA graph around the call")
        graph = FusedGraph(module, inputs, self.replays(options_of(options or {})))
        return lambda *inputs: graph.forward(*inputs)

    def replays(self, options: Options) -> Replays:
        return self._replays.setdefault(options, Replays(options, NAME))

    def cache_info(self) -> CacheInfo:
        """The counts of all the graphs so far."""
        counts = [each.cache_info() for each in self._replays.values()]
        return CacheInfo(*map(sum, zip((0, 0, 0), *counts, strict=True)))

    def reset(self) -> None:
        """`torch.compiler.reset()` calls this."""
        self._replays = {}


backend = Backend()
