"""Compares `--scorer bayes` with a reference implementation in exact fractions."""

import math
from fractions import Fraction

import pytest

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from tests.support.mail import make_message
from tests.training.helpers import make_samples, run_json, run_train, write_messages

HAM = {"我是个中国人，我很自豪": "我 是 个 中国 人 很 自豪", "我相信你也是": "我 相信 你 也 是"}
SPAM = {"招商银行信用卡": "招商银行 信用卡", "来就送": "来 就 送", "夏令营": "夏令营"}


def compute_posterior(words, ham, spam):
    """Return P(spam | words). `ham` and `spam` hold the word set of each training message."""
    vocabulary = set().union(*ham, *spam)

    def compute_joint_probability(messages):
        total = sum(map(len, messages)) + len(vocabulary)
        likelihoods = (
            Fraction(sum(word in word_set for word_set in messages) + 1, total) for word in set(words) & vocabulary
        )
        return Fraction(len(messages), len(ham) + len(spam)) * math.prod(likelihoods)

    return compute_joint_probability(spam) / (compute_joint_probability(spam) + compute_joint_probability(ham))


def to_expected_score(probability):
    return pytest.approx(5 + math.log(probability / (1 - probability)), abs=1e-4)


def make_bayes_filter():
    return Filter(settings=load_settings(flags={"scorer": "bayes"}))


@pytest.fixture
def worked_example(tmp_path):
    ham, spam = ([make_message(text, "") for text in texts] for texts in (HAM, SPAM))
    run_train("--ham", write_messages(tmp_path / "ham", ham), "--spam", write_messages(tmp_path / "spam", spam))


@pytest.mark.parametrize(
    ("text", "words", "probability", "verdict"),
    [
        ("夏令营", ["夏令营"], Fraction(42, 53), "spam"),
        ("我很自豪", ["我", "很", "自豪"], Fraction(343, 1674), "ham"),
    ],
)
def test_worked_example_posterior(worked_example, text, words, probability, verdict):
    word_sets = ([set(segmented.split()) for segmented in texts.values()] for texts in (HAM, SPAM))
    assert compute_posterior(words, *word_sets) == probability
    explanation = run_json("explain", "--scorer", "bayes", stdin=make_message(text, "", "Message-ID: <unseen>\n"))
    assert (explanation["verdict"], explanation["reason"], explanation["words"]) == (verdict, "bayes", words)
    assert explanation["score"] == to_expected_score(probability)


def test_word_absent_from_one_class_is_smoothed(worked_example):
    [contribution] = make_bayes_filter().explain(make_message("夏令营", "")).clues
    assert contribution[:5] == ("夏令营", pytest.approx(1 / 28), pytest.approx(2 / 22), 0, 1)


def test_unknown_words_leave_the_prior(worked_example):
    assert make_bayes_filter().check(make_message("quite unheard of", "")).score == to_expected_score(Fraction(3, 5))


def test_scores_match_reference_on_longer_mail(tmp_path):
    def strip_non_ascii(raws):
        return [raw.decode().encode("ascii", "ignore") for raw in raws]

    def get_words(raw):
        header, _, body = raw.decode().partition("\n\n")
        return set(f"{header.partition('Subject: ')[2].splitlines()[0]} {body}".split())

    ham, spam = (
        strip_non_ascii(make_samples(range(30), spam=False)),
        strip_non_ascii(make_samples(range(12), spam=True)),
    )
    run_train("--ham", write_messages(tmp_path / "ham", ham), "--spam", write_messages(tmp_path / "spam", spam))
    for raw in strip_non_ascii(make_samples(range(100, 105), spam=False) + make_samples(range(100, 105), spam=True)):
        probability = compute_posterior(get_words(raw), [*map(get_words, ham)], [*map(get_words, spam)])
        assert make_bayes_filter().check(raw).score == to_expected_score(probability)


def test_single_example_per_class_suffices_and_words_count_once():
    engine = make_bayes_filter()
    engine.learn(make_message("agenda agenda agenda", ""), spam=False)
    assert engine.check(make_message("agenda", "")).reason == "untrained"
    engine.learn(make_message("pills", ""), spam=True)
    assert engine.check(make_message("pills " * 50, "")).score == to_expected_score(Fraction(2, 3))
    assert engine.check(make_message("agenda", "")).score == to_expected_score(Fraction(1, 3))
    tie = engine.check(make_message("agenda pills", ""))
    assert tie.verdict == "unsure" and tie.score < 5
    assert Filter().check(make_message("pills", "")).reason == "untrained"
