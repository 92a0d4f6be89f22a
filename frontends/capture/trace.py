"""What a capture saw: buffers, and the ops that read and write them."""

from __future__ import annotations

import contextvars
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import triton

from opt_fuse.dialects_ext.eager import Eager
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
GRAPH_LINE: contextvars.ContextVar[SourceLine | None] = contextvars.ContextVar("line", default=None)
"""While a node of one of Dynamo's graphs runs, the line that it came from."""


class CaptureError(OptFuseError):
    """A function does something that a program cannot replay."""


@dataclass(eq=False)
class Buffer:
    """An input, or a storage that the function allocated."""

    storage: torch.UntypedStorage
    where: SourceLine | None = None
    whole: Ref = field(init=False)
    """The input itself, or the tensor that was allocated."""
    is_literal: bool = False
    released_bytes: int = 0
    """The size that the storage had, once its memory is given back."""

    @property
    def size(self) -> int:
        return self.released_bytes or int(self.storage.nbytes())

    @property
    def extent(self) -> Ref:
        """A tensor that spans an allocation, which `resize_` may have outgrown."""
        whole, size = self.whole, self.size
        if whole.bytes == size:
            return whole
        return Ref(self, 0, whole.dtype, (size // whole.dtype.itemsize,), (1,))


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

    @property
    def real(self) -> Ref:
        """A complex tensor as a program holds it: real numbers, with a last axis of two."""
        if not self.dtype.is_complex:
            return self
        strides = (*(2 * stride for stride in self.strides), 1)
        return Ref(self.buffer, self.offset, self.dtype.to_real(), (*self.shape, 2), strides)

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
        and not (value.is_nested or value.is_neg() or value.is_conj())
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
    origin: int | None = None
    """The position of the argument that it came from, if it is a `TrackedInt`."""


class TrackedInt(int):
    """An argument that goes nowhere but to `do_not_specialize` parameters."""

    position: int


@dataclass(frozen=True)
class TracedLaunch:
    where: SourceLine | None
    text: str
    grid: tuple[int, int, int]
    arguments: list[Any]
    options: dict[str, Any]
    source: tuple[Any, Any, dict[str, Any]]
    """The kernel, the arguments and the keywords as they were given, with a `Ref` for a tensor."""


@dataclass(frozen=True)
class TracedFill:
    where: SourceLine | None
    destination: Ref
    value: int | float
    source: TracedCall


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
    """Where each tensor in the operator's schema goes. None for an argument, or for no tensor."""
    is_ordered: bool = False
    """Whether it may do more than its schema says."""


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
    depends_on_offsets: bool = False
    """Whether it matters where in their storages the inputs start."""
    settings: set[Callable[[], Any]] = field(default_factory=set)
    """The getters of those of torch's settings that chose among operators."""
    eager: Eager | None = None
    """What its torch operators compute, if it has any."""
    is_batch_invariant: bool = False
    """Whether a decorated function inside the call promises that."""

    @property
    def returned(self) -> list[Ref]:
        """The different tensors in the result."""
        return list(dict.fromkeys(leaves(self.result, Ref)))

    @property
    def computes(self) -> bool:
        """Whether it has a launch, or an operator that might become one."""
        return self.saw_launch or any(isinstance(op, TracedCall) for op in self.ops)

    @property
    def variables(self) -> list[Variable]:
        """In the order of their numbers."""
        launches = (op for op in self.ops if isinstance(op, TracedLaunch))
        return [each for op in launches for each in op.arguments if isinstance(each, Variable)]

    def unread_results(self) -> set[Buffer]:
        """The results of operators that nothing uses. A device's kernel may not even give them."""
        made = (op.results for op in self.ops if isinstance(op, TracedCall))
        unread = {ref.buffer for results in made for ref in results if ref is not None}
        for refs in (self.returned, *map(operands, self.ops)):
            unread.difference_update(ref.buffer for ref in refs)
        return unread

    def fills_later(self, buffer: Buffer) -> bool:
        """Whether some op, which has not run, may be what gives a buffer its contents."""
        ops = [op for op in self.ops if not isinstance(op, TracedData)]
        return any(ref.buffer is buffer for ref in leaves(ops, Ref))


def operands(op: TracedOp) -> list[Ref]:
    """The tensors that an op is given."""
    match op:
        case TracedLaunch():
            given = (getattr(each, "base", each) for each in op.arguments)
            return [each for each in given if isinstance(each, Ref)]
        case TracedCall():
            return leaves((op.args, op.kwargs), Ref)
    return [op.destination]


def is_machinery(filename: str) -> bool:
    """Whether a file is torch's, Triton's or the capture's own, rather than the user's."""
    return filename.startswith(MACHINERY) or filename.endswith("contextlib.py")


def user_line() -> SourceLine | None:
    """The innermost line of the running stack that is the user's."""
    if (line := GRAPH_LINE.get()) is not None:
        return line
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


def users_among(lines: Iterable[SourceLine]) -> SourceLine | None:
    """`user_line` for a stack that is given, innermost first."""
    found = [line for line in lines if not is_machinery(line.file)]
    return min(found, key=lambda line: line.file.startswith(_KERNEL_LIBRARY), default=None)
