"""Replies to, and bounces of, messages that the site did not send."""

import pytest

from mailfilter.feedback.correspondents import parse_sent_message
from tests.feedback.messages import ANN, make_message_from

CLIENT = "li@client.example"
SENT = f"From: {ANN}\nTo: {CLIENT}\nMessage-ID: <q1@example.net>\n\nhi".encode()
REPLY_FIELD = "In-Reply-To: <never@example.net>\n"


def make_bounce(message_id):
    return (
        "From: MAILER-DAEMON@client.example\nContent-Type: multipart/report; report-type=delivery-status; boundary=r\n"
        f"\n--r\nContent-Type: message/delivery-status\n\nFinal-Recipient: rfc822; {CLIENT}\n"
        f"\n--r\nContent-Type: text/rfc822-headers\n\nMessage-ID: {message_id}\n\n--r--\n"
    ).encode()


def get_thread_signals(engine, raw):
    return {signal.name for signal in engine.explain(raw).signals} & {"thread_unknown", "bounce_unknown"}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (make_message_from(1000, "x@else.example", extra_fields=REPLY_FIELD), {"thread_unknown"}),
        (make_message_from(1000, "x@else.example", extra_fields=f"{REPLY_FIELD}List-Id: <a.else.example>\n"), set()),
        (make_message_from(1000, CLIENT, extra_fields=REPLY_FIELD), set()),
        (make_bounce("<never@example.net>"), {"bounce_unknown"}),
        (make_bounce("<q1@example.net>"), set()),
    ],
    ids=["stranger", "list", "correspondent", "backscatter", "bounce"],
)
def test_unknown_message_id_is_weak_evidence_only_with_records(site_filter, raw, expected):
    assert not get_thread_signals(site_filter, raw)
    score = site_filter.check(raw).score
    site_filter.record_sent([parse_sent_message(SENT)])
    assert get_thread_signals(site_filter, raw) == expected
    assert site_filter.check(raw).score < score + 5
