"""Releases from the pages into real mailboxes: Chromium, nginx with HTTPS, PostgreSQL, Postfix and Dovecot's LMTP."""

import re

import pytest

from tests.support.commands import find_free_port, run_mailfilter, wait_until
from tests.support.daemon import GTUBE, Daemon
from tests.support.dovecot import Dovecot
from tests.support.mail import make_message
from tests.support.nginx import run_nginx
from tests.support.postfix import Postfix
from tests.support.recipes import Recipes
from tests.web.browser import assert_page_shows, click_button, click_link
from tests.web.site import add_to_quarantine, extract_link, get_quarantined_recipients, parse_email, serve_site

LI, WANG = "li@example.net", "wang@example.net"
LMTP_CONFIG_TEMPLATE = """\
protocols = imap lmtp
postmaster_address = postmaster@example.net
service lmtp {{
  inet_listener lmtp {{
    address = 127.0.0.1
    port = {port}
  }}
}}
"""


@pytest.fixture(scope="module")
def dovecot():
    lmtp_port = find_free_port()
    with Dovecot(LMTP_CONFIG_TEMPLATE.format(port=lmtp_port)) as dovecot:
        dovecot.lmtp_port = lmtp_port
        yield dovecot


def read_inbox(user_home):
    return [
        path.read_bytes() for path in sorted(user_home.glob("Maildir/new/*"), key=lambda path: path.stat().st_mtime)
    ]


def test_user_releases_through_nginx_postfix_and_lmtp(dovecot, postgres_url, open_page, home, tmp_path):
    li_home, wang_home = dovecot.add_user(LI), dovecot.add_user(WANG)
    recipes, https_port, postfix = Recipes(), find_free_port(), Postfix(find_free_port())
    postfix.configure("-e", f"relay_transport = lmtp:inet:[127.0.0.1]:{dovecot.lmtp_port}")
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(
        recipes.build_config("postfix/before-queue.sh")
        + f'spam_action = "quarantine"\nlocal_domains = ["example.net"]\nweb_url = "https://127.0.0.1:{https_port}"\n'
    )
    with (
        postfix.apply_setup(recipes, "before-queue"),
        Daemon(protocols="web") as daemon,
        run_nginx(tmp_path, https_port, find_free_port(), daemon.ports["web"]),
    ):
        assert postfix.send(make_message(GTUBE, "the invoice"), recipients=[LI, WANG]) == 250
        run_mailfilter("digest")
        [digest] = wait_until(lambda: read_inbox(li_home))
        page = open_page(ignore_https_errors=True)
        page.goto(extract_link(digest))
        assert page.url.startswith("https:") and all(cookie["secure"] for cookie in page.context.cookies())
        page.get_by_role("checkbox", name="the invoice").check()
        click_button(page, "Delete")
        click_button(page, "Undo")
        assert_page_shows(page, "Restored 1 message.")
        click_link(page, "the invoice")
        click_button(page, "Release")
        assert_page_shows(page, "Released 1 message")
        wait_until(lambda: len(read_inbox(li_home)) == 2 and not postfix.has_queued_mail())
    released = parse_email(read_inbox(li_home)[1])
    assert released["Subject"] == "the invoice" and released["X-Spam-Status"].startswith("No")
    assert not any(GTUBE.encode() in raw for raw in read_inbox(wang_home))
    assert f'"recipients": ["{WANG}"]'.encode() in run_mailfilter("quarantine", "list", "--json").stdout


def test_release_over_lmtp_keeps_copy_of_unknown_user(dovecot, database_setting):
    known, unknown = f"known-{bool(database_setting):d}@example.net", "unknown@example.net"
    user_home = dovecot.add_user(known)
    with serve_site(relay=f"lmtp:127.0.0.1:{dovecot.lmtp_port}") as site:
        id = add_to_quarantine(site.settings, "shared", unknown, known)
        page = site.sign_in().post("/admin/quarantine", {"id": id, "action": "release"})
        assert re.search("only partly done.*shared — The mailbox does not exist", page.text)
        assert get_quarantined_recipients(site.settings) == {id: [unknown]}
    assert [parse_email(raw)["Subject"] for raw in read_inbox(user_home)] == ["shared"]
