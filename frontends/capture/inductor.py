"""Take the launches of Inductor's own Triton kernels as any other kernel's."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opt_fuse.frontends.inductor_internals import Tuned, tuned
from opt_fuse.targets.triton_internals import JITFunction, driver


class _Kernel(JITFunction):  # type: ignore[misc]
    """It has the IR of one of Inductor's kernels, and to run it is to run Inductor's binary."""

    tuner: Any
    takes_grid: bool

    def run(self, *args: Any, grid: Any, warmup: bool, **settings: Any) -> Any:
        stream = None
        if any(isinstance(each, torch.Tensor) and each.device.type != "cpu" for each in args):
            stream = driver.active.get_current_stream(driver.active.get_current_device())
        return self.tuner.run(*args, *(grid if self.takes_grid else ()), stream=stream)


def run_tuner(handler: Any, original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for the `run` of one of Inductor's kernels, given a `LaunchHandler`."""
    found = tuned(tuner)
    if found is None or len(found.names) != len(args) or kwargs.keys() != {"stream"}:
        handler.unsupported("it launches one of Inductor's kernels in a way that is not known")
        return original(tuner, *args, **kwargs)
    if found.kernel is None:
        found.kernel = _typed_copy(found)
        found.kernel.tuner, found.kernel.takes_grid = tuner, found.takes_grid
    grid = found.grid(args)
    handler.launch(found.kernel, args[:-3] if found.takes_grid else args, found.settings, grid)
    return None


def _typed_copy(found: Tuned) -> JITFunction:
    """Inductor fixes the type of each scalar, where Triton would choose it by the value."""
    old = found.function.fn
    new = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__)
    new.__annotations__ = old.__annotations__ | {
        name: type_
        for name, type_ in found.types.items()
        if isinstance(type_, str) and type_[0] in "iufb"
    }
    return _Kernel(new)


@contextlib.contextmanager
def replaced(scope: dict[str, Any], replacements: Mapping[str, Any]) -> Iterator[None]:
    """Other threads may see the replacements, which do what the originals do."""
    originals = {name: scope[name] for name, new in replacements.items() if scope[name] is not new}
    scope.update(replacements)
    try:
        yield
    finally:
        scope.update(originals)
