"""Tells whether a program came from its bucket's template, and compares it with the passes' own."""

from unittest import mock

from fuzzer.check import Settings, check
from fuzzer.choices import Choices
from opt_fuse.dialects_ext.host import View
from opt_fuse.dialects_ext.stored_plans import StoredPlans
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.host_plan import LaunchStep
from opt_fuse.runtime.program import Program
from opt_fuse.support import timeline


def optimized_quickly(program, **options):
    """The cached optimization of a program, and whether it took no pass."""
    with timeline.recording() as spans:
        optimized = optimize_cached(program, **options)
    return optimized, not any(span.category == "pass" for span in spans)


class _AnySize(Choices):
    """Writes kernels that are passed their sizes and mask by them, over plain matrices."""

    def pick(self, name, *options):
        if name.endswith(("literals", ".even", ".spread", ".edge", "layout", "order", "access")):
            options = options[:1]
        return super().pick(name, *options)


def fuzz_sizes(seed, sizes=(48, 37, 64)):
    """Check one generated chain at several sizes. Returns the failures, and how many were quick."""
    fixed, failures, quick = {}, [], []

    def optimize(settings, program):
        optimized, is_quick = optimized_quickly(program, fusion=settings.fusion)
        quick.append(is_quick)
        return optimized

    with mock.patch.object(Settings, "optimize", optimize):
        for rows in sizes:
            fixed |= {"rows": rows, "long": False, "large": False, "settings.text": False}
            verdict = check(choices := _AnySize(seed, fixed))
            fixed = {name: value for name, (value, _) in choices.made.items()}
            failures += [(rows, verdict.failure, verdict.detail)] if verdict.failure else []
    return failures, sum(quick)


def summary(program):
    """All that a program runs and promises, read back from its text."""
    program = Program(parse_module(str(program), trusted=True), program.remarks)
    plan, plans, storages = program.host_plan, StoredPlans(program.module), {}

    def plain(value):
        if not isinstance(value, View):
            return value
        number = storages.setdefault(value.storage, len(storages))
        return number, value.storage.bytes, value.offset, value.format, value.shape, value.strides

    found = [*map(plain, plan.parameters.views), program.guarantees]
    launches = iter(program.host.launches)
    for step in plan.steps:
        found.append([step.op.name, step.where, *map(plain, step.views.values())])
        if isinstance(step, LaunchStep):
            found += [step.grid, step.options, [*map(plain, step.arguments)]]
            found.append(step.kernel.get_asm(use_local_scope=True))
            launch = next(launches)
            if step.is_emitted:
                found.append(plans.read(program.host, launch, step.kernel)[1:])
    return [*found, *map(plain, plan.results)]
