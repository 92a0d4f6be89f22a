"""Has Inductor write its Triton kernels for CPU tensors, and launch them through Triton's API.

The kernels and the wrapper round them are Inductor's own. Only its launcher is replaced.
"""

import contextlib
import functools
from unittest import mock

from torch._inductor import config
from torch._inductor.runtime import triton_helpers, triton_heuristics

import opt_fuse


def _launch(tuner, chosen, *args, stream):
    args, grid = tuner._interpret_args_grid(args, chosen)
    with opt_fuse.evaluate_launches():
        tuner.fn[grid](*args, **chosen.kwargs, num_warps=chosen.num_warps)


def _precompile(tuner, *args, **kwargs):
    launcher = functools.partial(_launch, tuner, tuner.configs[0])
    launcher.config, launcher.cache_hash, launcher.store_cubin = tuner.configs[0], "", False
    tuner.launchers, tuner._cache_eligible = [launcher], False


@contextlib.contextmanager
def triton_from_inductor():
    with (
        config.patch(cpu_backend="triton", compile_threads=1, force_disable_caches=True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "cpu"),
        mock.patch.object(triton_helpers, "set_driver_to_cpu"),
        mock.patch.object(triton_heuristics.CachingAutotuner, "precompile", _precompile),
    ):
        yield
