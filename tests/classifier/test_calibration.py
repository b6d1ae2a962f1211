"""The second stage's fit, on margins sampled from distributions with known error rates."""

import json
from statistics import NormalDist, mean

import pytest

from mailfilter.classifier.calibration import HeldOutExample, calibrate_metadata, fit_second_stage
from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.classifier.parameters import PARAMETERS
from mailfilter.classifier.second_stage import SPAM_SCORE, SecondStage
from mailfilter.classifier.signals.table import SIGNALS_BY_NAME


def sample_margins(count, center, spread, seed=0):
    return NormalDist(center, spread).samples(count, seed=seed)


def make_examples(margins, is_spam, signals="", novelty=0, **options):
    return [HeldOutExample(margin, novelty, signals, is_spam, **options) for margin in margins]


def calibrate_margins(ham, spam):
    return calibrate_metadata(ModelMetadata(), make_examples(ham, False) + make_examples(spam, True))


def get_spam_margin(metadata, novelty=0):
    """Return the margin that scores 5.0 without signals."""
    return (SPAM_SCORE - metadata.second_stage.compute_score(0, novelty, "")) / metadata.second_stage.points_per_margin


@pytest.mark.parametrize("count", [500, 2000])
@pytest.mark.parametrize(("center", "spread", "max_rate"), [(-1, 0.3, 0.0001), (-0.8, 0.35, 0.001), (-0.7, 0.4, 0.002)])
def test_false_positive_rate_is_low_for_any_distribution(count, center, spread, max_rate):
    """The threshold is a fixed probability, so the rate grows with the overlap of the classes."""
    thresholds = [
        get_spam_margin(
            calibrate_margins(sample_margins(count, center, spread, seed), sample_margins(count, 0.9, 0.35))
        )
        for seed in range(5)
    ]
    assert mean(1 - NormalDist(center, spread).cdf(threshold) for threshold in thresholds) < max_rate


def test_harder_ham_raises_threshold():
    spam = sample_margins(2000, 0.9, 0.35)
    hard, easy = (calibrate_margins(sample_margins(2000, *shape), spam) for shape in ((-0.4, 0.4), (-1, 0.3)))
    assert get_spam_margin(hard) > get_spam_margin(easy) + 0.2


def test_threshold_falls_as_separable_sample_grows():
    thresholds = [
        get_spam_margin(calibrate_margins(sample_margins(count, -1, 0.2), sample_margins(count, 0.7, 0.35)))
        for count in (2, 2000)
    ]
    assert thresholds[0] > thresholds[1] + 0.1 > 0.1


def test_one_class_leaves_prior():
    assert fit_second_stage([]) == fit_second_stage(make_examples([1, 2], True)) == SecondStage()


def test_mislabeled_ham_keeps_false_negative_rate_low():
    metadata = calibrate_margins(
        sample_margins(2000, -1, 0.3) + sample_margins(60, 1.2, 0.2), sample_margins(2000, 1.2, 0.2)
    )
    assert metadata.false_negative_rate < 0.1


def test_error_estimates_need_sample_and_are_never_zero():
    metadata = calibrate_margins([-1] * 10, [1] * 10)
    assert (metadata.false_positive_rate, metadata.false_negative_rate) == (None, None)
    metadata = calibrate_margins([-1] * 999, ([1] * 9 + [-1]) * 100)
    assert 0 < metadata.false_positive_rate < 0.001
    assert metadata.false_negative_rate == pytest.approx(0.1, abs=0.001)


def test_false_negative_estimate_follows_newer_spam():
    metadata = calibrate_margins([-1] * 999, [1, -1] * 100 + ([1] * 19 + [-1]) * 10)
    assert metadata.false_negative_rate == pytest.approx(0.05, abs=0.005)


def test_examples_without_recorded_signals_give_no_estimate():
    examples = make_examples([-1] * 200, False, None) + make_examples([0.2] * 200, True, None)
    metadata = calibrate_metadata(ModelMetadata(), examples)
    assert metadata.second_stage != SecondStage()
    assert (metadata.false_negative_rate, metadata.min_false_negative_rate) == (None, None)


def test_excess_of_spam_does_not_lower_threshold():
    ham = sample_margins(200, -0.7, 0.35)
    even, lopsided = (calibrate_margins(ham, sample_margins(count, 0.9, 0.35)) for count in (200, 2000))
    assert get_spam_margin(lopsided) > get_spam_margin(even) - 0.05


@pytest.mark.parametrize("seed", range(3))
def test_label_noise_barely_moves_threshold(seed):
    ham, spam = sample_margins(3000, -1, 0.3, seed), sample_margins(2000, 1, 0.4, seed)
    noisy = calibrate_margins(
        ham + sample_margins(40, 1, 0.4, seed + 10), spam + sample_margins(60, -1, 0.3, seed + 10)
    )
    assert get_spam_margin(noisy) == pytest.approx(get_spam_margin(calibrate_margins(ham, spam)), abs=0.15)


def test_hard_ham_is_not_treated_as_label_noise():
    ham, spam = sample_margins(2000, -1, 0.3), sample_margins(2000, 1.2, 0.3)
    assert get_spam_margin(calibrate_margins(ham + sample_margins(30, 0.6, 0.08), spam)) > 0.7


def test_false_negatives_in_inbox_keep_threshold_and_withhold_estimate():
    ham, spam = sample_margins(2000, -1, 0.25), sample_margins(2000, 0.9, 0.4)
    missed = [margin for margin in spam if margin < 0.5]
    inferred = {"is_explicit": False}
    examples = [
        *make_examples(ham + missed[::2], False, is_weak=True, **inferred),
        *make_examples(missed[1::2], True, **inferred),
        *make_examples([margin for margin in spam if margin >= 0.5], True, is_weak=True, **inferred),
    ]
    metadata = calibrate_metadata(ModelMetadata(), examples)
    assert get_spam_margin(metadata) < 0.625
    assert metadata.false_negative_rate is None


def test_threshold_does_not_drift_with_labels_that_follow_its_verdicts():
    """Each day, users move 30% of the false negatives to Junk, and leave 25% read in the inbox."""
    ham, spam, threshold = [], [], 0.5
    for day in range(30):
        new_ham, new_spam = sample_margins(500, -1, 0.3, day), sample_margins(400, 1.1, 0.45, 100 + day)
        missed = [margin for margin in new_spam if margin < threshold]
        ham += make_examples(new_ham[:125], False)
        ham += make_examples(new_ham[125:] + missed[: len(missed) // 4], False, is_weak=True)
        spam += make_examples(missed[len(missed) * 7 // 10 :], True)
        spam += make_examples([margin for margin in new_spam if margin >= threshold], True, is_weak=True)
        threshold = get_spam_margin(calibrate_metadata(ModelMetadata(), ham[-2000:] + spam[-2000:]))
    assert 0.3 < threshold < 0.6


def test_meaning_of_unknown_sender_is_learned():
    ham, spam = sample_margins(500, -0.5, 0.4), sample_margins(500, 0.5, 0.4)
    only_spam = fit_second_stage(make_examples(ham, False) + make_examples(spam, True, "sender_unknown"))
    both = fit_second_stage(make_examples(ham, False, "sender_unknown") + make_examples(spam, True, "sender_unknown"))
    assert SecondStage().get_signal_points("sender_unknown") == 0
    assert only_spam.compute_score(0.4, 0, "sender_unknown") > SPAM_SCORE > both.compute_score(0.4, 0, "sender_unknown")


def test_signal_that_fires_on_ham_is_weakened_but_phishing_earns_no_credit():
    spam = make_examples(sample_margins(500, 0.8, 0.3), True)
    second_stage = fit_second_stage(make_examples(sample_margins(500, -0.2, 0.3), False, "link_to_ip") + spam)
    assert 0 <= second_stage.get_signal_points("link_to_ip") < SIGNALS_BY_NAME["link_to_ip"].points - 1
    assert second_stage.get_signal_points("program") == SIGNALS_BY_NAME["program"].points


def test_score_is_log_odds_of_spam():
    """Normal distributions at -0.6 and 0.6 with a standard deviation of 0.4 have log odds of 7.5 times the margin."""
    metadata = calibrate_margins(sample_margins(2000, -0.6, 0.4), sample_margins(2000, 0.6, 0.4, seed=1))
    assert 7.5 * get_spam_margin(metadata) == pytest.approx(PARAMETERS.spam_log_odds, abs=0.7)


def test_threshold_of_novel_mail_falls_only_with_novel_ham():
    ham, spam = sample_margins(2000, -1, 0.2), sample_margins(1000, 0.7, 0.35)
    shared = make_examples(spam, True) + make_examples(spam, True, novelty=1) + make_examples(ham[:1000], False)
    without_novel_ham, with_novel_ham = (
        calibrate_metadata(ModelMetadata(), shared + make_examples(ham[1000:], False, novelty=novelty))
        for novelty in (0, 1)
    )
    assert get_spam_margin(without_novel_ham) < 0.3 < 0.45 < get_spam_margin(without_novel_ham, 1)
    assert get_spam_margin(with_novel_ham) <= get_spam_margin(with_novel_ham, 1) < 0.35


def test_metadata_with_all_signals_round_trips_and_fits_model_header():
    metadata = ModelMetadata(second_stage=SecondStage(-1 / 3, 1 / 3, -1 / 3, dict.fromkeys(SIGNALS_BY_NAME, -10.25)))
    stored = json.dumps(metadata.to_dict())
    assert ModelMetadata.from_dict(json.loads(stored)) == metadata
    assert len(stored) < 3500


def test_parameters_are_few():
    assert len(PARAMETERS) <= 20
