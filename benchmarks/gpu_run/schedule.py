"""Shares the time and the cores among the stages."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_run.report import Report
from gpu_run.summary import summary
from gpu_run.supervisor import Job, Supervisor
from opt_fuse.runtime.tuning.benchmark_report import NO_GPU

CHECKS = {"tests": 5 / 16, "emulator": 3 / 16}
"""Stages that time nothing, and so run side by side. Each has this share of the processes."""
TIMINGS = {"w8a8": 0.23, "hardware": 0.07, "schedules": 0.2, "predictions": 0.17, "layers": 0.33}
"""Stages that have the card to themselves, in this order. Each has this share of their time."""
COMPILED_AHEAD = {"w8a8": 2 / 16, "schedules": 2 / 16, "predictions": 2 / 16, "layers": 2 / 16}
STAGES = (*CHECKS, *TIMINGS)

_CHECKS_END = 0.45
_LONGEST_ITEM = 0.25
_CLOSING = 0.02
"""These three are shares of the budget."""


def run(arguments: argparse.Namespace, sources: Sequence[str]) -> int:
    """Run the stages, print the summary, and give the exit status."""
    start, budget = time.monotonic(), arguments.seconds
    end = start + budget * (1 - _CLOSING)
    report = Report(arguments.out, arguments.rehearse, budget, arguments.stages)
    with tempfile.TemporaryDirectory(prefix="on-gpu-", ignore_cleanup_errors=True) as scratch:
        environment = _environment(sources, arguments.rehearse)
        supervisor = Supervisor(report, Path(scratch), environment, arguments.jobs)
        with contextlib.suppress(KeyboardInterrupt):
            # This also reads torch from a cold disk, once for all the workers.
            supervisor.run([Job("machine", budget * _CHECKS_END)], end)
            if not report.has_no_gpu:
                _run_stages(supervisor, arguments, start + budget * _CHECKS_END, end)
            report.is_interrupted = False
        report.close()
    text = NO_GPU if report.has_no_gpu else summary(report.document())
    (arguments.out / "summary.txt").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}\nThe details are in {report.path}.")
    return report.exit_status()


def _run_stages(
    supervisor: Supervisor, arguments: argparse.Namespace, checks_end: float, end: float
) -> None:
    def jobs(stage: str, count: int = 1, **options: bool) -> list[Job]:
        limit = arguments.seconds * _LONGEST_ITEM
        return [Job(stage, limit, arguments.only, (i, count), **options) for i in range(count)]

    def chosen(shares: dict[str, float]) -> dict[str, float]:
        return {stage: share for stage, share in shares.items() if stage in arguments.stages}

    checks, ahead, timings = [], [], chosen(TIMINGS)
    for stage, share in chosen(CHECKS).items():
        checks += jobs(stage, max(1, int(share * arguments.jobs)))
    for stage, share in chosen(COMPILED_AHEAD).items():
        ahead += jobs(stage, int(share * arguments.jobs), is_reported=False)
    supervisor.run(checks + ahead, checks_end if timings else end)

    timed = []
    for stage in list(timings):
        share = timings[stage] / sum(timings.values())
        del timings[stage]
        timed += jobs(stage)
        supervisor.run(timed[-1:], time.monotonic() + share * (end - time.monotonic()))

    # What was cut short shares the time that others did not need.
    for group in (checks, *([job] for job in timed)):
        supervisor.run(group, end)


def _environment(sources: Sequence[str], rehearsed: str | None) -> dict[str, str]:
    triton_cache = Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton", "cache")
    defaults = {
        # Left unset, Inductor would hide its binaries in a cache that is each worker's own.
        "TRITON_CACHE_DIR": str(triton_cache),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    fixed = {
        "PYTHONPATH": os.pathsep.join([*sources, *filter(None, [os.getenv("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "OPT_FUSE_REHEARSE": rehearsed or "",
        # The JAX tests take the CPU for their oracle, so it may not be left out.
        "JAX_PLATFORMS": "cpu" if rehearsed else "",
        # Dozens of workers import torch, which takes several times as long with no bytecode.
        "PYTHONDONTWRITEBYTECODE": "",
    }
    if rehearsed:
        fixed["CUDA_VISIBLE_DEVICES"] = ""
    return defaults | dict(os.environ) | fixed
