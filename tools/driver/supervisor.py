"""Runs the command in a child, so that even a crash in C++ ends in an error and a reproducer."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import BinaryIO

from opt_fuse.support.isolation import describe_status

Announce = Callable[[object], None]
"""Tells the supervisor the `Reproducer` of the pass about to run, or None between passes."""

_INTERRUPTED = 128 + signal.SIGINT
_PR_SET_PDEATHSIG = 1


def supervise(command: Callable[[Announce], int], filename: str) -> int:
    with open(os.memfd_create("opt-fuse"), "w+b") as journal:
        child = os.fork()
        if child == 0:
            os._exit(_run_child(command, journal))
        try:
            status = os.waitpid(child, 0)[1]
        except KeyboardInterrupt:
            return _INTERRUPTED
        if os.WIFEXITED(status):
            return os.WEXITSTATUS(status)
        journal.seek(0)
        announced = journal.read()
    cause = describe_status(status)
    if announced and (reproducer := pickle.loads(announced)):
        reproducer.report(f"crashed ({cause})")
    else:
        print(f"{filename}: error: opt-fuse was ended by {cause}", file=sys.stderr)
    return 1


def _run_child(command: Callable[[Announce], int], journal: BinaryIO) -> int:
    def announce(reproducer: object) -> None:
        journal.seek(0)
        pickle.dump(reproducer, journal)
        journal.truncate()

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        status = command(announce)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As when the output goes to `head`.
        return 128 + signal.SIGPIPE
    except BaseException as error:
        print(f"opt-fuse: error: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
