"""Runs the command in a child, so that even a crash in C++ ends in an error and a reproducer."""

from __future__ import annotations

import functools
import pickle
import signal
import sys
from collections.abc import Callable

from opt_fuse.support.isolation import Send, describe_exit, run_forked

_INTERRUPTED = 128 + signal.SIGINT


def supervise(command: Callable[[Send], int], filename: str) -> int:
    """The command sends the `Reproducer` of each pass before it runs, and None after it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the exit code would be lost.
    try:
        code, announced = run_forked(functools.partial(_run_child, command))
    except KeyboardInterrupt:
        return _INTERRUPTED
    if code >= 0:
        return code
    if announced and (reproducer := pickle.loads(announced)):
        reproducer.report(f"crashed ({describe_exit(code)})")
    else:
        print(f"{filename}: error: opt-fuse was ended by {describe_exit(code)}", file=sys.stderr)
    return 1


def _run_child(command: Callable[[Send], int], announce: Send) -> int:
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
