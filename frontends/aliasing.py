"""Which tensors share memory."""

from __future__ import annotations

from collections.abc import Sequence

Aliasing = tuple[tuple[tuple[int, int], ...], ...]
"""For each set of tensors that overlap: their positions, and their bytes from the lowest one."""


def overlapping(starts: Sequence[int], sizes: Sequence[int]) -> Aliasing:
    """Group the byte ranges that overlap, directly or through others. Empty ones overlap none."""
    groups: list[list[tuple[int, int]]] = []
    origin = end = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if not sizes[position]:
            continue
        start = starts[position]
        if not groups or start >= end:
            origin = start
            groups.append([])
        groups[-1].append((position, start - origin))
        end = max(end, start + sizes[position])
    return tuple(sorted(tuple(sorted(group)) for group in groups if len(group) > 1))
