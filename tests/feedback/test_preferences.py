"""Per-user sender preferences."""

import cProfile

import pytest

from mailfilter import Filter, MailfilterError
from mailfilter.app.preferences import list_preferences, remove_preferences
from mailfilter.feedback.correspondents import parse_sent_message
from mailfilter.feedback.preferences import Preference
from mailfilter.feedback.records import FeedbackRecord, Topic, compute_bucket, compute_item_hash
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers.tagging import add_tag
from mailfilter.store.feedback.database import begin_feedback_update
from tests.feedback.messages import ANN, BOB, NEWS, get_decision, make_message_from, make_notice
from tests.support.commands import run_mailfilter
from tests.training.helpers import run_json, run_json_lines


def test_conflicting_preferences_apply_per_user(site_filter):
    site_filter.submit(make_message_from(1000), spam=True, person=ANN)
    site_filter.submit(make_message_from(1001, spam=True), spam=False, person="bob")
    assert get_decision(site_filter, make_message_from(1002), ANN) == ("spam", "preference")
    assert get_decision(site_filter, make_message_from(1003, spam=True), BOB) == ("ham", "preference")
    together = site_filter.decide(make_message_from(1002), Envelope(b"", (ANN.encode(), BOB.encode())))
    assert [recipient.verdict for recipient in (together, *together.each)] == ["ham", "spam", "ham"]
    assert site_filter.check(make_message_from(1002)).verdict == "ham"


def test_later_label_replaces_preference(site_filter):
    site_filter.submit(make_message_from(1000), spam=True, person=ANN)
    site_filter.submit(make_message_from(1000), spam=False, person=ANN)
    assert get_decision(site_filter, make_message_from(1002), ANN)[0] == "ham"


@pytest.mark.parametrize(
    ("reported", "later"),
    [
        (make_message_from(1000, dmarc="fail"), make_message_from(1001)),
        (make_message_from(1000), make_message_from(1001, dmarc="pass")),
        (
            make_message_from(1000, extra_fields="List-Id: <talk.example>\nList-Post: <mailto:talk@lists.example>\n"),
            make_message_from(1001),
        ),
        (make_message_from(1000, BOB), make_message_from(1001, BOB)),
        (make_message_from(1000, "li@client.example"), make_message_from(1001, "li@client.example")),
    ],
    ids=["forgery", "unauthenticated", "poster", "colleague", "correspondent"],
)
def test_spam_report_does_not_block_protected_senders(site_filter, reported, later):
    site_filter.record_sent([parse_sent_message(b"To: li@client.example\n\nhello")])
    site_filter.submit(reported, spam=True, person=ANN)
    assert get_decision(site_filter, later, ANN)[0] == "ham"


@pytest.mark.parametrize(
    ("rescued", "later", "covered"),
    [("pass", "pass", True), ("pass", "", False), ("pass", "fail", False), ("", "", True), ("", "fail", False)],
)
def test_ham_preference_does_not_cover_forgery(site_filter, rescued, later, covered):
    site_filter.submit(make_message_from(1000, spam=True, dmarc=rescued), spam=False, person=ANN)
    assert (get_decision(site_filter, make_message_from(1001, spam=True, dmarc=later), ANN)[0] == "ham") == covered


def test_lists_override_preferences(site_filter, monkeypatch):
    site_filter.submit(make_message_from(1000, spam=True), spam=False, person=ANN)
    monkeypatch.setenv("MAILFILTER_BLOCK_SENDERS", NEWS)
    assert get_decision(Filter(), make_message_from(1001), ANN) == ("spam", "blocked")


def test_login_matches_address_without_local_domains(trained_filter):
    trained_filter.submit(make_message_from(1000), spam=True, person="ann")
    assert [get_decision(trained_filter, make_message_from(1001), recipient)[0] for recipient in (ANN, BOB)] == [
        "spam",
        "ham",
    ]


def test_preferences_through_the_commands(site_filter):
    for user in (ANN, BOB, "root"):
        run_mailfilter("train", "--spam", "-", "--for", user, stdin=make_message_from(len(user) + ord(user[0]) + 1000))
    later = make_message_from(1)
    assert run_json("classify", "-", "--for", "ann", stdin=later)["reason"] == "preference"
    assert b"recipient's preference" in run_mailfilter("explain", "--for", ANN, stdin=later).stdout
    assert b"X-Spam-Flag: YES" in run_mailfilter("filter", "--for", ANN, stdin=later).stdout
    listed = [(row["person"], row["sender"], row["label"]) for row in run_json_lines("preferences", "list")]
    assert listed == [(ANN, NEWS, "spam"), (BOB, NEWS, "spam")]
    run_mailfilter("preferences", "remove", NEWS, "--for", ANN)
    run_mailfilter("preferences", "remove", NEWS, "--for", ANN, status=1)
    assert [get_decision(site_filter, later, recipient)[1] for recipient in (ANN, BOB)] == ["model", "preference"]


PHISHING_LINK = b"http://192.0.2.7/login\n"


def test_phishing_report_does_not_affect_senders_other_mail(site_filter):
    site_filter.submit(make_message_from(1000) + PHISHING_LINK, spam=True, person=ANN)
    assert get_decision(site_filter, make_message_from(1001), ANN) == ("ham", "model")
    assert get_decision(site_filter, make_message_from(1002) + PHISHING_LINK, ANN)[0] == "spam"


@pytest.mark.parametrize(("dmarc", "suffix"), [("pass", b""), ("", PHISHING_LINK)], ids=["unauthenticated", "phishing"])
@pytest.mark.parametrize("spam", [False, True], ids=["rescued", "junked"])
def test_report_of_possible_forgery_keeps_earlier_preference(site_filter, spam, dmarc, suffix):
    site_filter.submit(make_message_from(1000, dmarc=dmarc), spam=spam, person=ANN)
    site_filter.submit(make_message_from(1001) + suffix, spam=True, person=ANN)
    later = make_message_from(1002, spam=not spam, dmarc=dmarc)
    assert get_decision(site_filter, later, ANN) == ("spam" if spam else "ham", "preference")


@pytest.mark.parametrize(("domain", "verdict"), [("firm.example", "ham"), ("gmail.com", "spam")])
def test_hosted_account_domain_counts_as_local(trained_filter, domain, verdict):
    trained_filter.submit(make_message_from(1000, f"bob@{domain}"), spam=True, person=f"ann@{domain}")
    assert get_decision(trained_filter, make_message_from(1001, f"bob@{domain}"), f"ann@{domain}")[0] == verdict


def test_address_variants_resolve_to_same_user(site_filter):
    site_filter.submit(make_message_from(1000), spam=True, person="li@例子.example")
    for spelling in ("Li@xn--fsqu00a.example", "@relay.example:li@例子.example"):
        assert get_decision(site_filter, make_message_from(1001), spelling) == ("spam", "preference")


@pytest.mark.parametrize("spam", [False, True], ids=["rescued", "junked"])
def test_training_uses_authentication_recorded_at_delivery(site_filter, spam):
    first = make_message_from(1000, spam=not spam, dmarc="pass")
    delivered = b"Received: from localhost by mx.example.net; now\n" + add_tag(first, site_filter.decide(first).tag)
    site_filter.submit(delivered, spam=spam, person=ANN)
    assert get_decision(site_filter, make_message_from(1001, spam=not spam, dmarc="pass"), ANN)[1] == "preference"
    assert get_decision(site_filter, make_message_from(1002, spam=True), ANN) == ("spam", "model")


def test_failed_submit_has_no_later_effect(site_filter, home):
    site_filter.submit(make_message_from(1000), spam=True, person=BOB)
    (home / "people.bin").unlink()
    (home / "people.bin").mkdir()
    with pytest.raises(MailfilterError, match=r"people\.bin"):
        site_filter.submit(make_message_from(1001), spam=True, person=ANN)
    (home / "people.bin").rmdir()
    site_filter.sync()
    assert get_decision(site_filter, make_message_from(1002), ANN)[0] == "ham"


def test_forget_for_user_keeps_other_users_feedback(site_filter):
    for user in (ANN, BOB):
        site_filter.submit(make_message_from(1000, spam=True), spam=False, person=user)
    assert site_filter.forget(make_message_from(1000, spam=True), person=ANN)
    assert [
        get_decision(site_filter, make_message_from(1001, spam=True), recipient)[1] == "preference"
        for recipient in (ANN, BOB)
    ] == [False, True]


def test_spam_report_of_released_copy_replaces_ham_preference(site_filter):
    quarantined = make_message_from(1000, spam=True, dmarc="pass")
    delivered = b"Received: from localhost by mx.example.net; now\n" + site_filter.begin_release(
        quarantined, [ANN.encode()]
    )
    site_filter.submit(quarantined, spam=False, person=ANN)
    site_filter.submit(delivered, spam=True, person=ANN)
    assert get_decision(site_filter, make_message_from(1001, dmarc="pass"), ANN) == ("spam", "preference")


def test_forged_tag_does_not_block_real_sender(site_filter):
    tag = "X-Spam-Status: No, score=0.0 required=5.0 tests=MAILFILTER_HAM,AUTH_PASSED\n"
    site_filter.submit(make_message_from(1000, dmarc="fail", extra_fields=tag), spam=True, person=ANN)
    assert get_decision(site_filter, make_message_from(1001, dmarc="pass"), ANN) == ("ham", "model")


def make_share(name, file_name, from_template, has_reply_to):
    return make_notice(
        from_template.format(name),
        f"{name} shared {file_name} with you",
        "The project report and the meeting notes are attached for review. Thanks",
        dmarc="pass",
        extra_fields=f"Reply-To: {name.lower()}@customer.example\n" * has_reply_to,
    )


@pytest.mark.parametrize(
    ("from_template", "has_reply_to"),
    [
        ("{} <no-reply@files.example>", True),
        ("Files <no-reply@files.example>", False),
        ('"{} via Files" <mail@files.example>', False),
        ("Files <mail@files.example>", True),
    ],
)
def test_report_of_share_covers_only_its_originator(site_filter, from_template, has_reply_to):
    site_filter.submit(make_share("Mallory", "budget", from_template, has_reply_to), spam=True, person=ANN)
    assert [
        get_decision(site_filter, make_share(name, "agenda", from_template, has_reply_to), ANN)
        for name in ("Mallory", "Emma")
    ] == [("spam", "preference"), ("ham", "model")]
    [preference] = list_preferences(site_filter.settings, ANN)
    assert preference.originator.startswith("mallory")
    assert remove_preferences(site_filter.settings, ANN, [preference.sender]) == [preference]


def test_preference_for_no_reply_newsletter_ignores_reply_token(site_filter):
    first, second = (
        make_message_from(
            number, "Paper <no-reply@paper.example>", extra_fields=f"Reply-To: r{number}@e.paper.example\n"
        )
        for number in (1000, 1001)
    )
    site_filter.submit(first, spam=True, person=ANN)
    assert get_decision(site_filter, second, ANN) == ("spam", "preference")


def test_stored_preference_for_whole_service_address_applies_until_overridden(site_filter):
    address = "no-reply@files.example"
    with begin_feedback_update(site_filter.settings) as store:
        key = compute_bucket(Topic.SENDER, address.encode()), compute_item_hash(f"{ANN} {address}")
        store.put_records([FeedbackRecord(*key, Preference.SPAM, ANN, address)])
    site_filter.submit(make_share("Emma", "budget", f"{{}} <{address}>", True), spam=False, person=ANN)
    assert [
        get_decision(site_filter, make_share(name, "agenda", f"{{}} <{address}>", True), ANN)[0]
        for name in ("Mallory", "Emma")
    ] == ["spam", "ham"]


@pytest.mark.parametrize("value", ["a" * 8000, "<a>" * 2600, "a@b," * 2000], ids=["name", "brackets", "addresses"])
@pytest.mark.parametrize("field_count", [1, 100])
def test_long_from_fields_cost_little_more_with_preferences(site_filter, value, field_count):
    raw = make_message_from(1001, extra_fields=f"From: {value} <a@b.example>\n" * field_count)
    raw = raw.replace(f"From: {NEWS}\n".encode(), b"")

    def count_function_calls():
        get_decision(site_filter, raw, ANN)  # runs the lazy imports
        with cProfile.Profile() as profile:
            get_decision(site_filter, raw, ANN)
        return sum(entry.callcount for entry in profile.getstats())

    before = count_function_calls()
    site_filter.submit(make_message_from(1000), spam=True, person=ANN)
    assert count_function_calls() < 5 * before + 3 * len(value)  # at most one field is parsed
