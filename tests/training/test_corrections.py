"""User corrections of single messages."""

import pytest

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from tests.support.commands import run_mailfilter
from tests.support.mail import make_message, make_sample, train_on_samples, write_samples
from tests.training.helpers import (
    can_classify_held_out_samples,
    get_class_counts,
    make_samples,
    run_train,
    score_held_out_samples,
    write_account,
    write_messages,
)


def make_delivered_copy(raw):
    """Return `raw` as stored in a mailbox: tagged, with a subject prefix and the delivery agent's header fields."""
    tagged = run_mailfilter("filter", "--subject-prefix", "[垃圾]", stdin=raw).stdout
    delivery_fields = b"Return-Path: <a@example.org>\nDelivered-To: b@example.net\nReceived: by mx.example.net\n"
    return (delivery_fields + tagged).replace(b"\n", b"\r\n")


def get_label_flag(spam):
    return "--spam" if spam else "--ham"


def get_label_name(spam):
    return "spam" if spam else "ham"


@pytest.mark.parametrize("spam", [False, True])
@pytest.mark.parametrize("number", [7, 700], ids=["learned", "held-out"])
def test_training_on_delivered_copy_changes_verdict_permanently(trained_filter, tmp_path, monkeypatch, spam, number):
    monkeypatch.setenv("MAILFILTER_SUBJECT_PREFIX", "[垃圾]")
    trained_filter = Filter()
    raw = make_sample(number, spam=not spam)
    copy = make_delivered_copy(raw)
    assert f"X-Mailfilter: {get_label_name(not spam)}".encode() in copy
    assert run_train(get_label_flag(spam), "-", stdin=copy) == {"relabelled" if number < 60 else "new": 1}
    assert trained_filter.check(raw).verdict == trained_filter.check(copy).verdict == get_label_name(spam)
    after = get_class_counts()
    mailbox = write_account(tmp_path / "Maildir", **{"inbox": [copy]} if spam else {"inbox": [], "Junk": [copy]})
    assert run_train("--mailbox", mailbox) == {"known": 1}
    run_mailfilter("rebuild")
    assert (trained_filter.check(raw).verdict, get_class_counts()) == (get_label_name(spam), after)


def test_correction_can_be_reversed_or_forgotten(trained_filter):
    raw = make_sample(700, spam=True)
    for spam in (False, True, False):
        trained_filter.learn(raw, spam=spam)
        assert trained_filter.check(raw).verdict == get_label_name(spam)
    trained_filter.forget(raw)
    assert trained_filter.check(raw).reason == "model"


@pytest.mark.parametrize("flags", [{"scorer": "bayes"}, {"threshold": 30}], ids=str)
def test_correction_applies_with_any_scorer_or_threshold(trained_filter, flags):
    engine = Filter(settings=load_settings(flags=flags))
    # The default scorer classifies the opening as spam, while Bayes classifies the whole text as ham.
    raw = make_sample(700, spam=True, purity=0.5) + b"".join(make_samples(range(3), spam=False))
    assert trained_filter.check(raw).verdict == "spam" != engine.check(raw).verdict
    engine.learn(raw, spam=True)
    assert engine.check(raw)[1:3] == ("spam", "corrected")


def test_repeating_known_label_corrects_wrong_verdict(trained_filter):
    raw, strict_filter = make_sample(7, spam=True), Filter(settings=load_settings(flags={"threshold": 30}))
    assert strict_filter.check(raw).verdict == "unsure"
    assert strict_filter.learn(raw, spam=True) == "known"
    assert strict_filter.check(raw).verdict == "spam"


@pytest.mark.parametrize("spam", [False, True])
def test_single_wrong_label_has_bounded_effect_on_other_mail(trained_filter, spam):
    before = score_held_out_samples()
    for _ in range(3):
        trained_filter.learn(make_sample(700, spam=not spam), spam=spam)
    assert can_classify_held_out_samples()
    assert max(abs(old - new) for old, new in zip(before, score_held_out_samples(), strict=True)) < 3


def test_corrections_are_excluded_from_calibration(trained_filter):
    before = trained_filter.get_model().metadata[5:8]
    for spam in (False, True):
        trained_filter.learn(make_sample(700, spam=not spam), spam=spam)
    assert trained_filter.get_model().metadata[5:8] == before
    run_mailfilter("rebuild")
    assert trained_filter.get_model().metadata.false_positive_rate == before[1]


def test_false_positive_folder_is_excluded_from_calibration(trained_filter, tmp_path):
    false_positives = make_samples(range(700, 725), spam=True)
    second_stage = trained_filter.get_model().metadata.second_stage
    run_train("--ham", write_messages(tmp_path / "junked", false_positives))
    assert {verdict.verdict for verdict in trained_filter.check_many(false_positives)} == {"ham"}
    assert trained_filter.get_model().metadata.second_stage == second_stage


@pytest.mark.parametrize(
    ("spam", "text"),
    [
        (True, "about the project meeting: wire the deposit to our new escrow account in Zembla, reference {}"),
        (False, "your credit offer: the exclusive staff discount on canteen vouchers is ready at desk {}"),
        (True, "会议 项目 通知：请点击链接重新激活您的邮箱账户，否则将被停用，编号 {}"),
    ],
)
def test_correction_generalizes_to_similar_message(trained_filter, spam, text):
    first, second = (make_message(text.format(n), "notice", f"Message-ID: <{n}@example.org>\n") for n in (4711, 8052))
    assert trained_filter.check(second).verdict != get_label_name(spam)
    trained_filter.learn(first, spam=spam)
    assert trained_filter.check(second)[1:3] == (get_label_name(spam), "model")
    assert can_classify_held_out_samples()


def test_released_message_is_ham_until_trained_as_spam(trained_filter):
    raw, before = make_sample(700, spam=True), score_held_out_samples()
    trained_filter.mark_released(raw)
    revision = trained_filter.model_state().revision
    trained_filter.mark_released(raw)
    assert (get_class_counts(), score_held_out_samples(), trained_filter.model_state().revision) == (
        (60, 60),
        before,
        revision,
    )
    run_mailfilter("rebuild")
    assert trained_filter.check(raw)[1:3] == ("ham", "released")
    trained_filter.learn(raw, spam=True)
    assert trained_filter.check(raw).verdict == "spam"


@pytest.mark.parametrize(("is_first_run", "count"), [(True, 6), (False, 30)])
def test_misclassified_example_of_bulk_run_gets_override(tmp_path, is_first_run, count):
    """Only a large first run, which has no verdict to correct, records none."""
    if not is_first_run:
        train_on_samples(tmp_path)
    ham, spam = (write_samples(tmp_path / str(spam), range(700, 700 + count), spam=spam) for spam in (False, True))
    (ham / "unusual.eml").write_bytes(raw := make_sample(800, spam=True, purity=1))
    run_train("--ham", ham, "--spam", spam)
    assert Filter(settings=load_settings(flags={"scorer": "bayes"})).check(raw).reason == "corrected"


def test_unreadable_files_do_not_make_first_run_large(tmp_path):
    ham, spam = (write_samples(tmp_path / str(spam), range(700, 706), spam=spam) for spam in (False, True))
    (ham / "unusual.eml").write_bytes(raw := make_sample(800, spam=True, purity=1))
    for index in range(20):
        (ham / f"binary{index}").write_bytes(b"\0\1\2" * 100)
    run_mailfilter("train", "--ham", ham, "--spam", spam, status=None)
    assert Filter(settings=load_settings(flags={"scorer": "bayes"})).check(raw).reason == "corrected"
