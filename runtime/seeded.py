"""Random inputs for a program, as NumPy arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.runtime.arguments import Parameters
from opt_fuse.runtime.host_evaluator import Array, array_in, check_size

if TYPE_CHECKING:
    from opt_fuse.runtime.program import Program


def may_take_indices(optimized: Program) -> bool:
    """Whether data may become addresses. It cannot in a launch that was raised."""
    if any(
        each.pass_name == "raise-kernels" and each.kind == "missed" for each in optimized.remarks
    ):
        return True
    return any(op.name in ("fuse.torch", "fuse.xla") for op in optimized.host.ops)


def seeded_arrays(parameters: Parameters, seed: int = 0, indices: bool = False) -> list[Array]:
    """Arrays with the layout, alignment and aliasing that a program takes.

    Floats are normal, and integers use all their bits. With `indices`, integers wider than a byte
    are 0 instead, which is safe where a kernel makes addresses of them.
    """
    check_size(parameters.roots)
    generator = np.random.default_rng(seed)
    memories = {}
    for storage in parameters.roots:
        spare = np.zeros(storage.bytes + ALIGNMENT, np.uint8)
        start = (storage.alignment - spare.ctypes.data) % ALIGNMENT
        memories[storage] = spare[start : start + storage.bytes]
    for view in parameters.views:
        # The whole span: a broadcast or overlapping layout cannot be set element by element.
        span: Any = memories[view.storage][view.offset : view.end]
        element = view.format
        if element.is_float:
            values = generator.standard_normal(len(span) // element.bytes, np.float32)
            is_unsigned = element.mantissa_bits == 0
            span.view(element.numpy)[:] = np.abs(values) if is_unsigned else values
        elif element.bytes == 1 or not indices:
            span[:] = generator.integers(
                2 if element.bits == 1 else 256, size=len(span), dtype="u1"
            )
    return [array_in(memories[view.storage], view) for view in parameters.views]
