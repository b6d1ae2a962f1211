"""`mailfilter quarantine`, from the command line to a next hop."""

import base64
import os
import pty
import subprocess
import time

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from mailfilter.store.quarantine.queries import Quarantine
from tests.store.hosts import Host
from tests.support.commands import MAILFILTER, find_free_port, wait_until
from tests.support.daemon import GTUBE, Daemon, split_filter_fields, to_crlf
from tests.support.mail import make_message
from tests.support.next_hop import DISCONNECT, STALL, NextHop

ANN, BO = "ann@example.org", "bo@example.net"
SPAM = to_crlf(make_message(f"{GTUBE}\n.\n发票", "代开发票"))


@pytest.fixture
def host(home):
    return Host(home)


def add_to_quarantine(raw=SPAM, sender="sender@example.com", recipients=(ANN, BO), score=7.5, subject="offer"):
    addresses = [recipient.encode() for recipient in recipients]
    return Quarantine(load_settings()).add(raw, sender.encode(), addresses, score=score, subject=subject)


def add_backdated(monkeypatch, days_ago, **options):
    received_at = time.time() - days_ago * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: received_at)
        return add_to_quarantine(**options)


def test_release_through_filter_delivers_original_message(home, database_setting):
    host = Host(home, database_setting)
    recipients = [ANN, '"b o"@example.net']
    with NextHop() as hop, Daemon("--relay", hop.address, "--spam-action", "quarantine") as daemon:
        assert daemon.send(SPAM, "", recipients).startswith("250")
        [entry] = host.list_quarantined()
        assert (entry["sender"], entry["recipients"], entry["subject"]) == ("", recipients, "代开发票")
        assert hop.messages == []
        assert host.run("quarantine", "show", "--raw", entry["id"]).stdout == SPAM
        host.run("quarantine", "release", entry["id"], "--relay", f"127.0.0.1:{daemon.ports['smtp']}")
    [delivered] = hop.messages
    assert b"MAIL FROM:<> BODY=8BITMIME" in delivered.commands
    assert delivered.recipients == recipients
    fields, original = split_filter_fields(delivered.raw)
    assert original == SPAM
    assert "X-Spam-Flag" not in fields
    assert fields["X-Mailfilter"].startswith("ham; reason=released")
    assert (host.list_quarantined(), host.get_class_counts()) == ([], (1, 0))


def test_full_quarantine_tags_spam_and_shows_in_status(host):
    flags = "--spam-action", "quarantine", "--quarantine-limit", len(SPAM) + 10
    with NextHop() as hop, Daemon("--relay", hop.address, *flags) as daemon:
        assert [daemon.send(SPAM)[:3] for _ in range(2)] == ["250", "250"]
    assert [split_filter_fields(message.raw)[0]["X-Spam-Flag"] for message in hop.messages] == ["YES"]
    assert len(host.list_quarantined()) == 1
    assert b"quarantine is full" in host.run("status").stdout


def test_list_applies_search_filters(host, monkeypatch):
    old = add_backdated(monkeypatch, 9, recipients=[ANN], score=5)
    bounce = add_backdated(monkeypatch, 2, sender="", recipients=["Bo@Example.NET"], score=20)
    new = add_to_quarantine()
    for filters, ids in {
        "": [old, bounce, new],
        f"--recipient {BO}": [bounce, new],
        "--recipient @example.org": [old, new],
        "--recipient nn@example.org": [],
        "--sender <>": [bounce],
        "--sender <> --sender SENDER@example.com": [old, bounce, new],
        "--since 3d --older-than 1d": [bounce],
        "--min-score 7.5": [bounce, new],
        f"--max-score 7.5 --recipient {BO}": [new],
    }.items():
        assert [entry["id"] for entry in host.list_quarantined(*filters.split())] == ids, filters


def test_expire_deletes_only_old_mail(host, monkeypatch):
    _, recent, new = add_backdated(monkeypatch, 31), add_backdated(monkeypatch, 29), add_to_quarantine()
    assert host.run("quarantine", "expire").stdout.startswith(b"Expired 1 message,")
    assert [entry["id"] for entry in host.list_quarantined()] == [recent, new]
    host.run("quarantine", "expire", "--older-than", "14", status=75)
    host.run("quarantine", "expire", "--older-than", "14d")
    assert [entry["id"] for entry in host.list_quarantined()] == [new]


def test_show_and_list_decode_mail_and_escape_control_characters(host):
    control_text = "\x1b]0;title\x07\x9b2J\u202e"
    raw = (
        b"Subject: =?gbk?B?%s?= \x1b[2J\nContent-Type: multipart/mixed; boundary=b\n\n"
        b"--b\nContent-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: base64\n\n%s\n"
        b"--b\nContent-Type: text/html\n\n<p>cheap <b>watches</b>&#27;</p>\n"
        b'--b\nContent-Type: application/pdf; name="bill.pdf"\n\n%%PDF\n--b--\n'
    ) % (base64.b64encode("代开发票".encode("gbk")), base64.b64encode(f"第一行\n第二行{control_text}".encode()))
    id = add_to_quarantine(raw, control_text, [control_text], subject=f"优惠\n{control_text}")
    output = host.run("quarantine", "show", id).stdout.decode()
    for text in ("Subject: 代开发票", "第一行\n第二行", "cheap watches", "bill.pdf"):
        assert text in output
    table, lines = (host.run("quarantine", "list", *flags).stdout.decode() for flags in ([], ["--json"]))
    assert "优惠" in table
    assert len(table.splitlines()) == 2
    assert (output + table + lines).replace("\n", "").isprintable()
    master_fd, slave_fd = pty.openpty()
    result = subprocess.run([MAILFILTER, "quarantine", "show", "--raw", id], stdout=slave_fd, stderr=subprocess.PIPE)
    os.close(master_fd)
    os.close(slave_fd)
    assert result.returncode == 1
    assert b"a file or a pipe" in result.stderr


def test_recipient_flag_leaves_other_copies_quarantined(host):
    id = add_to_quarantine(recipients=[ANN, BO, "cy@example.org"])
    with NextHop() as hop:
        host.run("quarantine", "release", id, "--relay", hop.address, "--recipient", "dee@example.org", status=1)
        assert Filter().check(SPAM).verdict == "spam"
        host.run("quarantine", "release", id, "--relay", hop.address, "--recipient", BO.upper(), "--no-learn")
    host.run("quarantine", "delete", id, "--recipient", ANN)
    assert [message.recipients for message in hop.messages] == [[BO]]
    assert [entry["recipients"] for entry in host.list_quarantined()] == [["cy@example.org"]]
    assert host.get_class_counts() == (0, 0)


@pytest.mark.parametrize(
    ("script", "lmtp", "status", "remaining"),
    [
        ({"MAIL": "451 4.3.0 Later"}, False, 75, [ANN, BO]),
        ({".": "554 5.7.1 No"}, False, 1, [ANN, BO]),
        ({".": DISCONNECT}, False, 75, [ANN, BO]),
        ({f"RCPT TO:<{BO}": "550 5.1.1 Unknown"}, False, 1, [BO]),
        ({f". {ANN}": "452 4.2.2 Over quota"}, True, 75, [ANN]),
    ],
)
def test_failed_release_keeps_message_for_undelivered_recipients(host, script, lmtp, status, remaining):
    id = add_to_quarantine()
    with NextHop(script, lmtp=lmtp) as hop:
        result = host.run("quarantine", "release", id, "--relay", hop.address, status=status)
        assert b"stays in the quarantine" in result.stderr
        assert [entry["recipients"] for entry in host.list_quarantined()] == [remaining]
        assert Filter().model_state().ham == (len(remaining) < 2)
        hop.script.clear()
        host.run("quarantine", "release", id, "--relay", hop.address)
    assert hop.messages[-1].recipients == remaining
    assert host.list_quarantined() == []


def test_release_with_unreachable_next_hop_keeps_message(host):
    host.run("quarantine", "release", add_to_quarantine(), "--relay", f"127.0.0.1:{find_free_port()}", status=75)
    assert len(host.list_quarantined()) == 1


def test_terminated_release_clears_its_claim(host):
    id = add_to_quarantine()
    with NextHop({"DATA": STALL}) as hop:
        process = subprocess.Popen([MAILFILTER, "quarantine", "release", id, "--relay", hop.address])
        wait_until(lambda: any(b"DATA" in session for session in hop.sessions))
        assert b"being released" in host.run("quarantine", "delete", id, status=75).stderr
        process.terminate()
        assert process.wait(30) != 0
    host.run("quarantine", "delete", id)


def test_unknown_id_does_not_abort_other_ids(host, tmp_path):
    first, second, third = add_to_quarantine(), add_to_quarantine(), add_to_quarantine()
    maildir = tmp_path / "Maildir"
    result = host.run("quarantine", "release", first, "nope", second, first, "--relay", f"maildir:{maildir}", status=1)
    assert result.stderr.count(b"\n") == 1
    assert len(list((maildir / "new").iterdir())) == 2
    host.run("quarantine", "delete", first, third.upper(), status=1)
    assert host.list_quarantined() == []
