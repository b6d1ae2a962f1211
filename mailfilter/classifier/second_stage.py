"""The second stage: a logistic model from the content score and the signals to the probability of spam.

    log odds = bias + slope * margin + novelty_weight * novelty + sum of the weights of the signals that fired
    score = 5 + points_per_log_odds * (log odds - spam_log_odds)

Its defaults are the prior, from which calibration.py fits a site's own values. Never raises.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mailfilter.classifier.parameters import PARAMETERS
from mailfilter.classifier.signals.table import SIGNALS_BY_NAME

SPAM_SCORE = 5.0
# Novelty lowers no margin below this, or a phisher who copies the text of ham would gain by adding novel markup.
_CLEAR_HAM_MARGIN = -0.5


class SecondStage(NamedTuple):
    """`signal_adjustments` holds the points that training adds to each signal's built-in points."""

    bias: float = PARAMETERS.spam_log_odds - PARAMETERS.prior_slope * PARAMETERS.familiar_spam_margin
    slope: float = PARAMETERS.prior_slope
    novelty_weight: float = PARAMETERS.prior_slope * (PARAMETERS.familiar_spam_margin - PARAMETERS.novel_spam_margin)
    signal_adjustments: Mapping[str, float] = {}

    @property
    def base_score(self) -> float:
        """The score of familiar mail with a margin of 0 and no signals."""
        return SPAM_SCORE + PARAMETERS.points_per_log_odds * (self.bias - PARAMETERS.spam_log_odds)

    @property
    def points_per_margin(self) -> float:
        return PARAMETERS.points_per_log_odds * self.slope

    def compute_novelty_points(self, margin: float, novelty: float) -> float:
        """Return at most 0. Novelty weakens the content's evidence of spam, and adds none of ham."""
        available_points = self.points_per_margin * max(margin - _CLEAR_HAM_MARGIN, 0)
        return max(PARAMETERS.points_per_log_odds * self.novelty_weight * novelty, -available_points)

    def get_signal_points(self, name: str) -> float:
        """Return 0 for a `name` that this release does not know."""
        signal = SIGNALS_BY_NAME.get(name)
        return signal.points + self.signal_adjustments.get(name, 0) if signal else 0.0

    def compute_score(self, margin: float, novelty: float, signals: str) -> float:
        """`signals` are space-separated names."""
        content_points = self.points_per_margin * margin + self.compute_novelty_points(margin, novelty)
        return self.base_score + content_points + sum(map(self.get_signal_points, signals.split()))
