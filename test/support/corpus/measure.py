"""Captures a chain, optimizes it, and reports what happened."""

import contextlib
import os
import re
import tempfile
from dataclasses import dataclass
from unittest import mock

from triton.compiler.errors import CompilationError

import opt_fuse
from compiled import compiled_mismatches
from differential import mismatches, outputs, refusals
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.frontends.capture import pretend_gpu
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.passes.registry import build_pass
from opt_fuse.targets.compile import CompileError
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.targets.retarget import UnsupportedOnTarget

VENDORS = ("h100", "mi350x")
"""One GPU of each vendor. Both have the kind of fp8 that these packages write."""


@contextlib.contextmanager
def importing_for(target):
    """These packages ask about the GPU when they are imported, and some keep a cache on disk."""
    cache = os.path.join(tempfile.gettempdir(), f"opt-fuse-flag-gems-{os.getuid()}")
    with (
        mock.patch.dict(os.environ, GEMS_VENDOR="nvidia", FLAGGEMS_CACHE_DIR=cache),
        mock.patch("torch.utils._triton.has_triton", return_value=True),
        pretend_gpu(gpu_named(target)),
    ):
        yield


def capture(chain, data, target=VENDORS[0]):
    """The chain's program, and its arguments."""
    if "bitsandbytes" in chain.packages:
        import bitsandbytes  # noqa: F401  Told of a GPU, it would load its CUDA library.
    with importing_for(VENDORS[0]):
        function, arguments = chain.build(data)
        return opt_fuse.capture(function, *arguments, target=target), arguments


def raise_launches(program):
    """How many of a program's launches raise."""
    module = clone_module(program.module)
    run_pipeline(module, [build_pass("raise-kernels")])
    return program.launch_count - len(HostFunction.find(module).launches)


@dataclass
class Outcome:
    original: opt_fuse.Program
    optimized: opt_fuse.Program
    raised: int
    mismatches: list
    identical: bool
    """Whether the bits are the same, even where a bound would do."""

    @property
    def refusals(self):
        return refusals(self.optimized)


def measure(chain, data, fusion="always"):
    original, arguments = capture(chain, data)
    optimized = original.optimize(fusion)
    expected, actual = outputs(original.run, arguments), outputs(optimized.run, arguments)
    return Outcome(
        original,
        optimized,
        raise_launches(original),
        mismatches(expected, actual, optimized.guarantees),
        identical=not mismatches(expected, actual, []),
    )


class DoesNotCompile(Exception):
    """Stock Triton cannot build or launch a chain, as its authors wrote it, for some GPU."""


def _with_one_stage(program):
    text = re.sub(r"\bnum_stages = \d+", "num_stages = 1", str(program))
    return opt_fuse.parse(text).with_captured(program.captured)


def compare_compiled(chain, data, target, fusion="always"):
    """The optimized program, and how its compiled code differs from the original's."""
    try:
        original, arguments = capture(chain, data, target)
        if any(launch.excess for launch in original.compile()):
            # On the GPU, the autotuner would move on to a config that fits.
            original = _with_one_stage(original)
        excesses = [launch.excess for launch in original.compile() if launch.excess]
    except (CompilationError, CompileError, UnsupportedOnTarget) as error:
        raise DoesNotCompile(str(error).strip().splitlines()[-1]) from error
    if excesses:
        raise DoesNotCompile(excesses[0])
    optimized = original.optimize(fusion)
    return optimized, compiled_mismatches(original, optimized, arguments)


def spills(original, target, fusion="always"):
    """The bytes spilled by all launches, once the program is optimized for `target`."""
    return sum(launch.spill_bytes for launch in original.optimize(fusion, target).compile())
