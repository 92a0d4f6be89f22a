"""What the user has said that some native operators compute."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from opt_fuse.targets.gpus import Gpu


class Description(Protocol):
    function: Callable[..., Any]
    fault: str | None
    """How it differs from the operator. It is then not used again."""

    def is_checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether it has matched the operator on arguments like these."""

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu, unfilled: Collection[int]
    ) -> None:
        """Run both on copies. `unfilled` has the `id` of each tensor that has no contents yet."""


DESCRIPTIONS: dict[Any, Description] = {}
_revision = 0


def revision() -> int:
    """What a program that meets a native operator is guarded by."""
    return _revision


def note_change() -> None:
    """A description was given, replaced or found wrong."""
    global _revision
    _revision += 1


def description_of(operator: Any) -> Description | None:
    found = DESCRIPTIONS.get(operator)
    return None if found is None or found.fault else found
