"""Tell a harmless use of a tensor's `repr` from one that reads its values.

Libraries test for a kind of tensor with `"FakeTensor" in repr(x)`.
"""

from __future__ import annotations

import dis
from collections.abc import Callable
from types import FrameType

import torch


def is_only_searched(frame: FrameType) -> bool:
    """Whether the result of the call that `frame` is making goes straight to `in`."""
    later = (it for it in dis.get_instructions(frame.f_code) if it.offset > frame.f_lasti)
    following = next(later, None)
    if following is not None and following.opname == "CALL" and _is_in_precall(frame):
        following = next(later, None)
    return following is not None and following.opname == "CONTAINS_OP"


def _is_in_precall(frame: FrameType) -> bool:
    """Python 3.11 makes some calls one instruction early."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL"


class Text(str):
    """The `repr` of a plain tensor, as far as a search for the name of a class can tell."""

    read: Callable[[], str]
    """Gives the real text."""

    def __contains__(self, word: object) -> bool:
        is_a_name = isinstance(word, str) and word.isidentifier() and "Tensor" in word
        return False if is_a_name else word in self.read()  # type: ignore[operator]


def unread_text(tensor: torch.Tensor, read: Callable[[], str]) -> str:
    if type(tensor) is not torch.Tensor:
        return read()
    text = Text()
    text.read = read
    return text
