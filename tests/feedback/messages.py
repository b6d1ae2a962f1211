"""Messages from given senders, in words that `trained_filter` classifies as ham or as spam."""

from mailfilter.message.envelope import Envelope
from tests.support.mail import make_message, make_sample

ANN, BOB, EVE = "ann@example.net", "bob@example.net", "eve@example.net"
NEWS = "news@paper.example"


def make_message_from(number, from_address=NEWS, *, spam=False, dmarc="", extra_fields=""):
    domain = from_address.rstrip(">").rpartition("@")[2]
    results = f"Authentication-Results: mx.example.net; dmarc={dmarc} header.from={domain}\n" if dmarc else ""
    top = f"{results}Received: from out.example by mx.example.net; now\n{extra_fields}"
    return top.encode() + make_sample(number, spam=spam, purity=0.9).replace(b"a@example.org", from_address.encode())


def get_decision(engine, raw, *recipients):
    decision = engine.decide(
        raw, Envelope(b"bounce@far.example", tuple(recipient.encode() for recipient in recipients))
    )
    return decision.verdict, decision.reason


def make_notice(from_field, subject, text, *, dmarc="", extra_fields=""):
    domain = from_field.rstrip(">").rpartition("@")[2]
    results = f"Authentication-Results: mx.example.net; dmarc={dmarc} header.from={domain}\n" if dmarc else ""
    top = f"{results}Received: from out.example by mx.example.net; now\n{extra_fields}"
    return make_message(text, subject, top).replace(b"a@example.org", from_field.encode())
