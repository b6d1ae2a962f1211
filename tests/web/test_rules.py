"""The admin's page of rules, and the rules' names on the other pages."""

import time

import pytest

from mailfilter import Filter
from mailfilter.delivery.records import add_to_quarantine, build_history_entry
from mailfilter.store.history import History
from mailfilter.store.quarantine.queries import Quarantine
from tests.policy.test_rules import make_envelope, write_rules
from tests.support.mail import make_message
from tests.web.browser import PHONE_VIEWPORT
from tests.web.site import LI, serve_site

RULES = (
    {"name": "salary", "subject": ["工资补贴", "/<b>note|note/"], "verdict": "spam", "action": "quarantine"},
    {"name": "unused", "sender": [f"sender{number}.example" for number in range(12)], "points": 2.5},
)


@pytest.fixture
def rules_site(home):
    """A site where `salary` has two recent hits, besides an old one and a deferred one."""
    write_rules(home, *RULES)
    with serve_site() as site:
        raw, envelope = make_message(), make_envelope(LI)
        decision = Filter().decide(raw, envelope)
        entry = build_history_entry(raw, envelope, decision, site.settings)
        uncounted_entries = entry._replace(time=time.time() - 8 * 86400), entry._replace(action="deferred")
        History(site.settings).add([entry, entry, *uncounted_entries])
        yield site, add_to_quarantine(Quarantine(site.settings), raw, envelope, decision)


def test_pages_name_the_rules(rules_site):
    site, id = rules_site
    admin, user = site.sign_in(), site.sign_in(LI)
    text = admin.get("/admin/rules").text
    assert "salary subject 工资补贴 /<b>note|note/ → verdict spam action quarantine 2 " in text
    assert "sender9.example +2 → points 2.5 0" in text
    for response in admin.get("/admin/history"), admin.get(f"/admin/quarantine/{id}"), user.get(f"/held/{id}"):
        assert "One of the admin's rules decided it. Rules: salary" in response.text
    assert user.get("/admin/rules").status == 403


def test_rules_page_fits_a_phone(rules_site, open_page):
    site, _ = rules_site
    page = open_page(viewport=PHONE_VIEWPORT)
    page.goto(site.make_sign_in_link())
    page.get_by_role("link", name="Rules").click()
    page.get_by_text("last 7 days").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_page_without_rules_says_how_to_add_one(site):
    assert "Add [[rules]] tables to config.toml" in site.sign_in().get("/admin/rules").text
