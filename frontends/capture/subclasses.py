"""Which tensor subclasses a recording can stand for in later calls."""

from __future__ import annotations

_SELF_CONTAINED_PACKAGES = ("torchao",)


def is_wrapper(kind: type) -> bool:
    """Whether it tells torch that it is made of other tensors and some attributes."""
    return hasattr(kind, "__tensor_flatten__")


def is_self_contained(kind: type) -> bool:
    """Whether what it turns an operator into is known to depend on its attributes alone.

    No guard covers the code of a subclass, which could read any state.
    """
    return is_wrapper(kind) and kind.__module__.partition(".")[0] in _SELF_CONTAINED_PACKAGES
