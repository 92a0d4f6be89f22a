"""Measures the present GPU's launch cost and bandwidth, for the cost model to use."""

from __future__ import annotations

import functools
import statistics

import torch
import triton
import triton.language as tl

from opt_fuse.frontends.capture import on_device
from opt_fuse.runtime.devices import LaunchSite, NoGpu, present_site
from opt_fuse.runtime.tuning.timing import time_in_graph
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.gpus import Calibration
from opt_fuse.targets.store import Store

_BLOCK = 4096
_LAUNCHES = 200
_READS = 4
_MOST_OF_PEAK = 1.1
"""A card may be clocked a little above its row in the table."""


@triton.jit  # type: ignore[untyped-decorator]
def store_one(out: tl.tensor) -> None:
    tl.store(out, 1)


@triton.jit  # type: ignore[untyped-decorator]
def read_all(words: tl.tensor, out: tl.tensor, block: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    tl.store(out + program, tl.max(tl.load(words + program * block + tl.arange(0, block)), 0))


def calibrate(mebibytes: int = 1024) -> Calibration:
    """Time an empty launch and a long read on the present GPU, and store what they give.

    The cost model then takes those in place of its own figures for that GPU. The read is of a
    buffer of `mebibytes`, which must be several times the GPU's caches.
    """
    if not isinstance(mebibytes, int) or mebibytes < 1:
        raise ValueError(f"mebibytes must be a positive integer, not {mebibytes!r}")
    site = present_site()
    if site is None or not site.has_clock:
        raise NoGpu("calibration times kernels on a GPU, and there is none")
    gpu, moved = site.gpu, mebibytes << 20
    launch, read = _launch_and_read(site, moved)
    at_peak = moved / (gpu.terabytes_per_second * 1e6)
    if launch <= 0 or (read - launch) * _MOST_OF_PEAK < at_peak:
        raise OptFuseError(
            f"a launch took {launch:.1f} us and reading {mebibytes} MiB {read:.1f} us, which the "
            f"{gpu.terabytes_per_second:g} TB/s of {gpu.name} cannot do, so nothing is stored. "
            "Read more than the caches hold, or describe this card in OPT_FUSE_GPUS"
        )
    calibration = Calibration(launch, moved / (read - launch) / 1e6)
    Store(gpu).put_calibration(calibration)
    return calibration


def _launch_and_read(site: LaunchSite, moved: int) -> tuple[float, float]:
    """The microseconds of each, from a graph, so that the host's speed does not count."""
    with on_device(site.device):
        # Constant data would draw less power than weights do, and might be compressed.
        generator = torch.Generator(site.device).manual_seed(0)
        words = torch.empty(moved // 4, dtype=torch.int32, device=site.device)
        words.random_(generator=generator)
        out = words.new_empty(len(words) // _BLOCK)
        launch = functools.partial(store_one[(1,)], out)
        read = functools.partial(read_all[(len(out),)], words, out, _BLOCK)
        launch()
        read()
    return (
        statistics.median(time_in_graph(site, [launch] * _LAUNCHES)),
        statistics.median(time_in_graph(site, [read] * _READS)),
    )
