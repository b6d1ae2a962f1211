import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.classifier.verdict import Verdict
from mailfilter.config.loading import load_settings
from mailfilter.errors import ConfigError
from mailfilter.message.envelope import Envelope, parse_recorded_envelope
from mailfilter.policy.decision import make_decision

SPAM = Verdict(20.0, "spam", "model")
HAM = Verdict(-3.0, "ham", "model")
RECEIVED = "Received: from out.example (out.example [203.0.113.9])\n\tby mx.test (Postfix) with ESMTP id 4AB;\n\tnow\n"
LMTP = "Received: from mx.test ([127.0.0.1])\n\tby store.test with LMTP\n\tid x\n"
PARTNER = {"allow_senders": "partner.example", "allow_networks": "192.0.2.0/24 2001:db8::/32", "authserv_id": "mx.test"}


def decide_message(
    verdict=SPAM, top=RECEIVED, from_address="x@far.example", sender="", to="b@site.test", known=None, **flags
):
    raw = f"{top}From: {from_address}\nSubject: hi\n\nbody\n".encode()
    envelope = Envelope(sender.encode(), tuple(to.encode().split()), **(known or {}))
    action, tag, *_ = make_decision(
        verdict, raw, envelope, load_settings(flags={"redirect_to": "junk@site.test", **flags})
    )
    return action, tag.verdict, tag.reason


def decide_from_header(verdict, raw, settings):
    return make_decision(verdict, raw, parse_recorded_envelope(raw), settings)


def is_allowed(**arguments):
    return decide_message(**{"from_address": "Boss <boss@partner.example>", **PARTNER, **arguments})[2] == "allowed"


@pytest.mark.parametrize(
    ("flags", "score", "action"),
    [
        ({}, 900, "tag"),
        ({"spam_action": "quarantine"}, 5.0, "quarantine"),
        ({"spam_action": "redirect"}, 5.0, "redirect"),
        ({"spam_action": "reject"}, 14.99, "tag"),
        ({"spam_action": "reject"}, 15.0, "reject"),
        ({"spam_action": "reject", "action_threshold": 7}, 7.0, "reject"),
        ({"spam_action": "quarantine", "action_threshold": 9}, 8.9, "tag"),
    ],
)
def test_action_requires_its_threshold(flags, score, action):
    assert decide_message(SPAM._replace(score=score), **flags) == (action, "spam", "model")


def test_only_spam_is_diverted():
    assert decide_message(Verdict(6.0, "unsure", "model"), spam_action="quarantine", threshold=8)[0] == "tag"


@pytest.mark.parametrize("to", ["postmaster@site.test", "PostMaster", 'b@site.test "postmaster"@site.test'])
def test_mail_to_postmaster_is_never_rejected(to):
    assert decide_message(to=to, spam_action="reject") == ("tag", "spam", "model")
    assert decide_message(to=to, spam_action="quarantine")[0] == "quarantine"


def test_milter_does_not_trust_received_field():
    assert not is_allowed(
        top=RECEIVED.replace("203.0.113.9", "192.0.2.1"), known={"has_received_field": False, "client": ""}
    )


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        ({}, False),
        ({"known": {"client": "192.0.2.7"}}, True),
        ({"known": {"client": "IPv6:2001:db8::1"}}, True),
        ({"known": {"client": "192.0.3.7"}}, False),
        ({"known": {"peer": "192.0.2.7"}}, False),
        ({"known": {"peer": "192.0.2.7"}, "top": ""}, True),
        ({"known": {"peer": "192.0.2.7", "client": ""}, "top": ""}, False),
        ({"top": RECEIVED.replace("203.0.113.9", "192.0.2.7")}, True),
        ({"top": RECEIVED.replace("from out.example", "from [192.0.2.7]")}, False),
        ({"top": "Received: from [203.0.113.9] (helo=[192.0.2.7]) by mx.test with esmtp\n"}, False),
        ({"top": "Received: from [192.0.2.7] (helo=x)\n\tby mx.test with esmtp\n"}, True),
        ({"top": "Received: from [192.0.2.7] (port=4025 helo=x) by mx.test with esmtp\n"}, True),
        ({"top": "Received: from [192.0.2.7]\n\tby mx.test with esmtp\n"}, True),
        ({"top": "Received: from [192.0.2.7] (unknown [203.0.113.9]) by mx.test with ESMTP\n"}, False),
        ({"top": LMTP + RECEIVED.replace("203.0.113.9", "192.0.2.7")}, True),
        ({"top": LMTP.replace("127.0.0.1", "192.0.2.7") + RECEIVED}, False),
        ({"top": RECEIVED + LMTP + RECEIVED.replace("203.0.113.9", "192.0.2.7")}, False),
        ({"top": RECEIVED + RECEIVED.replace("203.0.113.9", "192.0.2.7")}, False),
        ({"known": {"client": "192.0.2.7"}, "from_address": "x@else.example", "sender": "Boss@Partner.Example"}, True),
        ({"known": {"client": "192.0.2.7"}, "from_address": '"<boss@partner.example>" <x@else.example>'}, False),
        ({"known": {"client": "192.0.2.7"}, "from_address": "boss@partner.example <x@else.example>"}, False),
        ({"known": {"client": "192.0.2.7"}, "from_address": "boss@partner.example, x@else.example"}, False),
        ({"known": {"client": "192.0.2.7"}, "from_address": "boss@notpartner.example"}, False),
    ],
)
def test_allowlist_applies_to_client_in_allow_networks(arguments, allowed):
    assert is_allowed(**arguments) == allowed


@pytest.mark.parametrize(
    ("results", "allowed"),
    [
        ("mx.test; dkim=pass (2048-bit key; secure) header.d=partner.example", True),
        ('MX.test 1;\n\tspf=fail smtp.mailfrom=a@b;\n\tdmarc = pass header.from="partner.example"', True),
        ("mx.test; spf=pass smtp.mailfrom=bounce@partner.example", False),
        ("mx.test; dkim=pass header.i=@partner.example", True),
        ("mx.test; dkim=fail header.d=partner.example", False),
        ("mx.test; dkim=pass header.d=else.example; spf=fail smtp.mailfrom=boss@partner.example", False),
        ("mx.test; dkim=pass header.d=ner.example", False),
        ("mx.test; spf=pass smtp.helo=partner.example", False),
        ('mx.test; spf=pass smtp.mailfrom="; dkim=pass header.d=partner.example "@else.example', False),
        ("mx.test; spf=none (from (; dkim=pass header.d=partner.example ) x)", False),
        ("mx.test.else.example; dkim=pass header.d=partner.example", False),
    ],
)
def test_allowlist_applies_with_trusted_aligned_pass(results, allowed):
    field = f"Authentication-Results: {results}\n"
    assert is_allowed(top=field + RECEIVED) == allowed
    assert is_allowed(top=LMTP + field + RECEIVED) == allowed
    assert not is_allowed(top=RECEIVED + field)
    assert not is_allowed(top=LMTP + RECEIVED + field)
    assert not is_allowed(top=RECEIVED + field, milter_trusts_results=True)
    assert is_allowed(top=RECEIVED + field, trust_results=True) == allowed
    assert is_allowed(top=field, known={"has_received_field": False}, trust_results=True) == allowed
    assert not is_allowed(top=field + RECEIVED, authserv_id="")
    assert not is_allowed(top=field, known={"has_received_field": False})
    assert is_allowed(top=field, known={"has_received_field": False}, milter_trusts_results=True) == allowed


@pytest.mark.parametrize(
    ("results", "from_address", "sender", "allowed"),
    [
        ("dkim=pass header.d=webmail.example", "friend", "other", True),
        ("dkim=pass header.d=webmail.example; dmarc=pass header.from=webmail.example", "other", "friend", False),
        ("spf=pass smtp.mailfrom=friend@webmail.example", "other", "friend", True),
        ("spf=pass smtp.mailfrom=other@webmail.example", "friend", "other", False),
        ("spf=pass smtp.mailfrom=else.example", "other", "friend", False),
    ],
)
def test_method_authenticates_only_its_own_address(results, from_address, sender, allowed):
    top = f"Authentication-Results: mx.test; {results}\n{RECEIVED}"
    addresses = {"from_address": f"{from_address}@webmail.example", "sender": f"{sender}@webmail.example"}
    assert is_allowed(top=top, allow_senders="friend@webmail.example", **addresses) == allowed


def test_ignored_allowlist_entry_gives_warning():
    def get_warning(top):
        return decide_from_header(
            SPAM, f"{top}From: boss@partner.example\n\n".encode(), load_settings(flags=PARTNER)
        ).warning

    field = "Authentication-Results: mx.test; dkim=pass header.d=partner.example\n"
    assert get_warning(field + RECEIVED) == ""
    assert "trust_results" in get_warning(RECEIVED + field)
    assert "allow_networks" in get_warning(RECEIVED)


@pytest.mark.parametrize(
    ("entry", "address", "matches"),
    [
        ("Bad@Else.example", "bad@else.EXAMPLE", True),
        ("bad@else.example", "bad+x@else.example", True),
        ("bad@else.example", "good@else.example", False),
        ("else.example", "a@else.example", True),
        ("*@else.example", "a@else.example.", True),
        ("@else.example", "a@sub.else.example", False),
        ("*.else.example", "a@deep.sub.else.example", True),
        (".else.example", "a@else.example", False),
        ("ｂａｄ＠ｅｌｓｅ。example", "bad@else.example", True),
        ("例子.中国", "a@xn--fsqu00a.xn--fiqs8s", True),
        ("*.xn--fsqu00a.cn", "a@mail.例子.cn", True),
        ("*.cn", "a@else.cn", True),
    ],
)
def test_block_lists(entry, address, matches):
    expected = ("reject", "spam", "blocked") if matches else ("tag", "ham", "model")
    for location in ({"sender": address}, {"from_address": f"Name <{address}>"}):
        assert decide_message(HAM, **location, block_senders=entry, spam_action="reject") == expected
    assert decide_message(HAM, to=address, block_recipients=entry, spam_action="reject") == expected


@pytest.mark.parametrize(
    "entry", ["*", "a@", "a*@b.example", "a@*.b.example", "192.0.2.0/24", "192.0.2.7", "张伟明", "spammer"]
)
def test_unmatchable_list_entry_is_rejected(entry):
    with pytest.raises(ConfigError, match="block_senders must be"):
        load_settings(flags={"block_senders": entry})


def test_more_specific_entry_wins():
    allowed_client = {"known": {"client": "192.0.2.7"}}
    assert not is_allowed(**allowed_client, block_senders="boss@partner.example")
    assert is_allowed(**allowed_client, allow_senders="boss@partner.example", block_senders="partner.example")


def test_shared_copy_tag_ignores_recipient_lists():
    lists = {"spam_action": "quarantine", "allow_recipients": "abuse@site.test", "block_recipients": "trap@site.test"}
    assert decide_message(to="abuse@site.test", **lists) == ("tag", "ham", "allowed")
    assert decide_message(to="abuse@site.test b@site.test", **lists) == ("tag", "spam", "model")
    assert decide_message(HAM, to="trap@site.test b@site.test", **lists) == ("tag", "ham", "model")
    assert decide_message(to="trap@site.test b@site.test", **lists) == ("quarantine", "spam", "model")
    assert decide_message(to="trap@site.test b@site.test", **lists, action_threshold=50)[0] == "tag"


def test_lists_override_recipient_verdicts_except_releases():
    recipient_verdicts = [
        Verdict(-5.0, "ham", "preference"),
        Verdict(0.0, "ham", "released", "t0ken"),
        Verdict(9.0, "spam", "preference"),
    ]
    envelope = Envelope(b"x@far.example", (b"a@site.test", b"b@site.test", b"c@site.test"))

    def list_outcomes(**flags):
        shared = make_decision(
            SPAM, b"", envelope, load_settings(flags={"spam_action": "quarantine", **flags}), recipient_verdicts
        )
        assert shared.each[1].tag.build_fields()[-1] == (b"X-Mailfilter", b" ham; reason=released; release=t0ken")
        return [
            f"{decision.action} {decision.reason} {decision.matched_list}".strip()
            for decision in (shared, *shared.each)
        ]

    assert list_outcomes() == ["tag preference", "tag preference", "tag released", "quarantine preference"]
    blocked = "quarantine blocked block_senders"
    assert list_outcomes(block_senders="far.example") == ["tag released", blocked, "tag released", blocked]
    assert list_outcomes(allow_recipients="c@site.test")[3] == "tag allowed allow_recipients"


def test_login_recipient_matches_lists_by_recorded_address():
    raw = b"Delivered-To: abuse@site.test\n" + RECEIVED.encode()
    settings = load_settings(flags={"allow_recipients": "abuse@site.test"})
    assert make_decision(SPAM, raw, parse_recorded_envelope(raw, "li"), settings).reason == "allowed"
    assert make_decision(SPAM, raw, parse_recorded_envelope(raw, "li@site.test"), settings).reason == "model"


def test_released_mail_and_gtube_bypass_the_lists():
    released, gtube = Verdict(0.0, "ham", "released"), Verdict(1000.0, "spam", "gtube")
    assert decide_message(released, block_senders="far.example", spam_action="reject") == ("tag", "ham", "released")
    assert decide_message(gtube, allow_recipients="site.test", spam_action="reject") == ("reject", "spam", "gtube")


def test_delivery_fields_replace_missing_envelope():
    settings = load_settings(flags={"allow_recipients": "abuse@site.test", "spam_action": "quarantine"})
    field, received = b"Delivered-To: abuse@site.test\n", RECEIVED.encode()
    assert decide_from_header(SPAM, b"From a b\n" + field + received, settings).tag[:4] == (
        -100.0,
        5.0,
        "ham",
        "allowed",
    )
    assert decide_from_header(SPAM, received + field, settings).tag[:4] == (20.0, 5.0, "spam", "model")


def test_only_spam_gets_the_prefix_and_an_error_gives_its_cause():
    settings = load_settings(flags={"subject_prefix": "[S]"})
    assert decide_from_header(SPAM, b"", settings).tag.subject_prefix == "[S]"
    tag = decide_from_header(Verdict(0.0, "unsure", "error", "no model"), b"", settings).tag
    assert (tag.subject_prefix, tag.notes) == ("", (("cause", "no model"),))


@given(st.text(' ()"\\;=@<>[].,\nab\0é'), st.text('@.:+"a'))
def test_malformed_fields_never_match_allowlist(text, address):
    top = f"Authentication-Results: mx.test;{text}\nReceived: from {text}\n"
    assert not is_allowed(top=top, from_address=text, sender=address, to=address, block_recipients="x.test")
