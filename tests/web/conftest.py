import pytest

from tests.support.commands import require_program, skip_missing_dependency
from tests.support.next_hop import NextHop
from tests.web.site import serve_site


@pytest.fixture
def hop():
    with NextHop() as hop:
        yield hop


@pytest.fixture
def site(hop):
    with serve_site(relay=hop.address) as site:
        yield site


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_missing_dependency("playwright")
    # No name resolves, so the browser reaches nothing but the test's own server.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=flags)


@pytest.fixture
def open_page(browser):
    """Yield a page factory. A console message (as for a CSP violation), page error or Referer fails the test."""
    errors, contexts = [], []

    def create_page(**options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda entry: errors.append(entry.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: errors.extend(filter(None, [request.headers.get("referer")])))
        return page

    yield create_page
    for context in contexts:
        context.close()
    assert errors == []
