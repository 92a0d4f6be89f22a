"""Lets XLA's CPU backend call the real GPU handler, over the drivers in `stand_in.cc`."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from ctypes import c_char_p, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import jax

HERE = Path(__file__).parent
HANDLER, STAND_IN = "libopt_fuse_xla.so", "libstand_in.so"
DRIVER_VARIABLES = {"cuda": "OPT_FUSE_CUDA_DRIVER", "rocm": "OPT_FUSE_HIP_DRIVER"}


def build_handler(folder, flags=""):
    """Build the handler with the project's own CMake file."""
    source = HERE.parents[2] / "runtime" / "ffi"
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_CXX_FLAGS=-Werror {flags}"]
    for command in (["-S", source, "-B", folder, *options], ["--build", folder]):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return Path(folder, HANDLER)


def build_stand_in(folder, flags=""):
    backends = Path(importlib.util.find_spec("triton").origin).parent / "backends"
    includes = [jax.ffi.include_dir(), backends / "nvidia/include", backends / "amd/include"]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", *flags.split()]
    command += [f"-isystem{include}" for include in includes]
    subprocess.run([*command, HERE / "stand_in.cc", "-o", Path(folder, STAND_IN)], check=True)


class _Launch(ctypes.Structure):
    _fields_ = (
        *(("image", c_void_p), ("function", c_char_p), ("image_bytes", c_uint64)),
        *(("stream", c_uint64), ("device", c_uint), ("grid", c_uint * 3), ("threads", c_uint)),
        *(("shared_bytes", c_uint), ("cluster", c_uint), ("cooperative", c_uint)),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("dependent", c_uint),
    )


@dataclass(frozen=True)
class Launched:
    """What reached the driver."""

    image: bytes
    function: str
    stream: int
    device: int
    grid: tuple
    threads: int
    shared_bytes: int
    cluster: int
    cooperative: bool
    dependent: bool = False


class XlaGpu:
    """There is one in a process, since XLA keeps one handler for a name."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.handler = ctypes.CDLL(str(self.folder / HANDLER))
        self.library = ctypes.CDLL(str(self.folder / STAND_IN))
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Launch))(self._on_launch)
        self._set_function("on_launch", self._callback)
        self.reset("cuda")
        jax.ffi.register_ffi_target(
            "opt_fuse_launch", jax.ffi.pycapsule(self.library.stand_in_as_on_a_gpu)
        )

    def reset(self, platform):
        self.platform, self.launches, self.errors = platform, [], []
        self.kernel = lambda launched, parameter: None
        """Does a launch's work. `parameter(n, size)` gives the bytes of the nth parameter."""
        self.fail("")
        self.counter("loads").value = self.counter("unloads").value = 0
        for stage in ("initialize", "execute"):
            self._set_function(stage, self.handler[f"opt_fuse_{stage}_{platform}"])

    def fail(self, function):
        (ctypes.c_char * 64).in_dll(self.library, "stand_in_failing").value = function.encode()

    def counter(self, name):
        return ctypes.c_int.in_dll(self.library, f"stand_in_{name}")

    def _set_function(self, name, function):
        address = ctypes.cast(function, c_void_p).value
        c_void_p.in_dll(self.library, f"stand_in_{name}").value = address

    def _on_launch(self, pointer):
        launch = pointer.contents
        launched = Launched(
            ctypes.string_at(launch.image, launch.image_bytes),
            launch.function.decode(),
            *(launch.stream, launch.device, tuple(launch.grid), launch.threads),
            *(launch.shared_bytes, launch.cluster, bool(launch.cooperative)),
            bool(launch.dependent),
        )
        self.launches.append(launched)
        try:
            self.kernel(launched, lambda n, size: ctypes.string_at(launch.parameters[n], size))
        except Exception as error:
            self.errors.append(error)
            return 1
        return 0
