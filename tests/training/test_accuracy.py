"""Effects of training order and class balance, on synthetic mail that is hard enough to cause errors."""

import random

import numpy as np
import pytest

from mailfilter import Filter
from tests.support.mail import COMMON_WORDS, HAM_WORDS, make_message
from tests.training.helpers import make_samples, run_train, write_messages

_VOCABULARY = [f"w{number}" for number in range(3000)]


def make_hard_samples(numbers, *, spam):
    """Generate messages from a shared long-tailed vocabulary, of which each class favors one half."""
    raws = []
    for number in numbers:
        rng = random.Random(f"hard {number} {spam}")
        indices = (2 * int(1500 * rng.random() ** 3) + ((rng.random() < 0.66) == spam) for _ in range(50))
        raws.append(make_message(" ".join(_VOCABULARY[index] for index in indices)))
    return raws


def compute_error_rates(home):
    """Return the ranking error, false-positive rate and false-negative rate on held-out mail."""
    verdicts_by_class = (
        Filter(home).check_many(make_hard_samples(range(5000, 6000), spam=spam)) for spam in (False, True)
    )
    ham, spam = (np.array([verdict.score for verdict in verdicts]) for verdicts in verdicts_by_class)
    return (ham[:, None] >= spam).mean(), (ham >= 5).mean(), (spam < 5).mean()


@pytest.fixture
def train_and_evaluate(tmp_path):
    def train_runs(name, *runs):
        for run in runs:
            flags = []
            for label, numbers in run.items():
                directory = tmp_path / f"{name}-{label}-{numbers.start}"
                flags += [f"--{label}", write_messages(directory, make_hard_samples(numbers, spam=label == "spam"))]
            run_train(*flags, "--home", tmp_path / name)
        return compute_error_rates(tmp_path / name)

    return train_runs


def assert_similar_accuracy(actual, baseline):
    assert 0 < baseline[0] < 0.05
    assert actual[0] < 1.5 * baseline[0] + 0.001
    assert actual[1] <= baseline[1] + 0.005
    assert actual[2] < baseline[2] + 0.15


def test_sequential_class_training_matches_mixed_training_accuracy(train_and_evaluate):
    ham, spam = {"ham": range(600)}, {"spam": range(600)}
    baseline = train_and_evaluate("mixed", ham | spam)
    assert_similar_accuracy(train_and_evaluate("ham-first", ham, spam), baseline)
    assert_similar_accuracy(train_and_evaluate("spam-first", spam, ham), baseline)


def test_few_spam_examples_after_many_ham_examples_are_calibrated(train_and_evaluate, tmp_path):
    ham, spam = {"ham": range(1500)}, {"spam": range(50)}
    assert_similar_accuracy(train_and_evaluate("later", ham, spam), train_and_evaluate("mixed", ham | spam))
    assert Filter(tmp_path / "later").get_model().metadata.false_positive_rate < 0.005


def test_tenfold_class_imbalance_preserves_accuracy(train_and_evaluate):
    balanced = {"ham": range(200), "spam": range(200)}
    baseline = train_and_evaluate("even", balanced)
    for label in balanced:
        assert_similar_accuracy(train_and_evaluate(f"much-{label}", balanced | {label: range(2000)}), baseline)


def test_repeated_single_class_runs_preserve_accuracy(train_and_evaluate):
    start = {"ham": range(600), "spam": range(600)}
    baseline = train_and_evaluate("at-once", start | {"spam": range(900)})
    weekly_runs = [{"spam": range(first, first + 50)} for first in range(600, 900, 50)]
    assert_similar_accuracy(train_and_evaluate("weeks", start, *weekly_runs), baseline)


def test_spam_padded_with_ham_words_is_mostly_detected(trained_filter):
    rng = random.Random(0)
    padded = [
        raw + " ".join(rng.choices(HAM_WORDS + COMMON_WORDS, k=500)).encode()
        for raw in make_samples(range(700, 800), spam=True)
    ]
    assert sum(verdict.verdict == "spam" for verdict in trained_filter.check_many(padded)) > 80
