"""Applies the legalize passes inside every Triton compile of this process."""

from __future__ import annotations

import functools
import hashlib
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from opt_fuse.dialects_ext.text import shim
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.passes.framework import Pass
from opt_fuse.passes.legalize_bf16_div import LegalizeBf16Div
from opt_fuse.passes.legalize_round_even import LegalizeRoundEven
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.passes.remarks import Remark
from opt_fuse.runtime.disk_cache import compiler_digest
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets import triton_internals

_WORTH_READING = re.compile(r"divf|roundeven|rint|nearbyint")
_lock = threading.RLock()
_active: list[Legalization] = []
"""The last one applies."""
_restore: list[tuple[Any, str, Any]] = []


class Legalization:
    """The hook, from its creation until `remove()` or the end of a `with` block."""

    def __init__(self, inline_asm: bool) -> None:
        self.passes = [LegalizeBf16Div(inline_asm), LegalizeRoundEven(inline_asm)]
        self.key = hashlib.sha256(f"{self.passes}{compiler_digest()}".encode()).hexdigest()
        self.remarks: list[Remark] = []
        """From the kernels compiled so far. One that came from Triton's cache leaves none."""
        with _lock:
            if not _active:
                _install()
            _active.append(self)

    def remove(self) -> None:
        """Later launches use stock Triton's binaries again."""
        with _lock:
            if self in _active:
                _active.remove(self)
            while _restore and not _active:
                setattr(*_restore.pop())

    def __enter__(self) -> Legalization:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def wrap_stages(
        self, stages: dict[str, Callable[..., Any]], target: str, flushes: bool = False
    ) -> None:
        """In a kernel that `flushes` subnormals, a product with a reciprocal is no quotient."""
        make_ttir, make_ttgir = stages["ttir"], stages["ttgir"]
        passes = [each for each in self.passes if not flushes or each.name != "legalize-bf16-div"]

        @functools.wraps(make_ttir)  # Capture unwraps it, to record what the author wrote.
        def first(module: Any, metadata: Any) -> Any:
            done.append(True)
            return self._legalized(make_ttir(module, metadata), target, passes)

        def second(module: Any, metadata: Any) -> Any:
            # A `.ttir` file starts here.
            return make_ttgir(module if done else self._legalized(module, target, passes), metadata)

        done: list[bool] = []
        stages.update(ttir=first, ttgir=second)

    def _legalized(self, triton_module: Any, target: str, passes: Sequence[Pass]) -> Any:
        text = str(triton_module)
        if not _WORTH_READING.search(text):
            return triton_module
        try:
            module = parse_module(shim.from_triton(text), trusted=True)
            report = run_pipeline(module, passes, target)
        except OptFuseError as error:
            warnings.warn(f"opt-fuse leaves a kernel as it is: {error}", stacklevel=1)
            return triton_module
        self.remarks += report.remarks
        if not report.counters:
            return triton_module
        del module.operation.attributes["fuse.target"]
        text = shim.to_triton(module.operation.get_asm(enable_debug_info=True))
        return triton_internals.parse_module(text, triton_module.context)


def legalize_triton(*, inline_asm: bool = True) -> Legalization:
    """Make bf16 division and round-to-even exact and cheap in every kernel that Triton compiles.

    Call it once, or use it as a context manager. It applies to all threads. Triton's caches, in
    memory and on disk, keep the binaries made with it apart from those made without.
    """
    return Legalization(inline_asm)


def _install() -> None:
    earlier = triton_internals.knobs.runtime.add_stages_inspection_hook

    def current_key() -> str:
        return "".join(each.key for each in _active[-1:])

    def hook(*arguments: Any) -> tuple[str, str] | None:
        answer = earlier(*arguments) if earlier else ("", "")
        if not arguments:
            return f"{answer[0]}{current_key()}", f"{answer[1]}{current_key()}"
        backend, stages, options = arguments[:3]
        for legalization in _active[-1:] if "ttir" in stages else ():
            target = triton_internals.architecture_name(backend.target)
            legalization.wrap_stages(stages, target, getattr(options, "allow_flush_denorm", False))
        return None

    def keyed(make_key: Callable[..., str]) -> Callable[..., str]:
        return lambda *args, **kwargs: f"{make_key(*args, **kwargs)}{current_key()}"

    _replace(triton_internals.knobs.runtime, "add_stages_inspection_hook", hook)
    if shim.triton_version() < (3, 7):  # It does not ask the hook for a key.
        for owner, name in triton_internals.CACHE_KEY_FUNCTIONS:
            _replace(owner, name, keyed(getattr(owner, name)))


def _replace(owner: Any, name: str, value: Any) -> None:
    _restore.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)
