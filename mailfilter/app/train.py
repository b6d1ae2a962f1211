"""Trains on folders, accounts and single messages. Raises MailfilterError.

Each round is committed separately, so an interrupted run can be repeated.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from mailfilter.app.quarantine import ActionResult
from mailfilter.classifier.scoring import SPAM_SCORE, classify_features
from mailfilter.concurrency.progress import ProgressBar, map_with_progress
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.policy.users import resolve_user
from mailfilter.sources.discovery import NoReadableMessageError, read_account_batches, read_batches
from mailfilter.sources.entry import Batch
from mailfilter.sources.local.files import STDIN
from mailfilter.store.ledger.queries import open_existing_ledger
from mailfilter.store.ledger.schema import ExampleState
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.verification_records import replicate_records
from mailfilter.training.examples import OutcomeCounter
from mailfilter.training.forget import remove_labels
from mailfilter.training.ingest.reader import UNLABELED_ROLES, ExampleReader
from mailfilter.training.ingest.spool import Spool
from mailfilter.training.ingest.strength import LabeledFolder
from mailfilter.training.ingest.tasks import WarningCallback
from mailfilter.training.ingest.worker import ScanUpdates
from mailfilter.training.learn import RunStats, learn_examples
from mailfilter.training.refit import count_rounds, extract_packed_features
from mailfilter.training.transaction import TRAINING_LOCK_TIMEOUT, Transaction

# The origin of examples submitted through the web pages, as `forget --source` matches it.
WEB_ORIGIN = "web"
# A folder with a guessed label is tested on a sample of this size, and needs this many contradictions to be skipped.
_MAX_SAMPLE_COUNT, _MIN_CONTRADICTING_COUNT = 200, 3


class FolderSummary(NamedTuple):
    """`label` is "ham", "spam", or the reason for skipping the folder. `message_count` is None if it has no label.

    `unlabeled_count` counts the messages that no user has labeled. `labeler` is empty for the admin.
    """

    account: str
    labeler: str
    name: str
    label: str
    message_count: int | None
    unlabeled_count: int


class TrainingSummary(NamedTuple):
    """`unread_count` and `excluded_count` count the messages not learned, including those that earlier runs read.

    `counts_by_strength` counts the new and relabeled examples by `LabelStrength.display_name`. Of those,
    `unconfirmed_count` apply only to their labeler until confirmed. `contradicted_folders` lists the folders that were
    skipped because the model contradicts their guessed label.
    """

    new_count: int = 0
    known_count: int = 0
    relabeled_count: int = 0
    skipped_count: int = 0
    unread_count: int = 0
    excluded_count: int = 0
    withdrawn_count: int = 0
    unconfirmed_count: int = 0
    counts_by_strength: Mapping[str, int] = {}
    folders: Sequence[FolderSummary] = ()
    contradicted_folders: Sequence[FolderSummary] = ()

    @property
    def not_learned_count(self) -> int:
        return self.unread_count + self.excluded_count


def train(
    engine: Filter,
    warn: WarningCallback,
    *,
    ham: Sequence[str] = (),
    spam: Sequence[str] = (),
    accounts: Sequence[str | Iterable[Batch]] = (),
    user: str = "",
    exclude: Sequence[str] = (),
    dry_run: bool = False,
    is_lenient: bool | None = None,
) -> TrainingSummary:
    """Train on paths and `accounts`, each a path or its batches. An invalid path raises before anything is learned.

    A directory with no readable message raises NoReadableMessageError after the other sources are learned.
    `is_lenient` overrides the screening of weak labels, for a caller that splits one run into several.
    """
    settings = engine.settings
    replicate_records(settings, TRAINING_LOCK_TIMEOUT)
    labeler = resolve_user(user, settings) if user else None
    directory_errors: list[MailfilterError] = []
    open_path = partial(read_batches, settings=settings)
    open_account = partial(read_account_batches, settings=settings, extra_roles=UNLABELED_ROLES, exclude=exclude)
    ham = _filter_readable_sources(ham, open_path, directory_errors)
    spam = _filter_readable_sources(spam, open_path, directory_errors)
    accounts = _filter_readable_sources(accounts, open_account, directory_errors)
    reader = ExampleReader(settings, engine.get_model().tokenizer_config, ham, spam, accounts, labeler, exclude)
    run = _TrainingRun(engine, reader, warn, RunStats(is_lenient=is_lenient))
    failure = None
    with Spool(settings.home) as spool, Spool(settings.home) as guessed_spool:
        with open_existing_ledger(settings, TRAINING_LOCK_TIMEOUT) as ledger:
            try:
                reader.fill_spools(spool, guessed_spool, ledger, warn)
            except MailfilterError as error:  # still learn the messages fetched before the server disconnected
                failure = error
        if not dry_run:
            run.learn_spool(spool)
        # The folders with known names are now learned, so the model can test the guessed labels.
        contradicted = _find_contradicted_folders(engine, guessed_spool, reader.message_counts)
        if not dry_run:
            run.learn_spool(guessed_spool, contradicted)
            if ledger and not failure:
                engine.sync(TRAINING_LOCK_TIMEOUT)
    if errors := [*directory_errors, failure] if failure else directory_errors:
        for earlier_error in errors[:-1]:
            warn(str(earlier_error))
        raise errors[-1]
    return run.build_summary(contradicted)


def _filter_readable_sources[Source](
    sources: Sequence[Source], open_source: Callable[[str], object], errors: list[MailfilterError]
) -> list[Source]:
    """Return `sources` without the directories that have no readable message, and append their errors to `errors`."""
    readable_sources = []
    for source in sources:
        try:
            if isinstance(source, str) and source != STDIN and os.path.isdir(source):
                open_source(source)
        except NoReadableMessageError as error:
            errors.append(error)
        else:
            readable_sources.append(source)
    return readable_sources


def learn_message(engine: Filter, raw: bytes, *, spam: bool) -> None:
    engine.submit(raw, spam=spam, origin=WEB_ORIGIN)


def learn_quarantined(engine: Filter, ids: Iterable[str], *, spam: bool) -> list[ActionResult]:
    """Train on each of `ids` as the admin, and return a result for each. The messages stay in the quarantine."""
    results = []
    with Quarantine(engine.settings).begin_batch() as quarantine:
        for id in dict.fromkeys(ids):
            try:
                quarantined, raw = quarantine.read(id)
                learn_message(engine, raw, spam=spam)
                results.append(ActionResult(id, quarantined.recipients))
            except MailfilterError as error:
                results.append(ActionResult(id, error=error))
    return results


class _TrainingRun:
    def __init__(self, engine: Filter, reader: ExampleReader, warn: WarningCallback, stats: RunStats) -> None:
        self._engine, self._reader, self._warn = engine, reader, warn
        self._outcomes: OutcomeCounter = Counter()
        self._stats = stats
        self._withdrawn_count = 0

    def learn_spool(self, spool: Spool, skipped_folders: Collection[LabeledFolder] = ()) -> None:
        engine, reader = self._engine, self._reader
        updates, reader.updates = reader.updates, ScanUpdates()
        if updates.sent_messages:
            engine.record_sent(updates.sent_messages)
        rounds = reader.iter_rounds(spool, self._warn) if spool.example_count else iter([[]])
        round_count = count_rounds(spool.example_count) or 1
        run_size = spool.example_count + len(updates.locations)
        with ProgressBar("learning") as progress:
            for round_number, folder_batches in enumerate(rounds, 1):
                batches = [
                    folder_batch.batch for folder_batch in folder_batches if folder_batch.folder not in skipped_folders
                ]
                if batches or updates.withdrawals or updates.locations:
                    with engine.begin_training(map_with_progress) as transaction:
                        self._apply_scan_updates(transaction, updates)
                        self._outcomes += learn_examples(
                            transaction,
                            engine.settings,
                            batches,
                            run_size,
                            is_last_round=round_number == round_count,
                            stats=self._stats,
                            folder_labels=reader.folder_labels,
                        )
                    del transaction
                progress.update(
                    round_number / round_count, sum(len(folder_batch.sources) for folder_batch in folder_batches)
                )
                updates = ScanUpdates()
                del folder_batches[:], batches[:]  # free this round before the next is built

    def build_summary(self, contradicted: Collection[LabeledFolder]) -> TrainingSummary:
        reader, outcomes, stats = self._reader, self._outcomes, self._stats
        folders = {}
        for folder, count in reader.message_counts.items():
            label = f"skipped ({folder.role})" if folder.spam is None else "spam" if folder.spam else "ham"
            if folder in contradicted:
                label = f"skipped (looks like {'ham' if folder.spam else 'spam'})"
            message_count = None if folder.spam is None else count
            folders[folder] = FolderSummary(
                folder.account, folder.labeler, folder.name, label, message_count, reader.unlabeled_counts[folder]
            )
        counts_by_strength = dict.fromkeys(("stated", "done", "left"), 0)
        for strength, count in stats.counts_by_strength.items():
            counts_by_strength[strength.display_name] += count
        return TrainingSummary(
            new_count=outcomes["new"],
            known_count=outcomes["known"] + reader.known_count,
            relabeled_count=outcomes["relabelled"],
            skipped_count=reader.skipped_count,
            unread_count=reader.unlabeled_counts.total(),
            excluded_count=reader.excluded_count + stats.unfitted_counts[ExampleState.EXCLUDED],
            withdrawn_count=self._withdrawn_count,
            unconfirmed_count=stats.unfitted_counts[ExampleState.UNCONFIRMED],
            counts_by_strength=counts_by_strength,
            folders=list(folders.values()),
            contradicted_folders=[folders[folder] for folder in contradicted],
        )

    def _apply_scan_updates(self, transaction: Transaction, updates: ScanUpdates) -> None:
        withdrawn_count = remove_labels(transaction, updates.withdrawals)
        self._withdrawn_count += withdrawn_count
        self._stats.revised_count += withdrawn_count
        # Mail from a pipe has no location hash (0, or 1 if unlabeled), and cannot be recognized again.
        transaction.ledger.add_locations(
            (location_hash, identity) for location_hash, identity in updates.locations if location_hash not in (0, 1)
        )


def _find_contradicted_folders(
    engine: Filter, guessed_spool: Spool, message_counts: Counter[LabeledFolder]
) -> list[LabeledFolder]:
    """Return the folders whose mail is mostly classified against their label. Previously learned mail agrees."""
    model, folders = engine.get_model(), []
    if model.metadata.is_trained:
        for folder, examples in guessed_spool.sample_by_folder(_MAX_SAMPLE_COUNT).items():
            features = extract_packed_features(model.tokenizer_config, [example.excerpt for example in examples])
            verdicts = classify_features(model, features, "default", SPAM_SCORE)
            contradiction_count = sum(verdict.verdict == ("ham" if folder.spam else "spam") for verdict in verdicts)
            if (
                contradiction_count >= _MIN_CONTRADICTING_COUNT
                and 2 * contradiction_count * guessed_spool.folder_counts[folder]
                > len(examples) * message_counts[folder]
            ):
                folders.append(folder)
    return folders
