from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import erase, ir, source_line
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.expr.group import Buffer, Computation
from opt_fuse.dialects_ext.expr.group_builder import create_group
from opt_fuse.dialects_ext.host import HostFunction, Launch, kernels_of
from opt_fuse.dialects_ext.launch_options import value_options
from opt_fuse.dialects_ext.numerics import bounds
from opt_fuse.dialects_ext.stored_plans import STALE_PLAN
from opt_fuse.dialects_ext.timing_ops import DEPENDENT
from opt_fuse.passes.analysis.launch_order import followed_by_launches
from opt_fuse.passes.emit_kernels import GroupEmitter, drop_unused
from opt_fuse.passes.failures import contained
from opt_fuse.passes.framework import HostPass, Policy
from opt_fuse.passes.legalization.base import Legalization
from opt_fuse.passes.planning.counters import Counters, with_counters, zero_counters
from opt_fuse.passes.planning.plain import is_plain
from opt_fuse.passes.planning.workload import describe_bucket
from opt_fuse.passes.raise_kernels import LaunchReader
from opt_fuse.passes.registry import InvalidPipeline, parse_pipeline
from opt_fuse.passes.remarks import Reason, Refusal, Report
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.compile import CompiledLaunch, CompileError, compile_kernel
from opt_fuse.targets.cost.problems import Problem
from opt_fuse.targets.cost.ranking import predict, ranked_space
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.miscompiles import mixes_rows
from opt_fuse.targets.strategies.launches import as_plain, starting_like
from opt_fuse.targets.tiles import Tile

MOST_TRIES = 8
SMALLER = 0.85
"""The next tile is the best that is estimated to need at most this much of what ran out."""

NO_TILE_FITS = Reason(
    "no-tile-fits",
    "Every tile that was tried spills registers, or needs more than the GPU has.",
    'Use `fusion="auto"` or `"never"`, so that each kernel holds less',
)


class _Uncompiled(CompiledLaunch):
    """Stands for a kernel whose schedule Triton cannot compile."""

    excess, spill_bytes = "has a schedule that Triton cannot compile", 0


class _Miscompiled(_Uncompiled):
    excess = "has a reduction that Triton compiles wrongly"


def _compiled(kernel: ir.Operation, launch: Launch, gpu: Gpu) -> CompiledLaunch:
    try:
        compiled = compile_kernel(kernel, gpu, launch.options)
    except CompileError:
        if is_plain(_tile_of(launch, gpu)):
            raise
        return _Uncompiled(None, gpu)
    return _Miscompiled(compiled.kernel, gpu) if mixes_rows(compiled.asm["ttgir"]) else compiled


def complaint(compiled: CompiledLaunch) -> str | None:
    """Why a compiled kernel should give way, if it should."""
    spills = compiled.spill_bytes and f"spills {compiled.spill_bytes} bytes a thread"
    return compiled.excess or spills or None


def misfits(host: HostFunction, gpu: Gpu) -> list[tuple[Launch, CompiledLaunch]]:
    """Compile the emitted launches, and list those that spill or cannot be launched."""
    kernels, found = kernels_of(host.module), []
    for launch in host.launches:
        if "fuse.tile" in launch.op.attributes:
            compiled = _compiled(kernels[launch.kernel_name], launch, gpu)
            found += [(launch, compiled)] if complaint(compiled) else []
    return found


@dataclass(frozen=True)
class FitTiles(HostPass):
    """Compile each emitted kernel, and replace a tile that spills or exceeds the GPU by the next.

    A schedule that Triton cannot compile gives way to the plain one.

    This is the only pass that compiles, so it is not in the default pipeline. A program runs it on
    a copy of itself when it is compiled or launched.
    """

    name = "fit-tiles"

    def run(self, host: HostFunction, report: Report) -> None:
        gpu = report.context.gpu
        read, emitter = LaunchReader(host, report), GroupEmitter(host)
        tried: set[str] = set()
        for launch, compiled in misfits(host, gpu):
            fault = f"@{launch.kernel_name} {complaint(compiled)}"
            tries = [(launch, compiled)]
            try:
                with contained(OptFuseError):
                    tries += _tries(host, launch, compiled, read, emitter)
            except Refusal as refusal:
                report.missed(launch.op, refusal, f"{fault}, and cannot be tiled again")
            kept, best = min(tries, key=lambda each: (bool(each[1].excess), each[1].spill_bytes))
            tile = Tile.from_dict(get_attribute(kept.op, "fuse.tile"))
            if isinstance(best, _Miscompiled):
                raise CompileError(
                    f"{fault}, and no other tile helps", source_line(kept.op.location)
                )
            if left := complaint(best):
                report.missed(
                    kept.op, NO_TILE_FITS(f"the best of {len(tries)} tiles, {tile}, {left}"), fault
                )
            else:
                report.passed(kept.op, "gave-way", f"{fault}, so it gives way to the tile {tile}")
            tried.update(each.kernel_name for each, _ in tries)
            for each, _ in tries:
                if each is not kept:
                    erase(each.op)
        if tried:
            zero_counters(host)
            drop_unused(host, tried)


def _tries(
    host: HostFunction,
    launch: Launch,
    compiled: CompiledLaunch,
    read: LaunchReader,
    emitter: GroupEmitter,
) -> Iterator[tuple[Launch, CompiledLaunch]]:
    """Emit the launch again beside itself, with smaller and smaller tiles, until one fits."""
    storages, writes, legalized = read(launch)
    legalizations = tuple(map(_legalization, legalized))
    computation, counters = (
        Computation(tuple(map(Buffer.of, storages)), writes),
        Counters.of(launch),
    )
    problem = with_counters(describe_bucket(computation, compiled.gpu), counters.own is not None)
    tile: Tile | None = _tile_of(launch, compiled.gpu)
    fusion = Policy(get_attribute(launch.op, "fuse.fusion", Policy.AUTO))
    options = value_options(launch.options)
    moved = bounds.from_attribute(get_attribute(launch.op, bounds.ATTRIBUTE, []))
    views = {position: host.view(launch.operands[position]) for position in moved}
    earlier = {view.storage: moved[position] for position, view in views.items() if view}
    is_followed = launch.op in followed_by_launches(host)
    for _ in range(MOST_TRIES):
        if not (tile and complaint(compiled) and (tile := _next(tile, compiled, problem))):
            return
        with ir.InsertionPoint(launch.op), launch.op.location:
            group = create_group(storages, writes, [launch.kernel_name], None, options)
        try:
            again = emitter(group, tile, fusion, is_followed, legalizations, earlier, counters)
        except Exception:
            erase(group.op)
            raise
        kernel = kernels_of(host.module)[again.kernel_name]
        yield again, (compiled := _compiled(kernel, again, compiled.gpu))


def _tile_of(launch: Launch, gpu: Gpu) -> Tile:
    """A launch from another GPU or release stays plain: its neighbours were never checked."""
    tile = Tile.from_dict(get_attribute(launch.op, "fuse.tile"))
    would_change = gpu.arch.dependent_launch and tile.dependent_launch
    return as_plain(tile) if would_change and DEPENDENT not in launch.options else tile


def _legalization(text: str) -> Legalization:
    """A plan comes with the program, so it may name no other kind of pass."""
    with suppress(InvalidPipeline):
        if len(passes := parse_pipeline(text)) == 1 and isinstance(passes[0], Legalization):
            return passes[0]
    raise STALE_PLAN(f"its plan names {text!r}, which is no legalize pass")


def _next(failed: Tile, compiled: CompiledLaunch, problem: Problem) -> Tile | None:
    gpu = compiled.gpu
    space = ranked_space(problem, gpu)
    if isinstance(compiled, _Uncompiled):
        return next((tile for tile in space if tile.split_k == 1 and is_plain(tile)), None)
    theirs, its = (predict(problem, tiles, gpu).footprint for tiles in (space, space.of([failed])))
    if compiled.shared_bytes > gpu.arch.shared_bytes and its.shared_bytes[0]:
        smaller = theirs.shared_bytes <= SMALLER * its.shared_bytes
    else:
        limit = SMALLER * its.registers / its.register_limit
        smaller = theirs.registers / theirs.register_limit <= limit
    # It stays one launch. Only one that has counters is offered tiles that finish a split there.
    tile = next(iter(space.where(smaller & ((space.split_k == 1) | (space.one_launch != 0)))), None)
    return tile and starting_like(tile, failed)
