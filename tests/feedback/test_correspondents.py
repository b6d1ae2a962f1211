"""Correspondents: the recipients of outgoing mail, and their replies."""

import time
from email.utils import formatdate

import pytest

from mailfilter.app.forget import forget_user
from mailfilter.feedback.correspondents import parse_sent_message
from mailfilter.feedback.records import SECONDS_PER_DAY, FeedbackRecord, Topic, compute_bucket, compute_item_hash
from mailfilter.message.envelope import Envelope
from mailfilter.store.feedback.database import begin_feedback_update
from tests.feedback.messages import ANN, BOB, get_decision, make_message_from

CLIENT = "li@client.example"
REPLY_FIELDS = "In-Reply-To: <q1@example.net>\n"


def make_outgoing_message(fields="", days_ago=0):
    date = formatdate(time.time() - days_ago * SECONDS_PER_DAY)
    return f'{fields}From: {ANN}\nTo: "Li, Wei" <{CLIENT}>\nDate: {date}\nMessage-ID: <q1@example.net>\n\nhi'.encode()


def test_only_reply_from_original_recipient_is_ham(site_filter, home):
    site_filter.record_sent([parse_sent_message(make_outgoing_message())])
    assert get_decision(site_filter, make_message_from(1000, CLIENT, spam=True, extra_fields=REPLY_FIELDS), ANN) == (
        "ham",
        "reply",
    )
    for other in (
        make_message_from(1000, "x@else.example", spam=True, extra_fields=REPLY_FIELDS),
        make_message_from(1000, CLIENT, spam=True, extra_fields="In-Reply-To: <q2@example.net>\n"),
        make_message_from(1000, CLIENT, spam=True, extra_fields=REPLY_FIELDS, dmarc="fail"),
        make_message_from(1000, f"{CLIENT}, x@else.example", spam=True, extra_fields=REPLY_FIELDS),
    ):
        assert get_decision(site_filter, other, ANN)[1] == "model"
    assert b"client" not in (home / "people.sqlite").read_bytes()


@pytest.mark.parametrize(
    ("from_address", "dmarc", "signal"),
    [
        (CLIENT, "pass", "correspondent"),
        (CLIENT, "", None),
        ("Wei Li <boss@else.example>", "", "correspondent_name"),
        ("Li <boss@else.example>", "", None),
    ],
)
def test_correspondent_credit_requires_authentication(site_filter, from_address, dmarc, signal):
    site_filter.record_sent([parse_sent_message(make_outgoing_message())])
    fired = [
        fired_signal.name
        for fired_signal in site_filter.explain(make_message_from(1000, from_address, dmarc=dmarc)).signals
        if "corresp" in fired_signal.name
    ]
    assert fired == [signal] * bool(signal)


@pytest.mark.parametrize(
    "field",
    [
        "Auto-Submitted: auto-replied",
        "Precedence: bulk",
        "Return-Path: <>",
        "X-Autoreply: yes",
        "X-QQ-AUTO-REPLY: true",
        "Subject: Automatic reply: hi",
        "Subject: =?gbk?b?19S2r7vYuLQ=?=: hi",
    ],
)
def test_automatic_mail_makes_no_correspondent(field):
    assert parse_sent_message(make_outgoing_message(field + "\n")) is None
    assert parse_sent_message(make_outgoing_message("Auto-Submitted: no\n")).recipients == (('"Li, Wei"', CLIENT),)


def test_reply_learned_as_spam_is_spam(site_filter):
    site_filter.record_sent([parse_sent_message(make_outgoing_message())])
    raw = make_message_from(1000, CLIENT, spam=True, extra_fields=REPLY_FIELDS)
    site_filter.learn(raw, spam=True)
    assert get_decision(site_filter, raw, ANN)[0] == "spam"


def test_correspondents_expire(site_filter, monkeypatch):
    site_filter.record_sent([parse_sent_message(make_outgoing_message(days_ago=80))])
    reply = make_message_from(1000, CLIENT, spam=True, extra_fields=REPLY_FIELDS)
    assert get_decision(site_filter, reply, ANN)[0] == "ham"
    later = time.time() + 20 * SECONDS_PER_DAY
    monkeypatch.setattr(time, "time", lambda: later)
    site_filter.sync()
    assert get_decision(site_filter, reply, ANN)[1] == "model"


def test_reply_with_one_weak_phishing_signal_is_unsure(site_filter):
    site_filter.record_sent([parse_sent_message(make_outgoing_message())])
    reply = (
        make_message_from(1000, CLIENT, spam=True, extra_fields=REPLY_FIELDS)
        + b"The server is http://192.0.2.7/ now.\n"
    )
    assert get_decision(site_filter, reply, ANN) == ("unsure", "reply")


@pytest.mark.parametrize(
    ("known", "spoofed", "fires"),
    [("李伟", "李伟", True), ("张 小明", "張小明", True), ("财务", "财务", False), ("王总", "王总", False)],
)
def test_spoofed_chinese_display_name(site_filter, known, spoofed, fires):
    site_filter.record_sent([parse_sent_message(f"To: {known} <{CLIENT}>\n\nhi".encode())])
    signals = site_filter.explain(make_message_from(1000, f"{spoofed} <boss@else.example>")).signals
    assert ("correspondent_name" in [fired_signal.name for fired_signal in signals]) == fires


def list_spoofed_recipients(engine, raw, *recipients):
    decision = engine.decide(raw, Envelope(b"", tuple(map(str.encode, recipients))))
    decisions = zip(recipients, decision.each or [decision] * len(recipients), strict=True)
    return [recipient for recipient, own_decision in decisions if "correspondent_name" in own_decision.tag.signals]


def test_name_counts_only_for_user_who_wrote_to_it(site_filter):
    namesake = make_message_from(1000, "Wei Li <wei@supplier.example>")
    site_filter.record_sent([parse_sent_message(make_outgoing_message())])
    assert list_spoofed_recipients(site_filter, namesake, BOB) == []
    assert list_spoofed_recipients(site_filter, namesake, ANN) == [ANN]
    assert list_spoofed_recipients(site_filter, namesake, BOB, ANN) == [ANN]
    forget_user(site_filter, ANN)
    assert list_spoofed_recipients(site_filter, namesake, BOB, ANN) == []


def test_rescue_of_namesake_holds(site_filter):
    site_filter.record_sent([parse_sent_message(make_outgoing_message())])
    site_filter.submit(make_message_from(1000, "Wei Li <wei@supplier.example>", spam=True), spam=False, person=ANN)
    later = make_message_from(1001, "Wei Li <wei@supplier.example>", spam=True)
    assert get_decision(site_filter, later, ANN) == ("ham", "preference")
    assert list_spoofed_recipients(site_filter, make_message_from(1002, "Wei Li <boss@else.example>"), ANN) == [ANN]


def test_name_stored_without_user_counts_for_all_until_written_to_again(site_filter):
    namesake = make_message_from(1000, "Wei Li <wei@supplier.example>")
    with begin_feedback_update(site_filter.settings) as store:
        store.put_records(
            [
                FeedbackRecord(compute_bucket(Topic.DISPLAY_NAME, b"li wei"), compute_item_hash("li wei"), 1),
                FeedbackRecord(compute_bucket(Topic.CORRESPONDENT, CLIENT.encode()), compute_item_hash(CLIENT), 1),
            ]
        )
    assert list_spoofed_recipients(site_filter, namesake, BOB, ANN) == [BOB, ANN]
    site_filter.record_sent([parse_sent_message(make_outgoing_message())])
    assert list_spoofed_recipients(site_filter, namesake, BOB, ANN) == [ANN]
