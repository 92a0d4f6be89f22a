"""Triton's own CUDA and HIP launchers, over driver libraries with no GPU behind them.

    with StandIn("h100") as gpu:      # or "mi300x"
        kernel[grid](cpu_tensor, ...)  # compiles for real, then runs on the evaluator
    gpu.launches                       # what reached the driver

The libraries see only what a real driver does: a binary, a grid and an array of parameters. So a
wrong order, width, grid, device or scratch pointer gives a wrong value or an error.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import triton
from triton.runtime import driver

from opt_fuse.runtime.emulation import Stream
from opt_fuse.targets.gpus import gpu_named
from stand_in.kernels import LoadedKernel, compiled_kernel_at, torch_extent
from stand_in.library import ON_FUNCTION, ON_LAUNCH, ON_LOAD, library_path, load_library

_LAUNCH_FAILED = 719
_handles = itertools.count(1)
_modules = {}


@dataclass(frozen=True)
class Launched:
    name: str
    grid: tuple
    stream: int
    device: int
    dependent: bool = field(default=False, compare=False)


class _Current(threading.local):
    device = 0
    stream = 0
    graph = None


class StandIn:
    """A context in which Triton's active driver is a stand-in for `target`.

    With `evaluate="emulator"` the compiled code runs, under `emulator.settings`.
    With `evaluate=False` launches are only counted, at the speed of C, and with
    `evaluate="record"` they are checked and listed but not run. `extent_of` maps an address
    to the start and size of its buffer, for memory that is not a torch tensor's. `cost` maps a
    `Launched` to the milliseconds that it adds to the clock that events read.
    """

    def __init__(self, target="h100", evaluate=True, extent_of=torch_extent, cost=lambda _: 1.0):
        self.gpu = gpu_named(target)
        self.library = load_library(self.gpu.arch.backend)
        self.evaluate, self.extent_of, self.cost = evaluate, extent_of, cost
        self.launches, self.loads, self.errors = [], [], []
        self.emulator = Stream() if evaluate == "emulator" else None
        self.clock = 0.0
        self.synchronizations = 0
        self._current = _Current()

    @property
    def launch_count(self):
        return ctypes.c_uint64.in_dll(self.library, "stand_in_launch_count").value

    def __enter__(self):
        self._set("cores", self.gpu.cores, ctypes.c_int)
        self._set("shared_bytes", self.gpu.arch.shared_bytes, ctypes.c_int)
        self._set("arch", self.gpu.arch.name.encode(), ctypes.c_char * 32)
        self._set("launch_count", 0)
        self._callbacks = {
            "on_load": ON_LOAD(self._reporting(self._load, 0)),
            "on_function": ON_FUNCTION(self._reporting(self._function, 0)),
            "on_launch": ON_LAUNCH(self._reporting(self._launch, _LAUNCH_FAILED)),
        }
        for name, callback in self._callbacks.items():
            self._set(name, ctypes.cast(callback, ctypes.c_void_p).value)
        self.set_evaluating(self.evaluate)
        self._compiled = []
        triton.knobs.runtime.jit_cache_hook = lambda fn, **_: self._compiled.append(fn.jit_function)
        self._outer = driver._active
        driver.set_active(self._triton_driver())
        return self

    def __exit__(self, kind, error, traceback):
        driver.set_active(self._outer)
        self._set("on_launch", 0)
        # Triton keeps binaries and limits by device number, and the next stand-in may differ.
        triton.knobs.runtime.jit_cache_hook = None
        for kernel in self._compiled:
            kernel.device_caches.clear()
        triton.compiler.compiler.max_shared_mem.cache_clear()
        if self.errors:
            raise self.errors[0]

    def set_evaluating(self, evaluate):
        callback = ctypes.cast(self._callbacks["on_launch"], ctypes.c_void_p).value
        self._set("on_launch", callback if evaluate else 0)

    @contextlib.contextmanager
    def using(self, device=0, stream=0):
        """Make a device and a stream current in this thread."""
        current = self._current
        outer = current.device, current.stream
        current.device, current.stream = device, stream
        self.library.stand_in_set_device(device)
        try:
            yield
        finally:
            current.device, current.stream = outer
            self.library.stand_in_set_device(current.device)

    # What Triton and opt-fuse otherwise ask of `torch.cuda`.

    def CUDAGraph(self):  # noqa: N802
        return _Graph()

    @contextlib.contextmanager
    def graph(self, graph):
        """Record launches in `graph` without running them."""
        self._current.graph = graph
        try:
            yield graph
        finally:
            self._current.graph = None

    def is_current_stream_capturing(self):
        return self._current.graph is not None

    def synchronize(self):
        assert self._current.graph is None, "synchronized during graph capture"
        self.synchronizations += 1

    def Event(self, enable_timing=False):  # noqa: N802
        return _Event(self)

    def Stream(self):  # noqa: N802
        return next(_handles)

    def stream(self, stream):
        return self.using(self._current.device, stream)

    def get_device_properties(self, device=None):
        return SimpleNamespace(
            name=f"a stand-in for {self.gpu.name}",
            multi_processor_count=self.gpu.cores,
            L2_cache_size=int(self.gpu.l2_mib * 2**20),
        )

    def _triton_driver(self):
        backend, current = self.gpu.arch.backend, self._current
        path = library_path(backend)
        if backend == "cuda":
            from triton.backends.nvidia.driver import CudaDriver as Driver

            triton.knobs.nvidia.libcuda_path = str(path.parent)
        else:
            from triton.backends.amd.driver import HIPDriver as Driver

            triton.knobs.amd.libhip_path = str(path)
        active = Driver()
        active.get_current_device = lambda: current.device
        active.get_current_stream = lambda device: current.stream
        active.get_device_capability = lambda device: divmod(self.gpu.triton_target().arch, 10)
        active.get_active_torch_device = lambda: torch.device("cpu")
        active.get_device_interface = lambda: self
        active.get_empty_cache_for_benchmark = lambda: torch.empty(0)
        return active

    def _set(self, name, value, kind=ctypes.c_uint64):
        kind.in_dll(self.library, f"stand_in_{name}").value = value

    def _reporting(self, callback, failure):
        @functools.wraps(callback)
        def report(*arguments):
            try:
                with torch._C.DisableTorchFunction():
                    return callback(*arguments)
            except Exception as error:
                self.errors.append(error)
                return failure

        return report

    def _load(self, image):
        handle = next(_handles)
        _modules[handle] = kernel = LoadedKernel(
            compiled_kernel_at(image), self._current.device, self.gpu.name
        )
        assert kernel.metadata.target == self.gpu.triton_target(), "a binary for another GPU"
        self.loads.append(kernel.metadata.name)
        return handle

    def _function(self, module, name):
        return module if _modules[module].metadata.name == name.decode() else 0

    def _launch(self, pointer):
        launch, current = pointer.contents, self._current
        kernel = _modules[launch.function]
        kernel.check(launch, current.device)
        place = tuple(launch.grid), launch.stream, current.device
        launched = Launched(kernel.metadata.name, *place, bool(launch.dependent))
        self.launches.append(launched)
        runs = self.evaluate in (True, "emulator")
        evaluate = kernel.read(launch, self.extent_of, self.emulator) if runs else lambda: None

        def run():
            self.clock += self.cost(launched)
            evaluate()

        if current.graph is None:
            run()
        else:
            current.graph.append(run)
        return 0


class _Graph(list):
    def replay(self):
        for run in self:
            run()


class _Event:
    def __init__(self, stand_in):
        self._stand_in = stand_in
        self.synchronize = stand_in.synchronize

    def record(self):
        self._time = self._stand_in.clock

    def elapsed_time(self, end):
        return end._time - self._time
