"""Builds and loads the stand-in driver libraries."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import triton

HERE = Path(__file__).parent
FILES = {"cuda": ("libcuda.so.1", "nvidia"), "hip": ("libamdhip64.so", "amd")}


class Launch(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_uint64),
        ("stream", ctypes.c_uint64),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("dependent", ctypes.c_uint),
    )


ON_LOAD = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)
ON_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64, ctypes.c_char_p)
ON_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Launch))


@functools.cache
def library_path(backend):
    """The library for "cuda" or "hip", built against Triton's copy of the vendor's headers."""
    name, vendor = FILES[backend]
    source = HERE / f"{backend}.c"
    text = source.read_bytes() + (HERE / "shared.h").read_bytes() + triton.__version__.encode()
    # Triton's cache of its own glue is keyed on this path, so it is the same from run to run.
    digest = hashlib.sha256(text).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"opt-fuse-stand-in-{os.getuid()}-{digest}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    if not (folder / name).exists():
        headers = Path(triton.__file__).parent / "backends" / vendor / "include"
        draft = folder / f"{os.getpid()}.tmp"
        flags = ["-O1", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{name}", "-ldl"]
        subprocess.run([os.environ.get("CC", "cc"), source, *flags, "-o", draft], check=True)
        draft.replace(folder / name)
    return folder / name


@functools.cache
def load_library(backend):
    """Load it, so that a later `dlopen` of the driver by name finds it."""
    return ctypes.CDLL(str(library_path(backend)))
