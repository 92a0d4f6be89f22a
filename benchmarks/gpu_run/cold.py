"""Times calls whose operands come from memory, as a model's weights do, and not from the cache."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from card import Card
from gpu_run.worker import Fields
from opt_fuse.runtime.tuning.timing import time_in_graph

_CACHES = 6
"""The copies together are this many times the L2 cache. AMD's has a larger cache behind it."""
_FEWEST_CALLS, _MOST_CALLS = 4, 200


def copies_of(card: Card, operands: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    needed = _CACHES * card.properties.L2_cache_size / sum(each.nbytes for each in operands)
    count = card.size(min(max(math.ceil(needed), _FEWEST_CALLS), _MOST_CALLS), 2)
    return [[each.clone() for each in operands] for _ in range(count)]


def time_copies(
    card: Card, call: Callable[..., object], copies: Sequence[Sequence[torch.Tensor]]
) -> list[float]:
    """Replay a graph whose calls take turns among the copies."""
    calls = [functools.partial(call, *operands) for operands in copies]
    with card.only_timing():
        for each in calls:
            each()
        return time_in_graph(card.site, calls)


def time_cold(card: Card, call: Callable[..., object], operands: Sequence[torch.Tensor]) -> Fields:
    samples = time_copies(card, call, copies_of(card, operands))
    return {"cold_us": statistics.median(samples), "cold_range_us": [min(samples), max(samples)]}
