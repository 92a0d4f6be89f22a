"""Calling a function in a child process, where a crash in C++ does no harm.

A process with one thread forks, which takes milliseconds. One with more cannot fork safely, so it
starts a server once, and the server forks for it.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
Send = Callable[[object], None]

SPARE_MEMORY_BYTES = 4 << 30
"""What a child may allocate beyond what it inherits."""
_LIBC = ctypes.CDLL(None)
_MFD_CLOEXEC = _PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Crash:
    """The child died, or raised, before it answered."""

    cause: str

    @property
    def out_of_time(self) -> bool:
        return self.cause in ("SIGXCPU", "SIGKILL")


def call_isolated(
    function: Callable[..., Result], *arguments: Any, cpu_seconds: int
) -> Result | Crash:
    """`function(*arguments)` in a child. The function and its result must be picklable."""
    call = _call_forked if len(os.listdir("/proc/self/task")) == 1 else _server.call
    answer: Result | Crash = call(function, arguments, cpu_seconds)
    return answer


def run_forked(body: Callable[[Send], int]) -> tuple[int, bytes]:
    """Run `body` in a child that ends with this process, and that can send it values.

    Gives the exit code, which is negative for a signal, and the last value sent, pickled.
    """
    # Some builds of Python lack `os.memfd_create`.
    with open(_LIBC.memfd_create(b"opt-fuse", _MFD_CLOEXEC), "w+b") as mailbox:

        def send(value: object) -> None:
            mailbox.seek(0)
            pickle.dump(value, mailbox)
            mailbox.truncate()

        child = os.fork()
        if child == 0:
            try:
                _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                os._exit(body(send))
            finally:
                os._exit(1)
        try:
            status = os.waitpid(child, 0)[1]
        except ChildProcessError:  # The application ignores SIGCHLD, so only the value can tell.
            status = 0
        except BaseException:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
            raise
        mailbox.seek(0)
        return os.waitstatus_to_exitcode(status), mailbox.read()


def describe_exit(code: int) -> str:
    return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def _call_forked(function: Callable[..., Any], arguments: tuple[Any, ...], cpu_seconds: int) -> Any:
    def body(send: Send) -> int:
        _confine(cpu_seconds)
        send(function(*arguments))
        return 0

    code, answer = run_forked(body)
    return Crash(describe_exit(code)) if code or not answer else pickle.loads(answer)


def _confine(cpu_seconds: int) -> None:
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for kind, wanted in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, cpu_seconds),
        (resource.RLIMIT_AS, mapped + SPARE_MEMORY_BYTES),
    ):
        soft, hard = resource.getrlimit(kind)
        if soft == resource.RLIM_INFINITY or wanted < soft:
            resource.setrlimit(kind, (wanted, hard))


class _Server:
    """A single-threaded Python that forks on request. It ends when its input does."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, *request: object) -> Any:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = self._start()
            assert self._process.stdin and self._process.stdout
            try:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                return pickle.load(self._process.stdout)
            except BaseException as error:
                self.stop()  # Its next answer would belong to this request.
                if isinstance(error, EOFError | BrokenPipeError):
                    raise ChildProcessError(
                        f"the process that screens input, run with {sys.executable}, has ended"
                    ) from None
                raise

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        program = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"
        return subprocess.Popen(
            [sys.executable, "-c", program, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )


def _serve() -> None:
    # Standard output moves aside, so that nothing an import prints is taken for an answer.
    with open(0, "rb") as requests, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while requests.peek(1):
            pickle.dump(_call_forked(*pickle.load(requests)), answers)
            answers.flush()


_server = _Server()
atexit.register(_server.stop)
os.register_at_fork(after_in_child=_server.forget)
