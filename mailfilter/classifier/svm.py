"""Trains a linear SVM with hinge loss by dual coordinate descent (Hsieh et al., 2008), the method of LIBLINEAR.

    minimize  |w|²/2 + C * sum_i max(0, target_i - y_i * (baseline_i + w·x_i))

`baseline_i` is a fixed offset from the word counts, so w learns their residual, and y_i is 1 for spam and -1 for ham.
The solution is w = sum_i alpha_i * y_i * x_i, with 0 <= alpha_i <= C. Each x_i has norm about 1, so a coordinate step
adds the margin deficit to alpha_i and clips it. The shuffle is seeded, so the same examples give the same model.
"""

import random
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mailfilter.classifier.features import FULL_VIEW, Features
from mailfilter.classifier.margins import compute_word_count_margins, create_missing_scores, score_content
from mailfilter.classifier.model import Model

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mailfilter.classifier.features import FeatureIndices, FloatArray, IntArray
    from mailfilter.classifier.margins import ContentScores

# SVM parameter C: upper bound on each dual variable `alpha`, and so on one example's effect on any margin.
SVM_C = 1.5
FOLD_COUNT = 5

_EPOCH_COUNT = 3
_MIN_ALPHA_UPDATE = 0.03
# Shrinking: an example with alpha 0 that exceeds its target margin by this much leaves the active set.
_SHRINKING_MARGIN = 0.3
# The minimum update and C for `fit_locally`, where even a small shift of all margins would change some verdicts.
_LOCAL_ALPHA_LIMITS = 0.003, 1.2
# Above this example count, only a quarter of the examples whose baseline alone reaches this margin are fitted.
_SUBSAMPLING_MIN_COUNT, _SUBSAMPLING_MARGIN = 2000, 0.4
# Upper bound on the number of cross-validation folds times the example count.
_MAX_FOLD_EXAMPLE_COUNT = 20_000


class LabeledBatch(NamedTuple):
    features: Features
    is_spam: NDArray[np.bool_]


def select_examples(batches: Sequence[LabeledBatch], mask: NDArray[np.bool_]) -> list[LabeledBatch]:
    """Return the examples selected by `mask`, which spans all `batches`. Empty batches are dropped."""
    batch_masks = np.split(mask, np.cumsum([len(batch.is_spam) for batch in batches]))
    pairs = zip(batches, batch_masks, strict=False)
    return [
        LabeledBatch(batch.features.select_messages(batch_mask), batch.is_spam[batch_mask])
        for batch, batch_mask in pairs
        if batch_mask.any()
    ]


class SvmSolver:
    """Updates `model.weights` in place, from the full view of `batches`, which must be in the word counts already."""

    def __init__(self, model: Model, batches: Sequence[LabeledBatch]) -> None:
        self._model, self._batches, self._weights = model, batches, model.weights
        self._feature_indices: list[FeatureIndices] = []
        for features, _ in batches:
            bounds = [0, *features.sizes.sum(axis=2).cumsum().tolist()]
            self._feature_indices += [
                features.indices[start:end] for start, end in zip(bounds[:-1:2], bounds[1::2], strict=True)
            ]
        shape = Features(np.empty(0, np.uint32), np.concatenate([features.sizes for features, _ in batches]))
        self._group_sizes = np.ascontiguousarray(shape.sizes[:, FULL_VIEW])
        self._group_offsets: IntArray = self._group_sizes.cumsum(axis=1) - self._group_sizes
        self._scales = shape.compute_scales()[:, FULL_VIEW] * (self._group_sizes > 0)
        self._baselines: list[float] = np.concatenate(
            [compute_word_count_margins(model, *batch)[:, FULL_VIEW] for batch in batches]
        ).tolist()
        self._signs: list[int] = np.where(np.concatenate([spam for _, spam in batches]), 1, -1).tolist()
        self._alphas = [0.0] * len(self._feature_indices)
        self._target_margins = [1.0] * len(self._feature_indices)
        self._min_alpha_update, self._max_alpha = _MIN_ALPHA_UPDATE, SVM_C
        self._random = random.Random(len(self._feature_indices))

    def fit_incrementally(self) -> None:
        """Fit all examples, starting from the current weights (warm start)."""
        self._run_coordinate_descent(range(len(self._feature_indices)))

    def fit_locally(self, new_count: int) -> None:
        """Fit the first `new_count` examples, and restore the previous margins of the others.

        An update moves every message that shares features with the example. Restoring the others confines it to the
        example's own features, so that one wrong label does not cause false negatives elsewhere.
        """
        others = range(new_count, len(self._feature_indices))
        self._target_margins[new_count:] = [
            self._compute_functional_margin(index, self._weights.take(self._feature_indices[index])) for index in others
        ]
        self._min_alpha_update, self._max_alpha = _LOCAL_ALPHA_LIMITS
        self._run_coordinate_descent(range(new_count))
        self._run_coordinate_descent(others)

    def fit_from_scratch(self) -> ContentScores:
        """Fit from zero weights. Return the held-out scores, or NaN for examples without one. Shape: (examples,).

        A small training set is cross-validated on all folds, and a large one on fewer. The last fold's solution is
        the warm start for the final fit.
        """
        order = self._random.sample(range(len(self._feature_indices)), len(self._feature_indices))
        held_out_scores = create_missing_scores(len(order))
        held_out: list[int] = []
        active: list[int] = []
        for fold in range(min(max(_MAX_FOLD_EXAMPLE_COUNT // len(order), 1), FOLD_COUNT)):
            self._weights.fill(0)
            self._alphas = [0.0] * len(order)
            held_out = order[fold::FOLD_COUNT]
            active = self._run_coordinate_descent(
                index for position, index in enumerate(order) if position % FOLD_COUNT != fold
            )
            held_out_scores[sorted(held_out)] = self._score_examples(held_out)
        self._run_coordinate_descent(active + held_out)
        return held_out_scores

    def fit_leave_one_out(self) -> FloatArray:
        """Fit all examples, and return their approximate leave-one-out margins. Shape: (examples,).

        An example's own term contributes about y * alpha to its margin, so the estimate subtracts that.
        """
        self.fit_incrementally()
        self_contributions = np.multiply(self._signs, self._alphas, dtype=np.float32)
        fitted: FloatArray = np.concatenate([score_content(self._model, *batch)["margin"] for batch in self._batches])
        return fitted - self_contributions

    def _score_examples(self, indexes: list[int]) -> ContentScores:
        """Return the scores of the examples at `indexes`, in ascending order of index."""
        mask = np.zeros(len(self._feature_indices), np.bool_)
        mask[indexes] = True
        return np.concatenate([score_content(self._model, *batch) for batch in select_examples(self._batches, mask)])

    def _compute_functional_margin(self, index: int, weights: FloatArray) -> float:
        """Return the functional margin `y * (baseline + w·x)` of example `index`, whose features have `weights`."""
        dot_product = float(np.add.reduceat(weights, self._group_offsets[index]).dot(self._scales[index]))
        return self._signs[index] * (self._baselines[index] + dot_product)

    def _run_coordinate_descent(self, indexes: Iterable[int]) -> list[int]:
        """Optimize the alphas of the examples at `indexes`, and return the final active set."""
        order, alphas = list(indexes), self._alphas
        if len(order) > _SUBSAMPLING_MIN_COUNT:
            order = [
                index
                for index in order
                if index % 4 == 0 or self._signs[index] * self._baselines[index] < _SUBSAMPLING_MARGIN
            ]
        for _ in range(_EPOCH_COUNT):
            self._random.shuffle(order)
            active = []
            for index in order:
                feature_indices, sign = self._feature_indices[index], self._signs[index]
                weights = self._weights.take(feature_indices)
                deficit = self._target_margins[index] - self._compute_functional_margin(index, weights)
                alpha_update = min(max(deficit, -alphas[index]), self._max_alpha - alphas[index])
                if abs(alpha_update) > self._min_alpha_update:
                    alphas[index] += alpha_update
                    weights += (self._scales[index] * (sign * alpha_update)).repeat(self._group_sizes[index])
                    self._weights.put(feature_indices, weights)
                if deficit > -_SHRINKING_MARGIN or alphas[index]:
                    active.append(index)
            order = active
        return order
