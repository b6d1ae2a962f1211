"""Input that the sender controls neither cancels a DMARC failure nor inherits another message's pass."""

import pytest

from mailfilter.authentication.records import add_recorded_verification
from mailfilter.feedback.correspondents import parse_sent_message
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers.trace import parse_addresses
from tests.authentication.test_verification import FAILED, NO_EVIDENCE, PASSED, create_filter, detect_signals
from tests.authentication.zones import AUTHORIZED_CLIENT, OTHER_CLIENT, make_mail, sign_mail
from tests.server.test_milter import MilterClient
from tests.support.daemon import Daemon
from tests.support.dns import create_dns_proxy
from tests.support.mail import make_sample

FORGED = FAILED | {"own_domain_forged"}
LIST_FIELDS = "List-Id: <users.relay.example>\nList-Post: <mailto:users@relay.example>\n"


@pytest.fixture
def engine(dns_address):
    return create_filter(dns_address)


def make_mail_from(value):
    return make_mail().replace(b"billing@vendor.example", value.encode())


def read_record(engine, raw):
    return add_recorded_verification(raw, Envelope(), engine.settings).verification


@pytest.mark.parametrize(("domain", "expected"), [("site", FAILED), ("vendor", FAILED), ("monitored", NO_EVIDENCE)])
def test_list_fields_reduce_dmarc_failure_to_auth_failed(engine, domain, expected):
    assert detect_signals(engine, make_mail(f"{domain}.example", headers=LIST_FIELDS)) == expected


def test_local_post_with_signature_broken_by_list_is_ham(trained_filter, engine):
    post = make_sample(900, spam=False).replace(b"a@example.org", b"a@site.example")
    raw = LIST_FIELDS.encode() + sign_mail(post, "site.example") + b"List footer\n"
    decision = engine.process(raw, "bounces@relay.example", ["b@site.example"], client=OTHER_CLIENT).decision
    assert decision.tag.verdict == "ham"
    assert "own_domain_forged" not in decision.tag.signals
    assert read_record(engine, raw)[:3] == (False, False, True)


def test_recorded_message_id_cancels_failure_only_for_list_mail(engine):
    post = make_mail("site.example", headers="Message-ID: <1@site.example>\n").replace(b"b@site", b"users@relay")
    engine.record_sent([parse_sent_message(post)])
    assert detect_signals(engine, LIST_FIELDS.encode() + post) == NO_EVIDENCE
    assert detect_signals(engine, LIST_FIELDS.encode() + post.replace(b"<1@", b"<2@")) == FAILED
    assert detect_signals(engine, post) == FORGED


@pytest.mark.parametrize(
    "value",
    [
        "Boss: billing@site.example;",
        "Boss:billing@site.example;",
        "billing@site.example (" + "comment\n " * 1200 + ")",
        '"billing@site.example"',
        "=?utf-8?q?Boss_=3Cbilling=40site.example=3E?=",
        "<billing@site.example!>",
        "a@a.example, a@b.example, a@c.example, billing@site.example",
    ],
    ids=lambda value: value[:30],
)
def test_unusual_from_syntax_fails_unless_domain_is_authorized(engine, value):
    assert detect_signals(engine, make_mail_from(value)) == FORGED
    assert not detect_signals(engine, make_mail_from(value), "x@site.example", AUTHORIZED_CLIENT) & FORGED


@pytest.mark.parametrize("domain", ["\uff53ite.example", "site\u3002example", "site\uff0eexample"])
def test_compatibility_characters_in_from_domain_are_normalized(engine, domain):
    assert "auth_failed" in detect_signals(engine, make_mail(domain))


def test_from_field_after_header_size_limit_fails(engine):
    assert "auth_failed" in detect_signals(engine, make_mail("site.example", headers=f"X-A: {'a' * 995}\n" * 4300))


def test_fallback_domain_never_passes(engine):
    assert detect_signals(engine, sign_mail(make_mail_from('"billing@vendor.example"'))) == NO_EVIDENCE


def test_group_syntax_is_stripped():
    assert parse_addresses(b"Team:a@a.example, b@[IPv6:::1];") == ["a@a.example", "b@[IPv6:::1]"]


def test_dns_error_for_one_from_domain_keeps_failure_of_another(dns_address):
    with create_dns_proxy(dns_address, dropped_labels=["broken"]) as proxy:
        engine = create_filter(proxy.address, dns_timeout=1)
        assert "auth_failed" in detect_signals(engine, make_mail_from("billing@site.example, x@broken.example"))


def test_null_sender_without_helo_fails_over_milter(dns_address):
    flags = "--dns-resolver", dns_address, "--local-domains", "site.example"
    with Daemon(*flags, protocols="milter") as daemon:
        client = MilterClient(daemon)
        client.send_command(b"M", b"<>\0", 0x4000)
        client.send_command(b"R", b"<b@site.example>\0", 0x8000)
        responses = client.finish_message("Pay today", [(b"From", b" billing@site.example")])
        assert b"OWN_DOMAIN_FORGED" in b"".join(responses)
        assert "spf=none dmarc=fail" in daemon.wait_for_log_line("way=milter")


def test_null_sender_never_fails_if_caller_cannot_report_helo(engine):
    assert detect_signals(engine, make_mail(), "", AUTHORIZED_CLIENT) == NO_EVIDENCE


def test_record_survives_delivery_but_not_added_reply_to(dns_address):
    engine = create_filter(dns_address, subject_prefix="[SPAM]")
    signed = sign_mail(
        make_mail(body="From here\nXJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X")
    )
    tagged = engine.process(signed.replace(b"\n", b"\r\n"), "x@relay.example", client=OTHER_CLIENT)[1]
    assert b"[SPAM]" in tagged
    stored = b"Return-Path: <x@relay.example>\nStatus: RO\n" + tagged.replace(b"\r\n", b"\n")
    record = read_record(engine, stored.replace(b"\nFrom here", b"\n>From here"))
    assert (record.passed, record.envelope_sender_passed) == (True, False)
    assert read_record(engine, b"Reply-To: e@evil.example\n" + signed) is None


def test_record_of_both_pass_and_failure_is_no_evidence(engine):
    assert detect_signals(engine, make_mail(), "x@vendor.example", AUTHORIZED_CLIENT) == PASSED
    assert detect_signals(engine, make_mail()) == FAILED
    assert read_record(engine, make_mail()).summary == "recorded=none"
