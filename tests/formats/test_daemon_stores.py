"""The stores that the daemon and the web pages of release 1.2.0 write, and that no backup contains, open intact.

That release's daemon wrote the fixture, with `outbound_limit = 3`, the rule `invoices` and the DNS data of the tests.
It received `GENUINE_MAIL`, `FORGED_MAIL`, `SPAM`, and two submissions from one login. One recipient and then the admin
deleted `SPAM`. The signing key is a fixed text. The outbox is from a host with a shared database.
"""

import os
import time
from pathlib import Path

import pytest

from mailfilter.app.link import get_web_url
from mailfilter.app.trash import list_deletions, restore_deletion
from mailfilter.authentication.records import add_recorded_verification
from mailfilter.config.loading import load_settings
from mailfilter.message.envelope import Envelope
from mailfilter.store.digest_lock import acquire_digest_lock
from mailfilter.store.history import History
from mailfilter.store.outbound_usage import list_exceeded_logins, reserve_recipients
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.rule_hits import count_rule_hits
from mailfilter.store.search import Query
from mailfilter.store.signing_key import load_or_create_key
from mailfilter.store.verification_records import replicate_records
from tests.formats.test_released_formats import unpack_home
from tests.support.daemon import GTUBE, to_crlf
from tests.support.mail import make_message

FIXTURE = Path(__file__).with_name("1.2.0-daemon")
# Unix times: just after the fixture was written, and the start of that hour.
WRITTEN_AT, HOUR_START = 1_799_523_332, 1_799_521_200
GENUINE_MAIL, FORGED_MAIL = (
    f"From: billing@vendor.example\nTo: b@site.example\nSubject: Invoice\n\n{body}\n".encode()
    for body in ("The invoice is attached.", "Pay to our new account.")
)
SPAM, SPAM_ID = to_crlf(make_message(GTUBE, "优惠 offer")), "29985bdcc328"


@pytest.fixture(autouse=True)
def freeze_clock(monkeypatch):
    """Keep the fixture's entries from expiring."""
    monkeypatch.setattr(time, "time", lambda: float(WRITTEN_AT))


def assert_verification_intact(settings):
    genuine, forged, unknown = (
        add_recorded_verification(raw, Envelope(), settings).verification
        for raw in (GENUINE_MAIL, FORGED_MAIL, make_message("never delivered"))
    )
    assert (genuine.summary, forged.summary, unknown) == ("recorded=passed", "recorded=failed,ip_listed", None)


def test_history_opens_intact(home):
    unpack_home(FIXTURE, home, "history.sqlite")
    history = History(load_settings())
    entries = history.search(Query(), newest_first=False).items
    assert [(entry.subject, entry.score, entry.verdict, entry.action, entry.outgoing) for entry in entries] == [
        ("Invoice", -2, "ham", "tag", False),
        ("Invoice", 4.5, "unsure", "tag", False),
        ("优惠 offer", 1000, "spam", "quarantine", False),
        ("note", 0, "unsure", "tag", True),
        ("note", 0, "unsure", "deferred", True),
    ]
    [spam] = history.search(Query(["a@example.org"], ["li@example.net"], [["优惠"]])).items
    assert (spam.sender, spam.from_address) == (b"a@example.org", "a@example.org")
    assert spam.recipients == [b"b@example.net", b"li@example.net"]
    assert (spam.reason, spam.signals, spam.quarantine_id) == ("gtube", ["similar_sender"], SPAM_ID)
    assert (int(spam.time), spam.reply) == (WRITTEN_AT - 4, f"250 2.0.0 Ok: held as {SPAM_ID}")

    history.add([spam])
    assert [entry.id for entry in history.search(Query(words=[["offer"]])).items] == [6, 3]


def test_hourly_counts_open_intact(home):
    unpack_home(FIXTURE, home, "history.sqlite")
    [counts] = History(load_settings()).count_outcomes([HOUR_START - 86_400, HOUR_START + 3600])
    assert counts == {
        **{(domain, "delivered"): 2 for domain in ("", "example.net")},
        **{(domain, "caught"): 1 for domain in ("", "example.net")},
        **{(domain, outcome): 1 for domain in ("", "example.org") for outcome in ("outgoing", "failed")},
    }


def test_rule_hits_open_intact(home):
    unpack_home(FIXTURE, home, "history.sqlite")
    [(name, hits)] = count_rule_hits(load_settings(), 0).items()
    assert (name, hits.message_count, int(hits.last_hit_at)) == ("invoices", 2, WRITTEN_AT - 4)


@pytest.mark.parametrize(("user", "recipient"), [("li@example.net", b"li@example.net"), (None, b"b@example.net")])
def test_trash_opens_intact(home, user, recipient):
    unpack_home(FIXTURE, home, "trash.sqlite")
    settings = load_settings()
    [deletion] = list_deletions(settings, user)
    assert [result.error for result in restore_deletion(settings, deletion.id, user)] == [None]
    message, raw = Quarantine(settings).read(SPAM_ID)
    assert (message.sender, message.recipients, raw) == (b"a@example.org", [recipient], SPAM)
    assert (message.subject, message.score, message.reason) == ("优惠 offer", 1000, "gtube")
    assert list_deletions(settings, user) == []


def test_verification_records_open_intact(home):
    unpack_home(FIXTURE, home, "verification-1.bin")
    assert_verification_intact(load_settings())


def test_verification_outbox_is_replicated_intact(home, request):
    unpack_home(FIXTURE, home, "verification-1.outbox")
    request.getfixturevalue("postgres_url")
    settings = load_settings(flags={"dns_resolver": "127.0.0.1"})  # enables replication, which makes no DNS query
    replicate_records(settings, 30)
    assert_verification_intact(settings)


def test_outbound_usage_opens_intact(home):
    name = "outbound-1/153f67633d47cd5c3640e9eb1b519721.json"
    unpack_home(FIXTURE, home, name)
    os.utime(home / name, (WRITTEN_AT, WRITTEN_AT))
    [usage] = list_exceeded_logins(home, WRITTEN_AT)
    assert (usage.login, usage.limit, usage.recipient_count, usage.deferral_count) == ("ann@example.net", 3, 2, 1)
    assert [reserve_recipients(home, usage.login, count, 3, WRITTEN_AT) for count in (2, 1)] == [False, True]


def test_signing_key_and_web_url_open_intact(home):
    unpack_home(FIXTURE, home, "links.sqlite", "web.url")
    assert load_or_create_key(load_settings()) == b"example key for the format tests"
    assert get_web_url(load_settings()) == "https://mail.example.net"


def test_digest_lock_can_be_acquired(home):
    unpack_home(FIXTURE, home, "digest.sqlite")
    with acquire_digest_lock(load_settings()) as renew_lock:
        assert renew_lock() == [(1,)]
