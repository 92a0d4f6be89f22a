"""Optimizes and compiles a program for each target, and gathers the figures of a report."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from opt_fuse.dialects_ext.bindings import ir, source_line, walk
from opt_fuse.dialects_ext.host import HostFunction, kernels_of, symbol_name
from opt_fuse.dialects_ext.numerics.formats import shape_of
from opt_fuse.dialects_ext.stablehlo import is_stablehlo
from opt_fuse.dialects_ext.traits import Effect, traits_of
from opt_fuse.passes.pipeline import launchable_kernels
from opt_fuse.passes.planning.launch_cost import LaunchCost, launch_costs
from opt_fuse.passes.remarks import Remark
from opt_fuse.runtime.program import Program
from opt_fuse.support.errors import OptFuseError, SourceLine
from opt_fuse.targets.compile import compile_kernel
from opt_fuse.targets.cost.footprint import occupancy
from opt_fuse.targets.gpus import Gpu, gpu_named
from opt_fuse.targets.store import Store
from opt_fuse.targets.tiles import Tile
from opt_fuse.tools.fuse_report.columns import number
from opt_fuse.tools.fuse_report.dispatches import Profile
from opt_fuse.tools.fuse_report.launch_graph import launch_graph
from opt_fuse.tools.fuse_report.measurements import Measurement, Wanted, measure, profiles_by_target
from opt_fuse.tools.fuse_report.model import (
    UNIT_SECONDS,
    VERSION,
    Code,
    HostFunctionTime,
    Kernel,
    Note,
    Report,
    Stage,
    Target,
    Time,
)

_IN_REMARK = re.compile(r"\b(\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?) us\b")
"""Passes give their predictions in microseconds."""


def build_report(
    program: Program,
    file: str,
    targets: Sequence[str] = (),
    fusion: str = "auto",
    unit: str = "us",
    profiles: Sequence[Profile] = (),
    batch_invariant: bool = False,
) -> Report:
    gpus = list(dict.fromkeys(map(gpu_named, targets or [program.target])))
    shares, warnings = profiles_by_target(profiles, gpus)
    builders = [_TargetBuilder(gpu, unit, shares[gpu]) for gpu in gpus]
    built = [builder.build(program, fusion, batch_invariant) for builder in builders]
    for builder in builders:
        warnings += builder.warnings
    calls = _host_calls(profiles, unit)
    return Report(VERSION, file, fusion, unit, built, calls, list(dict.fromkeys(warnings)))


class _TargetBuilder:
    def __init__(self, gpu: Gpu, unit: str, profiles: Sequence[Profile]) -> None:
        self.gpu = gpu
        self.unit = unit
        self.profiles = profiles
        self.code: dict[Code, int] = {}
        self.warnings: list[str] = []
        self.names: set[str] = set()
        """Of the dispatches that some launch took."""

    def build(self, program: Program, fusion: str, batch_invariant: bool) -> Target:
        gpu, host = self.gpu, HostFunction.find(program.module)
        fused = program.optimize(fusion, gpu.name, batch_invariant=batch_invariant)
        # A kernel that does not compile is reported in its row.
        with contextlib.suppress(OptFuseError):
            fused = fused.fitted()
        # StableHLO and raised groups have no launches until the pipeline gives them some.
        if is_stablehlo(program.module) or (host and len(host.launches) < program.launch_count):
            program = program.optimize("never", gpu.name)
        before, after = self.stage(program), self.stage(fused)
        self.warnings += [
            f"{profile.file} holds no run of any of this program's kernels"
            for profile in self.profiles
            if (profile.dispatches or not profile.host_calls)
            and self.names.isdisjoint(each.name for each in profile.dispatches)
        ]
        missed = _notes([remark for remark in fused.remarks if remark.kind == "missed"], self.unit)
        others = _notes([remark for remark in fused.remarks if remark.kind != "missed"], self.unit)
        bandwidth = gpu.terabytes_per_second * 1e12
        return Target(
            gpu.name, gpu.arch.name, bandwidth, before, after, missed, others, [*self.code]
        )

    def stage(self, program: Program) -> Stage:
        host = HostFunction.find(program.module)
        if host is None:
            alone = [self.compiled(each, each, {}) for each in launchable_kernels(program.module)]
            return Stage(0, 0, 0, None, None, alone, [])

        launches = host.launches
        costs = launch_costs(program.module, Store(self.gpu).calibrated_gpu())
        wanted = [
            Wanted(launch.kernel_name, math.prod(launch.grid), (cost.bytes, cost.operations))
            for launch, cost in zip(launches, costs, strict=True)
        ]
        measurements, notes = measure(wanted, self.profiles)
        self.warnings += notes
        functions = kernels_of(program.module)
        rows: dict[Hashable, tuple[int, Kernel]] = {}
        order: list[int] = []
        for launch, cost, identity in zip(launches, costs, wanted, strict=True):
            key = (identity, launch.grid, repr(launch.options), _place(launch.op))
            if key not in rows:
                kernel = self.compiled(functions[launch.kernel_name], launch.op, launch.options)
                kernel.grid = launch.grid
                self.add_cost(kernel, cost)
                if measurement := measurements.get(identity):
                    self.add_measurement(kernel, measurement)
                rows[key] = len(rows), kernel
            order.append(rows[key][0])
            rows[key][1].launches += 1

        kernels = [kernel for _, kernel in rows.values()]
        each = [kernels[row] for row in order]
        return Stage(
            len(launches),
            sum(kernel.bytes or 0 for kernel in each),
            sum(kernel.operations or 0 for kernel in each),
            _total([None if kernel.problem else kernel.predicted_time for kernel in each]),
            _total([kernel.measured_time for kernel in each]),
            kernels,
            launch_graph(program.host_plan, order),
        )

    def compiled(self, function: ir.Operation, at: ir.Operation, options: dict[str, Any]) -> Kernel:
        kernel, assembly = Kernel(symbol_name(function), _place(at), code=0), ""
        try:
            binary = compile_kernel(function, self.gpu, options)
        except OptFuseError as error:
            kernel.problem = error.message
        else:
            kernel.registers, kernel.spill_bytes = binary.registers, binary.spill_bytes
            kernel.shared_bytes, kernel.problem = binary.shared_bytes, binary.excess
            warps = binary.kernel.metadata.num_warps
            kernel.tile = _largest_block(function, warps)
            share = occupancy(self.gpu, binary.registers, binary.shared_bytes, warps)
            kernel.occupancy = 0.0 if binary.excess else share
            assembly = binary.asm[self.gpu.arch.assembly].partition("\t.section\t.debug_")[0]
        code = Code(kernel.name, function.get_asm(use_local_scope=True), assembly)
        kernel.code = self.code.setdefault(code, len(self.code))
        return kernel

    def add_cost(self, kernel: Kernel, cost: LaunchCost) -> None:
        kernel.tile = _tile(cost.tile) if cost.tile else kernel.tile
        kernel.bytes, kernel.operations = round(cost.bytes), round(cost.operations)
        kernel.intensity = cost.operations / cost.bytes if cost.bytes else None
        kernel.peak_operations_per_second, kernel.bound = cost.peak, cost.bound
        value = cost.seconds / UNIT_SECONDS[self.unit]
        kernel.predicted_time = Time(value, self.unit, "predicted", self.gpu.name)

    def add_measurement(self, kernel: Kernel, measurement: Measurement) -> None:
        self.names |= measurement.names
        if clock := measurement.clock:
            kernel.measured_time = _measured(measurement.samples[clock], clock, self.unit)
        if measurement.host_samples:
            kernel.measured_host_time = _measured(measurement.host_samples, "host", self.unit)
        kernel.counters, kernel.measured_bytes = measurement.counters, measurement.bytes


def _tile(tile: Tile) -> str:
    split = f" /{tile.split_k}" if tile.split_k > 1 else ""
    blocks = f"{tile.block_m}x{tile.block_n}x{tile.block_k}"
    extra = "".join(f" {name}={value:d}" for name, value in tile.extra)
    return f"{blocks}{split} {tile.num_warps}w {tile.num_stages}s{extra}"


def _largest_block(function: ir.Operation, warps: int) -> str:
    """What stands for the tile of a kernel that has no dot."""
    accesses = (op for op in walk(function) if traits_of(op).effect in (Effect.READ, Effect.WRITE))
    shape = max((shape_of(op.operands[0].type) for op in accesses), key=math.prod, default=())
    return f"{'x'.join(map(str, shape)) or 1} {warps}w"


def _place(op: ir.Operation) -> str | None:
    return _line(source_line(op.location))


def _line(where: SourceLine | None) -> str | None:
    return f"{where.file}:{where.line}" if where else None


def _measured(seconds: Sequence[float], clock: str, unit: str) -> Time:
    return Time(median(seconds) / UNIT_SECONDS[unit], unit, "measured", clock, len(seconds))


def _total(times: Sequence[Time | None]) -> Time | None:
    """A sum that left some launch out, or mixed clocks, would mislead."""
    known = [time for time in times if time]
    if len(known) < len(times) or len({time.on for time in known}) != 1:
        return None
    return replace(known[0], value=sum(time.value for time in known), samples=None)


def _notes(remarks: Sequence[Remark], unit: str) -> list[Note]:
    def converted(match: re.Match[str]) -> str:
        return f"{number(float(match[1].replace(',', '')) * 1e-6 / UNIT_SECONDS[unit])} {unit}"

    counts = Counter(
        (
            _line(each.where),
            each.pass_name,
            each.name,
            _IN_REMARK.sub(converted, each.message),
            each.remedy,
        )
        for each in remarks
    )
    return [Note(*fields, count) for fields, count in counts.items()]


def _host_calls(profiles: Sequence[Profile], unit: str) -> list[HostFunctionTime]:
    seconds: dict[str, list[float]] = defaultdict(list)
    for call in (call for profile in profiles for call in profile.host_calls):
        seconds[call.function].append(call.seconds)
    return [
        HostFunctionTime(name, len(each), _measured([sum(each)], "host", unit))
        for name, each in sorted(seconds.items(), key=lambda item: -sum(item[1]))
    ]
