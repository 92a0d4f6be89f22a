"""The page's two kinds of SVG: the roofline, and a launch graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from opt_fuse.tools.fuse_report.columns import (
    labelled,
    number,
    plain,
    power_of_ten,
    scaled,
    shortened,
)
from opt_fuse.tools.fuse_report.markup import tag
from opt_fuse.tools.fuse_report.model import GraphNode, Kernel, Stage, Target
from opt_fuse.tools.fuse_report.roofline import Point, Position, Roofline

Link = Callable[[Kernel], str]

_WIDTH, _HEIGHT = 560, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 16, 12, 44
_MOST_LABELS = 12
_LETTER, _LINE = 6.2, 13
"""The room that a label takes, in pixels."""

_GRAPH_WIDTH, _NODE_WIDTH, _NODE_HEIGHT, _PITCH = 310, 262, 38, 56
_NAME_LETTERS = 34


def roofline_figure(target: Target, link: Link) -> Element:
    roofline = Roofline(target)
    if not roofline.points:
        return tag("p", "No launch has both a time and operations to plot.", class_="quiet")
    return tag(
        "svg",
        _axes(roofline),
        _roofs(roofline),
        (_marker(roofline, point, link) for point in roofline.points),
        _labels(roofline),
        class_="roofline",
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        aria_label=f"Roofline of {target.name}",
    )


def _pixels(position: Position) -> Position:
    x, y = position
    return _LEFT + x * (_WIDTH - _LEFT - _RIGHT), _TOP + (1 - y) * (_HEIGHT - _TOP - _BOTTOM)


def _axes(roofline: Roofline) -> Iterator[Element]:
    (left, bottom), (right, top) = _pixels((0.0, 0.0)), _pixels((1.0, 1.0))
    for value in roofline.x.ticks(9):
        x, _ = _pixels((roofline.x.at(value), 0))
        yield tag("line", x1=x, x2=x, y1=top, y2=bottom, class_="rule")
        yield tag("text", f"{value:g}", x=x, y=bottom + 16, text_anchor="middle")
    for value in roofline.y.ticks(9):
        _, y = _pixels((0, roofline.y.at(value)))
        yield tag("line", x1=left, x2=right, y1=y, y2=y, class_="rule")
        yield tag("text", power_of_ten(value), x=left - 6, y=y + 4, text_anchor="end")
    middle = {"text_anchor": "middle"}
    yield tag("text", "operations for each byte", x=(left + right) / 2, y=_HEIGHT - 8, **middle)
    turned = f"translate(12 {(top + bottom) / 2}) rotate(-90)"
    yield tag("text", "operations a second", transform=turned, **middle)


def _roofs(roofline: Roofline) -> Iterator[Element]:
    for peak in roofline.peaks:
        start, ridge, end = map(_pixels, roofline.roof(peak))
        corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in (start, ridge, end))
        yield tag("polyline", points=corners, class_="roof")
        yield tag("text", scaled(peak, "op/s"), x=end[0] - 4, y=end[1] - 5, text_anchor="end")
    if roofline.peaks:
        angle = math.degrees(math.atan2(ridge[1] - start[1], ridge[0] - start[0]))
        along = f"translate({start[0]:.1f} {start[1]:.1f}) rotate({angle:.1f})"
        yield tag("text", scaled(roofline.bandwidth, "B/s"), x=24, y=-7, transform=along)


def _marker(roofline: Roofline, point: Point, link: Link) -> Element:
    x, y = _pixels(roofline.position(point.intensity, point.rate))
    tip = (
        f"{plain(point.kernel.name)}, {point.when} fusion\n{labelled(point.time)}\n"
        f"{number(point.intensity)} operations for each byte, {scaled(point.rate, 'op/s')}"
    )
    kind = f"point {point.when} {point.time.kind}"
    if point.when == "before":
        shape = tag("circle", cx=x, cy=y, r=5.5, class_=kind)
    else:
        shape = tag("path", d=f"M{x:.1f} {y - 7:.1f}l7 7l-7 7l-7-7z", class_=kind)
    return tag("a", tag("title", tip), shape, href=link(point.kernel))


def _labels(roofline: Roofline) -> Iterator[Element]:
    """Name the points that take the most time, each in the first free place beside it."""
    centres = {
        id(point): _pixels(roofline.position(point.intensity, point.rate))
        for point in roofline.points
    }
    taken = [(x - 7, y - 7, x + 7, y + 7) for x, y in centres.values()]
    distinct = {
        (point.kernel.name, point.intensity): point
        for point in roofline.points
        if point.time is point.kernel.gpu_time
    }
    best = sorted(distinct.values(), key=lambda each: -each.time.seconds * each.kernel.launches)
    for point in best[:_MOST_LABELS]:
        (x, y), name = centres[id(point)], shortened(point.kernel.name, 36)
        width = len(name) * _LETTER
        # Below and to the right comes first, since the roof is above and to the left.
        boxes = [
            (left, top, left + width, top + _LINE)
            for left in (x + 11, x - 11 - width)
            for top in (y - _LINE / 2 + line * (_LINE + 1) for line in range(5))
            if left > _LEFT and left + width < _WIDTH and top + _LINE < _HEIGHT - _BOTTOM
        ]
        if box := next((b for b in boxes if not any(_meet(b, each) for each in taken)), None):
            taken.append(box)
            edge, anchor = (box[0], "start") if box[0] > x else (box[2], "end")
            if box[1] > y:
                yield tag("line", x1=x, y1=y + 7, x2=edge, y2=box[1] + 6, class_="leader")
            yield tag("text", name, x=edge, y=box[1] + 10, text_anchor=anchor, class_=point.when)


def _meet(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return all(one[axis] < other[axis + 2] and other[axis] < one[axis + 2] for axis in (0, 1))


def graph_figure(stage: Stage, when: str, longest: float, link: Link) -> Element:
    """Steps go down in their order. A bar shows each one's time, as a share of `longest`."""
    height = max(len(stage.steps) - 1, 0) * _PITCH + _NODE_HEIGHT + 2
    return tag(
        "svg",
        (_edges(position, step) for position, step in enumerate(stage.steps)),
        (_node(stage, position, longest, link) for position in range(len(stage.steps))),
        class_=f"graph {when}",
        viewBox=f"-1 -1 {_GRAPH_WIDTH} {height}",
        aria_label=f"Launches {when} fusion",
    )


def _edges(position: int, step: GraphNode) -> Iterator[Element]:
    top = position * _PITCH
    for source in dict.fromkeys(edge.step for edge in step.reads):
        buffers = ", ".join(edge.buffer for edge in step.reads if edge.step == source)
        if source == position - 1:
            path = f"M18 {top - _PITCH + _NODE_HEIGHT}V{top}m-3-5l3 5l3-5"
            yield tag("text", shortened(buffers, 40), x=27, y=top - 5)
        else:
            bulge = _NODE_WIDTH + min(14 * (position - source), 58)
            start, end = source * _PITCH + _NODE_HEIGHT - 10, top + 14
            path = f"M{_NODE_WIDTH} {start}C{bulge} {start} {bulge} {end} {_NODE_WIDTH} {end}"
            path += "m5-4l-5 4l6 2"
        yield tag("path", tag("title", buffers), d=path, class_="edge")


def _node(stage: Stage, position: int, longest: float, link: Link) -> Element:
    step, top = stage.steps[position], position * _PITCH
    kernel = None if step.kernel is None else stage.kernels[step.kernel]
    time = kernel.gpu_time if kernel else None
    share = time.seconds / longest if time and longest else 0.0
    size = {"y": top, "height": _NODE_HEIGHT, "rx": 4}
    return tag(
        "a" if kernel else "g",
        tag("title", plain(step.name)),
        tag("rect", width=_NODE_WIDTH, class_="box", **size),
        tag("rect", width=_NODE_WIDTH * share, class_="bar", **size),
        tag("text", shortened(step.name, _NAME_LETTERS), x=9, y=top + 16, class_="name"),
        tag("text", labelled(time) if time else "not a Triton launch", x=9, y=top + 31),
        href=link(kernel) if kernel else None,
        class_="launch" if kernel else "host",
    )
