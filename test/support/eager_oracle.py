"""Compares what opt-fuse emits for torch operators with eager torch itself."""

from dataclasses import dataclass

import numpy as np
import torch

import opt_fuse
from differential import mismatches, outputs
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.passes.framework import Policy
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.select_tiles import SelectTiles


@dataclass(frozen=True)
class Outcome:
    status: str
    """`exact`, `bounded`, `stays` with torch, `invalid` in eager, or `wrong`."""
    detail: str = ""
    operators: frozenset = frozenset()
    """The overloads that gave way to a kernel."""


def emitted(program):
    """Optimized so that even an operator that merges with nothing becomes a kernel."""
    forced = SelectTiles(Policy.ALWAYS, retile=True)
    passes = [forced if each.name == forced.name else each for each in default_pipeline("always")]
    module = clone_module(program.module)
    return opt_fuse.Program(module, run_pipeline(module, passes).remarks, program.captured)


def operators_of(program):
    return [op.attributes["op"].value for op in program.host.ops if op.name == "fuse.torch"]


def against_eager(function, arguments, executor="auto", target=None, each_element=False):
    """Run a function in eager on its tensors' device, and as kernels on the executor.

    With `each_element`, a bounded float must also be within a few units of its own value.
    """
    try:
        expected = outputs(function, arguments)
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
        return Outcome("invalid", str(error))
    try:
        original = opt_fuse.capture(function, *arguments, target=target)
    except opt_fuse.CaptureError as error:
        return Outcome("stays", str(error))
    program = emitted(original)
    if left := operators_of(program):
        said = [str(each) for each in program.remarks if each.kind == "missed"]
        return Outcome("stays", "; ".join(said or left))
    if executor == "evaluator":
        arguments = on_cpu(arguments)
    actual = outputs(lambda *given: program.run(*given, executor=executor), arguments)
    guarantees = program.guarantees
    faults = list(map(str, mismatches(expected, actual, guarantees)))
    if each_element and not faults:
        faults = list(filter(None, (_far_elements(expected[key], actual[key]) for key in expected)))
    status = "wrong" if faults else "exact" if all(g.exact for g in guarantees) else "bounded"
    return Outcome(status, "; ".join(faults), frozenset(operators_of(original)))


def on_cpu(tensors):
    """With the same layouts. None of them may share memory."""
    return [
        torch.empty(0, dtype=each.dtype).set_(
            each.untyped_storage().cpu(), each.storage_offset(), each.shape, each.stride()
        )
        for each in tensors
    ]


_UNITS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-19, "float64": 2.0**-48}
_FLOOR = {"float64": 2.0**-48}
"""What is left where a formula cancels, as `1 + erf(x)` does. Other types compute in f32."""


def _far_elements(expected, actual):
    """A huge value widens its row's bound, and so would hide a wrong formula."""
    if (unit := _UNITS.get(expected.dtype.name)) is None:
        return ""
    floor = _FLOOR.get(expected.dtype.name, 2.0**-19)
    with np.errstate(all="ignore"):
        want, got = expected.astype(np.float64), actual.astype(np.float64)
        far = ~np.isclose(got, want, rtol=unit, atol=floor, equal_nan=True)
    if not far.any():
        return ""
    at = tuple(map(int, np.argwhere(far)[0]))
    return f"{far.sum()} elements are far: at {list(at)} expected {want[at]}, got {got[at]}"
