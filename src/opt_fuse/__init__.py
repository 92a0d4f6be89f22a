"""Fewer, faster Triton kernels that give the same bits."""

import importlib
from typing import TYPE_CHECKING, Any

from opt_fuse import _moved as _moved

if TYPE_CHECKING:
    from opt_fuse.frontends.capture import CaptureError as CaptureError
    from opt_fuse.frontends.capture import pretend_gpu as pretend_gpu
    from opt_fuse.runtime.arguments import ArgumentError as ArgumentError
    from opt_fuse.runtime.compile_hook import legalize_triton as legalize_triton
    from opt_fuse.runtime.program import Program as Program
    from opt_fuse.runtime.program import capture as capture
    from opt_fuse.runtime.program import load as load
    from opt_fuse.runtime.program import parse as parse
    from opt_fuse.runtime.torch.ahead_of_time import precompile as precompile
    from opt_fuse.runtime.torch.decorator import fuse as fuse
    from opt_fuse.runtime.torch.descriptions import describe_op as describe_op
    from opt_fuse.runtime.torch.eager import evaluate_launches as evaluate_launches
    from opt_fuse.runtime.torch.explanation import explain as explain
    from opt_fuse.runtime.torch.replays import FallbackWarning as FallbackWarning
    from opt_fuse.runtime.torch.replays import HostTimeWarning as HostTimeWarning
    from opt_fuse.runtime.tuning.calibration import calibrate as calibrate
    from opt_fuse.runtime.tuning.tuner import tune as tune
    from opt_fuse.support.errors import InvalidProgram as InvalidProgram
    from opt_fuse.support.errors import OptFuseError as OptFuseError
    from opt_fuse.targets.cost.ranking import rank_tiles as rank_tiles
    from opt_fuse.targets.gpus import add_gpus as add_gpus
    from opt_fuse.targets.tiles import Tile as Tile

_MODULE_OF = {
    "ArgumentError": "runtime.arguments",
    "CaptureError": "frontends.capture",
    "FallbackWarning": "runtime.torch.replays",
    "HostTimeWarning": "runtime.torch.replays",
    "InvalidProgram": "support.errors",
    "OptFuseError": "support.errors",
    "Program": "runtime.program",
    "Tile": "targets.tiles",
    "add_gpus": "targets.gpus",
    "calibrate": "runtime.tuning.calibration",
    "capture": "runtime.program",
    "describe_op": "runtime.torch.descriptions",
    "evaluate_launches": "runtime.torch.eager",
    "explain": "runtime.torch.explanation",
    "legalize_triton": "runtime.compile_hook",
    "fuse": "runtime.torch.decorator",
    "load": "runtime.program",
    "parse": "runtime.program",
    "precompile": "runtime.torch.ahead_of_time",
    "pretend_gpu": "frontends.capture",
    "rank_tiles": "targets.cost.ranking",
    "tune": "runtime.tuning.tuner",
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
