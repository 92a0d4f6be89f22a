"""What a capture saw: buffers, and the ops that read and write them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import triton

from opt_fuse.dialects_ext.host import span
from opt_fuse.frontends.torch_internals import has_storage, storage_id
from opt_fuse.support.errors import OptFuseError, SourceLine
from opt_fuse.support.files import PACKAGE_FOLDER
from opt_fuse.support.nesting import leaves

_OWN_FOLDERS = ("frontends", "runtime", "targets", "support")
MACHINERY = (
    *(os.path.join(each.__path__[0], "") for each in (torch, triton)),
    *(os.path.join(PACKAGE_FOLDER, each, "") for each in _OWN_FOLDERS),
)
_KERNEL_LIBRARY = os.path.join(PACKAGE_FOLDER, "kernels", "")


class CaptureError(OptFuseError):
    """A function does something that a program cannot replay."""


@dataclass(eq=False)
class Buffer:
    """An input, or a storage that the function allocated."""

    storage: torch.UntypedStorage
    where: SourceLine | None = None
    whole: Ref = field(init=False)
    """The input itself, or the tensor that was allocated."""


@dataclass(frozen=True)
class Ref:
    """A tensor, without holding it: so its storage's use count tells who else does."""

    buffer: Buffer
    offset: int
    """In bytes from the start of the storage."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(buffer: Buffer, tensor: torch.Tensor) -> Ref:
        offset = int(tensor.storage_offset()) * tensor.element_size()
        return Ref(buffer, offset, tensor.dtype, tuple(tensor.shape), tensor.stride())

    @property
    def bytes(self) -> int:
        return span(self.shape, self.strides) * int(self.dtype.itemsize)

    @property
    def identity(self) -> tuple[Any, ...]:
        return storage_id(self.buffer.storage), self.offset, self.dtype, self.shape, self.strides

    @property
    def address(self) -> int:
        """A meta storage has none, so each gets a far-off one of its own."""
        storage = self.buffer.storage
        return int(storage.data_ptr() or storage_id(storage) << 48) + self.offset

    def tensor(self) -> torch.Tensor:
        storage = self.buffer.storage
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset // self.dtype.itemsize, self.shape, self.strides)


def is_plain_tensor(value: Any) -> bool:
    """Whether a value is a strided tensor with memory of its own, not a wrapper of others."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and has_storage(value)
        and not (value.is_nested or value.is_neg())
    )


def tensor_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors in a call's arguments, lists and dicts included, in the order of a program's."""
    return [each for each in leaves((args, kwargs), torch.Tensor) if is_plain_tensor(each)]


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of one storage."""
    return Ref.of(Buffer(tensor.untyped_storage()), tensor).identity


@dataclass(frozen=True)
class DescriptorArgument:
    """A tensor descriptor made on the host."""

    base: Any
    """A tensor, or its `Ref`, with the descriptor's shape and strides."""
    padding: str
    round_to_tf32: bool


@dataclass(frozen=True)
class Variable:
    """An integer that a kernel takes with `do_not_specialize`."""

    value: int


@dataclass(frozen=True)
class TracedLaunch:
    where: SourceLine | None
    text: str
    grid: tuple[int, int, int]
    arguments: list[Any]
    options: dict[str, Any]


@dataclass(frozen=True)
class TracedFill:
    where: SourceLine | None
    destination: Ref
    value: int | float


@dataclass(frozen=True)
class TracedData:
    where: SourceLine | None
    destination: Ref
    data: bytes


@dataclass(frozen=True)
class TracedCall:
    where: SourceLine | None
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    mutated: list[Ref]
    results: list[Ref | None]
    """Where each tensor that the operator returns goes. None for one that is an argument."""


TracedOp = TracedLaunch | TracedFill | TracedData | TracedCall


@dataclass
class Trace:
    """One call of a function."""

    inputs: list[Buffer] = field(default_factory=list)
    """The tensor arguments, and then the tensors that the function found by itself."""
    argument_count: int = 0
    ops: list[TracedOp] = field(default_factory=list)
    result: Any = None
    """What the function returned, with a `Ref` for each tensor."""
    saw_launch: bool = False
    inspected: set[int] = field(default_factory=set)
    """The `id` of each tensor that the function used or asked about."""
    depends_on_offsets: bool = False
    """Whether it matters where in their storages the inputs start."""

    @property
    def returned(self) -> list[Ref]:
        """The different tensors in the result."""
        return list(dict.fromkeys(leaves(self.result, Ref)))

    def fills_later(self, buffer: Buffer) -> bool:
        """Whether some op, which has not run, may be what gives a buffer its contents."""
        ops = [op for op in self.ops if not isinstance(op, TracedData)]
        return any(ref.buffer is buffer for ref in leaves(ops, Ref))


def is_machinery(filename: str) -> bool:
    """Whether a file is torch's, Triton's or the capture's own, rather than the user's."""
    return filename.startswith(MACHINERY) or filename.endswith("contextlib.py")


def user_line() -> SourceLine | None:
    """The innermost line of the running stack that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename.startswith(_KERNEL_LIBRARY):
            library = library or SourceLine(filename, frame.f_lineno)
        elif not is_machinery(filename):
            return SourceLine(filename, frame.f_lineno)
        elif library is not None and frame.f_code.co_name == "record":
            break  # One of our own kernels' functions is itself what is being captured.
        frame = frame.f_back
    return library
