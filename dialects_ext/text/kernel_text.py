"""The text of a kernel, remembered: each new batch size of a program has the same kernels again."""

from __future__ import annotations

import hashlib
import io

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.support.caches import BoundedCache

_texts = BoundedCache[str](1 << 24, weight=len)


def kernel_text(kernel: ir.Operation, locations: bool = False) -> str:
    """It is found by the kernel's bytecode, which is written several times faster than its text."""
    kernel.write_bytecode(bytecode := io.BytesIO())
    key = hashlib.sha256(bytecode.getbuffer()).digest(), locations
    return _texts.get(key) or _texts.put(
        key, kernel.get_asm(use_local_scope=True, enable_debug_info=locations)
    )
