"""Compares the compiled code of a program with that of its optimized form, on an emulator."""

import dataclasses
import functools
from unittest import mock

from differential import mismatches, outputs
from opt_fuse.runtime.emulator import CORNERS, read_kernel
from opt_fuse.targets.compile import CompileError


def editing_assembly(edit):
    """A context in which each kernel's assembly goes through `edit` on its way to the emulator."""
    return mock.patch(
        "opt_fuse.runtime.emulation.read_kernel", lambda text: read_kernel(edit(text))
    )


def compiles(program):
    """Whether Triton compiles the program, and its GPU has room to launch it."""
    try:
        return not any(launch.excess for launch in program.compile())
    except CompileError:
        return False


def emulated(program, arguments, settings=CORNERS[0]):
    """The outputs. Authors' kernels may load out of bounds, as many do in lanes that they drop."""
    settings = dataclasses.replace(settings, stray_loads=True)
    return outputs(
        functools.partial(program.run, executor="emulator", settings=settings), arguments
    )


def compiled_mismatches(original, optimized, arguments, corners=CORNERS):
    """Each broken guarantee, with the settings that break it."""
    return [
        f"with {settings}, {mismatch}"
        for settings in corners
        for mismatch in mismatches(
            emulated(original, arguments, settings),
            emulated(optimized, arguments, settings),
            optimized.guarantees,
        )
    ]
