"""Computes the content score: the margin, and the novelty that says how far the margin can be trusted.

margin = max over views of (word-count term + w·x - view penalty), less a discount for novelty
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mailfilter.classifier.features import (
    FULL_VIEW,
    WORD_GROUP,
    Features,
    copy_shared_groups,
    sum_segments,
)
from mailfilter.classifier.model import Model
from mailfilter.classifier.novelty import compute_novelty, discount_margins

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mailfilter.classifier.features import FeatureIndices, FloatArray

    # An array of CONTENT_SCORE_DTYPE. Shape: (messages,).
    type ContentScores = NDArray[np.void]

# The margin is positive for spam, with training targets of 1 and -1. The novelty is from 0 to 1.
CONTENT_SCORE_DTYPE = np.dtype([("margin", np.float32), ("novelty", np.float32)])
# Upper bound on the absolute value of the word-count term.
_MAX_WORD_COUNT_MARGIN = 0.6
# Subtracted from each view's margin, since the prefix view has less evidence than the full view.
VIEW_PENALTIES = np.array([0, 0.2], np.float32)
# Robinson's smoothing strength: pseudo-observations of each word, half of them in spam.
_WORD_PRIOR = 0.25
# Added to the sum of absolute log odds that normalizes the word-count term, so that a few words give a small term.
_STRENGTH_PRIOR = 5.0


class MarginBreakdown(NamedTuple):
    """The margins of a batch, and the terms that they are computed from."""

    # The word counts' term. Shape: (messages, views).
    count_terms: FloatArray
    # The learned weights' terms. Shape: (messages, views, groups).
    weight_terms: FloatArray
    # The sum of both, minus VIEW_PENALTIES. Shape: (messages, views).
    view_margins: FloatArray
    # Each margin is the largest view margin, less the discount.
    scores: ContentScores


def score_content(model: Model, features: Features, training_labels: NDArray[np.bool_] | None = None) -> ContentScores:
    return compute_breakdown(model, features, training_labels).scores


def create_missing_scores(count: int) -> ContentScores:
    """Return `count` scores of NaN, for messages that no trained model has scored."""
    return np.full(count, np.nan, CONTENT_SCORE_DTYPE)


def compute_breakdown(
    model: Model, features: Features, training_labels: NDArray[np.bool_] | None = None
) -> MarginBreakdown:
    count_terms = compute_word_count_margins(model, features, training_labels)
    weights = model.weights.take(features.indices)
    weight_terms = copy_shared_groups(sum_segments(weights, features.sizes)) * features.compute_scales()
    view_margins = count_terms + np.add.reduce(weight_terms, axis=2) - VIEW_PENALTIES
    margins = np.maximum.reduce(view_margins, axis=1)
    novelty = compute_novelty(model.metadata, features, weights, count_terms[:, FULL_VIEW])
    scores = np.empty(len(margins), CONTENT_SCORE_DTYPE)
    scores["margin"] = discount_margins(margins, count_terms[:, FULL_VIEW], novelty)
    scores["novelty"] = novelty.overall
    return MarginBreakdown(count_terms, weight_terms, view_margins, scores)


def compute_word_count_margins(
    model: Model, features: Features, training_labels: NDArray[np.bool_] | None = None
) -> FloatArray:
    """Return the word-count term: the sum of log odds, normalized by their absolute sum. Shape: (messages, views).

    For messages that are already in the counts, `training_labels` is True for spam. Each message is then excluded from
    its own counts (leave-one-out), or the counts would fit every example and the SVM would learn nothing.
    """
    sizes = features.sizes[:, :, WORD_GROUP]
    odds = compute_log_odds(
        model,
        features.get_word_indices(),
        None if training_labels is None else training_labels.repeat(sizes.sum(axis=1)),
    )
    return sum_segments(odds, sizes) * compute_odds_scale(sum_segments(np.abs(odds), sizes))


def compute_odds_scale(strengths: FloatArray) -> FloatArray:
    return np.float32(_MAX_WORD_COUNT_MARGIN) / (strengths + np.float32(_STRENGTH_PRIOR))


def compute_log_odds(
    model: Model, words: FeatureIndices, training_labels: NDArray[np.bool_] | None = None
) -> FloatArray:
    """Return the class-balanced log odds of each word, with Robinson's smoothing toward 0. Shape: (words,)."""
    ham, spam = model.word_counts.take(words, axis=0).T.astype(np.float32, order="C")
    if training_labels is not None:
        # The prefix view may end in a partial word, which was never counted.
        ham, spam = np.maximum(ham - ~training_labels, 0), np.maximum(spam - training_labels, 0)
    total = ham + spam
    ham *= max(model.metadata.spam_count, 1) / max(model.metadata.ham_count, 1)
    balanced_spam = total * spam / (ham + spam + 1e-9)
    odds: FloatArray = np.log((balanced_spam + _WORD_PRIOR / 2) / (np.abs(total - balanced_spam) + _WORD_PRIOR / 2))
    return odds
