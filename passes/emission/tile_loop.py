"""The loop in which a persistent program goes through its share of the tiles."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, build, create
from opt_fuse.dialects_ext.expr.index import Index
from opt_fuse.dialects_ext.numerics.formats import I32
from opt_fuse.passes.emission.indices import IndexEmitter
from opt_fuse.passes.emission.scopes import Scope, Scopes
from opt_fuse.passes.planning.plan import KernelPlan


@contextmanager
def each_tile(
    program: ir.Value,
    counts: Iterable[Index],
    plan: KernelPlan,
    scopes: Scopes,
    indices: IndexEmitter,
) -> Iterator[ir.Value]:
    """Loop over the positions of a program's tiles. `counts` has the tiles along each axis.

    The step is the size of the grid, so any number of programs computes every tile once. The body
    stands in for the root. Triton hoists what no tile changes, such as descriptors.
    """
    factors = (indices.index(count, I32).value for count in counts)
    tiles = functools.reduce(functools.partial(arith, "muli"), factors)
    step = build("tt.get_num_programs", [], I32.type, axis=0)
    attributes = {"tt.flatten": ir.UnitAttr.get()} if plan.flattens else {}
    loop = create("scf.for", [program, tiles, step], (), attributes, regions=1)
    body = loop.regions[0].blocks.append(I32.type)
    outer, scalars = scopes.root, scopes.scalars
    scopes.root = Scope(body, known=dict(outer.known))
    scopes.scalars = {axis: (value, scopes.root) for axis, (value, _) in scalars.items()}
    with scopes.at(scopes.root):
        yield body.arguments[0]
        create("scf.yield")
    scopes.root, scopes.scalars = outer, scalars
