"""One run of fuse-run."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from opt_fuse.dialects_ext.errors import OptFuseError
from opt_fuse.dialects_ext.reader import parse_module, read_text
from opt_fuse.dialects_ext.stablehlo import is_stablehlo
from opt_fuse.runtime.program import Outputs, Program, load
from opt_fuse.runtime.seeded import may_take_indices, seeded_arrays
from opt_fuse.runtime.trace import tracing
from opt_fuse.targets.gpus import gpu_named, present_gpu

if TYPE_CHECKING:
    from opt_fuse.runtime.devices import LaunchSite


def run(arguments: argparse.Namespace) -> int:
    if arguments.file == "-":
        original = Program(parse_module(read_text(sys.stdin.buffer, "<stdin>"), "<stdin>"))
    else:
        original = load(arguments.file)
    site = _site(arguments.executor)
    target = arguments.target or (site.gpu.name if site else original.target)
    if site is not None and gpu_named(target).arch is not site.gpu.arch:
        raise OptFuseError(
            f"the GPU here is {site.gpu.name}; add --executor=evaluator for {target}"
        )
    with tracing(arguments.trace):
        if arguments.tune or arguments.retune:
            _tune(original, site, arguments.retune)
        fused = original.optimize(arguments.fusion, target)
        if is_stablehlo(original.module):  # It has no launches of its own: use one for each op.
            original = original.optimize("never", target)
        for remark in fused.remarks:
            if remark.kind == "missed":
                print(remark, file=sys.stderr)
        if site is None and arguments.trace:
            fused.compile()
        outputs = _runner(fused, site, arguments.seed)
        where = f"on the {site.gpu.name}" if site else "on the CPU evaluator"
        print(f"launches: {original.launch_count} -> {fused.launch_count}, for {target}")
        if not (arguments.check or arguments.bench):
            for (kind, position), array in outputs(fused).items():
                print(f"{kind} {position}: {array.dtype}{list(array.shape)}, computed {where}")
            return 0
        mismatches = fused.mismatches(outputs(original), outputs(fused))
    for mismatch in mismatches:
        print(f"MISMATCH {where}: {mismatch}")
    if mismatches:
        return 1
    for guarantee in fused.guarantees:
        print(guarantee)
    print(f"ok: the fused program matches the original {where}, with seed {arguments.seed}")
    if arguments.bench:
        _bench(original, fused, site, arguments)
    return 0


def _site(executor: str) -> LaunchSite | None:
    """Where to launch, or None for the CPU. torch is imported only if there may be a GPU."""
    if executor in ("evaluator", "emulator"):
        return None
    if executor == "auto" and not (importlib.util.find_spec("torch") and present_gpu()):
        return None
    from opt_fuse.runtime.devices import launch_site, present_site

    return launch_site() if executor == "triton" else present_site()


def _runner(fused: Program, site: LaunchSite | None, seed: int) -> Callable[[Program], Outputs]:
    parameters, indices = fused.parameters, may_take_indices(fused)

    def evaluate(program: Program) -> Outputs:
        inputs = seeded_arrays(parameters, seed, indices)
        outputs: Outputs = {("result", i): each for i, each in enumerate(program.evaluate(inputs))}
        return outputs | {("argument", i): inputs[i] for i in parameters.written}

    if site is None:
        return evaluate
    from opt_fuse.runtime import check

    inputs = check.seeded_inputs(fused, site.device, seed, indices)
    device = site.device

    def launch(program: Program) -> Outputs:
        is_fused = program is fused
        run = (
            fused.launcher(device, True) if is_fused else check.reference_launcher(program, device)
        )
        return check.outputs_of(run, parameters, inputs)

    return launch


def _tune(original: Program, site: LaunchSite | None, force: bool) -> None:
    if site is None:
        raise OptFuseError("--tune times kernels on a GPU, and there is none to launch on")
    from opt_fuse.runtime.tuner import tune

    tune(original, force=force)


def _bench(
    original: Program, fused: Program, site: LaunchSite | None, arguments: argparse.Namespace
) -> None:
    from opt_fuse.runtime.benchmark_report import NO_GPU, Results

    results = Results(site.gpu.name if site else None)
    if site is None:
        print(NO_GPU)
    else:
        from opt_fuse.runtime import check
        from opt_fuse.runtime.timing import measure

        inputs = check.seeded_inputs(fused, site.device, arguments.seed, may_take_indices(fused))
        for name, program in (("original", original), ("fused", fused)):
            launch = program.launcher(site.device)
            results.add(name, None, measure(site, lambda: launch(*inputs)))  # noqa: B023
        print(results.table())
    results.save(arguments.json, arguments.plot)
