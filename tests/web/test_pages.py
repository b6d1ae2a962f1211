"""The content and actions of the pages, and the completeness of the Chinese catalog."""

import ast
import base64
import gzip
import re
import time
from html import unescape
from pathlib import Path
from string import Formatter

import pytest
from jinja2 import nodes

import mailfilter
from mailfilter.classifier.signals.table import SIGNALS_BY_NAME
from mailfilter.store.history import History, HistoryEntry
from mailfilter.store.outbound_usage import reserve_recipients
from mailfilter.web.language import CHINESE_TRANSLATIONS, select_language
from mailfilter.web.rendering import get_environment, sanitize_mail_text
from tests.support.commands import find_free_port
from tests.support.mail import make_message
from tests.web.site import LI, WANG, add_to_quarantine, get_quarantined_recipients, serve_site

PACKAGE_DIRECTORY = Path(mailfilter.__file__).parent


def test_user_quarantine_is_paginated_by_ascending_score(site):
    ids = [add_to_quarantine(site.settings, f"发票 {number}", score=100 - number) for number in range(52)][::-1]
    add_to_quarantine(site.settings, "another matter")
    li = site.sign_in(LI)
    first_page = li.get("/held?subject=%E7%99%BC%E7%A5%A8")  # in Traditional characters
    assert first_page.ids + li.get(unescape(re.search('rel="next" href="([^"]+)', first_page.html)[1])).ids == ids
    assert "Deleted 50 messages." in li.post("/held", {"id": first_page.ids, "action": "delete"}).text


def test_failed_release_shows_cause_and_keeps_message(site, hop):
    deliverable_id, deferred_id = (
        add_to_quarantine(site.settings, "for Li", LI),
        add_to_quarantine(site.settings, "for Wang", WANG),
    )
    hop.script[f"RCPT TO:<{WANG}"] = "452 4.2.2 Mailbox full"
    page = site.sign_in().post("/admin/quarantine", {"id": [deliverable_id, deferred_id], "action": "release"})
    assert re.search("Released 1 message.*still quarantined.*for Wang.*Mailbox full", page.text)
    user_text = site.sign_in(WANG).post("/held", {"id": deferred_id, "action": "release"}).text
    assert "Mailbox full" in user_text and hop.address not in user_text and hop.address in page.text
    assert page.ids == [*get_quarantined_recipients(site.settings)] == [deferred_id]


def test_unreachable_next_hop_is_explained_without_system_error():
    with serve_site(relay=f"127.0.0.1:{find_free_port()}") as site:
        id = add_to_quarantine(site.settings)
        for language, expected in (("en", "The mail server cannot be reached."), ("zh", "无法连接邮件服务器。")):
            page = site.sign_in(Accept_Language=language).post("/admin/quarantine", {"id": id, "action": "release"})
            assert expected in page.text and not re.search("Errno|connect|stays in", page.text, re.I)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("❤\ufe0f\u200d🔥 1\u202f000\u2009€ می\u200cخواهم", "❤\ufe0f\u200d🔥 1\u202f000\u2009€ می\u200cخواهم"),
        ("\ufeffpay\u200dpal\u200b \u200eof\xadfer", "paypal offer"),
        ("a\u202eb\x1b\n", "a\\u202eb\\x1b\\n"),
        ("a\u200d@example.org".encode(), "a\\u200d@example.org"),
    ],
)
def test_mail_text_keeps_typography_and_escapes_controls(text, expected):
    assert sanitize_mail_text(text) == expected


def test_try_rejects_files_that_are_not_one_message(site):
    def upload(data):
        part_start = b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n'
        body = part_start % (b"token", b"") + admin.csrf_token.encode() + b"\r\n"
        body += part_start % (b"file", b'; filename="a"') + data + b"\r\n--b--\r\n"
        return admin.get("/admin/try", "POST", body, Content_Type="multipart/form-data; boundary=b")

    admin, png, raw = site.sign_in(), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", make_message("lamps", "offer")
    mbox = b"From a@example.org Mon Jan  4 10:00:00 2027\n" + raw + b"\n\n"
    pages = [upload(data) for data in (png, b"\xd0\xcf\x11\xe0 damaged", mbox * 2, raw.decode().encode("utf-16"))]
    for page in (*pages, admin.post("/admin/try", {"carried": base64.b64encode(png), "action": "ham"})):
        assert page.status == 400 and "not a single mail message" in page.text and "Train as" not in page.text
    for data in (b"\xef\xbb\xbf" + raw, gzip.compress(raw), mbox):
        assert '"mail-subject">offer<' in upload(data).html
    for text in ("https://a.example/login now", "From now on, sign in here"):
        assert f'dir="auto">{text}' in admin.post("/admin/try", {"text": text}).html


def test_stale_forms_report_no_success(site):
    li = site.sign_in(LI)
    for page, expected in [
        (li.post("/preferences", {"sender": "a@b.example"}), "already removed"),
        (li.post("/preferences", {"action": "add", "label": "ham", "address": "b.example"}), "Nothing was added"),
        (li.post("/held", {"action": "undo", "deletion": "0"}), "Nothing was restored"),
        (site.sign_in().post("/admin/review", {"id": "00", "action": "forget"}), "no longer in the training set"),
    ]:
        assert expected in page.text and "notice success" not in page.html


def test_admin_releases_single_recipient_copy(site, hop):
    id = add_to_quarantine(site.settings, "shared", LI, WANG)
    site.sign_in().post("/admin/quarantine", {"id": id, "action": "release", "copy": WANG.encode().hex()})
    assert (hop.messages[0].recipients, get_quarantined_recipients(site.settings)) == ([WANG], {id: [LI]})


def test_empty_pages_and_forms_show_advice(site):
    admin, li = site.sign_in(), site.sign_in(LI)
    for page, advice in [
        (admin.get("/admin"), "mailfilter train --mailbox"),
        (admin.get("/admin/history"), "Send yourself one"),
        (admin.get("/admin/history?subject=x"), "Try fewer words"),
        (admin.get("/admin/quarantine"), "spam_action"),
        (admin.get("/admin/review"), "mailfilter evaluate"),
        (admin.post("/admin/try", {"text": " "}), "choose a file first"),
        (li.get("/held"), "Junk folder"),
        (li.get("/preferences"), "Release a quarantined message"),
        (li.post("/held", {"action": "release"}), "Select the messages"),
    ]:
        assert page.status == 200 and advice in page.text and "<code>" not in page.text


def test_overview_names_login_over_outbound_limit(site):
    reserve_recipients(site.settings.home, "<b>ann@example.net", 940, 500, time.time())
    admin = site.sign_in()
    for language in ("en", "zh-CN"):
        assert "<b>ann@example.net" in admin.get("/admin", Accept_Language=language).text


def test_overview_shows_weekly_counts_and_history_filters_disagreements(site):
    entry = HistoryEntry(time.time(), b"a@x.example", [LI.encode()], "", "", "agreed", -3, "ham", "model", (), "tag")
    disagreement = entry._replace(
        subject="ours alone", verdict="spam", old_verdict="ham", signals=("program", "retired")
    )
    History(site.settings).add([entry, entry, entry, disagreement])
    admin = site.sign_in()
    assert re.search("1 caught only by mailfilter.*Delivered 3.*Caught 1 25%", admin.get("/admin").text)
    page = admin.get("/admin/history?disagreed=1", Accept_Language="zh-CN").text
    assert "ours alone" in page and "agreed" not in page and CHINESE_TRANSLATIONS["signals"]["program"] in page
    assert SIGNALS_BY_NAME["program"].description in admin.get("/admin/history").text


@pytest.mark.parametrize(
    ("field", "language"),
    [
        ("", "en"),
        ("zh-TW", "zh"),
        ("en-GB,en;q=0.9,zh;q=0.8", "en"),
        ("de, en;q=0.5, ZH-cn ; q=0.7", "zh"),
        ("zh;q=0", "en"),
        ("zha,zh;q=x", "en"),
    ],
)
def test_accept_language_selects_language(field, language):
    assert select_language(field) == language


def test_chinese_catalog_matches_source_text():
    english = set()
    for path in (PACKAGE_DIRECTORY / "web/templates").iterdir():
        calls = get_environment("en").parse(path.read_text()).find_all(nodes.Call)
        english |= {
            call.args[0].value for call in calls if getattr(call.node, "name", "") in ("_", "translate_bilingual")
        }
    for path in (PACKAGE_DIRECTORY / "web").glob("*.py"):
        calls = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        english |= {
            call.args[0].value for call in calls if getattr(call.func, "id", "") in ("_", "_translate_bilingual")
        }
    assert english == CHINESE_TRANSLATIONS["text"].keys()
    for pair in CHINESE_TRANSLATIONS["text"].items():
        english_fields, chinese_fields = ({name for _, name, *_ in Formatter().parse(text) if name} for text in pair)
        assert english_fields == chinese_fields, pair


def test_chinese_catalog_covers_signals_and_advice():
    assert CHINESE_TRANSLATIONS["signals"].keys() == SIGNALS_BY_NAME.keys()
    topics = re.findall(
        r'(?:Advice\(\s*f?|topic(?:, text)? = )"([^"]+)"', (PACKAGE_DIRECTORY / "app/status.py").read_text()
    )
    assert CHINESE_TRANSLATIONS["advice"].keys() == {
        topic.format(stalled=label) for topic in topics for label in ("ham", "spam")
    }
