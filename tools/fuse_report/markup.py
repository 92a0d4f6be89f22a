"""HTML and SVG as trees, so that a name from a user's file can only ever be text."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from opt_fuse.tools.fuse_report.columns import plain_lines

Child = Element | str | None | Iterable["Child"]


def tag(name: str, /, *children: Child, **attributes: str | float | None) -> Element:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`. None is left out."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            text = f"{value:.1f}" if isinstance(value, float) else plain_lines(str(value))
            element.set(key.rstrip("_").replace("_", "-"), text)
    _append(element, children)
    return element


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif isinstance(child, str) and len(parent):
        parent[-1].tail = (parent[-1].tail or "") + plain_lines(child)
    elif isinstance(child, str):
        parent.text = (parent.text or "") + plain_lines(child)
    elif child is not None:
        for each in child:
            _append(parent, each)
