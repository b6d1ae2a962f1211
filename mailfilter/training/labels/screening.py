"""Selects the weak labels to fit. A label inferred only from a folder may reinforce a confident verdict, and no more.

False negatives get opened and left in the inbox. Learning them as ham would cause more false negatives, in a feedback
loop. A weak label is therefore tested against its held-out margin, from a model that was not trained on it.

All arrays have shape (n_examples,). In the returned masks, True means that the example is fitted.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mailfilter.classifier.margins import score_content
from mailfilter.classifier.model import Model
from mailfilter.classifier.scoring import compute_scores
from mailfilter.classifier.second_stage import SecondStage
from mailfilter.classifier.svm import LabeledBatch, SvmSolver, select_examples
from mailfilter.store.ledger.schema import LabelStrength

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mailfilter.classifier.features import FloatArray
    from mailfilter.classifier.margins import ContentScores

    type BoolArray = NDArray[np.bool_]
    type StrengthArray = NDArray[np.intp]

# The SVM targets margins of -1 for ham and 1 for spam. The limits on margins here include the signals' built-in points.
_POINTS_PER_MARGIN = 12.0
_CONFIDENT_HAM_MARGIN, _CONFIDENT_SPAM_SCORE = -0.1, 8.0
# Ham above the first margin is contradicted, and so is spam below the second.
_MAX_HAM_MARGIN, _MIN_SPAM_MARGIN = 0.3, -0.5
# With fewer examples of a class, the model is too inaccurate to contradict a label.
_MIN_SCREENING_CLASS_COUNT = 20
_PASS_COUNT = 2


def compute_lenient_mask(batches: Sequence[LabeledBatch], strength: StrengthArray, margins: FloatArray) -> BoolArray:
    """Reject only the contradicted weak labels, for use with little training data. A NaN margin (no model) passes."""
    spam, totals = np.concatenate([batch.is_spam for batch in batches]), _add_signal_margins(batches, margins)
    return (strength >= LabelStrength.IMPLICIT) | ~np.where(spam, totals < _MIN_SPAM_MARGIN, totals > _MAX_HAM_MARGIN)


def compute_strict_mask(
    model: Model, batches: Sequence[LabeledBatch], strength: StrengthArray, content_scores: ContentScores
) -> BoolArray:
    """Accept a weak label only if `model` is confident of it.

    WEAK_READ spam, which a user read in Junk and no filter is known to have put there, needs only the lenient test.
    """
    scores = np.array(compute_scores(model, [batch.features for batch in batches], content_scores))
    margins = content_scores["margin"]
    is_confident = np.where(
        np.concatenate([batch.is_spam for batch in batches]),
        (scores >= _CONFIDENT_SPAM_SCORE) | (strength == LabelStrength.WEAK_READ),
        _add_signal_margins(batches, margins) <= _CONFIDENT_HAM_MARGIN,
    )
    return (strength >= LabelStrength.IMPLICIT) | (is_confident & compute_lenient_mask(batches, strength, margins))


def compute_leave_one_out_mask(model: Model, batches: Sequence[LabeledBatch], strength: StrengthArray) -> BoolArray:
    """Screen the first round's weak labels by leave-one-out margins. `model` must be empty, and is left empty.

    Similar wrong labels mask each other, so suspects are selected in several passes. The leave-one-out estimate is
    pessimistic for outliers, so each suspect is then scored by a model that was fitted without any suspect.
    """
    spam = np.concatenate([batch.is_spam for batch in batches])
    mask = np.ones(len(spam), np.bool_)
    if (strength >= LabelStrength.IMPLICIT).all() or np.bincount(spam, minlength=2).min() < _MIN_SCREENING_CLASS_COUNT:
        return mask
    for pass_index in range(_PASS_COUNT + 1):
        model.clear()
        remaining_batches = select_examples(batches, mask)
        for batch in remaining_batches:
            model.update_word_counts(*batch)
        passed = compute_lenient_mask(
            remaining_batches, strength[mask], SvmSolver(model, remaining_batches).fit_leave_one_out()
        )
        if pass_index == _PASS_COUNT or passed.all():
            break
        mask[mask] = passed
    if suspects := select_examples(batches, ~mask):
        margins = np.concatenate([score_content(model, batch.features)["margin"] for batch in suspects])
        mask[~mask] = compute_lenient_mask(suspects, strength[~mask], margins)
    model.clear()
    return mask


def _add_signal_margins(batches: Sequence[LabeledBatch], margins: FloatArray) -> FloatArray:
    """The built-in points are used, since the learned ones depend on the very labels that are being screened."""
    get_points = SecondStage().get_signal_points
    points = [sum(map(get_points, signals.split())) for batch in batches for signals in batch.features.signals]
    return margins + np.array(points, np.float32) / np.float32(_POINTS_PER_MARGIN)
