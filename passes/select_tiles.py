from __future__ import annotations

from dataclasses import dataclass, replace

from opt_fuse.dialects_ext.bindings import source_line
from opt_fuse.dialects_ext.builder import attribute
from opt_fuse.dialects_ext.expr.group import Group, groups_of
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.passes.failures import GroupFailed, contained
from opt_fuse.passes.framework import HostPass, Policy
from opt_fuse.passes.fusion.merging import check_dots
from opt_fuse.passes.planning.counters import with_counters
from opt_fuse.passes.planning.plain import plain_tile
from opt_fuse.passes.planning.plan import plan_kernel
from opt_fuse.passes.planning.replacing import alone, as_emitted, as_written, unpriced_features
from opt_fuse.passes.planning.split_k import check_parts, split_k
from opt_fuse.passes.planning.workload import describe_bucket, tuning_key
from opt_fuse.passes.remarks import Reason, Refusal, Report
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.cost.prediction import Gain, Prediction
from opt_fuse.targets.cost.problems import Matmul, Problem
from opt_fuse.targets.cost.ranking import best_tile
from opt_fuse.targets.cost.search_space import check_tile
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import ImpossibleTile, Tile

CROSSWISE_OPERAND = Reason(
    "crosswise-operand",
    "An 8-bit operand of a dot is not contiguous along K, so it is transposed byte by byte.",
    "Store it with unit stride along K: weights as [N, K], or in JAX by `opt_fuse.jax.k_minor`",
)
EMULATED_FP8 = Reason(
    "emulated-fp8",
    "A dot uses a kind of fp8 that the GPU does not have, so software converts each element.",
    "Quantize to the GPU's own kind",
)


@dataclass
class _Earlier:
    """What the groups so far offer one whose split K needs zeroed counters."""

    is_emitted: bool = False
    kept: Group | None = None
    """The last one with no dot that keeps its author's kernel."""

    def clearer(
        self, host: HostFunction, group: Group, tile: Tile | None, gpu: Gpu
    ) -> Group | None:
        """The kept group, if it clearly pays to emit it only so that it zeroes the counters."""
        if self.is_emitted or self.kept is None:
            return None
        without, with_it = (as_emitted(group.computation, gpu, tile, z) for z in (False, True))
        # The product is emitted either way, so only the kernel that gives way is in doubt.
        saved = without.microseconds - with_it.microseconds
        old, new = as_written(host, self.kept, gpu), as_emitted(self.kept.computation, gpu)
        return self.kept if Gain.of(new, old, Prediction(saved, saved), gpu).is_clear else None


@dataclass(frozen=True)
class SelectTiles(HostPass):
    """Choose a tile for each group that will be emitted: the tuned one, or else the model's.

    A group that is still one author's launch gets a tile only under `auto`, and only if the
    predicted gain is larger than the model's error. So does an author's kernel with no dot, where
    it saves a launch by zeroing the counters of a later split K. Only `auto` splits K. Each
    choice and prediction is for the top of the group's bucket of batch sizes. A group that is
    still one torch operator gets no tile.
    """

    name = "select-tiles"
    fusion: Policy = Policy.AUTO
    retile: bool = False
    """Give every group a tile, so that no author's kernel is kept."""
    tile: str = ""
    """Use this tile for every dot, as in `64x64x128:num_warps=8:num_stages=4:split_k=2`."""
    plain: bool = False
    """Give each dot that is emitted the best tile of the plain schedule, tuned or not."""

    def run(self, host: HostFunction, report: Report) -> None:
        gpu = report.context.gpu
        forced = Tile.parse(self.tile) if self.tile else None
        earlier = _Earlier()
        for group in groups_of(host):
            names, where = group.names, source_line(group.op.location)
            try:
                with contained(OptFuseError):
                    self._select(host, group, forced, gpu, earlier, report)
            except Refusal as refusal:
                # Splitting K may have replaced the group by now, so even a lone one starts again.
                raise GroupFailed(names, refusal, where) from None

    def _select(
        self,
        host: HostFunction,
        group: Group,
        forced: Tile | None,
        gpu: Gpu,
        earlier: _Earlier,
        report: Report,
    ) -> None:
        if group.operator and not (self.retile or group.tile):
            if group.computation.dots:
                why = "nothing merged with it"
                report.note(
                    group.op, "kept", f"{group.label} stays with the vendor's library: {why}"
                )
            return
        try:
            check_dots(group.computation.writes)
            problem = describe_bucket(group.computation, gpu)
        except Refusal:
            if group.has_origin:
                return
            raise
        given = Tile.from_dict(group.tile) if group.tile else None
        if isinstance(problem, Matmul):
            _point_out_slow_operands(group, problem, gpu, report)
            if given := given or forced:
                _check(given, group, problem, gpu)
        if tile := given or self._choose(host, group, problem, gpu, earlier, report):
            _apply(group, problem, tile, gpu, report)
            earlier.is_emitted = True
        elif not isinstance(problem, Matmul):
            earlier.kept = group

    def _choose(
        self,
        host: HostFunction,
        group: Group,
        problem: Problem,
        gpu: Gpu,
        earlier: _Earlier,
        report: Report,
    ) -> Tile | None:
        is_auto = self.fusion is Policy.AUTO
        may_keep = group.has_origin and not self.retile
        if may_keep and not (is_auto and isinstance(problem, Matmul)):
            return None
        verdict, tuned = report.context.verdict(tuning_key(group.computation, gpu)), None
        if verdict and verdict.tile and _suits(verdict.tile, problem, gpu):
            tuned = verdict.tile if is_auto or verdict.tile.split_k == 1 else None
        if self.plain and isinstance(problem, Matmul):
            tuned = plain_tile(problem, gpu, may_split=is_auto)
        clearer = earlier.clearer(host, group, tuned, gpu) if is_auto else None
        zeroed = earlier.is_emitted or clearer is not None
        tile = tuned or best_tile(with_counters(problem, zeroed), gpu, may_split=is_auto)[0]
        estimates = f"predicted {as_emitted(group.computation, gpu, tile, zeroed)}"
        if may_keep:
            if features := unpriced_features(host, group, gpu):
                estimates += f" emitted, and the model has no price for its {features}"
            else:
                estimates += f" emitted and {as_written(host, group, gpu)} as written"
            if alone(host, group, report.context, zeroed).is_authors:
                report.note(group.op, "kept", f"{group.label} keeps its own kernel: {estimates}")
                return None
        source = "the tuned tile" if tuned and not self.plain else "the tile"
        report.note(group.op, "tile", f"{group.label} gets {source} {tile}: {estimates}")
        if clearer and tile.one_launch:
            set_tile(clearer, own := best_tile(describe_bucket(clearer.computation, gpu), gpu)[0])
            why = f"so that it zeroes the counters of {group.label}"
            report.note(clearer.op, "tile", f"{clearer.label} gets the tile {own}, {why}")
        return tile


def _check(tile: Tile, group: Group, problem: Matmul, gpu: Gpu) -> None:
    try:
        check_tile(tile, problem, gpu)
    except ImpossibleTile as error:
        raise ImpossibleTile(error.message, source_line(group.op.location)) from None


def _suits(tile: Tile, problem: Problem, gpu: Gpu) -> bool:
    try:
        if isinstance(problem, Matmul):
            check_tile(tile, problem, gpu)
    except ImpossibleTile:
        return False
    return True


def _apply(group: Group, problem: Problem, tile: Tile, gpu: Gpu, report: Report) -> None:
    plan = plan_kernel(group.computation, tile, gpu)
    if plan.sums.in_last_program:
        try:
            check_parts(plan)
        except Refusal as refusal:
            report.missed(group.op, refusal, f"a second launch adds the parts of {group.label}")
            _apply(group, problem, tile.with_knobs(one_launch=False), gpu, report)
        else:
            report.count("split")
            set_tile(group, tile)
        return
    if tile.split_k > 1 and not plan.sums.in_second_launch:
        raise ImpossibleTile(
            f"{type(plan.sums).__name__} splits K with no second launch, which cannot be emitted",
            source_line(group.op.location),
        )
    if plan.sums.in_second_launch and isinstance(problem, Matmul):
        try:
            group, total = split_k(group, tile.split_k)
        except Refusal as refusal:
            report.missed(group.op, refusal, f"the K of {group.label} is not split")
            tile = best_tile(problem, gpu, may_split=False)[0]
        else:
            report.count("split")
            set_tile(total, best_tile(describe_bucket(total.computation, gpu), gpu)[0])
    set_tile(group, replace(tile, split_k=1))


def set_tile(group: Group, tile: Tile) -> None:
    group.op.attributes["tile"] = attribute(tile.as_dict())


def _point_out_slow_operands(group: Group, problem: Matmul, gpu: Gpu, report: Report) -> None:
    for side, operand in (("left", problem.lhs), ("right", problem.rhs)):
        if problem.dot_bits == 8 and operand.bits < 16 and not operand.along_k:
            detail = f"the {side} operand of {group.label} is not contiguous along K"
            report.missed(group.op, CROSSWISE_OPERAND(detail), "loads are slow")
    formats: set[Format] = {side.format for dot in group.computation.dots for side in dot.children}
    for name in sorted(format.torch_name for format in formats):
        if name.startswith("float8") and name not in gpu.arch.fp8_formats:
            own = " and ".join(gpu.arch.fp8_formats) or "no fp8"
            detail = f"{group.label} multiplies {name}, and {gpu.name} has {own}"
            report.missed(group.op, EMULATED_FP8(detail), "the dot is emulated")
