"""Removes examples from the ledger and the word counts. Their effect on the SVM weights lasts until the next refit."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from mailfilter.classifier.scoring import SPAM_SCORE, classify_features
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.ledger.queries import STATES_WITH_EXCERPT, LedgerRow, Vote
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.training.labels.confirmation import find_confirmed_rows
from mailfilter.training.labels.influence import is_opposite_verdict
from mailfilter.training.labels.votes import is_single_user_vote, select_secondary_votes, select_winning_vote
from mailfilter.training.refit import RECENT_ROW_COUNT, ROUND_SIZE, build_labeled_batches, calibrate_model
from mailfilter.training.transaction import Transaction

# Unfitted rows may take up 1/N of the ledger limit.
_UNFITTED_LIMIT_DIVISOR = 10


class LabelWithdrawal(NamedTuple):
    """A request to remove the label `spam` that `labeler` gave a message, unless it is stronger than `max_strength`."""

    identity: bytes
    labeler: str
    spam: bool = False
    max_strength: LabelStrength = LabelStrength.WEAK_READ


def forget_identities(transaction: Transaction, identities: Sequence[bytes], labeler: str = ADMIN_USER) -> int:
    """Forget `identities` and return how many were in the ledger. Each leaves a tombstone, which `--mailbox` skips.

    The admin can forget any message. Any other `labeler` removes only their own label.
    """
    learned = [label.identity for label in transaction.ledger.get_labels(identities).values() if label.spam is not None]
    shared: list[bytes] = []
    if labeler != ADMIN_USER:
        own_identities, votes = (
            set(transaction.ledger.list_identities_by_labeler(labeler)),
            transaction.ledger.get_votes(learned),
        )
        shared = [identity for identity in learned if identity in own_identities and votes[identity]]
        learned = [identity for identity in learned if identity in own_identities and not votes[identity]]
    for chunk in batched(learned, ROUND_SIZE, strict=False):
        remove_from_counts(transaction, transaction.ledger.get_rows(chunk))
    transaction.ledger.forget_rows(learned)
    transaction.remove_feedback(learned + shared, labeler)
    if shared:
        _remove_labeler_votes(transaction, shared, labeler)
    return len(learned) + len(shared)


def rollback_run(transaction: Transaction, since: float, origin: str) -> int:
    """Remove the examples learned from `origin` after `since`, and refit. Leave no tombstones, to allow a rerun."""
    learned = transaction.ledger.list_identities_since(since, origin)
    transaction.ledger.remove_rows(learned)
    transaction.remove_feedback(learned)
    if learned:
        transaction.refit()
    return len(learned)


def forget_labeler(transaction: Transaction, labeler: str) -> int:
    """Remove all labels and feedback of `labeler`. A message that others also labeled keeps their label."""
    transaction.remove_user_feedback(labeler)
    if identities := transaction.ledger.list_identities_by_labeler(labeler):
        _remove_labeler_votes(transaction, identities, labeler)
    return len(identities)


def _remove_labeler_votes(transaction: Transaction, identities: list[bytes], labeler: str) -> None:
    ledger = transaction.ledger
    labels, votes = ledger.get_labels(identities), ledger.get_votes(identities)
    for identity, label in labels.items():
        all_votes = [Vote(label.labeler, label.spam or 0, label.strength), *votes[identity]]
        votes[identity] = [vote for vote in all_votes if vote.labeler != labeler]
    remaining = {identity: row_votes for identity, row_votes in votes.items() if row_votes}
    ledger.remove_rows([identity for identity in identities if identity not in remaining])
    ledger.set_labels((identity, select_winning_vote(row_votes)) for identity, row_votes in remaining.items())
    ledger.set_votes({identity: select_secondary_votes(row_votes) for identity, row_votes in remaining.items()})
    for identity, row_votes in remaining.items():
        winner = select_winning_vote(row_votes)
        if labels[identity].state != ExampleState.TOMBSTONE and winner.spam != labels[identity].spam:
            confirmed = is_single_user_vote(row_votes)
            ledger.set_state([identity], ExampleState.FITTED, confirmed=confirmed)
    # A row that `labeler` confirmed stays confirmed only if another labeler agrees too.
    ledger.reset_confirmations()
    for spam in (False, True):
        _restore_confirmations(transaction, spam)
    transaction.has_erased_text = True
    transaction.refit()
    _fit_undisputed_rows(
        transaction, [row for row in ledger.get_rows(list(remaining)) if row.state == ExampleState.UNCONFIRMED]
    )


def _restore_confirmations(transaction: Transaction, spam: bool) -> None:
    """Mark as fitted the unconfirmed rows of one class that another labeler confirms. A refit must follow."""
    ledger = transaction.ledger
    numbers = ledger.list_row_numbers(spam, state=ExampleState.UNCONFIRMED)
    if not (unconfirmed_rows := ledger.get_rows_by_number(spam, numbers, ExampleState.UNCONFIRMED)):
        return
    votes = ledger.get_votes([row.identity for row in unconfirmed_rows])
    identities = [identity for identity, row_votes in votes.items() if any(vote.spam == spam for vote in row_votes)]
    for rows in (ledger.list_recent_rows(spam, RECENT_ROW_COUNT)[::-1], unconfirmed_rows):
        identities += [row.identity for row in find_confirmed_rows(transaction, rows)]
    ledger.set_state(identities, ExampleState.FITTED, confirmed=True)


def _fit_undisputed_rows(transaction: Transaction, rows: list[LedgerRow]) -> None:
    """Fit the unconfirmed `rows` whose verdict is not the opposite class, since those need only one labeler."""
    model = transaction.model
    calibrate_model(model, transaction.ledger)
    batches = build_labeled_batches(model.tokenizer_config, rows, transaction.mapper)
    verdicts = [
        verdict for batch in batches for verdict in classify_features(model, batch.features, "default", SPAM_SCORE)
    ]
    if accepted_identities := [
        row.identity
        for row, verdict in zip(rows, verdicts, strict=True)
        if not is_opposite_verdict(verdict.verdict, bool(row.spam))
    ]:
        transaction.ledger.set_state(accepted_identities, ExampleState.FITTED)
        transaction.refit()


def remove_labels(transaction: Transaction, withdrawals: Sequence[LabelWithdrawal]) -> int:
    """Apply `withdrawals` and return the number of labels removed. Leave no tombstones, to allow later labeling."""
    labels = transaction.ledger.get_labels([withdrawal.identity for withdrawal in withdrawals])
    identities = sorted(
        {
            withdrawal.identity
            for withdrawal in withdrawals
            if (label := labels.get(withdrawal.identity))
            and label.spam == withdrawal.spam
            and label.strength <= withdrawal.max_strength
            and label.labeler in (withdrawal.labeler, ADMIN_USER)
        }
    )
    for chunk in batched(identities, ROUND_SIZE, strict=False):
        rows = transaction.ledger.get_rows(chunk)
        remove_from_counts(transaction, rows)
        for row in rows:
            if row.corrected:
                transaction.remove_feedback([row.identity], row.labeler)
    transaction.ledger.remove_rows(identities)
    return len(identities)


def expire_excess_rows(transaction: Transaction, limit: int) -> None:
    """Expire the oldest rows beyond `limit`, larger class first, so that a flood of one class spares the other."""
    unfitted_counts = {
        (spam, state): transaction.ledger.count_rows(spam, state)
        for spam in (False, True)
        for state in STATES_WITH_EXCERPT
        if state != ExampleState.FITTED
    }
    while (excess := sum(unfitted_counts.values()) - limit // _UNFITTED_LIMIT_DIVISOR) > 0:
        group_key = max(unfitted_counts, key=lambda key: unfitted_counts[key])
        unfitted_counts[group_key] -= _expire_oldest_rows(
            transaction, *group_key, min(excess, unfitted_counts[group_key])
        )
    limit -= sum(unfitted_counts.values())
    metadata = transaction.model.metadata
    if metadata.ham_count + metadata.spam_count > limit:
        ham_limit = min(metadata.ham_count, max(limit // 2, limit - metadata.spam_count))
        _expire_oldest_rows(transaction, False, ExampleState.FITTED, metadata.ham_count - ham_limit)
        _expire_oldest_rows(transaction, True, ExampleState.FITTED, max(metadata.spam_count - (limit - ham_limit), 0))


def _expire_oldest_rows(transaction: Transaction, spam: bool, state: ExampleState, count: int) -> int:
    row_numbers = transaction.ledger.list_row_numbers(spam, count, state)
    for chunk in batched(row_numbers, ROUND_SIZE, strict=False):
        rows = transaction.ledger.get_rows_by_number(spam, chunk, state)
        remove_from_counts(transaction, rows)
        transaction.ledger.expire_rows(rows)
    return len(row_numbers)


def remove_from_counts(transaction: Transaction, rows: Sequence[LedgerRow]) -> None:
    fitted_rows = [row for row in rows if row.state == ExampleState.FITTED]
    for batch in build_labeled_batches(transaction.model.tokenizer_config, fitted_rows, transaction.mapper):
        transaction.model.update_word_counts(*batch, delta=-1)
        transaction.is_model_changed = True
