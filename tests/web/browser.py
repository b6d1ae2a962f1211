"""Helpers for tests that drive Chromium. The fixtures are in `conftest.py`."""

PHONE_VIEWPORT = {"width": 360, "height": 740}


def assert_page_shows(page, text):
    page.locator("main").get_by_text(text).first.wait_for()
    page.wait_for_load_state()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def click_link(page, name):
    page.get_by_role("link", name=name).first.click()
