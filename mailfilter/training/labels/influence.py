"""Bounds one user's influence on the shared model, in both directions. Raises TemporaryError or DamagedError.

A label that no other labeler shares is stored as unconfirmed, and not fitted, if the model's held-out verdict is the
opposite class. If its labeler is an outlier, so is every label that the verdict does not already agree with.
So is a report of generic mail, whose text much ham shares.
An unconfirmed label still decides its labeler's own mail, through the feedback records.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mailfilter.feedback.senders import is_sent_for_customer
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.ledger.queries import LedgerRow, Vote
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.training.examples import TrainingExample
from mailfilter.training.labels.changes import LabelChange
from mailfilter.training.labels.outliers import MIN_SUSPECT_COUNT, is_suspect, load_labeler_record
from mailfilter.training.labels.votes import is_single_user_vote
from mailfilter.training.refit import unpack_stored_excerpt
from mailfilter.training.transaction import Transaction

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mailfilter.classifier.features import FloatArray
    from mailfilter.classifier.margins import ContentScores

# With fewer examples of a class, margins are too inaccurate to identify an outlier.
_MIN_CLASS_COUNT = 50
# Withdrawing fitted rows requires a refit, which fewer rows than this do not justify.
_MIN_WITHDRAWN_COUNT = 5
# A text of fewer bytes, such as "Please see attached invoice", is generic.
_MIN_SPECIFIC_TEXT_SIZE = 50


def is_opposite_verdict(verdict: str | None, spam: bool) -> bool:
    return verdict == ("ham" if spam else "spam")


def discard_excess_relabels(transaction: Transaction, changes: dict[bytes, LabelChange]) -> None:
    """Remove from `changes` a user's suspect relabels of others' fitted rows, beyond the count that makes an outlier.

    Even an unconfirmed relabel takes an example out of the model. The discarded ones are stored as secondary votes.
    """
    ledger = transaction.ledger
    rows_by_labeler: defaultdict[tuple[str, bool], list[LedgerRow]] = defaultdict(list)
    for row in ledger.get_rows([identity for identity, change in changes.items() if _is_user_relabel(change)]):
        example = changes[row.identity].example
        is_disputed = row.margin is None or is_suspect(row.margin, example.spam)
        if is_disputed and row.state == ExampleState.FITTED and row.labeler != example.labeler:
            rows_by_labeler[example.labeler, example.spam].append(row)
    for (labeler, spam), rows in rows_by_labeler.items():
        allowed_count = max(MIN_SUSPECT_COUNT - load_labeler_record(ledger, labeler, spam).suspect_count, 0)
        rows.sort(key=lambda row: row.margin is None)
        votes = {}
        for row in rows[allowed_count:]:
            change = changes.pop(row.identity)
            votes[row.identity] = _select_other_votes(change.votes, row)
            transaction.record_feedback(change.example, True)
        ledger.set_votes(votes)


def restore_held_out_scores(scores: ContentScores, changes: Sequence[LabelChange], rows: Iterable[LedgerRow]) -> None:
    """Replace in `scores` those of users' relabels by the stored ones of `rows`: the weights fit the old label."""
    scored_rows = {row.identity: row for row in rows if row.state == ExampleState.FITTED and row.margin is not None}
    for index, change in enumerate(changes):
        if (row := scored_rows.get(change.example.identity)) and _is_user_relabel(change):
            scores[index] = row.margin, row.novelty


def compute_unconfirmed_mask(
    transaction: Transaction,
    changes: Sequence[LabelChange],
    verdicts: Sequence[str | None],
    margins: FloatArray,
    *,
    is_sole_labeler: bool,
    is_manual_run: bool,
) -> NDArray[np.bool_]:
    """Return which of `changes` must not be fitted yet. A home's sole labeler may contradict the verdict."""
    indices_by_labeler: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
    for index, change in enumerate(changes):
        if is_single_user_vote(change.votes) and not (is_sole_labeler and change.is_relabel):
            indices_by_labeler[change.example.labeler, change.example.spam].append(index)
    mask = np.zeros(len(changes), np.bool_)
    for (labeler, spam), indices in indices_by_labeler.items():
        disputed = [index for index in indices if verdicts[index] not in (None, "spam" if spam else "ham")]
        if disputed and _can_identify_outliers(transaction):
            strong = [index for index in indices if changes[index].example.strength >= LabelStrength.IMPLICIT]
            record = load_labeler_record(transaction.ledger, labeler, spam, margins[strong].tolist())
            mask[disputed] = record.is_outlier(is_sole_labeler=is_sole_labeler)
        if not is_sole_labeler:
            mask[[index for index in disputed if is_opposite_verdict(verdicts[index], spam)]] = True
        if spam:
            reports = [index for index in (indices if is_manual_run else disputed) if verdicts[index]]
            mask[[index for index in reports if _is_generic_report(changes[index].example)]] = True
    return mask


def remove_outlier_influence(transaction: Transaction, new_rows: Iterable[LedgerRow], *, is_sole_labeler: bool) -> None:
    """Refit without the suspect rows that the labelers of `new_rows` had fitted before they became outliers."""
    ledger, identities = transaction.ledger, list[bytes]()
    labelers = {(row.labeler, bool(row.spam)) for row in new_rows if row.state == ExampleState.UNCONFIRMED}
    for labeler, spam in labelers if _can_identify_outliers(transaction) else ():
        record = load_labeler_record(ledger, labeler, spam)
        if record.is_outlier(is_sole_labeler=is_sole_labeler):
            fitted = [label.identity for label in record.stored_suspects if label.state == ExampleState.FITTED]
            votes = ledger.get_votes(fitted)
            identities += [identity for identity in fitted if all(vote.spam != spam for vote in votes[identity])]
    if len(identities) >= _MIN_WITHDRAWN_COUNT:
        ledger.set_state(identities, ExampleState.UNCONFIRMED)
        transaction.refit()


def _can_identify_outliers(transaction: Transaction) -> bool:
    return min(transaction.model.metadata.ham_count, transaction.model.metadata.spam_count) >= _MIN_CLASS_COUNT


def _is_generic_report(example: TrainingExample) -> bool:
    if not (example.is_explicit or example.moved):
        return False
    excerpt = unpack_stored_excerpt(example.excerpt)
    return len(excerpt.text.encode()) < _MIN_SPECIFIC_TEXT_SIZE or is_sent_for_customer(excerpt)


def _is_user_relabel(change: LabelChange) -> bool:
    return change.is_relabel and change.example.labeler != ADMIN_USER and is_single_user_vote(change.votes)


def _select_other_votes(votes: Iterable[Vote], row: LedgerRow) -> list[Vote]:
    return [vote for vote in votes if vote.labeler != row.labeler and vote.strength >= LabelStrength.IMPLICIT]
