"""Measures how unlike the training set a message is, and discounts its margin by that. Never raises.

A site's ham is homogeneous and its spam diverse, so the SVM takes any novel message for spam, such as the first parcel
notice. All arrays have shape (messages,).
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mailfilter.classifier.features import (
    FULL_VIEW,
    HEADER_GROUP,
    MARKUP_GROUP,
    TEXT_GROUP,
    WORD_GROUP,
    Features,
    sum_segments,
)
from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.classifier.parameters import PARAMETERS

if TYPE_CHECKING:
    from mailfilter.classifier.features import FloatArray

# Pseudo-count of known features in each group, so that the two or three markup words of plain text do not dominate.
_KNOWN_FEATURE_PRIOR = 5
# Text and header novelty are scaled down below this many examples, where much of any message is unseen.
_MATURE_EXAMPLE_COUNT = 1000
# A short text is not novel if its words alone reach this margin.
_CLEAR_SPAM_COUNT_TERM = 0.35


class Novelty(NamedTuple):
    """Each value is from 0 to 1. `overall` is the largest of the other two, markup novelty and brevity."""

    overall: FloatArray
    text: FloatArray
    header: FloatArray


def compute_novelty(
    metadata: ModelMetadata, features: Features, weights: FloatArray, count_terms: FloatArray
) -> Novelty:
    """`weights` has the model's weight for each of `features.indices`."""
    sizes = features.sizes[:, FULL_VIEW]
    is_unseen = (weights == 0).astype(np.float32)
    unseen_fractions = sum_segments(is_unseen, features.sizes)[:, FULL_VIEW] / (sizes + _KNOWN_FEATURE_PRIOR)
    maturity = min((metadata.ham_count + metadata.spam_count) / _MATURE_EXAMPLE_COUNT, 1)
    text = maturity * _scale_trigram_ratios(unseen_fractions[:, TEXT_GROUP] / PARAMETERS.novel_text_fraction)
    header = maturity * _scale_trigram_ratios(unseen_fractions[:, HEADER_GROUP] / PARAMETERS.novel_structure_fraction)
    markup = np.minimum(unseen_fractions[:, MARKUP_GROUP] / PARAMETERS.novel_structure_fraction, 1)
    shortness = 1 - sizes[:, WORD_GROUP] / PARAMETERS.short_text_word_count
    brevity = shortness * (count_terms < _CLEAR_SPAM_COUNT_TERM)
    return Novelty(np.maximum.reduce([text, header, markup, brevity]), text, header)


def discount_margins(margins: FloatArray, count_terms: FloatArray, novelty: Novelty) -> FloatArray:
    supported = np.maximum(count_terms, 0)
    discounted: FloatArray = margins - PARAMETERS.novelty_discount * novelty.overall * np.maximum(
        margins - supported, 0
    )
    # Mail in another script or with another kind of header is outside of all that the second stage was fitted to.
    discounted -= PARAMETERS.novelty_offset * np.maximum(novelty.text, novelty.header)
    # The header's weights are the largest, so with a novel header the content alone must not make a message spam.
    discounted -= novelty.header * np.maximum(discounted - PARAMETERS.novel_header_margin_cap, 0)
    return discounted


def _scale_trigram_ratios(ratios: FloatArray) -> FloatArray:
    """Map `ratios` from 0.5 to 1 onto 0 to 1, since every message has some unseen trigrams."""
    scaled: FloatArray = np.minimum(2 * ratios - 1, 1)
    return np.maximum(scaled, 0, out=scaled)
