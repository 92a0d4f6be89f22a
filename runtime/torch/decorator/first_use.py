"""On a GPU, trust a fused program only after it has matched its original there."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from opt_fuse.runtime.checking import torch_data
from opt_fuse.runtime.checking.seeded import kinds_of_values, may_take_indices
from opt_fuse.runtime.checking.verification import Reference, on_device
from opt_fuse.runtime.devices import LaunchSite
from opt_fuse.runtime.disk_cache import cache_key
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.tuning.timing import time_calls
from opt_fuse.support.errors import OptFuseError
from opt_fuse.support.files import cache_folder, replace_file

NOISE = 0.03
"""The original must be faster by this share to be kept, since it costs the host more launches."""


class MismatchError(OptFuseError):
    """A fused program did not give its original's results."""


def verify(
    original: Program, fused: Program, fusion: str, inputs: Sequence[torch.Tensor], site: LaunchSite
) -> Program:
    """The program to use from now on. The inputs stay as they are. Raises `MismatchError`."""
    parameters = fused.parameters
    for data, trial in _trials(fused, inputs):
        if found := Reference(original, on_device(site.device), trial).mismatches(fused):
            saved = _save_reproducer(original, fusion, f"on {data}, {found[0]}")
            raise MismatchError(f"on {data} the fused kernels differ, in {found[0]}{saved}")
    if fusion != "auto" or not site.has_clock:
        return fused
    try:
        launchers = [each.launcher(site.device) for each in (original, fused)]
    except OptFuseError:
        return fused
    scratch = torch_data.copied_inputs(parameters, inputs, parameters.written)
    # A counter that the program advances would, if repeated, index beyond its table.
    counters = [each for each in parameters.written if not inputs[each].is_floating_point()]

    def repeat(run: torch_data.Runner) -> None:
        for position in counters:
            scratch[position].copy_(inputs[position])
        run(*scratch)

    before, after = time_calls(site, [functools.partial(repeat, run) for run in launchers])
    return original if before < after * (1 - NOISE) else fused


def _trials(
    fused: Program, inputs: Sequence[torch.Tensor]
) -> Iterator[tuple[str, Sequence[torch.Tensor]]]:
    yield "its arguments", inputs
    # A server warms up on zeros or on uninitialised memory, which would hide most faults.
    for values in kinds_of_values(fused.parameters, may_take_indices(fused)):
        name = "random values" if values == "normal values" else values
        yield name, torch_data.with_random_floats(fused.parameters, inputs, values)


def _save_reproducer(original: Program, fusion: str, fault: str) -> str:
    path = Path(cache_folder(), "reproducers", f"{cache_key(original, fusion=fusion)[:16]}.mlir")
    header = f"// {fault}\n// fuse-run --check --fusion={fusion} {path.name}\n"
    with contextlib.suppress(OSError, OptFuseError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, header + str(original))
        return f"; {path} reproduces it"
    return ""
