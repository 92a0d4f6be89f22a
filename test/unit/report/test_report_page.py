"""The page, in a real browser."""

import math

import pytest

from browser import find_chromium, offline_page
from opt_fuse.tools.fuse_report.page import render_page
from report_programs import HOSTILE

pytest.importorskip("playwright")
pytestmark = pytest.mark.skipif(not find_chromium(), reason="no Chromium on the PATH")


@pytest.fixture(scope="module")
def page(hostile_report, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_text(render_page(hostile_report), encoding="utf-8")
    # The page's own policy would block a script. It is off, to see that there is none to block.
    with offline_page(bypass_csp=True, viewport={"width": 1280, "height": 900}) as page:
        page.happened = []
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda what, event=event: page.happened.append(event))
        page.goto(path.as_uri())
        yield page


def test_it_fetches_nothing_and_names_stay_text(page):
    assert page.happened == ["request"]
    assert page.locator("script, img, i, u, b").count() == 0
    assert page.locator("h1").inner_text() == "<u>file.mlir"
    cells = page.locator("#t0 tbody.before td").all_text_contents()
    assert HOSTILE.replace("\x1b", "\\x1b") in cells
    assert any(cell.startswith("<i>source.py:") for cell in cells)


def test_each_gpu_has_its_graphs_and_its_missed_fusions(page):
    for section in page.locator("#t0"), page.locator("#t1"):
        launches = [section.locator(f".graph.{when} .launch") for when in ("before", "after")]
        assert [each.count() for each in launches] == [6, 2]
        assert "dot-feeds-dot" in section.locator(".missed").inner_text()
    assert [page.locator(f"{each} .point.measured").count() for each in ("#t0", "#t1")] == [1, 0]


def test_a_point_lies_where_the_axes_say(page):
    """The matmul does 131,072 operations on 66,816 bytes, and was given a time of 4 us."""

    def centre(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def tick(label):
        return centre(page.locator("#t0 .roofline").get_by_text(label, exact=True))

    x, y = centre(page.locator("#t0 .point.measured"))
    (left, _), (right, _), (_, low), (_, high) = map(tick, ("1", "10", "10 G", "100 G"))
    assert (x - left) / (right - left) == pytest.approx(math.log10(131072 / 66816), abs=0.05)
    assert (y - low) / (high - low) == pytest.approx(math.log10(131072 / 4e-6 / 1e10), abs=0.08)


def test_clicking_a_launch_opens_its_ir(page):
    assert page.locator("pre:visible").count() == 0
    page.locator("#t0 .graph.before .launch").nth(1).click()
    shown = page.locator("pre:visible")
    shown.wait_for()
    assert "@matmul_kernel(" in shown.inner_text() and "!tt.ptr<i8>" in shown.inner_text()


@pytest.mark.parametrize("width", [400, 1280])
def test_the_page_never_scrolls_sideways(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
