"""Random inputs for a program, as NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.runtime.arguments import Parameters
from opt_fuse.runtime.host_evaluator import Array, array_in, check_size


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
