"""The default pipeline, and running any list of passes."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import attribute, get_attribute
from opt_fuse.dialects_ext.verifier import verify
from opt_fuse.passes.framework import Pass, Policy
from opt_fuse.passes.registry import build_pass
from opt_fuse.passes.remarks import Report

DEFAULT_PIPELINE = (
    "import-stablehlo",
    "raise-kernels",
    "fuse-epilogue",
    "fuse-prologue",
    "fuse-producers",
    "select-tiles",
    "emit-kernels",
    "legalize-bf16-div",
    "legalize-round-even",
)

Instrumentation = Callable[[Pass, ir.Module], AbstractContextManager[object]]
"""Entered around each pass, to time it, print the IR, or verify it."""


def default_pipeline(fusion: Policy | str = Policy.AUTO) -> list[Pass]:
    """The passes that run when none is named. Each that has a `fusion` option is given this."""
    return [
        build_pass(name, defaults={"fusion": Policy(fusion)})
        for name in DEFAULT_PIPELINE
        if importlib.util.find_spec(f"opt_fuse.passes.{name.replace('-', '_')}")
    ]


def run_pipeline(
    module: ir.Module,
    passes: Sequence[Pass],
    target: str | None = None,
    instrumentation: Instrumentation | None = None,
) -> Report:
    """Settle the module's target, run the passes on it in place, and verify the result."""
    report = Report()
    with module.context, ir.Location.unknown():
        _settle_target(module, target)
        for step in passes:
            report.pass_name = step.name
            with instrumentation(step, module) if instrumentation else nullcontext():
                step.apply(module, report)
        verify(module)
    return report


def _settle_target(module: ir.Module, target: str | None) -> None:
    name = target or get_attribute(module.operation, "fuse.target", "h100")
    module.operation.attributes["fuse.target"] = attribute(name)
