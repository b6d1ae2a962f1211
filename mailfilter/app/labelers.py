"""Describes the unconfirmed labels and the outlier labelers, for `status`. Raises TemporaryError or DamagedError."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.store.ledger.labelers import list_unconfirmed_labelers
from mailfilter.store.ledger.queries import Ledger
from mailfilter.training.labels.outliers import FAULT_SUSPECT_COUNT, LabelerRecord, find_outliers

_MAX_NAMED_COUNT = 3


class UnconfirmedSummary(NamedTuple):
    """`notice` is "" if no label is unconfirmed. Each outlier warning is a text, and whether it is a fault."""

    ham_count: int = 0
    spam_count: int = 0
    notice: str = ""
    outlier_warnings: Sequence[tuple[str, bool]] = ()


def summarize_unconfirmed(ledger: Ledger) -> UnconfirmedSummary:
    ham, spam = (Counter(labeler for _, labeler in list_unconfirmed_labelers(ledger, label)) for label in (False, True))
    if not (row_counts := ham + spam):
        return UnconfirmedSummary()
    names = ", ".join(f"{count} from {labeler}" for labeler, count in row_counts.most_common(_MAX_NAMED_COUNT))
    notice = (
        f"Labels that apply only to the one user who gave them: {row_counts.total()} ({names}). "
        "To apply such a label to all users, train on the message as the admin, or confirm it on the review page."
    )
    outliers = [record for label in (False, True) for record in find_outliers(ledger, label)]
    warnings = [(_format_warning(record), record.suspect_count >= FAULT_SUSPECT_COUNT) for record in outliers]
    return UnconfirmedSummary(ham.total(), spam.total(), notice, warnings)


def _format_warning(record: LabelerRecord) -> str:
    return (
        f"The other examples contradict {record.suspect_count} of the last {record.label_count} "
        f"{'spam' if record.spam else 'ham'} labels from {record.labeler}, so those apply only to that user's mail. "
        "If they are wrong, remove them with `mailfilter forget --for USER`."
    )
