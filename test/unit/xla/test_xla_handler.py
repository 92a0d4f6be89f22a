"""XLA calls the C++ handler with attributes made here, and a stand-in driver sees the result."""

import ctypes
import itertools
import os
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import xla_gpu

X = np.arange(8, dtype=np.int32)
# An ELF header that ends where its last table does, and then bytes that a C string would lose.
BINARY = b"\x7fELF".ljust(40, b"\0") + struct.pack("<Q", 72).ljust(24, b"\0") + b"\0\xff\0body\0"
DRIVER_CALLS = {
    "cuda": ["cuCtxGetDevice", "cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernelEx"],
    "rocm": ["hipGetDevice", "hipModuleLoadData", "hipModuleGetFunction", "hipModuleLaunchKernel"],
}
_digests = itertools.count()


def add_from_second(launched, parameter):
    """`result[:7] = x[1:] + amount`, where the first pointer already skips one element."""
    source, result = (int.from_bytes(parameter(n, 8), "little") for n in (0, 2))
    amount = int.from_bytes(parameter(1, 4), "little", signed=True)
    assert parameter(3, 8) == bytes(8)
    values = np.frombuffer(ctypes.string_at(source, 28), np.int32) + np.int32(amount)
    ctypes.memmove(result, values.tobytes(), 28)


def launcher(target="opt_fuse_launch", **changes):
    """A function that launches a kernel which no earlier test has loaded."""
    attributes = {
        **{"version": 1, "name": "add", "target": "sm_90", "binary": BINARY},
        **{"digest": str(next(_digests)), "grid": [3, 2, 1], "threads": 128},
        **{"shared_bytes": 1024, "cluster": 1, "cooperative": 0},
        **{"buffers": [0, -1, 1, -1], "values": [4, -5, 0, 0]},
    } | changes
    typed = {
        name: value if isinstance(value, str | bytes) else np.asarray(value, np.int64)[()]
        for name, value in attributes.items()
        if value is not None
    }
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((7,), np.int32))
    jitted = jax.jit(lambda x: call(x, **typed))
    return lambda x=X: np.asarray(jitted(x))


def refused(function, message):
    with pytest.raises(Exception, match=message):
        function()


def test_a_launch_reaches_the_driver_as_described(gpu):
    gpu.kernel = add_from_second
    np.testing.assert_array_equal(launcher()(), X[1:] - 5)
    assert gpu.launches == [
        xla_gpu.Launched(BINARY, "add", 0x5000, 0, (3, 2, 1), 128, 1024, 1, False)
    ]


def test_a_kernel_loads_once_on_each_device_and_runs_on_its_stream(gpu):
    first, second = launcher(digest="shared"), launcher(digest="shared")
    for function, device in itertools.product((first, second, first), jax.devices()[:3]):
        function(jax.device_put(X, device))
    assert gpu.counter("loads").value == 3
    assert [(each.device, each.stream) for each in gpu.launches] == 3 * [
        (device, 0x5000 + device) for device in range(3)
    ]


def test_threads_share_each_loaded_kernel(gpu):
    gpu.kernel = add_from_second
    functions = [launcher(values=[4, amount, 0, 0]) for amount in range(3)]

    def work(thread):
        x = jax.device_put(X * thread, jax.devices()[thread % 2])
        for amount, function in 10 * list(enumerate(functions)):
            np.testing.assert_array_equal(function(x), X[1:] * thread + amount)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert (gpu.counter("loads").value, len(gpu.launches)) == (3 * 2, 8 * 30)


def test_much_shared_memory_and_a_cooperative_grid(gpu):
    launcher(shared_bytes=65536, cooperative=1)()
    assert (gpu.launches[0].shared_bytes, gpu.launches[0].cooperative) == (65536, True)


def test_a_dependent_launch_needs_the_second_format(gpu):
    for version, dependent in ((1, 1), (2, 0), (2, 1)):
        launcher(version=version, dependent=dependent, cooperative=1)()
    assert [each.dependent for each in gpu.launches] == [False, False, gpu.platform == "cuda"]


def test_clusters_multiply_the_grid_where_they_exist(gpu):
    if gpu.platform == "rocm":
        refused(launcher(cluster=2), "ROCm has no clusters")
    else:
        launcher(cluster=2, cooperative=1)()
        assert (gpu.launches[0].grid, gpu.launches[0].cluster) == ((6, 2, 1), 2)


def test_an_empty_grid_launches_nothing(gpu):
    launcher(grid=[4, 0, 1])()
    assert gpu.launches == []


def test_both_stages_declare_themselves_fit_for_command_buffers(gpu):
    for stage in ("initialize", "execute"):
        assert gpu.library.stand_in_traits(gpu.handler[f"opt_fuse_{stage}_{gpu.platform}"]) == 1


def test_each_driver_failure_is_an_error_and_the_next_call_works(gpu):
    gpu.kernel = add_from_second
    for call in DRIVER_CALLS[gpu.platform]:
        function = launcher()
        gpu.fail(call)
        refused(function, f"kernel add, compiled for sm_90: {call} failed with error 719: told to")
        gpu.fail("")
        np.testing.assert_array_equal(function(), X[1:] - 5)
    assert gpu.counter("unloads").value == 1, "the module whose function was not found"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "has format 3 and this library reads formats 1 to 2"),
        ({"version": 2}, "'dependent' is missing"),
        ({"binary": None}, "'binary' is missing"),
        ({"binary": b""}, "binary is empty"),
        ({"binary": b"not ELF"}, "ModuleLoadData failed"),
        ({"threads": "many"}, "'threads' is missing or has the wrong type"),
        ({"grid": [1, 1]}, "three axes"),
        ({"grid": [-1, 1, 1]}, "grid is out of range"),
        ({"buffers": [0, -1, 2, -1]}, "names buffer 2"),
        ({"values": [0]}, "differ in length"),
    ],
)
def test_a_malformed_call_is_an_error(gpu, changes, message):
    refused(launcher(**changes), message)
    assert gpu.launches == []


def test_without_a_stream_the_handler_fails_cleanly(gpu):
    name = f"direct_{gpu.platform}"
    handler = gpu.handler[f"opt_fuse_execute_{gpu.platform}"]
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler))
    refused(launcher(name), "stream")


def test_a_missing_or_wrong_driver_is_an_error_until_it_appears(gpu, tmp_path, monkeypatch):
    """The handler keeps a driver once it has one, so this uses a copy that has none yet."""
    monkeypatch.setattr(gpu, "handler", ctypes.CDLL(shutil.copy(gpu.handler._name, tmp_path)))
    gpu.reset(gpu.platform)
    variable = xla_gpu.DRIVER_VARIABLES[gpu.platform]
    working, function = os.environ[variable], launcher()
    monkeypatch.setenv(variable, str(tmp_path / "absent.so"))
    refused(function, f"cannot load the GPU driver .*absent.so.*set {variable}")
    monkeypatch.setenv(variable, "libm.so.6")
    refused(function, "the GPU driver has no function")
    monkeypatch.setenv(variable, working)
    function()
    assert len(gpu.launches) == 1


@pytest.mark.slow
def test_all_of_these_under_address_sanitizer(tmp_path, request):
    compiler = os.environ.get("CXX", "c++")
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not os.path.isabs(runtimes[0]):
        pytest.skip(f"{compiler} has no libasan.so")
    flags = "-fsanitize=address -g1"
    assert b"__asan_report_load" in xla_gpu.build_handler(tmp_path, flags).read_bytes()
    xla_gpu.build_stand_in(tmp_path, flags)
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        # Python and XLA keep memory until exit.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2",
        "OPT_FUSE_TEST_BUILT_HANDLER": str(tmp_path),
    }
    command = [sys.executable, "-m", "pytest", "-qs", __file__, "-k", f"not {request.node.name}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert " passed" in done.stdout and "skipped" not in done.stdout
