"""Tell harmless uses of `data_ptr()` from those that a replay would get wrong.

A program holds the alignment and the aliasing of its tensors, so code may test those.
"""

from __future__ import annotations

import dis
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.frontends.torch_internals import no_function_modes
from opt_fuse.targets.triton_internals import TensorWrapper

_TESTS = ("%", "==", "!=")


def is_pointer_wrapper(value: object) -> bool:
    """Whether Triton takes a value for a pointer although it is no tensor."""
    return hasattr(type(value), "data_ptr") and not isinstance(value, torch.Tensor)


def pointed_tensor(value: Any) -> Any:
    """For a wrapper such as `triton.reinterpret` gives, a view of its tensor from its address."""
    if not is_pointer_wrapper(value):
        return value
    held = [
        each for each in getattr(value, "__dict__", {}).values() if isinstance(each, torch.Tensor)
    ]
    if len(set(map(id, held))) != 1 and not isinstance(value, TensorWrapper):
        return value
    with no_function_modes():
        skipped, rest = divmod(value.data_ptr() - held[0].data_ptr(), held[0].itemsize)
        if rest or not skipped:
            return value if rest else held[0]
        return held[0].as_strided((1,), (1,), held[0].storage_offset() + skipped)


def is_only_tested(frame: FrameType) -> bool:
    """Whether the result of the call that `frame` is making goes straight to `%`, `==` or `!=`."""
    above = 0
    for instruction in dis.get_instructions(frame.f_code):
        is_rest_of_call = instruction.opname == "CALL" and not above
        if instruction.offset <= frame.f_lasti or is_rest_of_call:
            continue
        if instruction.opname in ("BINARY_OP", "COMPARE_OP") and above <= 1:
            return instruction.argrepr.removeprefix("bool(").removesuffix(")") in _TESTS
        effect = dis.stack_effect(instruction.opcode, instruction.arg)
        if instruction.opname == "PRECALL":
            continue
        if instruction.opname == "CALL":
            effect = -1 - (instruction.arg or 0)
        above += effect
        if above <= 0 or instruction.opcode in dis.hasjrel:
            return False
    return False


class Address(int):
    """An address that reports any test other than of its alignment, or against another address."""

    misused: Callable[[], None]

    def __mod__(self, divisor: int) -> int:
        if not isinstance(divisor, int) or not divisor or ALIGNMENT % divisor:
            self.misused()
        return int(self) % divisor

    def __rmod__(self, other: int) -> int:
        self.misused()
        return other % int(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Address) and other != 0:
            self.misused()
        return int(self) == (int(other) if isinstance(other, Address) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__
