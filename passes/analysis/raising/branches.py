"""Rules for `scf.if`, and for the blocks that an early return leaves."""

from __future__ import annotations

from functools import reduce

from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.passes.analysis import expr
from opt_fuse.passes.analysis.expr import FALSE, TRUE, Expr
from opt_fuse.passes.analysis.raising import integers
from opt_fuse.passes.analysis.raising.reasons import UNSUPPORTED_OP
from opt_fuse.passes.analysis.raising.site import Found, Site
from opt_fuse.passes.analysis.raising.walk import Query, Rule, Walker


def reached(walker: Walker, block: ir.Block, site: Site) -> Expr:
    """Whether a program runs a block, given that it runs the op that holds the block."""
    owner = block.owner.operation
    if owner.name == "scf.if":
        mask = walker.data(owner.operands[0], (), site)
        return mask if block == owner.regions[0].blocks[0] else integers.negation(mask)
    if block == block.region.blocks[0]:
        return TRUE
    masks = (mask for mask, _ in _edges(walker, block, site))
    return reduce(lambda first, second: expr.op("arith.ori", [first, second]), masks, FALSE)


def _edges(walker: Walker, block: ir.Block, site: Site) -> list[tuple[Expr, list[ir.Value]]]:
    """Each way into a block: when it is taken, and the arguments that it passes."""
    edges, passed = [], False
    for source in block.region.blocks:
        passed |= source == block
        branch = ops_in(source)[-1]
        for position in (n for n, target in enumerate(branch.successors) if target == block):
            if passed or branch.name not in ("cf.br", "cf.cond_br"):
                raise UNSUPPORTED_OP("it branches backwards, or more than two ways", branch)
            mask, operands = reached(walker, source, site), list(branch.operands)
            if branch.name == "cf.cond_br":
                taken = walker.data(operands[0], (), site)
                mask = expr.op(
                    "arith.andi", [mask, integers.negation(taken) if position else taken]
                )
                first = 1 + position * len(branch.successors[0].arguments)
                operands = operands[first : first + len(block.arguments)]
            edges.append((mask, operands))
    return edges


def _block_argument(walker: Walker, op: ir.Operation, query: Query) -> Found:
    edges = _edges(walker, query.value.owner, query.site)
    values = [operands[query.value.arg_number] for _, operands in edges]
    if len(edges) == 1:
        return walker.find(values[0], query.lanes, query.site, query.as_index)
    if len(edges) != 2:
        raise UNSUPPORTED_OP("a value is chosen among more than two branches")
    return walker.choose_value(edges[0][0], values, query.lanes, query)


def _if_result(walker: Walker, op: ir.Operation, query: Query) -> Found:
    number = query.value.result_number
    values = [ops_in(region.blocks[0])[-1].operands[number] for region in op.regions]
    mask = walker.data(op.operands[0], (), query.site)
    return walker.choose_value(mask, values, query.lanes, query)


RULES: dict[str, Rule] = {"scf.if": _if_result, "tt.func.argument": _block_argument}
