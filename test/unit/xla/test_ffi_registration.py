"""Registration checks the library first, and does its work once."""

import ctypes
import subprocess

import jax
import pytest

import opt_fuse.jax
import xla_gpu
from opt_fuse.runtime.jax import registration


@pytest.fixture
def registered(monkeypatch):
    calls = []
    monkeypatch.setattr(registration, "_registered", set())
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *arguments: calls.append(arguments))
    return calls


def test_each_platform_is_registered_once(gpu, registered, monkeypatch):
    monkeypatch.setenv("OPT_FUSE_FFI_LIBRARY", str(gpu.folder / xla_gpu.HANDLER))
    for _ in range(2):
        opt_fuse.jax.register(gpu.platform)
    ((name, stages, platform),) = registered
    assert (name, platform) == ("opt_fuse_launch", gpu.platform.upper())
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for stage in ("initialize", "execute"):
        handler = gpu.handler[f"opt_fuse_{stage}_{gpu.platform}"]
        assert address(stages[stage], None) == ctypes.cast(handler, ctypes.c_void_p).value


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "is missing; reinstall opt-fuse where there is a C.. compiler"),
        ("int other;", "is not opt-fuse's XLA handler"),
        ("int opt_fuse_versions[] = {1, 0, 1};", r"built for XLA FFI 1\.0, and this jaxlib has 0"),
        ("int opt_fuse_versions[] = {0, 99, 1};", r"built for XLA FFI 0\.99"),
        ("int opt_fuse_versions[] = {0, 3, 7};", "another version of opt-fuse"),
    ],
)
def test_an_unusable_library_fails_at_once(source, message, registered, tmp_path, monkeypatch):
    library = tmp_path / "handler.so"
    if source:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("OPT_FUSE_FFI_LIBRARY", str(library))
    with pytest.raises(opt_fuse.jax.HandlerUnavailable, match=message):
        opt_fuse.jax.register("cuda")
    assert registered == []
