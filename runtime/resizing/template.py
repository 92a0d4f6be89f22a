"""A program that was optimized at the top of a bucket, and serves each size in it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from opt_fuse.dialects_ext import variables
from opt_fuse.dialects_ext.bindings import ir, new_context
from opt_fuse.dialects_ext.builder import attribute, get_attribute
from opt_fuse.dialects_ext.host import HostFunction, Launch, kernels_of
from opt_fuse.dialects_ext.numerics.formats import format_of
from opt_fuse.dialects_ext.text.reader import clone_module, print_module
from opt_fuse.dialects_ext.verifier import verify
from opt_fuse.passes.raise_kernels import LaunchRaiser
from opt_fuse.passes.raising.every_size import SIZE_BY_SIZE
from opt_fuse.passes.remarks import Refusal, Remark
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.resizing.family import Family, Proof, can_raise, prove
from opt_fuse.runtime.resizing.lengths import cut_short, mark_lengths
from opt_fuse.runtime.resizing.operators import row_digests, translated
from opt_fuse.runtime.resizing.outline import STEP, Outline, outline_of, steps_of, value_names
from opt_fuse.runtime.resizing.rewriting import take_numbers, with_rows
from opt_fuse.support.errors import InvalidProgram
from opt_fuse.targets.gpus import gpu_named


@dataclass(eq=False)
class Template:
    """It is text, since an MLIR context never frees the types and attributes that it was given."""

    family: Family
    text: str
    remarks: Sequence[Remark]
    fitted_for: str | None = None
    _fitted: dict[str, Template | None] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @staticmethod
    def of(largest: Program, family: Family) -> Template:
        """From the optimized program of a family's largest member. Raises a `Refusal`."""
        with largest.module.context, ir.Location.unknown():
            mark_lengths(largest.host, family, gpu_named(largest.target))
        return Template(family, print_module(largest.module, debuginfo=True), largest.remarks)

    def program_for(self, outline: Outline, captured: Sequence[Any]) -> Program:
        """The optimized form of a program that the family admits."""
        return _Resized(self, outline, captured)

    def module_for(self, outline: Outline) -> ir.Module:
        module = ir.Module.parse(self.text, new_context(for_passes=False))
        with module.context, ir.Location.unknown():
            host = _host(module)
            take_numbers(host, outline)
            cut_short(host, outline.rows, self.family.sizes[-1])
            for op in (op for op in host.ops if STEP in op.attributes):
                del op.attributes[STEP]
        return module

    def fitted(self, target: str) -> Template | None:
        """With the tiles that `Program.fitted` gives, or None if those cannot be cut short."""
        if target == self.fitted_for:
            return self
        with self._lock:
            if target not in self._fitted:
                largest = Program(ir.Module.parse(self.text, new_context()), self.remarks)
                fitted: Template | None = self
                if (changed := largest.fitted(target)) is not largest:
                    fitted = None
                    with suppress(Refusal):
                        fitted = Template.of(changed, self.family)
                        fitted = replace(fitted, fitted_for=target)
                self._fitted[target] = fitted
            return self._fitted[target]


class _Resized(Program):
    """Its tiles are fitted once for the whole bucket.

    Its module is made on first use, since a launch needs only that of its fitted copy.
    """

    def __init__(self, template: Template, outline: Outline, captured: Sequence[Any]) -> None:
        super().__init__(None, template.remarks, captured)
        del self.module
        self._template, self._outline = template, outline

    @functools.cached_property
    def module(self) -> ir.Module:
        with self.lock:
            return vars(self).setdefault("module", self._template.module_for(self._outline))

    def fitted(self, target: str | None = None) -> Program:
        name = gpu_named(target or self.target).name
        with self.lock:
            if name not in self._fitted and (template := self._template.fitted(name)):
                fits = template is self._template
                copy = None if fits else template.program_for(self._outline, self.captured)
                self._fitted[name] = copy
            return super().fitted(name)


def make_template(
    program: Program,
    outline: Outline,
    sizes: range,
    earlier: Outline | None,
    options: Mapping[str, Any],
) -> Template:
    """Prove a program's family, and optimize its largest member. Raises a `Refusal`."""
    with program.lock:
        module = clone_module(program.module)
    with module.context, ir.Location.unknown():
        proof = prove(_host(module), outline, sizes, earlier)
        imported = set(translated(_host(module), proof.operators))
        _make_largest(module, outline, proof)
        if changed := imported ^ set(translated(_host(module), proof.operators)):
            op = steps_of(_host(module))[min(changed)]
            name = get_attribute(op, "op")
            raise SIZE_BY_SIZE(f"'{name}' is imported at some sizes and not at others", op)
    optimized = Program(module).optimize(**options)
    with module.context, ir.Location.unknown():
        family = _family(_host(module), optimized.host, proof)
    if not family.admits(program, outline):
        raise SIZE_BY_SIZE("its numbers follow no formula")
    return Template.of(optimized, family)


def _host(module: ir.Module) -> HostFunction:
    """A new one, since each remembers the sizes of its arguments."""
    host = HostFunction.find(module)
    assert host is not None
    return host


def _make_largest(module: ir.Module, outline: Outline, proof: Proof) -> None:
    """Turn a program into the largest member of its family, with a name on each step."""
    host, top, family = _host(module), proof.sizes[-1], Family(proof.sizes, proof.formulas)
    numbers = {name: formula.at(top) for name, formula in proof.formulas.items()}
    largest = replace(outline, numbers=numbers, layouts=dict(outline.layouts), variables={})
    names = value_names(host)
    for value, name in names.items():
        view = host.view(value)
        if view and name in outline.layouts and family.pitch(names[view.storage.root]):
            largest.layouts[name] = with_rows(outline.layouts[name], outline.rows, top)
    for name, op in steps_of(host).items():
        op.attributes[STEP] = attribute(name)
        for position, value in enumerate(op.operands):
            if (number := numbers.get(f"{name} operand {position}")) is None:
                continue
            if number >= 1 << format_of(value.type).bits - 1:
                raise SIZE_BY_SIZE(f"an argument outgrows its type at {top} rows", op)
            if (variable := variables.variable_of(value)) is not None:
                largest.variables[variable] = number
    if any(count >= 1 << 31 for name, count in numbers.items() if " grid " in name):
        raise SIZE_BY_SIZE(f"a grid outgrows its type at {top} rows")
    take_numbers(host, largest)
    try:
        verify(module)
    except InvalidProgram as error:
        raise SIZE_BY_SIZE(f"at {top} rows, {error.message}") from None
    made = outline_of(_host(module))
    if made is None or made.numbers != numbers:
        raise SIZE_BY_SIZE("a view of the batch does not grow with it")


def _family(largest: HostFunction, optimized: HostFunction, proof: Proof) -> Family:
    """Only the numbers that the passes relied on need follow their formulas."""
    raiser, pinned = LaunchRaiser(largest), variables.pinned(optimized)
    kept = {get_attribute(op, STEP) for op in optimized.ops}
    kernels, free = kernels_of(largest.module), set[str]()
    for name, op in steps_of(largest).items():
        operands = {f"{name} operand {n}": value for n, value in enumerate(op.operands)}
        if name in proof.opaque:
            if name not in kept or can_raise(raiser, Launch(op)):
                raise SIZE_BY_SIZE("a step is understood at some sizes and not at others", op)
            free |= {*operands, *(f"{name} grid {axis}" for axis in range(3))}
        elif name in proof.fixed:
            if proof.fixed[name] and raiser.fixed(Launch(op)) != proof.fixed[name]:
                raise SIZE_BY_SIZE("which variables shape a launch depends on the size", op)
            numbers = {key: variables.variable_of(value) for key, value in operands.items()}
            free |= {key for key, n in numbers.items() if n is not None and n not in pinned}
            # An autotuner's key is often an argument that the kernel never reads.
            parameters = kernels[Launch(op).kernel_name].regions[0].blocks[0].arguments
            free |= {key for key, p in zip(operands, parameters, strict=True) if not [*p.uses]}
    family = Family(proof.sizes, {n: each for n, each in proof.formulas.items() if n not in free})
    if kept.issuperset(proof.operators):
        return family
    # An operator that is left may stand for a repeat of itself, so it too must stay the same.
    digests = row_digests(largest, proof.operators, proof.sizes[-1], family.pitch)
    for name in proof.operators:
        if name not in kept and name not in digests:
            op = steps_of(largest)[name]
            raise SIZE_BY_SIZE(f"'{get_attribute(op, 'op')}' does not keep to its rows", op)
    return replace(family, operators=digests)
