"""Rules for `scf.if`, for the blocks that an early return leaves, and for calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.dialects_ext.expr import FALSE, TRUE, Expr
from opt_fuse.dialects_ext.expr.index import ZERO
from opt_fuse.passes.raising import integers
from opt_fuse.passes.raising.reasons import UNSUPPORTED_OP
from opt_fuse.passes.raising.scope import Found, Frame, Scope
from opt_fuse.passes.raising.walk import Query, Rule, Walker


def reached(walker: Walker, block: ir.Block, scope: Scope) -> Expr:
    """Whether a program runs a block, given that it runs the op that holds the block."""
    owner = block.owner.operation
    if owner.name == "scf.if":
        mask = walker.data(owner.operands[0], (), scope)
        return mask if block == owner.regions[0].blocks[0] else integers.negation(mask)
    if block == block.region.blocks[0]:
        return TRUE
    if (key := (ops_in(block)[-1], scope)) not in walker.reached:
        walker.reached[key] = None
        any_edge = FALSE
        for mask, _ in _edges(walker, block, scope):
            any_edge = expr.op("arith.ori", [any_edge, mask])
        walker.reached[key] = any_edge
    if (known := walker.reached[key]) is None:
        raise UNSUPPORTED_OP("it branches backwards", key[0])
    return known


def _edges(walker: Walker, block: ir.Block, scope: Scope) -> list[tuple[Expr, list[ir.Value]]]:
    """Each way into a block: when it is taken, and the arguments that it passes."""
    edges = []
    for source in block.region.blocks:
        branch = ops_in(source)[-1]
        for position in (n for n, target in enumerate(branch.successors) if target == block):
            if branch.name not in ("cf.br", "cf.cond_br"):
                raise UNSUPPORTED_OP("it branches more than two ways", branch)
            mask, operands = reached(walker, source, scope), list(branch.operands)
            if branch.name == "cf.cond_br":
                taken = walker.data(operands[0], (), scope)
                taken = integers.negation(taken) if position else taken
                mask = expr.op("arith.andi", [mask, taken])
                first = 1 + position * len(branch.successors[0].arguments)
                operands = operands[first : first + len(block.arguments)]
            edges.append((mask, operands))
    return edges


def _block_argument(walker: Walker, op: ir.Operation, query: Query) -> Found:
    number, scope = query.value.arg_number, query.scope
    if query.value.owner == op.regions[0].blocks[0]:
        call, caller = scope.frames[-1].op, scope.outer(len(scope.frames) - 1)
        return walker.find(call.operands[number], query.lanes, caller, query.as_index)
    edges = _edges(walker, query.value.owner, scope)
    return _one_of(walker, [(mask, values[number]) for mask, values in edges], query, scope)


def _one_of(
    walker: Walker, options: Sequence[tuple[Expr, ir.Value]], query: Query, scope: Scope
) -> Found:
    """The value of the option whose mask holds, given that exactly one does."""
    if not options:
        raise UNSUPPORTED_OP("a value comes from a block that never runs")
    (mask, value), *others = options
    if not others:
        return walker.find(value, query.lanes, scope, query.as_index)
    sides = (partial(_one_of, walker, part, query) for part in (options[:1], others))
    return walker.choose(mask, scope, *sides)


def callee_of(call: ir.Operation) -> ir.Operation:
    module = call
    while module.parent is not None:
        module = module.parent.operation
    return ir.SymbolTable(module)[call.attributes["callee"].value].operation


def _call_result(walker: Walker, call: ir.Operation, query: Query) -> Found:
    """Triton leaves a call where the function is `noinline`, or returns early inside a loop."""
    scope, number = query.scope.enter(Frame(call, ZERO)), query.value.result_number
    ends = [(block, ops_in(block)[-1]) for block in callee_of(call).regions[0].blocks]
    returns = [(block, end) for block, end in ends if end.name == "tt.return"]
    options = [(reached(walker, block, scope), end.operands[number]) for block, end in returns]
    return _one_of(walker, options, query, scope)


def _if_result(walker: Walker, op: ir.Operation, query: Query) -> Found:
    number = query.value.result_number
    values = [ops_in(region.blocks[0])[-1].operands[number] for region in op.regions]
    mask = walker.data(op.operands[0], (), query.scope)
    return walker.choose_value(mask, values, query.lanes, query)


RULES: dict[str, Rule] = {
    "scf.if": _if_result,
    "tt.call": _call_result,
    "tt.func.argument": _block_argument,
}
