"""Opens a report in headless Chromium."""

from contextlib import contextmanager

from support import missing, tool


@contextmanager
def page_of(path):
    """Yield the loaded page. A script error, or a request for anything else, fails the test."""
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    chromium = tool("chromium")
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1280, "height": 1000}, offline=True)
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda request: request.url == path.as_uri() or problems.append(request.url)
        )
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready-after]")
        yield page
        browser.close()
    assert problems == []
