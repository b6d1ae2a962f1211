"""Queues single training examples and fits them in batches, so that the submitter does not wait for the fit.

An example that cannot be learned is logged and discarded, so that it does not block the others. Any other failure
leaves the queue unchanged, and raises MailfilterError or OSError.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.feedback.recording import record_feedback
from mailfilter.message.excerpt import Excerpt, pack_excerpt, unpack_excerpt
from mailfilter.policy.users import ADMIN_USER
from mailfilter.store.feedback.database import FeedbackStore, PendingExample, begin_feedback_update
from mailfilter.store.ledger.queries import open_existing_ledger
from mailfilter.training.examples import ExampleBatch, Outcome, TrainingExample, get_outcome
from mailfilter.training.learn import learn_examples
from mailfilter.training.transaction import Rollback, Transaction, begin_transaction

_MAX_BATCH_SIZE = 2000
_DATABASE_TIMEOUT = 15


class StalledQueueError(MailfilterError):
    """No example can be learned, because of an internal error."""


def submit_examples(settings: Settings, examples: Sequence[TrainingExample]) -> list[Outcome]:
    """Enqueue `examples` durably. On return, each message's own verdict already matches its label."""
    with open_existing_ledger(settings, _DATABASE_TIMEOUT) as ledger:
        stored_labels = ledger.get_labels([example.identity for example in examples]) if ledger else {}
    outcomes: list[Outcome] = []
    with begin_feedback_update(settings, _DATABASE_TIMEOUT) as feedback_store:
        for example in examples:
            pending_label = feedback_store.get_pending_label(example.identity)
            if pending_label is None:
                outcomes.append(get_outcome(example, stored_labels.get(example.identity)))
            else:
                outcomes.append("known" if pending_label == example.spam else "relabelled")
            feedback_store.enqueue_examples([_to_queue_row(example)])
            record_feedback(feedback_store, settings, [(example, True)])
    return outcomes


def fit_pending(settings: Settings, feedback_store: FeedbackStore, timeout: float, *, durable: bool) -> None:
    """Fit the queued examples. Dequeue each after the ledger commits; relearning it after a crash is a no-op."""
    fitter = _PendingFitter(settings, feedback_store, timeout, durable)
    try:
        while feedback_store.list_pending_examples(1) and fitter.fit_oldest(_MAX_BATCH_SIZE) == _MAX_BATCH_SIZE:
            pass
    except TemporaryError as error:
        error.args = (f"pending training examples are not learned yet: {error}",)
        raise


class _BatchError(Exception):
    """Learning `rows` raised the exception in `__cause__`, and the transaction was rolled back."""

    def __init__(self, rows: list[PendingExample]) -> None:
        self.rows = rows


class _PendingFitter(NamedTuple):
    settings: Settings
    feedback_store: FeedbackStore
    timeout: float
    durable: bool

    def fit_oldest(self, limit: int) -> int:
        """Fit or discard up to `limit` examples and return their count. Bisect a failing batch, preserving order."""
        try:
            with self._begin_transaction() as transaction:
                rows = self.feedback_store.list_pending_examples(limit)
                self._learn_rows(transaction, rows)
        except _BatchError as failure:
            rows, cause = failure.rows, failure.__cause__
        else:
            self.feedback_store.dequeue_examples(rows)
            return len(rows)
        if len(rows) > 1:
            return self.fit_oldest(len(rows) // 2) + self.fit_oldest(len(rows) - len(rows) // 2)
        self._require_working_trainer(spam=any(row.spam for row in rows))
        self.feedback_store.dequeue_examples(rows)
        for row in rows:
            logging.getLogger("mailfilter").warning(
                "mailfilter: discarded a pending training example from %r, since learning it raises %s",
                row.labeler or "admin",
                type(cause).__name__,
            )
        return len(rows)

    def _require_working_trainer(self, *, spam: bool) -> None:
        """Raise unless a valid example can be learned, so that a fault of the ledger or model discards nothing."""
        excerpt = pack_excerpt(Excerpt(text="probe"))
        try:
            with suppress(Rollback), self._begin_transaction() as transaction:
                self._learn_rows(transaction, [PendingExample(0, os.urandom(16), spam, b"", ADMIN_USER, b"", excerpt)])
                raise Rollback
        except _BatchError as failure:
            cause = failure.__cause__
            raise StalledQueueError(
                f"pending training examples cannot be learned, since training raises {type(cause).__name__}; "
                "run `mailfilter rebuild`"
            ) from cause

    def _begin_transaction(self) -> AbstractContextManager[Transaction]:
        return begin_transaction(self.settings, timeout=self.timeout, follow_settings=False, durable=self.durable)

    def _learn_rows(self, transaction: Transaction, rows: list[PendingExample]) -> None:
        try:
            for row in rows:  # `learn_examples` would report a corrupt excerpt as a damaged ledger
                unpack_excerpt(row.excerpt)
            learn_examples(transaction, self.settings, [ExampleBatch(list(map(_to_training_example, rows)))], 1)
        except MailfilterError, OSError, MemoryError:
            raise
        except Exception as error:
            raise _BatchError(rows) from error
        transaction.pending_feedback.clear()  # `submit_examples` has already recorded it


def _to_queue_row(example: TrainingExample) -> PendingExample:
    """Convert `example` to a queue row, whose number is 0 until `enqueue_examples` assigns it."""
    return PendingExample(
        0, example.identity, int(example.spam), example.origin, example.labeler, example.fingerprint, example.excerpt
    )


def _to_training_example(row: PendingExample) -> TrainingExample:
    return TrainingExample(row.identity, bool(row.spam), row.origin, row.excerpt, row.labeler, row.fingerprint)
