"""Time launches on a GPU, with events."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from opt_fuse.frontends.capture import on_device
from opt_fuse.runtime.devices import LaunchSite

_BURSTS = 7
_SAMPLE_MILLISECONDS = 2.0
_MOST_REPLAYS = 50


def time_calls(
    site: LaunchSite, calls: Sequence[Callable[[], object]], repeats: int = 15
) -> list[float]:
    """The median milliseconds of each call on the device, starting from a cold L2 cache.

    The calls take turns, so that a change of clock rate affects all alike. Clearing the cache also
    keeps the device busy while the host queues the next call, which hides the host's own time.
    """
    driver = site.driver
    with on_device(site.device):
        interface = driver.get_device_interface()
        cache = driver.get_empty_cache_for_benchmark()
        for call in calls:
            call()
        events = []
        for call in [*calls] * repeats:
            start, end = (interface.Event(enable_timing=True) for _ in range(2))
            driver.clear_cache(cache)
            start.record()
            call()
            end.record()
            events.append((start, end))
        events[-1][1].synchronize()
        times = [start.elapsed_time(end) for start, end in events]
    return [statistics.median(times[index :: len(calls)]) for index in range(len(calls))]


def measure(site: LaunchSite, call: Callable[[], object], calls: int = 20) -> dict[str, float]:
    """Microseconds for each of many calls in a row: from Python, and replayed from a graph.

    The first includes the host's time wherever the host is the slower. The L2 cache stays warm.
    """
    interface = site.driver.get_device_interface()
    with on_device(site.device):
        call()
        eager = [_milliseconds(interface, [call] * calls) for _ in range(_BURSTS)]
    return {
        "eager_us": statistics.median(eager) * 1000 / calls,
        "graph_us": statistics.median(time_in_graph(site, [call] * calls)),
    }


def time_in_graph(site: LaunchSite, calls: Sequence[Callable[[], object]]) -> list[float]:
    """Samples of the mean microseconds of calls that are replayed, in order, from one graph.

    Each call must have run before. A sample takes many replays of a short graph, so that the time
    to start the first of them is lost in it.
    """
    interface = site.driver.get_device_interface()
    with on_device(site.device):
        graph = interface.CUDAGraph()
        with interface.graph(graph):
            for call in calls:
                call()
        graph.replay()  # The first replay also uploads the graph.
        once = max(_milliseconds(interface, [graph.replay]), _SAMPLE_MILLISECONDS / _MOST_REPLAYS)
        replays = [graph.replay] * math.ceil(_SAMPLE_MILLISECONDS / once)
        samples = [_milliseconds(interface, replays) for _ in range(_BURSTS)]
    return [sample * 1000 / len(replays) / len(calls) for sample in samples]


def _milliseconds(interface: Any, calls: Sequence[Callable[[], object]]) -> float:
    start, end = (interface.Event(enable_timing=True) for _ in range(2))
    interface.synchronize()
    start.record()
    for call in calls:
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
