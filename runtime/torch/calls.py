"""Run the torch operators that a program holds between its launches."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.frontends.torch_internals import OpOverload, no_autocast
from opt_fuse.support import nesting
from opt_fuse.support.errors import InvalidProgram

_TOUCH_FILES = ("aten.from_file.", "aten.save.")


def torch_dtype(element: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, element.torch_name)
    return dtype


def view_from(
    base: torch.Tensor,
    offset: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """A tensor on the storage of `base` that starts `offset` bytes after its first element."""
    start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


class TorchCall:
    """A `fuse.torch` op, with no reference to the IR."""

    def __init__(self, op: ir.Operation) -> None:
        name = get_attribute(op, "op")
        namespace, packet, overload = name.split(".")
        found = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
        if not isinstance(found, OpOverload) or name.startswith(_TOUCH_FILES):
            raise InvalidProgram(
                f"{name} is not an operator on tensors; import the library that defines it first",
                source_line(op.location),
            )
        call = json.loads(get_attribute(op, "call"))
        self.operator = found
        self.where = source_line(op.location)
        self.args: list[Any] = call["args"]
        self.kwargs: dict[str, Any] = call["kwargs"]
        self.results: list[int | None] = call["results"]
        """For each tensor that the operator returns, the operand that receives it."""

    def run(self, operands: list[torch.Tensor], device: torch.device) -> None:
        def decoded(data: Any) -> Any:
            return nesting.decode(data, operands.__getitem__, device)

        kwargs = {name: decoded(data) for name, data in self.kwargs.items()}
        try:
            with torch.no_grad(), no_autocast():
                outputs = nesting.leaves(self.operator(*decoded(self.args), **kwargs), torch.Tensor)
                for position, output in zip(self.results, outputs, strict=True):
                    if position is not None:
                        operands[position].copy_(output)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            reason = str(error).partition("\n")[0]
            raise InvalidProgram(f"{self.operator} failed: {reason}", self.where) from error
