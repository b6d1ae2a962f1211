"""Decomposes a score into the contributions of words, feature groups and signals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mailfilter.classifier import bayes
from mailfilter.classifier.features import (
    FEATURE_GROUPS,
    FULL_VIEW,
    WORD_GROUP,
    compute_prefix_length,
    compute_word_indices,
    extract_features,
    join_text_fields,
)
from mailfilter.classifier.margins import (
    VIEW_PENALTIES,
    compute_breakdown,
    compute_log_odds,
    compute_odds_scale,
)
from mailfilter.classifier.model import Model
from mailfilter.classifier.parameters import PARAMETERS
from mailfilter.classifier.scoring import (
    SPAM_SCORE,
    can_classify,
    get_untrained_points,
)
from mailfilter.classifier.signals.table import SIGNALS_BY_NAME
from mailfilter.classifier.verdict import Verdict
from mailfilter.message.excerpt import Excerpt
from mailfilter.text.words import split_words

MAX_CONTRIBUTION_COUNT = 15


class WordStatistics(NamedTuple):
    """`ham` and `spam` are P(word | class). The counts are of training examples that contain the word."""

    word: str
    ham: float
    spam: float
    ham_count: int
    spam_count: int


class WordContribution(NamedTuple):
    """The fields of WordStatistics, and the points that the word adds to the score."""

    word: str
    ham: float
    spam: float
    ham_count: int
    spam_count: int
    points: float


class FiredSignal(NamedTuple):
    """`points` is the default weight plus the learned adjustment, and `text` the description for users."""

    name: str
    points: float
    text: str


class Explanation(NamedTuple):
    """`parts` sum to the scorer's own score, which a correction or GTUBE may have overridden in `verdict`."""

    verdict: Verdict
    words: list[str]
    clues: list[WordContribution]
    parts: dict[str, float]
    signals: list[FiredSignal]


def get_word_statistics(model: Model, words: Sequence[str]) -> list[WordStatistics]:
    indices = compute_word_indices(words)
    rows = zip(
        words, bayes.compute_likelihoods(model, indices).tolist(), model.word_counts[indices].tolist(), strict=True
    )
    return [WordStatistics(word, *likelihoods, *counts) for word, likelihoods, counts in rows]


def explain_score(model: Model, excerpt: Excerpt, scorer: str, verdict: Verdict) -> Explanation:
    segmented = model.tokenizer.segment(join_text_fields(excerpt))
    words = _list_distinct_words(segmented)
    signals = [] if scorer == "bayes" else list_fired_signals(model, excerpt)
    if not can_classify(model.metadata, scorer):
        parts = {
            "start": SPAM_SCORE - PARAMETERS.untrained_required_points,
            "signals": sum(signal.points for signal in signals),
        }
        return Explanation(verdict, words, [], parts if verdict.reason == "signals" else {}, signals)
    features = extract_features([excerpt], model.tokenizer)
    breakdown = None if scorer == "bayes" else compute_breakdown(model, features)
    view = FULL_VIEW if breakdown is None else int(breakdown.view_margins.argmax())
    view_words = words if view == FULL_VIEW else _list_distinct_words(segmented[: compute_prefix_length(excerpt)])
    indices = compute_word_indices(view_words)
    if breakdown is None:
        points = bayes.compute_log_likelihood_ratios(model, indices)
        total = float(bayes.compute_log_likelihood_ratios(model, features.get_full_view_word_indices()).sum())
        parts = {"start": SPAM_SCORE, "prior": bayes.compute_prior_log_odds(model), "words": total}
    else:
        second_stage = model.metadata.second_stage
        scale = second_stage.points_per_margin
        odds = compute_log_odds(model, indices)
        count_terms = odds * compute_odds_scale(np.abs(odds).sum(keepdims=True))
        points = (count_terms + model.weights[indices] * features.compute_scales()[0, view, WORD_GROUP]) * np.float32(
            scale
        )
        groups = breakdown.weight_terms[0, view].copy()
        groups[WORD_GROUP] += breakdown.count_terms[0, view]
        parts = {"start": second_stage.base_score}
        parts |= zip([group.name for group in FEATURE_GROUPS], (groups * scale).tolist(), strict=True)
        parts["signals"] = sum(signal.points for signal in signals)
        if view != FULL_VIEW:
            parts["opening"] = -scale * float(VIEW_PENALTIES[view])
        margin, novelty = breakdown.scores[0].tolist()
        discount = scale * (margin - float(breakdown.view_margins[0, view]))
        discount += second_stage.compute_novelty_points(margin, novelty)
        if round(discount, 3):
            parts["unfamiliar"] = discount
    contributions = [
        WordContribution(*statistics, value)
        for statistics, value in zip(get_word_statistics(model, view_words), points.tolist(), strict=True)
    ]
    known = [contribution for contribution in contributions if contribution.ham_count or contribution.spam_count]
    return Explanation(
        verdict,
        words,
        sorted(known, key=lambda contribution: -abs(contribution.points))[:MAX_CONTRIBUTION_COUNT],
        parts,
        signals,
    )


def list_fired_signals(model: Model, excerpt: Excerpt) -> list[FiredSignal]:
    """Return the signals of `excerpt`, by descending absolute points."""
    get_points = model.metadata.second_stage.get_signal_points if model.metadata.is_trained else get_untrained_points
    signals = [
        FiredSignal(name, float(get_points(name)), SIGNALS_BY_NAME[name].description)
        for name in excerpt.signals.split()
        if name in SIGNALS_BY_NAME
    ]
    return sorted(signals, key=lambda signal: -abs(signal.points))


def _list_distinct_words(segmented: bytes) -> list[str]:
    return list(dict.fromkeys(split_words(segmented)))
