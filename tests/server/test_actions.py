"""The proxy's spam actions: tag, quarantine, redirect and reject."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor

from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.commands import MAILFILTER, require_program, wait_until
from tests.support.daemon import Daemon, split_filter_fields


def read_quarantined_messages():
    quarantine = Quarantine(load_settings())
    return [quarantine.read(entry.id) for entry in quarantine.iter_messages()]


def test_default_action_tags_spam_and_keeps_subject(proxy, hop, spam):
    proxy.send(b"X-Spam-Status: No\r\n" + spam)
    fields, rest = split_filter_fields(hop.messages[0].raw)
    assert (fields["X-Spam-Flag"], fields["X-Mailfilter"], rest) == ("YES", "spam; reason=gtube", spam)


def test_quarantine_stores_original_message_and_ends_transaction(hop, ham, spam):
    flags = ("--relay", hop.address, "--spam-action", "quarantine", "--subject-prefix", "[S]")
    with Daemon(*flags, protocols="lmtp") as daemon, daemon.connect("lmtp") as client:
        reply = client.send(spam, "", ["a@x", "b@x"])
        [(entry, raw)] = read_quarantined_messages()
        assert [reply, client.read_reply()] == [f"250 2.0.0 Ok: held as {entry.id}"] * 2
        assert (entry.sender, entry.recipients, entry.subject, raw) == (b"", [b"a@x", b"b@x"], "note", spam)
        wait_until(lambda: hop.sessions[0][-1] == b"QUIT")
        assert client.send(ham, recipients=["c@x"]).startswith("250")
        assert [message.recipients for message in hop.messages] == [["c@x"]]
        assert entry.id in daemon.wait_for_log_line(" action=quarantine")


def test_released_message_is_not_quarantined_again(hop, ham, home):
    with Daemon("--relay", hop.address, "--spam-action", "quarantine", "--block-senders", "example.org") as daemon:
        daemon.send(b"X-Mailfilter: ham; reason=released\r\n" + ham)
        assert (len(read_quarantined_messages()), hop.messages) == (1, [])
        released_copy = Filter(home).begin_release(ham, [b"b@example.net"])
        assert daemon.send(released_copy).startswith("250")
    assert split_filter_fields(hop.messages[0].raw)[0]["X-Mailfilter"].startswith("ham; reason=released")


def test_full_quarantine_tags_and_delivers_spam(hop, spam):
    with Daemon("--relay", hop.address, "--spam-action", "quarantine", "--quarantine-limit", len(spam) + 10) as daemon:
        assert [daemon.send(spam)[:3] for _ in range(2)] == ["250"] * 2
        assert "action=tag" in daemon.wait_for_log_line("the quarantine is full")
    assert len(read_quarantined_messages()) == len(hop.messages) == 1
    assert hop.messages[0].raw.startswith(b"X-Spam-Flag: YES")


def test_full_disk_defers_and_leaves_no_partial_entry(hop, spam):
    limited_command = (require_program("prlimit"), "--fsize=1000000", MAILFILTER)
    with Daemon("--relay", hop.address, "--spam-action", "quarantine", command=limited_command) as daemon:
        assert daemon.send(spam + b"filler\r\n" * 300_000).startswith("451")
        assert daemon.send(spam).startswith("250")
    assert ([raw for _, raw in read_quarantined_messages()], hop.messages) == ([spam], [])


def test_locked_quarantine_blocks_only_spam(hop, ham, spam, home):
    with Daemon("--relay", hop.address, "--spam-action", "quarantine", "--relay-timeout", "2") as daemon:
        daemon.send(spam)
        lock = sqlite3.connect(home / "quarantine.sqlite")
        lock.execute("BEGIN EXCLUSIVE")
        with ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(daemon.send, spam) for _ in range(8)]
            assert daemon.send(ham + b"large\r\n" * 100_000).startswith("250")
            assert not any(future.done() for future in futures)
            assert {future.result()[:3] for future in futures} == {"451"}
        lock.close()
        assert daemon.send(spam).startswith("250")


def test_redirect_replaces_recipients(hop, spam):
    flags = ("--spam-action", "redirect", "--redirect-to", "junk@example.net", "--subject-prefix", "[S]")
    with Daemon("--relay", hop.address, *flags) as daemon, daemon.connect() as client:
        client.send_command("XFORWARD ADDR=192.0.2.1")
        assert client.send(spam, recipients=["a@x", "b@x"]).startswith("250")
        hop.script["RCPT TO:<junk"] = "550 5.1.1 Nobody"
        assert client.send(spam).startswith("451")
        daemon.wait_for_log_line("refused the mail for redirect_to: 550 5.1.1 Nobody")
    [(commands, raw)] = hop.messages
    assert commands == [b"XFORWARD ADDR=192.0.2.1", b"MAIL FROM:<a@example.org>", b"RCPT TO:<junk@example.net>"]
    fields, rest = split_filter_fields(raw)
    assert fields["X-Mailfilter"] == "spam; reason=gtube; for=a@x,b@x; prefix=%5BS%5D"
    assert rest == spam.replace(b"Subject: ", b"Subject: [S] ")


def test_reject_exempts_postmaster_and_ignores_auth_parameter(hop, spam):
    with Daemon("--relay", hop.address, "--spam-action", "reject", "--before-queue") as daemon:
        with daemon.connect() as client:
            for command in ("MAIL FROM:<a@x> AUTH=a@x", "RCPT TO:<b@x>", "DATA"):
                client.send_command(command)
            assert client.send_command(spam + b".") == "550 5.7.1 Message rejected as spam"
        assert daemon.send(spam, recipients=["b@x", "postmaster@x"]).startswith("250")
    assert [message.recipients for message in hop.messages] == [["b@x", "postmaster@x"]]


def test_xforward_address_is_matched_against_allow_networks(hop, ham):
    flags = ("--allow-senders", "a@example.org", "--allow-networks", "192.0.2.0/24")
    with Daemon("--relay", hop.address, *flags) as daemon, daemon.connect() as client:
        client.send_command("XFORWARD ADDR=192.0.2.1")
        client.send(ham)
        client.send(ham)
    field_values = [split_filter_fields(message.raw)[0]["X-Mailfilter"] for message in hop.messages]
    assert field_values == ["ham; reason=allowed", "unsure; reason=untrained"]
