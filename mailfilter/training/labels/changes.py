"""Determines which ledger rows a round of training examples changes, and records the feedback that they imply."""

from collections.abc import Mapping
from os.path import dirname
from typing import NamedTuple

from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.ledger.queries import StoredLabel, Vote
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.training.examples import Outcome, TrainingExample
from mailfilter.training.labels.votes import (
    apply_vote,
    is_single_user_vote,
    select_secondary_votes,
    select_winning_vote,
)
from mailfilter.training.transaction import Transaction

# The labels that a run's account folders imply, by labeler and origin. A Takeout mbox has several, and Trash has None.
type FolderLabels = Mapping[tuple[str, bytes], set[bool | None]]


class LabelChange(NamedTuple):
    """A row to write. `example` has the winning label, and `stored_label` is that of the row it replaces."""

    example: TrainingExample
    votes: list[Vote]
    stored_label: StoredLabel | None = None

    @property
    def is_relabel(self) -> bool:
        return bool(self.stored_label and self.stored_label.spam not in (None, self.example.spam))

    @property
    def outcome(self) -> Outcome:
        if self.is_relabel:
            return "relabelled"
        return "known" if self.stored_label and self.stored_label.state == ExampleState.UNCONFIRMED else "new"


def resolve_labels(
    transaction: Transaction, examples: list[TrainingExample], is_sole_labeler: bool, folder_labels: FolderLabels
) -> tuple[dict[bytes, LabelChange], int]:
    """Return the rows to rewrite, by identity. Update in place the rows whose strength or labeler alone changes.

    Also return how many of the updated rows were WEAK ham, as is all ham that version 1.0.0 learned from folders.
    """
    ledger = transaction.ledger
    stored_labels = ledger.get_labels([example.identity for example in examples])
    votes = ledger.get_votes(list(stored_labels))
    for identity, row in stored_labels.items():
        if row.spam is not None:
            votes[identity].insert(0, Vote(row.labeler, row.spam, row.strength))
    latest_examples: dict[bytes, TrainingExample] = {}
    for submitted in examples:
        identity = submitted.identity
        was_forgotten = identity in stored_labels and not votes[identity]
        if transaction.is_own_mail(submitted) or (was_forgotten and not submitted.is_explicit):
            continue
        label = None if identity in latest_examples else stored_labels.get(identity)
        if label and _is_moved_since_labeling(submitted, label, folder_labels):
            if label.labeler != submitted.labeler:
                transaction.remove_feedback([identity], label.labeler)
            # The folder's label becomes the owner's implicit one, which a move replaces.
            other_votes = [vote for vote in votes[identity][1:] if vote.labeler != submitted.labeler]
            votes[identity] = [Vote(submitted.labeler, int(not submitted.spam), LabelStrength.IMPLICIT), *other_votes]
        votes[identity], example = apply_vote(votes[identity], submitted, is_sole_labeler=is_sole_labeler)
        if example.moved or example.is_explicit:
            transaction.record_feedback(example, example.moved)
        latest_examples[identity] = example._replace(
            moved=example.moved or (identity in latest_examples and latest_examples[identity].moved)
        )
    changes, updates, strengthened_count = {}, [], 0
    for identity, example in latest_examples.items():
        winner, label = select_winning_vote(votes[identity]), stored_labels.get(identity)
        if label is None or label.spam != winner.spam or _has_new_evidence(label, winner, votes[identity]):
            example = example._replace(
                spam=bool(winner.spam), labeler=winner.labeler, strength=LabelStrength(winner.strength)
            )
            changes[identity] = LabelChange(example, votes[identity], label)
        elif (winner.labeler, winner.strength) != (label.labeler, label.strength):
            updates.append((identity, winner))
            strengthened_count += label.strength == LabelStrength.WEAK and not label.spam
    ledger.set_labels(updates)
    # Removing a row also removes its votes, so the votes of changed rows are written later, with those rows.
    ledger.set_votes(
        {identity: select_secondary_votes(votes[identity]) for identity in latest_examples.keys() - changes.keys()}
    )
    return changes, strengthened_count


def _is_moved_since_labeling(example: TrainingExample, label: StoredLabel, folder_labels: FolderLabels) -> bool:
    """Return whether `label` was given explicitly to a folder of the same account, which the message has since left.

    A message that is still in that folder too never gets here, since the reader skips it as a conflict.
    """
    if label.strength != LabelStrength.EXPLICIT or label.spam in (None, example.spam):
        return False
    if example.is_explicit or label.labeler not in (ADMIN_USER, example.labeler):
        return False
    # The origin is a folder, a Maildir's `cur` or `new`, or a file in one of these.
    origin = label.origin or b""
    for path in (origin, dirname(origin), dirname(dirname(origin))):
        if (example.labeler, path) in folder_labels:
            return folder_labels[example.labeler, path] == {bool(label.spam)}
    return False


def _has_new_evidence(label: StoredLabel, winner: Vote, votes: list[Vote]) -> bool:
    """Return whether the votes justify screening an unfitted row again."""
    if label.state == ExampleState.UNCONFIRMED:
        return not is_single_user_vote(votes)
    return label.state == ExampleState.EXCLUDED and winner.strength > label.strength
