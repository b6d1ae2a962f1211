"""Mail that passes unmodified: outgoing mail, an upstream filter's flag, and shadow mode."""

import pytest

from mailfilter.classifier.verdict import Verdict
from mailfilter.config.loading import load_settings
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers.tagging import add_tag
from mailfilter.policy.decision import make_decision
from mailfilter.server.process.validation import validate_daemon_settings
from tests.deploy.messages import get_field_values
from tests.feedback.messages import ANN, BOB, make_message_from

SPAM = Verdict(20.0, "spam", "model")
UNTRAINED = Verdict(0.0, "unsure", "untrained")
RECEIVED = "Received: from out.example (out.example [203.0.113.9])\n\tby mx.test (Postfix) with ESMTP id 4AB;\n\tnow\n"
LOGGED_IN = RECEIVED.replace("ESMTP", "ESMTPSA")
PICKUP = "Received: by mx.test (Postfix, from userid 33)\n\tid 4AB\n"
FETCHED = "Received: from imap.example [192.0.2.1]\n\tby pc with IMAP (fetchmail-6.4.37)\n"
SITE = {"local_domains": "site.test 例子.cn", "spam_action": "quarantine", "subject_prefix": "[S]"}


def process_message(top=RECEIVED, to="b@site.test", known=None, verdict=SPAM, **flags):
    """Return the decision, the original message and the tagged message."""
    raw = f"{top}X-Mailfilter: forged\nFrom: boss@site.test\nSubject: hi\n\nbody\n".encode()
    envelope = Envelope(b"boss@site.test", tuple(to.encode().split()), **(known or {}))
    decision = make_decision(verdict, raw, envelope, load_settings(flags=SITE | flags))
    return decision, raw, add_tag(raw, decision.tag)


@pytest.mark.parametrize(
    ("arguments", "authenticated"),
    [
        ({"top": LOGGED_IN}, True),
        ({"top": "Received: from h ([192.0.2.1] helo=x)\n\tby mx.test with esmtpa (Exim 4.96)\n"}, True),
        ({"top": LOGGED_IN.replace("\tby", "\t(using TLSv1.3 with cipher X (256 bits))\n\tby")}, True),
        ({"known": {"has_received_field": False, "authenticated": True}}, True),
        ({"top": PICKUP}, False),
        ({"top": "Received: from root by mx.test with local (Exim 4.96)\n"}, False),
        ({"top": "", "known": {"has_received_field": False, "submitted": True}}, False),
        ({"to": "a@far.example b@notsite.test"}, False),
    ],
)
def test_outgoing_mail_is_scored_and_untouched(arguments, authenticated):
    if authenticated:
        arguments = arguments | {"to": "a@far.example"}
    for shadow in (False, True):
        decision, raw, result = process_message(**arguments, shadow=shadow)
        assert (decision.action, decision.score, result) == ("tag", 20.0, raw)
        assert (decision.outgoing, decision.authenticated) == (True, authenticated)
    assert process_message(**arguments, divert_authenticated=True)[0].action == (
        "quarantine" if authenticated else "tag"
    )
    _, raw, result = process_message(**arguments, divert_authenticated=True, verdict=Verdict(-1.0, "ham", "model"))
    assert result == raw


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"top": RECEIVED + LOGGED_IN},
        {"top": RECEIVED + PICKUP},
        {"top": RECEIVED.replace("4AB", '4AB for <"by x with ESMTPA id"@site.test>')},
        {"top": RECEIVED.replace("\tby", "\t(Client CN (by x with ESMTPA))\tby")},
        {"top": LOGGED_IN, "known": {"has_received_field": False}},
        {"top": PICKUP, "known": {"has_received_field": False}},
        {"top": PICKUP, "known": {"client": "203.0.113.9"}},
        {"top": "", "known": {"client": "127.0.0.1", "peer": "127.0.0.1"}},
        {"top": PICKUP + LOGGED_IN, "to": "a@far.example"},
        {"top": LOGGED_IN + FETCHED},
        {"top": RECEIVED + FETCHED, "to": "li@pc.lan"},
        {"top": FETCHED + LOGGED_IN, "to": "li@pc.lan"},
        {"to": "a@far.example", "known": {"original_recipients": (b"alias@site.test",)}},
        {"to": "a@far.example", "local_domains": ""},
        *({"to": f"a@far.example {to}"} for to in ("B@Site.Test.", "b@a.site.test", "b@xn--fsqu00a.cn", "postmaster")),
        *(
            {"to": to}
            for to in ("b@localhost", "b@[192.0.2.1]", "@far.example:b@site.test", "b@site.test(@far.example)")
        ),
    ],
)
def test_all_other_mail_is_incoming(arguments):
    decision = process_message(**arguments)[0]
    assert (decision.action, decision.outgoing, decision.authenticated) == ("quarantine", False, False)


@pytest.mark.parametrize(
    ("arguments", "is_filtered"),
    [
        ({"known": {"client": "1.2.3.4"}}, True),
        ({"known": {"client": "IPv6:2400:cb00::1", "has_received_field": False}}, True),
        ({"top": RECEIVED.replace("203.0.113.9", "1.2.3.4")}, True),
        ({"known": {"client": "1.2.3.4"}, "allow_networks": "1.2.3.0/24"}, False),
        ({"known": {"client": "1.2.3.4"}, "top": LOGGED_IN}, False),
        ({"known": {"client": "192.168.1.9"}}, False),
        ({"known": {"client": None}}, False),
    ],
)
def test_public_client_is_filtered_even_if_local_domains_lacks_the_recipient(arguments, is_filtered):
    decision = process_message(to="a@new.example", **arguments)[0]
    assert (decision.action, decision.outgoing) == (("quarantine", False) if is_filtered else ("tag", True))
    assert ("local_domains" in decision.warning) == is_filtered


@pytest.mark.parametrize(
    "domain", ["ｓｉｔｅ.test", "site。test", "＠ＳＩＴＥ．ＴＥＳＴ", "a.example，site\u200b.test"]
)
def test_local_domain_typed_with_input_method_is_local(domain):
    assert process_message(local_domains=domain)[0].action == "quarantine"


def test_at_delivery_no_mail_is_outgoing():
    assert get_field_values(process_message(LOGGED_IN, "a@far.example", {"can_divert": False})[2], "X-Spam-Flag") == [
        "YES"
    ]


@pytest.mark.parametrize(
    ("verdict", "upstream_fields", "flags"),
    [
        (UNTRAINED, "X-Spam-Flag: YES", ["YES"]),
        (UNTRAINED, "X-Spam-Flag: NO\r\nx-spam-status:\r\n Yes, score=9\r", ["YES"]),
        (Verdict(0.0, "unsure", "error", "no model"), "X-Spam-Flag: YES", ["YES"]),
        (UNTRAINED, "X-Spam-Flag: NO", []),
        (Verdict(1.0, "unsure", "model"), "X-Spam-Flag: YES", []),
        (Verdict(-9.0, "ham", "model"), "X-Spam-Flag: YES", []),
    ],
)
def test_upstream_flag_is_kept_while_unclassified(verdict, upstream_fields, flags):
    decision, _, result = process_message(f"{RECEIVED}{upstream_fields}\n", verdict=verdict)
    assert (decision.action, decision.verdict, get_field_values(result, "X-Spam-Flag")) == (
        "tag",
        verdict.verdict,
        flags,
    )
    assert [status.startswith("Yes") for status in get_field_values(result, "X-Spam-Status")] == [bool(flags)]


@pytest.mark.parametrize(
    ("upstream_fields", "upstream_verdict"),
    [("", ""), ("X-Spam-Status: No, score=1\n", "ham"), ("X-Spam-Flag: YES\n", "spam")],
)
def test_shadow_adds_one_field_and_changes_nothing_else(upstream_fields, upstream_verdict):
    decision, raw, result = process_message(RECEIVED + upstream_fields, shadow=True)
    assert (decision.action, decision.upstream_verdict, decision.tag.get_reported_result()) == (
        "tag",
        upstream_verdict,
        (False, 0.0, 5.0),
    )
    assert result == b"X-Mailfilter: spam; reason=model\n" + raw.replace(b"X-Mailfilter: forged\n", b"")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"milter": "127.0.0.1:10027", "authserv_id": "mx.test"}, "set trust_results"),
        ({"trust_results": True}, "without authserv_id"),
        ({"shadow": True, "spam_action": "quarantine"}, "while shadow is on"),
    ],
)
def test_config_check_names_settings_that_do_nothing(flags, advice):
    [warning] = validate_daemon_settings(load_settings(flags=flags))
    assert advice in warning
    assert not validate_daemon_settings(
        load_settings(flags=flags | {"authserv_id": "mx.test", "trust_results": True, "shadow": False})
    )


@pytest.mark.parametrize("to", ["b@site.test", "B@mail.Site.test.", "b@xn--fsqu00a.cn c@site.test", "b"])
def test_logged_in_spam_is_filtered_for_local_recipients(to):
    decision, _, result = process_message(LOGGED_IN, to)
    assert (decision.action, decision.outgoing, decision.each) == ("quarantine", False, ())
    assert get_field_values(result, "X-Spam-Flag") == ["YES"]
    for verdict in (UNTRAINED, Verdict(-1.0, "ham", "model")):
        _, raw, result = process_message(LOGGED_IN, f"{to} a@far.example", verdict=verdict)
        assert result == raw


@pytest.mark.parametrize("external", ["a@far.example", '"a,b"@far.example', "a@[192.0.2.1]"])
def test_external_copy_of_logged_in_spam_is_untouched(external):
    decision, raw, result = process_message(LOGGED_IN, f"b@site.test {external}")
    assert [(copy.action, add_tag(raw, copy.tag) == raw) for copy in decision.each] == [
        ("quarantine", False),
        ("tag", True),
    ]
    assert (decision.action, result) == ("tag", raw)


@pytest.mark.parametrize("to", ["b@site.test", "a@far.example"])
@pytest.mark.parametrize(("entry", "action"), [("site.test", "tag"), ("*.test", "tag"), ("boss@site.test", "reject")])
def test_blocked_domain_does_not_match_outgoing_mail(to, entry, action):
    flags = {"block_senders": entry, "spam_action": "reject", "divert_authenticated": True}
    assert process_message(LOGGED_IN, to, verdict=UNTRAINED, **flags)[0].action == action
    assert process_message(verdict=UNTRAINED, **flags)[0].action == "reject"


def test_authentication_failure_of_logged_in_sender_is_ignored(site_filter):
    raw = make_message_from(1000, ANN, dmarc="fail")
    for authenticated in (False, True):
        decision = site_filter.decide(raw, Envelope(b"", (BOB.encode(),), authenticated=authenticated))
        assert ("own_domain_forged" in decision.tag.signals) != authenticated
