"""Finds the users whose recent labels the rest of the ledger mostly contradicts, by their held-out margins.

Also bounds each user's share of the calibration sample. Raises TemporaryError or DamagedError.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.feedback.records import SECONDS_PER_DAY
from mailfilter.store.ledger.labelers import RecentLabel, list_recent_labels, list_unconfirmed_labelers
from mailfilter.store.ledger.queries import Ledger

# A user is judged by their newest implicit and explicit labels of one class, up to this count and age.
WINDOW_SIZE, WINDOW_DAYS = 200, 14
# An outlier has at least this many suspect labels, which are over half of the window.
MIN_SUSPECT_COUNT = 20
# From this many on, `status` is unhealthy, and even a home's sole labeler is not trusted.
FAULT_SUSPECT_COUNT = 50
# Ham above the first margin is suspect, and spam below the second. Users report missed spam, so its margins are low.
_SUSPECT_HAM_MARGIN, _SUSPECT_SPAM_MARGIN = 0.2, -0.5
# The unconfirmed ham and spam of one user that the calibration may use. It gives ham far more weight.
_MAX_CALIBRATION_COUNTS = 3, 25


class LabelerRecord(NamedTuple):
    """The window of one user's labels of class `spam`. `stored_suspects` are the suspect ones in the ledger."""

    labeler: str
    spam: bool
    label_count: int
    suspect_count: int
    stored_suspects: list[RecentLabel]

    def is_outlier(self, *, is_sole_labeler: bool = False) -> bool:
        min_count = FAULT_SUSPECT_COUNT if is_sole_labeler else MIN_SUSPECT_COUNT
        return self.suspect_count >= min_count and 2 * self.suspect_count > self.label_count


def is_suspect(margin: float, spam: bool) -> bool:
    return margin < _SUSPECT_SPAM_MARGIN if spam else margin > _SUSPECT_HAM_MARGIN


def load_labeler_record(ledger: Ledger, labeler: str, spam: bool, new_margins: Sequence[float] = ()) -> LabelerRecord:
    """`new_margins` belong to labels that are not stored yet. The window is extended to include all of them."""
    since = ledger.database.get_current_time() - WINDOW_DAYS * SECONDS_PER_DAY
    labels = list_recent_labels(ledger, labeler, spam, since, max(WINDOW_SIZE - len(new_margins), 0))
    suspects = [label for label in labels if not label.confirmed and is_suspect(label.margin, spam)]
    suspect_count = len(suspects) + sum(is_suspect(margin, spam) for margin in new_margins)
    return LabelerRecord(labeler, spam, len(labels) + len(new_margins), suspect_count, suspects)


def find_outliers(ledger: Ledger, spam: bool) -> list[LabelerRecord]:
    """Return the outliers in one class, among the users who have enough unconfirmed rows to be one."""
    row_counts = Counter(labeler for _, labeler in list_unconfirmed_labelers(ledger, spam))
    records = (
        load_labeler_record(ledger, labeler, spam)
        for labeler, count in row_counts.items()
        if count >= MIN_SUSPECT_COUNT
    )
    return [record for record in records if record.is_outlier()]


def find_uncalibrated_numbers(ledger: Ledger, spam: bool) -> set[int]:
    """Return the numbers of the unconfirmed rows that calibration must omit: all but each user's newest few.

    Omitting all would hide the model's errors from the calibration. An outlier's rows are all omitted.
    """
    row_counts = Counter({record.labeler: _MAX_CALIBRATION_COUNTS[spam] for record in find_outliers(ledger, spam)})
    numbers = set()
    for number, labeler in list_unconfirmed_labelers(ledger, spam):
        row_counts[labeler] += 1
        if row_counts[labeler] > _MAX_CALIBRATION_COUNTS[spam]:
            numbers.add(number)
    return numbers
