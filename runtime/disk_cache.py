"""Optimized programs, kept on disk between processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import os
from pathlib import Path
from typing import Any

from opt_fuse.dialects_ext.text.reader import parse_module, print_module
from opt_fuse.passes.remarks import Remark
from opt_fuse.runtime.program import Program
from opt_fuse.support.errors import OptFuseError, SourceLine
from opt_fuse.support.files import PACKAGE_FOLDER, cache_folder, replace_file
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.targets.store import Store
from opt_fuse.targets.strategies import strategies

FORMAT_VERSION = 1
MOST_ENTRIES = 4096
_COMPILER_FOLDERS = ("support", "dialects_ext", "passes", "targets")


def optimize_cached(program: Program, **options: Any) -> Program:
    """`program.optimize(**options)`, from the disk if some process has done that before.

    An entry appears in one step, so readers need no lock. One that is damaged is rebuilt, and a
    cache that cannot be written is only slower.
    """
    key = cache_key(program, **options)
    path = cache_folder() / "programs" / f"{key}.json"
    with contextlib.suppress(
        OSError, ValueError, TypeError, KeyError, RecursionError, OptFuseError
    ):
        return _read(path, key, program)
    optimized = program.optimize(**options)
    with contextlib.suppress(OSError, OptFuseError):
        _write(path, key, optimized)
    return optimized


def cache_key(program: Program, **options: Any) -> str:
    """A digest of all that the optimized program depends on."""
    with program.lock:
        text = print_module(program.module, debuginfo=True)
    gpu = gpu_named(program.target)
    card = [dataclasses.asdict(gpu), Store(gpu).stamp(), [type(each) for each in strategies()]]
    return _digest([FORMAT_VERSION, text, options, card, compiler_digest()])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


@functools.cache
def compiler_digest() -> str:
    """The version number would miss the edits in a checkout, so this reads the compiler itself."""
    digest = hashlib.sha256()
    for folder in _COMPILER_FOLDERS:
        for path in sorted(Path(PACKAGE_FOLDER, folder).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.name.encode() + path.read_bytes())
    versions = [importlib.import_module(name).__version__ for name in ("jaxlib", "triton")]
    return _digest([digest.hexdigest(), versions])


def _read(path: Path, key: str, original: Program) -> Program:
    entry = json.loads(path.read_bytes())
    body = entry["body"]
    if entry["version"] != FORMAT_VERSION or entry["sha256"] != _digest([key, body]):
        raise ValueError(f"{path} is damaged")
    remarks = [
        Remark(**fields | {"where": fields["where"] and SourceLine(**fields["where"])})
        for fields in body["remarks"]
    ]
    with contextlib.suppress(OSError):
        os.utime(path)
    return Program(parse_module(body["text"], trusted=True), remarks, original.captured)


def _write(path: Path, key: str, program: Program) -> None:
    remarks = [dataclasses.asdict(remark) for remark in program.remarks]
    body = {"text": print_module(program.module, debuginfo=True), "remarks": remarks}
    path.parent.mkdir(parents=True, exist_ok=True)
    entry = {"version": FORMAT_VERSION, "sha256": _digest([key, body]), "body": body}
    replace_file(path, json.dumps(entry))
    entries = list(path.parent.glob("*.json"))
    if len(entries) > MOST_ENTRIES:
        entries.sort(key=lambda each: each.stat().st_mtime)
        for oldest in entries[: len(entries) // 4]:
            oldest.unlink(missing_ok=True)
