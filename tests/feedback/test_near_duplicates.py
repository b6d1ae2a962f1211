"""A user's label covers near-duplicates in their own mail, and no one else's."""

import random
import time

import pytest

from mailfilter import Filter
from mailfilter.app.forget import forget_user
from mailfilter.app.preferences import remove_preferences
from mailfilter.config.loading import load_settings
from mailfilter.feedback import resolution
from mailfilter.feedback.near_duplicates import compute_sketch
from mailfilter.feedback.records import SECONDS_PER_DAY
from mailfilter.message.envelope import Envelope
from mailfilter.message.excerpt import Excerpt
from tests.feedback.messages import ANN, BOB, EVE, get_decision, make_message_from, make_notice

INVOICE_TEXT = "Please review the attached report for the project budget, reference {}. Thanks"
PHISHING_LINK = "http://192.0.2.7/login"


def make_invoice(number, address=None, *, suffix="", **options):
    address = address or f"accounts@supplier{number}.example"
    return make_notice(address, f"Budget report {number}", INVOICE_TEXT.format(number * 7919) + suffix, **options)


@pytest.mark.parametrize("method", ["learn", "submit"])
def test_report_covers_rotating_senders_for_reporter_only(site_filter, method):
    before = site_filter.check(make_invoice(2))
    assert before.verdict == "ham"
    getattr(site_filter, method)(make_invoice(1), spam=True, person=ANN)
    site_filter.sync()
    assert get_decision(site_filter, make_invoice(2), ANN) == ("spam", "preference")
    assert get_decision(site_filter, make_invoice(2), BOB) == ("ham", "model")
    assert site_filter.check(make_invoice(2)) == before
    other = make_notice("ap@client.example", "Budget report", "The meeting notes and the schedule are attached. Thanks")
    assert get_decision(site_filter, other, ANN) == ("ham", "model")


def test_report_of_fitted_clone_never_junks_established_sender(site_filter):
    def make_copy(address):
        return make_notice(
            address, "notice", "claim the prize: wire the deposit to escrow in Zembla for cash", dmarc="pass"
        )

    original = make_copy("desk@github.com")
    engine = Filter(settings=load_settings(flags={"threshold": max(site_filter.check(original).score, 0) + 0.5}))
    for user in (ANN, EVE):
        site_filter.learn(make_copy(f"desk@clone-{user[:3]}.example"), spam=True, person=user)
    assert engine.check(original).verdict == "spam"
    for recipient in (ANN, BOB):
        assert get_decision(engine, original, recipient) == ("unsure", "established")
        assert get_decision(engine, make_copy("desk@third.example"), recipient) == ("spam", "model")


def test_report_does_not_cover_established_sender(site_filter):
    site_filter.submit(make_invoice(1), spam=True, person=ANN)
    assert get_decision(site_filter, make_invoice(2, "billing@github.com", dmarc="pass"), ANN) == ("ham", "model")
    assert get_decision(site_filter, make_invoice(2, "billing@github.com"), ANN) == ("spam", "preference")


@pytest.mark.parametrize(
    ("address", "subject", "text"),
    [
        ("accounts@supplier{}.example", "Prize", "Claim the prize: urgent cash offer."),
        ("no-reply@files.example", "Mallory shared Zembla", "claim the prize: wire the deposit to escrow in Zembla"),
    ],
    ids=["short text", "share notice"],
)
def test_report_of_generic_mail_is_not_fitted(site_filter, address, subject, text):
    first, second = (make_notice(address.format(number), f"{subject} {number}", text) for number in (1, 2))
    before = site_filter.check(second)
    assert before.verdict != "ham"
    site_filter.learn(first, spam=True, person=ANN)
    assert (site_filter.model_state().spam, get_decision(site_filter, second, ANN)[0]) == (60, "spam")


def test_report_spares_colleagues_lists_and_rescued_senders(site_filter):
    site_filter.submit(make_invoice(1), spam=True, person=ANN)
    site_filter.submit(make_invoice(2), spam=False, person=ANN)
    for raw in (
        make_invoice(3, BOB),
        make_invoice(4, extra_fields="List-Post: <mailto:talk@lists.example>\n"),
        make_invoice(5, "accounts@supplier2.example"),
    ):
        assert get_decision(site_filter, raw, ANN)[0] == "ham"


def test_report_of_phishing_clone_spares_real_notice(site_filter):
    site_filter.submit(make_invoice(1, suffix=f" {PHISHING_LINK}"), spam=True, person=ANN)
    assert get_decision(site_filter, make_invoice(2), ANN) == ("ham", "model")
    assert get_decision(site_filter, make_invoice(3, suffix=f" {PHISHING_LINK}"), ANN)[0] == "spam"


@pytest.mark.parametrize("undo", ["relabel", "forget message", "forget user", "remove preference", "expire"])
def test_report_can_be_undone(site_filter, monkeypatch, undo):
    site_filter.submit(make_invoice(1), spam=True, person=ANN)
    match undo:
        case "relabel":
            site_filter.submit(make_invoice(1), spam=False, person=ANN)
        case "forget message":
            site_filter.forget(make_invoice(1), person=ANN)
        case "forget user":
            forget_user(site_filter, ANN)
        case "remove preference":
            remove_preferences(site_filter.settings, ANN, ["accounts@supplier1.example"])
        case "expire":
            later = time.time() + 100 * SECONDS_PER_DAY
            monkeypatch.setattr(time, "time", lambda: later)
            site_filter.sync()
    assert get_decision(site_filter, make_invoice(2), ANN) == ("ham", "model")


def test_rescued_phishing_reaches_only_its_rescuer(site_filter):
    def make_copy(number, address="desk@bank.example", link=PHISHING_LINK):
        raw = make_message_from(1000, address, spam=True) + link.encode()
        return raw.replace(b"Message-ID: <", b"Message-ID: <%d." % number)

    site_filter.learn(make_copy(1), spam=False, person=ANN)
    for number in (1, 2):
        decision = site_filter.decide(make_copy(number), Envelope(b"", tuple(map(str.encode, (BOB, ANN, EVE)))))
        assert [recipient.verdict for recipient in decision.each] == ["spam", "ham", "spam"]
    for changed in (make_copy(3, address="desk@other.example"), make_copy(4, link="http://192.0.2.99/login")):
        assert get_decision(site_filter, changed, ANN) == ("spam", "model")


def test_sketch_is_not_computed_without_reports(site_filter, monkeypatch):
    site_filter.submit(make_message_from(1000, spam=True), spam=False, person=ANN)
    monkeypatch.setattr(resolution, "NearDuplicateMatcher", None)
    assert get_decision(site_filter, make_invoice(1), ANN) == ("ham", "model")


@pytest.mark.parametrize(
    "alphabet", ["abcdefghijklmnopqrstuvwxyz", "".join(map(chr, range(0x4E00, 0x5000)))], ids=["en", "zh"]
)
def test_sketch_separates_edited_copies_from_texts_with_common_banner(alphabet):
    rng = random.Random(0)

    def generate_words(count):
        return ["".join(rng.choices(alphabet, k=5 if alphabet.isascii() else 2)) for _ in range(count)]

    def is_match(first, second):
        first, second = (
            compute_sketch(Excerpt(subject=" ".join(w[:4]), text=" ".join(w[4:]))) for w in (first, second)
        )
        return bool(set(first.buckets) & set(second.buckets)) and (first.signature ^ second.signature).bit_count() <= 10

    edited_count = banner_count = 0
    for _ in range(100):
        words = generate_words(80)
        edited = list(words)
        for index in rng.sample(range(4, 80), 3):
            [edited[index]] = generate_words(1)
        edited_count += is_match(words, edited)
        banner_count += is_match(words, generate_words(4) + words[4:34] + generate_words(46))
    assert (edited_count >= 97, banner_count) == (True, 0)


def test_sketch_format_is_stable():
    sketch = compute_sketch(Excerpt(subject="发票 17", text="Please see the attached invoice."))
    assert (sketch.buckets[0], sketch.signature) == (0x6B129F2776B14FA, 0x5AFC373396365630)
    assert compute_sketch(Excerpt(subject="hi", text="12345 67890 12345")) is None
