"""Tells XLA about the handlers of the two custom calls."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sysconfig
import threading
from pathlib import Path

import jax

from opt_fuse.runtime.jax.cpu_handler import start_handler
from opt_fuse.runtime.jax.custom_call import CALL_FORMAT, EVALUATE_CALL, LAUNCH_CALL
from opt_fuse.support.errors import OptFuseError

LIBRARY_VARIABLE = "OPT_FUSE_FFI_LIBRARY"
_LIBRARY_NAME = "libopt_fuse_xla.so"
_XLA_PLATFORMS = {"cuda": "CUDA", "rocm": "ROCM"}
_REBUILD = "reinstall opt-fuse where there is a C++ compiler"

_lock = threading.Lock()
_registered: set[str] = set()


class HandlerUnavailable(OptFuseError):
    """The library that launches kernels for XLA is missing, or does not suit this jaxlib."""


def library_path() -> Path:
    if given := os.environ.get(LIBRARY_VARIABLE):
        return Path(given)
    # An editable install keeps what CMake built in site-packages, apart from the sources.
    packages = Path(__file__).parents[2], Path(sysconfig.get_path("platlib"), "opt_fuse")
    paths = [package / "runtime" / "ffi" / _LIBRARY_NAME for package in packages]
    return next((path for path in paths if path.is_file()), paths[0])


def open_library(path: Path) -> ctypes.CDLL:
    """Load the handlers, having checked that XLA and this package can both talk to them."""
    if not path.is_file():
        raise HandlerUnavailable(
            f"the XLA handler {path} is missing; {_REBUILD}, or set {LIBRARY_VARIABLE} to its path"
        )
    try:
        library = ctypes.CDLL(str(path.resolve()))
        major, minor, call_format = (ctypes.c_int * 3).in_dll(library, "opt_fuse_versions")
    except (OSError, ValueError) as error:
        raise HandlerUnavailable(f"{path} is not opt-fuse's XLA handler: {error}") from None
    have = ffi_version()
    if major != have[0] or minor > have[1]:
        raise HandlerUnavailable(
            f"{path} was built for XLA FFI {major}.{minor}, and this jaxlib has "
            f"{have[0]}.{have[1]}; {_REBUILD}"
        )
    if call_format != CALL_FORMAT:
        raise HandlerUnavailable(f"{path} belongs to another version of opt-fuse; {_REBUILD}")
    return library


@functools.cache
def ffi_version() -> tuple[int, int]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    major, minor = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    return int(major), int(minor)


def register(platform: str) -> None:
    """Register the handler for "cpu", "cuda" or "rocm". Calling it again does nothing."""
    if platform not in ("cpu", *_XLA_PLATFORMS):
        raise ValueError(f"platform must be cpu, {' or '.join(_XLA_PLATFORMS)}, not {platform!r}")
    with _lock:
        if platform in _registered:
            return
        if platform == "cpu":
            jax.ffi.register_ffi_target(EVALUATE_CALL, jax.ffi.pycapsule(start_handler()))
        else:
            library = open_library(library_path())
            stages = {
                stage: jax.ffi.pycapsule(library[f"opt_fuse_{stage}_{platform}"])
                for stage in ("initialize", "execute")
            }
            jax.ffi.register_ffi_target(LAUNCH_CALL, stages, _XLA_PLATFORMS[platform])
        _registered.add(platform)


def is_present(platform: str) -> bool:
    """Whether this process can run on a platform, rather than only lower for it."""
    try:
        return bool(jax.local_devices(backend=platform))
    except RuntimeError:
        return False
