"""A real browser for tests. Import the fixture into a test module: `from browser import page`."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture
def page():
    """A Playwright page in the system's Chromium. An uncaught JavaScript error fails the test."""
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable_path:
        pytest.skip("install chromium")
    # Function scope: Playwright runs an asyncio loop in this thread, which other tests must not inherit.
    with sync_playwright() as playwright:
        browser_page = playwright.chromium.launch(executable_path=executable_path).new_page()
        errors = []
        browser_page.on("pageerror", lambda error: errors.append(error))
        yield browser_page
    assert errors == []
