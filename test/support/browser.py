"""The system's Chromium, headless and kept off the network."""

import os
import shutil
from contextlib import contextmanager

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


def find_chromium():
    """Named by CHROMIUM, or on the PATH."""
    names = filter(None, [os.getenv("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"])
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def offline_page(**options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)
        try:
            yield browser.new_context(offline=True, **options).new_page()
        finally:
            browser.close()
