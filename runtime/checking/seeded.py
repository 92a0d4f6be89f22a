"""Random inputs for a program, as NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np

from opt_fuse.dialects_ext.host import ALIGNMENT, GATHERS, Storage, View
from opt_fuse.runtime.arguments import Parameters
from opt_fuse.runtime.host_evaluator import Array, array_in, bytes_at, check_size
from opt_fuse.runtime.host_plan import TorchStep, XlaStep
from opt_fuse.runtime.program import Program

Values = Literal["normal values", "ties and zeros", "NaN and infinities"]

_FEWEST_FOR_EDGES = 32
"""A smaller tensor is likely a scale or the like, and one zero in it would blank every output."""

_LARGEST = 127 / 16
"""As a row's maximum it gives int8 codes a step of 1/16, so that odd multiples of 1/32 are ties."""


def may_take_indices(optimized: Program) -> bool:
    """Whether data may become addresses. In a launch that was raised, that takes a gather."""
    with optimized.lock:
        if any(GATHERS in launch.op.attributes for launch in optimized.host.launches):
            return True
    if any(
        each.pass_name == "raise-kernels" and each.kind == "missed" for each in optimized.remarks
    ):
        return True
    return any(isinstance(step, TorchStep | XlaStep) for step in optimized.host_plan.steps)


def kinds_of_values(parameters: Parameters, indices: bool) -> list[Values]:
    """The data to check a program on. An address made of a NaN could be anywhere."""
    if not any(map(_takes_edges, parameters.views)):
        return ["normal values"]
    if indices:
        return ["normal values", "ties and zeros"]
    return ["normal values", "ties and zeros", "NaN and infinities"]


def seeded_arrays(
    parameters: Parameters, seed: int = 0, indices: bool = False, values: Values = "normal values"
) -> list[Array]:
    """Arrays with the layout, alignment and aliasing that a program takes.

    Floats are as `values` says, and integers use all their bits. With `indices`, integers wider
    than a byte are 0 instead, which is safe where a kernel makes addresses of them.
    """
    check_size(parameters.roots)
    generator = np.random.default_rng(seed)
    memories = {storage: _zeroed(storage) for storage in parameters.roots}
    for position, view in enumerate(parameters.views):
        # The whole span: a broadcast or overlapping layout cannot be set element by element.
        span: Any = memories[view.storage][view.offset : view.end]
        element = view.format
        if element.is_float:
            floats = generator.standard_normal(len(span) // element.bytes, np.float32)
            floats = with_edges(floats, parameters, position, values, seed)
            is_unsigned = element.mantissa_bits == 0
            with np.errstate(invalid="ignore"):
                span.view(element.numpy)[:] = np.abs(floats) if is_unsigned else floats
        elif element.bytes == 1 or not indices:
            span[:] = generator.integers(
                2 if element.bits == 1 else 256, size=len(span), dtype="u1"
            )
    return [array_in(memories[view.storage], view) for view in parameters.views]


def with_edges(
    normal: Any, parameters: Parameters, position: int, values: Values, seed: int
) -> Any:
    """Make `values` of the normal ones that span an argument, in a flat f32 array or tensor."""
    view = parameters.views[position]
    if values == "normal values" or not _takes_edges(view):
        return normal
    generator = np.random.default_rng([seed, position])
    rows, length = math.prod(view.shape[:-1]), view.shape[-1]
    starts = [
        int(np.dot(np.unravel_index(row, view.shape[:-1] or (1,)), view.strides[:-1] or (0,)))
        for row in generator.choice(rows, min(rows, 3), replace=False)
    ]
    if values == "ties and zeros":
        # So few bits that sums of some thousand such values, or of their products, are exact.
        coarse = (normal * 32).round() / 32
        coarse[abs(normal) < 1 / 8] = 0
        coarse[normal > 2.5] = _LARGEST
        coarse[normal < -2.5] = -_LARGEST
        if rows > 1:
            stride = view.strides[-1]
            coarse[starts[0] : starts[0] + (length - 1) * stride + 1 : max(stride, 1)] = 0
        return coarse
    # Each spoils a row, or a column of a product. In a shared vector it would spoil them all.
    is_first = not any(map(_takes_edges, parameters.views[:position]))
    specials = generator.permutation([math.nan, math.inf, -math.inf]).tolist()
    for start, special in zip(starts[: max(rows // 2, is_first)], specials, strict=False):
        normal[start + int(generator.integers(length)) * view.strides[-1]] = special
    return normal


def copied_arrays(
    parameters: Parameters, inputs: Sequence[Array], positions: Collection[int]
) -> list[Array]:
    """The inputs, with copies of those at `positions` and of all that share memory with them."""
    memories = {}
    for storage in {parameters.views[position].storage for position in positions}:
        root = inputs[parameters.roots[storage]]
        memories[storage] = _zeroed(storage)
        memories[storage][:] = bytes_at(root.ctypes.data, storage.bytes, root)
    return [
        array_in(memories[view.storage], view) if view.storage in memories else given
        for view, given in zip(parameters.views, inputs, strict=True)
    ]


def _takes_edges(view: View) -> bool:
    return view.format.is_float and math.prod(view.shape) >= _FEWEST_FOR_EDGES


def _zeroed(storage: Storage) -> Array:
    spare = np.zeros(storage.bytes + ALIGNMENT, np.uint8)
    start = (storage.alignment - spare.ctypes.data) % ALIGNMENT
    return spare[start : start + storage.bytes]
