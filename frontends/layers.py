"""Where to cut a model's operators into programs, so that its equal layers share one."""

from __future__ import annotations

from collections.abc import Sequence

_FEWEST_STEPS = 32
"""A shorter stretch is no layer, and is not cut."""


def is_attention(name: str) -> bool:
    """By the name of an operator or a function. Attention that is written out has a softmax."""
    return "attention" in name or name.endswith("softmax")


def starts_a_layer(name: str, earlier: Sequence[str]) -> bool:
    """Whether to cut before a step, given the names of those since the last cut.

    Nothing fuses across attention, so little is lost there. One layer alone stays whole.
    """
    return is_attention(name) and len(earlier) >= _FEWEST_STEPS and any(map(is_attention, earlier))
