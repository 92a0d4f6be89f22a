"""Data as a term of an index. Only the raiser and a kernel's plan hold such indices.

A group never does, since no walk of its nodes would find the loads inside them.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr
from opt_fuse.dialects_ext.expr.index import Atom, Axis, Index

_digests: weakref.WeakKeyDictionary[Expr, str] = weakref.WeakKeyDictionary()


class Loaded(Atom):
    """A signed integer, or a mask as 0 and 1, that is known to lie within `bounds`."""

    is_data = True

    def __init__(self, value: Expr, bounds: tuple[int, int]) -> None:
        self.value, self.bounds = value, bounds
        self.text = f"<{type(self).__name__}{_digest(value)}{bounds}>"
        self.grains, self.height = value.grains, value.height

    @property
    def index(self) -> Index:
        return Index({self: 1})

    def substitute(self, mapping: Mapping[Axis, Index]) -> Index:
        return type(self)(expr.substitute(self.value, mapping), self.bounds).index


def holds(mask: Expr) -> Index:
    """A mask that is data, as a condition."""
    return Loaded(mask, (0, 1)).index - 1


def mask_of(condition: Index) -> Expr | None:
    """The inverse of `holds`."""
    atom = (condition + 1).atom
    return atom.value if isinstance(atom, Loaded) and atom.value.format.bits == 1 else None


def data_in(indices: Iterable[Index]) -> list[Expr]:
    atoms = (atom for index in indices if index.has_data for atom in index.atoms())
    return [atom.value for atom in atoms if isinstance(atom, Loaded)]


def all_nodes(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every node once, with those inside indices."""
    seen, pending = set[Expr](), list(roots)
    while pending:
        found = [node for node in expr.nodes(pending) if node not in seen]
        seen.update(found)
        yield from found
        pending = data_in(index for node in found for index in node.indices)


def moved(index: Index, axis: Axis, position: Index, change: Callable[[Expr], Expr]) -> Index:
    """An index with an axis at a position. `change` does that for the data in it."""

    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, Loaded):
            return Loaded(change(atom.value), atom.bounds).index
        if atom.operands:
            return atom.rebuilt(*(each.map_atoms(of_atom) for each in atom.operands))
        return atom.substitute({axis: position})

    return index.map_atoms(of_atom) if index.has_data else index.substitute({axis: position})


def _digest(root: Expr) -> str:
    """The same in every process, since indices are ordered by their spelling."""

    def plain(part: object) -> object:
        if isinstance(part, Expr):
            return _digests[part]
        return [*map(plain, part)] if isinstance(part, tuple) else str(part)

    for node in () if root in _digests else expr.nodes([root]):
        if node not in _digests:
            parts = [type(node).__name__, *(plain(getattr(node, f.name)) for f in fields(node))]
            _digests[node] = hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
    return _digests[root]
