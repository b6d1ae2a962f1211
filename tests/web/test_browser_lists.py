"""Selections, actions and navigation in Chromium. The tests share one server, and each has its own recipients."""

import itertools
import re
import threading
import time

import pytest

from mailfilter import Filter
from mailfilter.app.preferences import list_preferences
from mailfilter.store.history import History, HistoryEntry
from tests.message.attachment_builders import make_msg
from tests.support.commands import wait_until
from tests.support.mail import make_message
from tests.support.next_hop import NextHop
from tests.web.browser import PHONE_VIEWPORT, assert_page_shows, click_button, click_link
from tests.web.site import add_to_quarantine, extract_link, get_quarantined_recipients, serve_site

_user_numbers = itertools.count()


@pytest.fixture(scope="module")
def hop():
    with NextHop() as hop:
        yield hop


@pytest.fixture(scope="module")
def site(hop, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAILFILTER_HOME", str(tmp_path_factory.mktemp("site") / "home"))
        patch.delenv("MAILFILTER_DATABASE", raising=False)
        with serve_site(relay=hop.address) as site:
            yield site


@pytest.fixture
def user():
    return f"user{next(_user_numbers)}@example.org"


@pytest.fixture
def sign_in(site, open_page):
    """Return a function that opens a phone-sized page as a user, or as the admin for None, and then loads `path`."""

    def open_signed_in_page(user, path="", **options):
        page = open_page(viewport=PHONE_VIEWPORT, **options)
        page.goto(site.make_sign_in_link(user))
        if path:
            page.goto(f"http://127.0.0.1:{site.port}{path}")
        return page

    return open_signed_in_page


def add_messages(site, user, count):
    """Quarantine `note 0`, `note 1` and so on, in the order of the user's list."""
    return [add_to_quarantine(site.settings, f"note {number}", user, score=5 + number) for number in range(count)]


def add_history_entry(site, id, subject, *recipients):
    envelope = b"bounce@sender.example", [recipient.encode() for recipient in recipients]
    entry = HistoryEntry(time.time(), *envelope, "", "", subject, 9, "spam", "model", (), "quarantine", "", id)
    History(site.settings).add([entry])


def get_checkbox(page, name):
    return page.get_by_role("checkbox", name=name, exact=True)


def list_subjects(page):
    return page.locator(".row .subject").all_inner_texts()


def list_checked_labels(page):
    return page.locator(".row :checked").evaluate_all("inputs => inputs.map(input => input.ariaLabel)")


def is_in_viewport(locator):
    return 0 <= locator.bounding_box()["y"] < PHONE_VIEWPORT["height"]


def test_back_after_delete_selects_no_other_messages(site, sign_in, user):
    add_messages(site, user, 5)
    page = sign_in(user, "/held")
    for name in ("note 0", "note 1"):
        get_checkbox(page, name).check()
    click_button(page, "Delete")
    assert_page_shows(page, "Deleted 2 messages.")
    page.go_back()
    get_checkbox(page, "note 4").check()
    assert list_checked_labels(page) == ["note 4"]
    click_button(page, "Delete")
    assert_page_shows(page, "Deleted 1 message.")
    assert list_subjects(page) == ["note 2", "note 3"]


def test_back_restores_selection_onto_same_message(site, sign_in, user):
    add_messages(site, user, 3)
    page = sign_in(user, "/held")
    get_checkbox(page, "note 1").check()
    click_link(page, "note 2")
    assert_page_shows(page, "Why it was quarantined")
    add_to_quarantine(site.settings, "new first row", user, score=1)
    page.go_back()
    assert_page_shows(page, "new first row")
    assert list_checked_labels(page) == ["note 1"]


def test_delete_is_undone_from_notice_or_later(site, sign_in, user):
    add_messages(site, user, 2)
    page = sign_in(user, java_script_enabled=False)
    for name in ("note 0", "note 1"):
        get_checkbox(page, name).check()
        click_button(page, "Delete")
        page.locator(".notice", has_text=name).wait_for()
    click_button(page, "Undo")
    assert_page_shows(page, "Restored 1 message.")
    assert list_subjects(page) == ["note 1"]
    page.get_by_text("Deleted in the last day").click()
    with page.expect_navigation():
        click_button(page, "Undo")
    assert list_subjects(page) == ["note 0", "note 1"] and not page.locator(".deletions").count()


@pytest.mark.parametrize("has_javascript", [True, False])
def test_enter_on_checkbox_submits_nothing(site, sign_in, user, has_javascript):
    add_messages(site, user, 2)
    page, actions = sign_in(user, java_script_enabled=has_javascript), []
    page.on("request", lambda request: actions.extend(re.findall(r"action=(\w+)", request.post_data or "")))
    get_checkbox(page, "note 0").check()
    get_checkbox(page, "note 0").press("Enter")
    click_button(page, "Delete")
    assert_page_shows(page, "Deleted 1 message.")
    assert actions == ["delete"] and not list_preferences(site.settings, user)


def test_admin_acts_only_on_copies_of_searched_recipient(site, hop, sign_in, user):
    other = f"other.{user}"
    ids = [add_to_quarantine(site.settings, subject, other, user) for subject in ("first", "second")]
    page = sign_in(None, f"/admin/quarantine?recipient={user}")
    assert page.locator(".to").all_inner_texts() == [user, user]
    get_checkbox(page, "first").check()
    click_button(page, "Delete")
    assert_page_shows(page, "Deleted 1 message.")
    click_link(page, "second")
    click_button(page, "Release")
    assert_page_shows(page, "Released 1 message")
    assert hop.messages[-1].recipients == [user]
    assert [get_quarantined_recipients(site.settings)[id] for id in ids] == [[other], [other]]


def test_each_tab_keeps_signed_in_address(site, sign_in, user):
    addresses, first_tab = [user, user.replace("@", "+shop@")], sign_in(user)
    for address in addresses:
        add_to_quarantine(site.settings, f"for {address}", address)
    second_tab = first_tab.context.new_page()
    second_tab.goto(site.make_sign_in_link(addresses[1]))
    for tab, address in zip((first_tab, second_tab), addresses, strict=True):
        tab.reload()
        click_link(tab, f"for {address}")
        click_button(tab, "Release")
        assert_page_shows(tab, "Released 1 message")
        assert tab.locator(".accounts [aria-current]").inner_text() == address
    click_link(second_tab, user)
    second_tab.locator(".account", has_text=user).wait_for()


def test_repeated_slow_release_reports_success(site, hop, sign_in, user, monkeypatch):
    [id], reply_allowed = add_messages(site, user, 1), threading.Event()
    monkeypatch.setitem(hop.script, f"RCPT TO:<{user}", lambda: reply_allowed.wait(120) and None)
    page = sign_in(user)
    get_checkbox(page, "note 0").check()
    first_request = threading.Thread(target=site.sign_in(user).post, args=("/held", {"id": id, "action": "release"}))
    first_request.start()
    wait_until(lambda: any(user.encode() in command for session in hop.sessions for command in session))
    page.on("request", lambda _: reply_allowed.set())
    click_button(page, "Release")
    first_request.join()
    assert_page_shows(page, "1 message was already released.")
    assert page.locator(".notice").count() == page.locator(".notice.success").count() == 1
    assert [message.recipients for message in hop.messages].count([user]) == 1


def test_list_keeps_page_and_position(site, sign_in, user, monkeypatch):
    monkeypatch.setattr("mailfilter.web.search.PAGE_SIZE", 12)
    add_messages(site, user, 25)
    page = sign_in(user)
    click_link(page, "Next")
    assert_page_shows(page, "13–24 of 25")
    click_link(page, "note 22")
    click_link(page, "← Quarantined mail")
    assert_page_shows(page, "13–24 of 25")
    assert is_in_viewport(get_checkbox(page, "note 22"))
    click_link(page, "note 22")
    click_button(page, "Delete")
    assert_page_shows(page, "13–24 of 24")
    assert is_in_viewport(get_checkbox(page, "note 23")) and is_in_viewport(page.locator(".notice"))
    click_link(page, "Previous")
    assert_page_shows(page, "1–12 of 24")
    click_link(page, "Next")
    assert_page_shows(page, "13–24 of 24")
    page.get_by_label("Select all").check()
    click_button(page, "Delete")
    assert_page_shows(page, "1–12 of 12")


def test_history_keeps_search_and_shows_state_of_each_copy(site, sign_in, user):
    other = f"other.{user}"
    for subject, recipients in (("to release", [user]), ("to delete", [other, user])):
        add_history_entry(site, add_to_quarantine(site.settings, subject, *recipients), subject, *recipients)
    page = sign_in(None, f"/admin/history?recipient={user}")
    for subject, action, notice in (("to delete", "Delete", "Deleted 1"), ("to release", "Release", "Released 1")):
        page.locator("summary", has_text=subject).click()
        click_link(page, "Read, release or train on it")
        page.get_by_role("link", name="← History").wait_for()
        click_button(page, action)
        assert_page_shows(page, notice)
        assert page.get_by_label("Recipient").input_value() == user
    assert page.locator(".outcome .tag").all_inner_texts() == ["Released", "Quarantined", "Deleted", "Released"]
    assert page.locator("a[href*='/quarantine/']").count() == 1


def test_user_requests_new_link(site, hop, open_page, user):
    page = open_page(viewport=PHONE_VIEWPORT).context.new_page()  # unmonitored, since Chromium logs the 403
    page.goto(f"http://127.0.0.1:{site.port}/open?key=expired")
    assert "mailfilter link" not in page.content()
    page.get_by_label("Your mail address").fill(user.upper())
    click_button(page, "Send me a link")
    assert_page_shows(page, "Check your mail")
    [message] = wait_until(lambda: [message for message in hop.messages if message.recipients == [user]])
    page.goto(extract_link(message.raw))
    assert page.locator(".account span").inner_text() == user


def test_user_adds_sender_and_sees_why_its_mail_is_quarantined(site, sign_in, user):
    page = sign_in(user, "/preferences")
    page.get_by_label("Add an address").fill("Ｎｅｗｓ＠shop。example")
    page.get_by_label("Add an address").press("Enter")
    assert_page_shows(page, "Allowed news@shop.example.")
    add_to_quarantine(site.settings, "offer", user, from_address="News@shop.example", signals=["link_to_ip"])
    page.reload()
    assert re.search(
        "1 message is still quarantined.*looks forged.*IP address.*Not applied", page.inner_text(".row"), re.S
    )
    click_link(page, "still quarantined")
    page.get_by_role("link", name="offer").wait_for()


def test_chinese_page_shows_mail_text_and_failure_cause(site, hop, sign_in, user, monkeypatch):
    subject = "👩\u200d💻 50\u202f%"
    table = "<table><tr><th>品名<th>价格<tr><td><p>台<b>灯</b></p><td>12</table>"
    raw = f"Subject: {subject}\nContent-Type: text/html; charset=utf-8\n\n{table}".encode()
    add_to_quarantine(site.settings, "", user, raw=raw)
    monkeypatch.setitem(hop.script, f"RCPT TO:<{user}", "452 4.2.2 Mailbox full")
    page = sign_in(user, locale="zh-CN")
    assert list_subjects(page) == [subject]
    page.locator("a.subject").click()
    assert page.locator(".message .text").inner_text() == "品名 | 价格\n台灯 | 12"
    click_button(page, "放行")
    assert_page_shows(page, "邮箱已满")
    assert not re.search("[A-Za-z]", page.locator(".notice").inner_text())


def test_try_scores_outlook_message_and_text_that_resembles_header(sign_in):
    page = sign_in(None, "/admin/try")
    upload = make_msg({0x0037001F: "季度报告", 0x1000001F: "cheap lamps"})
    page.get_by_label("choose a saved").set_input_files({"name": "a.msg", "mimeType": "x/y", "buffer": upload})
    click_button(page, "Score it")
    assert_page_shows(page, "cheap lamps")
    assert page.locator("h1").inner_text() == "季度报告"
    click_link(page, "Try another")
    page.get_by_label("Paste a message").fill("Attention: your mailbox is full\nSign in now")
    click_button(page, "Score it")
    assert page.locator(".message .text").inner_text() == "Attention: your mailbox is full\nSign in now"


def test_review_entry_opens_and_stale_form_warns(site, sign_in, user, monkeypatch):
    engine = Filter(settings=site.settings)
    engine.learn(make_message("the quarterly figures", "suspect example"), spam=True)
    monkeypatch.setattr("mailfilter.app.review.is_contradicted", lambda _row, spam: spam)
    page = sign_in(None, "/admin/review")
    click_link(page, "suspect example")
    assert_page_shows(page, "the quarterly figures")
    assert engine.forget(make_message("the quarterly figures", "suspect example"))
    click_button(page, "Train as ham")
    assert_page_shows(page, "1 message is no longer in the training set")
    assert not page.locator(".notice.success").count()
