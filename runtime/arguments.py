"""Check that tensors are what a program was captured for."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.host import Storage, View
from opt_fuse.dialects_ext.host_ops import same_layout
from opt_fuse.dialects_ext.numerics.formats import format_named
from opt_fuse.frontends.aliasing import overlapping
from opt_fuse.support.errors import OptFuseError


class ArgumentError(OptFuseError, ValueError):
    """A program was given tensors that differ from those that it was captured for."""


@dataclass(frozen=True)
class Placement:
    """Where a torch tensor or a NumPy array lies."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int | float, ...]
    """In elements. NumPy allows fractions of one."""
    device: str
    is_writable: bool = True


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """A torch tensor on any device as an array, also in the formats that torch cannot convert."""
    if not is_tensor(value):
        return np.asarray(value)
    bits = value.detach().view(getattr(sys.modules["torch"], f"int{8 * value.itemsize}"))
    return np.asarray(bits.cpu().numpy()).view(format_named(str(value.dtype)).numpy)


def as_real(value: Any) -> Any:
    """A program holds a complex tensor or array as real numbers, with a last axis of two."""
    if is_tensor(value):
        return sys.modules["torch"].view_as_real(value) if value.is_complex() else value
    is_complex = isinstance(value, np.ndarray) and np.iscomplexobj(value)
    return value[..., None].view(value.real.dtype) if is_complex else value


def as_complex(value: Any) -> Any:
    """The inverse of `as_real`."""
    if is_tensor(value):
        return sys.modules["torch"].view_as_complex(value)
    return value.view(f"c{2 * value.itemsize}")[..., 0]


def placement_of(value: Any) -> Placement | None:
    if isinstance(value, np.ndarray):
        size = value.itemsize
        strides = tuple(step / size if step % size else step // size for step in value.strides)
        name = value.dtype.name if value.dtype.isnative else value.dtype.str
        return Placement(
            value.ctypes.data, name, value.shape, strides, "cpu", value.flags.writeable
        )
    if is_tensor(value):
        name = str(value.dtype).removeprefix("torch.")
        return Placement(value.data_ptr(), name, (*value.shape,), value.stride(), str(value.device))
    return None


class Parameters:
    """What a host function assumes about its arguments."""

    def __init__(self, arguments: Mapping[Any, View], written: Collection[Storage]) -> None:
        self.views, values = list(arguments.values()), list(arguments)
        self.written = [index for index, view in enumerate(self.views) if view.storage in written]
        """The positions of the arguments whose memory the program may change."""
        self.sizes = [view.end - view.offset for view in self.views]
        self.roots = {view.storage: values.index(view.storage.root) for view in self.views}
        """For each storage, the argument at whose first element it starts."""

    def check(self, tensors: Sequence[Any]) -> None:
        """Raise `ArgumentError` unless the program is valid for these tensors or arrays."""
        if len(tensors) != len(self.views):
            raise ArgumentError(f"the program takes {len(self.views)} tensors, not {len(tensors)}")
        placements = [self._check_one(position, each) for position, each in enumerate(tensors)]
        if len(devices := {each.device for each in placements}) > 1:
            raise ArgumentError(f"the arguments are on {' and '.join(sorted(devices))}")
        self._check_aliasing([each.address for each in placements])

    def _check_one(self, position: int, tensor: Any) -> Placement:
        view, given = self.views[position], placement_of(tensor)
        if given is None:
            fault = f"has type {type(tensor).__name__}, and is not a torch tensor or a NumPy array"
        elif given.device == "meta":
            fault = "is a meta tensor, which has no values"
        elif given.dtype != view.format.torch_name:
            fault = f"is {given.dtype}, but the program is for {view.format.torch_name}"
        elif given.shape != view.shape:
            fault = f"has shape {list(given.shape)}, but the program is for {list(view.shape)}"
        elif not same_layout(view.shape, given.strides, view.strides):
            fault = f"has strides {given.strides}, but the program is for {view.strides}"
        elif self.sizes[position] and given.address % view.alignment:
            fault = f"is not aligned to {view.alignment} bytes, as the program assumes"
        elif position in self.written and not given.is_writable:
            fault = "is read-only, but the program writes it"
        else:
            return given
        raise ArgumentError(f"argument {position} {fault}")

    def _check_aliasing(self, addresses: Sequence[int]) -> None:
        for position, view in enumerate(self.views):
            root = self.roots[view.storage]
            if self.sizes[position] and addresses[position] - addresses[root] != view.offset:
                raise ArgumentError(
                    f"argument {position} must alias argument {root}, starting {view.offset} bytes"
                    " into it, as it did at capture"
                )
        # Arguments that are only read may overlap as they like.
        for group in overlapping(addresses, self.sizes):
            positions = [position for position, _ in group]
            for written in (position for position in positions if position in self.written):
                for other in positions:
                    if self.views[other].storage != self.views[written].storage:
                        raise ArgumentError(
                            f"arguments {written} and {other} alias, and the program writes"
                            f" argument {written}; at capture they did not share memory"
                        )
