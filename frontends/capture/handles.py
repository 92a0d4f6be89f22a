"""What an intercepted launch or `warmup()` returns in place of Triton's compiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opt_fuse.frontends.capture.pretend import DRIVER_PATCHES
from opt_fuse.targets.compile import CompiledLaunch
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.triton_internals import LOADING_METHOD


class KernelHandle:
    """Some libraries keep it and launch it by themselves, or size a grid by its registers.

    It is compiled only if they ask about it.
    """

    def __init__(
        self, kernel: Any, settings: dict[str, Any], compile: Callable[[], Any], gpu: Gpu
    ) -> None:
        self._kernel, self._compile, self._gpu = kernel, compile, gpu
        self._settings = settings
        """The constant arguments and the options."""

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: int | None = None) -> None:
            if stream is not None:
                self._compiled[grid](*args, stream=stream)
                return
            names = self._kernel.arg_names
            if len(args) != len(names):
                names = [each.name for each in self._kernel.params if not each.is_constexpr]
            named = self._settings | dict(zip(names, args, strict=True))
            self._kernel.run(grid=grid, warmup=False, **named)

        return launch

    @functools.cached_property
    def _compiled(self) -> Any:
        return self._compile()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_compiled":
            raise AttributeError(name)
        if DRIVER_PATCHES.state is None:
            getattr(self._compiled, LOADING_METHOD)()
        # With no GPU there is nothing to load it on, and its code says what a driver would.
        elif name == LOADING_METHOD:
            return lambda: None
        elif name == "n_regs":
            return CompiledLaunch(self._compiled, self._gpu).registers
        elif name == "n_spills":
            return CompiledLaunch(self._compiled, self._gpu).spill_bytes // 4
        return getattr(self._compiled, name)
