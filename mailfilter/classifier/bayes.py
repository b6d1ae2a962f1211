"""Multinomial naive Bayes with Laplace smoothing, on the distinct words of the subject and body.

P(word | class) = (count + 1) / (total count of the class + vocabulary size). Unknown words are ignored.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from mailfilter.classifier.features import FULL_VIEW, WORD_GROUP, Features, sum_segments
from mailfilter.classifier.model import Model

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mailfilter.classifier.features import FeatureIndices, FloatArray


def compute_likelihoods(model: Model, words: FeatureIndices) -> NDArray[np.float64]:
    """Return P(word | ham) and P(word | spam) for each index in `words`. Shape: (words, 2)."""
    metadata = model.metadata
    totals = np.array([metadata.ham_word_count, metadata.spam_word_count]) + max(metadata.vocabulary_size, 1)
    likelihoods: NDArray[np.float64] = (model.word_counts.take(words, axis=0) + 1.0) / totals
    return likelihoods


def compute_log_likelihood_ratios(model: Model, words: FeatureIndices) -> FloatArray:
    ham, spam = compute_likelihoods(model, words).T
    ratios: FloatArray = (np.log(spam / ham) * model.word_counts.take(words, axis=0).any(axis=1)).astype(np.float32)
    return ratios


def compute_prior_log_odds(model: Model) -> float:
    return math.log(model.metadata.spam_count / model.metadata.ham_count)


def compute_posterior_log_odds(model: Model, features: Features) -> FloatArray:
    """Return ln P(spam | words) - ln P(ham | words). Shape: (messages,). Requires an example of each class."""
    ratios = compute_log_likelihood_ratios(model, features.get_full_view_word_indices())
    return sum_segments(ratios, features.sizes[:, FULL_VIEW, WORD_GROUP]) + np.float32(compute_prior_log_odds(model))
