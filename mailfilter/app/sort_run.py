"""One run of `sort` on a connected account: learns from the owner's actions, and moves new spam to Junk.

The state is saved after each step of the scan, and a move is recorded before it is made, so an interrupted run resumes
where it stopped. Raises MailfilterError or OSError.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.message.envelope import Envelope, parse_recorded_envelope
from mailfilter.message.headers.parsing import parse_subject
from mailfilter.policy.decision import Decision
from mailfilter.sources.entry import Entry
from mailfilter.sources.sortable import SortableAccount
from mailfilter.store.ledger.queries import open_existing_ledger
from mailfilter.store.sort_state import PendingMove, SortState
from mailfilter.training.ingest.account_changes import NO_VERDICT, AccountChanges
from mailfilter.training.ingest.account_scan import AccountScan, DownloadLimits
from mailfilter.training.ingest.tasks import WarningCallback
from mailfilter.training.transaction import TRAINING_LOCK_TIMEOUT

MAX_MESSAGE_AGE_SECONDS = 7 * 86_400
# A run downloads this much mail to learn from, and as much again to classify.
MAX_RUN_BYTES = 500_000_000
# Spam is moved before the scan has finished only if the model has this many examples of each class, and only if its
# score exceeds the threshold by this many points. A partial model gives some ham up to 5 points too many.
_MIN_EARLY_EXAMPLE_COUNT, _EARLY_SCORE_MARGIN = 50, 7.0


class SortOptions(NamedTuple):
    """`since` is the earliest arrival time that may be moved, in Unix seconds. `user` overrides the account's owner."""

    user: str = ""
    since: float | None = None
    include_read: bool = False
    exclude: Sequence[str] = ()
    dry_run: bool = False


class DetectedSpam(NamedTuple):
    """`source` is the message's location in the inbox. `moved` is false in a dry run, or under `shadow`."""

    source: str
    subject: str
    score: float
    reason: str
    moved: bool


class SortCallbacks(NamedTuple):
    """`on_spam` is called for each spam as soon as it is processed. `on_progress` receives a line of text."""

    on_spam: Callable[[DetectedSpam], None]
    warn: WarningCallback
    on_progress: Callable[[str], None]


@dataclass
class SortSummary:
    """Counts of messages. `is_trained` is false while the model has too few examples to classify.

    `lacks_ham` is true if the model has fewer examples of ham than of spam.
    """

    learned_count: int = 0
    classified_count: int = 0
    spam_count: int = 0
    moved_count: int = 0
    is_trained: bool = False
    lacks_ham: bool = False
    read_count: int = 0


class _ClassifiedMessage(NamedTuple):
    entry: Entry
    envelope: Envelope
    decision: Decision


class SortRun:
    """Adds its counts to `summary`, also if it fails. It trains `engine` only if `learn` is true."""

    def __init__(
        self,
        engine: Filter,
        account: SortableAccount,
        sort_state: SortState,
        options: SortOptions,
        callbacks: SortCallbacks,
        summary: SortSummary,
        *,
        learn: bool,
        scan_full_inbox: bool,
    ) -> None:
        self._engine, self._account, self._sort_state, self._options = engine, account, sort_state, options
        self._callbacks, self._summary, self._should_learn = callbacks, summary, learn
        self._should_move = not options.dry_run and not engine.settings.shadow
        self._counters = sort_state.get_counters()
        if self._counters.day != (today := int(time.time() // 86_400)):
            self._counters = self._counters._replace(day=today, downloaded_bytes=0)
        self._initial_bytes = account.downloaded_bytes
        self._changes = AccountChanges(account, sort_state, self._can_move)
        self._scan = AccountScan(
            account, sort_state, self._changes, self._compute_limits(), callbacks.warn, scan_full_inbox=scan_full_inbox
        )
        self._contradicted_names: set[str] = set()
        self._early_location_hashes: set[int] = set()

    def execute(self) -> None:
        scan, summary = self._scan, self._summary
        while True:
            self._learn_step()
            self._save_state()
            if scan.error:
                raise scan.error
            if scan.is_finished:
                break
            if not self._has_small_model():
                self._sort_new_mail(is_final=False)
            self._callbacks.on_progress(
                f"{self._account.name}: {summary.read_count:,} read, {summary.learned_count:,} learned and "
                f"{summary.spam_count:,} spam found so far"
            )
        metadata = self._engine.get_model().metadata
        summary.is_trained, summary.lacks_ham = metadata.is_trained, metadata.ham_count < metadata.spam_count
        self._sort_new_mail(is_final=True)
        scan.mark_inbox_complete()
        self._save_state()
        if not self._options.dry_run:
            self._sort_state.finish_moves(self._changes.pending_moves)
        if scan.has_deferred_mail and self._should_learn and self._account.downloaded_bytes > self._initial_bytes:
            self._callbacks.on_progress(f"{self._account.name}: the download limit is reached; later runs continue")

    def _compute_limits(self) -> DownloadLimits:
        training_bytes = MAX_RUN_BYTES if self._should_learn else 0
        if (daily_limit := self._account.get_daily_download_limit()) is not None:
            training_bytes = min(training_bytes, max(daily_limit - self._counters.downloaded_bytes, 0))
        training_limit = self._initial_bytes + training_bytes
        return DownloadLimits(training_limit, training_limit + MAX_RUN_BYTES)

    def _can_move(self, entry: Entry) -> bool:
        if entry.answered or entry.forwarded or entry.flagged or entry.junk_keyword is False:
            return False
        since = self._options.since
        is_recent = entry.arrived_at >= (time.time() - MAX_MESSAGE_AGE_SECONDS if since is None else since)
        return is_recent and (entry.unread or self._options.include_read)

    def _learn_step(self) -> None:
        """Consume one step of the scan, and train on it. Examples that have left the ledger are learned again."""
        counters, initial_read_count = self._counters, self._scan.read_count
        had_small_model = self._has_small_model()
        is_ledger_changed = self._should_learn and (
            self._count_ledger_rows(counters.ledger_time)[1] != counters.ledger_row_count
        )
        if is_ledger_changed:
            self._scan.request_relearning()
        batches = self._scan.iter_step_batches()
        for batch in batches:
            if self._should_learn:
                from mailfilter.app.train import train

                warn, accounts = self._callbacks.warn, [chain([batch], batches)]
                # Strict screening by the first steps' model would exclude every kind of ham that those steps lack.
                is_lenient = True if counters.is_bootstrapping else None
                result = train(self._engine, warn, accounts=accounts, user=self._options.user, is_lenient=is_lenient)
                self._summary.learned_count += result.new_count + result.relabeled_count
                for folder in result.contradicted_folders:
                    if folder.name not in self._contradicted_names:
                        self._contradicted_names.add(folder.name)
                        warn(f"the folder {folder.name} was {folder.label}")
                is_ledger_changed = True
        self._summary.read_count += self._scan.read_count - initial_read_count
        if is_ledger_changed:
            ledger_time, row_count = self._count_ledger_rows(math.inf)
            counters = counters._replace(ledger_time=ledger_time, ledger_row_count=row_count)
        has_backlog = bool(self._scan.error or self._scan.has_deferred_mail) or not self._scan.is_finished
        is_bootstrapping = has_backlog and (had_small_model or counters.is_bootstrapping)
        self._counters = counters._replace(is_bootstrapping=int(is_bootstrapping))

    def _has_small_model(self) -> bool:
        metadata = self._engine.get_model().metadata
        return min(metadata.ham_count, metadata.spam_count) < _MIN_EARLY_EXAMPLE_COUNT

    def _count_ledger_rows(self, timestamp: float) -> tuple[float, int]:
        with open_existing_ledger(self._engine.settings, TRAINING_LOCK_TIMEOUT) as ledger:
            return ledger.count_rows_learned_by(timestamp) if ledger else (0.0, 0)

    def _save_state(self) -> None:
        if not self._options.dry_run:
            total_bytes = self._counters.downloaded_bytes + self._account.downloaded_bytes - self._initial_bytes
            self._changes.save(self._scan.folder_states, self._counters._replace(downloaded_bytes=total_bytes))

    def _sort_new_mail(self, *, is_final: bool) -> None:
        """Classify the new mail found so far. Until `is_final`, act only on certain spam, as the model is partial."""
        changes = self._changes
        if self._should_move:
            self._finish_pending_moves(is_inbox_listed=is_final)
        is_trained = self._engine.get_model().metadata.is_trained
        entries = changes.list_unclassified(include_known=is_trained)
        if not is_final:
            entries = [entry for entry in entries if entry.location_hash not in self._early_location_hashes]
            self._early_location_hashes.update(entry.location_hash for entry in entries)
        for group in self._scan.iter_new_mail(entries):
            messages = self._classify_entries(group)
            self._apply_decisions([message for message in messages if is_final or _is_certain_spam(message.decision)])

    def _finish_pending_moves(self, *, is_inbox_listed: bool) -> None:
        """Remove the originals of moves that were interrupted after the copy, unless the owner has since acted."""
        changes = self._changes
        copied = {
            location_hash: move.source
            for location_hash, move in changes.pending_moves.items()
            if move.uid_validity == self._account.get_uid_validity()
            and move.message_key in changes.junk_message_keys
            and move.message_key not in changes.moved_by_owner
            and (
                location_hash in changes.unclassified
                or (is_inbox_listed and location_hash not in changes.listed_location_hashes)
            )
        }
        if copied and self._account.remove_originals(list(copied.values())):
            for location_hash in copied:
                changes.unclassified.pop(location_hash, None)

    def _classify_entries(self, entries: list[Entry]) -> list[_ClassifiedMessage]:
        user = self._options.user or self._account.owner
        # A truncated message is not verified, because its DKIM signature would fail.
        entries = sorted(entries, key=lambda entry: entry.is_truncated)
        complete_count = sum(not entry.is_truncated for entry in entries)
        messages = [
            (raw, parse_recorded_envelope(raw, user)._replace(is_from_hosted_account=True))
            for raw in (entry.raw or b"" for entry in entries)
        ]
        decisions = self._engine.decide_many(
            [*self._engine.verify(messages[:complete_count]), *messages[complete_count:]]
        )
        return list(map(_ClassifiedMessage, entries, (envelope for _, envelope in messages), decisions, strict=True))

    def _apply_decisions(self, messages: list[_ClassifiedMessage]) -> None:
        changes, summary = self._changes, self._summary
        spam = [message for message in messages if message.decision.verdict == "spam"]
        if spam and self._should_move:
            self._move_to_junk(spam)
            summary.moved_count += len(spam)
        for entry, _, decision in messages:
            if entry.location_hash in changes.unclassified:
                changes.record_verdict(entry, _get_inbox_verdict(decision))
        summary.classified_count += len(messages)
        summary.spam_count += len(spam)
        if not self._options.dry_run:
            self._save_state()
            self._record_history(messages)
        for entry, _, decision in spam:
            subject = parse_subject(entry.raw or b"")
            self._callbacks.on_spam(
                DetectedSpam(entry.source, subject, decision.score, decision.reason, self._should_move)
            )

    def _move_to_junk(self, messages: list[_ClassifiedMessage]) -> None:
        uid_validity = self._account.get_uid_validity()
        moves = {
            entry.location_hash: PendingMove(
                self._changes.record_move(entry, decision.reason), entry.source, uid_validity
            )
            for entry, _, decision in messages
        }
        self._sort_state.begin_moves(moves, self._changes.placements)
        self._account.move_to_junk([message.entry.source for message in messages])
        self._sort_state.finish_moves(moves)

    def _record_history(self, messages: list[_ClassifiedMessage]) -> None:
        """Omit mail without a verdict, which a later run classifies again. A failure is only a warning."""
        from mailfilter.delivery.records import build_history_entry
        from mailfilter.store.history import History

        settings = self._engine.settings
        history_entries = [
            build_history_entry(
                entry.raw or b"",
                envelope,
                decision,
                settings,
                action="move" if decision.verdict == "spam" and self._should_move else "keep",
            )
            for entry, envelope, decision in messages
            if _get_inbox_verdict(decision) != NO_VERDICT
        ]
        try:
            if history_entries:
                History(settings).add(history_entries)
                History(settings).prune()
        except MailfilterError as error:
            self._callbacks.warn(f"{error}; {len(history_entries)} messages are missing from the history")


def _is_certain_spam(decision: Decision) -> bool:
    return decision.verdict == "spam" and decision.score >= decision.tag.threshold + _EARLY_SCORE_MARGIN


def _get_inbox_verdict(decision: Decision) -> str:
    """Return the verdict to store for a message in the inbox. Never "spam", which would imply a move out of Junk."""
    if decision.reason in ("untrained", "error"):
        return NO_VERDICT
    return "ham" if decision.verdict == "ham" else "unsure"
