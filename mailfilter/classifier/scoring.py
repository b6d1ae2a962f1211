"""Converts either scorer's output to a Verdict, with a score on SpamAssassin's scale."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mailfilter.classifier.bayes import compute_posterior_log_odds
from mailfilter.classifier.features import Features
from mailfilter.classifier.margins import score_content
from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.classifier.model import Model
from mailfilter.classifier.parameters import PARAMETERS
from mailfilter.classifier.second_stage import SPAM_SCORE as SPAM_SCORE
from mailfilter.classifier.second_stage import SecondStage
from mailfilter.classifier.verdict import Verdict

if TYPE_CHECKING:
    from mailfilter.classifier.margins import ContentScores


# Signals alone may classify mail as spam, but stay below the default reject threshold.
_MAX_UNTRAINED_SCORE = 14.0
UNTRAINED_VERDICT = Verdict(0.0, "unsure", "untrained")
GTUBE_VERDICT = Verdict(1000.0, "spam", "gtube")
GTUBE_TEXT = "XJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X"


def can_classify(metadata: ModelMetadata, scorer: str) -> bool:
    return bool(metadata.ham_count and metadata.spam_count) if scorer == "bayes" else metadata.is_trained


def classify_features(model: Model, features: Features, scorer: str, threshold: float) -> list[Verdict]:
    if scorer == "bayes":
        if not can_classify(model.metadata, scorer):
            return [UNTRAINED_VERDICT] * len(features.sizes)
        return [_classify_log_odds(odds, threshold) for odds in compute_posterior_log_odds(model, features).tolist()]
    if not model.metadata.is_trained:
        return [_classify_by_signals(signals, threshold) for signals in model.resolve_signals(features)]
    return [
        classify_score(score, threshold) for score in compute_scores(model, [features], score_content(model, features))
    ]


def compute_scores(model: Model, batches: Iterable[Features], content_scores: ContentScores) -> list[float]:
    """Return the default scorer's score of each message of `batches`."""
    signals = [signals for features in batches for signals in model.resolve_signals(features)]
    margins, novelties = content_scores["margin"].tolist(), content_scores["novelty"].tolist()
    return list(map(model.metadata.second_stage.compute_score, margins, novelties, signals, strict=True))


def classify_score(score: float, threshold: float) -> Verdict:
    return Verdict(score, "spam" if score >= threshold else "unsure" if score >= 0 else "ham", "model")


def get_untrained_points(name: str) -> float:
    return min(SecondStage().get_signal_points(name), PARAMETERS.untrained_signal_cap)


def _classify_by_signals(signals: str, threshold: float) -> Verdict:
    points = sum(map(get_untrained_points, signals.split()))
    score = min(SPAM_SCORE + points - PARAMETERS.untrained_required_points, _MAX_UNTRAINED_SCORE)
    return Verdict(score, "spam", "signals") if score >= max(threshold, SPAM_SCORE) else UNTRAINED_VERDICT


def _classify_log_odds(odds: float, threshold: float) -> Verdict:
    score = SPAM_SCORE + odds
    if score == threshold:  # neither posterior is the larger
        return Verdict(math.nextafter(score, 0), "unsure", "bayes")
    return Verdict(score, "spam" if score > threshold else "ham", "bayes")
