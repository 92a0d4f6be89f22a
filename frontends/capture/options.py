"""The options of a launch, whether it names them or Triton's knobs and environment do."""

from __future__ import annotations

import dataclasses
import filecmp
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opt_fuse.frontends.capture.trace import CaptureError, user_line
from opt_fuse.targets.triton_internals import knobs

_SET_BY_KNOBS: dict[str, Any] = {"enable_fp_fusion": True, "ptx_options": None, "extern_libs": {}}
"""Options whose default a knob can change, with their default where none does."""


def with_knobs(kernel: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's keyword arguments, and those that `JITFunction.run` adds to them."""
    added = {"debug": kwargs.get("debug", kernel.debug) or knobs.runtime.debug}
    if mode := getattr(knobs.compilation, "instrumentation_mode", ""):
        added["instrumentation_mode"] = mode
    return {**kwargs, **added}


def recorded_options(options: Any, backend: Any) -> dict[str, Any]:
    """What it takes to compile with these parsed options in a process that has no knob set."""
    if getattr(options, "ir_override", None) or knobs.compilation.override:
        message = "ir_override or TRITON_KERNEL_OVERRIDE may replace its kernel's code by a file's"
        raise CaptureError(message, user_line())
    chosen = _settings(options)
    usual = _settings(backend.parse_options({})) | _SET_BY_KNOBS
    changed = {name: value for name, value in chosen.items() if value != usual[name]}
    return changed | {"num_warps": options.num_warps, "num_stages": options.num_stages}


def compiled_options(compiled: Any, backend: Any) -> dict[str, Any]:
    """The options that a kernel was compiled with, as keyword arguments of a launch."""
    names = {field.name for field in dataclasses.fields(backend.parse_options({}))}
    return {name: value for name, value in compiled.metadata._asdict().items() if name in names}


def _settings(options: Any) -> dict[str, Any]:
    """Each option as a plain value. The libraries that come with Triton are left out."""
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    packaged = Path(inspect.getfile(type(options))).parent / "lib"
    values["extern_libs"] = {
        name: os.fspath(path)
        for name, path in options.extern_libs
        if not _is_packaged(Path(path), packaged / Path(path).name)
    }
    return {name: list(it) if isinstance(it, tuple) else it for name, it in values.items()}


def _is_packaged(library: Path, ours: Path) -> bool:
    """Installations share Triton's cache, so a kernel may name the copy in one that is gone."""
    is_in_triton = library.parts[-5:] == ours.parts[-5:] and ours.exists()
    return is_in_triton and (not library.exists() or filecmp.cmp(library, ours))
