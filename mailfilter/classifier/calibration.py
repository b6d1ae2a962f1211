"""Fits the second stage to the held-out scores and signals of a site's examples, and estimates its error rates.

Newton's method maximizes the Gaussian log prior of parameters.py plus a log likelihood in which any label may be wrong:

    sum_i log(p_i * P(label_i | spam) + (1 - p_i) * P(label_i | ham)), where p_i is the modeled probability of spam

Familiar and novel mail each have their own bias. An offset removes each one's class ratio from the fit, so the score
depends neither on how much of each class was learned, nor on the fact that most novel examples are spam. Where there
is hardly any novel ham, the bias of novel mail thus stays at its prior.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mailfilter.classifier.metadata import ModelMetadata
from mailfilter.classifier.parameters import PARAMETERS
from mailfilter.classifier.second_stage import SPAM_SCORE, SecondStage
from mailfilter.classifier.signals.table import SIGNALS_BY_NAME, SITE_DEPENDENT_SIGNALS, Signal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    type Vector = NDArray[np.float64]

# The second stage is fitted to at most this many of the newest examples of each class.
SAMPLE_SIZE = 2000
_MAX_ITERATION_COUNT, _TOLERANCE = 40, 0.005
# The pseudo-count of `prior_mislabel_rate`.
_MISLABEL_PRIOR_COUNT = 100
# Error rates are estimated from at least the first count. The model improves as it learns, so the false-negative rate
# uses the newer half of the spam, unless that is less than the second count.
_MIN_ESTIMATE_COUNT, _MIN_RECENT_SPAM_COUNT = 20, 50


class HeldOutExample(NamedTuple):
    """`margin` and `novelty` are from a model not trained on the example. `signals` is None if none were recorded.

    A label `is_weak` if it only reflects where a filter put the message, and `is_explicit` if someone stated it.
    """

    margin: float
    novelty: float
    signals: str | None
    is_spam: bool
    is_weak: bool = False
    is_explicit: bool = True


def calibrate_metadata(metadata: ModelMetadata, examples: Sequence[HeldOutExample]) -> ModelMetadata:
    """Return `metadata` with the second stage and the error rates of `examples`, which are ordered oldest first."""
    second_stage = fit_second_stage(examples)
    ham_errors, spam_errors, explicit_flags = [], [], []
    for example in examples:
        # New mail is scored with signals, so an example without any record of them predicts nothing about it.
        if example.signals is not None:
            is_flagged = second_stage.compute_score(example.margin, example.novelty, example.signals) >= SPAM_SCORE
            if example.is_spam:
                spam_errors.append(not is_flagged)
                explicit_flags.append(example.is_explicit)
            else:
                ham_errors.append(is_flagged and not example.is_weak)
    recent_count = max(len(spam_errors) // 2, _MIN_RECENT_SPAM_COUNT)
    false_negative_rate = _estimate_rate(spam_errors[-recent_count:])
    # Most false negatives never reach Junk, so labels that are inferred from folders give only a lower bound.
    is_unbiased = false_negative_rate is not None and np.mean(explicit_flags[-recent_count:]) > 0.9
    return metadata._replace(
        second_stage=second_stage,
        false_positive_rate=_estimate_rate(ham_errors),
        false_negative_rate=false_negative_rate if is_unbiased else None,
        min_false_negative_rate=false_negative_rate,
    )


def fit_second_stage(examples: Sequence[HeldOutExample]) -> SecondStage:
    prior = SecondStage()
    is_spam = np.array([example.is_spam for example in examples], np.bool_)
    if is_spam.all() or not is_spam.any():
        return prior
    signals, inputs = _build_inputs(examples)
    scale = PARAMETERS.points_per_log_odds
    prior_mean = [prior.bias, prior.bias + prior.novelty_weight, prior.slope]
    precision = [PARAMETERS.content_precision] * len(prior_mean)
    for signal in signals:
        prior_mean.append(signal.points / scale)
        precision.append(
            PARAMETERS.site_signal_precision if signal.name in SITE_DEPENDENT_SIGNALS else PARAMETERS.signal_precision
        )
    strata = inputs[:, :2]
    class_ratios = (strata[is_spam].sum(axis=0) + 1) / (strata[~is_spam].sum(axis=0) + 1)
    regression = _Regression(inputs, strata @ np.log(class_ratios), np.array(prior_mean), np.array(precision))
    is_weak = np.array([example.is_weak for example in examples], np.bool_)
    _fit_noisy_labels(regression, is_spam, is_weak)
    bias, novel_bias, slope, *weights = regression.weights.tolist()
    # Training may cancel evidence of deception, but must not make it a credit that a phisher could claim.
    adjustments = {
        signal.name: round(max(weight * scale, 0 if signal.is_phishing else -math.inf) - signal.points, 2)
        for signal, weight in zip(signals, weights, strict=True)
    }
    penalty = PARAMETERS.weak_label_penalty * float(is_weak.mean())
    return SecondStage(bias - penalty, max(slope, 0), min(novel_bias - bias, 0), adjustments)


def _build_inputs(examples: Sequence[HeldOutExample]) -> tuple[list[Signal], Vector]:
    """Return the signals that occur, and a matrix with the columns 1 - novelty, novelty, margin, and one per signal."""
    row_by_signals: dict[str, int] = {}
    rows = [row_by_signals.setdefault(example.signals or "", len(row_by_signals)) for example in examples]
    signal_sets = [set(signals.split()) for signals in row_by_signals]
    names = sorted(SIGNALS_BY_NAME.keys() & set().union(*signal_sets))
    signal_columns = np.array([[name in fired for name in names] for fired in signal_sets], np.float64)[rows]
    content_columns = [(1 - example.novelty, example.novelty, example.margin) for example in examples]
    return [SIGNALS_BY_NAME[name] for name in names], np.hstack([content_columns, signal_columns])


class _Regression:
    """Logistic regression with a Gaussian prior. `inputs` has shape (examples, weights), and `offsets` (examples,)."""

    def __init__(self, inputs: Vector, offsets: Vector, prior_mean: Vector, precision: Vector) -> None:
        self._inputs, self._offsets, self._prior_mean, self._precision = inputs, offsets, prior_mean, precision
        self.weights = prior_mean.copy()

    def predict(self, weights: Vector) -> Vector:
        return _compute_sigmoid(self._inputs @ weights + self._offsets)

    def take_newton_step(self, if_spam: Vector, if_ham: Vector) -> tuple[Vector, float]:
        """Update `weights` with a backtracking line search.

        `if_spam` and `if_ham` are the likelihoods of each label. Return each example's posterior probability of spam
        before the step, and the largest change of a weight.
        """

        def compute_objective(weights: Vector) -> float:
            likelihoods = if_ham + self.predict(weights) * (if_spam - if_ham)
            return float(self._precision @ (weights - self._prior_mean) ** 2 / 2 - np.log(likelihoods).sum())

        predicted = self.predict(self.weights)
        posterior: Vector = predicted * if_spam / (if_ham + predicted * (if_spam - if_ham))
        gradient = (posterior - predicted) @ self._inputs - self._precision * (self.weights - self._prior_mean)
        curvature = predicted * (1 - predicted) - posterior * (1 - posterior)
        # Examples far from the boundary add nothing to the Hessian. Those with negative curvature are left out too.
        is_active = curvature > 1e-4
        active_inputs = self._inputs[is_active]
        hessian = (active_inputs.T * curvature[is_active]) @ active_inputs + np.diag(self._precision)
        step, objective = np.linalg.solve(hessian, gradient), compute_objective(self.weights)
        while np.abs(step).max() >= _TOLERANCE and compute_objective(self.weights + step) > objective:
            step /= 2
        self.weights += step
        return posterior, float(np.abs(step).max())


def _fit_noisy_labels(regression: _Regression, is_spam: NDArray[np.bool_], is_weak: NDArray[np.bool_]) -> None:
    """Fit `regression` and the mislabel rate in turn."""
    mislabel_rate = PARAMETERS.prior_mislabel_rate
    # The likelihood of each label if the message is spam, and if it is ham.
    if_spam, if_ham = np.ones(len(is_spam)), np.ones(len(is_spam))
    for _ in range(_MAX_ITERATION_COUNT):
        if_spam[~is_spam] = np.where(is_weak[~is_spam], PARAMETERS.weak_label_error, mislabel_rate)
        if_ham[is_spam] = np.where(
            is_weak[is_spam], PARAMETERS.weak_label_error, mislabel_rate + PARAMETERS.spam_outlier_rate
        )
        posterior, largest_change = regression.take_newton_step(if_spam, if_ham)
        if largest_change < _TOLERANCE:
            return
        mislabel_rate = (
            posterior[~is_weak & ~is_spam].sum() + _MISLABEL_PRIOR_COUNT * PARAMETERS.prior_mislabel_rate
        ) / (posterior[~is_weak].sum() + _MISLABEL_PRIOR_COUNT)


def _compute_sigmoid(log_odds: Vector) -> Vector:
    probabilities: Vector = (1 + np.tanh(log_odds / 2)) / 2
    return probabilities


def _estimate_rate(errors: Sequence[bool]) -> float | None:
    """Half an error is added, since a sample without errors does not imply a rate of 0."""
    return (sum(errors) + 0.5) / (len(errors) + 1) if len(errors) >= _MIN_ESTIMATE_COUNT else None
