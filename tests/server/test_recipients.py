"""Per-recipient decisions: separate copies over LMTP, and spamd's User field."""

import pwd

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.server.protocols.users import build_request_envelope, resolve_labeler
from tests.server.test_actions import read_quarantined_messages
from tests.support.daemon import Daemon, send_spamd_request, split_filter_fields
from tests.support.next_hop import NextHop

RECIPIENT_LIST_FLAGS = ("--block-recipients", "no@x,never@x", "--allow-recipients", "yes@x")


def send_lmtp(client, raw, *names):
    """Send `raw` to NAME@x for each of `names`, and return the reply code of each recipient."""
    client.send_command("MAIL FROM:<a@example.org> RET=HDRS")
    for name in names:
        client.send_command(f"RCPT TO:<{name}@x> NOTIFY=NEVER")
    client.send_command("DATA")
    return [client.send_command(raw.replace(b"\n.", b"\n..") + b".")[:3], *(client.read_reply()[:3] for _ in names[1:])]


def pop_copies(hop):
    messages, hop.messages[:] = hop.messages[:], []
    return [
        (*message.recipients, split_filter_fields(message.raw)[0]["X-Mailfilter"].split(";")[0]) for message in messages
    ]


def test_lmtp_recipients_with_different_decisions_get_separate_copies_and_replies(ham):
    with (
        NextHop(lmtp=True) as hop,
        Daemon("--relay", hop.address, *RECIPIENT_LIST_FLAGS, protocols="lmtp spamd") as daemon,
    ):
        client = daemon.connect("lmtp")
        assert send_lmtp(client, ham, "no", "yes", "a", "never") == ["250"] * 4
        assert hop.messages[1].commands == [b"MAIL FROM:<a@example.org> RET=HDRS", b"RCPT TO:<yes@x> NOTIFY=NEVER"]
        assert {split_filter_fields(message.raw)[1] for message in hop.messages} == {ham}
        assert pop_copies(hop) == [("no@x", "never@x", "spam"), ("yes@x", "ham"), ("a@x", "unsure")]

        hop.script = {". never@x": "452 4.2.2 Full", ". yes@x": "550 5.1.1 Gone"}
        assert send_lmtp(client, ham, "no", "yes", "a", "never") == ["250", "550", "250", "452"]
        assert len(pop_copies(hop)) == 3

        hop.script = {". b@x": "hang up"}
        assert send_lmtp(client, ham, "no", "a", "yes", "b", "never") == ["250", "250", "451", "451", "250"]
        assert pop_copies(hop) == [("no@x", "never@x", "spam"), ("a@x", "b@x", "unsure")]

        replies = iter([None, "450 4.2.0 Not now"])
        hop.script = {"RCPT TO:<never": lambda: next(replies)}
        assert send_lmtp(client, ham, "no", "a", "never") == ["250", "250", "450"]
        assert pop_copies(hop) == [("no@x", "spam"), ("a@x", "unsure")]

        def is_spam(user, extra_fields=b""):
            return (
                "True" in send_spamd_request(daemon.ports["spamd"], "CHECK", extra_fields + ham, f"User: {user}\r\n")[0]
            )

        assert [is_spam("No@x"), is_spam("a@x"), is_spam("nobody", b"Delivered-To: no@x\r\n")] == [True, False, True]


@pytest.mark.parametrize(
    ("action", "code", "diverted"),
    [("quarantine", "250", []), ("reject", "550", []), ("redirect", "250", [("junk@x", "spam")])],
)
def test_spam_action_applies_only_to_recipients_with_spam_verdict(hop, ham, action, code, diverted):
    flags = ("--spam-action", action, "--redirect-to", "junk@x", "--before-queue")
    with (
        Daemon("--relay", hop.address, *RECIPIENT_LIST_FLAGS, *flags, protocols="lmtp") as daemon,
        daemon.connect("lmtp") as client,
    ):
        assert send_lmtp(client, ham, "no", "a", "never") == [code, "250", code]
        assert (b"for=no@x,never@x" in hop.messages[0].raw) == (action == "redirect")
        assert pop_copies(hop) == [*diverted, ("a@x", "unsure")]
        assert "queued as" not in daemon.wait_for_log_line(f"action={action}")
    expected_recipients = [[b"no@x", b"never@x"]] if action == "quarantine" else []
    assert [entry.recipients for entry, _ in read_quarantined_messages()] == expected_recipients


@pytest.mark.parametrize(
    ("user", "has_delivered_to", "expected_recipients"),
    [
        ("amy@example.net", True, (b"amy@example.net",)),
        ("amy", False, (b"amy@example.net",)),
        ("spamfilter", True, (b"bo@example.net",)),
        ("nobody", False, ()),
        ("root", False, ()),
        ("", True, (b"bo@example.net",)),
    ],
)
def test_request_recipient_is_resolved_from_user_field_and_header(ham, user, has_delivered_to, expected_recipients):
    raw = b"Delivered-To: bo@example.net\r\n" * has_delivered_to + ham
    assert (
        build_request_envelope(raw, user, load_settings(flags={"local_domains": "example.net"})).recipients
        == expected_recipients
    )


@pytest.mark.parametrize(
    ("account", "user", "expected_labeler"),
    [
        ("amy:/bin/bash", "", "amy@example.net"),
        ("amy:/bin/bash", "amy", "amy@example.net"),
        ("amy:/bin/bash", "amy@second.example", "amy@second.example"),
        ("amy:/bin/bash", "bo", None),
        ("amy:/bin/bash", "root", None),
        ("vmail:/bin/sh", "bo", "bo@example.net"),
        ("mailboxes:/usr/sbin/nologin", "bo@example.net", "bo@example.net"),
        ("mailboxes:/usr/sbin/nologin", "", ""),
        ("mailboxes:/usr/sbin/nologin", "nobody", ""),
    ],
)
def test_only_service_accounts_may_train_as_other_users(monkeypatch, account, user, expected_labeler):
    name, _, shell = account.partition(":")
    entry, original_getpwuid = pwd.struct_passwd((name, "x", 61000, 61000, "", "/", shell)), pwd.getpwuid
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: entry if uid == 61000 else original_getpwuid(uid))
    assert resolve_labeler(user, 61000, load_settings(flags={"local_domains": "example.net"})) == expected_labeler
