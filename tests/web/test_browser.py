"""End-to-end tests of the user's and the admin's pages, with the real daemon and Chromium."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import MAILFILTER, is_listening, run_mailfilter
from tests.support.daemon import Daemon
from tests.support.mail import make_sample
from tests.web.browser import PHONE_VIEWPORT, assert_page_shows, click_button, click_link
from tests.web.site import LI, WANG, extract_link, get_body, parse_email


def test_user_releases_message_from_digest_link(open_page, trained_filter, tmp_path, monkeypatch):
    monkeypatch.setenv("MAILFILTER_LOCAL_DOMAINS", "example.org")
    to_release, to_delete = (
        make_sample(number, spam=True, purity=0.8).replace(b"a@example.org", b"shop@sender.example")
        for number in (101, 102)
    )
    subject, inbox = parse_email(to_release)["Subject"], tmp_path / "Maildir"
    with Daemon("--relay", f"maildir:{inbox}", "--spam-action", "quarantine", protocols="smtp web") as daemon:
        assert daemon.send(to_release, recipients=[LI, WANG]).startswith("250")
        assert daemon.send(to_delete, recipients=[LI]).startswith("250")
        # The digest is relayed through the filter, which must not quarantine it.
        run_mailfilter("digest", "--relay", f"127.0.0.1:{daemon.ports['smtp']}")
        before = set(inbox.glob("new/*"))
        [digest] = [raw for path in before if f"Delivered-To: {LI}".encode() in (raw := path.read_bytes())]

        page = open_page(viewport=PHONE_VIEWPORT, locale="zh-CN", color_scheme="dark")
        page.set_content(get_body(digest, "html"))
        click_link(page, "查看并放行")
        page.wait_for_url("**/held")
        click_link(page, subject)
        assert_page_shows(page, "隔离原因")
        click_link(page, "← 隔离邮件")
        page.get_by_role("checkbox", name=subject).press("Space")
        page.get_by_role("button", name="放行").press("Enter")
        assert_page_shows(page, "已放行 1 封邮件")
        [released] = [path.read_bytes() for path in set(inbox.glob("new/*")) - before]
        assert released.endswith(to_release) and parse_email(released).get_all("Delivered-To") == [LI]

        page.get_by_label("全选").check()
        click_button(page, "删除")
        assert_page_shows(page, "已删除 1 封邮件")
        page.reload()
        assert_page_shows(page, "您没有被隔离的邮件")
        assert not page.locator(".notice").count()
        click_link(page, "发件人")
        page.get_by_role("checkbox", name="shop@sender.example").check()
        click_button(page, "移除")
        assert_page_shows(page, "已移除 1 项偏好")
        assert daemon.stop() == 0
    assert extract_link(digest).partition("key=")[2] not in daemon.log


def test_admin_pages_work_in_web_demo(open_page, tmp_path):
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([MAILFILTER, "demo", "--web"], stdout=subprocess.PIPE, text=True, env=variables) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output:
                output += demo.stdout.readline() or pytest.fail(output)
            admin_link, user_link = re.findall(r"http://\S+", output)
            page = open_page()
            page.goto(user_link)
            assert_page_shows(page, "Dangerous attachment")
            page.goto(admin_link)
            _check_admin_pages(page, Path(re.search(r"digest is in (\S+),", output)[1]))
        finally:
            demo.send_signal(signal.SIGTERM)
    assert demo.returncode == 0 and not is_listening(int(re.search(r":(\d+)/", admin_link)[1]))
    assert list(tmp_path.iterdir()) == []


def _check_admin_pages(page, inbox):
    assert_page_shows(page, "The last 7 days")
    assert page.locator(".days li").count() == 7

    click_link(page, "History")
    page.get_by_label("Sender").fill("@examp1e.org")
    click_button(page, "Search")
    page.wait_for_url("**/history?sender=*")
    page.locator("summary").click()
    click_link(page, "Read, release or train on it")
    assert_page_shows(page, "The sender's domain is made to look like yours.")
    click_button(page, "Release")
    assert_page_shows(page, "Released 1 message")
    assert any(b"payroll@examp1e.org" in path.read_bytes() for path in inbox.iterdir())

    click_link(page, "Quarantine")
    for action, notice in (("Train as spam", r"Learned \d messages as spam"), ("Delete", r"Deleted \d messages")):
        page.get_by_label("Select all").check()
        click_button(page, action)
        assert_page_shows(page, re.compile(notice))
    assert_page_shows(page, "The quarantine is empty")

    click_link(page, "Review")
    page.locator(".row", has_text="Learned as ham").first.get_by_role("checkbox").check()
    click_button(page, "Train as spam")
    assert_page_shows(page, "Learned 1 message as spam")

    click_link(page, "Try")
    page.get_by_label("Paste a message").fill("恭喜您获得万元大奖，立即点击免费领取现金！")
    click_button(page, "Score it")
    assert_page_shows(page, "The strongest words")
    assert "Spam" in page.locator(".verdict").inner_text()
    click_link(page, "Try another")
    upload = "Subject: 代开发票\nContent-Type: text/plain; charset=gbk\n\n发票点数优惠，欢迎来电！".encode("gbk")
    page.get_by_label("choose a saved").set_input_files({"name": "a.eml", "mimeType": "text/plain", "buffer": upload})
    click_button(page, "Score it")
    assert_page_shows(page, "发票点数优惠")
    click_button(page, "Train as ham")
    assert_page_shows(page, "Learned as ham")
    assert "Ham" in page.locator(".verdict").inner_text()

    page.set_viewport_size(PHONE_VIEWPORT)
    for name, text in (
        ("Overview", "In quarantine"),
        ("History", "The outcome of"),
        ("Review", "Training examples to review"),
    ):
        click_link(page, name)
        assert_page_shows(page, text)
    click_button(page, "Sign out")
    assert_page_shows(page, "You are signed out")
