"""`protected_names`, from the setting to the decision."""

import re
from base64 import b64encode

import pytest

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.errors import ConfigError
from mailfilter.message.envelope import Envelope
from mailfilter.message.excerpt import unpack_excerpt
from tests.compatibility.test_public_names import create_maildir
from tests.feedback.messages import ANN, BOB, get_decision, make_message_from
from tests.support.commands import run_mailfilter

NAMES = [
    "张伟明 <boss@example.net>",
    "张伟明 <zwm@qq.com>",
    "Weiming Zhang <boss@example.net>",
    "Li Na <li@example.net>",
]
IMPOSTOR = "张伟明 <ceo.office@gmail.com>"
FLAGGED = ("spam", "protected_name")
LIST_FIELD = "List-Id: <dev.lists.example>\n"


def create_filter(**flags):
    site = {"local_domains": "example.net", "authserv_id": "mx.example.net", "protected_names": NAMES}
    return Filter(settings=load_settings(flags=site | flags))


@pytest.mark.parametrize(
    "value",
    [
        ["张伟明 <boss@example.org>"],
        ["  张伟明＜Boss＠Example。org＞　"],
        ["张伟明《boss@example.org》"],
        ["“张伟明” <mailto:boss@example.org>；"],
        ["张\u200b伟明\t< boss@example.org >"],
        ["张伟明：boss@example.org"],
        ["张伟明boss@example.org"],
        ["张伟明（boss@example.org）"],
        ["boss@example.org (张伟明)"],
        "张伟明 <boss@example.org>",
    ],
)
def test_typed_entry_is_normalized(value):
    assert load_settings(flags={"protected_names": value}).protected_names == ("张伟明 <boss@example.org>",)


def test_parse_multiple_entries_from_string():
    value = '"Lee, Ann" <a@x.example>, <b@x.example>，Bo Li <c@x.example, d@x.example>'
    expected = ("Lee, Ann <a@x.example>", "Lee, Ann <b@x.example>", "Bo Li <c@x.example>", "Bo Li <d@x.example>")
    assert load_settings(flags={"protected_names": value}).protected_names == expected


@pytest.mark.parametrize(
    "item", ["张伟明", "boss@example.org", "Ann Lee <ann>", "Ann <a@x.example>, Bo Li", "张 <a@x.cn>", 5]
)
def test_incomplete_entry_is_rejected(item):
    with pytest.raises(ConfigError, match="protected_names must be a list, each item a name and its address"):
        load_settings(flags={"protected_names": [item]})


SENDERS = [
    (IMPOSTOR, "pass", "", True),
    (IMPOSTOR, "", "", True),
    (f"=?gbk?b?{b64encode('張偉明'.encode('gbk')).decode()}?= <x@gmail.com>", "", "", True),
    ("Zhang" + "\u200b" * 600 + " Wei" + "\u200b" * 600 + "ming <x@gmail.com>", "", "", True),
    ('"Zhang, Weiming <boss@example.net>" <x@gmail.com>', "", "", True),
    ("x@gmail.com (Weiming Zhang)", "", "", True),
    ("张伟明 <boss@example.net>, x@gmail.com", "", "", True),
    ("x@gmail.com", "", "From: 张伟明 <boss@example.net>\n", True),
    ("张伟明 <li@example.net>", "pass", "", True),
    ("张伟明 <boss@example.net>", "fail", "", True),
    ("张伟明 <zwm@qq.com>", "fail", "", True),
    ("张伟明 <boss@example.net>", "fail", LIST_FIELD, True),
    ("张伟明 <noreply@example.net>", "fail", LIST_FIELD, True),
    ("张伟明 <boss@example.net>", "fail header.from=example.net; arc=pass", LIST_FIELD, False),
    ("张伟明 <wzhang@mit.edu>", "pass", "", True),
    ("张伟明 via Drive <noreply.drive@gmail.com>", "pass", LIST_FIELD, True),
    ("张伟明 via Drive <noreply@throwaway.example>", "pass", LIST_FIELD, True),
    ("张伟明 <noreply@tenant.onmicrosoft.com>", "pass", "", True),
    ("张伟明 <calendar-notification@google.com>", "fail", "", True),
    ("张伟明 <calendar-notification@google.com>", "", "", True),
    ("张伟明 <boss@example.net>", "pass", "", False),
    ("张伟明 <Boss+x@Example.net>", "", "", False),
    ("Weiming Zhang <zwm@qq.com>", "pass", "", False),
    ("张伟明 <calendar-notification@google.com>", "pass", "", False),
    ("Weiming Zhang (via Google Drive) <drive-shares-dm-noreply@google.com>", "pass", "", False),
    ("Weiming Zhang <notifications@github.com>", "pass", "", False),
    ("Weiming Zhang <x7@dropbox.com>", "pass", "Reply-To: boss@example.net\n", False),
    ("'Weiming Zhang' via Dev <dev@googlegroups.com>", "pass", LIST_FIELD, False),
    ("Weiming Zhang via Staff <staff@lists.example.net>", "", LIST_FIELD, False),
    ("weiming.zhang@gmail.com", "pass", "", False),
    ("张总 <x@gmail.com>", "pass", "", False),
    ("张伟 <x@gmail.com>", "pass", "", False),
]


@pytest.mark.parametrize("is_trained", [False, True])
def test_only_impersonation_is_spam(request, is_trained):
    if is_trained:
        request.getfixturevalue("trained_filter")
    engine = create_filter()
    for from_field, dmarc, extra_fields, is_spam in SENDERS:
        verdict, reason = get_decision(
            engine, make_message_from(1000, from_field, dmarc=dmarc, extra_fields=extra_fields), ANN
        )
        assert (verdict == "spam", reason == "protected_name") == (is_spam, is_spam), (from_field, dmarc)


@pytest.mark.parametrize("flags", [{"threshold": 50}, {"scorer": "bayes"}])
def test_verdict_is_independent_of_scorer_and_threshold(trained_filter, flags):
    verdict = create_filter(**flags).check(make_message_from(1000, IMPOSTOR))
    assert (verdict.verdict, verdict.reason) == FLAGGED and verdict.score > flags.get("threshold", 5)


def test_site_without_authentication_trusts_popular_services():
    engine = create_filter(authserv_id="")
    for domain, is_flagged in (("google.com", False), ("gmail.com", True), ("throwaway.example", True)):
        raw = make_message_from(1000, f"张伟明 <calendar-notification@{domain}>")
        assert (get_decision(engine, raw, ANN) == FLAGGED) == is_flagged


def test_list_is_exempt_once_its_domain_has_sent_ham(trained_filter):
    engine = create_filter()
    raw = make_message_from(1000, "张伟明 via Dev <dev@lists.example>", dmarc="pass")
    assert get_decision(engine, raw, ANN) == FLAGGED
    for number in (1001, 1002):
        engine.learn(make_message_from(number, "Bo via Dev <dev@lists.example>", dmarc="pass"), spam=False)
    assert get_decision(engine, raw, ANN) == ("ham", "model")


def test_surname_with_title_only_adds_points(trained_filter):
    raw = make_message_from(1000, "张总 <x@gmail.com>", dmarc="pass")
    assert create_filter().check(raw).score == pytest.approx(create_filter(protected_names=[]).check(raw).score + 3)


@pytest.mark.parametrize(
    ("login", "address", "is_flagged"),
    [("zwm", "boss@example.net", False), ("boss", "ceo@example.net", False), ("eve", "eve@example.net", True)],
)
def test_logged_in_sender(login, address, is_flagged):
    envelope = Envelope(b"", (ANN.encode(),), authenticated=True, has_received_field=False, login=login)
    decision = create_filter().decide(make_message_from(1000, f"张伟明 <{address}>", dmarc="fail"), envelope)
    assert (decision.reason == "protected_name") == is_flagged


@pytest.mark.parametrize("dmarc", ["pass", ""])
def test_rescue_holds_for_that_recipient_and_sender(trained_filter, dmarc):
    engine, namesake = create_filter(), "张伟明 <zhang@customer.example>"
    engine.learn(make_message_from(1000, namesake, dmarc=dmarc), spam=False, person=ANN)
    later = make_message_from(1001, namesake, dmarc=dmarc)
    assert get_decision(engine, later, ANN) == ("ham", "preference")
    assert get_decision(engine, later, BOB) == FLAGGED
    assert get_decision(engine, make_message_from(1001, namesake, dmarc="fail"), ANN) == FLAGGED
    assert get_decision(engine, make_message_from(1001, IMPOSTOR, dmarc=dmarc), ANN) == FLAGGED


def test_rescue_of_forwarded_namesake_covers_near_duplicate(trained_filter):
    engine, raw = create_filter(), make_message_from(1000, "张伟明 <zhang@customer.example>", spam=True, dmarc="fail")
    engine.learn(raw, spam=False, person=ANN)
    assert get_decision(engine, raw + b"thanks\n", ANN) == ("ham", "preference")


def test_training_example_is_independent_of_protected_names():
    raw = make_message_from(1000, IMPOSTOR)
    protected, unprotected = (
        create_filter(protected_names=names).build_example(raw, spam=True) for names in (NAMES, [])
    )
    assert unpack_excerpt(protected.excerpt) == unpack_excerpt(unprotected.excerpt)


@pytest.mark.parametrize("has_own_field", [True, False])
def test_mail_junked_for_its_name_is_not_learned(tmp_path, has_own_field):
    raw = create_filter().process(make_message_from(1000, IMPOSTOR), recipients=[ANN]).message
    raw = raw if has_own_field else re.sub(rb"X-Mailfilter: .*\n", b"", raw)
    account = create_maildir(tmp_path / "Maildir", {"": [make_message_from(1001)], ".Junk": [raw]})
    run_mailfilter("train", "--mailbox", account)
    assert Filter().model_state()[:2] == (1, 0)


def test_mail_that_sort_moved_for_its_name_is_not_learned(tmp_path):
    account = create_maildir(tmp_path / "Maildir", {"": [], ".Junk": []})
    (account / "new" / "1.host").write_bytes(make_message_from(1000, IMPOSTOR))
    for _ in range(2):
        run_mailfilter("sort", account, "--protected-names", NAMES[0])
    assert len(list(account.glob(".Junk/*/*"))) == 1
    assert Filter().model_state().spam == 0
