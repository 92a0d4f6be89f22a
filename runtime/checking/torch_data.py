"""Inputs and outputs for running an optimized program beside its original, on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from opt_fuse.dialects_ext.host import ALIGNMENT, span
from opt_fuse.runtime.arguments import Parameters
from opt_fuse.runtime.arguments import to_numpy as to_numpy  # Released under this module.
from opt_fuse.runtime.checking.seeded import Values, seeded_arrays, with_edges
from opt_fuse.runtime.host_evaluator import bytes_at
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.torch.calls import bytes_from, copied_storage, torch_dtype, view_from

Runner = Callable[..., list[torch.Tensor]]


def seeded_inputs(
    program: Program,
    device: torch.device | str = "cpu",
    seed: int = 0,
    indices: bool = False,
    values: Values = "normal values",
) -> list[torch.Tensor]:
    """`seeded_arrays`, as torch tensors on a device."""
    parameters = program.parameters
    arrays = seeded_arrays(parameters, seed, indices, values)
    inputs = _in_new_storages(parameters, torch.device(device))
    for storage, root in parameters.roots.items():
        data = bytes_at(arrays[root].ctypes.data, storage.bytes, arrays[root])
        bytes_from(inputs[root], storage.bytes).copy_(torch.from_numpy(data))
    return inputs


def copied_inputs(
    parameters: Parameters, inputs: Sequence[torch.Tensor], positions: Collection[int]
) -> list[torch.Tensor]:
    """The inputs, with copies of those at `positions` and of all that share memory with them."""
    copies = list(inputs)
    for storage in {parameters.views[position].storage for position in positions}:
        root = inputs[parameters.roots[storage]]
        # A kernel may reach past a view, into the rest of its storage.
        base, start = copied_storage(root), root.storage_offset() * root.itemsize
        for position, view in enumerate(parameters.views):
            if view.storage == storage:
                layout = torch_dtype(view.format), view.shape, view.strides
                copies[position] = view_from(base, start + view.offset, *layout)
    return copies


def with_random_floats(
    parameters: Parameters, inputs: Sequence[torch.Tensor], values: Values = "normal values"
) -> list[torch.Tensor]:
    """The inputs with seeded values in place of the floats. Integers may be indices, and stay."""
    exact = {view.storage for view in parameters.views if not view.format.is_float}
    floats = [index for index, view in enumerate(parameters.views) if view.storage not in exact]
    copies = copied_inputs(parameters, inputs, floats)
    for position in floats:
        tensor = copies[position]
        count = span(tensor.shape, tensor.stride())
        generator = torch.Generator(tensor.device).manual_seed(position)
        normal = torch.randn(count, generator=generator, device=tensor.device)
        drawn = with_edges(normal, parameters, position, values, seed=0)
        view_from(tensor, 0, tensor.dtype, (count,), (1,)).copy_(drawn)
    return copies


def _in_new_storages(parameters: Parameters, device: torch.device) -> list[torch.Tensor]:
    """A tensor for each parameter, in zeroed memory."""
    bases = {}
    for storage in parameters.roots:
        start = storage.alignment % ALIGNMENT
        bases[storage] = torch.zeros(start + storage.bytes, dtype=torch.uint8, device=device)[
            start:
        ]
    return [
        view_from(
            bases[view.storage], view.offset, torch_dtype(view.format), view.shape, view.strides
        )
        for view in parameters.views
    ]
