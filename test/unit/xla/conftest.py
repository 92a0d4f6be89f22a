import os
import shutil

import pytest

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session")
def _xla_gpu(tmp_path_factory):
    import xla_gpu

    if not shutil.which("cmake"):
        pytest.skip("building the XLA handler needs CMake")
    folder = os.environ.get("OPT_FUSE_TEST_BUILT_HANDLER")
    if folder is None:
        folder = tmp_path_factory.mktemp("handler")
        xla_gpu.build_handler(folder)
        xla_gpu.build_stand_in(folder)
    return xla_gpu.XlaGpu(folder)


@pytest.fixture(params=["cuda", "rocm"])
def gpu(request, _xla_gpu, monkeypatch):
    """The real handler for each platform, over a stand-in driver."""
    import xla_gpu

    for variable in xla_gpu.DRIVER_VARIABLES.values():
        monkeypatch.setenv(variable, str(_xla_gpu.folder / xla_gpu.STAND_IN))
    _xla_gpu.reset(request.param)
    yield _xla_gpu
    if _xla_gpu.errors:
        raise _xla_gpu.errors[0]
