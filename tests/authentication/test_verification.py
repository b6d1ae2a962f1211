"""Verification through `Filter.process`, against unbound and rbldnsd."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from mailfilter import Filter
from mailfilter.authentication.blocklists import MAX_DOMAIN_COUNT
from mailfilter.authentication.resolver import RecordCache
from mailfilter.config.loading import load_settings
from mailfilter.engine import build_received_envelope
from mailfilter.message.envelope import parse_recorded_envelope
from mailfilter.message.headers.trace import parse_authentication_results
from tests.authentication.zones import (
    AUTHORIZED_CLIENT,
    LISTED_CLIENT,
    OTHER_CLIENT,
    add_arc_set,
    make_mail,
    sign_mail,
)
from tests.support.commands import wait_until
from tests.support.dns import ScriptedDnsServer, create_dns_proxy, run_dns_server

PASSED, FAILED, NO_EVIDENCE = {"auth_passed"}, {"auth_failed"}, set()
SIGNAL_NAMES = {"auth_passed", "auth_failed", "own_domain_forged", "ip_listed", "domain_listed"}
VENDOR_PASS = "dkim=pass header.d=vendor.example"


def create_filter(dns_address, **flags):
    return Filter(settings=load_settings(flags={"dns_resolver": dns_address, "local_domains": "site.example"} | flags))


def detect_signals(engine, raw, sender="x@relay.example", client=OTHER_CLIENT, **options):
    decision = engine.process(raw, sender, ["b@site.example"], client=client, **options).decision
    return SIGNAL_NAMES & set(decision.tag.signals)


def get_summary(engine, raw, envelope=None):
    envelope = envelope or build_received_envelope("x@relay.example", ["b@site.example"])._replace(client=OTHER_CLIENT)
    return engine.verify([(raw, envelope)])[0][1].verification.summary


@pytest.fixture
def engine(dns_address):
    return create_filter(dns_address)


@pytest.mark.parametrize(
    ("from_domain", "signer", "sender", "client", "expected"),
    [
        ("vendor", "vendor", "relay", OTHER_CLIENT, PASSED),
        ("vendor", "mail.vendor", "relay", OTHER_CLIENT, PASSED),
        ("vendor", None, "vendor", AUTHORIZED_CLIENT, PASSED),
        ("vendor", "vendor", "vendor", OTHER_CLIENT, PASSED),  # forwarded without SRS
        ("vendor", None, "vendor", OTHER_CLIENT, FAILED),
        ("vendor", "relay", "relay", OTHER_CLIENT, FAILED),
        ("news.vendor", None, "relay", OTHER_CLIENT, FAILED),
        ("site", None, "relay", OTHER_CLIENT, FAILED | {"own_domain_forged"}),
        ("news.site", None, "relay", OTHER_CLIENT, NO_EVIDENCE),  # sp=none
        ("strict", "mail.strict", "relay", OTHER_CLIENT, FAILED),
        ("monitored", None, "relay", OTHER_CLIENT, NO_EVIDENCE),
        ("unpublished", None, "unpublished", OTHER_CLIENT, NO_EVIDENCE),
        ("unpublished", "unpublished", "relay", OTHER_CLIENT, PASSED),
        ("spf-only", None, "spf-only", OTHER_CLIENT, FAILED),
        ("spf-only", "spf-only", "spf-only", OTHER_CLIENT, PASSED),
        *[("site", None, "site", client, NO_EVIDENCE) for client in ("", "127.0.0.1", "10.1.2.3", "fd00::1")],
        ("vendor", "vendor", "vendor", "", PASSED),
    ],
)
def test_from_domain_result(engine, from_domain, signer, sender, client, expected):
    raw = make_mail(f"{from_domain}.example")
    raw = sign_mail(raw, f"{signer}.example") if signer else raw
    assert detect_signals(engine, raw, f"x@{sender}.example", client) == expected


def test_logged_in_mail_never_fails(dns_address):
    engine = create_filter(dns_address, divert_authenticated=True)
    assert detect_signals(engine, make_mail("site.example"), authenticated=True) == NO_EVIDENCE


def test_broken_signature_alone_is_no_failure(engine):
    rewritten = sign_mail(make_mail()) + b"Scanned by the provider\n"
    assert detect_signals(engine, rewritten, client="") == NO_EVIDENCE
    assert detect_signals(engine, rewritten, "x@vendor.example", AUTHORIZED_CLIENT) == PASSED


def test_valid_signature_over_altered_message_does_not_authenticate(engine):
    for raw in (
        sign_mail(make_mail(), length=True) + b"Pay to this new account\n",
        b"Subject: New account\n" + sign_mail(make_mail()),
        sign_mail(make_mail(), signature_algorithm=b"rsa-sha1"),
    ):
        assert get_summary(engine, raw) == "spf=pass dkim=policy dmarc=neutral"
    assert detect_signals(engine, b"From: boss@unpublished.example\n" + sign_mail(make_mail())) == FAILED


def test_revoked_and_missing_keys_are_permanent_errors(engine):
    for selector in ("revoked", "missing"):
        assert get_summary(engine, sign_mail(make_mail(), selector=selector)) == "spf=pass dkim=permerror dmarc=fail"


def test_allow_senders_needs_verification(dns_address):
    engine = create_filter(dns_address, allow_senders="vendor.example")
    signed = sign_mail(make_mail())
    for raw, is_allowed in ((signed, True), (signed.replace(b"attached", b"overdue"), False), (make_mail(), False)):
        decision = engine.process(raw, "x@vendor.example", ["b@site.example"], client=OTHER_CLIENT).decision
        assert (decision.reason == "allowed") == is_allowed


def test_only_intact_chain_of_trusted_forwarders_counts(dns_address, engine):
    trusting = create_filter(dns_address, trusted_forwarders="relay.example")
    sealed = add_arc_set(make_mail(), "relay.example", VENDOR_PASS)
    assert detect_signals(trusting, sealed) == PASSED
    assert detect_signals(trusting, add_arc_set(sealed, "relay.example", "arc=pass", 2)) == PASSED
    assert detect_signals(engine, sealed) == FAILED
    for raw in (
        sealed + b"appended\n",
        add_arc_set(make_mail(), "relay.example", "dkim=fail header.d=vendor.example").replace(b"=fail", b"=pass"),
        add_arc_set(sealed + b"appended\n", "other.example", "arc=pass", 2),
        add_arc_set(add_arc_set(make_mail(), "other.example", VENDOR_PASS), "relay.example", "arc=pass", 2),
    ):
        assert detect_signals(trusting, raw) == FAILED


@pytest.mark.parametrize(
    ("return_path", "received", "expected"),
    [
        ("<x@spf-only.example>", f"a.test (a.test [{AUTHORIZED_CLIENT}]) by mx.site.example with ESMTP", "spf=pass"),
        ("<>", f"spf-only.example (unknown [{OTHER_CLIENT}]) by mx.site.example with ESMTP", "spf=fail"),
        ("<>", f"[{OTHER_CLIENT}] (helo=spf-only.example) by mx.site.example with esmtp", "spf=fail"),
        (None, f"spf-only.example (unknown [{OTHER_CLIENT}]) by mx.site.example with ESMTP", "none"),
        ("<x@spf-only.example>", f"a.test (a.test [{OTHER_CLIENT}]) by mx.site.example with ESMTPSA", "none"),
        ("<x@spf-only.example>", f"pop.test [{OTHER_CLIENT}] by localhost with POP3 (fetchmail)", "none"),
        ("<x@spf-only.example>", f"a (mx2.site.example [{OTHER_CLIENT}]) by mx.site.example with ESMTP", "none"),
        ("<x@spf-only.example>", f"mx2.site.example (a [{OTHER_CLIENT}]) by mx.site.example with ESMTP", "spf=fail"),
    ],
)
def test_client_comes_from_trusted_received_field(engine, return_path, received, expected):
    headers = f"Return-Path: {return_path}\n" if return_path else ""
    raw = make_mail("spf-only.example", headers=f"{headers}Received: from {received} id 1\n")
    assert get_summary(engine, raw, parse_recorded_envelope(raw)) == expected


@pytest.mark.parametrize("address", ["SRS0=ab=cd=a.example=x@relay.example", "bounce-b=site.example@relay.example"])
def test_quoted_envelope_sender_is_parsed(address):
    [result] = parse_authentication_results(f' mx; spf=pass (a comment) smtp.mailfrom="{address}"'.encode())
    assert result.domain == "relay.example"


def test_quoted_local_part_cannot_name_the_domain():
    [result] = parse_authentication_results(b' mx; spf=pass smtp.mailfrom="x@vendor.example"@relay.example')
    assert result.domain == "relay.example"


@pytest.mark.parametrize(
    ("zone", "client", "is_listed"),
    [
        ("ip.test", LISTED_CLIENT, True),
        ("ip6.test", "2001:db8:bad::1", True),
        ("ip.test", OTHER_CLIENT, False),
        ("ip.test", "10.1.2.3", False),
        *[(zone, LISTED_CLIENT, False) for zone in ("all.test", "refusing.test", "throttled.test", "absent.test")],
    ],
)
def test_ip_blocklist(dns_address, zone, client, is_listed):
    engine = create_filter(dns_address, ip_blocklists=zone)
    assert ("ip_listed" in detect_signals(engine, make_mail(), client=client)) == is_listed


def test_domain_blocklist_covers_senders_and_links(dns_address):
    engine = create_filter(dns_address, domain_blocklists="domain.test")
    for raw, sender in (
        (make_mail("unpublished.example", "See https://www.listed.example/a"), "x@relay.example"),
        (make_mail("unpublished.example", "See https://例.example/"), "x@relay.example"),
        (make_mail("mail.listed.example"), "x@relay.example"),
        (make_mail("unpublished.example"), "x@bounce.listed.example"),
    ):
        assert detect_signals(engine, raw, sender) == {"domain_listed"}


def test_popular_local_and_private_names_are_never_queried(dns_address):
    raw = make_mail("site.example", "https://www.google.com/ https://www.site.example/ http://10.0.0.1/")
    with create_dns_proxy(dns_address) as proxy:
        engine = create_filter(proxy.address, domain_blocklists="domain.test", ip_blocklists="ip.test")
        assert detect_signals(engine, raw, "x@site.example", "10.1.2.3") == NO_EVIDENCE
        engine.process(make_mail(body="https://listed.example/"), "a@site.example", ["x@far.example"])  # outgoing
    assert proxy.queried_names == ["_dmarc.site.example"]


def test_queries_are_limited_and_cached(dns_address):
    raw = make_mail(body="\n".join(f"https://link{index}.example/" for index in range(200)))
    signatures = [sign_mail(raw, selector=f"s{index}").removesuffix(raw) for index in range(8)]
    with create_dns_proxy(dns_address) as proxy:
        engine = create_filter(proxy.address, domain_blocklists="domain.test", dns_timeout=20)
        for _ in range(2):
            detect_signals(engine, b"".join(signatures) + raw)
    # Five keys, and one query each for SPF, DMARC and the zone's test entry.
    assert len(proxy.queries) == MAX_DOMAIN_COUNT + 5 + 3


def test_answers_expire_with_their_ttl(tmp_path):
    with (
        run_dns_server(tmp_path, {"relay.example": "v=spf1 -all"}, ttl=0) as address,
        create_dns_proxy(address) as proxy,
    ):
        for _ in range(2):
            detect_signals(create_filter(proxy.address), make_mail())
    assert sorted(proxy.queried_names) == ["_dmarc.vendor.example"] * 2 + ["relay.example"] * 2


def test_cache_evicts_least_recently_used_entries():
    cache = RecordCache(max_bytes=5000)
    for index in range(100):
        cache.put((f"{index}.example", "TXT"), ("x" * 1000,), 60)
        assert cache.get(("0.example", "TXT"))
    assert [index for index in range(100) if cache.get((f"{index}.example", "TXT"))] == [0, 98, 99]


@pytest.mark.parametrize(
    ("dropped_label", "sender", "expected"),
    [("_domainkey", "x@vendor.example", NO_EVIDENCE), ("_spf", "x@vendor.example", PASSED)],
)
def test_timeout_is_no_evidence_and_other_results_count(dns_address, dropped_label, sender, expected):
    with create_dns_proxy(dns_address, dropped_labels=[dropped_label]) as proxy:
        assert detect_signals(create_filter(proxy.address, dns_timeout=1), sign_mail(make_mail()), sender) == expected


async def test_dead_resolver_is_no_evidence(dns_address):
    with create_dns_proxy(dns_address, dropped_labels=[""]) as proxy:
        engine = create_filter(proxy.address, dns_timeout=1, ip_blocklists="ip.test")
        assert detect_signals(engine, make_mail("site.example"), client=LISTED_CLIENT) == NO_EVIDENCE
        calls = [engine.process_async(make_mail(), "x@vendor.example", client=OTHER_CLIENT) for _ in range(40)]
        results = await asyncio.gather(*calls)
    assert not any("auth_failed" in result.decision.tag.signals for result in results)


async def test_concurrent_messages_wait_for_dns_together():
    """The resolver is dead, so all messages can have queries pending only if none waits for another's timeout."""
    domains = [f"sender{index}.example" for index in range(40)]
    with ScriptedDnsServer(lambda _: None) as server:
        engine = create_filter(server.address, dns_timeout=20)
        tasks = [
            asyncio.create_task(engine.process_async(make_mail(domain), f"x@{domain}", client=OTHER_CLIENT))
            for domain in domains
        ]
        await asyncio.to_thread(wait_until, lambda: set(domains) <= set(server.queried_names))
        assert all(task.cancel() for task in tasks)


@pytest.mark.timeout(60)
def test_costly_body_and_signature_take_linear_time(engine):
    signed = sign_mail(make_mail(), canonicalize=(b"relaxed", b"relaxed"))
    for raw in (
        signed + b" " * 1_000_000 + b"x",
        signed.replace(b" b=", b" b=" + b"\n " * 3000),
        b"a:\n" * 99_999 + signed,
    ):
        assert "dkim=pass" not in get_summary(engine, raw)


def test_mutated_message_never_causes_internal_error(dns_address):
    engine = create_filter(dns_address, trusted_forwarders="relay.example", domain_blocklists="domain.test")
    original = add_arc_set(sign_mail(make_mail()), "relay.example", VENDOR_PASS)
    fragments = st.sampled_from([b";", b"=", b".", b"\n", b"\xff", b"\0", b"; l=9;", b"; i=;", b"\n\n", b"xn--", b""])

    @hypothesis_settings(max_examples=100)
    @given(st.integers(0, len(original)), st.integers(0, 20), fragments, st.binary(max_size=8))
    def check_mutation(offset, length, fragment, sender):
        envelope = build_received_envelope("", [])._replace(client=OTHER_CLIENT, sender=b"x@" + sender)
        assert " error=" not in " " + get_summary(
            engine, original[:offset] + fragment + original[offset + length :], envelope
        )

    check_mutation()
