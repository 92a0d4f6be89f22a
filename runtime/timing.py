"""Time launches on a GPU, with events."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from opt_fuse.frontends.capture import on_device
from opt_fuse.runtime.devices import LaunchSite

_BURSTS = 7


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

    def burst() -> None:
        for _ in range(calls):
            call()

    def microseconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(_BURSTS):
            start, end = (interface.Event(enable_timing=True) for _ in range(2))
            interface.synchronize()
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return float(statistics.median(times)) * 1000 / calls

    with on_device(site.device):
        call()
        eager = microseconds(burst)
        graph = interface.CUDAGraph()
        with interface.graph(graph):
            burst()
        return {"eager_us": eager, "graph_us": microseconds(graph.replay)}
