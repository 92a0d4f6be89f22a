"""Describes a kernel round a dot to the cost model, by the loop that computes each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IMPRECISE_TERMS
from opt_fuse.dialects_ext.expr import Dot, Expr, Load, Op, Reduce, Reduction
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.expr.loaded import Loaded
from opt_fuse.dialects_ext.expr.scaled import Scaled, scaled_sides
from opt_fuse.dialects_ext.numerics.formats import F32, I32
from opt_fuse.passes.analysis.packed import packed_in
from opt_fuse.passes.planning.counting import (
    instructions_of,
    loads_of,
    size_of,
    stores_of,
    values_of,
)
from opt_fuse.passes.planning.gathers import REPEATED
from opt_fuse.passes.planning.schedule import (
    Schedule,
    dots_in,
    largest_dot,
    reductions_of_dots,
    sides_of,
)
from opt_fuse.passes.planning.skipping import stores_if
from opt_fuse.targets.cost.problems import (
    VECTOR_BYTES,
    WIDENING_INSTRUCTIONS,
    Matmul,
    Operand,
    dot_kind,
)
from opt_fuse.targets.cost.search_space import covering

_FIXED_DEPTH_BYTES = 128
_SHORTEST_RUN = 16


def fixed_depth(dot: Dot) -> int:
    """The K tile of a dot with a fixed order, and 0 for any other."""
    longest = _FIXED_DEPTH_BYTES // dot.lhs.format.bytes
    return min(covering(dot.axis.size), longest) if expr.is_ordered(dot) else 0


def sums_over_k(values: Sequence[Expr]) -> list[Reduction]:
    """The outermost sum round each dot: the dot itself, or the sum over its scale groups."""
    along_products = reductions_of_dots(values)
    holding = [
        node
        for node in expr.nodes(values)
        if isinstance(node, Reduction) and node not in along_products and dots_in([node])
    ]
    inner = set(expr.nodes(child for node in holding for child in node.children))
    return [node for node in holding if node not in inner]


class DotWork:
    """Sorts the nodes of a kernel by the loop that computes them."""

    def __init__(self, plan: Schedule, buffers: Sequence[Buffer], scale: float) -> None:
        self.plan, self.buffers, self.scale = plan, buffers, scale
        self.dot = largest_dot(plan)
        self.m, self.n = sides_of(self.dot)
        self.sums = sums_over_k([store.write.value for store in plan.stores])
        # Bound axes share names, so a sum round another dot says nothing of this one.
        around = (s for s in self.sums if isinstance(s, Reduce) and self.dot in dots_in([s]))
        self.groups = {node.axis for node in around if node.axis in self.dot.grains}
        self.k = self.dot.axis.size * size_of(self.groups)
        self.nodes: dict[str, list[Expr]] = defaultdict(list)
        self.reduced_groups: list[int] = []
        pending: list[tuple[Expr, str]] = [(store.write.value, "epilogue") for store in plan.stores]
        pending += [(node, "group") for node in self.sums]
        pending += [
            (side, name) for dot in plan.dots for side, name in ((dot.rhs, "rhs"), (dot.lhs, "lhs"))
        ]
        seen: set[Expr] = set()
        while pending:
            node, place = pending.pop()
            if node not in seen:
                seen.add(node)
                place = self._place(node, place)
                self.nodes[place].append(node)
                pending += (
                    [] if isinstance(node, Dot) else [(each, place) for each in node.children]
                )

    def _place(self, node: Expr, place: str) -> str:
        if not isinstance(node, Reduce) or place.endswith("sweep") or dots_in([node]):
            return place
        if place in ("epilogue", "group"):
            place = "rhs" if self.n in node.grains and self.m not in node.grains else "lhs"
        if node.grains.keys().isdisjoint({self.dot.axis, *self.groups}):
            return f"{place} sweep"
        self.reduced_groups.append(node.axis.size)
        return place

    def problem(self) -> Matmul:
        dot, m, n = self.dot, size_of([self.m]), size_of([self.n])
        # Along an axis of the grid that a product does not have, each program computes it again.
        batch = size_of({*dot.grains, *self.plan.grid} - self.groups) // (m * n)
        outputs = batch * m * n
        whole_rows = reductions_of_dots(store.write.value for store in self.plan.stores)
        column_sweeps = len({node.height for node in whole_rows}) + 1 if whole_rows else 0
        matrices = [each for each in self.plan.dots if len(each.grains) == len(dot.grains)]
        # The dots of different sweeps are the same product again, at another time.
        at_once = max(1, len(matrices) // max(column_sweeps, 1))
        epilogue = loads_of(self.nodes["epilogue"], self.buffers) + stores_of(
            self.plan, self.buffers
        )
        scaling = instructions_of(self.nodes["group"]) / (outputs * size_of(self.groups))
        lhs, rhs = self._operand("lhs", dot.lhs, self.m), self._operand("rhs", dot.rhs, self.n)
        kind = "tf32" if dot.is_tf32 else dot_kind(dot.lhs.format.torch_name)
        if scaled := scaled_sides(dot):
            kind = f"float{max(side.bits for side in scaled)}"
        terms = dict(dot.attributes.typed).get(IMPRECISE_TERMS) or 1
        is_fp8 = kind == "float8" and not scaled
        adds = not any(map(expr.is_ordered, [*self.sums, *self.plan.dots])) and all(
            node.combiner in ("arith.addf", "arith.addi")
            for node in self.sums
            if isinstance(node, Reduce)
        )
        # A second launch would not know which parts a scatter's mask had left out.
        adds &= not any(store.original.scatter for store in self.plan.stores)
        # A sum of one column is round its dot too, but does not run along K.
        steps = size_of(self.groups) if self.groups else dot.axis.size
        # A write that was cut within each head has an axis of heads, which all share one input.
        runs = size_of(dot.grains.keys() - dot.lhs.grains.keys() - self.groups) // n
        runs = runs if at_once > 1 and n >= _SHORTEST_RUN and not whole_rows else 1
        experts, reduced = _choices(self.nodes["rhs"]), max(self.reduced_groups, default=0)
        return Matmul(
            m,
            n * runs,
            self.k,
            lhs,
            rhs,
            kind,
            batch=self._live_blocks(batch // runs, m, experts),
            experts=experts,
            n_run=n if runs > 1 else 0,
            dots=at_once,
            k_group=dot.axis.size if self.groups else 0 if scaled else reduced,
            scaled_group=scaled[0].group if scaled else 0,
            group_instructions=scaling if self.groups else 0,
            epilogue_instructions=instructions_of(self.nodes["epilogue"]) / outputs,
            output_bytes=sum(access.bytes for access in epilogue) / outputs,
            column_sweeps=column_sweeps,
            splittable=adds and not whole_rows and {it.axis.size for it in self.sums} == {steps},
            fixed_depth=max(map(fixed_depth, self.plan.dots)),
            any_schedule=True,
            exact_products=all(map(_is_plain_sum, self.plan.dots)),
            is_precise_fp8=is_fp8 and dot.attributes.typed.get(IMPRECISE_TERMS, 0) < 32,
            promoted_after=terms if is_fp8 and terms < dot.axis.size else 0,
            has_one_loop=len(self.plan.dots) == 1
            and not (lhs.sweeps or rhs.sweeps or self.plan.overwritten)
            and not any(store.loops for store in self.plan.stores),
            stores_fit_descriptors=not self.plan.overwritten
            and stores_of(self.plan, self.buffers)[0].vector_bytes == VECTOR_BYTES,
            scales_each_column=any(
                isinstance(node, Load) and self.n and node.grains.get(self.n) == 1
                for node in self.nodes["group"]
            ),
        )

    def _live_blocks(self, blocks: int, m: int, experts: int) -> int:
        """A block that is not skipped stores a row, and each expert has one that is not full."""
        first = self.plan.stores[0]
        scatter = first.original.scatter
        by_block = [axis for axis in self.plan.grid if axis not in (self.m, self.n)]
        if not (scatter and scatter.stride and experts and stores_if(self.plan.stores, by_block)):
            return blocks
        rows = scatter.rows
        return blocks if scatter.combiner else min(blocks, rows, rows // m + experts + 1)

    def _operand(self, place: str, side: Expr, axis: Axis | None) -> Operand:
        nodes, grains = self.nodes[place], side.grains
        rows = [it.operands[0] for it in nodes if isinstance(it, Op) and it.name == REPEATED]
        if is_one_row := bool(axis and rows and all(axis not in row.grains for row in rows)):
            nodes, grains = [node for node in nodes if axis not in node.grains], rows[0].grains
        elements = size_of({*grains, self.dot.axis, *self.groups})
        found = [node for node in nodes if isinstance(node, Load)]
        if self.reduced_groups:  # A group's reduction and the dot read one tile, loaded once.
            found = list({(load.buffer, values_of(load)): load for load in found}.values())
        loads = loads_of(found, self.buffers)
        swept = self.nodes[f"{place} sweep"]
        loops = {(node.height, node.axis.size) for node in swept if isinstance(node, Reduce)}
        operand = Operand(
            bits=max(8 * sum(access.bytes for access in loads) / elements, 1),
            instructions=self.scale * instructions_of(nodes) / elements,
            reduces_groups=any(isinstance(node, Reduce) for node in nodes),
            is_one_row=is_one_row,
            sweeps=sum(size for _, size in loops) / self.k,
            sweep_instructions=self.scale * instructions_of(swept) / elements,
        )
        if not loads:
            return operand
        scaled = scaled_sides(self.dot) or ()
        own = Scaled.of(side, self.dot.axis)
        if operand.bits < max((each.bits for each in scaled), default=side.format.bits) and not (
            own and all(each.bits <= 8 for each in scaled)
        ):
            operand = replace(
                operand, instructions=max(operand.instructions, WIDENING_INSTRUCTIONS)
            )
        if not own and (packed := packed_in(side, self.dot.axis, tuple(self.buffers))):
            unpacking = instructions_of(expr.nodes(each.node for each in packed))
            after = max(0, instructions_of(self.nodes[place]) - unpacking) / elements
            operand = replace(operand, after_unpacking=self.scale * after)
        main = max(loads, key=lambda access: access.bytes)
        along_k = main.is_contiguous_along(self.dot.axis) or not main.is_contiguous_along(axis)
        operand = replace(operand, is_strided=main.offset.is_affine and not own)
        return replace(operand, along_k=along_k, vector_bytes=main.vector_bytes)


def _is_plain_sum(dot: Dot) -> bool:
    return dot.format in (F32, I32) and not dot.is_tf32 and not scaled_sides(dot)


def _choices(nodes: Iterable[Expr]) -> int:
    """How many matrices data may pick the largest load from, or 0 if it has no say."""
    loads = [node for node in nodes if isinstance(node, Load)]
    terms = max(loads, key=values_of).offset.terms if loads else {}
    return next((atom.bounds[1] + 1 for atom in terms if isinstance(atom, Loaded)), 0)
