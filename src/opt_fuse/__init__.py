"""Fewer, faster Triton kernels that give the same bits."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opt_fuse.dialects_ext.errors import InvalidProgram as InvalidProgram
    from opt_fuse.dialects_ext.errors import OptFuseError as OptFuseError
    from opt_fuse.frontends.capture import CaptureError as CaptureError
    from opt_fuse.frontends.capture import pretend_gpu as pretend_gpu
    from opt_fuse.runtime.arguments import ArgumentError as ArgumentError
    from opt_fuse.runtime.compile_hook import legalize_triton as legalize_triton
    from opt_fuse.runtime.decorator import FallbackWarning as FallbackWarning
    from opt_fuse.runtime.decorator import fuse as fuse
    from opt_fuse.runtime.eager import evaluate_launches as evaluate_launches
    from opt_fuse.runtime.program import Program as Program
    from opt_fuse.runtime.program import capture as capture
    from opt_fuse.runtime.program import load as load
    from opt_fuse.runtime.program import parse as parse
    from opt_fuse.runtime.tuner import tune as tune
    from opt_fuse.targets.gpus import add_gpus as add_gpus
    from opt_fuse.targets.ranking import rank_tiles as rank_tiles
    from opt_fuse.targets.tiles import Tile as Tile

_MODULE_OF = {
    "ArgumentError": "runtime.arguments",
    "CaptureError": "frontends.capture",
    "FallbackWarning": "runtime.decorator",
    "InvalidProgram": "dialects_ext.errors",
    "OptFuseError": "dialects_ext.errors",
    "Program": "runtime.program",
    "Tile": "targets.tiles",
    "add_gpus": "targets.gpus",
    "capture": "runtime.program",
    "evaluate_launches": "runtime.eager",
    "legalize_triton": "runtime.compile_hook",
    "fuse": "runtime.decorator",
    "load": "runtime.program",
    "parse": "runtime.program",
    "pretend_gpu": "frontends.capture",
    "rank_tiles": "targets.ranking",
    "tune": "runtime.tuner",
}
"""Each public name is imported on first use, so that the tools load neither torch nor Triton."""

__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'opt_fuse' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"opt_fuse.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
