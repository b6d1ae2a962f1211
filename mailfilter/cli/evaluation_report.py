"""The HTML report of `evaluate`: computes the chart coordinates and renders `evaluation.html`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mailfilter.app.evaluate import ScoreDistribution
from mailfilter.web.rendering import render_template

# Title, column headings, rows, and alignment (`<` or `>` per column).
type Table = tuple[str, Sequence[str], Sequence[Sequence[str]], str]
# Chart coordinates are normalized to [0, 1] on each axis.
type Point = tuple[float, float]

# Legend text and CSS classes, in the field order of `ScoreDistribution`.
_CLASS_LABELS = ("ham", "spam")
_BIN_COUNT = 48
_MIN_ERROR_RATE = 1e-4


class Axis(NamedTuple):
    name: str
    ticks: list[tuple[float, str]]


class Chart(NamedTuple):
    """`bars` has one height per bin, `threshold_position` is a vertical line, and each curve is (points, marker)."""

    title: str
    legend: Sequence[str]
    x: Axis
    y: Axis
    bars: Mapping[str, list[float]] = {}
    threshold_position: float | None = None
    curves: Mapping[str, tuple[list[Point], Point]] = {}


def render_evaluation_report(
    summary: str, tables: Sequence[Table], scores: Mapping[str, ScoreDistribution], threshold: float
) -> str:
    charts = [
        *(_build_histogram(name, distribution, threshold) for name, distribution in scores.items()),
        _build_tradeoff_chart(scores, threshold),
    ]
    return render_template("evaluation.html", "en", summary=summary, tables=tables, charts=charts)


def _build_histogram(scorer: str, scores: ScoreDistribution, threshold: float) -> Chart:
    """Build the histogram of `scores`, with counts on a log scale because the errors are in the tails."""
    low, high = np.quantile(np.concatenate(scores), (0.01, 0.99)).tolist()
    low, high = min(low, threshold - 5), max(high, threshold + 5)
    counts = [
        np.histogram(np.clip(class_scores, low, high), _BIN_COUNT, (low, high))[0].tolist() for class_scores in scores
    ]

    def scale_count(count: int) -> float:
        return math.log(2 * count) / math.log(3 * max(map(max, counts))) if count else 0.0

    def scale_score(score: float) -> float:
        return float((score - low) / (high - low))

    bars = {label: list(map(scale_count, bins)) for label, bins in zip(_CLASS_LABELS, counts, strict=True)}
    step = _choose_tick_step((high - low) / 8)
    x = Axis(
        "score", [(scale_score(tick), str(tick)) for tick in range(math.ceil(low / step) * step, int(high) + 1, step)]
    )
    y = Axis(
        "messages", [(scale_count(10**power), str(10**power)) for power in range(8) if scale_count(10**power) <= 1]
    )
    return Chart(f"Scores: {scorer} scorer", _CLASS_LABELS, x, y, bars, scale_score(threshold))


def _build_tradeoff_chart(scores: Mapping[str, ScoreDistribution], threshold: float) -> Chart:
    def scale_rate(rate: float) -> float:
        return 1 - math.log(max(rate, _MIN_ERROR_RATE)) / math.log(_MIN_ERROR_RATE)

    def compute_point(distribution: ScoreDistribution, candidate: float) -> Point:
        rates = distribution.compute_error_rates(candidate)
        return scale_rate(rates.false_positive_rate), scale_rate(rates.false_negative_rate)

    curves = {}
    for name, distribution in scores.items():
        quantiles = np.geomspace(_MIN_ERROR_RATE / 10, 1, 120)
        candidates = np.unique(
            [
                *np.quantile(distribution.ham, 1 - quantiles),
                *np.quantile(distribution.spam, quantiles),
                threshold,
                math.inf,
            ]
        )
        curves[name] = (
            [compute_point(distribution, candidate) for candidate in candidates.tolist()],
            compute_point(distribution, threshold),
        )
    ticks = [(scale_rate(10.0**-power), f"{'≤' * (power == 4)}{10.0 ** (2 - power):g}%") for power in range(5)]
    title = f"Error trade-off; the dots are at a score of {threshold:g}"
    return Chart(
        title, list(scores), Axis("false-positive rate", ticks), Axis("false-negative rate", ticks), curves=curves
    )


def _choose_tick_step(min_step: float) -> int:
    return next(step for power in range(9) for digit in (1, 2, 5) if (step := digit * int(10**power)) >= min_step)
