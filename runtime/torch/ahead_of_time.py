"""`opt_fuse.precompile`: compile for a list of sizes before the first request."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm.auto import tqdm

from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.torch.replays import POSTPONED

Size = TypeVar("Size")


def precompile(
    call: Callable[[Size], object],
    sizes: Iterable[Size],
    *,
    jobs: int | None = None,
    progress: bool = True,
) -> None:
    """Warm up every decorated function and compiled model that `call(size)` reaches.

    It calls twice with each size. The first calls run unfused while `jobs` threads compile what
    they recorded, and the second ones load and check the results.
    """
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise ValueError(f"jobs must be a positive integer, not {jobs!r}")
    sizes = list(sizes)
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)), "opt-fuse")
    pending: list[list[Future[None]]] = []

    def postpone(original: Program, passes: dict[str, Any], is_checked: bool) -> None:
        pending[-1].append(pool.submit(_compile, original, passes, is_checked))

    with tqdm(total=2 * len(sizes), desc="opt-fuse", unit="call", disable=not progress) as bar:
        token = POSTPONED.set(postpone)
        try:
            for size in sizes:
                pending.append([])
                call(size)
                bar.update()
            POSTPONED.set(None)
            for size, futures in zip(sizes, pending, strict=True):
                for future in futures:
                    future.result()
                call(size)
                bar.update()
        finally:
            POSTPONED.reset(token)
            pool.shutdown(cancel_futures=True)


def _compile(original: Program, passes: dict[str, Any], is_checked: bool) -> None:
    """Fill the caches. The second call meets any fault again, and reports it as usual."""
    with contextlib.suppress(Exception):
        optimize_cached(original, **passes).compile()
        if is_checked:
            original.compile()
        if is_checked and passes["fusion"] == "auto":
            optimize_cached(original, **passes, plain=True).compile()
