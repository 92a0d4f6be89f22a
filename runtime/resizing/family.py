"""The programs that differ from a captured one only in their batch size, within its bucket."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.host import HostFunction, Launch, kernels_of
from opt_fuse.dialects_ext.variables import variable_of
from opt_fuse.passes.raise_kernels import LaunchRaiser
from opt_fuse.passes.raising.every_size import SIZE_BY_SIZE, Formula, Growth, prove_every_size
from opt_fuse.passes.remarks import Refusal
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.resizing.guessing import Guesser
from opt_fuse.runtime.resizing.operators import row_digests
from opt_fuse.runtime.resizing.outline import Outline, steps_of, value_names


@dataclass(frozen=True)
class Family:
    """The programs of one form whose numbers follow these formulas. The others may be anything."""

    sizes: range
    formulas: Mapping[str, Formula]
    operators: Mapping[str, str] = field(default_factory=dict)
    """For each torch operator that the passes relied on, a digest of what it does to a row."""

    def admits(self, program: Program, outline: Outline) -> bool:
        rows, numbers = outline.rows, outline.numbers
        if rows not in self.sizes or any(
            formula.at(rows) != numbers[name] for name, formula in self.formulas.items()
        ):
            return False
        with program.lock, program.module.context, ir.Location.unknown():
            found = row_digests(program.host, self.operators, rows, self.pitch)
        return found == self.operators

    def pitch(self, storage: str) -> int:
        """The bytes from one row of a storage to the next, or 0 if it does not hold the batch."""
        return self.formulas[f"{storage} bytes"].factor


@dataclass
class Proof:
    """That each member of a family computes the first rows of what the largest does."""

    sizes: range
    formulas: dict[str, Formula] = field(default_factory=dict)
    """For every number. Those of an opaque launch are only guesses."""
    opaque: set[str] = field(default_factory=set)
    """The launches of which nothing is proven, so the passes must leave them as they are."""
    operators: list[str] = field(default_factory=list)
    """The torch operators. Those that the passes do not leave are proven size by size."""
    fixed: dict[str, set[int]] = field(default_factory=dict)
    """For each other launch, the positions of the variables whose values the proof assumes."""


def prove(host: HostFunction, outline: Outline, sizes: range, earlier: Outline | None) -> Proof:
    """Raises a `Refusal`."""
    return _Prover(host, outline, sizes, earlier).prove()


class _Prover:
    def __init__(
        self, host: HostFunction, outline: Outline, sizes: range, earlier: Outline | None
    ) -> None:
        self._host, self._kernels, self._raiser = host, kernels_of(host.module), LaunchRaiser(host)
        self._guesser = Guesser(host, self._raiser, outline, sizes, earlier)
        self._batch = self._guesser.storages()
        self._proof = Proof(sizes, {name: Formula(n) for name, n in outline.numbers.items()})
        self._proven_growths: dict[object, Growth] = {}

    def prove(self) -> Proof:
        names, proof = value_names(self._host), self._proof
        proof.formulas |= {f"{names[each.root]} bytes": size for each, size in self._batch.items()}
        for name, op in steps_of(self._host).items():
            views = filter(None, map(self._host.view, op.operands))
            growing = [view for view in views if view.storage in self._batch]
            if op.name == "fuse.launch":
                self._launch(name, Launch(op), bool(growing))
            elif op.name == "fuse.torch":
                proof.operators.append(name)
            elif growing and op.name in ("fuse.descriptor", "fuse.data"):
                raise SIZE_BY_SIZE(f"a '{op.name}' holds the batch's size", op)
            elif op.name == "fuse.fill" and any(
                view.offset or view.end < view.storage.bytes for view in growing
            ):
                raise SIZE_BY_SIZE("it fills a part of a tensor that holds the batch", op)
        return proof

    def _launch(self, name: str, launch: Launch, grows: bool) -> None:
        proof, kernel = self._proof, self._kernels[launch.kernel_name]
        guesses = self._guesser.growths(name, launch, kernel, self._batch) if grows else []
        growth = next(iter(guesses), None)
        try:
            fixed = self._raiser.fixed(launch)
            growth = self._proven(launch, fixed, guesses) if grows else None
            proof.fixed[name] = fixed
        except Refusal as refusal:
            if can_raise(self._raiser, launch):
                detail = f"@{launch.kernel_name}: {refusal.detail}"
                raise SIZE_BY_SIZE(detail, launch.op) from None
            proof.opaque.add(name)
        if growth:
            proof.formulas |= {f"{name} operand {n}": each for n, each in growth.arguments.items()}
            proof.formulas |= {f"{name} grid {n}": count for n, count in enumerate(growth.grid)}

    def _proven(self, launch: Launch, fixed: set[int], guesses: Sequence[Growth]) -> Growth:
        """The first guess that holds. A variable that is not `fixed` stays free."""
        _, shape = self._raiser.shape(launch, fixed)
        free = {n for n, value in enumerate(launch.operands) if variable_of(value) is not None}
        free -= fixed
        key, refusals = (launch.kernel_name, shape, repr(guesses)), []
        if key in self._proven_growths:
            return self._proven_growths[key]
        for guess in guesses:
            arguments = {n: each for n, each in guess.arguments.items() if n not in free}
            growth = replace(guess, arguments=arguments)
            try:
                prove_every_size(
                    self._kernels[launch.kernel_name], shape, growth, self._proof.sizes
                )
            except Refusal as refusal:
                refusals.append(refusal)
            else:
                return self._proven_growths.setdefault(key, growth)
        raise refusals[0] if refusals else SIZE_BY_SIZE("its grid follows no formula")


def can_raise(raiser: LaunchRaiser, launch: Launch) -> bool:
    with suppress(Refusal):
        raiser(launch)
        return True
    return False
